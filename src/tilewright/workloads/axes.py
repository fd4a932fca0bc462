"""What loops run over: dense ranges, rows of different lengths, and listed indices."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tilewright.callsite import calling_line
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.expressions import CURRENT, Expr, Lookup, Read, Scope, Source, integer


def checked_size(size: Any) -> int:
    if not isinstance(size, numbers.Integral) or int(size) < 0:
        raise WorkloadError(f"an axis's size must be an integer of at least 0, not {size!r}", calling_line())
    return int(size)


def _counts(values: Any, what: str) -> Any:
    array = np.array(values.tolist() if hasattr(values, "tolist") else values)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise WorkloadError(f"{what} must be a list of integers of at least 0", calling_line())
    array = array.astype(np.int64)
    array.flags.writeable = False  # a change must go through the source, which tells the programs
    return array


class Axis:
    name: str | None = None  # of the workload's parameter that carried it
    source: Source | None = None

    def tagged(self, name: str) -> Self:
        """The same axis under a parameter's name."""
        twin = copy.copy(self)
        twin.name = name
        return twin


class Dense(Axis):
    """A range of fixed size: `Dense[8]` or `Dense[8]()`."""

    def __init__(self, size: int) -> None:
        self._size = checked_size(size)

    def __class_getitem__(cls, size: int) -> Dense:
        return cls(size)

    def __call__(self) -> Dense:
        return self

    @property
    def size(self) -> int:
        """The number of iterations."""
        return self._size


class DenseDyn(Axis):
    """A range whose size can change after compiling."""

    source: Source

    def __init__(self, size: int) -> None:
        self.source = Source(checked_size(size), checked_size)

    @property
    def size(self) -> int:
        """The number of iterations. Setting it changes the next run."""
        return self.source.value

    @size.setter
    def size(self, size: int) -> None:
        """The number of iterations. Setting it changes the next run."""
        self.source.set(size)

    @property
    def extent(self) -> Expr:
        """The size as a symbolic integer, which follows a rebinding."""
        return Read(self.source)


@dataclass(frozen=True)
class _Rows:
    starts: Any  # where each row begins, then where the last one ends
    lengths: Any
    indices: Any = None


class RowAxis(Axis):
    """Rows of different lengths, laid end to end."""

    source: Source

    @property
    def outer_size(self) -> int:
        return len(self.source.value.lengths)

    @property
    def rows(self) -> Expr:
        """The number of rows as a symbolic integer, which follows a rebinding."""
        return Read(self.source, lambda rows: len(rows.lengths))

    def _entry(self, field: str, index: Any) -> Any:
        entry = Lookup(Read(self.source, lambda rows: getattr(rows, field)), integer(index, "a row"), "row")
        return entry if isinstance(index, Expr) else CURRENT(entry)

    def length(self, row: Any) -> Any:
        """How many entries this row has."""
        return self._entry("lengths", row)

    def offset(self, row: Any) -> Any:
        """How many entries lie before this row."""
        return self._entry("starts", row)

    def total(self) -> int:
        return int(self.source.value.starts[-1])

    def variable(self, row: Expr, position: Expr) -> Any:
        """What a loop over one row yields."""
        return position

    def flat_variable(self, row: Expr, position: Expr) -> Any:
        """What a loop over all rows yields."""
        return self.offset(row) + position

    def _require_rows(self, outer_size: int) -> None:
        if checked_size(outer_size) != self.outer_size:
            raise WorkloadError(
                f"outer_size is {outer_size}, but there are {self.outer_size} rows", calling_line()
            )


def _ragged_rows(lengths: Any) -> _Rows:
    counts = _counts(lengths, "the lengths")
    return _Rows(np.concatenate([[0], np.cumsum(counts)]).astype(np.int64), counts)


class Ragged(RowAxis):
    """Rows of the given lengths, such as a batch's sequences."""

    def __init__(self, outer_size: int, lengths: Sequence[int]) -> None:
        self.source = Source(_ragged_rows(lengths), _ragged_rows)
        self._require_rows(outer_size)

    @property
    def lengths(self) -> list[int]:
        """Each row's length. Setting them changes the next run."""
        return self.source.value.lengths.tolist()

    @lengths.setter
    def lengths(self, lengths: Sequence[int]) -> None:
        """Each row's length. Setting them changes the next run."""
        self.source.set(lengths)

    def __getitem__(self, row: Any) -> Row:
        return Row(self, integer(row, "a row"))


def _sparse_rows(pattern: Any) -> _Rows:
    if not (isinstance(pattern, tuple | list) and len(pattern) == 2):
        raise WorkloadError("a Sparse axis is bound to the pair (indptr, indices)", calling_line())
    indptr, indices = _counts(pattern[0], "indptr"), _counts(pattern[1], "the indices")
    if not len(indptr) or indptr[0] or indptr[-1] != len(indices) or (np.diff(indptr) < 0).any():
        raise WorkloadError(
            f"indptr must rise from 0 to the number of indices, {len(indices)}", calling_line()
        )
    return _Rows(indptr, np.diff(indptr), indices)


class Sparse(RowAxis):
    """Listed indices for each row, in CSR form."""

    def __init__(self, outer_size: int, indptr: Sequence[int], indices: Sequence[int]) -> None:
        self.source = Source(_sparse_rows((indptr, indices)), _sparse_rows)
        self._require_rows(outer_size)

    @property
    def indptr(self) -> list[int]:
        return self.source.value.starts.tolist()

    @property
    def indices(self) -> list[int]:
        return self.source.value.indices.tolist()

    def __getitem__(self, row: Any) -> Any:
        """A row's indices: a list, or an axis if the row is a loop variable."""
        if isinstance(row, Expr):
            return Row(self, row)
        return ListedRow(
            self.source.value.indices[self.offset(row) :][: self.length(row)].tolist(), Row(self, row)
        )

    def nnz(self) -> int:
        return self.total()

    def row_nnz(self, row: Any) -> Any:
        return self.length(row)

    def variable(self, row: Expr, position: Expr) -> Any:
        return self._entry("indices", self.offset(row) + position)

    flat_variable = variable


@dataclass(frozen=True, eq=False)
class Row:
    """One row of a Ragged or Sparse axis, itself an axis."""

    axis: RowAxis
    row: Any


class ListedRow(list[int]):
    def __init__(self, indices: list[int], row: Row) -> None:
        super().__init__(indices)
        self.row = row


class RowEntry(Expr):
    """The variable of a loop over all rows. It also unpacks into the row, and the variable within the row."""

    def __init__(self, flat: Expr, row: Expr, within: Expr) -> None:
        super().__init__(flat)
        self.pair = row, within

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        return operands[0]

    def __iter__(self) -> Iterator[Expr]:
        return iter(self.pair)
