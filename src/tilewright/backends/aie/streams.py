"""Splits a kernel in two: what a core computes, and the addresses that the host streams to and from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.analysis.flow import depending_on
from tilewright.analysis.footprint import footprint_of
from tilewright.backends.aie.design import WORD
from tilewright.backends.c.pipeline import prepare
from tilewright.errors import CompileError, SourceLine
from tilewright.ir import Block, Function, Op, Rewriter, TileType, Value, types
from tilewright.ir.ops import BINARY_MATH, UNARY_MATH
from tilewright.ir.traits import define
from tilewright.passes.dead_code import remove_dead_code

OWN_MATH = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "floor", "ceil")  # in core_math.h
_NO_LIBRARY = {*UNARY_MATH, *BINARY_MATH, "fma"} - {*OWN_MATH}
_OTHER_OPS = {"const", "arange", "view", "view_mask", "reduce", "scan", "dot", "load", "store"}
_OTHER_OPS |= {"for", "if", "wait", "assume", "assert", "barrier"}
_LARGEST_OBJECT = 2048  # bytes; a tile crosses a FIFO in as many objects as it takes


@define("aie.step", ordered=True)  # aie.step() {function}: a function of the core begins
@define("aie.transfer", ordered=True)  # aie.transfer(pointer) {stream}: the host moves a tile
def _no_results(op: Op) -> list[TileType]:
    return []


@dataclass(frozen=True)
class Stream:
    """One load or store."""

    operand: str
    is_input: bool
    tile: TileType
    loc: SourceLine | None


@dataclass(frozen=True)
class Split:
    core: Function
    addresses: Function
    streams: tuple[Stream, ...]
    depths: dict[tuple[str, bool], int]  # that each operand asks for, as an input or an output

    def object_words(self, is_input: bool) -> int:
        common = math.gcd(*(s.tile.nbytes // WORD for s in self.streams if s.is_input == is_input))
        return max(
            (n for n in range(1, _LARGEST_OBJECT // WORD + 1) if common and common % n == 0), default=0
        )

    def channels(self, is_input: bool, available: int) -> list[tuple[list[str], int]]:
        """The operands that share each FIFO, and its depth."""
        operands = [operand for operand, direction in self.depths if direction == is_input]
        shares = filter(None, (operands[k::available] for k in range(available)))
        return [(share, max(self.depths[operand, is_input] for operand in share)) for share in shares]


def split(function: Function, multibuffer: bool) -> Split:
    check_ops(function)
    prepared = prepare(function, fuse=False)
    _check_addresses(prepared)
    marker = _Marker(prepared)
    marked = marker.run(prepared)
    halves = (remove_dead_code(half.run(marked)) for half in (_CoreHalf(), _AddressHalf()))
    return Split(next(halves), next(halves), tuple(marker.streams), _depths(function, multibuffer))


def streams_inside(op: Op) -> bool:
    return any(inner.traits.accesses for inner in op.walk())


def check_ops(function: Function) -> None:
    for op in function.walk():
        for value in (*op.results, *op.operands):
            if value.dtype in (types.fp16, types.fp64) or value.dtype.is_fp8():
                raise CompileError(
                    f"an AIE core has no {value.dtype.long_name}: its floats are bfloat16 and float32", op.loc
                )
        if op.name in _NO_LIBRARY or (op.name == "rem" and op.result.dtype.is_floating()):
            raise CompileError(
                f"an AIE core has no {op.name}; its functions are {', '.join(OWN_MATH)}", op.loc
            )
        if not (op.traits.elementwise or op.traits.layout or op.traits.asks_grid or op.name in _OTHER_OPS):
            raise CompileError(f"'{op.name}' is not supported on an AIE core", op.loc)


def _check_addresses(function: Function) -> None:
    facts, fixed = Facts(function), "the host lists every transfer before the run"
    transfers = facts.footprint.accesses
    loaded = depending_on(
        function.body, (v for op in transfers for v in op.results)
    )  # only the core sees these
    for op in (op for op in transfers if op.pointer in loaded and op not in loaded):
        raise CompileError(f"the address of this {op.name} is data-dependent, but {fixed}", op.loc)
    for op in function.walk():
        if op.regions and streams_inside(op) and not loaded.isdisjoint(op.steering):
            raise CompileError(f"this '{op.name}' around a transfer is data-dependent, but {fixed}", op.loc)
    origins = facts.footprint.origins
    for op in transfers:
        pointer, element = op.pointer, op.pointer.dtype.element_ty
        if op.mask:
            raise CompileError(f"a FIFO moves whole tiles, so this {op.name} cannot have a mask", op.loc)
        if facts.view(op).offset.index_tiles or len(origins[pointer]) != 1 or None in origins[pointer]:
            raise CompileError(
                f"a DMA steps evenly through one argument, but this {op.name} does not", op.loc
            )
        if (row := math.prod(pointer.shape[-1:]) * element.itemsize) % WORD:
            raise CompileError(
                f"a DMA moves whole {WORD}-byte words, but a row of this {op.name} is {row} bytes", op.loc
            )


def _depths(function: Function, multibuffer: bool) -> dict[tuple[str, bool], int]:
    depths: dict[tuple[str, bool], int] = {}
    origins, declared = footprint_of(function).origins, function.attrs.get("tiles", {})

    def visit(block: Block, stages: int) -> None:
        for op in block.ops:
            for region in op.regions:
                visit(region, max(stages, op.attrs.get("num_stages") or 1))
            if op.traits.accesses:
                tile = op.result if op.traits.reads else op.operands[1]
                own = (tile.op.attrs if tile.op else {}).get("depth") or declared.get(tile.name, {}).get(
                    "depth", 1
                )
                key = (str(next(iter(origins[op.pointer]))), op.traits.reads)
                depths[key] = max(depths.get(key, 1), stages, own)

    visit(function.body, 2 if multibuffer else 1)
    return depths


class _Marker(Rewriter):
    """Numbers the streams, and starts a core function wherever the design's own code has come between."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.origins = footprint_of(function).origins
        self.streams: list[Stream] = []
        self.marked_blocks = {
            function.body,
            *(r for op in function.walk() if streams_inside(op) for r in op.regions),
        }
        self.steps = 0

    def _mark(self) -> None:
        self.append("aie.step", [], function=f"step{self.steps}")
        self.steps += 1

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        if block in self.marked_blocks:
            self._mark()
        return super().inline(block, arguments)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.accesses:
            (operand,), pointer = self.origins[op.pointer], operands[0]
            results = self.append(op.name, operands, stream=len(self.streams)).results
            tile = TileType(pointer.dtype.element_ty, pointer.shape)
            self.streams.append(Stream(str(operand), op.traits.reads, tile, op.loc))
        else:
            results = self.copy(op, operands)
        if streams_inside(op):
            self._mark()
        return results


class _CoreHalf(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.accesses:
            operands[0] = self.const(0, operands[0].dtype, operands[0].shape)
        return self.copy(op, operands)


class _AddressHalf(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not op.traits.accesses:
            return self.copy(op, operands)
        self.append("aie.transfer", operands[:1], stream=op.attrs["stream"])
        return [self.const(0, result.dtype, result.shape) for result in op.results]
