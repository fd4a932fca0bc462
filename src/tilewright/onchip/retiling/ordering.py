"""Which changes in the order of memory operations keep a kernel's results."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tilewright.errors import CompileError
from tilewright.ir import OPS, Block, Function, Op, mask_of
from tilewright.passes.addresses import View, pointer_origins, view_of
from tilewright.passes.affine import Affine, AffineForms, long_axes


class Refusal(CompileError):
    """An axis cannot become a loop."""


def touches_memory(op: Op) -> bool:
    return OPS[op.name].reads or OPS[op.name].writes


def _named(op: Op) -> str:
    return f"the {op.name} at line {op.loc.line}" if op.loc else f"a {op.name}"


@dataclass(frozen=True)
class Access:
    """A memory operation, cut along one of its axes, or whole."""

    op: Op
    axis: int | None = None


class MemoryOrder:
    def __init__(self, function: Function) -> None:
        self.forms, self.origins = AffineForms(), pointer_origins(function)
        self.position: dict[Op, int] = {}
        self.loops: dict[Op, tuple[Op, ...]] = {}
        self.assumed_apart: set[tuple[str, str]] = set()  # pairs of arguments
        self._number(function.body, ())
        self.writers = [op for op in self.position if OPS[op.name].writes]

    def _number(self, block: Block, loops: tuple[Op, ...]) -> None:
        for op in block.ops:
            self.position[op], self.loops[op] = len(self.position), loops
            for region in op.regions:
                self._number(region, loops if op.name == "if" else (*loops, op))

    def _through(self, op: Op) -> frozenset[str | None]:
        return self.origins[op.operands[0]]

    def _same_argument(self, a: Op, b: Op) -> bool:
        x, y = self._through(a), self._through(b)
        return None in x or None in y or not x.isdisjoint(y)

    def may_meet(self, a: Op, b: Op) -> bool:
        """Whether their order matters: for one argument, or for two that a caller may well make the same."""
        if not (OPS[a.name].writes or OPS[b.name].writes):
            return False
        if self._same_argument(a, b):
            return not self._apart(a, b)
        return a.operands[0].type == b.operands[0].type

    def _apart(self, a: Op, b: Op) -> bool:
        """Proves that two accesses through one argument share no element."""
        x, y = view_of(a, self.forms), view_of(b, self.forms)
        if x.base is None or x.base is not y.base:
            return False
        return _ends_before(x, y) or _ends_before(y, x) or _share_rows(x, y)

    def require_own_lanes(self, store: Op, load: Op) -> None:
        """Raises if a stored tile is read back by other lanes than wrote it."""
        if self._same_argument(store, load) and store.operands[0].type.size == load.result.type.size:
            x, y = view_of(store, self.forms), view_of(load, self.forms)
            if (
                self.position[store] < self.position[load]
                and x.offset != y.offset
                and not self._apart(store, load)
            ):
                raise Refusal(f"{_named(store)} may feed {_named(load)} at other offsets", load.loc)

    def require_movable(self, a: Op, b: Op, what: str) -> None:
        """Two accesses are about to swap places."""
        if not (OPS[a.name].writes or OPS[b.name].writes):
            return
        if not self._same_argument(a, b):
            self._assume_apart(a, b)
        elif not self._apart(a, b):
            raise Refusal(f"{_named(a)} {what} {_named(b)}, which may touch the same elements", b.loc)

    def _in_step(self, a: Access, b: Access) -> bool:
        """Whether each piece of one reaches the same elements as that piece of the other, given equal arguments."""
        x, y = view_of(a.op, self.forms), view_of(b.op, self.forms)
        if a.axis is None or a.axis != b.axis or x.shape != y.shape or x.kind(a.axis) != "affine":
            return False
        if any(not mask_of(op) and _repeats_along(view, a.axis) for op, view in ((a.op, x), (b.op, y))):
            return False
        if self._same_argument(a.op, b.op):
            return x.base is y.base and x.offset == y.offset
        return _alike(x.offset, y.offset)

    def may_collide(self, a: Access, b: Access) -> bool:
        return self._same_argument(a.op, b.op) and not self._in_step(a, b) and not self._apart(a.op, b.op)

    def require_interleavable(self, a: Access, b: Access) -> None:
        """Pieces of both are about to alternate, where all of one came before all of the other."""
        if not (OPS[a.op.name].writes or OPS[b.op.name].writes):
            return
        if not self._same_argument(a.op, b.op) and not self._in_step(a, b):
            self._assume_apart(a.op, b.op)
        if self.may_collide(a, b):
            raise Refusal(
                f"{_named(a.op)} and {_named(b.op)} may reach the same elements at other offsets, "
                "so one piece would see what another has stored",
                b.op.loc,
            )

    def _assume_apart(self, a: Op, b: Op) -> None:
        if a.operands[0].dtype == b.operands[0].dtype:
            pairs = (sorted((str(p), str(q))) for p in self._through(a) for q in self._through(b))
            self.assumed_apart.update((p, q) for p, q in pairs)

    def writers_between(self, load: Op, sink: Op) -> list[Op]:
        """The stores that can run after `load` and before `sink`, in earlier iterations too."""
        entered = set(self.loops[sink]) - set(self.loops[load])
        low, high = self.position[load], self.position[sink]
        return [
            w for w in self.writers if low < self.position[w] < high or entered.intersection(self.loops[w])
        ]


def _repeats_along(view: View, axis: int) -> bool:
    """Proves that lanes which differ along an axis share an element, as rows longer than their stride do."""
    for fine, coarse in itertools.permutations(long_axes(view.shape), 2):
        step, stride = (abs(view.offset.constant_stride(each) or 0) for each in (fine, coarse))
        if axis in (fine, coarse) and 0 < stride < step * view.shape[fine] and stride % step == 0:
            return True
    return False


def _alike(x: Affine, y: Affine) -> bool:
    """Whether two offsets are equal once the arguments' strides are."""

    def pattern(form: Affine) -> list[str]:
        return sorted(repr((len(scalars), lanes, c)) for (scalars, lanes), c in form.terms.items())

    return pattern(x) == pattern(y)


def _reach(view: View, direction: int) -> list[Affine]:
    """Bounds on the highest offset, or with direction -1 on the lowest."""
    bounds = [view.offset.uniform_part]
    for axis in long_axes(view.shape):
        stride = view.offset.constant_stride(axis)
        if stride is None:
            return []
        if stride * direction > 0:
            lasts = [
                length - Affine.number(1) for length in (Affine.number(view.shape[axis]), *view.limits(axis))
            ]
            bounds = [bound + last * Affine.number(stride) for bound in bounds for last in lasts]
    return bounds


def _ends_before(low: View, high: View) -> bool:
    return any(((start - end).constant or 0) > 0 for end in _reach(low, 1) for start in _reach(high, -1))


def _share_rows(x: View, y: View) -> bool:
    """The two halves of each row, where rows are a whole number of both halves apart."""
    width = abs((y.offset - x.offset).constant or 0)
    if not width or x.shape != y.shape or not long_axes(x.shape):
        return False
    *outer, last = long_axes(x.shape)
    strides = [x.offset.constant_stride(axis) for axis in outer]
    roomy = all(stride is not None and stride % (2 * width) == 0 for stride in strides)
    return roomy and x.offset.constant_stride(last) == 1 and x.shape[last] <= width
