"""One engine for any function that is applied element by element."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewright.language as tl
from tilewright.decorator import jit
from tilewright.frontend import KernelSource, device_function_of
from tilewright.frontend.lowering import run_function
from tilewright.frontend.scope import Outside
from tilewright.ir import Block, OpBuilder, ScalarType, TileType, Value
from tilewright.language.context import building
from tilewright.language.promotion import common_type
from tilewright.language.tensor import Tensor
from tilewright.ops.arrays import (
    Layout,
    Shape,
    check_apart,
    empty,
    is_recording,
    layout_of,
    one_device,
    scalar_type,
)
from tilewright.ops.rows import by_array, merge_axes, row_starts
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.sizes import cdiv, next_power_of_2

_BLOCK = {"cpu": 4096, "cuda": 1024}  # elements for one program
_LONG_RUN = 256  # columns; a tile this wide is as fast as a wider one


@jit(do_not_specialize=["n"])
def contiguous_elementwise(out: Any, inputs: Any, n: Any, FN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if n - start >= BLOCK:  # with no mask a GPU uses its vector loads, whatever n is
        tl.store(out + at, FN(*[tl.load(x + at) for x in inputs]))
    else:
        tl.store(out + at, FN(*[tl.load(x + at, mask=at < n) for x in inputs]), mask=at < n)


@jit
def masked_elementwise(out: Any, inputs: Any, n: Any, FN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """For a workload: with no branch, it can be re-blocked and fused."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, FN(*[tl.load(x + at, mask=at < n) for x in inputs]), mask=at < n)


@jit
def _load_rows(starts: Any, step: Any, columns: Any, present: Any, inside: Any) -> Any:
    if step is None:  # the input repeats along its rows
        return tl.load(starts, mask=present).broadcast_to(inside.shape)
    return tl.load(starts + columns * step, mask=inside)


@jit(do_not_specialize=["row_count"])
def strided_elementwise(
    out: Any, inputs: Any, row_count: Any, width: Any, extents: Any, strides: Any, steps: Any,
    FN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With no `extents` and steps of 1 this is plain strided rows; otherwise it is the general case."""
    across = (width - 1) // COLUMNS + 1
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    present = rows[:, None] < row_count
    inside = present & (columns < width)
    tiles = [
        _load_rows(
            row_starts(inputs[k], rows, extents, strides[k + 1]), steps[k + 1], columns, present, inside
        )
        for k in tl.static_range(len(inputs))
    ]
    tl.store(row_starts(out, rows, extents, strides[0]) + columns * steps[0], FN(*tiles), mask=inside)


@dataclass(frozen=True)
class ElementwiseLaunch:
    """How to cover arrays of given layouts."""

    allocate: Callable[[Any], Any]  # makes the output, given the first input
    kernel: Kernel
    grid: tuple[int]
    arguments: tuple[Any, ...]  # those after the arrays

    def run(self, inputs: tuple[Any, ...], out: Any, names: Sequence[str]) -> Any:
        if out is None:
            out = self.allocate(inputs[0])
        else:
            check_apart("out", out, dict(zip(names, inputs)), in_place=True)
        is_masked = self.kernel is contiguous_elementwise and is_recording()
        (masked_elementwise if is_masked else self.kernel)[self.grid](out, inputs, *self.arguments)
        return out


def _allocator(inputs: list[Layout], shape: Shape, dtype: ScalarType) -> Callable[[Any], Any]:
    first, is_torch = inputs[0], any(layout.is_torch for layout in inputs)
    if first.is_torch and first.is_contiguous and (first.shape, first.dtype) == (shape, dtype):
        torch = sys.modules["torch"]  # `empty_like` is the quickest way to a new tensor
        return lambda x: (
            torch.empty_like(x) if isinstance(x, torch.Tensor) else empty(shape, dtype, first.device, True)
        )
    return lambda _: empty(shape, dtype, first.device, is_torch)


def plan_launch(
    fn: Any, inputs: dict[str, Layout], out: Layout | None, dtype: ScalarType
) -> ElementwiseLaunch:
    device, shapes = one_device(**inputs, out=out), [layout.shape for layout in inputs.values()]
    try:
        shape = np.broadcast_shapes(*shapes, *([out.shape] if out else []))
    except ValueError:
        shape = None
    if shape is None or (out and out.shape != shape):
        given = ", ".join(f"{name} {layout.shape}" for name, layout in inputs.items())
        raise ValueError(
            f"the shapes do not broadcast{f' to that of out {out.shape}' if out else ''}: {given}"
        )
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = [out.strides if out else dense, *(_broadcast_strides(x, shape) for x in inputs.values())]
    # The output is walked in the order in which it lies.
    axes = sorted(zip(shape, zip(*strides)), key=lambda axis: -math.inf if axis[0] == 1 else -abs(axis[1][0]))
    launch = _launch_for(fn, merge_axes(axes), len(strides), _BLOCK[device.partition(":")[0]])
    return ElementwiseLaunch(_allocator(list(inputs.values()), shape, dtype), *launch)


def _broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    missing = len(shape) - len(layout.shape)
    return (0,) * missing + tuple(
        s if n == m else 0 for n, m, s in zip(layout.shape, shape[missing:], layout.strides)
    )


def _launch_for(
    fn: Any, axes: list[Any], arrays: int, block: int
) -> tuple[Kernel, tuple[int], tuple[Any, ...]]:
    size = math.prod(extent for extent, _ in axes)
    if size <= 1 or (len(axes) == 1 and set(axes[0][1]) == {1}):
        return contiguous_elementwise, (cdiv(size, block),), (size, fn, block)
    width, steps = axes[-1]
    columns = min(width & -width if width % _LONG_RUN == 0 else next_power_of_2(width), block)
    rows, row_count = 1 if columns >= 4 * _LONG_RUN else 4 * _LONG_RUN // columns, size // width
    extents, strides = by_array(axes[:-1] or [(1, (0,) * arrays)])
    grid = (cdiv(row_count, rows) * cdiv(width, columns),)
    return (
        strided_elementwise,
        grid,
        (row_count, width, extents, strides, tuple(s or None for s in steps), fn, rows, columns),
    )


def _result_type(source: KernelSource, dtypes: Sequence[ScalarType]) -> ScalarType:
    """What the function gives, except that float inputs keep their width through a wider calculation."""
    with building(OpBuilder(Block(), source.loc)) as builder:
        tiles = source.signature.bind(*(Tensor(Value(TileType(dtype, (16,)))) for dtype in dtypes))
        tiles.apply_defaults()
        result = run_function(source, tiles.arguments, builder, Outside())
    if not isinstance(result, Tensor):
        raise TypeError(f"{source.name} must return one tile")
    floats = [dtype for dtype in dtypes if dtype.is_floating()]
    return functools.reduce(common_type, floats) if floats and result.dtype.is_floating() else result.dtype


@functools.lru_cache(maxsize=1024)
def _plan(
    source: KernelSource, layouts: tuple[Layout, ...], out: Layout | None, out_dtype: Any
) -> ElementwiseLaunch:
    try:
        dtype = _result_type(source, [layout.dtype for layout in layouts])
    except TypeError as error:
        raise TypeError(f"{source.name} cannot be applied to {len(layouts)} inputs: {error}") from None
    wanted = dtype if out_dtype is None else scalar_type(out_dtype)
    if wanted is None:
        raise TypeError(f"out_dtype {out_dtype} is not supported")
    if out and out_dtype is not None and out.dtype is not wanted:
        raise TypeError(f"out is {out.dtype.long_name}, but out_dtype is {wanted.long_name}")
    return plan_launch(source, {f"inputs[{k}]": layout for k, layout in enumerate(layouts)}, out, wanted)


def elementwise(fn: Any, inputs: Sequence[Any], out: Any = None, out_dtype: Any = None) -> Any:
    """Applies a jit function of tiles to arrays of any dtypes and strides, which broadcast."""
    source = device_function_of(fn)
    if source is None:
        raise TypeError(f"fn must be a @tw.jit function, not {fn!r}")
    if not isinstance(inputs, list | tuple) or not inputs:
        raise TypeError("inputs must be a list of one or more arrays")
    names = [f"inputs[{k}]" for k in range(len(inputs))]
    layouts = tuple(map(layout_of, names, inputs))
    plan = _plan(source, layouts, None if out is None else layout_of("out", out), out_dtype)
    return plan.run(tuple(inputs), out, names)
