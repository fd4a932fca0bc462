"""Cuts a long block of C into functions, because a compiler's time grows faster than a function's length."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

from tilewright.backends.c.writer import Scope, Writer
from tilewright.backends.cpu.peeling import with_fast_part

_LONG_BLOCK, _PIECE = 800, 200  # lines
_NAME = re.compile(r"\b\w+_\d+\b")
_DECLARED = re.compile(r"[\w *]+ (\w+_\d+)( = .*)?;")
_AMBIENT = "const int32_t *grid, const int32_t *program, char *arena", "grid, program, arena"


class OutliningWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.functions: list[str] = []
        self._cuts: dict[int, list[tuple[int, str]]] = defaultdict(list)  # by the level of their scope

    def may_cut(self, opening: str) -> None:
        """Nothing is hoisted past this point. A function that starts here starts with the line `opening`."""
        cuts, here = self._cuts[self.level], len(self.scopes[-1].lines)
        if not cuts or here - cuts[-1][0] >= _PIECE:
            cuts.append((here, opening))

    close_loop = staticmethod(with_fast_part)

    def close(self, scope: Scope) -> list[str]:
        lines, cuts = scope.lines, self._cuts.pop(self.level + 1, [])
        if len(lines) < _LONG_BLOCK or len(cuts) < 2:
            return lines
        last_use = {name: k for k, line in enumerate(lines) for name in _names([line])}
        visible = {name for outer in self.scopes for name in outer.variables} | scope.variables.keys()
        kept = lines[: cuts[0][0]]
        for (start, opening), (end, _) in itertools.pairwise(cuts):
            piece = lines[start:end]
            if any(line.endswith("break;") and not line.startswith(" ") for line in piece):
                kept += piece
                continue
            own = {
                found[1]
                for line in piece
                if not line.startswith(" ") and (found := _DECLARED.fullmatch(line))
            }
            shared = [x for x in _names(piece) if x in visible and (x not in own or last_use[x] >= end)]
            types = {
                x: next(s.variables[x] for s in (scope, *self.scopes) if x in s.variables) for x in shared
            }
            kept += [f"{types[x]} {x};" for x in shared if x in own]
            kept.append(self._function([opening, *piece], types, own))
        return [*kept, cuts[-1][1], *lines[cuts[-1][0] :]]

    def _function(self, lines: list[str], shared: dict[str, str], own: set[str]) -> str:
        """Defines it, and gives its call. It works on copies of the variables that it shares with its caller."""
        name = self.fresh("part")
        parameters = ", ".join([_AMBIENT[0], *(f"{c_type} *{x}_at" for x, c_type in shared.items())])
        entry = [f"{c_type} {x} = *{x}_at;" for x, c_type in shared.items() if x not in own]
        body = [*entry, *lines, *(f"*{x}_at = {x};" for x in shared)]
        self.functions += [
            f"OUTLINED void {name}({parameters}) {{",
            *(f"    {line}" for line in body),
            "}",
            "",
        ]
        return f"{name}({', '.join([_AMBIENT[1], *(f'&{x}' for x in shared)])});"

    @property
    def text(self) -> str:
        return "\n".join([*self.functions, super().text])


def _names(lines: Iterable[str]) -> dict[str, None]:
    code = (line for line in lines if not line.lstrip().startswith(("//", "#")))
    return dict.fromkeys(name for line in code for name in _NAME.findall(line))
