"""Writes nested blocks of C. A statement can go into an outer block that is still open, which hoists it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)  # what its variables hold
    variables: dict[str, str] = field(default_factory=dict)  # with their types
    chain: int = 0  # where its last statement begins, with any `else` that has followed

    def add(self, lines: list[str]) -> None:
        if not lines[0].startswith("else"):
            self.chain = len(self.lines)
        self.lines += lines


class Writer:
    def __init__(self) -> None:
        self.scopes = [Scope()]
        self._count = 0

    @property
    def level(self) -> int:
        return len(self.scopes) - 1

    def fresh(self, hint: str) -> str:
        """A new identifier. Its number keeps it clear of keywords, and of header names that end in a width."""
        self._count += 1 + (self._count + 1 in (8, 16, 32, 64))
        return f"{re.sub(r'[^A-Za-z0-9_]', '', hint).lstrip('_0123456789').lower() or 'v'}_{self._count}"

    def line(self, text: str, level: int | None = None) -> None:
        self.scopes[self.level if level is None else level].add([text])

    def comment(self, text: str) -> None:
        """The user's text, without whatever could end the comment or join the next line to it."""
        self.line("// " + re.sub(r"[^ -~]|[\\?]", " ", text).strip())

    def declare(self, c_type: str, hint: str, value: str | None = None, level: int | None = None) -> str:
        name = self.fresh(hint)
        self.scopes[self.level if level is None else level].variables[name] = c_type
        self.line(f"{c_type} {name}{'' if value is None else f' = {value}'};", level)
        return name

    @contextmanager
    def block(self, header: str = "", unroll_below: int = 0, times: int = 4) -> Iterator[None]:
        """A loop with fewer than `unroll_below` lines is unrolled."""
        outer, earlier = self.scopes[-1], []
        if header.startswith("else"):  # what is hoisted out of it must come before the `if`
            outer.lines, earlier = outer.lines[: outer.chain], outer.lines[outer.chain :]
        self.scopes.append(Scope())
        yield
        lines = self.close(self.scopes.pop())
        if len(lines) < unroll_below:
            self.line(f'_Pragma("GCC unroll {times}")')
        outer.add([*earlier, f"{header} {{".lstrip(), *(f"    {line}" for line in lines), "}"])

    def close(self, scope: Scope) -> list[str]:
        """The lines that stand for a finished block."""
        return scope.lines

    @contextmanager
    def loop(
        self, hint: str, stop: int | str, step: int = 1, unroll_below: int = 0, start: int | str = 0,
        is_unrolled: bool = False,
    ) -> Iterator[str]:  # fmt: skip
        i = self.fresh(hint)
        times = (
            8 if (start, stop) == (0, 8 * step) and step > 1 else 4
        )  # a small tile may then stay in registers
        if is_unrolled:
            unroll_below, times = sys.maxsize, int(stop)
        with self.block(f"for (int64_t {i} = {start}; {i} < {stop}; {i} += {step})", unroll_below, times):
            self.scopes[-1].variables[i] = "int64_t"
            yield i
        outer = self.scopes[-1]
        first = outer.chain - (outer.chain > 0 and outer.lines[outer.chain - 1].startswith("_Pragma"))
        outer.lines[first:], outer.chain = self.close_loop(outer.lines[first:], i, start, stop, step), first

    def close_loop(
        self, loop: list[str], index: str, start: int | str, stop: int | str, step: int
    ) -> list[str]:
        """The lines that stand for a finished loop."""
        return loop

    @property
    def text(self) -> str:
        return "\n".join(self.scopes[0].lines) + "\n"
