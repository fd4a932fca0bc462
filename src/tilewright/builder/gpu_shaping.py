"""Chooses for a tile kernel what the author of a pointer-style one would tune on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.base import Options
from tilewright.ir import Function, Op, Rewriter, Value
from tilewright.passes import run_passes
from tilewright.targets import GpuTarget

_WARP_GROUP_ROWS = 64  # of a product on NVIDIA's fastest tensor-core instructions
_LARGE_TILE = 128 * 128  # elements that spill out of four warps' registers


def shaped_for_gpu(function: Function, target: GpuTarget, options: Options) -> tuple[Function, Options]:
    largest = max((value.type.size for op in function.walk() for value in op.results), default=1)
    warps = {"num_warps": 8} if largest >= _LARGE_TILE else {}
    return run_passes(function, _ShortProductTurner().run) if target.has_tf32 else function, {
        **warps,
        **options,
    }


class _ShortProductTurner(Rewriter):
    """Computes a product with few rows and many columns as its transpose."""

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        shape = op.result.shape if op.name == "dot" and op.result.dtype.is_floating() else ()
        if len(shape) != 2 or not shape[0] < _WARP_GROUP_ROWS <= shape[1]:
            return self.copy(op, operands)
        a, b, acc = (self.value("permute", x, order=(1, 0)) for x in operands)
        return [self.value("permute", self.value("dot", b, a, acc, **op.attrs), order=(1, 0))]
