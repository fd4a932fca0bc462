"""`P`: the loops and branches of a workload's body."""

from __future__ import annotations

import ast
import numbers
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tilewright.callsite import calling_line
from tilewright.errors import SourceLine
from tilewright.workloads.axes import Dense, DenseDyn, ListedRow, Row, RowAxis, RowEntry, Sparse, checked_size
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.expressions import Counter, Expr
from tilewright.workloads.nodes import Guard, Loop
from tilewright.workloads.tracing import Trace, required_trace


class _Nest:
    """The loops of one `P(...)`. Iterating over it runs the body once."""

    def __init__(self, axes: Sequence[Any], names: Any, ordered: bool, independent: bool) -> None:
        self.loc = calling_line()
        names = [names] if isinstance(names, str) else names
        if not axes or (names is not None and len(names) != len(axes)):
            raise WorkloadError("P needs at least one axis, and a name for each if it has names", self.loc)
        self.axes, self.names = axes, names or [None] * len(axes)
        self.ordered, self.independent = ordered, independent

    def __iter__(self) -> Iterator[Any]:
        trace = required_trace("P")
        outside = len(trace.open)
        variables: list[Expr] = []
        for axis, name, (argument, targets) in zip(
            self.axes, self.names, _written_names(self.loc, len(self.axes))
        ):
            names = [name, getattr(axis, "name", None), argument]
            variables.append(self._open_axis(trace, axis, names, targets, variables))
        opened = trace.open[outside:]
        yield variables[0] if len(variables) == 1 else tuple(variables)
        for loop in reversed(opened):
            trace.close(loop)

    def _open_axis(
        self, trace: Trace, axis: Any, names: list[Any], targets: list[str], before: list[Expr]
    ) -> Expr:
        axis = axis.row if isinstance(axis, ListedRow) else axis
        if isinstance(axis, RowAxis) and before:
            axis = Row(axis, before[-1])
        if isinstance(axis, RowAxis):
            row = self._open(trace, axis.rows, targets[:-1])
            loop = self._open(trace, axis.length(row.counter), [*names, *targets[-1:]], axis.source)
            within = axis.variable(row.counter, loop.counter)
            flat = axis.flat_variable(row.counter, loop.counter)
            loop.variable = within if len(targets) == 2 else flat
            return RowEntry(flat, row.counter, within)
        names = [*names, *targets]
        if isinstance(axis, Row):
            row_number = axis.row if isinstance(axis.row, Expr) else axis.axis.rows * 0 + axis.row
            loop = self._open(trace, axis.axis.length(row_number), names, axis.axis.source)
            loop.variable = axis.axis.variable(row_number, loop.counter)
            return loop.variable
        if isinstance(axis, DenseDyn):
            return self._open(trace, axis.extent, names, axis.source).counter
        if not isinstance(axis, Dense | Expr | numbers.Integral):
            kinds = "an integer, Dense, DenseDyn, Ragged, Sparse or a symbolic integer"
            raise WorkloadError(f"an axis is {kinds}, not {axis!r}", self.loc)
        extent = (
            axis if isinstance(axis, Expr) else axis.size if isinstance(axis, Dense) else checked_size(axis)
        )
        return self._open(trace, extent, names).counter

    def _open(self, trace: Trace, extent: Any, names: Sequence[Any], source: Any = None) -> Loop:
        counter, known = Counter(), list(dict.fromkeys(filter(None, names)))
        loop = Loop(counter, extent, counter, known, self.ordered, self.independent, self.loc, source)
        trace.add(loop)
        trace.open.append(loop)
        return loop


def _written_names(loc: SourceLine, count: int) -> list[tuple[str | None, list[str]]]:
    """For each axis, the name of the argument and those of the `for` variables, where the line shows them."""
    try:
        statement = ast.parse(f"{loc.text.strip()}\n pass").body[0]
    except SyntaxError:
        statement = ast.Pass()
    if isinstance(statement, ast.For) and isinstance(statement.iter, ast.Call):
        targets = [statement.target] if count == 1 else getattr(statement.target, "elts", [])
        arguments = statement.iter.args if len(statement.iter.args) == count else [None] * count
        if len(targets) == count:
            return [
                (getattr(argument, "id", None), [n.id for n in ast.walk(target) if isinstance(n, ast.Name)])
                for argument, target in zip(arguments, targets)
            ]
    return [(None, [])] * count


class _Loops:
    """`for i in P(n)` in a workload's body is a loop whose iterations may run at once."""

    def __call__(self, *axes: Any, names: Sequence[str] | None = None, independent: bool = False) -> _Nest:
        """Iterations that may run at once. `independent` vouches for those that cannot be proved so."""
        return _Nest(axes, names, False, independent)

    grid = __call__

    def seq(self, axis: Any, name: str | None = None) -> _Nest:
        """Iterations of which each follows the last."""
        return _Nest([axis], name, True, False)

    def sel(self, sparse: Any, name: str | None = None, *, independent: bool = False) -> _Nest:
        """The indices that a Sparse axis, or one row of it, lists."""
        axis = sparse.axis if isinstance(sparse, Row) else sparse
        if not isinstance(axis, Sparse | ListedRow):
            raise WorkloadError(
                f"P.sel needs a Sparse axis or one of its rows, not {sparse!r}", calling_line()
            )
        return _Nest([sparse], name, False, independent)

    def when(self, condition: Any) -> AbstractContextManager[None]:
        """Keeps the block's tasks where the condition, on loop variables and symbols, is not 0."""
        if not isinstance(condition, Expr | numbers.Real):
            problem = f"P.when needs a condition on loop variables or symbols, not {condition!r}"
            raise WorkloadError(problem, calling_line())
        return _guarded(required_trace("P.when"), condition, True)

    def otherwise(self) -> AbstractContextManager[None]:
        trace = required_trace("P.otherwise")
        match trace.open[-1].body[-1:]:
            case [Guard(holds=True, condition=condition)]:
                return _guarded(trace, condition, False)
        raise WorkloadError("P.otherwise() must come straight after a P.when() block", calling_line())


def _guarded(trace: Trace, condition: Any, holds: bool) -> AbstractContextManager[None]:
    guard = Guard(condition, holds, calling_line())
    trace.add(guard)
    return trace.inside(guard)


P = _Loops()
