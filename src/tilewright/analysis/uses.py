"""Where each value is used."""

from __future__ import annotations

from tilewright.ir import Block, Op, Value


class Uses:
    def __init__(self, body: Block) -> None:
        self._users: dict[Value, list[Op | Block]] = {}
        for op in body.walk():
            users: list[tuple[Op | Block, list[Value]]] = [
                (op, op.operands),
                *((r, r.yields) for r in op.regions),
            ]
            for user, values in users:
                for value in values:
                    self._users.setdefault(value, []).append(user)

    def __contains__(self, value: Value) -> bool:
        return value in self._users

    def users(self, value: Value) -> list[Op | Block]:
        """One for each use: an op that takes the value, or a block that yields it."""
        return self._users.get(value, [])

    def count(self, value: Value) -> int:
        return len(self.users(value))
