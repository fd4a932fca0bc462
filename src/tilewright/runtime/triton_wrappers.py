"""Runs Triton's own autotune and heuristics wrappers over our kernels. Only their trials are ours."""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from tilewright.buffers import is_torch_tensor
from tilewright.errors import CompileError, LaunchError
from tilewright.runtime import context, trials
from tilewright.runtime.arguments import OPTIONS
from tilewright.runtime.context import trial
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.triton_errors import also
from tilewright.runtime.tuning import Wrapper, zero

_launching: ContextVar[Any] = ContextVar("tilewright_tuner", default=None)
_target: ContextVar[str | None] = ContextVar("tilewright_tuned_target", default=None)
_contests: weakref.WeakKeyDictionary[Any, trials.Contest] = weakref.WeakKeyDictionary()
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def own_options(jitted: Any, kernel: Kernel, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's keywords, without the options that only Triton's compiler has a use for."""
    if kwargs.get("ir_override"):
        raise LaunchError(f"{kernel.name} is compiled from its source, so it cannot take an ir_override")
    warps = kwargs.get("num_warps")
    if isinstance(warps, int) and (warps < 1 or warps & (warps - 1)):
        raise also(LaunchError(f"num_warps must be a power of 2, not {warps}"), AssertionError)
    kept = {
        k: v for k, v in kwargs.items() if k in kernel.parameters.parameters or k not in _foreign_options()
    }
    knobs, implied = sys.modules["triton"].knobs, {}
    if kwargs.get("debug", getattr(jitted, "debug", None)) or knobs.runtime.debug:
        implied["debug"] = True
    is_unfused = kwargs.get("enable_fp_fusion") is None and not knobs.language.default_fp_fusion
    if is_unfused or getattr(knobs.language, "force_disable_fp_fusion", False):
        implied["enable_fp_fusion"] = False
    return kept | {name: value for name, value in implied.items() if name not in kernel.parameters.parameters}


@functools.cache
def _foreign_options() -> frozenset[str]:
    from triton.backends import backends

    modules = (sys.modules[x.compiler.__module__] for x in backends.values())
    classes = (x for module in modules for name, x in vars(module).items() if name.endswith("Options"))
    fields = (field for x in classes if dataclasses.is_dataclass(x) for field in dataclasses.fields(x))
    return frozenset(field.name for field in fields) - OPTIONS


class _Resettable:
    """What Triton's default hooks ask of a tensor, for None and for other arrays. Trials restore by themselves."""

    def __init__(self, array: Any) -> None:
        self.zero_ = functools.partial(zero, array)
        self.clone = self.copy_ = lambda *_: None


def tuner_overrides(tuner_class: type, is_ours: Callable[[Any], bool]) -> dict[str, Any]:
    """Attributes for Triton's `Autotuner`, or for a subclass. They leave alone the tuners that are not ours."""
    names = ("run", "prune_configs", "_bench", "do_bench", "check_disk_cache")
    theirs = {name: getattr(tuner_class, name) for name in names}

    def attempt(self: Any, args: Any, kwargs: Mapping[str, Any], config: Any, run: trials.Run) -> None:
        token = trial.set(run)
        try:
            theirs["_bench"](self, *args, config=config, **kwargs)
        finally:
            trial.reset(token)

    def compare(self: Any, configs: list[Any], kwargs: Mapping[str, Any]) -> None:
        tries = functools.partial(attempt, self, tuple(self.nargs.values()), kwargs)
        trials.compare_all(configs, tries, self.nargs | kwargs)

    def is_launch(kwargs: Mapping[str, Any]) -> bool:
        return not kwargs.get("warmup", True) and not context.recorder.get() and not trial.get()

    def compares(self: Any, kwargs: Mapping[str, Any]) -> bool:
        return trials.policy.choice == "all" and is_launch(kwargs) and len(self.configs) > 1

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _launching.get() is self or not is_ours(self):
            return theirs["run"](self, *args, **kwargs)
        token = _launching.set(self)
        try:
            with _locks.setdefault(self, threading.RLock()):  # Triton keeps a launch's arguments in the tuner
                if compares(self, kwargs):
                    self.nargs = dict(zip(self.arg_names, args))
                    compare(self, self.prune_configs(kwargs), kwargs)
                return theirs["run"](self, *args, **kwargs)
        except CompileError as error:
            # With none left, Triton launches the first. That one may only have ruled itself out by an assertion.
            cause = getattr(_contests.pop(self, None), "failure", None)
            raise cause or error from (cause or error).__cause__
        finally:
            _launching.reset(token)

    def prune_configs(self: Any, kwargs: dict[str, Any]) -> Any:
        configs = theirs["prune_configs"](self, kwargs)
        _contests.pop(self, None)  # each tuning starts here
        if (
            _launching.get() is not self and is_ours(self) and compares(self, kwargs)
        ):  # a subclass's own `run`
            compare(self, configs, kwargs)
        return configs

    def bench(self: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        if not is_ours(self) or trial.get():
            return theirs["_bench"](self, *args, config=config, **kwargs)
        contest, tries = (
            _contests.setdefault(self, trials.Contest()),
            functools.partial(attempt, self, args, kwargs),
        )
        was_decided, score = contest.is_decided, contest.score(config, tries)
        if trials.policy.note and contest.is_decided and not was_decided and is_launch(kwargs):
            trials.note_unrestored(config, tries, self.nargs | kwargs)
        return [score] * 3

    def do_bench(self: Any) -> Any:
        if is_ours(self):
            return lambda call, **_: call() or [0.0] * 3
        return vars(self).get("do_bench") or theirs["do_bench"].__get__(self, tuner_class)

    def hook(name: str) -> property:
        def get(self: Any) -> Any:
            if not is_ours(self) or getattr(self, f"user_defined_{name}"):
                return vars(self)[name]
            return lambda given, *more, **options: vars(self)[name](
                _resettable(self, given), *more, **options
            )

        return property(get, _setter(name))

    def check_disk_cache(self: Any, key: Any, configs: Any, tune: Callable[[], None]) -> bool:
        """Our choices must not be kept for a GPU."""
        if not is_ours(self):
            return bool(theirs["check_disk_cache"](self, key, configs, tune))
        tune()
        return False

    return {
        **{"run": run, "prune_configs": prune_configs, "_bench": bench, "check_disk_cache": check_disk_cache},
        **{
            "do_bench": property(do_bench, _setter("do_bench")),
            "pre_hook": hook("pre_hook"),
            "post_hook": hook("post_hook"),
        },
    }


def _setter(name: str) -> Callable[[Any, Any], None]:
    return lambda self, value: vars(self).update({name: value})


def _resettable(tuner: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    is_recorded = context.recorder.get() or given.get("warmup")  # then nothing may be written yet
    return dict(given) | {
        name: _Resettable(None if is_recorded else given.get(name))
        for name in (*tuner.reset_to_zero, *tuner.restore_value)
        if is_recorded or not is_torch_tensor(given.get(name))
    }


class Adopted(Wrapper):
    """One of Triton's kernels under its wrappers, for `tw.jit`. They decide the arguments, and we launch."""

    def __init__(self, original: Any, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.original = original
        self._outermost = self._view(original)

    def __getattr__(self, name: str) -> Any:
        if name == "_outermost":
            raise AttributeError(name)
        return (
            getattr(self._outermost, name, None) if name == "best_config" else getattr(self._outermost, name)
        )

    @property
    def configs(self) -> Any:
        return self.original.configs

    @configs.setter
    def configs(self, configs: Any) -> None:
        self.original.configs = configs

    def _view(self, theirs: Any) -> Any:
        """An object with the same state, so that later changes show, but whose `fn` leads to us."""
        if not hasattr(theirs, "values") and not hasattr(theirs, "configs"):
            return _Arguments(theirs, self.kernel)
        inner, caches = self._view(theirs.fn), dict[str | None, dict[Any, Any]]()
        members = {"fn": property(lambda _: inner)}
        if hasattr(theirs, "configs"):
            members |= tuner_overrides(type(theirs), lambda _: True)
            # A choice holds for one target. One that was made while recording was not timed.
            members["cache"] = property(lambda _: caches.setdefault(_target.get(), {}))
        view: Any = object.__new__(type(type(theirs).__name__, (type(theirs),), members))
        view.__dict__ = theirs.__dict__
        return view

    def completed(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        token = _target.set(None if context.recorder.get() else self.target_for(args, kwargs))
        try:
            return dict(self._outermost.run(*args, grid=grid, warmup=False, **kwargs))
        finally:
            _target.reset(token)


class _Arguments:
    """Stands for the jit function. It returns the keywords that reach it, instead of launching."""

    def __init__(self, jitted: Any, kernel: Kernel) -> None:
        self.jitted, self.kernel = jitted, kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self.jitted, name)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> dict[str, Any]:
        for hook in getattr(self.jitted, "pre_run_hooks", ()):
            hook(*args, **kwargs)
        kwargs = own_options(self.jitted, self.kernel, kwargs)
        if (run := trial.get()) and context.has_arguments():
            run(*self.kernel.prepare(grid, args, {"fit": False} | kwargs))
        return kwargs
