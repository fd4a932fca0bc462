"""CUDA graphs. A capture notes torch's ops and our launches, and a replay repeats them on the same memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.buffers import Buffer, describe
from tilewright.runtime import context, trials
from tilewright.testing import streams
from tilewright.testing.devices import CUDA, is_on_gpu
from tilewright.testing.dispatch import parameters_of

_captures: list[Graph] = []


def is_capturing() -> bool:
    return bool(_captures)


class Graph:
    """All runs while it is captured, since that gives the shapes. Then memory is put back, as if nothing had."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._steps: list[Callable[[], Any]] = []
        self._saved: set[tuple[int, int]] = set()
        self._capture = contextlib.ExitStack()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self.reset()
        _captures.append(self)
        self._capture.callback(_captures.remove, self)
        self._capture.enter_context(context.recording(self._launch))
        self._capture.enter_context(_Ops(self))

    def capture_end(self) -> None:
        self._capture.close()

    def replay(self) -> None:
        with torch.no_grad():
            for step in self._steps:
                step()

    def reset(self) -> None:
        self._steps, self._saved = [], set()

    def pool(self) -> tuple[int, int]:
        return 0, 1

    def _save(self, buffer: Buffer) -> None:
        if buffer.storage not in self._saved:
            self._saved.add(buffer.storage)
            self._capture.callback(trials.snapshot(buffer))

    def _launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiled, record = kernel.prepare(grid, args, kwargs)
        for buffer in (trials.written_by(compiled, record) or {}).values():
            self._save(buffer)
        self._steps.append(record.run)
        record.run()
        return compiled

    def _op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        parameters = parameters_of(op.name())
        given = dict(zip((p.name for p in parameters), args)) | kwargs
        for tensor in tree_leaves([given.get(p.name) for p in parameters if p.is_write]):
            if tensor is not None and tensor.numel():
                self._save(describe(tensor.as_strided((1,), (1,)).view(torch.uint8)))
        result = op(*args, **kwargs)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            kwargs = kwargs | {"device": CUDA} if "device" in kwargs else kwargs
            kept = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
            self._steps.append(functools.partial(_repeat, op, *kept))
        return result


def _repeat(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
        if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
            kept.copy_(new)


class _Ops(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_on_gpu((args, tuple((kwargs or {}).values()))):
            return self.graph._op(op, args, kwargs or {})
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def capturing(cuda_graph: Graph, pool: Any = None, stream: Any = None, **options: Any) -> Iterator[None]:
    with streams.using(stream):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
