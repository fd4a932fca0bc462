"""How a tile kernel's views and scalars become the parameters of its IR."""

from __future__ import annotations

import re
from typing import Any

from tilewright.errors import SourceLine
from tilewright.ir import Block, Function, OpBuilder, PointerType, TileType, Value, types
from tilewright.workloads.view_kernel import Variant, ViewKernel


class Frame:
    """The parameters of one variant's IR, and the pointer tiles that reach its operands."""

    def __init__(self, kernel: ViewKernel, variant: Variant) -> None:
        self.kernel, self.variant = kernel, variant
        self.builder = OpBuilder(Block())
        steering = (kernel.scalar_types[name] for name in kernel.steering_scalars)
        wide = variant.wide or any(t.is_int() and t.highest > types.i32.highest for t in steering)
        self.index_type = types.i64 if wide else types.i32
        self.views: dict[str, list[Value]] = {}
        for operand in kernel.operands:
            axes = ("row", "col") if operand.name in variant.strided else ("row",)
            self.views[operand.name] = [
                self._parameter(operand.name, PointerType(operand.dtype)),
                *(self._parameter(kernel.stride_name(operand.name, axis), self.index_type) for axis in axes),
            ]
        self.scalars = {name: self._parameter(name, dtype) for name, dtype in kernel.scalar_types.items()}

    def _parameter(self, name: str, dtype: Any) -> Value:
        self.builder.block.params.append(Value(TileType(dtype), name))
        return self.builder.block.params[-1]

    def pointers(self, operand: str, row: Value, col: Value, shape: tuple[int, ...]) -> Value:
        b = self.builder
        base, *strides = self.views[operand]
        lines = []
        for axis, start in enumerate((row, col)):
            line = b.binary(
                "add", b.cast(b.arange(shape[axis]), self.index_type), b.cast(start, self.index_type)
            )
            line = b.binary("mul", line, strides[axis]) if axis < len(strides) else line
            lines.append(b.broadcast(b.reshape(line, (1, shape[1]) if axis else (shape[0], 1)), shape))
        return b.value("addptr", b.broadcast(base, shape), b.value("add", *lines))

    def finish(self, loc: SourceLine | None, **attrs: Any) -> Function:
        name = re.sub(r"\W|^(?=\d)", "_", self.kernel.name, flags=re.ASCII)
        layout = {operand: tuple(v.name for v in view[1:]) for operand, view in self.views.items()}
        return Function(name, self.builder.block, self.variant.aligned, {"strides": layout, **attrs}, loc)
