"""A `for` as a C loop. Its index never steps past the end of its type."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.ir import Op, constant_of


def loop_clauses(op: Op, index: str, bounds: Sequence[str]) -> tuple[str, str]:
    """The test and the advance, for a variable of the index's type that starts at the first bound."""
    _, stop, step = bounds
    known, down = constant_of(op.bounds[2]), op.counts_down
    test = f"{index} {'>' if down else '<'} {stop}" + f" && {step} > 0" * (not known)
    if known in (1, -1):
        return test, f"{index} += {step}"
    unsigned = f"(uint{max(op.index.dtype.bits, 32)}_t)"
    low, high = (stop, index) if down else (index, stop)
    has_room = f"{unsigned}{high} - {unsigned}{low} > {'-' * down}{unsigned}{step}"
    return test, f"{index} = {has_room} ? {index} + {step} : {stop}"


def loop_header(code: Writer, op: Op, bounds: Sequence[str], index: str = "") -> tuple[str, str]:
    """The header, and the variable that it declares."""
    index = index or code.fresh(op.index.name or "i")
    test, advance = loop_clauses(op, index, bounds)
    return f"for ({c_type(op.index.dtype)} {index} = {bounds[0]}; {test}; {advance})", index
