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


def static_assert(cond: Any, msg: str = "") -> None:
    """Stops the compile with `msg` unless the compile-time `cond` is true."""
    if not cond:
        raise CompileError(f"static_assert failed{': ' if msg else ''}{msg}")


def static_print(*values: Any, **options: Any) -> None:
    """Prints while the kernel compiles: constants as they are, and the types of run-time values."""
    print(*(v.value.type if isinstance(v, Tensor) else v for v in values), **options)


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """On `cpu_sim`, raises KernelFault with `msg` if `cond` is false in a lane that `mask` selects."""
    holds = truth(cond) if mask is None else truth(cond) | ~truth(mask)
    builder().append("assert", [holds.value], message=str(msg))


def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Prints `prefix` and the values of `args` from each program that gets here."""
    if not isinstance(prefix, str):
        raise CompileError(f"the first argument of a print must be a string, not {prefix!r}")
    builder().append("print", [to_tensor(x).value for x in args], prefix=prefix)
