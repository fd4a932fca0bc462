"""Splits a kernel in two: what a core computes, and the addresses that the host streams to and from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.backends.aie.design import WORD
from tilewright.backends.c.prepare import prepare
from tilewright.errors import CompileError, SourceLine
from tilewright.ir import OPS, Block, Function, Op, Rewriter, TileType, Value, carried_slots, mask_of, types
from tilewright.ir.ops import BINARY_MATH, UNARY_MATH
from tilewright.passes.addresses import pointer_origins, view_of
from tilewright.passes.affine import AffineForms
from tilewright.passes.dead_code import remove_dead_code

OWN_MATH = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "floor", "ceil")  # in core_math.h
_NO_LIBRARY = {*UNARY_MATH, *BINARY_MATH, "fma"} - {*OWN_MATH}
_OTHER_OPS = {"const", "arange", "broadcast", "reshape", "permute", "reduce", "scan", "dot", "load", "store"}
_OTHER_OPS |= {"for", "if", "program_id", "num_programs", "wait", "assume", "assert", "barrier"}
_LARGEST_OBJECT = 2048  # bytes; a tile crosses a FIFO in as many objects as it takes


@dataclass(frozen=True)
class Stream:
    """One load or store."""

    operand: str
    is_input: bool
    tile: TileType
    loc: SourceLine | None


@dataclass(frozen=True)
class Split:
    """In both halves a `print` marks where a core function begins; in `addresses` it also stands for a stream."""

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


def _is_transfer(op: Op) -> bool:
    return op.name in ("load", "store")


def streams_inside(op: Op) -> bool:
    return any(map(_is_transfer, op.walk()))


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
        if not OPS[op.name].elementwise and op.name not in _OTHER_OPS:
            raise CompileError(f"'{op.name}' is not supported on an AIE core", op.loc)


def _loaded_values(function: Function) -> set[Value]:
    """Those that depend on data, which only the core ever sees."""
    loaded: set[Value] = set()
    size = -1
    while size < len(loaded):
        size = len(loaded)
        for op in function.walk():
            steered = not loaded.isdisjoint(op.operands[:3] if op.regions else op.operands)
            if op.name == "load" or steered:
                loaded.update(op.results, *(region.params for region in op.regions))
            for sources, names in carried_slots(op):
                loaded.update(() if loaded.isdisjoint(sources) else names)
    return loaded


def _check_addresses(function: Function) -> None:
    loaded, forms, fixed = (
        _loaded_values(function),
        AffineForms(),
        "the host lists every transfer before the run",
    )
    transfers = [op for op in function.walk() if _is_transfer(op)]
    for op in (op for op in transfers if op.operands[0] in loaded):
        raise CompileError(f"the address of this {op.name} is data-dependent, but {fixed}", op.loc)
    for op in function.walk():
        if op.regions and streams_inside(op) and not loaded.isdisjoint(op.operands[:3]):
            raise CompileError(f"this '{op.name}' around a transfer is data-dependent, but {fixed}", op.loc)
    origins = pointer_origins(function)
    for op in transfers:
        pointer, element = op.operands[0], op.operands[0].dtype.element_ty
        if mask_of(op):
            raise CompileError(f"a FIFO moves whole tiles, so this {op.name} cannot have a mask", op.loc)
        if view_of(op, forms).offset.index_tiles or len(origins[pointer]) != 1 or None in origins[pointer]:
            raise CompileError(
                f"a DMA steps evenly through one argument, but this {op.name} does not", op.loc
            )
        if (row := math.prod(pointer.shape[-1:]) * element.itemsize) % WORD:
            raise CompileError(
                f"a DMA moves whole {WORD}-byte words, but a row of this {op.name} is {row} bytes", op.loc
            )


def _depths(function: Function, multibuffer: bool) -> dict[tuple[str, bool], int]:
    depths: dict[tuple[str, bool], int] = {}
    origins, declared = pointer_origins(function), function.attrs.get("tiles", {})

    def visit(block: Block, stages: int) -> None:
        for op in block.ops:
            for region in op.regions:
                visit(region, max(stages, op.attrs.get("num_stages") or 1))
            if _is_transfer(op):
                tile = op.result if op.name == "load" else op.operands[1]
                own = (tile.op.attrs if tile.op else {}).get("depth") or declared.get(tile.name, {}).get(
                    "depth", 1
                )
                key = (str(next(iter(origins[op.operands[0]]))), op.name == "load")
                depths[key] = max(depths.get(key, 1), stages, own)

    visit(function.body, 2 if multibuffer else 1)
    return depths


class _Marker(Rewriter):
    """Numbers the streams, and starts a core function wherever the design's own code has come between."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.origins = pointer_origins(function)
        self.streams: list[Stream] = []
        self.marked_blocks = {
            function.body,
            *(r for op in function.walk() if streams_inside(op) for r in op.regions),
        }
        self.steps = 0

    def _mark(self) -> None:
        self.append("print", [], prefix=f"step{self.steps}")
        self.steps += 1

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        if block in self.marked_blocks:
            self._mark()
        return super().inline(block, arguments)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if _is_transfer(op):
            (operand,), pointer = self.origins[op.operands[0]], operands[0]
            results = self.append(op.name, operands, stream=len(self.streams)).results
            tile = TileType(pointer.dtype.element_ty, pointer.shape)
            self.streams.append(Stream(str(operand), op.name == "load", tile, op.loc))
        else:
            results = self.copy(op, operands)
        if streams_inside(op):
            self._mark()
        return results


class _CoreHalf(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if _is_transfer(op):
            operands[0] = self.const(0, operands[0].dtype, operands[0].shape)
        return self.copy(op, operands)


class _AddressHalf(Rewriter):
    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _is_transfer(op):
            return self.copy(op, operands)
        self.append("print", operands[:1], prefix="", stream=op.attrs["stream"])
        return [self.const(0, result.dtype, result.shape) for result in op.results]
