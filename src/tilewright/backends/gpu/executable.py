"""Launches a generated Triton kernel: through the driver where that is understood, else through Triton."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

from tilewright.analysis.hints import CACHE_HINTS, LOOP_HINTS, VALUE_HINTS, idle_hints
from tilewright.backends.base import Argument, Executable, Grid, NativeEntry, Options
from tilewright.backends.gpu.devices import Gpu, find_gpu, is_installed
from tilewright.backends.gpu.driver import LoadedKernel, find_driver, plain_parameter_count
from tilewright.backends.gpu.grids import split_grid, take_grid_as_arguments
from tilewright.backends.gpu.program import TritonProgram
from tilewright.buffers import Buffer
from tilewright.errors import Error, LaunchError, MemoryOverflowError
from tilewright.ir import Function
from tilewright.targets import GpuTarget

_SLOT_FORMATS = {"float": "d", "uint": "Q", "pointer": "Q"}
_RAISED = -2  # a folded launch raised; the driver's own codes are positive


class GpuExecutable(Executable):
    def __init__(self, function: Function, target: GpuTarget, options: Options) -> None:
        self.target = target
        self.program = TritonProgram(function, target, options)
        self.function, self.source = self.program.function, self.program.source
        self._given = function
        self.notes = idle_hints(function, target.name, (*LOOP_HINTS, *CACHE_HINTS, *VALUE_HINTS))
        self._slots = struct.Struct("".join(_SLOT_FORMATS.get(p.dtype.kind, "q") for p in function.params))
        self._loaded: dict[str, LoadedKernel | None] = {}
        self._thread = threading.local()
        gpu = find_gpu(target)
        self.runs_on = "hardware" if gpu else "source only"
        self.binary = None
        if target.triton_backend and is_installed("triton"):
            self.binary = self._binary_for(gpu) if gpu else self.program.binary(target.arch, target.warp_size)

    def files(self) -> dict[str, str]:
        stem, stages = self.program.module.kernel, self.binary.asm if self.binary else {}
        assembly = {f"{stem}.{kind}": stages[kind] for kind in ("ptx", "amdgcn") if kind in stages}
        return {f"{stem}.py": self.source, **assembly}

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        device = next((a.device for a in arguments if isinstance(a, Buffer)), "cuda")
        self._launch(device, grid, [a.address if isinstance(a, Buffer) else a for a in arguments])

    def native_entry(self, device: str) -> NativeEntry | None:
        loaded = self._load(device) if ":" in device else None  # otherwise the current device may change
        return loaded.entry if loaded else None

    def failure(self, code: int) -> Error:
        if code == _RAISED:
            return self._thread.__dict__.pop("error")
        driver = find_driver()
        return LaunchError(
            f"launching {self.function.name} failed: {driver.explain(code) if driver else code}"
        )

    def _launch(self, device: str, grid: Grid, values: Sequence[Any]) -> None:
        if ":" not in device:
            device = f"cuda:{self._gpu('cuda').index}"
        if any(size > most for size, most in zip(grid, self.target.max_grid)):
            for part, place in split_grid(grid, self.target.max_grid):
                self._folded._launch(device, part, [*values, *place])
        elif loaded := self._load(device):
            if code := loaded.run(self._slots.pack(*values), grid):
                raise self.failure(code)
        else:
            import torch

            gpu = self._gpu(device)
            with torch.cuda.device(gpu.index):
                self._binary_for(gpu)[grid](*values)

    @functools.cached_property
    def _folded(self) -> GpuExecutable:
        return GpuExecutable(take_grid_as_arguments(self._given), self.target, self.program.options)

    def _launch_folded(self, device: str, slots: Any, grid: Any) -> int:
        """Called from C, so it hands an error over instead of raising it."""
        try:
            count = len(self.function.params)
            values = self._slots.unpack(struct.pack(f"{count}q", *slots[:count]))
            self._launch(device, (grid[0], grid[1], grid[2]), values)
        except BaseException as error:
            self._thread.error = error
            return _RAISED
        return 0

    def _gpu(self, device: str) -> Gpu:
        if self.target.triton_backend is None:
            raise LaunchError(f"the target '{self.target.name}' only generates source; it cannot launch")
        if not is_installed("triton"):
            raise LaunchError(
                f"the target '{self.target.name}' needs Triton: pip install 'tilewright[torch]'"
            )
        if gpu := find_gpu(self.target, device):
            return gpu
        raise LaunchError(f"the target '{self.target.name}' needs a GPU, but torch finds none of its kind")

    def _binary_for(self, gpu: Gpu) -> Any:
        binary = self.program.binary(gpu.arch, gpu.warp_size)
        if binary.metadata.shared > gpu.shared_bytes:
            raise MemoryOverflowError(
                f"{self.function.name} needs {binary.metadata.shared} bytes of shared memory, but the "
                f"{gpu.name} has {gpu.shared_bytes}; use smaller tiles or a lower num_stages",
                self.function.loc,
            )
        return binary

    def _load(self, device: str) -> LoadedKernel | None:
        if device not in self._loaded:
            gpu, dtypes = self._gpu(device), [p.dtype for p in self.function.params]
            binary, loaded = self._binary_for(gpu), None
            if plain_parameter_count(binary, dtypes) is not None and (driver := find_driver()):
                folded = functools.partial(self._launch_folded, device)
                loaded = LoadedKernel(driver, binary, dtypes, gpu.index, self.target.max_grid, folded)
            self._loaded.setdefault(device, loaded)  # another thread's entry may be in use already
        return self._loaded[device]
