"""Turns the IR into a Triton or Gluon module for one target, and that into machine code."""

from __future__ import annotations

import functools
import hashlib
import linecache
import re
from collections.abc import Sequence
from typing import Any

from tilewright.backends.base import Options
from tilewright.backends.gpu.pipeline import Tma, for_gpu
from tilewright.backends.gpu.printer import TritonModule, triton_module
from tilewright.backends.gpu.settings import compile_settings
from tilewright.backends.gpu.tensor_maps import TensorMap, maps_of, requirements_of
from tilewright.errors import CompileError, SourceLine
from tilewright.ir import Function, types
from tilewright.targets import GpuTarget

_DEFAULT_WARPS = 4


def launch_options(target: GpuTarget, options: Options) -> dict[str, Any]:
    """The options that this target knows. Warps beyond its limit are dropped, which changes no result."""
    known = {name: options[name] for name in target.options if options.get(name) is not None}
    warps = known.get("num_warps", _DEFAULT_WARPS)
    if not isinstance(warps, int) or warps < 1 or warps & (warps - 1):
        raise CompileError(f"num_warps must be a power of two, not {warps!r}")
    return known | {"num_warps": min(warps, target.max_threads // target.warp_size)}


class Program:
    """A generated module. Its kernel takes the parameters of `function`, and then the tensor maps."""

    resident = 0  # if not 0, it runs the whole grid in this many programs for each multiprocessor

    def __init__(
        self, roles: Sequence[Function], module: TritonModule, target: GpuTarget, options: dict[str, Any]
    ) -> None:
        self.roles, self.function = roles, roles[-1]
        self.module, self.target, self.options = module, target, options
        self.maps, self.requirements = maps_of(*roles), requirements_of(*roles)
        self.source = f"{module.text}\n\nLAUNCH_OPTIONS = {options}\n"
        self._binaries: dict[str, Any] = {}

    @functools.cached_property
    def kernel(self) -> Any:
        """The module's jit function. Triton reads its source back through linecache."""
        path = f"tilewright/{hashlib.sha256(self.source.encode()).hexdigest()[:16]}/{self.module.kernel}.py"
        linecache.cache[path] = (len(self.source), None, self.source.splitlines(keepends=True), path)
        namespace: dict[str, Any] = {"__name__": "tilewright_generated"}
        exec(compile(self.source, path, "exec", dont_inherit=True), namespace)
        return namespace[self.module.kernel]

    def binary(self, arch: str, warp_size: int) -> Any:
        """Triton's compiled kernel. Triton keeps it in a disk cache of its own."""
        if arch not in self._binaries:
            self._binaries[arch] = self._compile(arch, warp_size)
        return self._binaries[arch]

    def _descriptor_type(self, tensor_map: TensorMap) -> str:
        return f"tensordesc<{tensor_map.dtype.name}{list(tensor_map.box)}>"

    def _source_type(self) -> Any:
        from triton.compiler import ASTSource

        return ASTSource

    def _compile(self, arch: str, warp_size: int) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget

        params, aligned = self.function.params, self.function.aligned
        kinds = ["u1" if p.dtype is types.i1 else p.dtype.name for p in params]
        signature = dict(zip(self.module.params, [*kinds, *map(self._descriptor_type, self.maps)]))
        hints = {(k,): [["tt.divisibility", 16]] for k, p in enumerate(params) if p.name in aligned}
        chip = GPUTarget(
            self.target.triton_backend, int(arch[3:]) if arch.startswith("sm_") else arch, warp_size
        )
        try:
            source = self._source_type()(self.kernel, signature, attrs=hints)
            has_wgmma = arch == "sm_90" and any(op.name in ("dot", "mma") for op in self.function.walk())
            if not arch.startswith("sm_"):
                return triton.compile(source, chip, dict(self.options))
            with compile_settings(has_wgmma) as more:
                return triton.compile(source, chip, self.options | more)
        except Exception as error:  # Triton raises many kinds, some of them bare
            causes = _chain(error)
            reason = getattr(causes[-1], "error_message", None) or str(causes[-1]) or repr(causes[-1])
            message = f"Triton cannot compile {self.function.name} for {arch}: {reason.strip()}"
            raise CompileError(message, self._origin(causes)) from error

    def _origin(self, causes: Sequence[BaseException]) -> SourceLine | None:
        """The user's line for the generated one that Triton blames."""
        for error in causes:
            line, text = getattr(getattr(error, "node", None), "lineno", 0), getattr(error, "src", "") or ""
            if 0 < line <= len(self.module.body_origins) and re.match(rf"def {self.module.kernel}\(", text):
                return self.module.body_origins[line - 1]
        return self.function.loc


class TritonProgram(Program):
    def __init__(self, function: Function, target: GpuTarget, options: Options, tma: Tma = Tma.NONE) -> None:
        known = launch_options(target, options)
        function = for_gpu(function, target, known["num_warps"], tma)
        super().__init__([function], triton_module(function), target, known)


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else [])]
