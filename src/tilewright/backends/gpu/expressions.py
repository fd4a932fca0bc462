"""The Triton expression for each legal op that has no region."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.ir import ElementType, Op, PointerType, TileType, types
from tilewright.ir.ops import BINARY_MATH, UNARY_MATH

Shape = tuple[int, ...]

# Python's precedences, loosest first.
_COMPARE, _OR, _XOR, _AND, _SHIFT, _SUM, _PRODUCT, _UNARY, _ATOM = range(9)


@dataclass(frozen=True)
class Expr:
    """Triton text for a value. Broadcasts are left to Triton, so its own shape may be smaller."""

    text: str
    type: TileType  # of the value that it stands for
    shape: Shape  # that Triton gives the text
    precedence: int = _ATOM
    constant: Any = None  # the number that fills it, if one does
    layout: str = ""  # in Gluon, of a tile whose text has a smaller shape

    def at_least(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    @property
    def whole(self) -> Expr:
        """The same value, with its full shape."""
        shape = self.type.shape
        if self.shape == shape:
            return self
        if self.layout:
            text = f"tl.broadcast({self.text}, tl.full({list(shape)}, 0, tl.int1, {self.layout}))[0]"
            return Expr(text, self.type, shape)
        if self.constant is not None:
            return replace(self, text=_typed(self.constant, self.type.element, shape), shape=shape)
        return Expr(f"tl.broadcast_to({self.text}, {list(shape)})", self.type, shape)

    @property
    def bare(self) -> Expr:
        """A plain literal, if beside a tensor of its own dtype that means the same."""
        number, dtype = self.constant, self.type.element
        if number is None or not _keeps_its_value(number, dtype) or dtype not in _LITERAL_TYPES:
            return self
        return replace(self, text=_literal(number), precedence=_UNARY)

    @property
    def converted(self) -> str:
        """For a place where Triton casts what it is given, as a store does."""
        plain = self.constant is not None and _keeps_its_value(self.constant, self.type.element)
        return _literal(self.constant) if plain and not self.type.element.is_fp8() else self.text


_LITERAL_TYPES = (types.i32, types.i64, types.fp32)


def type_name(dtype: ElementType) -> str:
    if isinstance(dtype, PointerType):
        return f"tl.pointer_type({type_name(dtype.element_ty)})"
    return f"tl.{dtype.long_name}"


def _literal(number: Any) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _is_negative_zero(number: Any) -> bool:
    return number == 0 and math.copysign(1, number) < 0


def _keeps_its_value(number: Any, dtype: ElementType) -> bool:
    """Whether Triton's own choice of type for this literal, i32 or fp32, holds it exactly."""
    if not dtype.is_floating():
        return abs(number) < 2**31
    if number == 0 or not math.isfinite(number):
        return not _is_negative_zero(number)
    return 2**-126 <= abs(number) < 2**127 and float(np.float32(number)) == number


def _typed(number: Any, dtype: ElementType, shape: Shape) -> str:
    def converted(text: str) -> str:
        return f"{text}.to({type_name(dtype)})"

    if dtype.is_ptr():
        return converted(_typed(number, types.i64, shape))
    if dtype.is_floating() and _is_negative_zero(number):  # Triton reads the literal as +0.0
        zero = f"tl.full({list(shape)}, 0x80000000, tl.uint32).to(tl.float32, bitcast=True)"
        return zero if dtype is types.fp32 else converted(zero)
    if (
        dtype.is_fp8() or dtype is types.bf16
    ):  # Triton has no fp8 constants, and rounds bf16's to six decimals
        return converted(_typed(number, types.fp32, shape))
    return f"tl.full({list(shape)}, {_literal(number)}, {type_name(dtype)})"


def expression(op: Op, operands: Sequence[Expr]) -> Expr:
    """For an op with no result or with several, only the text counts."""
    return _SPELLINGS[op.name](op, *operands)


def keywords(op: Op, *names: str) -> list[str]:
    """The op's hints of these names, as keyword arguments."""
    return [f"{name}={op.attrs[name]!r}" for name in names if op.attrs.get(name) not in (None, "")]


def call(op: Op, function: str, *arguments: Any) -> Expr:
    """A call whose result has the op's full shape."""
    result = op.results[0].type if op.results else TileType(types.i1)
    return Expr(f"{function}({', '.join(map(str, arguments))})", result, result.shape)


def _lanewise(op: Op, text: str, operands: Sequence[Expr], precedence: int = _ATOM) -> Expr:
    shape, layout = np.broadcast_shapes(*(x.shape for x in operands)), max(x.layout for x in operands)
    return Expr(text, op.result.type, shape, precedence, layout=layout)


def _with_literals(operands: Sequence[Expr]) -> list[Expr]:
    """One operand must stay typed."""
    if all(x.constant is not None for x in operands):
        return [operands[0], *(x.bare for x in operands[1:])]
    return [x.bare for x in operands]


_SPELLINGS: dict[str, Callable[..., Expr]] = {}


def spells(*names: str) -> Callable[[Callable[..., Expr]], Callable[..., Expr]]:
    def register(spelling: Callable[..., Expr]) -> Callable[..., Expr]:
        _SPELLINGS.update(dict.fromkeys(names, spelling))
        return spelling

    return register


_OPERATORS = {
    **{"add": ("+", _SUM), "addptr": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT)},
    **{"div": ("/", _PRODUCT), "quot": ("//", _PRODUCT), "rem": ("%", _PRODUCT)},
    **{
        "and": ("&", _AND),
        "or": ("|", _OR),
        "xor": ("^", _XOR),
        "shl": ("<<", _SHIFT),
        "shr": (">>", _SHIFT),
    },
    **{"eq": ("==", _COMPARE), "ne": ("!=", _COMPARE), "lt": ("<", _COMPARE), "le": ("<=", _COMPARE)},
    **{"gt": (">", _COMPARE), "ge": (">=", _COMPARE)},
}


@spells(*_OPERATORS)
def _operator(op: Op, a: Expr, b: Expr) -> Expr:
    dtype = a.type.element
    if op.attrs.get("precise") and (op.name == "rem" or dtype is types.fp32):
        return _function(op, a, b)
    if op.name == "xor" and b.constant is True:
        return _lanewise(op, f"~{a.at_least(_UNARY)}", [a], _UNARY)
    symbol, precedence = _OPERATORS[op.name]
    left, right = _with_literals([a, b])
    text = f"{left.at_least(max(precedence, _OR))} {symbol} {right.at_least(precedence + 1)}"
    return _lanewise(op, text, [a, b], precedence)


_TRITON_MATH = ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "erf", "floor", "ceil")
_FUNCTIONS = {
    **{name: f"libdevice.{name}" for name in (*UNARY_MATH, *BINARY_MATH)},
    **{name: f"tl.{name}" for name in (*_TRITON_MATH, "abs", "fma", "umulhi")},
    "rint": "libdevice.nearbyint",  # the name that every vendor has
}
_PRECISE = {name: f"libdevice.{name}" for name in _TRITON_MATH} | {"rem": "libdevice.fmod"}
_PRECISE_FP32 = _PRECISE | {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}


@spells(*_FUNCTIONS)
def _function(op: Op, *xs: Expr) -> Expr:
    precise = (
        (_PRECISE_FP32 if op.result.dtype is types.fp32 else _PRECISE) if op.attrs.get("precise") else {}
    )
    name = precise.get(op.name) or _FUNCTIONS[op.name]
    return _lanewise(op, f"{name}({', '.join(x.text for x in xs)})", xs)


@spells("max", "min", "max_nan", "min_nan")
def _extreme(op: Op, a: Expr, b: Expr) -> Expr:
    left, right = _with_literals([a, b])
    nan = ", propagate_nan=tl.PropagateNan.ALL" if op.name.endswith("nan") else ""
    return _lanewise(op, f"tl.{op.name[:3]}imum({left.text}, {right.text}{nan})", [a, b])


@spells("select")
def _select(op: Op, condition: Expr, a: Expr, b: Expr) -> Expr:
    both_plain = op.result.dtype in (types.i32, types.fp32)
    left, right = (a.bare, b.bare) if both_plain else _with_literals([a, b])
    return _lanewise(op, f"tl.where({condition.text}, {left.text}, {right.text})", [condition, a, b])


@spells("cast", "bitcast")
def _cast(op: Op, x: Expr) -> Expr:
    to = op.attrs["to"]
    same_bits = op.name == "bitcast" and not to.is_ptr() and not x.type.element.is_ptr()
    arguments = [type_name(to), *keywords(op, "fp_downcast_rounding"), *["bitcast=True"] * same_bits]
    return _lanewise(op, f"{x.at_least(_ATOM)}.to({', '.join(arguments)})", [x])


@spells("hint")
def _hint(op: Op, x: Expr) -> Expr:
    if x.constant is not None:
        return x
    values = list(op.attrs["values"])
    return call(op, f"tl.{op.attrs['kind']}", x.whole.text, values if len(values) > 1 else values[0])


@spells("gpu.opaque")
def _opaque(op: Op, x: Expr) -> Expr:
    return _lanewise(
        op, f'tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [{x.text}], tl.int32, True, 1)', [x]
    )


@spells("gpu.unforeseen")
def _unforeseen(op: Op) -> Expr:
    return call(op, "tl.inline_asm_elementwise", '"mov.u32 $0, %smid;"', '"=r"', [], "tl.int32", False, 1)


@spells("libdevice")
def _libdevice(op: Op, *xs: Expr) -> Expr:
    return call(op, f"libdevice.{op.attrs['function']}", *(x.whole.text for x in xs))


@spells("ptx", "ptx_effect")
def _ptx(op: Op, *xs: Expr) -> Expr:
    args, dtypes = ", ".join(x.whole.text for x in xs), ", ".join(map(type_name, op.attrs["to"]))
    texts = ascii(op.attrs["text"]), ascii(op.attrs["constraints"]), f"[{args}]"
    results = f"({dtypes})" if len(op.results) > 1 else dtypes
    return call(op, "tl.inline_asm_elementwise", *texts, results, not op.traits.ordered, op.attrs["pack"])


@spells("const")
def _const(op: Op) -> Expr:
    number = op.attrs["value"]
    return Expr(_typed(number, op.result.dtype, ()), op.result.type, (), constant=number)


@spells("arange")
def _arange(op: Op) -> Expr:
    start, end = op.attrs["start"], op.attrs["end"]
    if start < 0:  # Triton takes no negative bound
        return Expr(f"tl.arange(0, {end - start}) - {-start}", op.result.type, op.result.shape, _SUM)
    return call(op, "tl.arange", start, end, *filter(None, [op.attrs.get("layout")]))


@spells("program_id", "num_programs")
def _grid_query(op: Op) -> Expr:
    return call(op, f"tl.{op.name}", op.attrs["axis"])


@spells("broadcast")
def _broadcast(op: Op, x: Expr) -> Expr:
    return replace(x, type=op.result.type, layout=op.attrs.get("layout", x.layout))


@spells("reshape")
def _reshape(op: Op, x: Expr) -> Expr:
    if not x.shape:
        return _broadcast(op, x)
    # Triton follows contiguity through x[:, None], but not through tl.reshape.
    axes = list(zip(x.type.shape, x.shape))
    index, shape = [], []
    for extent in op.result.shape:
        kept = bool(axes) and axes[0][0] == extent
        if not kept and extent != 1:
            break
        index.append(":" if kept else "None")
        shape.append(axes.pop(0)[1] if kept else 1)
    if axes or len(shape) < len(op.result.shape):
        return call(op, "tl.reshape", x.whole.text, list(op.result.shape))
    return Expr(f"{x.at_least(_ATOM)}[{', '.join(index)}]", op.result.type, tuple(shape))


@spells("permute")
def _permute(op: Op, x: Expr) -> Expr:
    order = list(op.attrs["order"])
    if not x.shape:
        return _broadcast(op, x)
    text = f"tl.trans({x.text})" if order == [1, 0] else f"tl.permute({x.text}, {order})"
    return Expr(text, op.result.type, tuple(x.shape[axis] for axis in order))


@spells("join", "split", "gather", "sort")
def _rearrange(op: Op, *xs: Expr) -> Expr:
    return call(op, f"tl.{op.name}", *(x.whole.text for x in xs), *keywords(op, "axis", "descending"))


@spells("extract_slice", "insert_slice")
def _slice(op: Op, *xs: Expr) -> Expr:
    """As methods, which every release of Triton-Ascend has, while the functions move between modules."""
    count = 1 + (op.name == "insert_slice")
    tile, *part = (x.whole.text for x in xs[:count])
    starts, sizes = (
        f"[{', '.join(x.bare.text for x in xs[count:])}]",
        op.attrs.get("sizes", op.operands[1].shape),
    )
    holder = tile if tile.isidentifier() else f"({tile})"
    if not sizes:
        return call(op, f"{holder}.get_element", starts)
    return call(op, f"{holder}.{op.name}", *part, starts, list(sizes), list(op.attrs["steps"]))


@spells("reduce", "scan")
def _along_axis(op: Op, x: Expr) -> Expr:
    names = {"add": "sum"} if op.traits.reduces else {"add": "cumsum", "mul": "cumprod"}
    return call(
        op, f"tl.{names.get(op.attrs['kind'], op.attrs['kind'])}", x.whole.text, *keywords(op, "axis")
    )


@spells("histogram")
def _histogram(op: Op, x: Expr) -> Expr:
    values, bins = x.whole.at_least(_OR), op.attrs["bins"]
    return call(op, "tl.histogram", values, bins, f"mask=({values} >= 0) & ({values} < {bins})")


@spells("dot")
def _dot(op: Op, a: Expr, b: Expr, acc: Expr) -> Expr:
    arguments = [a.whole.text, b.whole.text, *[acc.whole.text] * (acc.constant != 0)]
    if a.type.element is types.fp32:
        arguments.append(f'input_precision="{op.attrs.get("precision", "ieee")}"')
    if op.result.dtype is not types.fp32:
        arguments.append(f"out_dtype={type_name(op.result.dtype)}")
    return call(op, "tl.dot", *arguments, *keywords(op, "max_num_imprecise_acc"))


@spells("tma.load")
def _tma_load(op: Op, *coordinates: Expr) -> Expr:
    return call(op, f"{op.attrs['map'].name}.load", f"[{', '.join(x.text for x in coordinates)}]")


@spells("tma.store")
def _tma_store(op: Op, x: Expr, *coordinates: Expr) -> Expr:
    return call(
        op, f"{op.attrs['map'].name}.store", f"[{', '.join(x.text for x in coordinates)}]", x.whole.text
    )


@spells("view")
def _block_pointer(op: Op, base: Expr, *numbers: Expr) -> Expr:
    rank = len(op.attrs["block"])
    texts = [
        x.bare.text if k < 2 * rank or x.constant is not None else f"{x.at_least(_ATOM)}.to(tl.int32)"
        for k, x in enumerate(numbers)
    ]
    shape, strides, offsets = (f"[{', '.join(texts[k : k + rank])}]" for k in range(0, 3 * rank, rank))
    order = list(op.attrs.get("order") or reversed(range(rank)))
    return call(op, "tl.make_block_ptr", base.text, shape, strides, offsets, list(op.attrs["block"]), order)


@spells("view_mask")
def _boundary_check(op: Op, *numbers: Expr) -> Expr:
    return Expr(str(op.attrs["axes"]), op.result.type, op.result.shape)


@spells("load")
def _load(op: Op, pointer: Expr, mask: Expr | None = None, other: Expr | None = None) -> Expr:
    masked = [f"mask={mask.text}", f"other={other.converted}"] if mask and other else []
    if mask and other and op.pointer.made_by("view"):
        masked = [
            f"boundary_check={mask.text}",
            f'padding_option="{"zero" if other.constant == 0 else "nan"}"',
        ]
    hints = keywords(op, "cache_modifier", "eviction_policy", "volatile")
    return call(op, "tl.load", pointer.whole.text, *masked, *hints)


@spells("store", "atomic")
def _store(op: Op, pointer: Expr, x: Expr, mask: Expr | None = None) -> Expr:
    name = "tl.store" if op.name == "store" else f"tl.atomic_{op.attrs['kind']}"
    hints = keywords(op, "cache_modifier", "eviction_policy", "sem", "scope")
    if op.pointer.made_by("view"):
        return call(
            op, name, pointer.text, x.whole.text, *([f"boundary_check={mask.text}"] if mask else []), *hints
        )
    return call(op, name, pointer.whole.text, x.converted, *([f"mask={mask.text}"] if mask else []), *hints)


@spells("atomic_cas")
def _atomic_cas(op: Op, *xs: Expr) -> Expr:
    return call(op, "tl.atomic_cas", *(x.whole.text for x in xs), *keywords(op, "sem", "scope"))


@spells("barrier")
def _barrier(op: Op) -> Expr:
    return call(op, "tl.debug_barrier")


@spells("launch.wait", "launch.dependents")
def _launch_order(op: Op) -> Expr:
    text = f"griddepcontrol.{'wait' if op.name == 'launch.wait' else 'launch_dependents'}; // $0"
    return call(op, "tl.inline_asm_elementwise", repr(text), '"=r"', [], "tl.int32", False, 1)


@spells("assume")
def _assume(op: Op, condition: Expr) -> Expr:
    return Expr("pass", condition.type, ()) if condition.shape else call(op, "tl.assume", condition.text)


@spells("assert")
def _assert(op: Op, condition: Expr) -> Expr:
    return call(op, "tl.device_assert", condition.text, ascii(op.attrs.get("message", "")))


@spells("print")
def _print(op: Op, *xs: Expr) -> Expr:
    prefix = op.attrs.get("prefix", "").encode("ascii", "replace").decode()
    return call(op, "tl.device_print", repr(prefix), *(x.whole.text for x in xs), *keywords(op, "hex"))
