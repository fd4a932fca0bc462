"""Which of its parameters a program reads and writes through. `dependence.py` says where within them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilewright.analysis.flow import closure
from tilewright.ir import Function, Op, Value

Origins = frozenset[str | None]  # parameters by name; None stands for an address made from an integer


@dataclass(frozen=True)
class ProgramFootprint:
    origins: dict[Value, Origins]  # of each pointer
    accesses: list[Op]  # in program order
    assembly: list[Op]  # that is passed through, and may reach memory by its pointers

    def through(self, access: Op) -> Origins:
        return self.origins[access.pointer]

    @cached_property
    def read(self) -> Origins:
        return frozenset().union(
            *(self.through(op) for op in self.accesses if op.traits.reads), *self._given(self.assembly)
        )

    @cached_property
    def written(self) -> Origins:
        storing = self._given([op for op in self.assembly if op.attrs.get("stores")])
        return frozenset().union(*(self.through(op) for op in self.accesses if op.traits.writes), *storing)

    def _given(self, assembly: list[Op]) -> list[Origins]:
        """With no pointer among its operands, an address can only be an integer."""
        return [
            self.origins.get(x, frozenset([None]))
            for op in assembly
            for x in _pointers(op.operands) or op.operands
        ]


def footprint_of(function: Function) -> ProgramFootprint:
    roots: dict[str | None, list[Value]] = {p.name: [p] for p in _pointers(function.params)}
    becomes: dict[Value, list[Value]] = {}
    nulls: list[Value] = []
    for op in function.walk():
        flows = [(op.operands, [*op.results, *(p for region in op.regions for p in region.params)])]
        for sources, names in op.slots if op.traits.control else flows:
            if made := _pointers(names):
                for source in _pointers(sources):
                    becomes.setdefault(source, []).extend(made)
                if (
                    op.name == "const" and op.attrs["value"] == 0
                ):  # as a path that returns early leaves behind
                    nulls += made
                elif not _pointers(sources):
                    roots.setdefault(None, []).extend(made)
    origins: dict[Value, Origins] = {}
    for name, values in roots.items():
        for value in closure(values, lambda v: becomes.get(v, ())):
            origins[value] = origins.get(value, frozenset()) | {name}
    for value in closure(nulls, lambda v: becomes.get(v, ())):
        origins.setdefault(value, frozenset([None]))
    assembly = [op for op in function.walk() if op.name in ("ptx", "ptx_effect") and "[" in op.attrs["text"]]
    return ProgramFootprint(origins, [op for op in function.walk() if op.traits.accesses], assembly)


def _pointers(values: list[Value]) -> list[Value]:
    return [value for value in values if value.dtype.is_ptr()]
