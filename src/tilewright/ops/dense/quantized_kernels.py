"""The kernels of quantised weights.

A weight is (words, scales, groups in a row). Its outputs are cut into panels of PANEL, and each panel lies whole:
words are int32 [panel, group, word, PANEL], and scales bfloat16 [panel, group, PANEL]. Byte b of word w holds the code
of the group's input 4w + b. With 4 bits that is its low half, and the high half holds input GROUP / 2 + 4w + b;
both are stored 8 higher, since x86 multiplies unsigned bytes by signed ones.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.dense.kernels import places, store_outputs

_LOW_HALVES = tl.constexpr(0x0F0F0F0F)
_TRIED_SCALES = tl.constexpr(12)


@jit
def _inverse(scale: Any) -> Any:
    return tl.where(tl.abs(scale) < 1e-37, 0.0, 1 / scale)


@jit
def _rounded(x: Any, scale: Any, BITS: tl.constexpr) -> Any:
    return tl.clamp(tl.floor(x * _inverse(scale) + 0.5), -(1 << BITS - 1), (1 << BITS - 1) - 1)


@jit
def _best_scale(w: Any, BITS: tl.constexpr) -> Any:
    """For each column. The extreme goes near the lowest code, which has no positive twin."""
    high, low = tl.max(w, 0), tl.min(w, 0)
    extreme = tl.where(high > -low, high, low) + tl.sum(w * 0, 0)  # NaN if any weight is not finite
    unit = w * _inverse(extreme)[None, :]
    best, least = tl.zeros_like(extreme), tl.full(extreme.shape, float("inf"), tl.float32)
    for tried in range(_TRIED_SCALES):
        codes = _rounded(unit, -1 / ((1 << BITS - 1) + 1 - 0.2 * tried), BITS)
        fitted = extreme * (tl.sum(codes * unit, 0) / tl.maximum(tl.sum(codes * codes, 0), 1))
        scale = fitted.to(tl.bfloat16).to(tl.float32)
        step = (scale * _inverse(extreme))[None, :]
        error = unit - step * _rounded(unit, step, BITS)
        error = tl.sum(error * error, 0)
        best, least = tl.where(error >= least, best, scale), tl.minimum(error, least)
    return best


@jit
def _group_places(weight: Any, group: Any, WORDS: tl.constexpr, PANEL: tl.constexpr) -> Any:
    """Of one group's words and scales, in this program's panel."""
    at, lanes = (tl.program_id(0).to(tl.int64) * weight[2] + group) * PANEL, tl.arange(0, PANEL)
    return weight[0] + at * WORDS + tl.arange(0, WORDS)[:, None] * PANEL + lanes[None, :], weight[
        1
    ] + at + lanes


@jit(do_not_specialize=["n", "k"])
def pack(
    source: Any, weight: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr, PANEL: tl.constexpr
) -> None:
    columns = tl.program_id(0) * PANEL + tl.arange(0, PANEL)[None, :]
    for group in range(tl.program_id(1), weight[2], tl.num_programs(1)):
        inputs = group * GROUP + tl.arange(0, GROUP)[:, None]
        w = tl.load(places(source, columns, inputs), (columns < n) & (inputs < k)).to(tl.float32)
        scale = _best_scale(w, BITS)
        codes = _rounded(w, scale[None, :], BITS).to(tl.int32)
        codes = codes & 255 if BITS == 8 else codes + 8 & 15
        shifts = 4 * tl.arange(0, 8 // BITS)[:, None, None, None] + 8 * tl.arange(0, 4)[None, None, :, None]
        fields = codes.reshape(8 // BITS, GROUP * BITS // 32, 4, PANEL) << shifts
        words, scales = _group_places(weight, group, GROUP * BITS // 32, PANEL)
        tl.store(words, tl.sum(tl.sum(fields, 2), 0))
        tl.store(scales, scale)


@jit
def _values(
    weight: Any,
    first: Any,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    PANEL: tl.constexpr,
    GROUPS: tl.constexpr,
) -> Any:
    """Of some groups in this program's panel, as float32 [inputs, PANEL]."""
    WORDS: tl.constexpr = GROUP * BITS // 32
    group = first + tl.arange(0, GROUPS)[:, None, None]
    at, lanes = (
        (tl.program_id(0).to(tl.int64) * weight[2] + group) * PANEL,
        tl.arange(0, PANEL)[None, None, :],
    )
    words = tl.load(
        weight[0] + at * WORDS + tl.arange(0, WORDS)[None, :, None] * PANEL + lanes, group < weight[2]
    )
    scales = tl.load(weight[1] + at + lanes, group < weight[2]).to(tl.float32)
    shifts = 4 * tl.arange(0, 8 // BITS)[:, None, None, None] + 8 * tl.arange(0, 4)[None, None, :, None]
    fields = words[:, None, :, None, :] >> shifts[None]
    codes = fields.to(tl.int8) if BITS == 8 else (fields & 15) - 8
    return (codes.to(tl.float32) * scales[:, None, :, None, :]).reshape(GROUPS * GROUP, PANEL)


@jit(do_not_specialize=["n", "k"])
def unpack(
    weight: Any, out: Any, n: Any, k: Any, BITS: tl.constexpr, GROUP: tl.constexpr, PANEL: tl.constexpr
) -> None:
    columns = tl.program_id(0) * PANEL + tl.arange(0, PANEL)[None, :]
    for group in range(tl.program_id(1), weight[2], tl.num_programs(1)):
        inputs = group * GROUP + tl.arange(0, GROUP)[:, None]
        values = _values(weight, group, BITS, GROUP, PANEL, 1)
        tl.store(places(out, columns, inputs), values, (columns < n) & (inputs < k))


@jit
def round_inputs(
    x: Any, rounded: Any, k: Any, groups: Any, GROUP: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """To int8 [row, group, GROUP], with a scale and the codes' sum for each [row, group]."""
    (codes, scales, totals), row = rounded, tl.program_id(0).to(tl.int64)
    for first in range(0, groups, GROUPS):
        group = first + tl.arange(0, GROUPS)
        at = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = tl.load(places(x, row, at), at < k).to(tl.float32)
        scale = tl.max(tl.abs(values), 1) / 127 + tl.sum(values * 0, 1)
        own = _rounded(values, scale[:, None], 8).to(tl.int32)
        tl.store(codes + row * groups * GROUP + at, own, (group < groups)[:, None])
        tl.store(totals + row * groups + group, tl.sum(own, 1), group < groups)
        tl.store(scales + row * groups + group, scale, group < groups)


@jit
def _bytes(words: Any) -> Any:
    fields = words[:, None, :] >> 8 * tl.arange(0, 4)[None, :, None]
    return fields.to(tl.int8).reshape(4 * words.shape[0], words.shape[1])


@jit
def _rounded_rows(
    x: Any, weight: Any, bias: Any, out: Any, first: Any, n: Any, BITS: tl.constexpr, GROUP: tl.constexpr,
    PANEL: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    WORDS: tl.constexpr = GROUP * BITS // 32
    rows = first + tl.arange(0, ROWS)[:, None]
    y = tl.zeros([ROWS, PANEL], tl.float32)
    for group in range(weight[2]):
        word_places, scale_places = _group_places(weight, group, WORDS, PANEL)
        words, own = tl.load(word_places), rows * weight[2] + group
        codes = x[0] + own * GROUP + tl.arange(0, 4 * WORDS)[None, :]
        if BITS == 8:
            sums = tl.dot(tl.load(codes), _bytes(words))
        else:
            sums = tl.dot(tl.load(codes), _bytes(words & _LOW_HALVES))
            sums += tl.dot(tl.load(codes + GROUP // 2), _bytes(words >> 4 & _LOW_HALVES))
            sums -= 8 * tl.load(x[2] + own)
        y += sums.to(tl.float32) * tl.load(scale_places).to(tl.float32)[None, :] * tl.load(x[1] + own)
    columns = tl.program_id(0) * PANEL + tl.arange(0, PANEL)[None, :]
    store_outputs(y, bias, out, rows, columns, n)


@jit(do_not_specialize=["m"])
def multiply_rounded(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, BITS: tl.constexpr, GROUP: tl.constexpr,
    PANEL: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """For a CPU. `x` is what `round_inputs` gives, and a program takes ROWS of it."""
    start = tl.program_id(1).to(tl.int64) * ROWS
    end = tl.minimum(start + ROWS, m)
    for first in range(start, end - 3, 4):
        _rounded_rows(x, weight, bias, out, first, n, BITS, GROUP, PANEL, 4)
    for first in range(end & ~3, end):
        _rounded_rows(x, weight, bias, out, first, n, BITS, GROUP, PANEL, 1)
