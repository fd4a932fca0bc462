"""Weights as int8 or int4 codes, with a scale for each group of inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.ir import ScalarType, types
from tilewright.ops import arrays
from tilewright.ops.arrays import Layout, layout_of
from tilewright.ops.dense import quantized_gpu, tilings
from tilewright.ops.dense import quantized_kernels as kernels
from tilewright.runtime.sizes import cdiv

_BITS = {"int8": 8, "int4": 4}
_GROUP_SIZES = (16, 32, 64, 128, 256)
_CPU_ROWS = 64  # of one program, so that they stay in the cache beside its weights


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """What `quantize` returns, for `linear`. Its layout is private, and suits the device that it was made on."""

    shape: tuple[int, int]
    kind: str
    group_size: int
    _dtype: ScalarType = field(repr=False)
    _words: Any = field(repr=False)
    _scales: Any = field(repr=False)
    _gains: Any = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        """Of the codes and all scales."""
        return sum(x.nbytes for x in (self._words, self._scales, self._gains) if x is not None)

    def dequantize(self) -> Any:
        """The values that the codes stand for, in the dtype of the weight that was quantised."""
        stored = layout_of("weight", self._words)
        out = arrays.empty(self.shape, self._dtype, stored.device, stored.is_torch)
        kernels.unpack[self._grid](
            self._stored, self._gains, (out, self.shape[1], 1), *self.shape, *self._format
        )
        return out

    @property
    def _stored(self) -> tuple[Any, Any, int]:
        return self._words, self._scales, self._scales.shape[1]

    @property
    def _format(self) -> tuple[int, int, int]:
        return _BITS[self.kind], self.group_size, self._scales.shape[2]

    @property
    def _grid(self) -> tuple[int, int]:
        return len(self._scales), min(self._scales.shape[1], 8)

    def _copied(self, copy: Callable[[Any], Any]) -> QuantizedWeight:
        """With its large arrays in memory of the caller's choice."""
        return replace(self, _words=copy(self._words), _scales=copy(self._scales))

    def _multiply(self, x: Any, bias: Any, out: Any, m: int) -> None:
        (n, k), (panels, groups, _), device = self.shape, self._scales.shape, layout_of("x", x[0]).device
        codes = arrays.temporary((groups, m, self.group_size), types.i8, device)
        rounded = codes, *(arrays.temporary((groups, m), dtype, device) for dtype in (types.fp32, types.i32))
        kernels.round_inputs[(m,)](x, self._gains, rounded, m, k, groups, *self._format[:2], 16)
        kernels.multiply_rounded[panels, cdiv(m, _CPU_ROWS)](
            rounded, self._stored, bias, out, m, n, *self._format, _CPU_ROWS
        )


class _GpuWeight(QuantizedWeight):
    """In the layout of `quantized_gpu`."""

    @classmethod
    def of(cls, weight: Any, layout: Layout, kind: str, group_size: int) -> QuantizedWeight:
        (n, k), bits, place = layout.shape, _BITS[kind], (layout.device, layout.is_torch)
        words = arrays.empty((n, cdiv(k, 256) * bits // 4, quantized_gpu.RUN.value), types.i16, *place)
        scales = arrays.empty((cdiv(cdiv(k, 256) * 256, 8 * group_size), n, 8), types.bf16, *place)
        packed = cls((n, k), kind, group_size, layout.dtype, words, scales)
        # A product reads its weights while the launch before it runs, so that must be another: this idle one.
        for grid, inputs in ((packed._grid, k), ((1, 1), 0)):
            quantized_gpu.pack[grid]((weight, *layout.strides), packed._stored, n, inputs, bits, group_size)
        return packed

    @property
    def _stored(self) -> tuple[Any, Any, int]:
        return self._words, self._scales, self._words.shape[1]

    @property
    def _grid(self) -> tuple[int, int]:
        return cdiv(self.shape[0], quantized_gpu.PANEL.value), min(self._words.shape[1], 8)

    def dequantize(self) -> Any:
        words = layout_of("weight", self._words)
        out = arrays.empty(self.shape, self._dtype, words.device, words.is_torch)
        form = _BITS[self.kind], self.group_size
        quantized_gpu.unpack[self._grid](self._stored, (out, self.shape[1], 1), *self.shape, *form)
        return out

    def _multiply(self, x: Any, bias: Any, out: Any, m: int) -> None:
        own, form = layout_of("x", x[0]), (_BITS[self.kind], self.group_size)
        tiling = tilings.quantized_on_gpu(
            m, *self.shape, *form, own.dtype.itemsize, *tilings.card_of(own.device)
        )
        tiling.launch(x, self._stored, bias, out, (m, *self.shape), own.device)


def quantize(weight: Any, kind: str, group_size: int = 32) -> QuantizedWeight:
    """Rounds `weight` [outputs, inputs] to "int8" or "int4", with a bfloat16 scale for each `group_size` inputs."""
    layout = layout_of("weight", weight)
    arrays.check_floats(weight=layout)
    if kind not in _BITS:
        raise ValueError(f"kind must be 'int8' or 'int4', not {kind!r}")
    if (group_size := arrays.integer("group_size", group_size)) not in _GROUP_SIZES:
        raise ValueError(f"group_size must be one of {_GROUP_SIZES}, not {group_size}")
    if len(layout.shape) != 2 or not layout.shape[1]:
        raise ValueError(f"weight must be [outputs, inputs], with at least one input, not {layout.shape}")
    if layout.device != "cpu":
        return _GpuWeight.of(weight, layout, kind, group_size)
    (n, k), panel = layout.shape, 64
    groups, place = (cdiv(n, panel), cdiv(k, group_size)), (layout.device, layout.is_torch)
    words = arrays.empty((*groups, group_size * _BITS[kind] // 32, panel), types.i32, *place)
    scales = arrays.empty((*groups, panel), types.bf16, *place)
    source, (sizes, gains) = (
        (weight, *layout.strides),
        (arrays.empty((x,), types.fp32, *place) for x in (n, k)),
    )
    kernels.measure_outputs[(n,)](source, sizes, k, 64)
    kernels.find_gains[(cdiv(k, 64),)](source, sizes, gains, n, k, 64)
    packed = QuantizedWeight((n, k), kind, group_size, layout.dtype, words, scales, gains)
    kernels.pack[packed._grid](source, gains, packed._stored, n, k, *packed._format)
    return packed
