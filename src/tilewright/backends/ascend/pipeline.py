"""From simplified IR to steps on storages that have addresses. `program.py` then adds the events."""

from __future__ import annotations

from functools import partial

from tilewright.backends.ascend.legalize import legalize
from tilewright.backends.ascend.lowering import lower
from tilewright.ir import Function
from tilewright.onchip.plan import plan_memory
from tilewright.onchip.planning import Planned, capacities, with_plain_offsets
from tilewright.passes import run_passes
from tilewright.passes.broadcasts import delay_broadcasts
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.fuse_dots import fuse_dots
from tilewright.passes.views import expand_views
from tilewright.targets import ChipTarget


def plan(function: Function, target: ChipTarget, multibuffer: bool) -> Planned:
    legal = run_passes(
        function,
        expand_views,
        with_plain_offsets,
        delay_broadcasts,
        *[fuse_dots] * function.attrs.get("enable_fp_fusion", True),
        partial(legalize, target=target),
        remove_dead_code,
    )
    body, capacity = lower(legal, target), capacities(function, target)
    report = plan_memory(function.name, body, target.name, capacity, target.alignment, multibuffer)
    return Planned(function, body, report)
