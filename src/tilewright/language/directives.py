"""Hints to the compiler."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.language.constants import static_ints
from tilewright.language.context import builder
from tilewright.language.tensor import Tensor, emit, truth


def _hinted(kind: str, x: Any, values: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    per_axis = static_ints([values], "the hint")
    if len(per_axis) != max(len(x.shape), 1):
        raise CompileError(f"{kind} needs one value for each axis of {x!r}")
    return emit("hint", x, kind=kind, values=per_axis)


def multiple_of(input: Any, values: Any) -> Any:
    """Returns `input`, with the promise that each of its runs starts at a multiple of `values` (one per axis)."""
    return _hinted("multiple_of", input, values)


def max_contiguous(input: Any, values: Any) -> Any:
    """Returns `input`, with the promise that it counts up by 1 in runs of `values` lanes (one per axis)."""
    return _hinted("max_contiguous", input, values)


def max_constancy(input: Any, values: Any) -> Any:
    """Returns `input`, with the promise that it is constant in runs of `values` lanes (one per axis)."""
    return _hinted("max_constancy", input, values)


def assume(cond: Any) -> None:
    """Promises that a scalar condition holds, which a GPU's compiler may build on."""
    if isinstance(cond, Tensor):
        builder().append("assume", [truth(cond).value])


def debug_barrier() -> None:
    """Makes a program's GPU threads wait for each other. It does nothing on a CPU."""
    builder().append("barrier", [])


def expect_zero(x: Any, mask: Any) -> Any:
    """Returns `x`, with the promise that it is 0 where `mask` is true."""
    return x
