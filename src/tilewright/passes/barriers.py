"""Keeps a program's memory operations in order where several threads share the program.

A barrier goes between two accesses through one parameter, one of them a write, unless they
provably touch different elements, or one thread handles each element in both.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.ir import OPS, Block, Function, Op, Rewriter, Value, constant_of
from tilewright.passes.addresses import pointer_origins, view_of
from tilewright.passes.affine import Affine, AffineForms

_MAX_RIVALS = 64  # beyond this many earlier accesses, a barrier is cheaper than the proofs


def insert_barriers(function: Function, threads: int) -> Function:
    """`threads` share one program. Each tile with at least that many lanes is dealt out without copies."""
    hazards = _Hazards(function, threads)
    hazards.visit(function.body, [])
    return _Inserter(hazards.guarded).run(function) if hazards.guarded else function


@dataclass(frozen=True)
class _Access:
    op: Op
    loop: Op | None = None  # set if it ran in an earlier iteration of this loop


def _accesses(ops: Iterator[Op]) -> list[Op]:
    return [op for op in ops if OPS[op.name].reads or OPS[op.name].writes]


class _Hazards:
    def __init__(self, function: Function, threads: int) -> None:
        self.threads = threads
        self.guarded: set[Op] = set()  # the ops that need a barrier before them
        self.origins = pointer_origins(function)
        self.forms = AffineForms()
        self.used = {v for op in function.walk() for v in op.operands}
        self.used |= {v for op in function.walk() for region in op.regions for v in region.yields}
        self._offsets: dict[Op, Any] = {}

    def visit(self, block: Block, pending: list[_Access]) -> list[_Access]:
        """Takes and returns the accesses that no barrier has followed yet."""
        for op in block.ops:
            # A loop is judged whole, so that its barrier stands before it, not in it.
            own = [] if op.name == "if" else _accesses(op.walk())
            if op.name != "barrier" and any(self._must_wait(access, pending) for access in own):
                self.guarded.add(op)
            if op.name == "barrier" or op in self.guarded:
                pending = []
            if op.name == "if":
                arms = [access for region in op.regions for access in self.visit(region, pending)]
                pending = list(dict.fromkeys(arms))
            elif op.regions and own:
                pending = [*pending, *self._visit_loop(op)]
            else:
                pending = [*pending, *map(_Access, own)]
        return pending

    def _visit_loop(self, loop: Op) -> list[_Access]:
        pending: list[_Access] = []
        for _ in range(2):
            pending = [replace(access, loop=loop) for access in pending]
            for region in loop.regions:
                pending = self.visit(region, pending)
        if loop.name == "while":
            pending = self.visit(loop.regions[0], [replace(access, loop=loop) for access in pending])
        return list(dict.fromkeys(_Access(access.op) for access in pending))

    def _must_wait(self, op: Op, pending: Sequence[_Access]) -> bool:
        rivals = [access for access in pending if self._may_clash(access.op, op)]
        return len(rivals) > _MAX_RIVALS or not all(self._is_safe(access, op) for access in rivals)

    def _may_clash(self, first: Op, second: Op) -> bool:
        if not OPS[first.name].writes and not OPS[second.name].writes:
            return False
        if first.name == second.name == "store" and not first.operands[0].shape + second.operands[0].shape:
            return False  # the first thread stores every scalar
        alike = (
            first.name == second.name == "atomic" and first.attrs["kind"] == second.attrs["kind"] != "xchg"
        )
        if alike and self.used.isdisjoint([first.result, second.result]):
            return False  # they commute
        a, b = self.origins[first.operands[0]], self.origins[second.operands[0]]
        return bool(a & b) or None in a | b

    def _is_safe(self, earlier: _Access, second: Op) -> bool:
        first = earlier.op
        a, b = self.forms[first.operands[0]], self.forms[second.operands[0]]
        drift = self._drift(a, earlier.loop) if earlier.loop else 0
        if drift is None:
            return False
        if not drift and a == b and self._same_threads(first, second):
            return True
        gap = (b.uniform_part - a.uniform_part).constant
        here, there = self._lane_offsets(first), self._lane_offsets(second)
        if gap is None or here is None or there is None or max(abs(gap), abs(drift)) >> 62:
            return False
        if not drift:
            return not np.intersect1d(here, there + gap, assume_unique=True).size
        touched = np.union1d(here, there + gap)
        return np.unique(touched % drift).size == touched.size

    def _same_threads(self, first: Op, second: Op) -> bool:
        """For two accesses with equal addresses. A load after a store may be laid out otherwise."""
        pointer = first.operands[0]
        if second.name != "store" or pointer.type != second.operands[0].type:
            return False
        return first.name == "store" or (first.name == "load" and pointer.type.size >= self.threads)

    def _drift(self, address: Affine, loop: Op) -> int | None:
        """How far an address moves in each iteration of `loop`, if that is one number."""
        inner = {v for op in loop.walk() for v in op.results}
        inner |= {v for op in loop.walk() for region in op.regions for v in region.params}
        body, steps = loop.regions[-1], {}
        if loop.name == "for":
            for param, following in zip(body.params[1:], body.yields):
                steps[param] = (self.forms[following] - Affine.opaque(param)).constant
            steps[body.params[0]] = constant_of(loop.operands[2])
        drift = 0
        for (scalars, lanes), coefficient in address.terms.items():
            if inner.isdisjoint([*scalars, lanes and lanes.tile]):
                continue
            step = steps.get(scalars[0]) if len(scalars) == 1 and lanes is None else None
            if step is None:
                return None
            drift += coefficient * step
        return drift

    def _lane_offsets(self, op: Op) -> Any:
        """The distinct offsets from the first lane that `op` may touch, or None if they aren't constants."""
        if op not in self._offsets:
            view = view_of(op, self.forms)
            offsets: Any = np.zeros(1, np.int64)
            for axis, extent in enumerate(view.shape):
                stride = view.offset.constant_stride(axis)
                if stride is None or abs(stride) >> 40:
                    offsets = None
                    break
                limits = [limit.constant for limit in view.limits(axis) if limit.constant is not None]
                offsets = np.unique(np.add.outer(offsets, stride * np.arange(min([extent, *limits]))))
            self._offsets[op] = None if view.offset.index_tiles else offsets
        return self._offsets[op]


class _Inserter(Rewriter):
    def __init__(self, guarded: set[Op]) -> None:
        super().__init__()
        self.guarded = guarded

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.guarded:
            self.append("barrier", [])
        return self.copy(op, operands)
