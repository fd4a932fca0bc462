"""The passes that run before C is generated, for a CPU or an AIE core."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilewright.backends.c.rewrites import join_pointer_steps, strip_hints, widen_dot_operands
from tilewright.ir import ElementType, Function, Op, types
from tilewright.ir.arithmetic import is_narrow_float
from tilewright.passes import run_passes
from tilewright.passes.carried import carry_offsets
from tilewright.passes.fuse_dots import fuse_dots
from tilewright.passes.narrow_floats import widen_float_arithmetic
from tilewright.passes.simplify import simplify
from tilewright.passes.views import expand_views


def prepare(
    function: Function, fuse: bool, operand_type: Callable[[Op], ElementType] = lambda dot: dot.result.dtype
) -> Function:
    return run_passes(
        function,
        expand_views,
        strip_hints,
        simplify,
        carry_offsets,
        partial(widen_float_arithmetic, dtypes=list(filter(is_narrow_float, types.SCALAR_TYPES))),
        partial(widen_dot_operands, operand_type=operand_type),
        *[fuse_dots] * fuse,
        join_pointer_steps,
        simplify,
    )
