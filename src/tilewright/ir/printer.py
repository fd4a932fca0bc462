"""The IR as text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from tilewright.ir.nodes import Block, Function, Value


class Names:
    """Gives out distinct ASCII identifiers, each close to the name that the user chose."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._next: dict[str, int] = {}
        self._of: dict[Value, str] = {}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", hint).lstrip("_0123456789") or "v"
        name = stem
        while name in self._taken:
            self._next[stem] = self._next.get(stem, 0) + 1
            name = f"{stem}_{self._next[stem]}"
        self._taken.add(name)
        return name

    def __getitem__(self, value: Value) -> str:
        if value not in self._of:
            self._of[value] = self.fresh(value.name)
        return self._of[value]


def format_function(function: Function) -> str:
    names = Names()
    params = ", ".join(
        f"%{names[p]}: {p.type}{' {aligned}' if p.name in function.aligned else ''}" for p in function.params
    )
    return "\n".join([f"kernel {function.name}({params}) {{", *_lines(function.body, names, "  "), "}\n"])


def _listed(values: Sequence[Value], names: Names, typed: bool = False) -> str:
    return ", ".join(f"%{names[v]}: {v.type}" if typed else f"%{names[v]}" for v in values)


def _lines(block: Block, names: Names, indent: str) -> Iterator[str]:
    for op in block.ops:
        results = f"{_listed(op.results, names, typed=True)} = " if op.results else ""
        attrs = ", ".join(f"{key}={value!r}" for key, value in op.attrs.items())
        parts = [op.name, _listed(op.operands, names), attrs and f"{{{attrs}}}"]
        yield indent + results + " ".join(filter(None, parts)) + (f"  # line {op.loc.line}" if op.loc else "")
        for region in op.regions:
            yield f"{indent}({_listed(region.params, names, typed=True)}) {{"
            yield from _lines(region, names, indent + "  ")
            yield f"{indent}}}"
    if block.yields:
        yield f"{indent}yield {_listed(block.yields, names)}"
