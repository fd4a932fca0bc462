"""Makes dependent launches of the kernels that follow a kernel on their stream.

Each waits for the one before it to end, which has waited in turn. So the stream's order holds for all that a task
of the program writes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.backends.base import Executable
from tilewright.ir import Function
from tilewright.passes.dependent_launch import always_waits, announce, staged_products, wait_late
from tilewright.runtime.compiler import compile_function
from tilewright.workloads.executors.streams import Step
from tilewright.workloads.plan import BatchPlan

_EARLY_BYTES = 320 * 32  # for each warp, which holds them in its registers while it waits
_MOST_RESIDENTS = 4  # programs on a multiprocessor; more would fill its shared memory anyway


def has_dependent_launch(arch: str) -> bool:
    return arch.startswith("sm_") and int(arch[3:]) >= 90


def overlap_launches(steps: Sequence[Step], plan: BatchPlan) -> int:
    """Changes the steps' executables, and returns how many became dependent launches."""
    written = sorted({(f.low, f.high) for batch in plan.batches for f, writes in batch.footprints if writes})
    starts, reach = [low for low, _ in written], [*itertools.accumulate((high for _, high in written), max)]
    last: dict[int, Step | None] = {}  # on each stream, the kernel that the next may overlap
    following: dict[Step, Step] = {}
    dependent, announcing = set(), set()
    for step in steps:
        if step.waits or (step.record is None and step.tasks):
            last = last | {step.stream: None} if step.capturable else {}
        if step.record is None or step.function is None or 0 in step.record.grid:
            continue
        options = step.batch.bound.options
        is_own = options.get("launch_pdl") or options.get("launch_cooperative_grid")
        if (before := last.get(step.stream)) and not is_own:
            dependent.add(step)
            announcing.add(before)
        if before:
            following[before] = step
        # A chain starts with an ordinary launch, or earlier work could still be writing what it takes as constant.
        is_awaitable = not is_own or (before and options.get("launch_pdl") and always_waits(step.function))
        last[step.stream] = step if is_awaitable else None
    for step in dependent | announcing:
        assert step.record and step.function and plan.machine
        changing = {
            use.name
            for use in step.batch.bound.accesses
            if (f := use.footprint()) and (at := bisect.bisect_left(starts, f.high)) and reach[at - 1] > f.low
        }
        constant = frozenset(p.name for p in step.function.params if p.name not in changing)
        options = _Options(step.batch.bound.options)
        share = math.prod(step.record.grid) / plan.machine.units
        if share <= _MOST_RESIDENTS and _starves_followers(step, following):
            options["residents"] = math.ceil(share)
        # Started beside products that fill the card, the next programs would crowd onto what room there is.
        is_late = share >= 0.5 and bool(staged_products(step.function))
        executable = _variant(
            step.function, constant if step in dependent else None, is_late if step in announcing else None,
            plan.target, options,
        )  # fmt: skip
        step.record = replace(step.record, executable=executable)
    return len(dependent)


def _starves_followers(step: Step, following: dict[Step, Step]) -> bool:
    """Whether it uses much shared memory, and the next two launches stream through L1, which is the same memory.

    A multiprocessor divides that anew only when it is idle, and with launches that overlap it never is.
    """
    second = following.get(step)
    chain = [
        each.function for each in (step, second, second and following.get(second)) if each and each.function
    ]
    return [bool(staged_products(function)) for function in chain] == [True, False, False]


class _Options(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


@functools.lru_cache(maxsize=512)
def _variant(
    function: Function,
    constant: frozenset[str] | None,
    announces_late: bool | None,
    target: str,
    options: _Options,
) -> Executable:
    """With no `constant` it does not wait, and with no `announces_late` it does not announce."""
    if constant is not None:
        function = wait_late(function, constant, _EARLY_BYTES * (options.get("num_warps") or 4))
    if announces_late is not None:
        function = announce(function, announces_late)
    return compile_function(function, target, options | ({} if constant is None else {"launch_pdl": True}))
