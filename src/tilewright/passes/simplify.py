"""Folds constants, shares equal computations and drops what nothing uses."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright.ir import OPS, Block, Function, Op, Rewriter, Value, constant_of, splat_source
from tilewright.ir.ops import REDUCTIONS
from tilewright.passes.dead_code import remove_dead_code

# For each op, the right operand that leaves the left one as it is, and the one that decides the result.
_NEUTRAL = {"add": 0, "sub": 0, "addptr": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "quot": 1}
_ABSORBING = {"mul": 0, "and": 0}


def simplify(function: Function) -> Function:
    return remove_dead_code(Simplifier().run(function))


class Simplifier(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.known: ChainMap[tuple[Any, ...], Value] = ChainMap()

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self.known = self.known.new_child()
        with super().inside(block):
            yield block
        self.known = self.known.parents

    def value(self, name: str, *operands: Value, **attrs: Any) -> Value:
        """Every pure op is made here, those that a fold makes too."""
        key = (name, *operands, repr(attrs))
        if key not in self.known:
            self.known[key] = self._fold(name, operands, attrs) or super().value(name, *operands, **attrs)
        return self.known[key]

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if (
            "space" in op.attrs or "tag" in op.attrs
        ):  # a tile that its author placed, or a copy that is awaited
            return self.copy(op, operands)
        if len(op.results) == 1 and (op.traits.evaluate or op.traits.asks_grid):
            return [self.value(op.name, *operands, **op.attrs)]
        if (mask := op.mask) and (active := constant_of(self.new[mask])) is not None:
            if active:
                return self.copy(op, operands[: op.traits.mask_at])
            return operands[2:] if op.other else [self.const(0, r.dtype, r.shape) for r in op.results]
        if op.name == "if":
            return self._branch(op, operands[0])
        if op.name == "for":
            return self._loop(op, operands)
        if op.regions and not op.traits.control and (kind := _plain_combiner(op.regions[0])):
            return [self.value(op.name.removesuffix("_with"), *operands, kind=kind, **op.attrs)]
        return self.copy(op, operands)

    def _branch(self, op: Op, condition: Value) -> Sequence[Value]:
        if (taken := constant_of(condition)) is not None:
            return self.inline(op.regions[0 if taken else 1])
        results = list(self.copy(op, [condition]))
        then, otherwise = self.block.ops[-1].regions
        for slot, (a, b) in enumerate(zip(then.yields, otherwise.yields)):
            numbers = constant_of(a), constant_of(b)
            if a is b:
                results[slot] = a
            elif None not in numbers:
                arms = (self.const(number, a.dtype, a.shape) for number in numbers)
                results[slot] = self.value("select", self.broadcast(condition, a.shape), *arms)
        return results

    def _loop(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        bounds = [constant_of(bound) for bound in operands[:3]]
        if None not in bounds and "num_stages" not in op.attrs:
            trips = range(*bounds)[:2] if bounds[2] else ()
            if len(trips) < 2:
                return self.inline(op.regions[0], [operands[0], *operands[3:]]) if trips else operands[3:]
        return self.copy(op, operands)

    def _fold(self, name: str, operands: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
        if OPS[name].layout:
            return self._fold_layout(name, operands[0], attrs)
        if not OPS[name].elementwise or name == "hint":
            return None
        shape, scalars = operands[0].shape, [splat_source(v) for v in operands]
        if shape and None not in scalars:
            return self.broadcast(self.value(name, *filter(None, scalars), **attrs), shape)
        numbers = [None if v.op and "space" in v.op.attrs else constant_of(v) for v in operands]
        if not shape and None not in numbers:
            return self._evaluate(name, operands, numbers, attrs)
        if name == "select":
            return self._fold_select(operands, numbers)
        if name == "cast" and operands[0].dtype == attrs["to"]:
            return operands[0]
        if len(operands) != 2:
            return None
        for left, right in ((0, 1), (1, 0)) if OPS[name].commutative else ((0, 1),):
            if numbers[right] is not None and (
                folded := self._fold_identity(name, operands[left], numbers[right])
            ):
                return folded
        return None

    def _fold_layout(self, name: str, x: Value, attrs: dict[str, Any]) -> Value | None:
        shape = attrs["shape"] if name != "permute" else tuple(x.shape[axis] for axis in attrs["order"])
        if x.op and "space" in x.op.attrs:
            return None
        if (scalar := splat_source(x)) and (scalar is not x or name != "broadcast"):
            return self.broadcast(scalar, shape)
        if name == "permute":
            return x if list(attrs["order"]) == sorted(attrs["order"]) else None
        if x.shape == shape:
            return x
        return self.value(name, inner.operands[0], shape=shape) if (inner := x.made_by(name)) else None

    def _evaluate(self, name: str, operands: Sequence[Value], numbers: list[Any], attrs: Any) -> Value | None:
        op, meaning = Op(name, list(operands), attrs), OPS[name].evaluate
        op.results = [Value(result) for result in OPS[name].infer(op)]
        if meaning is None or op.result.dtype.is_ptr():
            return None
        if name == "cast" and op.result.dtype.is_floating():
            if operands[0].dtype.is_floating() or abs(numbers[0]) < 2**53:  # spares loading ml_dtypes
                return self.const(numbers[0], op.result.dtype)
        with np.errstate(all="ignore"):
            result = meaning(op, *(v.dtype.numpy.type(n) for v, n in zip(operands, numbers)))
        number = np.asarray(result).item()
        return None if name == "bitcast" and number != number else self.const(number, op.result.dtype)

    def _fold_select(self, operands: Sequence[Value], numbers: list[Any]) -> Value | None:
        condition, a, b = operands
        if numbers[0] is not None or a is b:
            return b if numbers[0] is False else a
        return condition if numbers[1] is True and numbers[2] is False else None

    def _fold_identity(self, name: str, x: Value, number: Any) -> Value | None:
        if x.dtype.is_floating():  # x + 0.0 is not x, for x = -0.0
            return x if name in ("mul", "div") and number == 1 else None
        if x.dtype.is_bool() and number and name in ("and", "or"):
            return x if name == "and" else self.const(True, x.dtype, x.shape)
        if _ABSORBING.get(name) == number or (name == "rem" and number == 1):
            return self.const(0, x.dtype, x.shape)
        return x if _NEUTRAL.get(name) == number else None


def _plain_combiner(region: Block) -> str | None:
    """The kind of reduction that a combining function spells out, if it is one of the built-in ones."""
    if len(region.params) != 2 or len(region.ops) != 1 or region.yields != region.ops[0].results:
        return None
    (op,) = region.ops
    return op.name if op.name in REDUCTIONS and set(op.operands) == set(region.params) else None
