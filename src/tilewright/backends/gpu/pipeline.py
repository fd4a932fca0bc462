"""From simplified IR to the IR that the printer takes."""

from __future__ import annotations

import enum
from functools import partial

from tilewright.backends.gpu.assembler import refresh_left_operands
from tilewright.backends.gpu.block_pointers import block_pointer_ops
from tilewright.backends.gpu.descriptors import keep_descriptors, raise_boxes
from tilewright.backends.gpu.fp8_pairs import unpack_fp8_pairs
from tilewright.backends.gpu.guards import guard_edge_cases
from tilewright.backends.gpu.legalize import fit_dots, legalize, without_tf32
from tilewright.backends.gpu.roundings import spell_roundings_in_ptx
from tilewright.backends.gpu.short_integers import widen_short_integers
from tilewright.ir import Function
from tilewright.passes import run_passes
from tilewright.passes.barriers import insert_barriers
from tilewright.passes.padding import pad_tiles
from tilewright.passes.simplify import simplify
from tilewright.passes.views import expand_views
from tilewright.targets import GpuTarget


class Tma(enum.IntEnum):
    """Which accesses go by Hopper's copy engine."""

    NONE = 0
    DESCRIPTORS = 1  # those that the author made through tensor descriptors
    BOXES = 2  # and those that the compiler finds


def for_gpu(function: Function, target: GpuTarget, warps: int, tma: Tma = Tma.NONE) -> Function:
    return run_passes(
        function,
        *[keep_descriptors] * (tma is not Tma.NONE),
        *[partial(raise_boxes, also_pointers=tma is Tma.BOXES)] * (tma is not Tma.NONE),
        expand_views,
        pad_tiles,
        *[without_tf32] * (not target.has_tf32),
        fit_dots,
        simplify,
        *[refresh_left_operands] * target.has_ptx,
        partial(insert_barriers, threads=warps * target.warp_size),
        guard_edge_cases,
        *[unpack_fp8_pairs] * target.has_ptx,
        *[widen_short_integers] * target.mispacks_short_integers,
        *[spell_roundings_in_ptx] * target.has_ptx,
        legalize,
    )


def as_written(function: Function, pad: bool) -> Function:
    """For another compiler of Triton's language: block pointers stay, and so does what Triton leaves undefined."""
    expand = partial(expand_views, keep=block_pointer_ops(function))
    return run_passes(function, expand, without_tf32, *[pad_tiles] * pad, legalize)
