"""Appends type-checked operations to a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.errors import SourceLine
from tilewright.ir import types
from tilewright.ir.arithmetic import as_number
from tilewright.ir.nodes import Block, Op, Value
from tilewright.ir.traits import OPS
from tilewright.ir.types import ElementType, TileType


class OpBuilder:
    def __init__(self, block: Block, loc: SourceLine | None = None) -> None:
        self.block = block
        self.loc = loc  # stamped on each new op
        self.op_count = 0

    def append(self, name: str, operands: Sequence[Value], regions: Sequence[Block] = (), **attrs: Any) -> Op:
        op = Op(name, list(operands), attrs, list(regions), self.loc)
        op.results = [Value(result, op=op) for result in OPS[name].infer(op)]
        self.block.ops.append(op)
        self.op_count += 1
        return op

    def value(self, name: str, *operands: Value, **attrs: Any) -> Value:
        """Appends an op that has one result, and returns that."""
        return self.append(name, operands, **attrs).result

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def region(self, params: Sequence[TileType], build: Callable[..., Sequence[Value]]) -> Block:
        """A new block whose yields are what `build(*parameters)` returns."""
        with self.inside(Block([Value(t) for t in params])) as block:
            block.yields = list(build(*block.params))
        return block

    def const(self, number: Any, dtype: ElementType, shape: Sequence[int] = ()) -> Value:
        return self.broadcast(self.value("const", value=as_number(number, dtype), dtype=dtype), shape)

    def arange(self, extent: int) -> Value:
        return self.value("arange", start=0, end=extent)

    def iota(self, shape: Sequence[int], axis: int) -> Value:
        """A tile of this shape that holds each lane's index along `axis`."""
        line = [extent if k == axis else 1 for k, extent in enumerate(shape)]
        return self.broadcast(self.reshape(self.arange(shape[axis]), line), shape)

    def cast(self, x: Value, dtype: ElementType) -> Value:
        return x if x.dtype == dtype else self.value("cast", x, to=dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.value("reshape", x, shape=tuple(shape))

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        """Broadcasts as NumPy does, adding leading axes."""
        if x.shape:
            x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        return x if x.shape == tuple(shape) else self.value("broadcast", x, shape=tuple(shape))

    def binary(self, name: str, a: Value, b: Value | int | float) -> Value:
        """An elementwise op whose second operand may be a number, or may need broadcasting to the first."""
        other = b if isinstance(b, Value) else self.const(b, types.i64 if a.dtype.is_ptr() else a.dtype)
        return self.value(name, a, self.broadcast(other, a.shape))

    def loop(
        self,
        bounds: Sequence[Value],
        initial: Sequence[Value],
        build: Callable[..., Sequence[Value]],
        **attrs: Any,
    ) -> list[Value]:
        """A `for` over (start, stop, step); `build(index, *carried)` returns the next carried values."""
        body = self.region([bounds[0].type, *(v.type for v in initial)], build)
        return self.append("for", [*bounds, *initial], [body], **attrs).results

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        return self.append("if", [condition], [self.region([], then), self.region([], otherwise)]).results
