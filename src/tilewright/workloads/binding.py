"""Checks a call's arguments for all of its tasks at once, and compiles the one variant that suits them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.analysis.footprint import footprint_of
from tilewright.backends.base import Executable, LaunchRecord, Options
from tilewright.buffers import Buffer
from tilewright.errors import BindingError
from tilewright.footprints import EVERYWHERE, Footprint
from tilewright.ir import Function, types
from tilewright.runtime import context
from tilewright.workloads.expressions import Expr, whole
from tilewright.workloads.nodes import LaunchCall, TileCall
from tilewright.workloads.regions import Region
from tilewright.workloads.series import (
    Number,
    Selection,
    Series,
    array_of,
    bounds,
    check_listed,
    is_affine,
    select,
    spacing,
    value_at,
    varying_shape,
)
from tilewright.workloads.sites import Site
from tilewright.workloads.tensors import Tensor
from tilewright.workloads.view_kernel import ViewKernel

_footprint_of = functools.lru_cache(maxsize=512)(footprint_of)


@dataclass(frozen=True, eq=False)
class ViewUse:
    name: str
    region: Region | None  # None where a kernel makes addresses from integers, and so may touch anything
    writes: bool
    reads: bool = True

    def footprint(self) -> Footprint | None:
        return self.region.footprint() if self.region else EVERYWHERE


@dataclass(frozen=True, eq=False)
class Bound:
    """The launches of a set of tasks. Host tasks have only accesses."""

    accesses: Sequence[ViewUse] = ()
    executable: Executable | None = None
    function: Function | None = None  # what the executable was compiled from, and with which options
    options: Options = field(default_factory=dict)
    grid: tuple[Number, ...] = (1, 1, 1)
    arguments: Sequence[Any] = ()  # for each parameter: a Region, a number or a Series

    def record(self, index: Sequence[int]) -> LaunchRecord:
        assert self.executable is not None and self.function is not None
        arguments = []
        for parameter, x in zip(self.function.params, self.arguments):
            argument: Any = x.at(index) if isinstance(x, Region) else value_at(x, index)
            arguments.append(float(argument) if parameter.dtype.is_floating() else argument)
        x, y, z = (value_at(extent, index) for extent in self.grid)
        return LaunchRecord(self.executable, (x, y, z), tuple(arguments))

    def selected(self, selection: Selection) -> Bound:
        def cut(x: Any) -> Any:
            return x.selected(selection) if isinstance(x, Region) else select(x, selection)

        accesses = [replace(a, region=cut(a.region)) for a in self.accesses]
        return replace(
            self, accesses=accesses, grid=tuple(map(cut, self.grid)), arguments=[*map(cut, self.arguments)]
        )

    @functools.cached_property
    def footprints(self) -> list[tuple[Footprint, bool]]:
        return [(footprint, a.writes) for a in self.accesses if (footprint := a.footprint())]

    @functools.cached_property
    def read(self) -> list[Footprint]:
        return [footprint for a in self.accesses if a.reads and (footprint := a.footprint())]


def view_uses(function: Function, arguments: Sequence[Any]) -> list[ViewUse]:
    footprint = _footprint_of(function)
    given = [*zip((p.name for p in function.params), arguments), (None, None)]
    return [
        ViewUse(name or "any address", x, name in footprint.written, name in footprint.read)
        for name, x in given
        if name in footprint.read or name in footprint.written
    ]


def bind(site: Site, target: str, options: Options) -> Bound:
    call = site.call
    values = {name: _evaluated(site, x) for name, x in call.bindings.items()}
    for name, x in values.items():
        if (
            isinstance(x, Series)
            and not types.i64.lowest <= (ends := bounds(x))[0] <= ends[1] <= types.i64.highest
        ):
            raise BindingError(
                f"'{name}' varies, so it must fit in i64, but it runs from {ends[0]} to {ends[1]}"
            )
    for x in (*call.params, *getattr(call, "args", ())):
        _evaluated(site, x)
    if isinstance(call, TileCall):
        return _bind_tiles(site, call.kernel, values, target, options)
    if isinstance(call, LaunchCall):
        return _bind_launch(site, call, values, target, options)
    return Bound([ViewUse(role, region, role.startswith("writes")) for role, region in values.items()])


def _evaluated(site: Site, x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.region(site.scope, site.label)
    return Region.whole(x) if isinstance(x, Buffer) else site.scope(x)


def _bind_tiles(
    site: Site, kernel: ViewKernel, values: Mapping[str, Any], target: str, options: Options
) -> Bound:
    regions = {operand.name: values[operand.name] for operand in kernel.operands}
    views = {name: region.least_favourable() for name, region in regions.items()}
    for operand in kernel.operands:
        region = regions[operand.name]
        if operand.shape and not site.count and not region.has_one_shape:
            views[operand.name] = replace(views[operand.name], shape=operand.shape[-len(region.shape) :])
        elif not region.has_one_shape:
            kernel.check_view(operand, region.array.dtype, tuple(bounds(n)[0] for n in region.shape))
    least = {name: bounds(values[name])[0] for name in kernel.scalar_types}
    for name in kernel.scalar_types:
        kernel.check_scalar(name, bounds(values[name])[1])
    variant, seen = kernel.specialize(views | least)
    if site.count:
        _check_ranges(site, kernel, regions, {name: values[name] for name in kernel.steering_scalars})
    executable, function, options = kernel.compiled(target, variant, options)
    arguments = [_argument(values.get(name), x) for name, x in zip(seen.signature, seen.arguments)]
    accesses = [ViewUse(x.name, regions[x.name], x.writes, x.reads) for x in kernel.operands]
    return Bound(accesses, executable, function, options, (1, 1, 1), arguments)


def _argument(value: Any, checked: Any) -> Any:
    """What varies stays as it is; the rest is taken as the kernel's own checks gave it back."""
    if isinstance(value, Region | Series):
        return value
    return Region.whole(checked) if isinstance(checked, Buffer) else checked


def _check_ranges(
    site: Site, kernel: ViewKernel, regions: Mapping[str, Region], scalars: Mapping[str, Any]
) -> None:
    varying = [
        x
        for x in (*scalars.values(), *(n for r in regions.values() for n in r.shape))
        if isinstance(x, Series)
    ]
    # What is affine in the loop variables is furthest out of range at a corner of the loop nest.
    corners = all(map(is_affine, varying)) and not any(
        isinstance(scalars[n], Series) for n in kernel.branching_scalars
    )
    corners = corners and all(len(r.shape) <= 2 or r.has_one_shape for r in regions.values())
    shape = np.broadcast_shapes(*(varying_shape(x, corners) for x in varying))
    check_listed(shape)

    def listed(x: Any) -> Any:
        return np.broadcast_to(array_of(x, corners), shape).reshape(-1) if isinstance(x, Series) else x

    def label(position: int) -> str:
        index = np.unravel_index(position, shape) if shape else ()
        return site.label([int(at) * (n - 1 if corners else 1) for at, n in zip(index, site.shape)])

    shapes = {name: tuple(map(listed, region.shape)) for name, region in regions.items()}
    kernel.check_ranges(
        shapes, {n: listed(x) for n, x in scalars.items()}, int(np.prod(shape)), site.call.loc, label
    )


def _bind_launch(
    site: Site, call: LaunchCall, values: Mapping[str, Any], target: str, options: Options
) -> Bound:
    kernel, given = call.kernel, dict(values)
    symbolic = {}
    for name, x in values.items():
        if isinstance(x, Region):
            given[name] = x.least_favourable()
        elif name in kernel.policy.constexprs:
            if isinstance(x, Series):
                raise BindingError(f"'{name}' is a tl.constexpr, so it cannot depend on a loop variable")
        elif isinstance(call.bindings[name], Expr) and not isinstance(x, float):
            symbolic[name], given[name] = x, _stand_in(x)
    with context.target(target):
        compiled, record = kernel.prepare((1,), (), {**options, **call.options, **given})
    if compiled.target != target:
        raise BindingError(
            f"{call.name} was compiled for '{compiled.target}', but the workload is for '{target}'"
        )
    for name, x in symbolic.items():
        dtype, (least, most) = compiled.signature[name], bounds(x)
        if dtype.is_int() and not dtype.lowest <= least <= most <= dtype.highest:
            raise BindingError(f"argument '{name}' must be {dtype}, but it runs from {least} to {most}")
    arguments = {
        name: symbolic.get(name, _argument(values.get(name), x))
        for name, x in zip(compiled.signature, record.arguments)
    }
    accesses = view_uses(compiled.function, [*arguments.values()])
    grid = tuple(whole(site.scope(extent), "a grid's extent") for extent in call.grid)
    for least, most in map(bounds, grid if site.count else ()):
        if not 0 <= least <= most <= types.i32.highest:
            raise BindingError(
                f"a grid's extent must be from 0 to 2**31 - 1, not {least if least < 0 else most}"
            )
    return Bound(
        accesses, compiled.executable, compiled.function, compiled.options, grid, [*arguments.values()]
    )


def _stand_in(x: Number) -> int:
    """An integer whose variant assumes only what holds for all of these, and for later bindings."""
    least, most = bounds(x)
    aligned = isinstance(x, Series) and is_affine(x) and least % 16 == spacing(x) % 16 == 0
    narrow = types.i32.lowest <= least and most <= types.i32.highest
    return (0 if narrow else 1 << 40) + (16 if aligned else 3)
