"""SwiGLU."""

from __future__ import annotations

import functools
from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.arrays import ArrayT, Layout, check_floats, layout_of
from tilewright.ops.pointwise import ElementwiseLaunch, plan_launch
from tilewright.ops.rows import widened


@jit
def gated(up: Any, gate: Any) -> Any:
    """Where the exponential overflows, the quotient is the 0 that it should be."""
    wide = widened(gate)
    return wide / (1 + tl.exp(-wide)) * widened(up)


@functools.lru_cache(maxsize=1024)
def _plan(up: Layout, gate: Layout, out: Layout | None) -> ElementwiseLaunch:
    dtype = check_floats(up=up, gate=gate, out=out or up)
    return plan_launch(gated, {"up": up, "gate": gate}, out, dtype)


def swiglu(up: ArrayT, gate: Any, out: Any = None) -> ArrayT:
    """gate * sigmoid(gate) * up. The inputs broadcast, and `out` may be either of them."""
    plan = _plan(layout_of("up", up), layout_of("gate", gate), None if out is None else layout_of("out", out))
    return plan.run((up, gate), out, ("up", "gate"))


def silu_and_mul(x: ArrayT, out: Any = None) -> ArrayT:
    """SwiGLU of the halves of the last axis: the gate comes first, and then up."""
    shape = layout_of("x", x).shape
    if not shape or shape[-1] % 2:
        raise ValueError(f"the last axis of x must have an even length, but its shape is {shape}")
    return swiglu(x[..., shape[-1] // 2 :], x[..., : shape[-1] // 2], out)
