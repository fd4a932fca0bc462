"""Translates what a kernel names (Triton's modules, functions and dtypes, NumPy's scalars) into our own."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tilewright import language
from tilewright.errors import CompileError
from tilewright.frontend.source import KernelSource
from tilewright.ir import PointerType, ScalarType
from tilewright.ir.types import scalar_type_named
from tilewright.language.blocks import TensorDescriptor
from tilewright.language.tensor import Tensor

_PLAIN = (bool, int, float, str, type(None), Tensor, ScalarType, PointerType)
_CLASSES = {"tensor": Tensor, "tuple": tuple, "tensor_descriptor": TensorDescriptor}  # for `isinstance`
_sources: weakref.WeakKeyDictionary[Any, KernelSource] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Unsupported:
    """Something of Triton's that we lack. Naming it is harmless; using it is an error."""

    name: str

    def error(self) -> CompileError:
        return CompileError(f"{self.name} is not supported")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise self.error()

    def __repr__(self) -> str:
        return f"{self.name}, which is not supported"


def _is_tritons(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "triton"


def _triton_class(value: Any) -> str | None:
    """The nearest of Triton's classes that this is an instance of."""
    return next((cls.__name__ for cls in type(value).__mro__ if _is_tritons(cls.__module__)), None)


def device_function_of(value: Any) -> KernelSource | None:
    """The source of a jit function, ours or Triton's, under any autotune or heuristics wrappers."""
    if isinstance(value, KernelSource):
        return value
    if isinstance(own := getattr(value, "__dict__", {}).get("source"), KernelSource):
        return own
    kind = _triton_class(value)
    if kind in ("Autotuner", "Heuristics"):
        return device_function_of(value.fn)
    if kind not in ("JITFunction", "InterpretedFunction"):
        return None
    if value.fn not in _sources:
        text = (value.raw_src, value.starting_line_number) if hasattr(value, "raw_src") else None
        _sources[value.fn] = KernelSource(value.fn, text)
    return _sources[value.fn]


def counterpart_module(name: str) -> Any:
    """Our module for one of `triton.language`'s, if there is one."""
    path = name.split(".")[2:]
    if path[-1:] == ["libdevice"] and path[1:-1] in ([], ["cuda"], ["hip"]):
        return language.extra.libdevice
    if path[:1] != ["extra"]:
        return language
    if path[1:] in (["cuda"], ["cuda", "gdc"], ["hip"]):
        return language.extra.cuda
    return language.extra if len(path) == 1 else Unsupported(name)


def member(module: ModuleType, name: str) -> Any:
    """A public name of one of the language's modules."""
    if name in _CLASSES:
        return _CLASSES[name]
    if module is language and name in ("core", "standard"):
        return language
    shown = module.__name__.replace("tilewright.language", "tl")
    return getattr(module, name) if hasattr(module, name) else Unsupported(f"{shown}.{name}")


def adopt(value: Any) -> Any:
    """The compile-time value that stands for `value` inside a kernel."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, language.constexpr):
        return adopt(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        items = [adopt(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, ModuleType):
        return counterpart_module(value.__name__) if value.__name__.startswith("triton.language") else value
    if "triton" in sys.modules and (theirs := _adopt_tritons(value)) is not NotImplemented:
        return theirs
    return device_function_of(value) or value


def _adopt_tritons(value: Any) -> Any:
    match _triton_class(value):
        case "constexpr":
            return adopt(value.value)
        case "pointer_type":
            return PointerType(adopt(value.element_ty))
        case "dtype":
            return scalar_type_named(value.name) or Unsupported(f"the dtype {value}")
        case "PROPAGATE_NAN":
            return language.PropagateNan[value.name]
        case "ConstexprFunction" | "BoundConstexprFunction":
            return value.fn
    function = getattr(value, "fn", value) if _triton_class(value) else value
    module = getattr(function, "__module__", None)
    if not callable(function) or not isinstance(module, str) or not module.startswith("triton.language"):
        return NotImplemented
    ours = counterpart_module(module)
    return ours if isinstance(ours, Unsupported) else member(ours, function.__name__)
