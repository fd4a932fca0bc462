"""The state of a lowering, and its smallest parts: storages, steps, scalars and single lanes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilewright.analysis.affine import Affine
from tilewright.analysis.facts import Facts
from tilewright.analysis.lanes import long_axes, regroups, source_position
from tilewright.ir import Block, ElementType, Function, Op, OpBuilder, TileType, Value, types
from tilewright.onchip.steps import Number, Ref, Step, Storage, matrix_shape, round_up
from tilewright.targets import ChipTarget

Index = tuple[Number, ...]

VECTOR_ONLY = ("exp", "log", "sqrt")  # a scalar unit borrows the vector unit for these

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "quot": lambda a, b: a // b,
    "rem": lambda a, b: a % b,
    "min": min,
    "max": max,
}


class Context(OpBuilder):
    """A tile is in a storage, or else lazy: computed where it is used, whole or lane by lane."""

    def __init__(self, function: Function, target: ChipTarget) -> None:
        super().__init__(Block([Value(p.type, p.name) for p in function.params]), function.loc)
        self.function, self.target = function, target
        self.facts = Facts(function)
        self.scalars: dict[Value, Value] = dict(zip(function.params, self.block.params))  # and one-lane tiles
        self.indexlike: set[Value] = set()  # lazy tiles that need no storage to be computed
        self.known: dict[Any, Any] = {}  # what the current block can use: stored tiles, lanes and constants

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        count = len(self.known)
        with super().inside(block):
            yield block
        while len(self.known) > count:
            self.known.popitem()

    def has(self, instruction: str, dtype: ElementType) -> bool:
        return dtype.name in self.target.vector_ops.get(instruction, ())

    def allocate(self, name: str, dtype: ElementType, shape: Sequence[int], kind: str = "tile") -> Ref:
        rows, cols = matrix_shape(shape)
        row_bytes = round_up(cols * dtype.itemsize, self.target.alignment)
        storage = Storage(name, self.target.vector_space, rows * row_bytes, self.loc, kind)
        return Ref(storage, dtype, rows, cols, row_bytes // dtype.itemsize)

    def like(self, ref: Ref, name: str) -> Ref:
        return self.allocate(name, ref.dtype, (ref.rows, ref.cols))

    def scratch(self, user: str, dtype: ElementType, rows: int, cols: int) -> Ref:
        return self.allocate(f"({user} scratch)", dtype, (rows, cols), "scratch")

    def step(
        self, name: str, dst: Ref | None, *srcs: Ref, scalars: Sequence[Value] = (), **fields: Any
    ) -> Step:
        step = Step(name, list(scalars), loc=self.loc, dst=dst, srcs=srcs, **fields)
        self.block.ops.append(step)
        return step

    def returning(self, step: Step, dtype: ElementType) -> Value:
        step.results = [Value(TileType(dtype), op=step)]
        return step.result

    def number(self, n: Number | float, dtype: ElementType = types.i32) -> Value:
        if isinstance(n, Value):
            return self.cast(n, dtype)
        key = ("const", repr(n), dtype)
        if key not in self.known:
            self.known[key] = self.const(n, dtype)
        return self.known[key]

    def compute(self, name: str, a: Number, b: Number, dtype: ElementType = types.i32) -> Number:
        """Integer arithmetic that leaves out what is known beforehand."""
        if isinstance(a, int) and isinstance(b, int):
            return _FOLDS[name](a, b)
        for x, y in ((a, b), (b, a)):
            if (name, x) in (("add", 0), ("mul", 1)):
                return y
            if (name, x) == ("mul", 0):
                return 0
        return (
            a if (name, b) == ("quot", 1) else self.value(name, self.number(a, dtype), self.number(b, dtype))
        )

    def repeat(self, count: int, build: Callable[[Number], Any], **attrs: Any) -> None:
        if count == 1:
            build(0)
            return

        def body(i: Value) -> list[Value]:
            i.name = "i"
            build(i)
            return []

        self.loop([self.number(n) for n in (0, count, 1)], [], body, per_lane=True, **attrs)

    def each(
        self, shape: Sequence[int], axes: Sequence[int], build: Callable[[Index], Any], **attrs: Any
    ) -> None:
        """Loops over these axes. The index is 0 along the others."""

        def nest(index: Index, rest: Sequence[int]) -> None:
            if not rest:
                build(index)
                return
            self.repeat(shape[rest[0]], lambda i: nest(with_axis(index, rest[0], i), rest[1:]), **attrs)

        nest((0,) * len(shape), axes)

    def when(self, condition: Value | None, build: Callable[[], Any]) -> None:
        def then() -> list[Value]:
            build()
            return []

        if condition is None:
            build()
        else:
            self.branch(condition, then, list)

    def linear(self, shape: Sequence[int], index: Index, axes: Sequence[int]) -> Number:
        total: Number = 0
        for axis in axes:
            total = self.compute("add", self.compute("mul", total, shape[axis]), index[axis])
        return total

    def row(self, ref: Ref, number: Number) -> Ref:
        return replace(ref, rows=1, at=self.compute("add", ref.at, self.compute("mul", number, ref.pitch)))

    def position(self, ref: Ref, shape: Sequence[int], index: Index) -> Value:
        long = long_axes(shape)
        start = self.compute("mul", self.linear(shape, index, long[:-1]), ref.pitch)
        return self.number(self.compute("add", start, index[long[-1]] if long else 0))

    def get(self, ref: Ref, position: Number) -> Value:
        return self.returning(
            self.step("get", None, ref, scalars=[self.number(position)], unit="scalar"), ref.dtype
        )

    def put(self, ref: Ref, position: Number, x: Value) -> None:
        self.step("put", ref, scalars=[self.number(position), x], unit="scalar")

    def lanewise(
        self, dst: Ref, shape: Sequence[int], lane: Callable[[Index], Value], reason: str, when: str = ""
    ) -> Ref:
        def body(index: Index) -> None:
            self.put(dst, self.position(dst, shape, index), lane(index))

        self.each(shape, long_axes(shape), body, note=f"{when}scalar loop ({reason})")
        return dst

    def scalar_op(self, op: Op, operands: Sequence[Value]) -> Value:
        """What an elementwise op makes of one lane."""
        if op.name in VECTOR_ONLY and self.has(op.name, op.result.dtype):
            lane = self.scratch(op.name, op.result.dtype, 1, 1)
            self.step("fill", lane, scalars=operands)
            self.step(op.name, lane, lane)
            return self.get(lane, 0)
        result = self.value(op.name, *operands, **op.attrs)
        result.name = op.result.name
        return result

    def lane(self, value: Value, index: Index) -> Value:
        if value in self.scalars:
            return self.scalars[value]
        if (value, index) not in self.known:
            if value in self.known and value not in self.indexlike:
                ref = self.known[value]
                found = self.get(ref, self.position(ref, value.shape, index))
            else:
                assert value.op is not None
                loc, self.loc = self.loc, value.op.loc
                found, self.loc = self.computed_lane(value, index), loc
            self.known[value, index] = found
        return self.known[value, index]

    def computed_lane(self, value: Value, index: Index) -> Value:
        op = value.op
        assert op is not None
        if value.dtype.is_ptr() and (address := self._address(value, index)):
            return address
        if op.traits.elementwise:
            return self.scalar_op(op, [self.lane(x, index) for x in op.operands])
        if op.name == "arange":
            return self.number(self.compute("add", index[0], op.attrs["start"]))
        x = op.operands[0]
        if op.name == "join":
            is_first = self.value("eq", self.number(index[-1]), self.number(0))
            return self.value("select", is_first, *(self.lane(half, index[:-1]) for half in op.operands))
        if op.name == "split":
            return self.lane(x, (*index, op.results.index(value)))
        if op.name == "gather":
            axis, wanted = op.attrs["axis"], self.lane(op.operands[1], index)
            clamped = self.compute(
                "min", self.compute("max", wanted, 0, types.i64), x.shape[axis] - 1, types.i64
            )
            return self.lane(x, with_axis(index, axis, self.number(clamped)))
        if not regroups(op):
            return self.lane(x, tuple(source_position(op, index, 0)))
        flat = self.linear(value.shape, index, long_axes(value.shape))
        quotients = (
            self.compute("quot", flat, math.prod(x.shape[axis + 1 :])) for axis in range(len(x.shape))
        )
        return self.lane(
            x, tuple(self.compute("rem", q, n) if n > 1 else 0 for q, n in zip(quotients, x.shape))
        )

    def _address(self, pointer: Value, index: Index) -> Value | None:
        """A pointer that was advanced many times costs no more than its final form."""
        base, form = self.facts.forms[pointer].without_base()
        if base is None or base is pointer:
            return None
        offset = self.evaluate(form, index)
        start = self.scalars[base]
        return start if offset == 0 else self.value("addptr", start, self.number(offset, types.i64))

    def evaluate(self, form: Affine, index: Index) -> Number:
        """The form's value in one lane, in 64 bits."""
        total: Number = 0
        for (scalars, lanes), coefficient in form.terms.items():
            factors: list[Number] = [self.scalars[scalar] for scalar in sorted(scalars, key=self._birth)]
            if lanes is not None:
                at = tuple(0 if axis is None else index[axis] for axis in lanes.axes)
                factors.append(self.lane(lanes.tile, at) if lanes.tile else at[0])
            product: Number = coefficient
            for factor in factors:
                product = self.compute("mul", product, factor, types.i64)
            total = self.compute("add", total, product, types.i64)
        return total

    def _birth(self, scalar: Value) -> tuple[str, int]:
        """An order of factors that is the same in every run, as the cache needs."""
        return scalar.name, scalar.op.loc.line if scalar.op and scalar.op.loc else 0


def with_axis(index: Index, axis: int, position: Number) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def label(value: Value) -> str:
    return value.name or f"({value.op.name if value.op else 'carried'})"
