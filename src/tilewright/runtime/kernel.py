"""Kernels and their compiled variants."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from tilewright.analysis.footprint import footprint_of
from tilewright.backends import get_target
from tilewright.backends.base import Executable, LaunchRecord, NativeEntry
from tilewright.buffers import Buffer
from tilewright.errors import CompileError, Error, LaunchError, recursion_reported, warn
from tilewright.frontend import Guard, KernelSource, Lowered, adopt, lower, writes_through_const
from tilewright.ir import ElementType, Function, PointerType, ScalarType, format_function
from tilewright.ir.types import parse_type
from tilewright.language.context import Setting
from tilewright.passes import dumps, run_passes
from tilewright.passes.simplify import simplify
from tilewright.passes.widen import widen_offsets
from tilewright.runtime import context, native, watching
from tilewright.runtime.arguments import (
    OPTIONS,
    Policy,
    Specialization,
    check_options,
    check_writable,
    constant_key,
    placeholders,
    resolve_grid,
    specialize,
)
from tilewright.runtime.compiler import compile_function
from tilewright.runtime.forking import pause_openmp
from tilewright.runtime.triton_compiler import TritonLaunch, triton_target

if TYPE_CHECKING:
    from tilewright.onchip.report import MemoryReport

Signature = Mapping[str, Any]  # a type, or its name such as "*fp32", for each run-time parameter

_kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()


class Launchable:
    """`launchable[grid](*arguments)`. What is written here is the meaning; `native` remembers its outcomes."""

    name: str
    parameters: inspect.Signature
    policy: Policy
    bound: Mapping[str, Any] = {}  # the arguments that a launch no longer gives

    def variant_for(
        self, values: dict[str, Any], options: dict[str, Any]
    ) -> tuple[CompiledKernel, Specialization]:
        raise NotImplementedError

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        return MethodType(self._launcher, () if grid is None else grid)

    def _launcher(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Serves until a launch has a native entry; the native launcher then takes its place."""
        if installed := vars(self).get("_launcher"):  # the caller kept `kernel[grid]` from before
            return installed(grid, *args, **kwargs)
        return self.launch(grid, args, kwargs, lambda *_: native.install(self))

    def launch(
        self,
        grid: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        remember: Callable[[CompiledKernel, NativeEntry], None] | None = None,
    ) -> Any:
        if hook := context.recorder.get():
            return hook(self, grid, args, kwargs)
        compiled, record = self.prepare(grid, args, kwargs)
        for note in compiled.warnings:
            warn(note.message, note.source)
        record.run()
        device = next((a.device for a in record.arguments if isinstance(a, Buffer)), None)
        if (
            remember
            and device
            and not compiled.warnings
            and (entry := record.executable.native_entry(device))
        ):
            remember(compiled, entry)
        return compiled

    def bind(self, grid: Any, /, *args: Any, **kwargs: Any) -> LaunchRecord:
        """Checks and compiles a launch without running it."""
        return self.prepare(grid, args, kwargs)[1]

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A launch's arguments by name, without its options."""
        known = self.parameters.parameters
        try:
            bound = self.parameters.bind(
                *args, **{k: v for k, v in kwargs.items() if k in known or k not in OPTIONS}
            )
        except TypeError as error:
            raise LaunchError(f"{self.name}({', '.join(known)}): {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def prepare(
        self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CompiledKernel, LaunchRecord]:
        values = self.named(args, kwargs)
        extents = resolve_grid(grid, values)
        options = {
            name: adopt(value) for name, value in kwargs.items() if name in OPTIONS and value is not None
        }
        compiled, seen = self.variant_for(values, options)
        for name, buffer in seen.buffers.items():
            if name in compiled.written:
                check_writable(self.name, name, buffer)
        return compiled, LaunchRecord(compiled.watched or compiled.executable, extents, tuple(seen.arguments))


class Kernel(Launchable):
    """A jit function: launch it as `kernel[grid](...)`, or call it from another one."""

    def __init__(
        self,
        source: KernelSource,
        do_not_specialize: Collection[str | int] = (),
        do_not_specialize_on_alignment: Collection[str | int] = (),
    ) -> None:
        self.source, self.fn, self.name = source, source.fn, source.name
        self.__name__, self.__doc__, self.__module__ = source.name, source.fn.__doc__, source.fn.__module__
        self.parameters = source.signature
        self.arg_names = list(self.parameters.parameters)
        unspecialized, unaligned = (
            frozenset(name for k, name in enumerate(self.arg_names) if name in given or k in given)
            for given in (do_not_specialize, do_not_specialize_on_alignment)
        )
        self.policy = Policy(source.constexpr_names, source.declared_types, unspecialized, unaligned)
        self._variants: dict[Any, CompiledKernel] = {}
        self._compiling = threading.RLock()
        _kernels.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise LaunchError(f"{self.name} is a kernel: launch it as {self.name}[grid](...)")

    def __repr__(self) -> str:
        return f"<kernel {self.name} at {self.source.loc}>"

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> CompiledKernel:
        """Compiles what this launch would run. A torch dtype may stand for an array of it."""
        return self.prepare(grid, *placeholders(args, kwargs))[0]

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """A launch or a warm-up as Triton's wrappers spell it."""
        if warmup:
            return self.warmup(*args, grid=grid, **kwargs)
        if attempt := context.trial.get():
            return context.has_arguments() and attempt(*self.prepare(grid, args, {"fit": False} | kwargs))
        return self[grid](*args, **kwargs)

    def lower(
        self, signature: Signature, constexprs: Mapping[str, Any] | None = None, target: str | None = None
    ) -> Function:
        """The simplified IR, assuming nothing about the run-time arguments but their types.

        With no `target`, it has only operations that every target has.
        """
        setting = Setting(get_target(target)) if target else None
        return self._lower(self._declared(signature, constexprs or {}), setting).function

    def compile(
        self, target: str, signature: Signature, constexprs: Mapping[str, Any] | None = None, **options: Any
    ) -> CompiledKernel:
        """Compiles for a target with no arguments at hand. `signature` gives types, such as {"x": "*fp32"}."""
        check_options(options)
        return self.variant(self._declared(signature, constexprs or {}), target, options, declared=True)

    def variant_for(
        self, values: dict[str, Any], options: dict[str, Any]
    ) -> tuple[CompiledKernel, Specialization]:
        seen = specialize(values, self.policy)
        return self.variant(seen, None, options), seen

    def variant(
        self, seen: Specialization, target: str | None, options: dict[str, Any], declared: bool = False
    ) -> CompiledKernel:
        target = context.target_for(target, seen.device)
        is_watched = watching.applies_to(record := get_target(target))
        chosen = ((name, constant_key(options[name])) for name in sorted(options))
        key = (seen.key, target, declared, is_watched, *chosen)
        with self._compiling:
            found = self._variants.get(key)
            if found is None or not all(guard.holds() for guard in found.guards):
                with dumps.dumping(f"{self.name}-{target}"):
                    lowered, watched = self._lower(seen, Setting(record, options, is_watched)), None
                    if is_watched:
                        watched = watching.watched(lowered.function, target, options)
                        lowered = replace(lowered, function=watching.unwatched(lowered.function))
                    executable = compile_function(lowered.function, target, options)
                found = CompiledKernel(self, seen, target, options, declared, lowered, executable, watched)
                self._variants[key] = found
        return found

    def _lower(self, seen: Specialization, setting: Setting | None = None) -> Lowered:
        lowered = lower(self.source, seen.signature, seen.constants, seen.aligned, setting)
        dumps.write_ir("front_end", lowered.function)
        # Widening comes first, since folding would wrap products of constants.
        passes = (widen_offsets, simplify) if seen.wide else (simplify,)
        with recursion_reported(self.source.loc):
            return replace(lowered, function=run_passes(lowered.function, *passes))

    def _declared(self, signature: Signature, constexprs: Mapping[str, Any]) -> Specialization:
        if not isinstance(signature, Mapping) or not isinstance(constexprs, Mapping):
            message = "signature and constexprs must be dicts by parameter name, such as {'x': '*fp32'}"
            raise CompileError(message, self.source.loc)
        if unknown := sorted({*signature, *constexprs} - set(self.arg_names)):
            message = f"{self.name} has no parameter '{unknown[0]}'; it has {', '.join(self.arg_names)}"
            raise CompileError(message, self.source.loc)
        seen, missing = Specialization(), []
        for name, parameter in self.parameters.parameters.items():
            is_constexpr = name in self.policy.constexprs or signature.get(name) == "constexpr"
            if name in constexprs:
                seen.constants[name] = adopt(constexprs[name])
            elif not is_constexpr and (dtype := signature.get(name, self.policy.declared.get(name))):
                seen.signature[name] = _element_type(dtype)
            elif parameter.default is not parameter.empty:
                seen.constants[name] = adopt(parameter.default)
            else:
                missing.append(f"a value for {name}" if is_constexpr else f"a type for {name}")
        if missing:
            raise CompileError(f"compiling {self.name} needs {', '.join(missing)}", self.source.loc)
        return seen


def _element_type(given: Any) -> ElementType:
    dtype = adopt(given)
    return dtype if isinstance(dtype, ScalarType | PointerType) else parse_type(str(given))


class CompiledKernel(Launchable):
    """One variant. Launch it with the arguments that are not constexprs, which are already bound."""

    def __init__(
        self,
        kernel: Kernel,
        seen: Specialization,
        target: str,
        options: dict[str, Any],
        declared: bool,
        lowered: Lowered,
        executable: Executable,
        watched: Executable | None = None,
    ) -> None:
        self.kernel, self.name, self.target, self.options = kernel, kernel.name, target, options
        self.executable, self.signature, self.constants = executable, seen.signature, seen.constants
        self.watched = watched  # what a launch runs instead, if its warnings are wanted
        self.function = lowered.function  # before the target's passes
        self.guards: tuple[Guard, ...] = lowered.guards
        self.written = footprint_of(lowered.function).written
        self.warnings = writes_through_const(kernel.source, lowered.function)
        self.unlike_triton, self._notes = lowered.unlike_triton, lowered.notes
        self.origin: TritonLaunch | None = None  # the call of Triton's that it stands in for
        self._seen, self._declared = replace(seen, arguments=[]), declared
        self.bound = {n: v for n, v in seen.constants.items() if declared or n in kernel.policy.constexprs}
        free = [p for name, p in kernel.parameters.parameters.items() if name not in self.bound]
        self.parameters = inspect.Signature(free)
        self.policy = kernel.policy
        if declared:
            self.policy = Policy(frozenset(self.bound), dict(seen.signature), frozenset(kernel.arg_names))

    def function_for(self, target: str) -> Function:
        """What `function` would be for another target. The front end gives some targets operations of their own."""
        return self.kernel._lower(self._seen, Setting(get_target(target), self.options)).function

    @property
    def ir(self) -> str:
        """The tile IR as text, after the target's passes."""
        return format_function(self.executable.function)

    @property
    def source(self) -> str:
        """The code that was generated for the target."""
        return self.executable.source

    @property
    def memory(self) -> MemoryReport:
        """The plan of on-chip memory, on a target that has one."""
        return self.executable.memory

    @property
    def notes(self) -> list[str]:
        """What runs slowly and why, and which hints had no effect, each with its source line."""
        return [str(note) for note in (*self.warnings, *self._notes, *self.executable.notes)]

    @property
    def runs_on(self) -> str:
        """What a launch runs on here: "hardware", "simulator", "interpreter" or "source only"."""
        return self.executable.runs_on

    @functools.cached_property
    def asm(self) -> Mapping[str, Any]:
        """The stages of Triton's own compiler, such as "ttir" and "ptx", made when first asked for, with no GPU."""
        on_gpu = get_target(self.target).device != "cpu"
        binary = self._triton_binary(self.target if on_gpu else "cuda", as_written=not on_gpu)
        if binary is None:
            raise LaunchError(f"the assembly of {self.name} needs Triton, with a back end for its GPU")
        return binary.asm

    def _triton_binary(self, target: str, as_written: bool = True) -> Any:
        if as_written and self.origin:
            return self.origin.binary(triton_target(target))
        return getattr(
            self.kernel.variant(self._seen, target, self.options, self._declared).executable, "binary", None
        )

    def __getattr__(self, name: str) -> Any:
        """Host code sizes persistent grids by these of Triton's attributes. They are nominal, and never 0."""
        if name == "metadata":
            options = {"num_warps": 4, "num_stages": 3, "num_ctas": 1} | self.options
            target = triton_target("cuda") if self.origin else self.target
            return SimpleNamespace(name=self.name, shared=1024, target=target, **options)
        if name in ("hash", "src", "packed_metadata", "metadata_group") and self.origin:
            return getattr(self._triton_binary("cuda"), name)
        nominal = {"n_regs": 32, "n_spills": 0, "n_max_threads": 1024, "_init_handles": lambda: None}
        if name not in nominal:
            raise AttributeError(f"a compiled kernel has no '{name}'; its code is in .ir and .source")
        return nominal[name]

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) == len(self.kernel.arg_names):  # as Triton's handles are called: with the constexprs
            args, kwargs = (), {**kwargs, **dict(zip(self.kernel.arg_names, args))}
        for name, value in self.bound.items():
            if name in kwargs and constant_key(adopt(kwargs[name])) != constant_key(value):
                raise LaunchError(f"{self.name} was compiled for {name}={value!r}, not {kwargs[name]!r}")
        values = super().named(args, {k: v for k, v in kwargs.items() if k not in self.bound})
        values.update(self.bound)
        return {name: values[name] for name in self.kernel.arg_names}

    def variant_for(
        self, values: dict[str, Any], options: dict[str, Any]
    ) -> tuple[CompiledKernel, Specialization]:
        """Arguments that break what this variant assumes get a sibling of it."""
        seen = specialize(values, self.policy)
        if self._declared and (
            absent := [name for name in self.policy.declared if name not in seen.signature]
        ):
            raise LaunchError(f"argument '{absent[0]}' must be {self.policy.declared[absent[0]]}")
        return self.kernel.variant(seen, self.target, self.options | options, self._declared), seen

    def failure(self, code: int) -> Error:
        return self.executable.failure(code)


def _release_locks() -> None:
    """A thread that was compiling does not exist in a forked child."""
    for kernel in _kernels:
        kernel._compiling = threading.RLock()


os.register_at_fork(before=pause_openmp, after_in_child=_release_locks)
