"""Chooses the fastest program that a kernel, a GPU and a Triton allow, and says why no faster one."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.analysis.hints import CACHE_HINTS, LOOP_HINTS, VALUE_HINTS, idle_hints
from tilewright.backends.base import Options
from tilewright.backends.gpu.descriptors import is_through_descriptor
from tilewright.backends.gpu.devices import Gpu, is_installed
from tilewright.backends.gpu.driver import parameter_count
from tilewright.backends.gpu.hopper.ops import GLUON_RELEASE, NotSpecialized
from tilewright.backends.gpu.hopper.program import specialized
from tilewright.backends.gpu.legalize import without_dependent_launch
from tilewright.backends.gpu.pipeline import Tma
from tilewright.backends.gpu.program import Program, TritonProgram
from tilewright.errors import CompileError
from tilewright.ir import Function, Op
from tilewright.notes import Note
from tilewright.targets import GpuTarget

_HOPPER, _HOPPER_SHARED_BYTES = "sm_90", 227 << 10
_TRITON_HINTS = (*LOOP_HINTS, *CACHE_HINTS, *VALUE_HINTS)
_SCHEDULE_HINTS = ("num_stages", "overlap", "depth", "tag", "warp_specialize", "flatten", "assume")


class Choice(NamedTuple):
    program: Program
    notes: list[Note]


def choose(function: Function, target: GpuTarget, options: Options, gpu: Gpu | None, most: Tma) -> Choice:
    """`most` is how far TMA may be used. Only with all of it is a kernel specialised."""
    arch, shared_bytes = (gpu.arch, gpu.shared_bytes) if gpu else (target.arch, _HOPPER_SHARED_BYTES)
    notes: list[Note] = []
    if arch.startswith("sm_") and int(arch[3:]) < 90:
        function, options = without_dependent_launch(function), {**options, "launch_pdl": None}
    if most is Tma.BOXES and options.get("specialize", True) and (target.has_ptx or _dots(function)):
        try:
            _check_specializable(function, target, options, arch)
            best = specialized(function, target, options, shared_bytes)
            if parameter_count(best, best.binary(arch, target.warp_size)) is None:
                raise NotSpecialized("a parameter is a 16-bit or 8-bit float", function.loc)
            fetched = {
                ("eviction_policy", op.loc)
                for f in best.roles
                for op in f.walk()
                if op.name == "shared.fetch"
            }
            return Choice(
                best, idle_hints(function, "a warp-specialised kernel", {*_SCHEDULE_HINTS, *fetched})
            )
        except NotSpecialized as refusal:
            notes.append(Note(f"not warp-specialised: {refusal}", refusal.source))
        except CompileError as error:
            notes.append(Note(f"not warp-specialised: {error.message.splitlines()[0]}", function.loc))
    elif most is Tma.BOXES:
        most = Tma.DESCRIPTORS
    if arch != _HOPPER or not is_installed("triton"):
        most = Tma.NONE
    program = next(_plain_programs(function, target, options, most, shared_bytes))
    notes += [
        Note("this descriptor is used through pointers, not by TMA", op.loc)
        for op in program.function.walk()
        if "described" in op.attrs
    ]
    return Choice(program, [*dict.fromkeys(notes), *idle_hints(function, target.name, _TRITON_HINTS)])


def why_never_specialized(arch: str) -> str | None:
    if arch != _HOPPER:
        return f"that is for {_HOPPER}, not {arch}"
    release = importlib.import_module("triton").__version__ if is_installed("triton") else "none"
    fits = release.startswith(f"{GLUON_RELEASE}.")
    return None if fits else f"that needs Triton {GLUON_RELEASE}, and {release} is installed"


def _dots(function: Function) -> list[Op]:
    return [op for op in function.walk() if op.name == "dot"]


def _check_specializable(function: Function, target: GpuTarget, options: Options, arch: str) -> None:
    if not (dots := _dots(function)):
        raise NotSpecialized("the kernel has no dot", function.loc)
    dot = dots[0]
    if reason := why_never_specialized(arch or target.name):
        raise NotSpecialized(reason, dot.loc)
    if by_thread := next((op for op in function.walk() if {"[", "%"} & set(op.attrs.get("text", ""))), None):
        raise NotSpecialized("this assembly reaches memory or special registers", by_thread.loc)
    loads = [
        op for op in function.walk() if op.traits.reads and op.pointer.type.size > 1 and op.pointer.shape[1:]
    ]
    is_flattened = any(op.attrs.get("flatten") for op in function.walk())
    if is_flattened and all(map(is_through_descriptor, loads)) and len(dots) == 1:
        raise NotSpecialized(
            "Triton's own schedule is as fast for a flattened matmul on descriptors", dot.loc
        )
    usual = {
        "num_ctas": 1,
        "maxnreg": None,
        "launch_cooperative_grid": False,
        "max_num_imprecise_acc_default": None,
    }
    for name, value in usual.items():
        if options.get(name) not in (value, None):
            raise NotSpecialized(f"the launch sets {name}", dot.loc)


def _plain_programs(
    function: Function, target: GpuTarget, options: Options, most: Tma, shared_bytes: int
) -> Iterator[Program]:
    """TMA needs shared memory, and our own launcher to make its maps."""
    for tma in reversed(list(Tma)[: most + 1]):
        program = TritonProgram(function, target, options, tma)
        if not program.maps:
            yield program
        try:
            binary = program.binary(_HOPPER, target.warp_size)
        except CompileError:
            continue
        if binary.metadata.shared <= shared_bytes and parameter_count(program, binary) is not None:
            yield program
