"""Checks the three arrays that describe a batch of requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ir import types
from tilewright.ops.arrays import Layout, to_host


def check_index_array(name: str, layout: Layout) -> None:
    if layout.dtype not in (types.i32, types.i64):
        raise TypeError(f"{name} must be int32 or int64, not {layout.dtype.long_name}")
    if len(layout.shape) != 1 or not layout.is_contiguous:
        raise ValueError(
            f"{name} must be one-dimensional and contiguous, "
            f"but its shape is {layout.shape} and its strides {layout.strides}"
        )


def count_requests(names: Sequence[str], layouts: Sequence[Layout]) -> int:
    """Takes the query indptr, the page indptr and the context lengths."""
    for name, layout in zip(names, layouts):
        check_index_array(name, layout)
    (requests,) = layouts[2].shape
    for name, layout in zip(names[:2], layouts):
        if layout.shape != (requests + 1,):
            raise ValueError(
                f"{name} has {layout.shape[0]} entries, but for {requests} requests it needs {requests + 1}"
            )
    return requests


def read_batch(names: Sequence[str], arrays: Sequence[Any], page_size: int) -> list[np.ndarray[Any, Any]]:
    """The three arrays on the host, once their contents are found to make sense."""
    qo_indptr, kv_indptr, context_lens = found = [to_host(x).astype(np.int64) for x in arrays]
    for name, values in zip(names, found):
        if (wrong := (values < 0) | (values > types.i32.highest)).any():
            at = wrong.argmax()
            raise ValueError(f"{name}[{at}] is {values[at]}, but must be from 0 to 2**31 - 1")
    queries, pages = qo_indptr[1:] - qo_indptr[:-1], kv_indptr[1:] - kv_indptr[:-1]
    for name, indptr, steps in zip(names, found, (queries, pages)):
        if (falls := steps < 0).any():
            at = falls.argmax()
            raise ValueError(f"{name} falls from {indptr[at]} to {indptr[at + 1]} at request {at}")
    if (short := (context_lens > pages * page_size) & (queries > 0)).any():
        at = short.argmax()
        raise ValueError(
            f"request {at} has too few pages: its context is {context_lens[at]} tokens, "
            f"but {names[1]} gives it {pages[at]} pages of {page_size}"
        )
    return found
