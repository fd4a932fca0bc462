"""Wrappers that choose some of a kernel's arguments: by timing (`autotune`) or by rule (`heuristics`)."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.backends import get_target
from tilewright.backends.base import LaunchRecord
from tilewright.buffers import Buffer, describe, is_array, is_torch_tensor
from tilewright.errors import CompileError, LaunchError
from tilewright.runtime import context
from tilewright.runtime.arguments import constant_key, placeholders
from tilewright.runtime.kernel import CompiledKernel, Kernel

_TIMING_SECONDS = 0.02  # for each configuration


class Config:
    """Values for some constexprs, with launch options such as `num_warps`."""

    def __init__(
        self,
        kwargs: Mapping[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        self.kwargs, self.pre_hook = dict(kwargs), pre_hook
        self.num_warps, self.num_stages, self.num_ctas, self.maxnreg = (
            num_warps,
            num_stages,
            num_ctas,
            maxnreg,
        )

    def all_kwargs(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("num_warps", "num_stages", "num_ctas", "maxnreg")}
        return self.kwargs | {name: value for name, value in options.items() if value is not None}

    def __repr__(self) -> str:
        return f"Config({self.all_kwargs()})"


class Wrapper:
    """Adds keyword arguments to the launches of `fn`, which is a kernel or another wrapper."""

    def __init__(self, fn: Kernel | Wrapper) -> None:
        if not isinstance(fn, Kernel | Wrapper):
            raise CompileError(f"autotune and heuristics go above @tw.jit, but {fn!r} is no kernel")
        self.fn = fn
        self.kernel: Kernel = fn if isinstance(fn, Kernel) else fn.kernel
        self.source, self.name, self.arg_names = self.kernel.source, self.kernel.name, self.kernel.arg_names
        self.lower, self.compile = self.kernel.lower, self.kernel.compile

    def completed(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        return lambda *args, **kwargs: self.fn[grid](*args, **self.completed(grid, args, kwargs))

    def prepare(
        self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CompiledKernel, LaunchRecord]:
        return self.fn.prepare(grid, args, self.completed(grid, args, kwargs))

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> CompiledKernel:
        return self.prepare(grid, *placeholders(args, kwargs))[0]

    def _given(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.arg_names, args)), **kwargs}


class Heuristics(Wrapper):
    def __init__(self, fn: Kernel | Wrapper, values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> None:
        super().__init__(fn)
        self.values = values

    def completed(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        for name, rule in self.values.items():
            kwargs = kwargs | {name: rule(self._given(args, kwargs))}
        return kwargs


class Autotuner(Wrapper):
    def __init__(
        self,
        fn: Kernel | Wrapper,
        configs: Sequence[Any],
        key: Sequence[str],
        prune: Callable[..., Sequence[Any]] | None,
        reset_to_zero: Sequence[str],
        original: Any = None,
    ) -> None:
        super().__init__(fn)
        self.configs, self.keys = list(configs) or [Config({})], key
        self.prune, self.reset_to_zero = prune, reset_to_zero
        self.best_config: Any = None
        self.original = original  # Triton's autotuner, whose users read `best_config` there
        self.cache: dict[Any, Any] = {}

    def completed(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = self._given(args, kwargs)
        arrays = [value for value in given.values() if is_array(value)]
        target = context.choose_target(describe(arrays[0]).device if arrays else "cpu")
        dtypes = [getattr(array, "dtype", None) for array in arrays]
        key = (target, *dtypes, *(constant_key(given[name]) for name in self.keys if name in given))
        if (config := self.cache.get(key)) is None:
            candidates = self._candidates(target, args, kwargs)
            if context.recorder.get():  # nothing may run yet, so there is nothing to time
                config = candidates[0]
            else:
                config = self.cache[key] = self._fastest(candidates, grid, args, kwargs)
        self.best_config = config
        if self.original is not None:
            self.original.best_config = config
        if config.pre_hook:
            config.pre_hook(given | config.all_kwargs())
        return kwargs | config.all_kwargs()

    def _candidates(self, target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        configs = self.prune(self.configs, self._given(args, {}), **kwargs) if self.prune else self.configs
        if not configs:
            raise LaunchError(f"early_config_prune left {self.name} no configuration")
        if clash := sorted(self._given(args, kwargs).keys() & configs[0].kwargs.keys()):
            raise LaunchError(
                f"'{clash[0]}' is chosen by autotune, so the launch of {self.name} cannot give it"
            )
        if get_target(target).device == "cpu":  # warps and stages mean nothing here
            configs = list({repr(config.kwargs): config for config in configs}.values())
        return list(configs)

    def _fastest(self, configs: list[Any], grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, timings, failure = self._given(args, kwargs), {}, None
        for position, config in enumerate(configs):
            # A configuration that overflows on-chip memory is refused before any code is made for it.
            options = {"fit": False} if len(configs) > 1 else {}
            try:
                compiled, record = self.fn.prepare(grid, args, options | kwargs | config.all_kwargs())
                # What a trial writes through a table of pointers could not be restored.
                if len(configs) == 1 or compiled.runs_on != "hardware" or None in compiled.written:
                    return config
                hook = config.pre_hook and functools.partial(config.pre_hook, given | config.all_kwargs())
                timings[position] = _time_and_restore(compiled, record, hook)
            except CompileError as error:
                failure = failure or error
        if not timings:
            raise failure or AssertionError
        for name in self.reset_to_zero:
            given[name][...] = 0
        return configs[min(timings, key=timings.__getitem__)]


def _time_and_restore(
    compiled: CompiledKernel, record: LaunchRecord, before: Callable[[], None] | None
) -> float:
    """The median time of a launch. Tuning must not change a result, so what it writes is put back."""
    params = (p.name for p in record.executable.function.params)
    buffers = {name: a for name, a in zip(params, record.arguments) if isinstance(a, Buffer)}
    undo = [_snapshot(buffer) for name, buffer in buffers.items() if name in compiled.written]
    clock = _gpu_seconds if get_target(compiled.target).device == "cuda" else _host_seconds
    times: list[float] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(times) < 3 or (len(times) < 50 and time.perf_counter() < deadline):
        try:
            if before:
                before()
            times.append(clock(record))
        finally:
            for restore in undo:
                restore()
    return statistics.median(times)


def _snapshot(buffer: Buffer) -> Callable[[], Any]:
    """Saves an argument's whole storage, as a kernel may reach beyond the view that it is given."""
    if is_torch_tensor(buffer.owner):
        storage = buffer.owner.untyped_storage()
        return functools.partial(storage.copy_, storage.clone())
    if buffer.device != "cpu":
        raise LaunchError("tuning on a GPU needs torch tensors, to restore what its trial runs write")
    import ctypes

    low, high = buffer.storage
    return functools.partial(ctypes.memmove, low, ctypes.string_at(low, high - low), high - low)


def _host_seconds(record: LaunchRecord) -> float:
    start = time.perf_counter()
    record.run()
    return time.perf_counter() - start


def _gpu_seconds(record: LaunchRecord) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000)  # keeps the queue busy, so the host's launch time is not measured
    start.record()
    record.run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    cache_results: bool = False,
) -> Callable[[Any], Autotuner]:
    """Times each configuration once for each new value of the `key` arguments, and keeps the fastest.

    Whatever the trial runs write is restored, so `restore_value` is implied. Those after it are ignored.
    """
    prune = (prune_configs_by or {}).get("early_config_prune")
    return lambda fn: Autotuner(fn, configs, key, prune, reset_to_zero or ())


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[[Any], Heuristics]:
    """Computes each named argument from the others."""
    return lambda fn: Heuristics(fn, values)
