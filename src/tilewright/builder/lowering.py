"""Lowers a builder kernel's statements to the IR: each write to a tile makes a new value of its name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.builder.checking import REDUCTIONS, accumulator_type, tile_and_memref
from tilewright.builder.declarations import MemrefDecl, ScalarDecl, ScheduleHints, Statement, TileDecl, walk
from tilewright.builder.frame import Frame
from tilewright.builder.offsets import Condition, Offset
from tilewright.errors import SourceLine
from tilewright.ir import Function, ScalarType, Value, types

_IR_NAMES = {"maximum": "max_nan", "minimum": "min_nan"}
_INTEGER_IR_NAMES = {"maximum": "max", "minimum": "min", "div": "quot"}


class Lowering:
    def __init__(
        self,
        frame: Frame,
        tiles: Mapping[str, TileDecl],
        scalars: Sequence[ScalarDecl],
        statements: tuple[Statement, ...],
        hints: ScheduleHints,
    ) -> None:
        self.frame, self.b = frame, frame.builder
        self.tiles, self.statements, self.hints = tiles, statements, hints
        self.values: dict[str, Value] = dict(frame.scalars)  # of scalars, loop variables and tiles, by name
        for scalar in scalars:
            if scalar.immediate is not None:
                self.b.loc = scalar.loc
                self.values[scalar.name] = self.b.const(scalar.immediate, scalar.dtype.element)
        transfers = [s for s in walk(statements) if s.kind in ("load", "store")]
        self.async_tags = {s.attrs["tag"] for s in transfers if s.attrs["async_"]}
        self.depths = {name: hints.double_buffer.get(name, 1) for name in tiles}
        for tile, memref in map(tile_and_memref, transfers):
            self.depths[tile] = max(self.depths[tile], hints.double_buffer.get(memref, 1))

    def function(self, memrefs: Sequence[MemrefDecl], loc: SourceLine | None) -> Function:
        for tile in self.tiles.values():
            self.b.loc = tile.loc
            self.values[tile.name] = self.b.const(0, tile.dtype.element, tile.shape)
        self._block(self.statements)
        return self.frame.finish(
            loc,
            tiles={name: self._placement(name) for name in self.tiles},
            memref_spaces={memref.name: memref.location.value for memref in memrefs},
            tile_policy=dict(self.hints.tile_policy),
            sram_budget_kb=self.hints.sram_budget_kb,
        )

    def _placement(self, tile: str) -> dict[str, Any]:
        return {"space": self.tiles[tile].location.value, "depth": self.depths[tile]}

    def _block(self, statements: tuple[Statement, ...]) -> None:
        for statement in statements:
            self.b.loc = statement.loc
            if statement.kind == "for_loop":
                self._loop(statement)
            elif statement.kind == "if_then":
                self._branch(statement)
            elif statement.kind == "wait":
                if statement.attrs["tag"] in self.async_tags:
                    self.b.append("wait", [], tag=statement.attrs["tag"])
            elif statement.kind in ("load", "store"):
                self._transfer(statement)
            else:
                self._assign(statement.target, self._compute(statement))

    def _assign(self, name: str, value: Value) -> None:
        value = self.values[name] = self.b.cast(value, self.tiles[name].dtype.element)
        if value.op is not None and not value.name:
            value.name = name
            value.op.attrs.update(self._placement(name))

    def _offset(self, offset: Offset, dtype: ScalarType | None = None) -> Value:
        dtype = dtype or self.frame.index_type
        total = self.b.const(offset.constant, dtype)
        for name, coefficient in offset.terms:
            total = self.b.value(
                "add", total, self.b.binary("mul", self.b.cast(self.values[name], dtype), coefficient)
            )
        return total

    def _condition(self, condition: Condition) -> Value:
        dtypes = [self.values[name].dtype for name in condition.names]
        dtype = next((d for d in dtypes if d.is_floating()), types.i64)  # wide, so that no side wraps
        sides = (self._offset(side, dtype) for side in (condition.left, condition.right))
        return self.b.value(condition.comparison, *sides)

    def _run_region(
        self, statements: tuple[Statement, ...], entering: Mapping[str, Value], results: Sequence[str]
    ) -> list[Value]:
        outer, loc = self.values, self.b.loc
        self.values = {**outer, **entering}
        for name, value in entering.items():
            value.name = name
        self._block(statements)
        leaving = [self.values[name] for name in results]
        self.values, self.b.loc = outer, loc
        return leaving

    def _written(self, statement: Statement) -> list[str]:
        return list(dict.fromkeys(s.target for s in statement.walk() if s.target in self.tiles))

    def _rename(self, names: Sequence[str], values: Sequence[Value]) -> None:
        for name, value in zip(names, values):
            value.name, self.values[name] = name, value

    def _loop(self, loop: Statement) -> None:
        carried, variable = self._written(loop), loop.attrs["iv"]
        bounds = [
            self._offset(bound) for bound in (loop.attrs["lb"], loop.attrs["ub"], Offset(loop.attrs["step"]))
        ]
        hints = _user_hints(loop)
        if pipeline := self.hints.pipeline.get(variable):
            hints.update(num_stages=pipeline["stages"], overlap=pipeline["overlap"])

        def body(*parameters: Value) -> list[Value]:
            return self._run_region(loop.body, dict(zip((variable, *carried), parameters)), carried)

        self._rename(carried, self.b.loop(bounds, [self.values[name] for name in carried], body, **hints))

    def _branch(self, branch: Statement) -> None:
        changed = self._written(branch)
        results = self.b.branch(
            self._condition(branch.attrs["cond"]),
            lambda: self._run_region(branch.body, {}, changed),
            lambda: self._run_region(branch.orelse, {}, changed),
        )
        self.b.block.ops[-1].attrs.update(_user_hints(branch))
        self._rename(changed, results)

    def _transfer(self, statement: Statement) -> None:
        tile, memref = tile_and_memref(statement)
        corner = self._offset(statement.attrs["row"]), self._offset(statement.attrs["col"])
        pointers = self.frame.pointers(memref, *corner, self.tiles[tile].shape)
        tag = {"tag": statement.attrs["tag"]} if statement.attrs["async_"] else {}
        if statement.kind == "load":
            self._assign(tile, self.b.value("load", pointers, **tag))
        else:
            self.b.append("store", [pointers, self.values[tile]], **tag)

    def _operand(self, source: Any, dtype: ScalarType) -> Value:
        return (
            self.b.cast(self.values[source], dtype)
            if isinstance(source, str)
            else self.b.const(source, dtype)
        )

    def _compute(self, statement: Statement) -> Value:
        b, kind, sources = self.b, statement.kind, statement.sources
        out = self.tiles[statement.target]
        if kind == "fill":
            return b.broadcast(self._operand(sources[0], out.dtype.element), out.shape)
        a, wide = self.values[sources[0]], accumulator_type(self.tiles[sources[0]].dtype).element
        if kind == "cast":
            return a
        if kind == "transpose":
            return b.value("permute", a, order=(1, 0))
        if kind == "matmul":
            acc = self._operand(sources[2] if sources[2:] else 0, wide)
            use_cube = bool(statement.attrs["use_cube"] and self.hints.use_cube)
            operands = a, self.values[sources[1]], b.broadcast(acc, out.shape)
            return b.value("dot", *operands, precision="tf32x3", use_cube=use_cube)
        if kind in REDUCTIONS:
            total = b.value("reduce", b.cast(a, wide), kind="max" if kind == "rowmax" else "add", axis=1)
            return b.reshape(b.binary("div", total, a.shape[1]) if kind == "rowmean" else total, out.shape)
        if len(sources) == 1:
            return b.value(kind, a)
        kind = kind.removeprefix("rowexpand").removeprefix("colexpand")
        other = self.tiles.get(sources[1])
        dtype = other.dtype.element if other else wide if a.dtype.is_floating() else a.dtype
        name = (_IR_NAMES if dtype.is_floating() else _INTEGER_IR_NAMES).get(kind, kind)
        return b.binary(name, b.cast(a, dtype), self._operand(sources[1], dtype))


def _user_hints(block: Statement) -> dict[str, Any]:
    return {"hints": tuple(block.attrs["hints"].items())} if block.attrs["hints"] else {}
