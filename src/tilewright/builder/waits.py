"""Checks, on every path, that no tile is touched while an asynchronous copy of it is in flight."""

from __future__ import annotations

from tilewright.builder.checking import tile_and_memref
from tilewright.builder.declarations import Statement, walk
from tilewright.errors import BuildError

InFlight = dict[int, Statement]  # by identity, because equal statements may stand on different lines


def check_waits(statements: tuple[Statement, ...]) -> None:
    _check_tags(statements, set())
    _follow(statements, {})


def _tags(statements: list[Statement]) -> set[str]:
    return {s.attrs["tag"] for s in statements if s.kind in ("load", "store")}


def _check_tags(statements: tuple[Statement, ...], started: set[str]) -> None:
    for statement in statements:
        if statement.kind == "wait" and statement.attrs["tag"] not in started:
            tag = statement.attrs["tag"]
            raise BuildError(f"wait({tag!r}): no load or store before it has that tag", statement.loc)
        # In a loop, a wait may be for a copy that the last iteration started further down.
        started |= _tags(statement.walk() if statement.kind == "for_loop" else [statement])
        _check_tags((*statement.body, *statement.orelse), started)


def _follow(statements: tuple[Statement, ...], flying: InFlight) -> InFlight:
    for statement in statements:
        if statement.kind == "for_loop":
            flying = _follow_loop(statement, flying)
        elif statement.kind == "if_then":
            flying = _follow(statement.body, flying) | _follow(statement.orelse, flying)
        elif statement.kind == "wait":
            flying = {
                key: copy for key, copy in flying.items() if copy.attrs["tag"] != statement.attrs["tag"]
            }
        else:
            for copy in flying.values():
                _check_untouched(statement, copy)
            if statement.attrs.get("async_"):
                flying = {**flying, id(statement): statement}
    return flying


def _follow_loop(loop: Statement, before: InFlight) -> InFlight:
    start, stop = loop.attrs["lb"], loop.attrs["ub"]
    known = not (start.terms or stop.terms)
    trips = len(range(start.constant, stop.constant, loop.attrs["step"])) if known else None
    if trips == 0 or not (before or any(s.attrs.get("async_") for s in walk(loop.body))):
        return before
    after = _follow(loop.body, before)
    if trips != 1:
        after = after | _follow(loop.body, after)
    return after if known else before | after


def _check_untouched(statement: Statement, copy: Statement) -> None:
    tile, _ = tile_and_memref(copy)
    if tile == statement.target or (copy.kind == "load" and tile in statement.sources):
        raise BuildError(
            f"{statement.kind} uses the tile '{tile}' before wait({copy.attrs['tag']!r}); "
            f"its asynchronous {copy.kind} began at {copy.loc}",
            statement.loc,
        )
