"""Launches a generated Triton kernel: through the driver where that is understood, else through Triton."""

from __future__ import annotations

import copy
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

from tilewright.backends.base import Argument, Executable, Grid, NativeEntry, Options, is_deferring
from tilewright.backends.gpu.choice import Choice, choose
from tilewright.backends.gpu.devices import Gpu, find_gpu, is_installed
from tilewright.backends.gpu.driver import LoadedKernel, find_driver, parameter_count
from tilewright.backends.gpu.grids import split_grid, take_grid_as_arguments
from tilewright.backends.gpu.pipeline import Tma
from tilewright.buffers import Buffer
from tilewright.errors import Error, LaunchError, MemoryOverflowError, recursion_reported
from tilewright.ir import Function
from tilewright.targets import GpuTarget

_SLOT_FORMATS = {"float": "d", "uint": "Q", "pointer": "Q"}
_RAISED = -2  # a launch that came back to Python raised; the driver's own codes are positive
_raised = threading.local()


class GpuExecutable(Executable):
    def __init__(
        self, function: Function, target: GpuTarget, options: Options, most: Tma = Tma.BOXES
    ) -> None:
        self.target, self._given, self._options, self._most = target, function, options, most
        gpu = find_gpu(target)
        self._arch = gpu.arch if gpu else target.arch
        self._slots = struct.Struct("".join(_SLOT_FORMATS.get(p.dtype.kind, "q") for p in function.params))
        self._loaded: dict[str, LoadedKernel | None] = {}
        self._by_triton: dict[int, Any] = {}
        self.runs_on = "hardware" if gpu else "source only"
        self._built_for = gpu
        if not is_deferring.get():
            self.build()

    @functools.cached_property
    def _choice(self) -> Choice:
        """Choosing may compile, which a kernel that fusion replaces never needs."""
        with recursion_reported(self._given.loc):
            return choose(self._given, self.target, self._options, self._built_for, self._most)

    program = property(lambda self: self._choice.program)
    notes = property(lambda self: self._choice.notes)
    function = property(lambda self: self.program.function)
    source = property(lambda self: self.program.source)
    _is_for_hopper = property(lambda self: bool(self.program.maps or self.program.roles[1:]))

    def build(self) -> Any:
        program, gpu, target = self.program, self._built_for, self.target
        if not target.triton_backend or not is_installed("triton"):
            return None
        return self._binary_for(gpu) if gpu else program.binary(target.arch, target.warp_size)

    @property
    def binary(self) -> Any:
        return self.build()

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
            return _raised.__dict__.pop("error")
        driver = find_driver()
        return LaunchError(
            f"launching {self.function.name} failed: {driver.explain(code) if driver else code}"
        )

    def _launch(self, device: str, grid: Grid, values: Sequence[Any]) -> None:
        if ":" not in device:
            device = f"cuda:{self._gpu('cuda').index}"
        loaded = self._load(device)
        if loaded is None and self._is_for_hopper:
            self._plainer._launch(device, grid, values)
        elif not self.program.resident and any(size > most for size, most in zip(grid, self.target.max_grid)):
            for part, place in split_grid(grid, self.target.max_grid):
                self._folded._launch(device, part, [*values, *place])
        elif loaded is None:
            self._launch_by_triton(self._gpu(device), grid, values)
        elif code := loaded.run(self._slots.pack(*values), grid):
            raise self.failure(code)

    def _launch_by_triton(self, gpu: Gpu, grid: Grid, values: Sequence[Any]) -> None:
        import torch

        if gpu.index not in self._by_triton:  # its kernel is loaded once, on the device of its first launch
            self._by_triton[gpu.index] = copy.copy(self._binary_for(gpu))
        with torch.cuda.device(gpu.index):
            self._by_triton[gpu.index][grid](*values)

    @functools.cached_property
    def _folded(self) -> GpuExecutable:
        return GpuExecutable(take_grid_as_arguments(self._given), self.target, self._options, Tma.NONE)

    @functools.cached_property
    def _plainer(self) -> GpuExecutable:
        """For a launch whose pointers or strides do not suit this one."""
        return GpuExecutable(self._given, self.target, self._options, Tma(max(self._most - 1, 0)))

    def _launch_for_c(self, device: str, slots: Any, grid: Any, is_declined: int) -> int:
        """Called from C, so it hands an error over instead of raising it."""
        try:
            count = len(self._given.params)
            values = self._slots.unpack(struct.pack(f"{count}q", *slots[:count]))
            (self._plainer if is_declined else self)._launch(device, (grid[0], grid[1], grid[2]), values)
            if is_declined and (own := self._load(device)) and (other := self._plainer._load(device)):
                own.decline_to(other)
        except BaseException as error:
            _raised.error = error
            return _RAISED
        return 0

    def _gpu(self, device: str) -> Gpu:
        if self.target.triton_backend is None:
            raise LaunchError(f"the target '{self.target.name}' only generates source; it cannot launch")
        if not is_installed("triton"):
            raise LaunchError(f"the target '{self.target.name}' needs Triton: pip install triton")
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
            gpu, loaded = self._gpu(device), None
            is_usable = gpu.arch == self._arch or not self._is_for_hopper
            if is_usable and (driver := find_driver()):
                binary = self._binary_for(gpu)
                if parameter_count(self.program, binary) is not None:
                    back = functools.partial(self._launch_for_c, device)
                    loaded = LoadedKernel(
                        driver, self.program, binary, gpu, back, self._options.get("residents")
                    )
            self._loaded.setdefault(device, loaded)  # another thread's entry may be in use already
        return self._loaded[device]
