"""The language's compile-time values: constexprs, pointer types and loop ranges."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.ir import PointerType, ScalarType

if TYPE_CHECKING:  # what is so annotated is a pointer like any other
    _Anything = Any
else:
    _Anything = object


class constexpr:
    """Marks a parameter or local as known at compile time. `constexpr(x)` wraps a global constant."""

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, constexpr) else value

    def __index__(self) -> int:
        return operator.index(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == constexpr(other).value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"constexpr({self.value!r})"


def _forward(name: str) -> None:
    """Lets host code compute with a global constant as with its value."""
    apply: Callable[[Any, Any], Any] = getattr(operator, f"__{name}__")
    setattr(
        constexpr, f"__{name}__", lambda self, other: constexpr(apply(self.value, constexpr(other).value))
    )
    setattr(constexpr, f"__r{name}__", lambda self, other: constexpr(apply(other, self.value)))


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift lt le gt ge".split():  # noqa: SIM905
    _forward(_name)


class const(_Anything):
    """Marks a pointer parameter as one that is only read. A launch warns if the kernel writes through it."""


class PropagateNan(enum.Enum):
    """What `maximum`, `minimum` and `clamp` make of a NaN operand: NONE ignores it, and ALL returns it."""

    NONE = 0
    ALL = 1


def pointer_type(element_ty: ScalarType, address_space: int = 1, const: bool = False) -> PointerType:
    """The dtype of an address of `element_ty`. Cast an integer to it to follow a table of pointers."""
    if not isinstance(element_ty, ScalarType):
        raise CompileError(f"a pointer must point to a number type, not {element_ty!r}")
    return PointerType(element_ty)


class _Loop:
    def __iter__(self) -> Iterator[Any]:
        raise CompileError("this range can only be looped over by a `for` inside a @tw.jit function")


class range(_Loop):
    """A run-time loop's bounds, with hints for the GPU such as `num_stages`."""

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None, num_stages: Any = None, **hints: Any):
        start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
        self.bounds = (start, stop, 1 if step is None else step)
        if unknown := hints.keys() - _LOOP_HINTS:
            raise CompileError(f"range has no parameter '{unknown.pop()}'")
        given = hints | {"num_stages": num_stages}
        self.hints = {name: hint for name, hint in given.items() if hint is not None and hint is not False}


_LOOP_HINTS = {
    "loop_unroll_factor",
    "disallow_acc_multi_buffer",
    "flatten",
    "warp_specialize",
    "disable_licm",
}


class static_range(_Loop):
    """A loop that is unrolled, so that its index is a compile-time constant."""

    def __init__(self, arg1: int, arg2: int | None = None, step: int | None = None) -> None:
        self.bounds = [
            static_int(bound, "a bound of static_range") for bound in range(arg1, arg2, step).bounds
        ]


def condition(arg1: Any, disable_licm: bool = False) -> Any:
    """The test of a `while`. The hint has no effect."""
    return arg1


def static_int(value: Any, what: str) -> int:
    if not isinstance(value, int):
        raise CompileError(f"{what} must be a compile-time integer (tl.constexpr), not {value!r}")
    return int(value)


def static_ints(values: Sequence[Any], what: str) -> tuple[int, ...]:
    """Reads a shape or an order, given as one sequence or spread over the arguments."""
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    return tuple(static_int(value, f"each entry of {what}") for value in values)


def static_axis(axis: Any, rank: int) -> int:
    if not -rank <= static_int(axis, "the axis") < rank:
        raise CompileError(f"there is no axis {axis} in a tile of rank {rank}")
    return int(axis % rank)
