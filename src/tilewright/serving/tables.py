"""A step's numbers, in one buffer on the device, so that each way takes one copy."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import torch


class Tables:
    """Columns of 32-bit numbers, in this order. The host has two copies, as a step is filled in while the last runs."""

    def __init__(self, sizes: Mapping[str, int], device: torch.device, floats: Collection[str] = ()) -> None:
        # Aligned starts keep every view in one class of kernel variant.
        *starts, total = itertools.accumulate((-(-size // 16) * 16 for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts))
        self._device = torch.zeros(total, dtype=torch.int32, device=device)

        def columns(whole: torch.Tensor) -> dict[str, torch.Tensor]:
            found = {name: whole[start : start + sizes[name]] for name, start in self._starts.items()}
            return found | {name: found[name].view(torch.float32) for name in floats}

        def copy() -> tuple[torch.Tensor, dict[str, Any]]:
            whole = torch.zeros(total, dtype=torch.int32, pin_memory=device.type == "cuda")
            return whole, {name: column.numpy() for name, column in columns(whole).items()}

        self.device = columns(self._device)
        self._copies = itertools.cycle([copy(), copy()])
        self._whole, self.host = next(self._copies)

    def upload(self, contents: Mapping[str, Any]) -> None:
        """Sends the columns up to the last of these, which must leave none out that the step needs."""
        self._whole, self.host = next(self._copies)
        for name, values in contents.items():
            self.host[name][: len(values)] = values
        end = max(self._starts[name] + len(values) for name, values in contents.items())
        self._device[:end].copy_(self._whole[:end], non_blocking=True)

    def download(self, first: str, last: str, count: int) -> dict[str, Any]:
        """Asks for these columns, with `count` entries of the last. They are there when the stream has got so far."""
        span = slice(self._starts[first], self._starts[last] + count)
        self._whole[span].copy_(self._device[span], non_blocking=True)
        return self.host
