"""Asks Triton's own compiler about a launch: for its assembly, its verdict or its words. It needs no GPU."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tilewright.backends import get_target
from tilewright.buffers import Buffer, is_array
from tilewright.frontend.foreign import as_tritons
from tilewright.frontend.structures import mapped
from tilewright.runtime.arguments import OPTIONS
from tilewright.runtime.pointers import buffers_in, is_pointer
from tilewright.targets import GpuTarget

_OUR_OPTIONS = ("fit", "specialize")


def triton_target(name: str) -> Any:
    """For "cuda" or "rocm": the GPU that Triton has in use, if it is of that kind, and else the target's own."""
    import triton
    from triton.backends.compiler import GPUTarget

    target, active = get_target(name), triton.runtime.driver._active
    assert isinstance(target, GpuTarget)
    if active is not None and active.get_current_target().backend == target.triton_backend:
        return active.get_current_target()
    arch = int(target.arch[3:]) if target.arch.startswith("sm_") else target.arch
    return GPUTarget(target.triton_backend, arch, target.warp_size)


@dataclass(frozen=True)
class Pointer:
    """All that Triton's compiler learns from an array."""

    dtype: Any
    address: int = 0
    span: int = 0

    @classmethod
    def like(cls, buffer: Buffer) -> Pointer:
        low, high = buffer.storage
        return cls(
            getattr(sys.modules["triton.language"], buffer.dtype.long_name), buffer.address, high - low
        )

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.span


def _without_memory(value: Any) -> Any:
    if is_array(value) or is_pointer(value):
        return Pointer.like(next(buffers_in([value])))
    if isinstance(value, tuple):
        return mapped(_without_memory, value)
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        value = copy.copy(value)
        value.base, value.block_shape = _without_memory(value.base), list(value.block_shape)
    return value


class TritonLaunch:
    """A call of a `@triton.jit` function. It keeps no array alive."""

    def __init__(self, jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.jitted = jitted
        self.args = [_without_memory(value) for value in args]
        self.kwargs = {name: _without_memory(value) for name, value in kwargs.items()}

    def foreign_options(self, target: Any) -> list[str]:
        """Those of another vendor's back end. `binary` drops them, but a launch on this GPU would raise."""
        known = {*self.jitted.arg_names, *vars(_backend(target).parse_options({})), *_OUR_OPTIONS}
        return sorted(self.kwargs.keys() - known)

    def binary(self, target: Any) -> Any:
        """Triton's compiled kernel. Raises what a launch on that GPU would raise while compiling."""
        import triton

        source, _, options = self._source(target)
        with _compiling_for(target):
            return triton.compile(source, target, vars(options))

    def refusal(self, target: Any, compiles: bool) -> Exception | None:
        """What Triton raises when it binds the arguments, and with `compiles`, in its front end."""
        from triton._C.libtriton import ir

        try:
            source, backend, options = self._source(target)
            if not compiles:
                return None
            context = ir.context()
            ir.load_dialects(context)
            backend.load_dialects(context)
            functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
            with _compiling_for(target):
                source.make_ir(target, options, functions, modules, context)
        except Exception as error:
            return error
        return None

    def _source(self, target: Any) -> tuple[Any, Any, Any]:
        from triton.compiler import ASTSource
        from triton.runtime.jit import create_function_from_signature

        jitted, backend = self.jitted, _backend(target)
        known = {*jitted.arg_names, *vars(backend.parse_options({}))}
        kwargs = {name: value for name, value in self.kwargs.items() if name in known or name not in OPTIONS}
        bind = create_function_from_signature(jitted.signature, jitted.params, backend)
        options, signature, constants, attrs = jitted._pack_args(backend, kwargs, *bind(*self.args, **kwargs))
        return ASTSource(jitted, signature, constants, attrs), backend, options


def compile_declared(
    jitted: Any,
    types: Mapping[str, Any],
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
    target: Any,
) -> Any:
    """Takes pointers and integers for multiples of 16, with which Triton pipelines, and needs the most memory."""
    import triton

    defaults = {
        p.name: p.default for p in jitted.params if p.has_default and (p.is_constexpr or p.name not in types)
    }
    values = defaults | {name: as_tritons(value) for name, value in constants.items()}
    signature = {name: "constexpr" if name in values else str(types[name]) for name in jitted.arg_names}
    aligned = (k for k, dtype in enumerate(signature.values()) if dtype[0] in "*iu" and dtype != "i1")
    source = triton.compiler.ASTSource(
        jitted, signature, values, {(k,): [["tt.divisibility", 16]] for k in aligned}
    )
    with _compiling_for(target):
        return triton.compile(source, target, dict(options))


@functools.cache
def _backend(target: Any) -> Any:
    from triton.compiler import make_backend

    return make_backend(target)


@contextlib.contextmanager
def _compiling_for(target: Any) -> Iterator[None]:
    """Kernels ask Triton's driver what they are compiled for."""
    import triton

    config = triton.runtime.driver
    if (active := config._active) is not None and active.get_current_target() == target:
        yield
        return
    config._active = SimpleNamespace(get_current_target=lambda: target)
    try:
        yield
    finally:
        config._active = active
