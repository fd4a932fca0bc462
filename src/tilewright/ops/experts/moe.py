"""A layer of gated experts, routed on the device."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tilewright.ir import types
from tilewright.ops import arrays
from tilewright.ops.arrays import ArrayT, Layout, check_floats, layout_of
from tilewright.ops.experts import kernels
from tilewright.runtime.sizes import cdiv, next_power_of_2


class _Product(NamedTuple):
    columns: int
    block: int
    warps: int = 4
    stages: int = 2


class _Tiling(NamedTuple):
    rows: int
    up: _Product
    down: _Product
    routed: int  # pairs at a time; or 0, where too few share an expert to pay for finding them


def _tiling(device: str, pairs: int, experts: int, itemsize: int) -> _Tiling:
    """By the rows that an expert has on average. There are a few classes, each compiled once."""
    if device == "cpu":
        rows, columns = (2, 32) if pairs <= experts else (8, 32) if pairs <= 32 * experts else (64, 64)
        return _Tiling(rows, _Product(columns, 2048), _Product(columns, 2048), 64 * rows)
    rows = 16 if pairs <= 8 * experts else 64 if pairs <= 48 * experts else 128
    if itemsize > 2:
        up, down = (_Product(columns, 128 // itemsize, max(rows // 16, 4)) for columns in (32, 64))
        return _Tiling(rows, up, down, 1024)
    if 8 * pairs <= experts:
        return _Tiling(16, _Product(32, 128, 4, 4), _Product(64, 256, 4, 3), 0)
    if rows == 16:
        return _Tiling(16, _Product(32, 128, 4, 4), _Product(64, 128, 4, 3), 64 if pairs <= 64 else 1024)
    return _Tiling(rows, _Product(rows, 64, rows // 16, 4), _Product(128, 64, rows // 16, 3), 4096)


@functools.lru_cache(maxsize=1024)
def _check(x: Layout, gate_up: Layout, down: Layout, ids: Layout, shares: Layout, out: Layout | None) -> None:
    arrays.one_device(x=x, gate_up=gate_up, down=down, expert_ids=ids, expert_weights=shares, out=out)
    check_floats(x=x, out=out or x)
    check_floats(expert_weights=shares)
    if check_floats(gate_up=gate_up, down=down).bits > x.dtype.bits or x.dtype.bits == 16:
        check_floats(x=x, gate_up=gate_up)
    if ids.dtype not in (types.i32, types.i64):
        raise TypeError(f"expert_ids must be int32 or int64, not {ids.dtype.long_name}")
    if (
        len(x.shape) != 2
        or len(down.shape) != 3
        or 0 in down.shape
        or len(ids.shape) != 2
        or not ids.shape[1]
    ):
        raise ValueError(
            "x must be [tokens, d], down [experts, d, width] and expert_ids [tokens, k], with only tokens empty; "
            f"not {x.shape}, {down.shape} and {ids.shape}"
        )
    (tokens, size), (experts, _, width) = x.shape, down.shape
    for name, layout, shape in (
        ("down", down, (experts, size, width)),
        ("gate_up", gate_up, (experts, 2 * width, size)),
        ("expert_ids", ids, (tokens, ids.shape[1])),
        ("expert_weights", shares, ids.shape),
        ("out", out or x, x.shape),
    ):
        if layout.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {layout.shape}")
    arrays.integer("tokens * k", tokens * ids.shape[1], 0, 1 << 30)


def moe(x: ArrayT, gate_up: Any, down: Any, expert_ids: Any, expert_weights: Any, out: Any = None) -> ArrayT:
    """For each token, the weighted sum of `silu_and_mul(x @ gate_up[e].T) @ down[e].T` over its experts `e`.

    `gate_up` is [experts, 2 * width, d], the gate first, and `down` [experts, d, width]. `expert_ids` and
    `expert_weights` are [tokens, k]; a negative id is skipped. `out` may be `x`.
    """
    given = {
        "x": x,
        "gate_up": gate_up,
        "down": down,
        "expert_ids": expert_ids,
        "expert_weights": expert_weights,
    }
    own, ups, downs, ids, shares = (layout_of(name, array) for name, array in given.items())
    _check(own, ups, downs, ids, shares, None if out is None else layout_of("out", out))
    (tokens, choices), (experts, size, width), device = ids.shape, downs.shape, own.device
    if arrays.holds_host_data(ids) and (highest := arrays.to_host(expert_ids).max(initial=-1)) >= experts:
        raise ValueError(f"expert_ids holds {highest}, but there are only {experts} experts")
    if out is None:
        out = arrays.empty(own.shape, own.dtype, device, own.is_torch)
    else:
        arrays.check_apart("out", out, {"x": given.pop("x")}, in_place=True)
        arrays.check_apart("out", out, given)
    if not (pairs := tokens * choices):
        return out

    rows, *products, routed = _tiling(device, pairs, experts, own.dtype.itemsize)
    chosen, count = (expert_ids, *ids.strides), min(pairs, pairs // rows + experts)
    routing: tuple[Any, Any] = (None, (chosen, experts))
    if routed:
        routing = (
            arrays.temporary((pairs,), types.i32, device),
            arrays.temporary((count, 3), types.i64, device),
        )
        kernels.route[(experts,)](
            chosen,
            *routing,
            pairs,
            count,
            rows,
            choices,
            routed,
            num_warps=min(max(routed // 128, 1), 16),
            launch_pdl=True,
        )
    hidden, results = (arrays.temporary((pairs, n), own.dtype, device) for n in (width, size))
    launches = (
        (kernels.gate_and_up, (x, *own.strides), gate_up, ups, hidden, width),
        (kernels.down, hidden, down, downs, results, size),
    )
    for (kernel, inputs, weights, layout, outputs, n), (columns, most, warps, stages) in zip(
        launches, products
    ):
        k = layout.shape[2]
        block = cdiv(k, cdiv(k, most)) if device == "cpu" else min(most, next_power_of_2(k))
        # Most tiles' loops are short, and some are empty: several plain programs hide that better than producers do.
        kernel[(count * cdiv(n, columns),)](
            inputs, (weights, *layout.strides[1:], layout.strides[0]), outputs, *routing, choices, size, width, rows,
            columns, block, num_warps=warps, num_stages=stages, launch_pdl=True, specialize=False,
        )  # fmt: skip
    kernels.combine[tokens, cdiv(size, 1024)](
        results, chosen, (expert_weights, *shares.strides), (out, *layout_of("out", out).strides), experts, choices,
        size, 1024, launch_pdl=True,
    )  # fmt: skip
    return out
