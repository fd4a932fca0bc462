"""The fluent builder. It records each call with its line; `build()` checks them all."""

from __future__ import annotations

import numbers
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Self

from tilewright.builder.checking import Checker, Declaration
from tilewright.builder.declarations import MemrefDecl, ScalarDecl, ScheduleHints, Statement, TileDecl, walk
from tilewright.builder.function import NPUFunction, NPUModule
from tilewright.builder.waits import check_waits
from tilewright.callsite import calling_line, warn_at
from tilewright.errors import BuildError, SourceLine
from tilewright.ir.types import MAX_TILE_ELEMENTS
from tilewright.workloads.dtypes import DType, Location

Position = int | str  # an integer, or an affine string such as "i*32"
Second = str | int | float  # a tile of the same shape, a scalar, a loop variable or a number

_OVERLAPS = ("load", "compute", "store")


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise BuildError(problem, calling_line())


def _name(name: Any) -> str:
    _require(isinstance(name, str) and name, f"a name must be a non-empty string, not {name!r}")
    return name


def _count(number: Any, what: str, least: int = 1) -> int:
    fits = isinstance(number, numbers.Integral) and int(number) >= least
    _require(fits, f"{what} must be an integer of at least {least}, not {number!r}")
    return int(number)


def _dtype(dtype: Any) -> DType:
    _require(isinstance(dtype, DType), f"the dtype must be a DType, such as DType.F32, not {dtype!r}")
    return dtype


class NPUFunctionBuilder:
    """Builds a kernel call by call. Tiles start each task as zeros; destinations come first."""

    def __init__(self, name: str, module: NPUModule | None = None) -> None:
        self.name = _name(name)
        self.module = module
        self._loc = calling_line()
        self._declarations: list[Declaration] = []
        self._calls: list[Statement] = []
        self._hints = ScheduleHints()
        self._hint_lines: dict[tuple[str, str], SourceLine] = {}

    def _declare(self, declaration: Declaration) -> Self:
        self._declarations.append(replace(declaration, loc=calling_line()))
        return self

    def _record(self, kind: str, target: str = "", *sources: Any, **attrs: Any) -> Self:
        self._calls.append(Statement(kind, target, sources, MappingProxyType(attrs), calling_line()))
        return self

    def _hint(self, **changes: Any) -> Self:
        self._hints = replace(self._hints, **changes)
        return self

    # Declarations.

    def tile(self, name: str, rows: int, cols: int, dtype: DType, location: Location = Location.UB) -> Self:
        """Declares an on-chip tile."""
        rows, cols = _count(rows, "a tile's rows"), _count(cols, "a tile's cols")
        _require(rows * cols <= MAX_TILE_ELEMENTS, f"a tile has at most {MAX_TILE_ELEMENTS} elements")
        _require(
            location in (Location.UB, Location.L1), f"a tile lives in Location.UB or L1, not in {location}"
        )
        return self._declare(TileDecl(_name(name), rows, cols, _dtype(dtype), location))

    def scalar(self, name: str, dtype: DType) -> Self:
        """Declares a number that each task binds."""
        return self._declare(ScalarDecl(_name(name), _dtype(dtype)))

    def scalar_li(self, name: str, value: int | float, dtype: DType) -> Self:
        """Declares a constant."""
        element = _dtype(dtype).element
        whole = isinstance(value, numbers.Integral) and element.lowest <= int(value) <= element.highest
        _require(
            isinstance(value, numbers.Real) if element.is_floating() else whole, f"{value!r} is no {dtype}"
        )
        return self._declare(ScalarDecl(_name(name), dtype, value))

    def memref(
        self,
        name: str,
        dtype: DType,
        location: Location = Location.Global,
        shape: tuple[int, ...] | None = None,
    ) -> Self:
        """Declares a view of global memory that each task binds; with `shape`, the view must match."""
        places = (Location.Global, Location.L2)
        _require(location in places, f"a memref lives in Location.Global or L2, not in {location}")
        _require(isinstance(shape, tuple | list | None), f"the shape must be a tuple, not {shape!r}")
        extents = None if shape is None else tuple(_count(n, "a memref's extent") for n in shape)
        return self._declare(MemrefDecl(_name(name), _dtype(dtype), location, extents))

    # Memory.

    def load(
        self,
        dst_tile: str,
        src_memref: str,
        row: Position = 0,
        col: Position = 0,
        *,
        async_: bool = False,
        tag: str | None = None,
    ) -> Self:
        """Copies the block at (row, col) to the tile. With `async_`, `wait(tag)` comes before its use."""
        tag = _name(dst_tile) if tag is None and async_ else tag
        return self._record("load", dst_tile, src_memref, row=row, col=col, async_=async_, tag=tag)

    def store(
        self,
        src_tile: str,
        dst_memref: str,
        row: Position = 0,
        col: Position = 0,
        *,
        async_: bool = False,
        tag: str | None = None,
    ) -> Self:
        """Copies the tile to (row, col). With `async_`, `wait(tag)` must come before it is overwritten."""
        tag = _name(src_tile) if tag is None and async_ else tag
        return self._record("store", dst_memref, src_tile, row=row, col=col, async_=async_, tag=tag)

    def wait(self, tag: str) -> Self:
        """Waits for the copies with this tag. An asynchronous copy without one has its tile's name."""
        return self._record("wait", tag=_name(tag))

    # Elementwise.

    def add(self, dst: str, a: str, b: Second) -> Self:
        """dst = a + b"""
        return self._record("add", dst, a, b)

    def sub(self, dst: str, a: str, b: Second) -> Self:
        """dst = a - b"""
        return self._record("sub", dst, a, b)

    def mul(self, dst: str, a: str, b: Second) -> Self:
        """dst = a * b"""
        return self._record("mul", dst, a, b)

    def div(self, dst: str, a: str, b: Second) -> Self:
        """Divides; integers truncate."""
        return self._record("div", dst, a, b)

    def maximum(self, dst: str, a: str, b: Second) -> Self:
        """dst = max(a, b)"""
        return self._record("maximum", dst, a, b)

    def minimum(self, dst: str, a: str, b: Second) -> Self:
        """dst = min(a, b)"""
        return self._record("minimum", dst, a, b)

    def exp(self, dst: str, src: str) -> Self:
        """dst = e ** src"""
        return self._record("exp", dst, src)

    def log(self, dst: str, src: str) -> Self:
        """dst = ln(src)"""
        return self._record("log", dst, src)

    def sqrt(self, dst: str, src: str) -> Self:
        """dst = sqrt(src)"""
        return self._record("sqrt", dst, src)

    def rsqrt(self, dst: str, src: str) -> Self:
        """dst = 1 / sqrt(src)"""
        return self._record("rsqrt", dst, src)

    def cast(self, dst: str, src: str) -> Self:
        """Copies a tile, converting it to the dtype of `dst`."""
        return self._record("cast", dst, src)

    def fill(self, dst: str, value: Second) -> Self:
        """Sets every element to a scalar or a number."""
        return self._record("fill", dst, value)

    # Rows and columns.

    def rowsum(self, dst: str, src: str) -> Self:
        """dst[i, 0] = sum(src[i, :])"""
        return self._record("rowsum", dst, src)

    def rowmax(self, dst: str, src: str) -> Self:
        """dst[i, 0] = max(src[i, :])"""
        return self._record("rowmax", dst, src)

    def rowmean(self, dst: str, src: str) -> Self:
        """dst[i, 0] = mean(src[i, :])"""
        return self._record("rowmean", dst, src)

    def rowexpandadd(self, dst: str, a: str, b: str) -> Self:
        """dst[i, j] = a[i, j] + b[i, 0]"""
        return self._record("rowexpandadd", dst, a, b)

    def rowexpandsub(self, dst: str, a: str, b: str) -> Self:
        """dst[i, j] = a[i, j] - b[i, 0]"""
        return self._record("rowexpandsub", dst, a, b)

    def rowexpandmul(self, dst: str, a: str, b: str) -> Self:
        """dst[i, j] = a[i, j] * b[i, 0]"""
        return self._record("rowexpandmul", dst, a, b)

    def rowexpanddiv(self, dst: str, a: str, b: str) -> Self:
        """dst[i, j] = a[i, j] / b[i, 0]"""
        return self._record("rowexpanddiv", dst, a, b)

    def colexpandadd(self, dst: str, a: str, b: str) -> Self:
        """dst[i, j] = a[i, j] + b[0, j]"""
        return self._record("colexpandadd", dst, a, b)

    def colexpandmul(self, dst: str, a: str, b: str) -> Self:
        """dst[i, j] = a[i, j] * b[0, j]"""
        return self._record("colexpandmul", dst, a, b)

    # Matrices.

    def transpose(self, dst: str, src: str) -> Self:
        """dst[j, i] = src[i, j]"""
        return self._record("transpose", dst, src)

    def matmul(self, dst: str, a: str, b: str, acc: str | None = None, *, use_cube: bool = True) -> Self:
        """dst = a @ b, or acc + a @ b. It accumulates in at least 32 bits."""
        return self._record("matmul", dst, a, b, *([] if acc is None else [acc]), use_cube=use_cube)

    # Control flow.

    def for_loop(self, iv: str, lb: Position, ub: Position, step: int = 1, **attrs: Any) -> Self:
        """Begins a loop over range(lb, ub, step)."""
        return self._record("for_loop", iv=_name(iv), lb=lb, ub=ub, step=step, hints=attrs)

    def end_for(self) -> Self:
        """Ends the innermost loop."""
        return self._record("end_for")

    def if_then(self, cond: str, **attrs: Any) -> Self:
        """Begins a branch on a scalar, a loop variable or one comparison, such as "i < n"."""
        return self._record("if_then", cond=cond, hints=attrs)

    def else_branch(self) -> Self:
        """Begins the other arm of the innermost branch."""
        return self._record("else_branch")

    def end_if(self) -> Self:
        """Ends the innermost branch."""
        return self._record("end_if")

    # Macros.

    def rmsnorm(self, out: str, x: str, weight: str, eps: float | str = 1e-6) -> Self:
        """out = x * rsqrt(mean(x²) + eps) * weight, row by row. `weight` is 1×C or R×C."""
        return self._record("rmsnorm", out, x, weight, eps)

    def softmax(self, out: str, x: str) -> Self:
        """out = exp(x - max(x)) / sum(exp(x - max(x))), row by row."""
        return self._record("softmax", out, x)

    # Hints.

    def set_tile_policy(self, tm: int = 0, tn: int = 0, tk: int = 0, **params: Any) -> Self:
        """The block sizes into which a back end should split a matmul; 0 leaves the choice to it."""
        sizes = {name: _count(size, name, least=0) for name, size in (("tm", tm), ("tn", tn), ("tk", tk))}
        self._hint_lines["set_tile_policy", ""] = calling_line()
        if params:
            warn_at(calling_line(), f"set_tile_policy takes tm, tn and tk; {', '.join(params)} has no effect")
        return self._hint(tile_policy=MappingProxyType({**sizes, **params}))

    def double_buffer(self, tile_or_memref: str, depth: int = 2) -> Self:
        """Reserves `depth` copies of a tile, or of each tile that moves through a memref."""
        self._hint_lines["double_buffer", _name(tile_or_memref)] = calling_line()
        depths = {**self._hints.double_buffer, tile_or_memref: _count(depth, "the depth")}
        return self._hint(double_buffer=MappingProxyType(depths))

    def pipeline(self, loop: str, stages: int = 2, overlap: tuple[str, ...] = _OVERLAPS) -> Self:
        """Overlaps the iterations of the loop with this variable."""
        self._hint_lines["pipeline", _name(loop)] = calling_line()
        words = (overlap,) if isinstance(overlap, str) else tuple(overlap)
        if unknown := [word for word in words if word not in _OVERLAPS]:
            valid = ", ".join(map(repr, _OVERLAPS))
            warn_at(calling_line(), f"overlap takes {valid}; {', '.join(map(repr, unknown))} has no effect")
        hint = MappingProxyType({"stages": _count(stages, "stages"), "overlap": words})
        return self._hint(pipeline=MappingProxyType({**self._hints.pipeline, loop: hint}))

    def hint_sram_budget(self, kb: int) -> Self:
        """Tightens the limit on on-chip memory."""
        return self._hint(sram_budget_kb=_count(kb, "the budget in KB"))

    def hint_cube(self, use_cube: bool = True) -> Self:
        """With False, every matmul stays on the vector unit."""
        self._hint_lines["hint_cube", ""] = calling_line()
        return self._hint(use_cube=bool(use_cube))

    def build(self) -> NPUFunction:
        """Checks the kernel, and registers it with the module if there is one."""
        checker = Checker(self._declarations)
        statements = checker.check(self._calls)
        check_waits(statements)
        declared = list(checker.declared.values())
        function = NPUFunction(
            self.name,
            tiles=tuple(d for d in declared if isinstance(d, TileDecl)),
            scalars=tuple(d for d in declared if isinstance(d, ScalarDecl)),
            memrefs=tuple(d for d in declared if isinstance(d, MemrefDecl)),
            ops=statements,
            schedule=self._hints,
            loc=self._loc,
        )
        self._check_hints(function)
        _check_declared_shapes(function)
        for memref in function.memrefs:
            if not (memref.is_input or memref.is_output):
                warn_at(memref.loc, f"the memref '{memref.name}' is neither loaded nor stored")
        return function if self.module is None else self.module.register(function).function

    def _check_hints(self, function: NPUFunction) -> None:
        buffers = [tile.name for tile in function.tiles] + [memref.name for memref in function.memrefs]
        loops = [s.attrs["iv"] for s in walk(function.ops) if s.kind == "for_loop"]
        multiplies = any(s.kind == "matmul" for s in walk(function.ops))
        for (hint, name), loc in self._hint_lines.items():
            if hint == "double_buffer" and name not in buffers:
                raise BuildError(f"the tile or memref '{name}' is not declared", loc)
            if hint == "pipeline" and name not in loops:
                warn_at(loc, f"pipeline('{name}') has no effect: no for_loop has that variable")
            if hint in ("set_tile_policy", "hint_cube") and not multiplies:
                warn_at(loc, f"{hint} has no effect: the kernel has no matmul")


def _check_declared_shapes(function: NPUFunction) -> None:
    """Finds now the out-of-range accesses that no binding could mend."""
    if function.steering_scalars:
        return
    shapes = {o.name: o.shape or (2**62, 2**62) for o in function.operands}
    try:
        function.check_ranges(shapes, {}, 1, None)
    except ValueError as error:
        raise BuildError(str(error.args[0]).replace(f"{2**62}×{2**62}", "not declared"), error.loc) from None  # type: ignore[attr-defined]
