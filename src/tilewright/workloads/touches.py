"""Finds bytes that a task is sure to touch.

A kernel may touch less than its views, so only these prove a conflict.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.base import LaunchRecord
from tilewright.buffers import Buffer
from tilewright.ir import Block, Function, Value
from tilewright.workloads.binding import Bound, ViewUse
from tilewright.workloads.series import Shape

_MOST_LANES = 1 << 20


class _Touch(NamedTuple):
    addresses: Any  # sorted
    size: int
    writes: bool


def surely_collide(a: Bound, ours: ViewUse, at: Shape, b: Bound, theirs: ViewUse, other_at: Shape) -> bool:
    """Whether two tasks whose views meet do touch one byte, and one of them writes it."""
    if a.executable is None and b.executable is None:
        return True  # a host task's views are its word on what it touches
    others = list(_touches(b, theirs, other_at))
    return any(_meet(x, y) for x in _touches(a, ours, at) for y in others if x.writes or y.writes)


def _meet(a: _Touch, b: _Touch) -> bool:
    before_start = np.searchsorted(b.addresses, a.addresses - b.size, "right")
    return bool((np.searchsorted(b.addresses, a.addresses + a.size) > before_start).any())


def _touches(bound: Bound, access: ViewUse, index: Shape) -> Iterator[_Touch]:
    if bound.function is not None:
        record = bound.record(index)
        return iter(()) if 0 in record.grid else _first_program(bound.function, record)
    assert access.region is not None
    view = access.region.at(index)
    addresses = np.array([view.address])
    for extent, stride in zip(view.shape, view.strides):
        steps = np.arange(min(extent, max(_MOST_LANES // len(addresses), 1))) * stride * view.dtype.itemsize
        addresses = np.add.outer(addresses, steps).ravel()
    return iter([_Touch(np.sort(addresses), view.dtype.itemsize, access.writes)])


def _first_program(function: Function, record: LaunchRecord) -> Iterator[_Touch]:
    """Follows program 0 through each loop's first iteration, as far as no loaded value steers it."""
    known: dict[Value, Any] = {
        p: p.dtype.numpy.type(x.address if isinstance(x, Buffer) else x)
        for p, x in zip(function.params, record.arguments)
    }

    def follow(block: Block) -> Iterator[_Touch]:
        for op in block.ops:
            given = [known.get(v) for v in op.operands]
            evaluate, mask = op.traits.evaluate, op.mask
            if op.traits.asks_grid:
                known[op.result] = np.int32(0 if op.name == "program_id" else record.grid[op.attrs["axis"]])
            elif op.name in ("load", "store") and given[0] is not None and (mask is None or mask in known):
                lanes = np.asarray(given[0])[True if mask is None else np.asarray(known[mask])]
                yield _Touch(
                    np.sort(lanes, axis=None), op.operands[0].dtype.element_ty.itemsize, op.name == "store"
                )
            elif op.name == "if" and given[0] is not None:
                yield from follow(op.regions[0 if given[0] else 1])
            elif op.name == "for" and all(x is not None for x in given[:3]):
                if known[op.operands[2]] > 0 and known[op.operands[0]] < known[op.operands[1]]:
                    entering = zip(op.regions[0].params, [given[0], *given[3:]])
                    known.update((p, x) for p, x in entering if x is not None)
                    yield from follow(op.regions[0])
            elif evaluate and len(op.results) == 1 and all(x is not None for x in given):
                with np.errstate(all="ignore"):
                    known[op.result] = evaluate(op, *given)

    return follow(function.body)
