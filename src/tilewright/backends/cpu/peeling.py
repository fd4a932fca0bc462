"""Gives a loop a faster form for all but its last iterations."""

from __future__ import annotations

import re

_LONGEST, _LONGEST_REPEATED = 100, 20  # lines, from which the savings are small beside the rest
_ROTATION = re.compile(r"(?:total_\d+ = \w+; ?){2,}")


def with_fast_part(loop: list[str], index: str, start: int | str, stop: int | str, step: int) -> list[str]:
    """`loop` is the lines of one `for`, perhaps after a pragma.

    Before the edges of its rows, no load has to choose between the row and its copy. And accumulators that rotate
    are back in place after a whole turn, so with the body written out that often, none is moved.
    """
    header = int(loop[0].startswith("_Pragma"))
    body, choice = loop[header + 1 : -1], re.compile(rf"\({index} < (edge_\d+) \? ")
    if not 0 < len(body) <= _LONGEST or re.search(r"\b(break|continue|goto)\b", text := "\n".join(body)):
        return loop
    edges = dict.fromkeys(choice.findall(text))
    turn = (
        body[-1].count(";") if len(body) <= _LONGEST_REPEATED and _ROTATION.fullmatch(body[-1].strip()) else 1
    )
    if not edges and turn == 1:
        return loop
    before = f"({stop})"
    for edge in edges:
        before = f"lanes_at_most({before}, {edge})"
    once = ["{", *(choice.sub("(1 ? ", line) for line in body), "}", f"{index} += {step};"]
    lines = [
        f"int64_t {index} = {start}, {index}_end = {before} - {(turn - 1) * step};",
        *loop[: header * (turn == 1)],
        f"while ({index} < {index}_end) {{",
        *(f"    {line}" for line in once * turn),
        "}",
        f"for (; {index} < {stop}; {index} += {step}) {{",
        *body,
        "}",
    ]
    return ["{", *(f"    {line}" for line in lines), "}"]
