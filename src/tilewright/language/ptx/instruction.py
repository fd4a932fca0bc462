"""One instruction while it is translated. A suffix or an operand that nothing has asked about is a refusal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.ptx.syntax import Operand, Statement
from tilewright.language.tensor import Tensor, broadcast_all

ROUNDINGS = {"rn": "rn", "rz": "rz", "rm": "rd", "rp": "ru"}


class Unknown(Exception):
    """PTX that is not translated. The message, if any, goes on from "is not supported here"."""


class Instruction:
    def __init__(self, statement: Statement, read: Callable[[Operand, Any], Tensor]) -> None:
        self.opcode, self.suffixes, self.operands = (
            statement.opcode,
            statement.suffixes,
            statement.operands[1:],
        )
        self._read, self._asked = read, set[str]()

    def has(self, *suffixes: str) -> str | None:
        """The first of these that it has."""
        self._asked.update(suffixes)
        return next((suffix for suffix in suffixes if suffix in self.suffixes), None)

    def type_names(self, known: Any, count: int = 1) -> list[str]:
        names = [suffix for suffix in self.suffixes if suffix in known]
        if len(names) != count:
            raise Unknown
        self._asked.update(names)
        return names

    def rounding(self) -> str | None:
        return ROUNDINGS.get(self.has(*ROUNDINGS) or "")

    def sources(self, *dtypes: Any) -> list[Tensor]:
        if len(dtypes) != len(self.operands):
            raise CompileError(f"it takes {len(dtypes) + 1} operands, not {len(self.operands) + 1}")
        return broadcast_all(*map(self._read, self.operands, dtypes))

    def check_understood(self) -> None:
        for suffix in self.suffixes:
            if suffix not in self._asked:
                raise Unknown(f", with .{suffix}")
