"""Arrays that a loop variable can index."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.buffers import Buffer, describe, is_array
from tilewright.callsite import calling_line
from tilewright.errors import BindingError, Error
from tilewright.ir import ScalarType
from tilewright.workloads.axes import checked_size
from tilewright.workloads.dtypes import DType, Location
from tilewright.workloads.expressions import (
    CURRENT,
    Expr,
    Known,
    Scope,
    Source,
    UnboundSymbol,
    integer,
    sources_in,
    whole,
)
from tilewright.workloads.regions import Region
from tilewright.workloads.series import Number, Series, Shape, lowest, settled, value_at

Subscript = tuple[Any, ...]  # an index or a slice for each leading axis
Label = Callable[[Shape], str]  # names the task at an index


def _checked_data(dtype: ScalarType, rank: int, data: Any) -> Buffer:
    if not is_array(data):
        raise BindingError(f"a Tensor wraps an array, not a {type(data).__name__}", calling_line())
    array = describe(data)
    if array.dtype is not dtype or len(array.shape) != rank:
        problem = f"the Tensor has {rank} axes of {dtype}, but the array is {array.shape} of {array.dtype}"
        raise BindingError(
            f"{'shape' if array.dtype is dtype else 'dtype'} mismatch: {problem}", calling_line()
        )
    return array


class Storage(Source):
    """A tensor's data, described as a Buffer; None until a tensor without data is first used."""

    is_scratch = is_viewed = False

    def __init__(self, array: Buffer | None, shape: Shape, dtype: ScalarType) -> None:
        super().__init__(array, functools.partial(_checked_data, dtype, len(shape)))
        self.shape, self.dtype = shape, dtype

    def allocate(self, device: str) -> None:
        if self.value is None and device == "cpu":
            self.set(np.zeros(self.shape, self.dtype.numpy))
        elif self.value is None:
            import torch

            self.set(torch.zeros(self.shape, dtype=getattr(torch, self.dtype.array_name), device=device))


class Tensor:
    """Wraps a NumPy array or a torch tensor without copying it. Without data, it starts as zeros."""

    def __init__(
        self,
        data: Any = None,
        shape: Sequence[int] | None = None,
        dtype: DType | None = None,
        location: Location = Location.Global,
        *,
        name: str | None = None,
    ) -> None:
        loc = calling_line()
        if not isinstance(dtype, DType | None) or location not in (Location.Global, Location.L2):
            raise BindingError("a Tensor takes a DType, and lives in Location.Global or L2", loc)
        extents = None if shape is None else tuple(checked_size(extent) for extent in shape)
        if data is not None and is_array(data):
            array = describe(data)
            self.storage = Storage(array, array.shape, dtype.element if dtype else array.dtype)
            self.storage.check(array)
            if extents not in (None, array.shape):
                raise BindingError(
                    f"shape mismatch: the Tensor is {extents}, but the array is {array.shape}", loc
                )
        elif data is None and extents is not None and dtype is not None:
            self.storage = Storage(None, extents, dtype.element)
        else:
            raise BindingError("a Tensor needs an array, or None with a shape and a dtype", loc)
        self.storage.name = name
        self.location = location
        self.subscripts: tuple[Subscript, ...] = ()
        self.ndim = len(self.storage.shape)

    @property
    def dtype(self) -> Any:
        """A DType, or the language's dtype where DType has none."""
        return next((dtype for dtype in DType if dtype.element is self.storage.dtype), self.storage.dtype)

    @property
    def data(self) -> Any:
        """The array, or a view of it. Assigning another array rebinds the tensor in every program."""
        self.as_buffer()
        return self.array_at(CURRENT)

    @data.setter
    def data(self, data: Any) -> None:
        if self.subscripts:
            raise BindingError("only a whole Tensor can be rebound, not a view of it", calling_line())
        self.storage.set(data)

    @property
    def shape(self) -> tuple[Any, ...]:
        """An extent that differs between tasks is a symbolic integer."""
        extents = list(self.storage.value.shape if self.storage.value else self.storage.shape)
        for subscript in self.subscripts:
            kept = [_span(part, n)[1] for part, n in zip(subscript, extents) if isinstance(part, slice)]
            extents[: len(subscript)] = kept
        return tuple(map(_plain, extents))

    def nbytes(self) -> int:
        return math.prod(self.shape) * self.storage.dtype.itemsize

    def slice(self, start: Any, end: Any) -> Tensor:
        """The view [start:end] of the first axis."""
        return self[start:end]

    def __getitem__(self, key: Any) -> Tensor:
        parts = list(key) if isinstance(key, tuple) else [key]
        dots = next((k for k, part in enumerate(parts) if part is Ellipsis), None)
        if dots is not None:
            parts[dots : dots + 1] = [slice(None)] * (self.ndim - len(parts) + 1)
        if len(parts) > self.ndim:
            raise BindingError(f"{len(parts)} indices for a view with {self.ndim} axes", calling_line())
        view = object.__new__(Tensor)
        view.storage, view.location = self.storage, self.location
        view.subscripts = (*self.subscripts, tuple(map(_checked_part, parts)))
        view.ndim = self.ndim - sum(not isinstance(part, slice) for part in parts)
        return view

    __iter__ = None  # no index raises IndexError, so iterating by index would never end

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    def as_buffer(self) -> Buffer:
        """The view outside any workload."""
        self.storage.allocate("cpu")
        return self._view()

    def scratch_view(self) -> Buffer | None:
        """The view, if it is of a scratch tensor. That gets no memory by this, and can no longer be rebound."""
        if not self.storage.is_scratch:
            return None
        self.storage.is_viewed = True
        return self._view()

    def _view(self) -> Buffer:
        try:
            return self.region(CURRENT, lambda index: "the view").at(())
        except Error as error:
            error.loc = error.loc or calling_line()
            raise

    def region(self, scope: Scope, label: Label) -> Region:
        """Raises if any task's view leaves the array: nothing is clipped."""
        array = scope.read(self.storage)
        address, shape, strides = array.address, array.shape, array.strides
        for subscript in self.subscripts:
            kept: list[tuple[Number, int]] = []
            for axis, (part, extent, stride) in enumerate(zip(subscript, shape, strides)):
                start, count, stop = (whole(scope(x), "an index") for x in _span(part, extent, scope))
                for slack in () if 0 in scope.shape else (start, stop - start, extent - stop):
                    least, index = lowest(slack)
                    if least < 0:
                        first, end, size = (value_at(x, index) for x in (start, stop, extent))
                        asked = f"{first}:{end}" if isinstance(part, slice) else first
                        raise BindingError(
                            f"out of range: {label(index)} takes [{asked}] on axis {axis}, "
                            f"whose extent is {size}"
                        )
                address = address + start * (stride * array.dtype.itemsize)
                if isinstance(part, slice):
                    kept.append((settled(count), stride * part.step))
            shape = (*(n for n, _ in kept), *shape[len(subscript) :])
            strides = (*(s for _, s in kept), *strides[len(subscript) :])
        return Region(array, address, shape, strides)

    def at(self, scope: Scope) -> Tensor:
        """The view that one task has, without loop variables."""
        view = copy.copy(self)
        view.subscripts = tuple(
            tuple(
                slice(scope(p.start), scope(p.stop), p.step) if isinstance(p, slice) else scope(p)
                for p in parts
            )
            for parts in self.subscripts
        )
        return view

    def array_at(self, scope: Scope) -> Any:
        """One task's view as an array of the wrapped kind."""
        array = scope.read(self.storage).owner
        for subscript in self.at(scope).subscripts:
            array = array[(*subscript, ...)]
        return array

    def sources(self) -> Iterator[Source]:
        yield self.storage
        for part in itertools.chain(*self.subscripts):
            for end in (part.start, part.stop) if isinstance(part, slice) else (part,):
                yield from sources_in(end)


def _checked_part(part: Any) -> Any:
    if not isinstance(part, slice):
        return integer(part, "an index")
    if part.step is not None and not (isinstance(part.step, int) and part.step > 0):
        raise BindingError("a slice's step must be a positive integer", calling_line())
    start, stop = (None if end is None else integer(end, "a slice's end") for end in (part.start, part.stop))
    return slice(start, stop, part.step or 1)


def _span(part: Any, extent: Any, scope: Scope | None = None) -> tuple[Any, Any, Any]:
    """Where an index or a slice starts, how many entries it takes, and where it stops.

    A negative constant counts from the end. A negative variable is a mistake, and stays out of range.
    """

    def position(end: Any, default: Any) -> Any:
        if isinstance(end, Expr):
            return whole(scope(end), "an index") if scope else end
        return default if end is None else end + extent if end < 0 else end

    if not isinstance(part, slice):
        start = position(part, None)
        return start, 1, start + 1
    start, stop = position(part.start, 0), position(part.stop, extent)
    count = stop - start
    if part.step > 1:
        count = ((Known(count) if isinstance(count, Series) else count) + part.step - 1) // part.step
    return start, count, stop


class _AnyCounters(dict[Any, Series]):
    """Gives each counter an axis of its own, so that those which cancel out can be seen to."""

    shape = (1,) * 16

    def __contains__(self, counter: Any) -> bool:
        return True

    def __missing__(self, counter: Any) -> Series:
        return self.setdefault(counter, Series.counter(self.shape, len(self)))


def _plain(extent: Any) -> Any:
    """An extent as an int if it is the same for every task and binding."""

    def refuse(source: Source) -> Any:
        raise UnboundSymbol("")

    try:
        value = Scope(refuse, _AnyCounters.shape, _AnyCounters())(extent)
    except UnboundSymbol:
        return extent
    return extent if isinstance(value, Series) else value
