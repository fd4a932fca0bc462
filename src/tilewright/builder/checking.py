"""Turns the builder's flat list of calls into checked, nested statements."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tilewright.builder.declarations import MemrefDecl, ScalarDecl, Statement, TileDecl
from tilewright.builder.macros import Expansion
from tilewright.builder.offsets import Condition, Offset, parse_condition, parse_offset
from tilewright.errors import BuildError
from tilewright.workloads.dtypes import DType

Declaration = TileDecl | ScalarDecl | MemrefDecl

BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
FLOAT_UNARY = ("exp", "log", "sqrt", "rsqrt")
REDUCTIONS = ("rowsum", "rowmax", "rowmean")

_KIND_NAMES = {TileDecl: "tile", ScalarDecl: "scalar", MemrefDecl: "memref"}
_OPENERS = {"end_for": "for_loop", "else_branch": "if_then", "end_if": "if_then"}


def accumulator_type(dtype: DType) -> DType:
    """What sums of `dtype` are computed in."""
    if dtype.element.bits >= 32:
        return dtype
    return DType.F32 if dtype.element.is_floating() else DType.I32


class Checker:
    def __init__(self, declarations: Sequence[Declaration]) -> None:
        self.declared: dict[str, Declaration] = {}
        for declaration in declarations:
            if first := self.declared.get(declaration.name):
                raise BuildError(f"'{declaration.name}' is already declared, at {first.loc}", declaration.loc)
            self.declared[declaration.name] = declaration
        self.integers = {  # what an offset may name
            d.name: Offset(0, ((d.name, 1),)) if d.immediate is None else Offset(int(d.immediate))
            for d in declarations
            if isinstance(d, ScalarDecl) and d.dtype.element.is_int()
        }
        self.reserved: set[str] = set()
        self.call = Statement("")

    def check(self, calls: Sequence[Statement]) -> tuple[Statement, ...]:
        # A macro's tile must not take a name that the user wrote, even an undeclared one.
        self.reserved = {n for call in calls for n in (call.target, *call.sources) if isinstance(n, str)}
        return self._block(iter(calls), None)[0]

    def _block(
        self, calls: Iterator[Statement], opener: Statement | None
    ) -> tuple[tuple[Statement, ...], str]:
        """The statements up to the call that closes `opener`, and that call's kind."""
        block: list[Statement] = []
        for self.call in calls:
            kind = self.call.kind
            if kind in _OPENERS:
                if opener is None or opener.kind != _OPENERS[kind]:
                    still_open = f"; the {opener.kind}() at {opener.loc} is still open" if opener else ""
                    self._fail(f"{kind}() has no matching {_OPENERS[kind]}(){still_open}")
                return tuple(block), kind
            if kind in ("for_loop", "if_then"):
                block.append(self._loop(calls) if kind == "for_loop" else self._branch(calls))
            elif kind in ("softmax", "rmsnorm"):
                block += self._macro()
            elif kind in ("load", "store"):
                block.append(self._transfer())
            else:
                self._computation()
                block.append(self.call)
        if opener is not None:
            closer = "end_for" if opener.kind == "for_loop" else "end_if"
            raise BuildError(f"this {opener.kind}() is never closed by {closer}()", opener.loc)
        return tuple(block), ""

    def _fail(self, problem: str) -> NoReturn:
        raise BuildError(problem, self.call.loc)

    def _named(self, name: Any, *kinds: type[Declaration]) -> Any:
        found = self.declared.get(name) if isinstance(name, str) else None
        if isinstance(found, kinds):
            return found
        wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        if found is not None:
            self._fail(
                f"{self.call.kind} needs a {wanted} here, but '{name}' is a {_KIND_NAMES[type(found)]}"
            )
        known = ", ".join(d.name for d in self.declared.values() if isinstance(d, kinds)) or "none"
        self._fail(f"the {wanted} {name!r} is not declared (declared: {known})")

    def _offset(self, text: Any) -> Offset:
        return parse_offset(text, self.integers, self.call.loc)

    def _loop(self, calls: Iterator[Statement]) -> Statement:
        call, variable = self.call, self.call.attrs["iv"]
        if variable in self.declared or variable in self.integers:
            self._fail(f"the loop variable '{variable}' hides another name")
        start, stop, step = (self._offset(call.attrs[bound]) for bound in ("lb", "ub", "step"))
        if step.terms or not step.constant:
            self._fail(f"a loop's step must be a constant other than 0, not {call.attrs['step']!r}")
        self.integers[variable] = Offset(0, ((variable, 1),))
        body, _ = self._block(calls, call)
        del self.integers[variable]
        return replace(call, attrs={**call.attrs, "lb": start, "ub": stop, "step": step.constant}, body=body)

    def _branch(self, calls: Iterator[Statement]) -> Statement:
        call, text = self.call, self.call.attrs["cond"]
        if isinstance(text, str) and text in self.declared and text not in self.integers:
            scalar = self._named(text, ScalarDecl)  # a float: it may be tested, but not computed with
            fixed = scalar.immediate is not None
            value = Offset(int(scalar.immediate != 0)) if fixed else Offset(0, ((text, 1),))
            condition = Condition("ne", value, Offset())
        else:
            condition = parse_condition(text, self.integers, call.loc)
        body, closer = self._block(calls, call)
        orelse, closer = self._block(calls, call) if closer == "else_branch" else ((), closer)
        if closer != "end_if":
            self._fail(f"the if_then() at {call.loc} already has an else_branch()")
        return replace(call, attrs={**call.attrs, "cond": condition}, body=body, orelse=orelse)

    def _transfer(self) -> Statement:
        call = self.call
        tile_name, memref_name = tile_and_memref(call)
        tile, memref = self._named(tile_name, TileDecl), self._named(memref_name, MemrefDecl)
        if tile.dtype is not memref.dtype:
            self._fail(
                f"the tile {tile} and the memref '{memref.name}' ({memref.dtype}) differ in dtype; "
                "convert with cast()"
            )
        direction: dict[str, Any] = {"is_input" if call.kind == "load" else "is_output": True}
        self.declared[memref.name] = replace(memref, **direction)
        return replace(
            call, attrs={**call.attrs, **{at: self._offset(call.attrs[at]) for at in ("row", "col")}}
        )

    def _macro(self) -> list[Statement]:
        call = self.call
        out, x = self._named(call.target, TileDecl), self._named(call.sources[0], TileDecl)
        expansion = Expansion(call, out, x, self._declare_temporary)
        if call.kind == "softmax":
            return expansion.softmax()
        self._scalar_operand(call.sources[2], expansion.wide)
        return expansion.rmsnorm(self._named(call.sources[1], TileDecl), call.sources[2])

    def _declare_temporary(self, name: str, rows: int, cols: int, dtype: DType) -> str:
        while name in self.declared or name in self.reserved or name in self.integers:
            name += "_"
        self.declared[name] = TileDecl(name, rows, cols, dtype, loc=self.call.loc)
        return name

    def _scalar_operand(self, operand: Any, dtype: DType) -> None:
        element = dtype.element
        if isinstance(operand, numbers.Real):
            fits = element.is_floating() or (
                isinstance(operand, numbers.Integral) and element.lowest <= int(operand) <= element.highest
            )
        elif isinstance(operand, str) and operand in self.integers:
            fits = True
        else:
            fits = self._named(operand, ScalarDecl) and element.is_floating()
        if not fits:
            self._fail(f"the scalar {operand!r} does not fit a tile of {dtype}")

    def _expect(self, tile: TileDecl, shape: tuple[int, int], *dtypes: DType) -> None:
        if tile.shape != shape or tile.dtype not in dtypes:
            problem = "shape" if tile.shape != shape else "dtype"
            wanted = f"{shape[0]}×{shape[1]} {' or '.join(dict.fromkeys(map(str, dtypes)))}"
            self._fail(f"{problem} mismatch in {self.call.kind}: {tile} must be {wanted}")

    def _computation(self) -> None:
        kind, sources = self.call.kind, self.call.sources
        if kind == "wait":
            return
        out = self._named(self.call.target, TileDecl)
        if kind == "fill":
            return self._scalar_operand(sources[0], out.dtype)
        a = self._named(sources[0], TileDecl)
        wide = accumulator_type(a.dtype)
        if kind in (*FLOAT_UNARY, "rowmean") and not a.dtype.element.is_floating():
            self._fail(f"{kind} needs a float tile, not {a}")
        if kind == "matmul":
            b = self._named(sources[1], TileDecl)
            self._expect(b, (a.cols, b.cols), a.dtype)
            for result in (out, *(self._named(acc, TileDecl) for acc in sources[2:])):
                self._expect(result, (a.rows, b.cols), a.dtype, wide)
        elif kind in REDUCTIONS:
            self._expect(out, (a.rows, 1), a.dtype, wide)
        elif kind == "transpose":
            self._expect(out, (a.cols, a.rows), a.dtype)
        else:
            self._expect(out, a.shape, out.dtype if kind == "cast" else a.dtype)
        if kind.startswith(("rowexpand", "colexpand")):
            line = (a.rows, 1) if kind.startswith("row") else (1, a.cols)
            self._expect(self._named(sources[1], TileDecl), line, a.dtype, wide)
        elif kind in BINARY:
            b = sources[1]
            is_scalar = isinstance(b, numbers.Real) or (isinstance(b, str) and b in self.integers)
            if is_scalar or isinstance(b := self._named(b, TileDecl, ScalarDecl), ScalarDecl):
                self._scalar_operand(sources[1], a.dtype)
            else:
                self._expect(b, a.shape, a.dtype)


def tile_and_memref(transfer: Statement) -> tuple[str, str]:
    """The two names of a load or a store."""
    ends = transfer.target, transfer.sources[0]
    return ends if transfer.kind == "load" else (ends[1], ends[0])
