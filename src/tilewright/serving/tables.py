"""A step's numbers, in one buffer on the device, so that each way takes one copy."""

from __future__ import annotations

import itertools
import struct
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

import tilewright as tw
import tilewright.language as tl

_BLOCK = 256


@tw.jit(do_not_specialize=["start", "end"])
def _copy_span(here: Any, there: Any, start: Any, end: Any, is_upload: Any, BLOCK: tl.constexpr) -> None:
    """A GPU reaches pinned memory by its address. It starts a kernel 4 µs sooner than its engine for copies."""
    at, here = start + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), here.to(tl.pointer_type(tl.int32))
    if is_upload:
        tl.store(there + at, tl.load(here + at, at < end), at < end)
    else:
        tl.store(here + at, tl.load(there + at, at < end), at < end)


class Tables:
    """Columns of 32-bit numbers, in this order. The host has two copies, as a step is filled in while the last runs."""

    def __init__(self, sizes: Mapping[str, int], device: torch.device, floats: Collection[str] = ()) -> None:
        # Aligned starts keep every view in one class of kernel variant.
        *starts, total = itertools.accumulate((-(-size // 16) * 16 for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts))
        self._there = there = torch.empty(total, dtype=torch.int32, device=device)

        def columns(whole: torch.Tensor) -> dict[str, torch.Tensor]:
            found = {name: whole[start : start + sizes[name]] for name, start in self._starts.items()}
            return found | {name: found[name].view(torch.float32) for name in floats}

        def copy() -> tuple[Any, dict[str, Any]]:
            here = torch.zeros(total, dtype=torch.int32, pin_memory=device.type == "cuda")
            there.copy_(here, non_blocking=True)  # torch now reuses this memory only when the stream is done
            where = here if device.type == "cpu" else here.data_ptr()
            return where, {name: column.numpy().data for name, column in columns(here).items()}

        self.device = columns(there)
        self._copies = itertools.cycle([copy(), copy()])
        self._here, self.host = next(self._copies)

    def upload(self, contents: Mapping[str, Sequence[Any]]) -> None:
        """Sends all from the first of these columns to the last. None between that the step needs may be left out."""
        self._here, self.host = next(self._copies)
        for name, values in contents.items():
            column = self.host[name]
            if isinstance(values, array):
                column[: len(values)] = values
            else:  # several times as fast as NumPy's or an array's conversion
                struct.pack_into(f"{len(values)}{column.format}", column, 0, *values)
        last = max(contents, key=self._starts.__getitem__)
        start, end = min(map(self._starts.__getitem__, contents)), self._starts[last] + len(contents[last])
        self._copy(start, end, is_upload=True)

    def download(self, first: str, last: str, count: int) -> dict[str, Any]:
        """Asks for these columns, with `count` entries of the last. They are there when the stream has got so far."""
        self._copy(self._starts[first], self._starts[last] + count, is_upload=False)
        return self.host

    def _copy(self, start: int, end: int, is_upload: bool) -> None:
        _copy_span[(tw.cdiv(end - start, _BLOCK),)](self._here, self._there, start, end, is_upload, _BLOCK)
