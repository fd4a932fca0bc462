"""Triton-Ascend's extensions. What only steers the vendor's scheduling is accepted, with a note."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import constant_of, types
from tilewright.language import constants, memory
from tilewright.language.constants import static_axis, static_ints
from tilewright.language.context import builder, following, setting
from tilewright.language.extra.cann import libdevice
from tilewright.language.reductions import sort as sort
from tilewright.language.shapes import arange, reshape
from tilewright.language.shapes import flip as flip
from tilewright.language.tensor import Tensor, constant, method, stretch, to_tensor
from tilewright.language.tensor import cast as cast
from tilewright.notes import Note
from tilewright.passes import slices

atan2, finitef, isfinited = libdevice.atan2, libdevice.finitef, libdevice.isfinited

PIPE = enum.Enum("PIPE", "PIPE_S PIPE_V PIPE_M PIPE_MTE1 PIPE_MTE2 PIPE_MTE3 PIPE_ALL PIPE_FIX")
SYNC_IN_VF = enum.Enum(
    "SYNC_IN_VF", "VV_ALL VST_VLD VLD_VST VST_VST VS_ALL VST_LD VLD_ST VST_ST SV_ALL ST_VLD LD_VST ST_VST"
)


def _along(line: Tensor, axis: int, rank: int) -> Tensor:
    return reshape(line, [line.numel if k == axis else 1 for k in range(rank)])


def _box(ful: Tensor, offsets: Any, sizes: Any, strides: Any) -> list[tuple[Tensor, int, int]]:
    """The first lane, the count and the step along each axis."""
    starts = [to_tensor(x) for x in offsets]
    counts, steps = static_ints([sizes], "the sizes"), static_ints([strides], "the strides")
    if not ful.shape or {len(starts), len(counts), len(steps)} != {len(ful.shape)}:
        raise CompileError(f"a slice of {ful.value.type} needs an offset, a size and a stride for each axis")
    for start, count, step, extent in zip(starts, counts, steps, ful.shape):
        if start.numel != 1 or not start.dtype.is_int():
            raise CompileError(f"a slice's offset must be one integer, not {start!r}")
        first = constant_of(start.value) or 0
        if count < 1 or step < 0 or not 0 <= first < extent - (count - 1) * step:
            raise CompileError(f"{count} lanes from {first}, {step} apart, do not fit in an axis of {extent}")
    return [(cast(reshape(x, ()), types.i32), n, step) for x, n, step in zip(starts, counts, steps)]


def _slice(name: str, tiles: Sequence[Tensor], box: list[tuple[Tensor, int, int]], **attrs: Any) -> Tensor:
    operands = [x.value for x in (*tiles, *(start for start, _, _ in box))]
    attrs["steps"] = tuple(step for _, _, step in box)
    if getattr(setting().target, "vendor_model", "") and not tiles[0].dtype.is_ptr():
        return Tensor(builder().value(name, *operands, **attrs))
    return Tensor(slices.EXPANSIONS[name](builder(), *operands, **attrs))


@method
def extract_slice(ful: Tensor, offsets: Any, sizes: Any, strides: Any) -> Tensor:
    """The tile of `sizes` lanes, `strides` apart, that starts at `offsets`. Only those may be run-time values."""
    box = _box(ful, offsets, sizes, strides)
    return _slice("extract_slice", [ful], box, sizes=tuple(count for _, count, _ in box))


@method
def insert_slice(ful: Tensor, sub: Tensor, offsets: Any, sizes: Any, strides: Any) -> Tensor:
    """`ful`, with `sub` in the lanes that `extract_slice` would take."""
    box = _box(ful, offsets, sizes, strides)
    if sub.shape != tuple(count for _, count, _ in box) or sub.dtype != ful.dtype:
        raise CompileError(f"this slice holds {ful.dtype}{list(sizes)}, not {sub.value.type}")
    if any(count > 1 and step == 0 for _, count, step in box):
        raise CompileError("lanes cannot be inserted 0 apart")
    return _slice("insert_slice", [ful, sub], box)


@method
def get_element(src: Tensor, indice: Sequence[Any]) -> Tensor:
    """The scalar at these positions, one for each axis."""
    ones = [1] * len(src.shape)
    return _slice("extract_slice", [src], _box(src, indice, ones, ones), sizes=())


def index_select_simd(
    src: Tensor, dim: int, index: Tensor, src_shape: Any, src_offset: Any, read_shape: Any
) -> Tensor:
    """Loads a box of a dense array, whose positions along `dim` are `index`. It is 0 beyond the array's edges."""
    sizes = static_ints([read_shape], "read_shape")
    if len(index.shape) != 1 or not len(sizes) == len(src_shape) == len(src_offset):
        raise CompileError("index_select_simd needs a line of indices, and three lists of one length")
    chosen, offset, inside = static_axis(dim, len(sizes)), constant(0, types.i64), to_tensor(True)
    with following(None):
        for axis, size in enumerate(sizes):
            at = _along(index if axis == chosen else src_offset[axis] + arange(0, size), axis, len(sizes))
            offset = offset * src_shape[axis] + at
            inside = inside if axis == chosen else inside & (at < src_shape[axis])
    return memory.load(src + offset, stretch(inside, offset.shape))


def ignore(hint: str) -> None:
    note = Note(f"{hint} has no effect: it steers the vendor's compiler", builder().loc)
    setting().notes += [note] * (note not in setting().notes)


class parallel(constants.range):
    """A loop whose iterations the vendor's compiler may deal to two vector cores. Here they run in order."""

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: Any = None,
        loop_unroll_factor: Any = None,
        bind_sub_block: bool = False,
    ) -> None:
        super().__init__(arg1, arg2, step, num_stages, loop_unroll_factor=loop_unroll_factor)
        ignore("parallel")


def compile_hint(ptr: Tensor, hint_name: str, hint_val: Any = None) -> None:
    if hint_name in ("overflow_mode", "bitwise_mask"):
        raise CompileError(f"the hint '{hint_name}' changes what a kernel computes, and is not supported")
    ignore(f"compile_hint({hint_name!r})")


def multibuffer(src: Tensor, size: int) -> None:
    ignore("multibuffer")


def scope(core_mode: str = "", **attributes: Any) -> contextlib.nullcontext[None]:
    ignore("scope")
    return contextlib.nullcontext()


def debug_barrier(sync_mode: Any) -> None:
    ignore("debug_barrier")


def sync_block_set(
    sender: str, receiver: str, event_id: Any, sender_pipe: Any = None, receiver_pipe: Any = None
) -> None:
    ignore("sync_block_set")


def sync_block_wait(
    sender: str, receiver: str, event_id: Any, sender_pipe: Any = None, receiver_pipe: Any = None
) -> None:
    ignore("sync_block_wait")


def sync_block_all(mode: str, event_id: int) -> None:
    if mode != "all_sub_vector":
        raise CompileError(
            f"sync_block_all({mode!r}) is not supported, as programs cannot wait for each other"
        )
    ignore("sync_block_all")
