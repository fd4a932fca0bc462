"""A warp-specialised kernel, compiled by Gluon."""

from __future__ import annotations

from typing import Any

from tilewright.backends.base import Options
from tilewright.backends.gpu.hopper import gluon
from tilewright.backends.gpu.hopper.pipeline import Schedule, prepare, schedule_of
from tilewright.backends.gpu.program import Program, launch_options
from tilewright.backends.gpu.tensor_maps import TensorMap
from tilewright.ir import Function
from tilewright.targets import GpuTarget


class GluonProgram(Program):
    def __init__(self, schedule: Schedule, target: GpuTarget, options: dict[str, Any]) -> None:
        options = {name: value for name, value in options.items() if name != "num_stages"}
        options |= gluon.launch_options(schedule)
        super().__init__(schedule.roles, gluon.gluon_module(schedule), target, options)
        self.schedule = schedule
        self.resident = schedule.plan.team.programs * schedule.is_persistent

    def _descriptor_type(self, tensor_map: TensorMap) -> str:
        return gluon.descriptor_type(tensor_map)

    def _source_type(self) -> Any:
        from triton.experimental.gluon._runtime import GluonASTSource

        return GluonASTSource


def specialized(function: Function, target: GpuTarget, options: Options, shared_bytes: int) -> GluonProgram:
    """Raises NotSpecialized for a kernel of another form."""
    known = launch_options(target, options)
    facts, room = prepare(function, known.get("enable_fp_fusion", True)), shared_bytes
    while True:
        program = GluonProgram(schedule_of(facts, room, known.get("num_stages")), target, known)
        # Triton takes room of its own, for reductions and changes of layout.
        excess = program.binary("sm_90", target.warp_size).metadata.shared - shared_bytes
        if excess <= 0:
            return program
        room -= max(excess, shared_bytes - room)
