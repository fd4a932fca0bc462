"""Wrappers that choose some of a kernel's arguments: by timing (`autotune`) or by rule (`heuristics`)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.backends.base import LaunchRecord
from tilewright.buffers import describe, is_array, is_torch_tensor
from tilewright.errors import CompileError, LaunchError
from tilewright.runtime import context, trials
from tilewright.runtime.arguments import constant_key, placeholders
from tilewright.runtime.kernel import CompiledKernel, Kernel
from tilewright.runtime.pointers import is_pointer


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
        with context.recording(context.warming_up):
            return self.prepare(grid, *placeholders(args, kwargs))[0]

    def target_for(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        array = next(filter(is_array, (*args, *kwargs.values())), None)
        return context.choose_target("cpu" if array is None else describe(array).device)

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
    ) -> None:
        super().__init__(fn)
        self.configs, self.keys = list(configs) or [Config({})], key
        self.prune, self.reset_to_zero = prune, reset_to_zero
        self.best_config: Any = None
        self.cache: dict[Any, Any] = {}

    def completed(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = self._given(args, kwargs)
        dtypes = [getattr(value, "dtype", None) for value in given.values() if is_array(value)]
        key = (
            self.target_for(args, kwargs),
            *dtypes,
            *(constant_key(given[k]) for k in self.keys if k in given),
        )

        def attempt(config: Any, run: trials.Run) -> None:
            if config.pre_hook:  # it may shape an argument, so it comes before the compile
                config.pre_hook(given | config.all_kwargs())
            # A configuration that overflows on-chip memory is refused before any code is made for it.
            run(*self.fn.prepare(grid, args, {"fit": False} | kwargs | config.all_kwargs()))

        is_recorded = context.recorder.get() is not None  # then nothing may run yet
        if trials.policy.choice == "all" and len(self.configs) > 1 and not is_recorded:
            trials.compare_all(self._candidates(args, kwargs), attempt, given)
        if (config := self.cache.get(key)) is None:
            config, *others = candidates = self._candidates(args, kwargs)
            if others and context.has_arguments():
                config = _best(candidates, attempt)
            if not is_recorded:
                self.cache[key] = config
                for name in self.reset_to_zero if len(self.configs) > 1 else ():
                    zero(given.get(name))
        self.best_config = config
        if config.pre_hook:
            config.pre_hook(given | config.all_kwargs())
        return kwargs | config.all_kwargs()

    def _candidates(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        configs = self.prune(self.configs, self._given(args, {}), **kwargs) if self.prune else self.configs
        if not configs:
            raise LaunchError(f"early_config_prune left {self.name} no configuration")
        if clash := sorted(self._given(args, kwargs).keys() & configs[0].kwargs.keys()):
            raise LaunchError(
                f"'{clash[0]}' is chosen by autotune, so the launch of {self.name} cannot give it"
            )
        return configs


def _best(configs: Sequence[Any], attempt: trials.Attempt) -> Any:
    contest = trials.Contest()
    scores = [contest.score(config, attempt) for config in configs]
    if contest.failure and min(scores) == math.inf:
        raise contest.failure
    return configs[scores.index(min(scores))]


def zero(array: Any) -> None:
    """An optional argument may be None."""
    array = getattr(array, "base", array) if is_pointer(array) else array  # as `triton.reinterpret` makes
    if is_torch_tensor(array):
        array.detach().zero_()
    elif array is not None:
        array[...] = 0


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
