"""A GPU's random generators: a seed and an offset, apart from the host's. The numbers are not a GPU's."""

from __future__ import annotations

import functools
import hashlib
import secrets
import struct
import weakref
from typing import Any

import torch

from tilewright.testing.devices import CUDA, names_a_gpu, unobserved
from tilewright.testing.dispatch import Kernel, parameters_of, present_kernel, route

_Host: Any = torch.Generator
_STATE = struct.Struct("QQ")  # libraries read the seed and the offset from it, for Philox in their kernels
_by_address: weakref.WeakValueDictionary[int, GpuGenerator] = weakref.WeakValueDictionary()


class GpuGenerator(_Host):
    device = CUDA

    def __init__(self) -> None:
        self._seed, self._offset = 67280421310721, 0
        _by_address[self._cdata] = self

    def manual_seed(self, seed: int) -> GpuGenerator:
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> GpuGenerator:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = int(offset)
        return self

    def get_state(self) -> Any:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Any) -> GpuGenerator:
        if len(raw := bytes(state.tolist())) != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        seed, offset = _STATE.unpack(raw)
        return self.manual_seed(seed).set_offset(offset)

    def clone_state(self) -> GpuGenerator:
        return GpuGenerator().set_state(self.get_state())

    def graphsafe_set_state(self, other: GpuGenerator) -> GpuGenerator:
        return self.set_state(other.get_state())

    graphsafe_get_state = clone_state

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (), vars(self)

    def __setstate__(self, state: dict[str, int]) -> None:
        self._seed, self._offset = state["_seed"], state["_offset"]

    def draw(self) -> Any:
        """The host generator for one op."""
        digest = hashlib.blake2b(_STATE.pack(self._seed, self._offset), digest_size=8).digest()
        self._offset += 4
        return _Host().manual_seed(int.from_bytes(digest))


class _AnyGenerator(type(_Host)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Host)


class Generator(_Host, metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return GpuGenerator() if names_a_gpu(device) else _Host(device)


def draw_from(default: GpuGenerator, library: Any) -> dict[str, Any]:
    """Makes torch's random ops use this generator on the GPU. Returns the names of `torch.cuda` that control it."""
    for schema in torch._C._jit_get_all_schemas():
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        is_random = name.startswith("aten::") and any(p.name == "generator" for p in schema.arguments)
        if (
            is_random
            and torch._C._dispatch_has_kernel(name)
            and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        ):
            if kernel := present_kernel(name, "CPU"):
                route(library, name, "CPU", functools.partial(_drawn, default, name, kernel), kernel)

    def reseed(seed: int | None = None) -> None:
        default.seed() if seed is None else default.manual_seed(seed)

    def set_state(state: Any, device: Any = None) -> None:
        default.set_state(state)

    return {
        **dict.fromkeys(("manual_seed", "manual_seed_all", "seed", "seed_all"), reseed),
        "default_generators": (default,),
        "initial_seed": default.initial_seed,
        "get_rng_state": lambda device=None: default.get_state(),
        "get_rng_state_all": lambda: [default.get_state()],
        "set_rng_state": set_state,
        "set_rng_state_all": lambda states: set_state(*states),
        "_get_generator": lambda device: default,
    }


def _drawn(default: GpuGenerator, name: str, kernel: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    position = [p.name for p in parameters_of(name)].index("generator")
    given = [*args[position:], kwargs.get("generator")][0]  # as another Python object than the caller's
    ours = default if given is None else _by_address.get(given._cdata)
    with unobserved():
        return kernel(keys, *args[:position], **kwargs | {"generator": ours.draw() if ours else given})
