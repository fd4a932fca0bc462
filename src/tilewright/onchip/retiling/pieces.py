"""Computes one piece of a tile afresh, from pieces of what it was computed from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from tilewright.analysis.lanes import regroups
from tilewright.ir import (
    Block,
    Op,
    Rewriter,
    TileType,
    Value,
    constant_of,
    types,
)
from tilewright.ir.arithmetic import identity_of, is_narrow_float
from tilewright.ir.ops import sliced_axes
from tilewright.onchip.retiling.axes import leading_axis, operand_axes
from tilewright.onchip.retiling.ordering import Refusal
from tilewright.passes import slices

Cut = tuple[Value, int]  # a tile, and the axis along which a piece of it is wanted


class Cone:
    """Everything that must be computed piece by piece to feed some sinks."""

    def __init__(self, sinks: dict[Op, list[int | None]], slots: dict[Value, tuple[Op, int]]) -> None:
        self.sinks, self._slots = sinks, slots
        self.cuts: dict[Op, list[int]] = {}  # the axes along which each op is cut
        self.carried: dict[Op, list[tuple[int, int]]] = {}  # the slots and axes that each loop or branch cuts
        self._pending = [cut for op, axes in sinks.items() for cut in _cuts(op.operands, axes)]
        self._seen: set[Cut] = set()

    def grow(self) -> Cone:
        while self._pending:
            cut = self._pending.pop()
            if cut not in self._seen:
                self._seen.add(cut)
                self._follow(*cut)
        return self

    def _follow(self, value: Value, axis: int) -> None:
        if value in self._slots:
            op, slot = self._slots[value]
            if (slot, axis) not in self.carried.setdefault(op, []):
                self.carried[op].append((slot, axis))
                self._pending += [(source, axis) for source in op.slots[slot][0]]
            return
        assert value.op is not None
        op = value.op
        whole_axis = op.name == "sort" and axis == len(value.shape) - 1
        paired = op.name == "join" and axis == len(value.shape) - 1
        if (
            whole_axis
            or (regroups(op) and leading_axis(op, axis) is None)
            or paired
            or op.name == "histogram"
        ):
            raise Refusal(f"{op.name} makes the whole axis at once", op.loc)
        if op.traits.atomic:
            if self.sinks.get(op, [None])[0] != axis:
                raise Refusal("this atomic must run once, and a later loop needs its old values", op.loc)
            return
        if axis not in self.cuts.setdefault(op, []):
            self.cuts[op].append(axis)
            self._pending += _cuts(op.operands, operand_axes(op, axis))

    @property
    def scans(self) -> list[Op]:
        return [op for op, axes in self.cuts.items() if op.traits.scans and op.attrs["axis"] in axes]

    @property
    def directions(self) -> set[bool]:
        """Of its scans; True is backward."""
        return {"backward" in op.attrs for op in self.scans}

    def accesses(self) -> Iterator[tuple[Op, int | None]]:
        """The memory operations that run once for each piece, each with the axis along which it is cut."""
        cut = {op: list(axes) for op, axes in self.cuts.items() if op.traits.accesses}
        cut |= {op: [axes[0] or 0] for op, axes in self.sinks.items() if op.traits.accesses}
        yield from ((op, axis) for op, axes in cut.items() for axis in axes)
        whole = (
            op for control in self.carried for op in control.walk() if op.traits.accesses and op not in cut
        )
        yield from ((op, None) for op in dict.fromkeys(whole))


def _cuts(values: Sequence[Value], axes: Sequence[int | None]) -> list[Cut]:
    return [(value, axis) for value, axis in zip(values, axes) if axis is not None]


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def flipped(b: Rewriter, x: Value, axis: int, **attrs: Any) -> Value:
    last = x.shape[axis] - 1
    lanes = b.value("sub", b.const(last, types.i32, (last + 1,)), b.arange(last + 1))
    return b.value("gather", x, slices.along(b, lanes, axis, x.shape), axis=axis, **attrs)


class Piece:
    """The lanes from `start` to `start + size`, or those that `lanes` lists.

    With an `extent`, it is one iteration of the loop over an axis of that length.
    """

    def __init__(
        self, b: Rewriter, cone: Cone, start: Value, size: int, extent: int | None, lanes: Value | None = None
    ) -> None:
        self.b, self.cone, self.lanes = b, cone, lanes
        self.start, self.size, self.extent = start, size, extent
        self.backward = True in cone.directions
        self.multiple = 1 if extent is None else math.gcd(size, extent * self.backward)  # of `start`
        self.pieces: dict[Cut, Value] = {}
        self.carries: dict[Op, list[Value]] = {}  # of each scan: what the lanes before `start` came to

    def operands(self, op: Op, axes: Sequence[int | None]) -> list[Value]:
        return [self.b.new[x] if axis is None else self.pieces[x, axis] for x, axis in zip(op.operands, axes)]

    def emit(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.b.loc = op.loc
            if op in self.cone.carried:
                self._control(op)
            for axis in self.cone.cuts.get(op, ()):
                for old, new in zip(op.results, self._cut(op, axis)):
                    self.pieces[old, axis], new.name = new, new.name or old.name
            if op in self.cone.sinks and op.has_effects:
                for old, new in zip(op.results, self._masked(op, self.cone.sinks[op])):
                    self.pieces[old, self.cone.sinks[op][0] or 0] = new

    def inside(self, shape: Sequence[int], axis: int) -> Value | None:
        """Which lanes lie within the axis, if the last piece sticks out."""
        if self.extent is None or self.extent % self.size == 0:
            return None
        lanes = self.b.binary("add", self.b.iota(shape, axis), self.start)
        return self.b.binary("ge", lanes, 0) if self.backward else self.b.binary("lt", lanes, self.extent)

    def padded(self, x: Value, axis: int, number: Any) -> Value:
        inside = self.inside(x.shape, axis)
        return (
            x if inside is None else self.b.value("select", inside, x, self.b.const(number, x.dtype, x.shape))
        )

    def _masked(self, op: Op, axes: Sequence[int | None]) -> list[Value]:
        b, operands, axis = self.b, self.operands(op, axes), axes[0] or 0
        if op.name == "assert":
            return b.copy(op, [self.padded(operands[0], axis, True)])
        if inside := self.inside(operands[0].shape, axis):
            if op.name == "atomic_cas":
                raise Refusal(f"atomic_cas has no mask, and needs {self.extent} to divide evenly", op.loc)
            if op.mask and (where := op.traits.mask_at):
                operands[where] = b.value("and", operands[where], inside)
            else:
                operands += (
                    [inside, b.const(0, op.result.dtype, inside.shape)] if op.name == "load" else [inside]
                )
        return b.copy(op, operands)

    def _cut(self, op: Op, axis: int) -> list[Value]:
        b, axes, shape = self.b, operand_axes(op, axis), resized(op.results[0].shape, axis, self.size)
        if op.name == "arange":
            first = b.binary("add", self.start, op.attrs["start"])
            return [b.value("add", b.broadcast(first, shape), self.lanes or b.arange(self.size))]
        if op.name == "load":
            return self._masked(op, axes)
        operands = self.operands(op, axes)
        if regroups(op) and axes[0] is None:
            return [b.reshape(self._regrouped(op, operands[0], axis), shape)]
        if op.name in ("broadcast", "reshape"):
            return [(b.broadcast if op.name == "broadcast" else b.reshape)(operands[0], shape)]
        if op.name in ("view", "view_mask"):
            operands[axis - len(shape)] = b.value(
                "add", operands[axis - len(shape)], b.cast(self.start, types.i64)
            )
            return [b.value(op.name, *operands, **(op.attrs | {"block": shape}))]
        if op.name == "hint":
            return operands
        if op.name == "gather" and axes[1] is None:
            return [flipped(b, operands[0], axis, backward=True)]
        if op.name == "extract_slice":
            return [self._extracted(op, operands, axis, shape)]
        if op.name == "insert_slice" and axis in sliced_axes(op):
            return [self._inserted(op, operands, axis)]
        results = b.copy(op, operands)
        return (
            self._continue_scan(op, operands, results)
            if op in self.carries and op.attrs["axis"] == axis
            else results
        )

    def _regrouped(self, op: Op, x: Value, axis: int) -> Value:
        """The slice of a reshape's operand that holds this piece."""
        b, own = self.b, leading_axis(op, axis) or 0
        ratio = Fraction(x.shape[own], op.result.shape[axis])
        if math.gcd(self.size, self.multiple) % ratio.denominator:
            raise Refusal("a piece of this reshape would take a part of a row", op.loc)
        starts, sizes = [b.const(0, types.i32)] * len(x.shape), resized(x.shape, own, int(self.size * ratio))
        starts[own] = b.binary("mul", b.binary("quot", self.start, ratio.denominator), ratio.numerator)
        return self._slice(x, starts, sizes, (1,) * len(sizes))

    def _slice(self, x: Value, starts: list[Value], sizes: tuple[int, ...], steps: Sequence[int]) -> Value:
        if (self.extent or 0) % self.size:  # the vendor's slices must lie within their tile
            return slices.extract_slice(self.b, x, *starts, sizes=sizes, steps=steps)
        return self.b.value("extract_slice", x, *starts, sizes=sizes, steps=steps)

    def _extracted(self, op: Op, operands: list[Value], axis: int, shape: tuple[int, ...]) -> Value:
        b, (x, *starts), steps = self.b, operands, op.attrs["steps"]
        if axis in sliced_axes(op):
            starts[axis] = b.value("add", starts[axis], b.binary("mul", self.start, steps[axis]))
            return self._slice(x, starts, shape, steps)
        return b.value(op.name, x, *starts, sizes=shape, steps=steps)

    def _inserted(self, op: Op, operands: list[Value], axis: int) -> Value:
        """What the part has of this piece, if anything, takes the place of the old lanes."""
        b, (x, part, *starts), steps = self.b, operands, op.attrs["steps"]
        count, first, zero = part.shape[axis], constant_of(starts[axis]), b.const(0, types.i32)
        at = b.value("sub", self.start, starts[axis])
        lanes = b.binary("add", b.arange(self.size), at)
        chosen = b.value("and", b.binary("ge", lanes, 0), b.binary("lt", lanes, count * steps[axis]))
        is_aligned = first is not None and not any(n % self.size for n in (first, count, self.extent or 1))
        if is_aligned and steps[axis] == 1:
            corner = [zero] * len(starts)
            corner[axis] = b.binary("min", b.binary("max", at, 0), count - self.size)
            sizes = resized(part.shape, axis, self.size)
            part = b.value("extract_slice", part, *corner, sizes=sizes, steps=(1,) * len(sizes))
        else:
            chosen = b.value("and", chosen, b.binary("eq", b.binary("rem", lanes, steps[axis]), 0))
            index = b.binary("min", b.binary("max", b.binary("quot", lanes, steps[axis]), 0), count - 1)
            index = slices.along(b, index, axis, part.shape)
            part = b.value("gather", part, index, axis=axis) if count > 1 else b.broadcast(part, index.shape)
        starts[axis], steps = zero, resized(steps, axis, 1)
        is_whole = part.shape == x.shape and set(steps) == {1}
        filled = part if is_whole else b.value(op.name, x, part, *starts, steps=steps)
        return b.value("select", slices.along(b, chosen, axis, x.shape), filled, x)

    def _continue_scan(self, op: Op, operands: list[Value], scanned: list[Value]) -> list[Value]:
        b, axis, shape = self.b, op.attrs["axis"], scanned[0].shape
        before = [
            b.broadcast(b.reshape(x, resized(shape, axis, 1)) if x.shape else x, shape)
            for x in self.carries[op]
        ]
        if op.name == "scan":
            kind, wide = op.attrs["kind"], before[0].dtype
            total = b.value("reduce", b.cast(operands[0], wide), kind=kind, axis=axis)
            self.carries[op] = [b.value(kind, self.carries[op][0], total)]
            return [b.cast(b.value(kind, before[0], b.cast(scanned[0], wide)), op.result.dtype)]
        results = self.combined(op, before, scanned)
        is_last = b.binary("eq", b.iota(shape, axis), self.size - 1)
        self.carries[op] = [self._only(x, is_last, axis) for x in results]
        return results

    def _only(self, x: Value, chosen: Value, axis: int) -> Value:
        """The one chosen lane along an axis."""
        wide = self.b.cast(x, types.i32 if x.dtype.is_bool() else x.dtype)
        alone = self.b.value("select", chosen, wide, self.b.const(0, wide.dtype, x.shape))
        return self.b.cast(self.b.value("reduce", alone, kind="add", axis=axis), x.dtype)

    def combined(self, op: Op, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        """The user's combining function on whole tiles. It has no known identity, so the first piece skips it."""
        b, (region,), shape = self.b, op.regions, later[0].shape
        values = dict(zip(region.params, [*earlier, *later]))
        for inner in region.ops:
            if not (inner.traits.elementwise or inner.name == "const"):
                raise Refusal(f"the combining function uses {inner.name}", inner.loc)
            operands = [values[x] if x in values else b.broadcast(b.new[x], shape) for x in inner.operands]
            values[inner.result] = b.broadcast(b.value(inner.name, *operands, **inner.attrs), shape)
        is_first = b.broadcast(
            b.binary("eq", self.start, (self.extent or 0) - self.size if self.backward else 0), shape
        )
        return [b.value("select", is_first, x, values[y]) for x, y in zip(later, region.yields)]

    def _check_atomics(self, control: Op) -> None:
        """A copy of a loop or branch computes whole tiles, and has only pieces of an atomic's old values."""
        for op in control.walk():
            yielded = [x for block in op.regions for x in block.yields]
            for x in (*(() if op in self.cone.sinks else op.operands), *yielded):
                if x.op is not None and x.op.traits.atomic and x not in self.b.new:
                    raise Refusal(
                        f"the {control.name} here computes with an atomic's old values", control.loc
                    )

    def _control(self, op: Op) -> None:
        """A copy that carries the pieces as well. What it then carries in vain is dropped later."""
        self._check_atomics(op)
        b, cuts, count = self.b, self.cone.carried[op], len(op.results)
        outer = dict(b.new)
        initial = [b.new[x] for x in op.operands]
        if op.traits.loop:
            initial += [self.pieces[op.operands[slot - count], axis] for slot, axis in cuts]

        def region(block: Block, params: Sequence[Value]) -> list[Value]:
            b.bind(block.params, params[: len(block.params)])
            for (slot, axis), param in zip(cuts, params[len(block.params) :]):
                self.pieces[block.params[slot - count], axis], param.name = param, op.results[slot].name
            for inner in block.ops:
                b.loc = inner.loc
                if not inner.has_effects:
                    b.bind(inner.results, b.copy(inner, [b.new[x] for x in inner.operands]))
                elif inner not in self.cone.sinks and inner not in self.cone.carried:
                    raise Refusal(f"the {inner.name} here would run once for each piece", inner.loc)
                self.emit([inner])
            yields = [b.new[x] for x in block.yields]
            is_test = op.name == "while" and block is op.regions[0]
            return (
                yields if is_test else yields + [self.pieces[block.yields[slot], axis] for slot, axis in cuts]
            )

        params: list[TileType] = (
            [] if op.name == "if" else [x.type for x in initial[2 * (op.name == "for") :]]
        )
        regions = [
            b.region(params, lambda *values, block=block: region(block, values)) for block in op.regions
        ]
        b.new, b.loc = outer, op.loc
        results = b.append(op.name, initial, regions, **op.attrs).results
        if op.has_effects:
            b.new.update(zip(op.results, results))
        for (slot, axis), result in zip(cuts, results[count:]):
            self.pieces[op.results[slot], axis], result.name = result, op.results[slot].name


def neutral_start(b: Rewriter, op: Op, shape: Sequence[int]) -> list[Value]:
    """What a reduction or scan starts from. Narrow floats are carried in float32."""
    if op.regions:
        return [b.const(0, x.dtype, shape) for x in op.operands]
    dtype = types.fp32 if is_narrow_float(op.result.dtype) else op.result.dtype
    return [b.const(identity_of(op.attrs.get("kind", "add"), dtype), dtype, shape)]
