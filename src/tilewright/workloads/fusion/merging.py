"""Builds one function whose parameters are those of two launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir import Block, ElementType, Function, Names, Op, Rewriter, TileType, Value, types
from tilewright.ir.rewriter import as_pass
from tilewright.passes.simplify import Simplifier
from tilewright.workloads.fusion.launches import Given, Launch, Place, Source

STAGE = "fusion_stage"  # on an access of a fused kernel: accesses take effect in the order of their stages
_LONGEST_NAME = 60


class Merger(Simplifier):
    def __init__(self, first: Launch, second: Launch) -> None:
        super().__init__()
        self.parts, self.body = (first, second), self.block
        self.names, self.loc = Names(), first.function.loc
        self.sources: list[Source] = []
        self.aligned: set[str] = set()
        self.index_type = (
            types.i64
            if any(place.is_wide for part in self.parts for place in part.places.values())
            else types.i32
        )
        self._numbers: dict[Any, Value] = {}
        arrays: dict[tuple[Place, ElementType], Value] = {}
        self.params: tuple[list[Value], list[Value]] = ([], [])
        for part, params, before in zip(self.parts, self.params, (0, len(first.arguments))):
            for k, (p, x) in enumerate(zip(part.function.params, part.arguments), before):
                own = arrays.get((x, p.dtype)) if isinstance(x, Place) and x.footprint else None
                params.append(
                    own or self.parameter(p.name, p.dtype, Given(k), p.name in part.function.aligned)
                )
                if isinstance(x, Place):
                    arrays[x, p.dtype] = params[-1]

    def parameter(self, name: str, dtype: ElementType, source: Source, is_aligned: bool = False) -> Value:
        value = Value(TileType(dtype), self.names.fresh(name))
        self.body.params.append(value)
        self.sources.append(source)
        self.aligned |= {value.name} if is_aligned else set()
        return value

    def number(self, role: str, n: int, dtype: ElementType | None = None, by_alignment: bool = True) -> Value:
        """An argument, so that another size needs no compile."""
        dtype = dtype or self.index_type
        if (role, n, dtype) not in self._numbers:
            self._numbers[role, n, dtype] = self.parameter(role, dtype, n, by_alignment and n % 16 == 0)
        return self._numbers[role, n, dtype]

    def function(self, leader: int) -> Function:
        name = "_".join(part.function.name for part in self.parts)[:_LONGEST_NAME]
        return replace(
            self.parts[leader].function, name=name, body=self.body, aligned=frozenset(self.aligned)
        )

    def common(self, values: Sequence[Value]) -> list[Value]:
        """Each is a scalar, or has the rank of the others and extent 1 where it does not vary."""
        shape = functools.reduce(_wider, (x.shape for x in values))
        return [self.broadcast(x, shape) for x in values]

    def lanewise(self, name: str, *operands: Value, **attrs: Any) -> Value:
        return self.value(name, *self.common(operands), **attrs)

    def all_of(self, conditions: Sequence[Value]) -> Value:
        return functools.reduce(
            functools.partial(self.lanewise, "and"), conditions, self.const(True, types.i1)
        )


def _wider(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(max, a, b)) if a and b else a or b


def finished(function: Function, guarded: set[Op]) -> Function:
    """Without the stages, and with a barrier before each guarded op."""

    @as_pass
    def finish(b: Rewriter, op: Op, operands: list[Value]) -> list[Value]:
        if op in guarded:
            b.append("barrier", [])
        return b.copy(replace(op, attrs={k: v for k, v in op.attrs.items() if k != STAGE}), operands)

    return finish(function)


def with_params(function: Function, params: Sequence[Value]) -> Function:
    return replace(function, body=Block(list(params), function.body.ops))
