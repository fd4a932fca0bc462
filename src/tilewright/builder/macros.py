"""Expands `softmax` and `rmsnorm` into primitive statements, declaring the tiles that they need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.builder.declarations import Statement, TileDecl
from tilewright.errors import BuildError
from tilewright.workloads.dtypes import DType

Declare = Callable[[str, int, int, DType], str]  # (a name to start from, rows, cols, dtype) -> a fresh name


class Expansion:
    """The statements of one macro call. Narrow floats are widened first: their squares overflow."""

    def __init__(self, call: Statement, out: TileDecl, x: TileDecl, declare: Declare) -> None:
        if not (x.dtype.element.is_floating() and (out.shape, out.dtype) == (x.shape, x.dtype)):
            raise BuildError(
                f"{call.kind} needs two float tiles of one shape and dtype: {out}, {x}", call.loc
            )
        self.call, self.out, self.x, self.declare = call, out, x, declare
        self.wide = DType.F64 if x.dtype is DType.F64 else DType.F32
        self.statements: list[Statement] = []

    def softmax(self) -> list[Statement]:
        x = self._widened(self.x)
        top = self._emit("rowmax", "max", x, cols=1)
        powers = self._emit("exp", "exp", self._emit("rowexpandsub", "sub", x, top))
        return self._finish("rowexpanddiv", powers, self._emit("rowsum", "sum", powers, cols=1))

    def rmsnorm(self, weight: TileDecl, eps: Any) -> list[Statement]:
        if weight.shape not in ((1, self.x.cols), self.x.shape) or weight.dtype not in (
            self.x.dtype,
            self.wide,
        ):
            raise BuildError(
                f"the weight of rmsnorm must be a 1×{self.x.cols} or {self.x.rows}×{self.x.cols} tile "
                f"of {self.x.dtype}, not {weight}",
                self.call.loc,
            )
        x = self._widened(self.x)
        mean = self._emit("rowmean", "mean", self._emit("mul", "sq", x, x), cols=1)
        scale = self._emit("rsqrt", "rsqrt", self._emit("add", "eps", mean, eps, cols=1), cols=1)
        normed = self._emit("rowexpandmul", "norm", x, scale)
        return self._finish(
            "mul" if weight.shape == self.x.shape else "colexpandmul", normed, self._widened(weight)
        )

    def _emit(self, kind: str, role: str, *sources: Any, rows: int = 0, cols: int = 0) -> str:
        name = self.declare(f"_{self.out.name}_{role}", rows or self.x.rows, cols or self.x.cols, self.wide)
        self.statements.append(Statement(kind, name, sources, loc=self.call.loc))
        return name

    def _widened(self, tile: TileDecl) -> str:
        return tile.name if tile.dtype is self.wide else self._emit("cast", "wide", tile.name, rows=tile.rows)

    def _finish(self, kind: str, *sources: str) -> list[Statement]:
        if self.out.dtype is not self.wide:
            kind, sources = "cast", (self._emit(kind, "result", *sources),)
        return [*self.statements, Statement(kind, self.out.name, sources, loc=self.call.loc)]
