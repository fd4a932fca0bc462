"""The processes that share one model, through torch.distributed."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
import torch.distributed as dist

import tilewright as tw
from tilewright.serving.errors import ModelError


class Ranks:
    """`group` is False for this process alone, True for the default group, or a process group."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = None if isinstance(group, bool) else group, device
        if group is True and not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ModelError("tensor_parallel needs torchrun, or an initialised process group")
            dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
        self.index = dist.get_rank(self._group) if group else 0
        self.count = dist.get_world_size(self._group) if group else 1

    def add_up(self, x: torch.Tensor) -> None:
        if self.count > 1:
            collective = functools.partial(dist.all_reduce, x, group=self._group)
            tw.host_task(collective, writes=[x], args=(), name="all_reduce", exclusive=True)

    def agree(self, numbers: list[int]) -> list[int]:
        """The first rank's choice. Were the ranks to part ways, a later collective would hang."""
        if self.count == 1:
            return numbers
        shared = torch.tensor(numbers, device=self._device)
        dist.broadcast(shared, group=self._group, group_src=0)
        return shared.tolist()
