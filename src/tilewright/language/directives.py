"""Hints to the compiler, assertions and printing."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.language.constants import static_ints
from tilewright.language.context import builder
from tilewright.language.tensor import Tensor, emit, to_tensor, truth


def _hinted(kind: str, x: Any, values: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    per_axis = static_ints([values], "the hint")
    if len(per_axis) != max(len(x.shape), 1):
        raise CompileError(f"{kind} needs one value for each axis of {x!r}")
    return emit("hint", x, kind=kind, values=per_axis)


def multiple_of(input: Any, values: Any) -> Any:
    return _hinted("multiple_of", input, values)


def max_contiguous(input: Any, values: Any) -> Any:
    return _hinted("max_contiguous", input, values)


def max_constancy(input: Any, values: Any) -> Any:
    return _hinted("max_constancy", input, values)


def assume(cond: Any) -> None:
    if isinstance(cond, Tensor):
        builder().append("assume", [truth(cond).value])


def debug_barrier() -> None:
    builder().append("barrier", [])


def static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise CompileError(f"static_assert failed{': ' if msg else ''}{msg}")


def static_print(*values: Any, **options: Any) -> None:
    print(*(v.value.type if isinstance(v, Tensor) else v for v in values), **options)


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    holds = truth(cond) if mask is None else truth(cond) | ~truth(mask)
    builder().append("assert", [holds.value], message=str(msg))


def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    if not isinstance(prefix, str):
        raise CompileError(f"the first argument of a print must be a string, not {prefix!r}")
    builder().append("print", [to_tensor(x).value for x in args], prefix=prefix)
