"""The kernels of quantised weights on a GPU, where codes are widened in the registers that the matrix units read.

A weight is (words, scales, spans in a row). Its outputs are cut into panels, and its inputs into spans of 16 / BITS
runs. Words are int16 [panel, span, PANEL, RUN], and field f of word i holds input i of the span's run f, stored
2 ** (BITS - 1) higher. Scales are bfloat16 [panel, span, PANEL, group in the span]; the spans of one group
share an entry.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.dense.kernels import places, store_outputs
from tilewright.ops.dense.quantized_kernels import _best_scale, _rounded

PANEL, RUN = tl.constexpr(16), tl.constexpr(32)
# Two lanes at once. A code in the low bits of bfloat16's 128 makes 128 + code, from which 136 is taken.
_SCALED_FIELD = """{
.reg .b32 one, offset, zero, words;
mov.b32 one, 0x3F803F80; mov.b32 offset, 0xC308C308; mov.b32 zero, 0x80008000;
shr.b32 words, $1, SHIFT;
lop3.b32 words, words, 0x000F000F, 0x43004300, 0xEA;
fma.rn.bf16x2 words, words, one, offset;
fma.rn.bf16x2 $0, words, $2, zero;
}"""
_SCALED_FIELDS = tl.constexpr(tuple(_SCALED_FIELD.replace("SHIFT", str(4 * field)) for field in range(4)))


@jit(do_not_specialize=["n", "k"])
def pack(source: Any, weight: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr) -> None:
    SPAN: tl.constexpr = 16 // BITS * RUN
    GROUPS: tl.constexpr = max(SPAN // GROUP, 1)
    SPANS: tl.constexpr = max(GROUP // SPAN, 1)
    lanes = tl.arange(0, PANEL * GROUPS)
    columns = tl.program_id(0).to(tl.int64) * PANEL + lanes[None, :] // GROUPS
    for first in range(tl.program_id(1) * SPANS, weight[2], tl.num_programs(1) * SPANS):
        inputs = first * SPAN + lanes[None, :] % GROUPS * GROUP + tl.arange(0, GROUP)[:, None]
        w = tl.load(places(source, columns, inputs), (columns < n) & (inputs < k)).to(tl.float32)
        scale = _best_scale(w, BITS)
        codes = _rounded(w, scale[None, :], BITS).to(tl.int32) + (1 << BITS - 1) & (1 << BITS) - 1
        fields = codes.T.reshape(PANEL, SPANS, 16 // BITS, RUN) << BITS * tl.arange(0, 16 // BITS)[:, None]
        words = tl.sum(fields, 2).permute(1, 0, 2).reshape(SPANS * PANEL * RUN)
        at = tl.program_id(0).to(tl.int64) * weight[2] + first
        tl.store(weight[0] + at * PANEL * RUN + tl.arange(0, SPANS * PANEL * RUN), words.to(tl.int16))
        tl.store(weight[1] + at // SPANS * PANEL * GROUPS + lanes, scale)


@jit
def _load_spans(
    array: Any, spans: Any, columns: Any, first: Any, WIDTH: tl.constexpr, SPANS: tl.constexpr, SHARING: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> Any:  # fmt: skip
    """Words or scales, of which a span has WIDTH for each output. So many spans share one entry."""
    lanes = tl.arange(0, SPANS * WIDTH)
    span = first + lanes // WIDTH
    entry = columns // PANEL * (spans // SHARING) + span // SHARING
    return tl.load(
        array + (entry * PANEL + columns % PANEL) * WIDTH + lanes % WIDTH, None if IS_EVEN else span < spans
    )


@jit
def _runs(
    weight: Any, columns: Any, first: Any, SPANS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    IS_EVEN: tl.constexpr, dtype: tl.constexpr,
) -> Any:  # fmt: skip
    """For each field, the values of its run in SPANS spans from the `first`, as [..., column, SPANS * RUN].

    Only splits and broadcasts lie between the loads and the product, so Triton loads straight into its layout.
    """
    FIELDS: tl.constexpr = 16 // BITS
    GROUPS: tl.constexpr = max(FIELDS * RUN // GROUP, 1)
    words = _load_spans(weight[0], weight[2], columns, first, RUN, SPANS, 1, IS_EVEN)
    scales = _load_spans(
        weight[1], weight[2], columns, first, GROUPS, SPANS, max(GROUP // (FIELDS * RUN), 1), IS_EVEN
    )
    COUNT: tl.constexpr = words.numel // RUN
    scales = scales.reshape(COUNT, GROUPS, 1).broadcast_to(COUNT, GROUPS, FIELDS * RUN // GROUPS)
    scales = scales.reshape(COUNT, FIELDS, RUN).permute(0, 2, 1)
    if BITS == 4:
        even, odd = scales.reshape(COUNT, RUN, 2, 2).split()
        (first_scale, third), (second, fourth) = even.split(), odd.split()
        scales = (first_scale, second, third, fourth)
    else:
        scales = scales.split()
    values: Any = ()
    for field in tl.static_range(FIELDS):
        scale = scales[field].reshape(words.shape)
        if BITS == 4 and dtype == tl.bfloat16:
            values += (
                tl.inline_asm_elementwise(_SCALED_FIELDS[field], "=r,r,r", [words, scale], dtype, True, 2),
            )
        else:
            # A code in the low bits of float32's 2 ** 23 converts faster than by a cast.
            raised = words.to(tl.uint16).to(tl.int32) >> BITS * field & (1 << BITS) - 1 | 0x4B000000
            codes = raised.to(tl.float32, bitcast=True) - ((1 << 23) + (1 << BITS - 1))
            values += ((codes * scale.to(tl.float32)).to(dtype),)
    return values


@jit(do_not_specialize=["n", "k"])
def unpack(weight: Any, out: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr) -> None:
    columns = tl.program_id(0).to(tl.int64) * PANEL + tl.arange(0, PANEL)[:, None]
    for span in range(tl.program_id(1), weight[2], tl.num_programs(1)):
        runs = _runs(weight, columns, span, 1, BITS, GROUP, True, tl.float32)
        for field in tl.static_range(16 // BITS):
            inputs = (span * (16 // BITS) + field) * RUN + tl.arange(0, RUN)[None, :]
            tl.store(places(out, columns, inputs), runs[field], (columns < n) & (inputs < k))


@jit(do_not_specialize=["m", "steps"])
def multiply(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, k: Any, steps: Any, BITS: tl.constexpr,
    GROUP: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> None:  # fmt: skip
    """The weights are the left operand. With SLICES, each warp has all the outputs and a slice of each block."""
    SPAN: tl.constexpr = 16 // BITS * RUN
    SPANS: tl.constexpr = BLOCK // SLICES // SPAN
    dtype: tl.constexpr = tl.float32 if x[0].dtype.element_ty == tl.float64 else x[0].dtype.element_ty
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    part, lanes = tl.program_id(2), tl.arange(0, SPANS * RUN)[:, None]
    y = tl.zeros([SLICES, COLUMNS, ROWS] if SLICES > 1 else [COLUMNS, ROWS], tl.float32)
    for step in range(steps):
        first = (part * steps + step) * (SLICES * SPANS)
        if SLICES > 1:
            first += tl.arange(0, SLICES)[:, None, None] * SPANS
        runs = _runs(weight, tl.minimum(columns, n - 1), first, SPANS, BITS, GROUP, IS_EVEN, dtype)
        for field in tl.static_range(16 // BITS):
            at = (first + lanes // RUN) * SPAN + field * RUN + lanes % RUN
            inputs = tl.load(places(x, rows, at), (rows < m) & (True if IS_EVEN else at < k))
            y = tl.dot(runs[field], inputs.to(dtype), y, input_precision="tf32x3")
    y = tl.sum(y, 0) if SLICES > 1 else y
    store_outputs(y, bias, out, part * m + rows, columns, n, rows < m)
