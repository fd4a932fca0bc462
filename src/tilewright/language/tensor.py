"""A run-time value inside a kernel, and its operators."""

# mypy: disable-error-code="assignment, override"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from tilewright.errors import CompileError
from tilewright.ir import ElementType, Value, types
from tilewright.language.context import builder
from tilewright.language.dtypes import BlockType, check_dtype
from tilewright.language.promotion import common_shape, common_type, literal_type, with_literal
from tilewright.language.releases import Change

if TYPE_CHECKING:
    from tilewright.language.methods import Methods
else:
    Methods = object

F = TypeVar("F", bound=Callable[..., Any])


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: binary(name, other, self) if reflected else binary(name, self, other)


class Tensor(Methods):
    """A scalar or a tile. Most functions of the language are its methods too."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def numel(self) -> int:
        return self.value.type.size

    @property
    def type(self) -> Any:
        return BlockType(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def T(self) -> Tensor:
        return self.trans()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _METHODS:
                raise AttributeError(f"a tile has no attribute '{name}'")
            return _METHODS[name].__get__(self)

    def __getitem__(self, index: Any) -> Tensor:
        return _METHODS["__getitem__"](self, index)

    def __bool__(self) -> bool:
        raise CompileError(f"{self!r} is used where a compile-time constant is needed")

    def __iter__(self) -> Any:
        raise CompileError("a tile cannot be unpacked or iterated over")

    def __repr__(self) -> str:
        return f"a run-time value of type {self.value.type}"

    def __neg__(self) -> Tensor:
        if self.dtype.is_floating() and Change.NEGATED_ZERO.applies:
            return negated(self)
        return binary("sub", constant(0, self.dtype), self)

    def __pos__(self) -> Tensor:
        return self

    def __invert__(self) -> Tensor:
        return binary("xor", self, constant(-1, self.dtype))

    def __pow__(self, other: Any) -> Tensor:
        raise CompileError("tiles have no '**'; multiply, or use libdevice.pow")

    __rpow__ = __pow__
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("quot"), _operator("quot", True)
    __mod__, __rmod__ = _operator("rem"), _operator("rem", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__


_METHODS: dict[str, Any] = {}


def method(function: F, name: str = "") -> F:
    """Makes `x.f(...)` mean `f(x, ...)`."""
    _METHODS[name or function.__name__] = function
    return function


def is_method(name: str) -> bool:
    return name in _METHODS


def emit(name: str, *operands: Tensor, **attrs: Any) -> Tensor:
    return Tensor(builder().value(name, *(x.value for x in operands), **attrs))


def constant(number: Any, dtype: ElementType, shape: tuple[int, ...] = ()) -> Tensor:
    return Tensor(builder().const(number if Change.NEGATIVE_ZERO.applies else number or 0, dtype, shape))


def negated(x: Tensor) -> Tensor:
    """Unlike 0 - x, it flips the sign of a zero too."""
    return emit("mul", x, constant(-1, x.dtype, x.shape))


def to_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else constant(x, literal_type(x))


def stretch(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if common_shape(x.shape, shape) != shape:
        raise CompileError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
    return Tensor(builder().broadcast(x.value, shape))


def broadcast_all(*xs: Tensor) -> list[Tensor]:
    shape = common_shape(*(x.shape for x in xs))
    return [stretch(x, shape) for x in xs]


@method
def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
    overflow_mode: str | None = None,
) -> Tensor:
    """Converts to `dtype`, or with `bitcast` keeps the bits. A narrowed float rounds to even, or "rtz" to zero.

    Into an integer type, a float saturates and an integer wraps, unless `overflow_mode` is "trunc" or "saturate".
    """
    x, dtype = to_tensor(input), check_dtype(dtype)
    if overflow_mode is not None and not bitcast:
        x = _before_overflow(x, dtype, overflow_mode)
    if x.dtype == dtype:
        return x
    if (x.dtype.is_ptr() or dtype.is_ptr()) and (x.dtype.is_floating() or dtype.is_floating()):
        raise CompileError(f"cannot cast {x.dtype} to {dtype}; is a tl.load or an .element_ty missing?")
    if x.dtype.is_ptr() and not dtype.is_ptr():
        return cast(emit("bitcast", x, to=types.i64), dtype)
    if dtype.is_ptr() and x.dtype.is_int():
        x = cast(x, types.i64)
    if bitcast or dtype.is_ptr():
        return emit("bitcast", x, to=dtype)
    if fp_downcast_rounding not in (None, "rtne", "rtz"):
        raise CompileError(f"fp_downcast_rounding must be 'rtne' or 'rtz', not {fp_downcast_rounding!r}")
    nearest = emit("cast", x, to=dtype)
    if fp_downcast_rounding != "rtz" or not (x.dtype.is_floating() and dtype.is_floating()):
        return nearest
    if dtype in types.CODED_FLOATS:
        raise CompileError(f"{dtype} can only be rounded to nearest")
    # A float's bits count its magnitude, so one step towards zero undoes rounding away from it.
    overshot = emit("abs", cast(nearest, x.dtype)) > emit("abs", x)
    bits = cast(nearest, types.integer_type(dtype.bits, signed=False), bitcast=True)
    return cast(bits - cast(overshot, bits.dtype), dtype, bitcast=True)


def _before_overflow(x: Tensor, dtype: Any, mode: str) -> Tensor:
    if mode not in ("trunc", "saturate"):
        raise CompileError(f"overflow_mode must be 'trunc' or 'saturate', not {mode!r}")
    if dtype.kind not in ("int", "uint"):
        return x
    if mode == "trunc" and x.dtype.is_floating() and dtype.bits < 32:
        return cast(x, types.i32)
    if mode == "saturate" and x.dtype.kind in ("int", "uint"):
        low, high = max(dtype.lowest, x.dtype.lowest), min(dtype.highest, x.dtype.highest)
        return binary("min", binary("max", x, low), high)
    return x


_METHODS["to"] = cast


def promote(a: Any, b: Any, divides: bool = False) -> list[Tensor]:
    """Two operands in one dtype and one shape."""
    if isinstance(a, Tensor) == isinstance(b, Tensor):
        a, b = to_tensor(a), to_tensor(b)
    if any(isinstance(x, Tensor) and x.dtype.is_ptr() for x in (a, b)):
        a, b = to_tensor(a), to_tensor(b)
        if a.dtype != b.dtype:
            raise CompileError(f"{a.dtype} and {b.dtype} cannot be combined")
        return broadcast_all(a, b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        dtype = common_type(a.dtype, b.dtype, divides)
    else:
        tile, number = (a, b) if isinstance(a, Tensor) else (b, a)
        dtype = with_literal(tile.dtype, number, divides)
    return broadcast_all(*(lift(x, dtype) if isinstance(x, Tensor) else constant(x, dtype) for x in (a, b)))


def typed(*operands: Any) -> list[Any]:
    """The operands of a comparison or a function, where a literal has a dtype of its own before Triton 3.9."""
    return list(operands if Change.WEAK_LITERALS.applies else map(to_tensor, operands))


def promote_all(*operands: Any) -> list[Tensor]:
    """Like `promote`, for more operands. The tiles meet first, so that each literal is rounded once."""
    tiles = [x for x in operands if isinstance(x, Tensor)] or [to_tensor(x) for x in operands]
    dtype = functools.reduce(common_type, (x.dtype for x in tiles))
    for number in (x for x in operands if not isinstance(x, Tensor)):
        dtype = with_literal(dtype, number, divides=False)
    return broadcast_all(*(lift(x, dtype) if isinstance(x, Tensor) else constant(x, dtype) for x in operands))


def lift(x: Tensor, dtype: ElementType) -> Tensor:
    """A cast that the user did not write, which `widen_offsets` therefore looks through."""
    is_offset = x.dtype is types.i32 and dtype is types.i64
    return emit("cast", x, to=dtype, promoted=True) if is_offset else cast(x, dtype)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_ONE_BIT = {"add": "xor", "sub": "xor", "mul": "and", "max": "or", "min": "and"}
_ON_ONE_BIT |= {name: name for name in ("and", "or", "xor", "eq", "ne")}


def binary(name: str, a: Any, b: Any) -> Tensor:
    """An operator of the language, named as in the IR."""
    if any(isinstance(x, Tensor) and x.dtype.is_ptr() for x in (a, b)):
        return _pointer_arithmetic(name, to_tensor(a), to_tensor(b))
    if name in _COMPARISONS:
        a, b = typed(a, b)
    x, y = promote(a, b, divides=name in ("div", "quot", "rem"))
    if name == "div" and x.dtype.is_int():
        return emit(name, cast(x, types.fp32), cast(y, types.fp32))
    if x.dtype.is_bool():
        if name in _ON_ONE_BIT:
            return emit(_ON_ONE_BIT[name], x, y)
        return cast(emit(name, cast(x, types.i32), cast(y, types.i32)), types.i1)
    if name == "shr" and x.dtype.is_int():  # the left side's own sign picks the kind of shift
        shifted = types.integer_type(x.dtype.bits, (a if isinstance(a, Tensor) else b).dtype.is_int_signed())
        return cast(emit(name, cast(x, shifted), cast(y, shifted)), x.dtype)
    if name == "quot" and x.dtype.is_floating():
        raise CompileError(f"'//' needs integers, not {x.dtype}")
    return emit(name, x, y)


def _pointer_arithmetic(name: str, a: Tensor, b: Tensor) -> Tensor:
    if name in _COMPARISONS:
        return binary(name, cast(a, types.i64), cast(b, types.i64))
    pointer, offset = (b, a) if name == "add" and b.dtype.is_ptr() else (a, b)
    if name not in ("add", "sub") or not offset.dtype.is_int() or not pointer.dtype.is_ptr():
        raise CompileError(f"a pointer can only move by an integer: cannot {name} {a.dtype} and {b.dtype}")
    if offset.dtype not in (types.i32, types.i64):
        offset = cast(offset, types.i32 if offset.dtype.bits < 32 else types.i64)
    return emit("addptr", *broadcast_all(pointer, -offset if name == "sub" else offset))


def truth(x: Any) -> Tensor:
    return cast(x, types.i1)
