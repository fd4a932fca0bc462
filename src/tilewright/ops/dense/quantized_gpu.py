"""The kernels of quantised weights on a GPU, where codes are widened in the registers that the matrix units read.

A weight is (words, scales, spans in a row). Its inputs are cut into spans of 16 / BITS runs. Words are int16
[output, span, RUN], and field f of word i holds input i of the span's run f, stored 2 ** (BITS - 1) higher.
Scales are bfloat16 [group // 8, output, group % 8].

The weights are each product's left operand. The grid's last axis goes through parts of the inputs.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.language.extra.cuda import gdc_launch_dependents, gdc_wait
from tilewright.ops.dense.kernels import places, store_outputs
from tilewright.ops.dense.quantized_kernels import _best_scale, _codes

RUN, PANEL = tl.constexpr(64), tl.constexpr(16)  # PANEL outputs are packed at once
# Two lanes at once. A code in the low bits of bfloat16's 128 makes 128 + code, to which an offset is added.
_SCALED = """{{
.reg .b32 one, zero, words, offset;
mov.b32 one, 0x3F803F80; mov.b32 zero, 0x80008000;
shr.b32 words, $1, {shift};
{offset};
lop3.b32 words, words, {mask}, 0x43004300, 0xEA;
fma.rn.bf16x2 words, words, one, offset;
fma.rn.bf16x2 $0, words, $2, zero;
}}"""
# The offset is -136 for 4 bits. Of 8 only 7 fit, so the last chooses between -256 and -128.
_OFFSETS = {4: "mov.b32 offset, 0xC308C308", 8: "lop3.b32 offset, words, 0x00800080, 0xC380C380, 0x6A"}
_SCALED_FIELD = tl.constexpr({
    (bits, field): _SCALED.format(shift=bits * field, offset=_OFFSETS[bits], mask=mask)
    for bits, mask in ((4, 0x000F000F), (8, 0x007F007F)) for field in range(16 // bits)
})  # fmt: skip


@jit
def _scale_places(scales: Any, n: Any, columns: Any, group: Any) -> Any:
    return scales + (group // 8 * n + columns) * 8 + group % 8


@jit(do_not_specialize=["n", "k"])
def pack(source: Any, weight: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr) -> None:
    """Takes 256 inputs at a time, which are whole groups and whole spans."""
    GROUPS: tl.constexpr = 256 // GROUP
    first, lanes = tl.program_id(0).to(tl.int64) * PANEL, tl.arange(0, PANEL * GROUPS)
    columns, outputs = first + lanes // GROUPS, first + tl.arange(0, PANEL)[:, None]
    for piece in range(tl.program_id(1), tl.cdiv(k, 256), tl.num_programs(1)):
        group = piece * GROUPS + lanes % GROUPS
        inputs = group * GROUP + tl.arange(0, GROUP)[:, None]
        w = tl.load(places(source, columns, inputs), (columns < n) & (inputs < k)).to(tl.float32)
        scale = _best_scale(w, BITS)
        codes = _codes(w, scale[None, :], 1.0, source[0].dtype.element_ty, BITS)
        codes = codes + (1 << BITS - 1) & (1 << BITS) - 1
        shifts = BITS * tl.arange(0, 16 // BITS)[:, None]
        fields = codes.T.reshape(PANEL, BITS // 4, 16 // BITS, RUN) << shifts
        words, at = tl.sum(fields, 2).reshape(PANEL, 16 * BITS), piece * 16 * BITS + tl.arange(0, 16 * BITS)
        tl.store(weight[0] + outputs * weight[2] * RUN + at, words.to(tl.int16), outputs < n)
        tl.store(_scale_places(weight[1], n, columns, group), scale, columns < n)


@jit
def _widened(words: Any, scale: Any, FIELD: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr) -> Any:
    if dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(_SCALED_FIELD[BITS, FIELD], "=r,r,r", [words, scale], dtype, True, 2)
    # A code in the low bits of float32's 2 ** 23 converts faster than by a cast.
    raised = words.to(tl.uint16).to(tl.int32) >> BITS * FIELD & (1 << BITS) - 1 | 0x4B000000
    codes = raised.to(tl.float32, bitcast=True) - ((1 << 23) + (1 << BITS - 1))
    return (codes * scale.to(tl.float32)).to(dtype)


@jit(do_not_specialize=["n", "k"])
def unpack(weight: Any, out: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr) -> None:
    columns, lanes = tl.program_id(0).to(tl.int64) * PANEL + tl.arange(0, PANEL)[:, None], tl.arange(0, RUN)
    for span in range(tl.program_id(1), weight[2], tl.num_programs(1)):
        words = tl.load(weight[0] + (columns * weight[2] + span) * RUN + lanes, columns < n)
        for field in tl.static_range(16 // BITS):
            inputs = (span * (16 // BITS) + field) * RUN + lanes[None, :]
            scale = tl.load(_scale_places(weight[1], n, columns, inputs // GROUP), columns < n)
            values = _widened(words, scale, field, BITS, tl.float32)
            tl.store(places(out, columns, inputs), values, (columns < n) & (inputs < k))


@jit
def _load_scales(
    weight: Any, n: Any, columns: Any, span: Any, BITS: tl.constexpr, GROUP: tl.constexpr
) -> Any:
    """Of a span, as [len(columns), group]."""
    SPAN: tl.constexpr = 16 // BITS * RUN
    groups = span * SPAN // GROUP + tl.arange(0, max(SPAN // GROUP, 1))[None, :]
    return tl.load(_scale_places(weight[1], n, columns, groups))


@jit
def _spread(scales: Any, BITS: tl.constexpr) -> Any:
    """For each field, the scale of each of the span's words, as [column, RUN].

    With only splits and broadcasts after their load, Triton brings them straight into the product's layout.
    """
    COUNT: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    scales = scales[:, :, None].broadcast_to(COUNT, GROUPS, 16 // BITS * RUN // GROUPS)
    scales = scales.reshape(COUNT, 16 // BITS, RUN).permute(0, 2, 1)
    if BITS == 8:
        return scales.split()
    even, odd = scales.reshape(COUNT, RUN, 2, 2).split()
    (first, third), (second, fourth) = even.split(), odd.split()
    return first, second, third, fourth


@jit
def _chosen_scales(weight: Any, n: Any, columns: Any, run: Any, GROUP: tl.constexpr) -> Any:
    """Those of one run, with no reshape, which a warp-specialised kernel cannot have. It loads them in pairs."""
    pairs, scale = weight[1].to(tl.pointer_type(tl.int32)), None
    for nth in tl.static_range(max(RUN // GROUP, 1)):
        group = run * (RUN // GROUP) + nth if GROUP < RUN else run // (GROUP // RUN)
        if nth % 2 == 0:
            pair = tl.load(pairs + (group // 8 * n + columns) * 4 + group % 8 // 2)
        half = nth % 2 if GROUP < RUN else group % 2
        own = (pair >> 16 * half).to(tl.int16).to(tl.bfloat16, bitcast=True)
        scale = own if nth == 0 else tl.where(tl.arange(0, RUN)[None, :] < nth * GROUP, scale, own)
    return scale


@jit(do_not_specialize=["m", "steps"])
def multiply_tiles(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, k: Any, steps: Any, BITS: tl.constexpr,
    GROUP: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, IS_EVEN: tl.constexpr, STAGES: tl.constexpr,
    SPECIALIZED: tl.constexpr, OVERLAPS: tl.constexpr = False,
) -> None:  # fmt: skip
    """A part has `steps` spans, and the parts have all of them. IS_EVEN says that the last span is full."""
    dtype: tl.constexpr = tl.float32 if x[0].dtype.element_ty == tl.float64 else x[0].dtype.element_ty
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    part, lanes, own = tl.program_id(2), tl.arange(0, RUN), tl.minimum(columns, n - 1)
    y = tl.zeros([COLUMNS, ROWS], tl.float32)
    if OVERLAPS:
        gdc_wait()
    tl.assume(steps > 0)  # or ptxas, wary of the zeros in y, serialises every matrix instruction
    for step in tl.range(steps, num_stages=STAGES):
        span = part * steps + step
        words = tl.load(weight[0] + (columns * weight[2] + span) * RUN + lanes[None, :], columns < n)
        scales: Any = None if SPECIALIZED else _spread(_load_scales(weight, n, own, span, BITS, GROUP), BITS)
        for field in tl.static_range(16 // BITS):
            run = span * (16 // BITS) + field
            scale = _chosen_scales(weight, n, own, run, GROUP) if SPECIALIZED else scales[field]
            at = run * RUN + lanes[:, None]
            inputs = tl.load(places(x, rows, at), (rows < m) & (True if IS_EVEN else at < k))
            values = _widened(words, scale, field, BITS, dtype)
            y = tl.dot(values, inputs.to(dtype), y, input_precision="tf32x3")
    if OVERLAPS:
        gdc_launch_dependents()
    store_outputs(y, bias, out, part * m + rows, columns, n, rows < m)


@jit
def _dealt(COUNT: tl.constexpr, SLICES: tl.constexpr) -> Any:
    """Rows of 32 lanes that a load deals out as the matrix units need them: each one's index, slice and half run."""
    at = tl.arange(0, 2 * COUNT * SLICES)[:, None]
    return at // (16 * SLICES) * 8 + at % 8, at // 8 % SLICES, at // (8 * SLICES) % 2 * 32


@jit
def _as_operand(x: Any, SLICES: tl.constexpr) -> Any:
    """[slice, index, RUN] of those rows. The run's lanes change order, so that each stays in its thread."""
    COUNT: tl.constexpr = x.shape[0] // (2 * SLICES)
    x = x.reshape(COUNT // 8, 2, SLICES, 8, 4, 4, 2)
    return x.permute(2, 0, 3, 1, 5, 4, 6).reshape(SLICES, COUNT, RUN)


@jit(do_not_specialize=["m"])
def multiply_at_once(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr, SPANS: tl.constexpr,
    OVERLAPS: tl.constexpr = False,
) -> None:  # fmt: skip
    """For few rows. Each warp takes a slice of SPANS spans, which must all be full.

    With no loop, a dependent launch loads all of its weights before it waits.
    """
    if OVERLAPS:
        gdc_launch_dependents()
    first, part, lanes = tl.program_id(0) * COLUMNS, tl.program_id(2), tl.arange(0, 32)[None, :]
    (column, slices, half), (row, x_slices, x_half) = _dealt(COLUMNS, SLICES), _dealt(ROWS, SLICES)
    starts = weight[0] + (first + column) * weight[2] * RUN + half
    scaled = tl.arange(0, SLICES * COLUMNS)[:, None]
    spans = [(part * SPANS + step) * SLICES for step in tl.static_range(SPANS)]
    scales = [
        _load_scales(weight, n, first + scaled % COLUMNS, span + scaled // COLUMNS, BITS, GROUP)
        for span in spans
    ]
    words = [tl.load(starts + (span + slices) * RUN + lanes, eviction_policy="evict_first") for span in spans]
    if OVERLAPS:
        gdc_wait()
    y = tl.zeros([SLICES, COLUMNS, ROWS], tl.float32)
    for step in tl.static_range(SPANS):
        codes, spread = _as_operand(words[step], SLICES), _spread(scales[step], BITS)
        for field in tl.static_range(16 // BITS):
            at = ((spans[step] + x_slices) * (16 // BITS) + field) * RUN + x_half + lanes
            inputs = _as_operand(tl.load(places(x, tl.minimum(row, m - 1), at)), SLICES)
            # Lanes 16 apart may have different scales, so these change order too.
            scale = spread[field].reshape(SLICES, COLUMNS, 2, 4, 4, 2).permute(0, 1, 2, 4, 3, 5)
            values = _widened(codes, scale.reshape(codes.shape), field, BITS, inputs.dtype)
            y = tl.dot(values, inputs.permute(0, 2, 1), y)
    rows, columns = tl.arange(0, ROWS)[None, :], first + tl.arange(0, COLUMNS)[:, None]
    store_outputs(tl.sum(y, 0), bias, out, part * m + rows, columns, n, rows < m)
