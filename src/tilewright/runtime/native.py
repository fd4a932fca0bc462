"""Sets up `launcher.c`, and teaches it the outcome of each launch that Python had to work out."""

from __future__ import annotations

import ctypes
import enum
import functools
import struct
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.backends.base import NativeEntry
from tilewright.dlpack import capsule_pointer
from tilewright.errors import Error
from tilewright.frontend import KernelSource, adopt
from tilewright.ir import PointerType, ScalarType
from tilewright.runtime import context
from tilewright.runtime.arguments import is_host_descriptor, specialize
from tilewright.toolchain import load_library

if TYPE_CHECKING:
    from tilewright.runtime.kernel import CompiledKernel, Launchable

_MAX_PARAMETERS = 128  # as in launcher.c
_MAX_ENTRIES = (
    512  # the memo starts afresh beyond this, as constants that are new objects each time would fill it
)
_DESCRIPTOR_FIELDS = ("base", "shape", "strides", "padding", "block_shape")
_IMMUTABLE = (int, float, str, type(None), enum.Enum, ScalarType, PointerType, KernelSource)

# Bytes that are equal for tensors that differ only in their address; None where that is not known.
layout_key: Callable[[Any], bytes | None] = lambda x: None  # noqa: E731


class _Shared(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("recorder", "chosen_target", "ndarray", "tensor", "parameter")
        ),
        *((name, ctypes.c_void_p) for name in ("describe_tensor", "descriptor")),
        ("descriptor_fields", ctypes.c_void_p * 5),
        ("is_negated", ctypes.c_void_p),
    )


class _ExchangeApi(ctypes.Structure):
    """DLPack's table of C functions, through which torch describes a tensor without making any object."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe_tensor", ctypes.c_void_p),
    )


@functools.cache
def _library() -> ctypes.CDLL | None:
    """None where launcher.c cannot be used. Launches then take the Python path: the same, but slower."""
    is_plain = object.__basicsize__ == 16 and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if sys.implementation.name != "cpython" or not is_plain or int(np.__version__.partition(".")[0]) > 2:
        return None
    try:
        library = load_library(Path(__file__).with_name("launcher.c").read_text(), ["-O2"], ctypes.PyDLL)
    except Error:
        return None
    library.new_launcher.argtypes, library.new_launcher.restype = [ctypes.py_object], ctypes.py_object
    shared = _Shared.in_dll(library, "shared")
    shared.recorder, shared.chosen_target = id(context.recorder), id(context.chosen_target)
    shared.ndarray = id(np.ndarray)
    return library


@functools.cache
def _introduce_torch(torch: Any) -> None:
    global layout_key
    capsule, library = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None), _library()
    if library and type(capsule).__name__ == "PyCapsule":
        api = _ExchangeApi.from_address(capsule_pointer(capsule)[1])
        if api.major == 1 and api.describe_tensor:
            shared = _Shared.in_dll(library, "shared")
            shared.describe_tensor, shared.is_negated = api.describe_tensor, id(torch._C.TensorBase.is_neg)
            shared.tensor, shared.parameter = id(torch.Tensor), id(torch.nn.Parameter)
            library.new_layout_key.restype = ctypes.py_object
            layout_key = library.new_layout_key()


@functools.cache
def _introduce_descriptors(kind: type) -> None:
    if library := _library():
        shared = _Shared.in_dll(library, "shared")
        shared.descriptor_fields[:] = [id(name) for name in _DESCRIPTOR_FIELDS]
        shared.descriptor = id(kind)


def install(launchable: Launchable) -> None:
    library, parameters, policy = (
        _library(),
        list(launchable.parameters.parameters.values()),
        launchable.policy,
    )
    if (
        library is None
        or len(parameters) > _MAX_PARAMETERS
        or any(p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters)
    ):
        return
    memo: dict[bytes, Any] = {}
    names, bound = [sys.intern(p.name) for p in parameters], dict(launchable.bound)
    miss = functools.partial(_miss, launchable, memo)
    words = [id(memo), id(miss), id(bound), len(names)]
    for name, parameter in zip(names, parameters):
        mode = "c" if name in policy.constexprs else "d" if name in policy.declared else "r"
        words += [id(name), 0 if parameter.default is parameter.empty else id(parameter.default), ord(mode)]
    vars(launchable)["_launcher"] = library.new_launcher(
        (_packed(words), memo, miss, bound, names, parameters)
    )


def _packed(words: list[int]) -> bytes:
    return struct.pack(f"{len(words)}Q", *words)


def _miss(
    launchable: Launchable, memo: dict[bytes, Any], key: bytes | None, given: tuple[Any, ...], keywords: Any
) -> Any:
    if (torch := sys.modules.get("torch")) and hasattr(torch, "nn"):
        _introduce_torch(torch)
    if module := sys.modules.get("triton.tools.tensor_descriptor"):
        _introduce_descriptors(module.TensorDescriptor)
    positional = len(given) - len(keywords or ())
    args, kwargs = given[1:positional], dict(zip(keywords or (), given[positional:]))

    def remember(compiled: CompiledKernel, entry: NativeEntry) -> None:
        values, policy = launchable.named(args, kwargs), launchable.policy
        leaves = _leaves(value for name, value in values.items() if name not in policy.constexprs)
        places = specialize(values, policy).places
        constants = _leaves(
            v for n, v in (kwargs | values).items() if n in policy.constexprs or n not in values
        )
        is_faithful = (
            all(sys.intern(name) is name for name in kwargs)  # C finds a keyword by its address
            and all(isinstance(adopt(value), _IMMUTABLE) for value in constants)
            and all(_is_raw(leaves[k], dtype) for k, dtype in zip(places, compiled.signature.values()))
        )
        if key is None or not is_faithful:
            return
        if len(memo) >= _MAX_ENTRIES:
            memo.clear()
        words = [entry.run, entry.context, id(compiled), len(places), len(compiled.guards), *places]
        words += [id(part) for guard in compiled.guards for part in guard]
        dtypes = [value.dtype for value in leaves if isinstance(value, np.ndarray)]
        constants += [value for value in leaves if isinstance(value, str)]  # C knows these by their addresses
        memo[key] = (_packed(words), compiled, constants, dtypes, keywords, context.chosen_target.get())

    return launchable.launch(given[0], args, kwargs, remember if key else None)


def _is_raw(value: Any, dtype: Any) -> bool:
    """Whether the argument goes into its slot as it is; an int for a float parameter does not."""
    return dtype.is_ptr() or dtype.is_floating() == isinstance(value, float)


def _leaves(values: Iterable[Any]) -> list[Any]:
    def leaves(value: Any) -> list[Any]:
        if is_host_descriptor(value):
            return [value.base, *value.shape, *value.strides, value.padding]
        return _leaves(value) if type(value) is tuple else [value]

    return [leaf for value in values for leaf in leaves(value)]
