"""Every operation, defined once: its type rule, its effects and, if it is pure, its NumPy meaning.

Operands never broadcast or convert by themselves: `broadcast` and `cast` are explicit. Attributes
that a definition doesn't name are hints, which passes keep and a back end may ignore.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import CompileError
from tilewright.ir import arithmetic, types
from tilewright.ir.arithmetic import Array
from tilewright.ir.nodes import Op, Value
from tilewright.ir.traits import Meaning, define
from tilewright.ir.types import PointerType, TileType


def _require(condition: Any, op: Op, problem: str) -> None:
    if not condition:
        given = ", ".join(str(v.type) for v in op.operands)
        raise CompileError(f"{op.name}({given}): {problem}", op.loc)


def _types(values: Sequence[Value]) -> list[TileType]:
    return [v.type for v in values]


# Elementwise operations on operands of one type.

_FLOAT, _INTEGER = ("float",), ("int", "uint")
_NUMBER, _BITS = _FLOAT + _INTEGER, (*_INTEGER, "bool")


def _elementwise(name: str, arity: int, kinds: tuple[str, ...], fn: Meaning, compares: bool = False) -> None:
    def infer(op: Op) -> list[TileType]:
        first = op.operands[0].type
        _require(_types(op.operands) == [first] * arity, op, f"needs {arity} operands of one type")
        _require(first.element.kind in kinds, op, f"is not defined for {first.element}")
        return [TileType(types.i1, first.shape) if compares else first]

    def evaluate(op: Op, *xs: Array) -> Array:
        dtype = op.operands[0].dtype
        if not arithmetic.is_narrow_float(dtype):
            return fn(*xs)
        result = fn(*(x.astype(np.float32) for x in xs))
        return result if compares else arithmetic.convert(result, types.fp32, dtype)

    commutative = name in ("add", "mul", "and", "or", "xor")
    define(name, evaluate, elementwise=True, compares=compares, commutative=commutative)(infer)


_elementwise("add", 2, _NUMBER, np.add)  # with `rounded`, add, sub and mul must not fuse with anything
_elementwise("sub", 2, _NUMBER, np.subtract)
_elementwise("mul", 2, _NUMBER, np.multiply)
_elementwise("div", 2, _FLOAT, np.divide)  # hint: precise, for a correctly rounded result on a GPU
_elementwise("quot", 2, _INTEGER, arithmetic.quotient)
_elementwise("rem", 2, _NUMBER, arithmetic.remainder)
_elementwise("max", 2, _NUMBER, np.fmax)  # drops NaN
_elementwise("min", 2, _NUMBER, np.fmin)
_elementwise("max_nan", 2, _FLOAT, np.maximum)  # keeps NaN
_elementwise("min_nan", 2, _FLOAT, np.minimum)
_elementwise("and", 2, _BITS, np.bitwise_and)
_elementwise("or", 2, _BITS, np.bitwise_or)
_elementwise("xor", 2, _BITS, np.bitwise_xor)
_elementwise("shl", 2, _INTEGER, arithmetic.shift_left)
_elementwise("shr", 2, _INTEGER, arithmetic.shift_right)  # arithmetic if the type is signed
_elementwise("umulhi", 2, _INTEGER, arithmetic.high_product)
_elementwise("abs", 1, _NUMBER, np.abs)
_elementwise("fma", 3, _FLOAT, arithmetic.fused_multiply_add)

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
for _name, _comparison in COMPARISONS.items():
    _elementwise(_name, 2, (*_NUMBER, "bool") if _name in ("eq", "ne") else _NUMBER, _comparison, True)

# Named as in C's math.h and in libdevice. Hint: precise, where the kernel named libdevice's version.
UNARY_MATH: dict[str, Meaning] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan")},
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "round": arithmetic.round_half_away,
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asinh", "acosh", "atanh")},
    **{
        name: arithmetic.from_libm(name)
        for name in ("erf", "erfc", "lgamma", "tgamma", "j0", "j1", "y0", "y1")
    },
}
BINARY_MATH: dict[str, Meaning] = {"pow": np.power, "atan2": np.arctan2, "copysign": np.copysign}
BINARY_MATH |= {"hypot": np.hypot, "nextafter": np.nextafter}
BINARY_MATH |= {name: arithmetic.from_libm(name, "id") for name in ("jn", "yn")}  # the order is a whole float
for _arity, _table in ((1, UNARY_MATH), (2, BINARY_MATH)):
    for _name, _function in _table.items():
        _elementwise(_name, _arity, _FLOAT, _function)


@define("select", lambda op, c, a, b: np.where(c, a, b), elementwise=True, moves=True)
def _select(op: Op) -> list[TileType]:
    condition, a, b = op.operands
    _require(a.type == b.type and condition.type == TileType(types.i1, a.shape), op, "types don't match")
    return [a.type]


@define(
    "cast",
    lambda op, x: arithmetic.convert(x, op.operands[0].dtype, op.attrs["to"]),
    elementwise=True,
    moves=True,
)
def _cast(op: Op) -> list[TileType]:
    """cast(x) {to}: converts a number."""
    _require(not op.operands[0].dtype.is_ptr() and not op.attrs["to"].is_ptr(), op, "pointers need bitcast")
    return [TileType(op.attrs["to"], op.operands[0].shape)]


@define("bitcast", lambda op, x: np.asarray(x).view(op.attrs["to"].numpy), elementwise=True, moves=True)
def _bitcast(op: Op) -> list[TileType]:
    """bitcast(x) {to}: the same bits; a pointer counts as 64."""
    _require(op.operands[0].dtype.bits == op.attrs["to"].bits, op, f"{op.attrs['to']} has another width")
    return [TileType(op.attrs["to"], op.operands[0].shape)]


def _advance(op: Op, pointer: Array, offset: Array) -> Array:
    return pointer + offset.astype(np.int64) * op.result.dtype.element_ty.itemsize


@define("addptr", _advance, elementwise=True)
def _addptr(op: Op) -> list[TileType]:
    """addptr(pointer, offset): the offset counts elements."""
    pointer, offset = op.operands
    fits = pointer.dtype.is_ptr() and offset.dtype.kind in _INTEGER and pointer.shape == offset.shape
    _require(fits, op, "needs a pointer and an integer of one shape")
    return [pointer.type]


@define("hint", lambda op, x: x, elementwise=True, moves=True)
def _hint(op: Op) -> list[TileType]:
    """hint(x) {kind, values}: x, with Triton's multiple_of, max_contiguous or max_constancy."""
    return [op.operands[0].type]


# Sources of values.


@define("const", lambda op: op.attrs["dtype"].numpy.type(op.attrs["value"]))
def _const(op: Op) -> list[TileType]:
    """const() {value, dtype}: a scalar."""
    return [TileType(op.attrs["dtype"])]


@define("arange", lambda op: np.arange(op.attrs["start"], op.attrs["end"], dtype=np.int32))
def _arange(op: Op) -> list[TileType]:
    return [TileType(types.i32, (op.attrs["end"] - op.attrs["start"],))]


@define("program_id", asks_grid=True)
@define("num_programs", asks_grid=True)
def _grid_query(op: Op) -> list[TileType]:
    _require(op.attrs["axis"] in (0, 1, 2), op, f"the axis must be 0, 1 or 2, not {op.attrs['axis']}")
    return [TileType(types.i32)]


# Shapes.


@define("broadcast", lambda op, x: np.broadcast_to(x, op.attrs["shape"]), layout=True)
def _broadcast(op: Op) -> list[TileType]:
    """broadcast(x) {shape}: x is a scalar, or has the same rank and repeats along its axes of extent 1."""
    (x,), shape = op.operands, op.attrs["shape"]
    fits = not x.shape or (len(x.shape) == len(shape) and all(a in (1, b) for a, b in zip(x.shape, shape)))
    _require(fits, op, f"cannot broadcast to {list(shape)}")
    return [TileType(x.dtype, shape)]


@define("reshape", lambda op, x: np.reshape(x, op.attrs["shape"]), layout=True)
def _reshape(op: Op) -> list[TileType]:
    """reshape(x) {shape}: row-major. Either side may be a scalar."""
    (x,), shape = op.operands, op.attrs["shape"]
    _require(x.type.size == math.prod(shape), op, f"{list(shape)} has another number of elements")
    return [TileType(x.dtype, shape)]


@define("permute", lambda op, x: np.transpose(x, op.attrs["order"]), layout=True)
def _permute(op: Op) -> list[TileType]:
    """permute(x) {order}: axis k of the result is axis order[k] of x."""
    (x,), order = op.operands, op.attrs["order"]
    _require(sorted(order) == list(range(len(x.shape))), op, f"{list(order)} is no order of the axes")
    return [TileType(x.dtype, tuple(x.shape[axis] for axis in order))]


@define("join", lambda op, a, b: np.stack([a, b], axis=-1))
def _join(op: Op) -> list[TileType]:
    a, b = op.operands
    _require(a.type == b.type, op, "types don't match")
    return [TileType(a.dtype, (*a.shape, 2))]


@define("split", lambda op, x: (x[..., 0], x[..., 1]))
def _split(op: Op) -> list[TileType]:
    (x,) = op.operands
    _require(x.shape[-1:] == (2,), op, "the last axis must have extent 2")
    return [TileType(x.dtype, x.shape[:-1])] * 2


def _take(op: Op, x: Array, index: Array) -> Array:
    axis = op.attrs["axis"]
    return np.take_along_axis(x, np.clip(index.astype(np.int64), 0, x.shape[axis] - 1), axis)


@define("gather", _take)
def _gather(op: Op) -> list[TileType]:
    """gather(x, index) {axis}: NumPy's take_along_axis, with the index clamped to the axis."""
    x, index = op.operands
    fits = len(x.shape) == len(index.shape) and _without_axis(op, x) == _without_axis(op, index)
    _require(fits and index.dtype.kind in _INTEGER, op, "needs integer indices that match on the other axes")
    return [TileType(x.dtype, index.shape)]


# Triton-Ascend's slices, which only a target with its compiler is given. The starts are i32 scalars. An axis that
# is taken whole, in steps of 1, ignores its start.


def sliced_axes(op: Op) -> list[int]:
    """Those of which a slice is only a part."""
    whole, steps = op.operands[0].shape, op.attrs["steps"]
    sizes = op.operands[1].shape if op.name == "insert_slice" else op.attrs["sizes"] or [1] * len(whole)
    return [axis for axis, extent in enumerate(whole) if (sizes[axis], steps[axis]) != (extent, 1)]


def _extract(op: Op, x: Array, *starts: Array) -> Array:
    for axis in sliced_axes(op):
        lanes = np.arange(op.attrs["sizes"][axis] if op.attrs["sizes"] else 1) * op.attrs["steps"][axis]
        x = np.take(x, starts[axis] + lanes, axis, mode="clip")
    return x.reshape(op.attrs["sizes"])


def _insert(op: Op, x: Array, part: Array, *starts: Array) -> Array:
    places = [np.arange(extent) for extent in part.shape]
    for axis in sliced_axes(op):
        lanes = starts[axis] + places[axis] * op.attrs["steps"][axis]
        kept = (lanes >= 0) & (lanes < x.shape[axis])
        places[axis], part = lanes[kept], np.compress(kept, part, axis)
    result = np.array(x)
    result[np.ix_(*places)] = part
    return result


@define("extract_slice", _extract)  # extract_slice(x, *starts) {sizes, steps}; with no sizes, a scalar
@define("insert_slice", _insert)  # insert_slice(x, part, *starts) {steps}
def _slice(op: Op) -> list[TileType]:
    x, starts = op.operands[0], op.operands[1 + (op.name == "insert_slice") :]
    _require(_types(starts) == [TileType(types.i32)] * len(x.shape), op, "needs an i32 scalar for each axis")
    return [TileType(x.dtype, op.attrs.get("sizes", x.shape))]


# Operations along an axis. The order in which lanes combine is the back end's choice.

REDUCTIONS = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.fmax,
    "min": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _without_axis(op: Op, x: Value) -> tuple[int, ...]:
    axis = op.attrs["axis"]
    _require(0 <= axis < len(x.shape), op, f"there is no axis {axis}")
    return x.shape[:axis] + x.shape[axis + 1 :]


def _combine_along(op: Op, x: Array) -> Array:
    dtype, ufunc = op.result.dtype, REDUCTIONS[op.attrs["kind"]]
    wide = x.astype(np.float32) if arithmetic.is_narrow_float(dtype) else x
    if op.traits.scans:
        return ufunc.accumulate(wide, axis=op.attrs["axis"], dtype=wide.dtype).astype(dtype.numpy)
    start = arithmetic.identity_of(op.attrs["kind"], dtype)
    return ufunc.reduce(wide, axis=op.attrs["axis"], dtype=wide.dtype, initial=start).astype(dtype.numpy)


@define("reduce", _combine_along, reduces=True)
@define("scan", _combine_along, scans=True)
def _reduce_or_scan(op: Op) -> list[TileType]:
    """reduce(x) {kind, axis} drops the axis; scan(x) {kind, axis} is inclusive. `kind` names a binary op."""
    (x,), kind = op.operands, op.attrs["kind"]
    kinds = _BITS if kind in ("and", "or", "xor") else _NUMBER
    _require(kind in REDUCTIONS and x.dtype.kind in kinds, op, f"'{kind}' is not defined for {x.dtype}")
    rest = _without_axis(op, x)
    return [x.type if op.traits.scans else TileType(x.dtype, rest)]


@define("reduce_with", reduces=True)
@define("scan_with", scans=True)
def _reduce_or_scan_with(op: Op) -> list[TileType]:
    """reduce_with(*xs) {axis} and scan_with likewise. The region combines scalars: (*left, *right) -> *both."""
    (region,), scalars = op.regions, [TileType(x.dtype) for x in op.operands]
    _require(len({x.shape for x in op.operands}) == 1, op, "the inputs must have one shape")
    fits = _types(region.params) == scalars * 2 and _types(region.yields) == scalars
    _require(fits, op, f"the combining function must return {scalars}, not {_types(region.yields)}")
    rest = _without_axis(op, op.operands[0])
    return [x.type if op.traits.scans else TileType(x.dtype, rest) for x in op.operands]


def _sorted(op: Op, x: Array) -> Array:
    wide = x.astype(np.float32) if arithmetic.is_narrow_float(op.result.dtype) else x
    ascending = np.sort(wide, axis=-1).astype(x.dtype)
    return ascending[..., ::-1] if op.attrs["descending"] else ascending


@define("sort", _sorted)
def _sort(op: Op) -> list[TileType]:
    """sort(x) {descending}: along the last axis."""
    (x,) = op.operands
    _require(x.shape and x.dtype.kind in _NUMBER, op, "needs a tile of numbers")
    return [x.type]


def _count(op: Op, x: Array) -> Array:
    bins = op.attrs["bins"]
    return np.bincount(x[(x >= 0) & (x < bins)], minlength=bins).astype(np.int32)


@define("histogram", _count)
def _histogram(op: Op) -> list[TileType]:
    """histogram(x) {bins}: how often each of 0 .. bins - 1 occurs; other values don't count."""
    (x,) = op.operands
    _require(len(x.shape) == 1 and x.dtype is types.i32, op, "needs a one-dimensional tile of i32")
    return [TileType(types.i32, (op.attrs["bins"],))]


def _multiply(op: Op, a: Array, b: Array, acc: Array) -> Array:
    wide = np.float32 if arithmetic.is_narrow_float(op.result.dtype) else acc.dtype
    # BLAS orders a row's sum by the row's place. In float64, that does not show in the result.
    exact = np.float64 if op.result.dtype.is_floating() else wide
    return (np.matmul(a.astype(exact), b.astype(exact)).astype(wide) + acc.astype(wide)).astype(acc.dtype)


@define("dot", _multiply)
def _dot(op: Op) -> list[TileType]:
    """dot(a, b, acc) {precision}: acc + a @ b, with one optional batch axis.

    `precision` is what an NVIDIA GPU may do with fp32 operands: "tf32", "tf32x3" or "ieee".
    """
    a, b, acc = op.operands
    _require(len(a.shape) == len(b.shape) and len(a.shape) in (2, 3), op, "needs two tiles of rank 2 or 3")
    _require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], op, "the shapes don't chain")
    _require(acc.shape == (*a.shape[:-1], b.shape[-1]), op, "the accumulator has the wrong shape")
    _require(a.dtype is b.dtype or (a.dtype.is_fp8() and b.dtype.is_fp8()), op, "the operands' dtypes differ")
    _require(a.dtype.is_floating() == acc.dtype.is_floating(), op, "the accumulator has the wrong dtype")
    return [acc.type]


# Views: a block of a strided tensor, as a block pointer or a tensor descriptor names it. Extents, strides
# and offsets are i64 scalars that count elements, one for each axis of the block.


def view_parts(op: Op) -> list[list[Value]]:
    """The shape, strides and offsets of a `view`, or the shape and offsets of a `view_mask`."""
    rank = len(op.attrs["block"])
    return [op.operands[k : k + rank] for k in range(op.name == "view", len(op.operands), rank)]


def _indices(op: Op, offsets: Sequence[Array]) -> list[Array]:
    return [at + lanes for at, lanes in zip(offsets, np.indices(op.attrs["block"], np.int64))]


def _block_addresses(op: Op, base: Array, *numbers: Array) -> Array:
    rank = len(op.attrs["block"])
    steps = (index * stride for index, stride in zip(_indices(op, numbers[-rank:]), numbers[rank:]))
    return _advance(op, base, sum(steps))


def _block_inside(op: Op, *numbers: Array) -> Array:
    indices = _indices(op, numbers[len(numbers) // 2 :])
    return np.logical_and.reduce([(indices[a] >= 0) & (indices[a] < numbers[a]) for a in op.attrs["axes"]])


@define("view", _block_addresses)
def _view(op: Op) -> list[TileType]:
    """view(base, *shape, *strides, *offsets) {block, descriptor}: the pointers to the block's lanes.

    With `descriptor`, the author has promised what a tensor descriptor needs of the base and the strides.
    """
    (base, *numbers), block = op.operands, op.attrs["block"]
    fits = (
        base.dtype.is_ptr() and not base.shape and _types(numbers) == [TileType(types.i64)] * 3 * len(block)
    )
    _require(fits and block, op, "needs one pointer, and three i64 scalars for each axis")
    return [TileType(base.dtype, block)]


@define("view_mask", _block_inside)
def _view_mask(op: Op) -> list[TileType]:
    """view_mask(*shape, *offsets) {block, axes}: the block's lanes that lie in the tensor along these axes."""
    block = op.attrs["block"]
    fits = _types(op.operands) == [TileType(types.i64)] * 2 * len(block) and op.attrs["axes"]
    _require(fits, op, "needs two i64 scalars for each axis, and an axis to check")
    return [TileType(types.i1, block)]


# Global memory. Within a program, these take effect in order. A load or store with a `tag` is
# asynchronous: until `wait` names that tag, the loaded value must not be used.


def _pointee(op: Op, numbers: Sequence[Value], masks: Sequence[Value]) -> TileType:
    pointer = op.operands[0]
    _require(isinstance(pointer.dtype, PointerType), op, "needs a pointer")
    pointee = TileType(pointer.dtype.element_ty, pointer.shape)
    _require(all(v.type == pointee for v in numbers), op, f"the value must be {pointee}")
    _require(all(m.type == TileType(types.i1, pointer.shape) for m in masks), op, "the mask doesn't match")
    return pointee


@define("load", reads=True, mask_at=1)
def _load(op: Op) -> list[TileType]:
    """load(pointer) or load(pointer, mask, other)."""
    _require(len(op.operands) in (1, 3), op, "a mask needs `other`")
    return [_pointee(op, op.operands[2:], op.operands[1:2])]


@define("store", writes=True, mask_at=2)
def _store(op: Op) -> list[TileType]:
    """store(pointer, value) or store(pointer, value, mask)."""
    _pointee(op, op.operands[1:2], op.operands[2:])
    return []


ATOMICS = ("add", "max", "min", "and", "or", "xor", "xchg")


@define("atomic", reads=True, writes=True, mask_at=2)
def _atomic(op: Op) -> list[TileType]:
    """atomic(pointer, value[, mask]) {kind}: gives the old values, and 0 in masked-off lanes.

    max and min order fp32 and fp64 by their bits, as a GPU does: -NaN < -inf, -0.0 < 0.0 and inf < NaN.
    """
    pointee, kind = _pointee(op, op.operands[1:2], op.operands[2:]), op.attrs["kind"]
    kinds = _INTEGER if kind in ("and", "or", "xor") else _NUMBER
    fits = kind in ATOMICS and pointee.element.kind in kinds and pointee.element.bits >= 16
    _require(fits, op, f"atomic_{kind} is not defined for {pointee.element}")
    return [pointee]


@define("atomic_cas", reads=True, writes=True)
def _atomic_cas(op: Op) -> list[TileType]:
    """atomic_cas(pointer, expected, value): compares bits, and gives the old values."""
    return [_pointee(op, op.operands[1:], [])]


@define("wait", ordered=True)  # wait() {tag}
@define("barrier", ordered=True)  # barrier(): between the threads of one program on a GPU
@define("launch.wait", ordered=True)  # launch.wait(): until the launch before this one has ended
@define("launch.dependents", ordered=True)  # launch.dependents(): the next launch may start
@define("assume", ordered=True)  # assume(condition)
@define("assert", ordered=True)  # assert(condition, *values) {message}: checked by the interpreter
@define("print", ordered=True)  # print(*values) {prefix}; hints: hex, and a whole template for str.format
@define("warn", ordered=True)  # warn(condition, *values) {message}: only for a target that debugs
@define("stop", ordered=True)  # stop(*values) {variables, hook}: likewise; where a debugger may stop
def _no_results(op: Op) -> list[TileType]:
    return []


# What only a target with PTX is given. Lane i of each result depends on lane i of the operands.


@define("libdevice")  # libdevice(*xs) {function, to}
@define("ptx")  # ptx(*xs) {text, constraints, pack, to}
@define(
    "ptx_effect", ordered=True
)  # the same, if it may touch memory through its pointers or do anything else
def _passed_through(op: Op) -> list[TileType]:
    shapes = {x.shape for x in op.operands} or {()}
    _require(len(shapes) == 1, op, "the operands must have one shape")
    return [TileType(dtype, *shapes) for dtype in op.attrs["to"]]


# Control flow. There is no early exit: the front end turns `return` into branches.


@define("for", control=True, loop=True)
def _for(op: Op) -> list[TileType]:
    """for(start, stop, step, *initial), with the region (index, *carried) -> *carried.

    It counts down only if `step` is a negative constant; any other step below 1 means no iterations.
    """
    (body,), index, carried = op.regions, op.operands[0].type, _types(op.operands[3:])
    fits = _types(op.operands[:3]) == [index] * 3 and not index.shape and index.element.kind in _INTEGER
    _require(fits, op, "the bounds must be integer scalars of one type")
    fits = _types(body.params) == [index, *carried] and _types(body.yields) == carried
    _require(fits, op, "the carried values change type")
    return carried


@define("while", control=True, loop=True)
def _while(op: Op) -> list[TileType]:
    """while(*initial), with the regions (*carried) -> condition and (*carried) -> *carried."""
    (test, body), carried = op.regions, _types(op.operands)
    _require(_types(test.yields) == [TileType(types.i1)], op, "the condition must be one bool")
    fits = _types(test.params) == _types(body.params) == _types(body.yields) == carried
    _require(fits, op, "the carried values change type")
    return carried


@define("if", control=True)
def _if(op: Op) -> list[TileType]:
    """if(condition), with two regions that yield the results."""
    then, otherwise = op.regions
    _require(_types(op.operands) == [TileType(types.i1)], op, "the condition must be one bool")
    _require(_types(then.yields) == _types(otherwise.yields), op, "the arms yield different types")
    return _types(then.yields)
