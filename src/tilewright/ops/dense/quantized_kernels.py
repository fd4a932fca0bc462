"""The kernels of quantised weights on a CPU.

A weight is (words, scales, groups in a row). Its outputs are cut into panels of PANEL, and each panel lies whole:
words are int32 [panel, group, word, PANEL], and scales bfloat16 [panel, group, PANEL]. Byte b of word w holds the code
of the group's input 4w + b. With 4 bits that is its low half, and the high half holds input GROUP / 2 + 4w + b;
both are stored 8 higher, since x86 multiplies unsigned bytes by signed ones.

A trained layer has inputs whose weights are all far larger than the others', and these would set their groups' scales.
So each input has a gain: its weights are divided by that before they are rounded, and the input is multiplied by it.
"""

from __future__ import annotations

from typing import Any

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.ops.dense.kernels import places, store_outputs

_LOW_HALVES = tl.constexpr(0x0F0F0F0F)
_TRIED_SCALES = tl.constexpr(12)
_LEAST_GAIN = tl.constexpr(0.5)
# Adding this rounds a small float32 to a whole number, which is then in its low bits.
_WHOLE, _WHOLE_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@jit
def _inverse(scale: Any) -> Any:
    return tl.where(tl.abs(scale) < 1e-37, 0.0, 1 / scale)


@jit
def _rounded(x: Any, scale: Any, BITS: tl.constexpr) -> Any:
    return tl.clamp(tl.floor(x * _inverse(scale) + 0.5), -(1 << BITS - 1), (1 << BITS - 1) - 1)


@jit
def _codes(w: Any, scale: Any, gain: Any, dtype: tl.constexpr, BITS: tl.constexpr) -> Any:
    """Rounded to the nearest, but towards 0 where the weight would then overflow its dtype."""
    codes = _rounded(w, scale, BITS)
    overflows = tl.abs((codes * scale * gain).to(dtype)) == float("inf")
    return (codes - tl.where(overflows, tl.clamp(codes, -1, 1), 0)).to(tl.int32)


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
    words = weight[0] + at * WORDS + tl.arange(0, WORDS)[:, None] * PANEL + lanes[None, :]
    return words, weight[1] + at + lanes


@jit
def _shifts(BITS: tl.constexpr) -> Any:
    """Of the codes in a word, as [half, 1, byte, 1]."""
    return 4 * tl.arange(0, 8 // BITS)[:, None, None, None] + 8 * tl.arange(0, 4)[None, None, :, None]


@jit(do_not_specialize=["k"])
def measure_outputs(source: Any, sizes: Any, k: Any, BLOCK: tl.constexpr) -> None:
    """The mean size of each one's weights."""
    output, total = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    for start in range(0, k, BLOCK):
        inputs = start + tl.arange(0, BLOCK)
        total += tl.abs(tl.load(places(source, output, inputs), inputs < k).to(tl.float32)) / k
    tl.store(sizes + output, tl.sum(total))


@jit(do_not_specialize=["n", "k"])
def find_gains(source: Any, sizes: Any, gains: Any, n: Any, k: Any, BLOCK: tl.constexpr) -> None:
    """The deviation of each input's weights, relative to their outputs' `sizes`.

    What all outputs share is left out: it would raise inputs that tell them apart no more than others do.
    """
    inputs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mean, square = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for output in range(n):
        w = tl.load(places(source, tl.cast(output, tl.int64), inputs), inputs < k).to(tl.float32)
        w *= _inverse(tl.load(sizes + output))
        w = tl.where(w == w, w, 0.0)
        mean, square = mean + w / n, square + w * w / n
    tl.store(gains + inputs, tl.sqrt(tl.maximum(square - mean * mean, _LEAST_GAIN * _LEAST_GAIN)), inputs < k)


@jit(do_not_specialize=["n", "k"])
def pack(
    source: Any,
    gains: Any,
    weight: Any,
    n: Any,
    k: Any,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    PANEL: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * PANEL + tl.arange(0, PANEL)[None, :]
    for group in range(tl.program_id(1), weight[2], tl.num_programs(1)):
        inputs = group * GROUP + tl.arange(0, GROUP)[:, None]
        w = tl.load(places(source, columns, inputs), (columns < n) & (inputs < k)).to(tl.float32)
        gain = tl.load(gains + inputs, inputs < k, 1.0)
        scale = _best_scale(w / gain, BITS)
        codes = _codes(w / gain, scale[None, :], gain, source[0].dtype.element_ty, BITS)
        codes = codes & 255 if BITS == 8 else codes + 8 & 15
        fields = codes.reshape(8 // BITS, GROUP * BITS // 32, 4, PANEL) << _shifts(BITS)
        words, scales = _group_places(weight, group, GROUP * BITS // 32, PANEL)
        tl.store(words, tl.sum(tl.sum(fields, 2), 0))
        tl.store(scales, scale)


@jit(do_not_specialize=["n", "k"])
def unpack(
    weight: Any,
    gains: Any,
    out: Any,
    n: Any,
    k: Any,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    PANEL: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * PANEL + tl.arange(0, PANEL)[None, :]
    for group in range(tl.program_id(1), weight[2], tl.num_programs(1)):
        inputs = group * GROUP + tl.arange(0, GROUP)[:, None]
        words, scales = _group_places(weight, group, GROUP * BITS // 32, PANEL)
        fields = tl.load(words)[None, :, None, :] >> _shifts(BITS)
        codes = (fields.to(tl.int8) if BITS == 8 else (fields & 15) - 8).to(tl.float32).reshape(GROUP, PANEL)
        values = codes * tl.load(scales).to(tl.float32)[None, :] * tl.load(gains + inputs, inputs < k)
        tl.store(places(out, columns, inputs), values, (columns < n) & (inputs < k))


@jit(do_not_specialize=["m"])
def round_inputs(
    x: Any, gains: Any, rounded: Any, m: Any, k: Any, groups: Any, BITS: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """To int8 [group, row, GROUP], with a scale for each [group, row], and for 4 bits the codes' sum."""
    (codes, scales, totals), row = rounded, tl.program_id(0).to(tl.int64)
    for first in range(0, groups, GROUPS):
        group, lanes = first + tl.arange(0, GROUPS), tl.arange(0, GROUP)[None, :]
        at, place = group[:, None] * GROUP + lanes, group * m.to(tl.int64) + row
        values = tl.load(places(x, row, at), at < k).to(tl.float32) * tl.load(gains + at, at < k)
        # As an integer, NaN is the largest of all.
        peak = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
        scale = peak / 127 + peak * 0
        own = (values * _inverse(scale)[:, None] + _WHOLE).to(tl.int32, bitcast=True) - _WHOLE_BITS
        tl.store(codes + place[:, None] * GROUP + lanes, own, (group < groups)[:, None])
        tl.store(scales + place, scale, group < groups)
        if BITS == 4:
            tl.store(totals + place, 8 * tl.sum(own, 1), group < groups)


@jit
def _bytes(words: Any) -> Any:
    fields = words[:, None, :] >> 8 * tl.arange(0, 4)[None, :, None]
    return fields.to(tl.int8).reshape(4 * words.shape[0], words.shape[1])


@jit
def _rounded_rows(
    x: Any, weight: Any, bias: Any, out: Any, first: Any, m: Any, n: Any, BITS: tl.constexpr,
    GROUP: tl.constexpr, PANEL: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    WORDS: tl.constexpr = GROUP * BITS // 32
    rows, lanes, word = (
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, PANEL)[None, :],
        tl.arange(0, GROUP // 4)[:, None],
    )
    # With 4 bits each word is taken twice, for its low halves and for its high ones.
    word_places = (word & WORDS - 1) * PANEL + lanes
    y, panel = tl.zeros([ROWS, PANEL], tl.float32), tl.program_id(0).to(tl.int64) * weight[2]
    for group in range(weight[2]):
        at, own = (panel + group) * PANEL, group * m.to(tl.int64) + first
        codes = tl.load(x[0] + own * GROUP + (rows * GROUP + tl.arange(0, GROUP)[None, :]))
        words = tl.load(weight[0] + at * WORDS + word_places)
        if BITS == 8:
            sums = tl.dot(codes, _bytes(words))
        else:
            sums = tl.dot(codes, _bytes(words >> tl.where(word < WORDS, 0, 4) & _LOW_HALVES))
            sums -= tl.load(x[2] + own + rows)
        scales = tl.load(weight[1] + at + lanes).to(tl.float32) * tl.load(x[1] + own + rows)
        y = tl.fma(sums.to(tl.float32), scales, y)
    store_outputs(y, bias, out, first + rows, tl.program_id(0) * PANEL + lanes, n)


@jit(do_not_specialize=["m"])
def multiply_rounded(
    x: Any, weight: Any, bias: Any, out: Any, m: Any, n: Any, BITS: tl.constexpr, GROUP: tl.constexpr,
    PANEL: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is what `round_inputs` gives, and a program takes ROWS of it."""
    start = tl.program_id(1).to(tl.int64) * ROWS
    end = tl.minimum(start + ROWS, m)
    for first in range(start, end - 31, 32):
        _rounded_rows(x, weight, bias, out, first, m, n, BITS, GROUP, PANEL, 32)
    for first in range(end & ~31, end - 3, 4):
        _rounded_rows(x, weight, bias, out, first, m, n, BITS, GROUP, PANEL, 4)
    for first in range(end & ~3, end):
        _rounded_rows(x, weight, bias, out, first, m, n, BITS, GROUP, PANEL, 1)
