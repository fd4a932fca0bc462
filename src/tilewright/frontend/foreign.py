"""Translates what a kernel names (Triton's modules, functions and dtypes, NumPy's scalars) into our own."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tilewright import language
from tilewright.errors import CompileError
from tilewright.frontend.source import KernelSource
from tilewright.frontend.structures import mapped
from tilewright.ir import PointerType, ScalarType
from tilewright.ir.types import MAX_TILE_ELEMENTS, scalar_type_named
from tilewright.language import dtypes, random
from tilewright.language.blocks import TensorDescriptor
from tilewright.language.context import Release
from tilewright.language.releases import FIRST_RELEASE
from tilewright.language.tensor import Tensor, to_tensor

_PLAIN = (bool, int, float, str, type(None), Tensor, ScalarType, PointerType)
# What earlier releases of Triton-Ascend have in `triton.language` itself.
ASCEND_NAMES = {
    name: getattr(language.extra.cann.extension, name)
    for name in ("extract_slice", "insert_slice", "get_element", "parallel", "compile_hint", "multibuffer")
}
# Names of Triton's that kernels use, but that our own language has no need to export.
_UNEXPORTED = {
    **ASCEND_NAMES,
    **{
        "tensor": Tensor,
        "tuple": tuple,
        "block_type": dtypes.BlockType,
        "constexpr_type": dtypes.ConstantType,
    },
    **dict.fromkeys(("tensor_descriptor", "tensor_descriptor_base"), TensorDescriptor),
    **{"to_tensor": to_tensor},
    **{"pair_uniform_to_normal": random.pair_uniform_to_normal, "TRITON_MAX_TENSOR_NUMEL": MAX_TILE_ELEMENTS},
}
_sources: weakref.WeakKeyDictionary[Any, dict[str | None, KernelSource]] = weakref.WeakKeyDictionary()
_inspecting: weakref.WeakSet[Any] = weakref.WeakSet()  # the constexpr_functions


@dataclass(frozen=True)
class Unsupported:
    """Something of Triton's that we lack. Naming it is harmless; using it is an error."""

    name: str
    reason: str = "is not supported"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise CompileError(f"{self.name} {self.reason}")

    def __repr__(self) -> str:
        return f"{self.name}, which {self.reason}"


@dataclass(frozen=True)
class TritonModule:
    """One of the modules of `triton.language`, as the installed Triton has it."""

    theirs: ModuleType

    def member(self, name: str) -> Any:
        own = getattr(self.theirs, name, self)
        if own is self and name in FIRST_RELEASE:
            release = "{}.{}".format(*FIRST_RELEASE[name])
            return Unsupported(
                f"tl.{name}", f"needs Triton {release}, but {sys.modules['triton'].__version__} is installed"
            )
        if isinstance(own, ModuleType):
            return adopt(own)
        ours = _counterpart(self.theirs.__name__, name)
        return adopt(own) if isinstance(ours, Unsupported) and own is not self else ours


def installed_release() -> Release:
    """Triton's, or the oldest that we follow."""
    version = sys.modules["triton"].__version__ if "triton" in sys.modules else _version_on_disk()
    major, minor, *_ = re.findall(r"\d+", version)
    return max((int(major), int(minor)), (3, 6))


@functools.cache
def _version_on_disk() -> str:
    from importlib import metadata  # takes a while, and few kernels need it

    return next((found.version for found in metadata.distributions(name="triton")), "0.0")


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
    versions, text = _sources.setdefault(value.fn, {}), getattr(value, "src", None)
    if text not in versions:
        versions[text] = KernelSource(value.fn, _lines_of(value), is_tritons=True)
    return versions[text]


def _lines_of(jitted: Any) -> tuple[list[str], int] | None:
    """`raw_src` is as in the file. `src` starts at the `def`, has no margin, and may have been edited."""
    if not hasattr(jitted, "raw_src"):
        return None
    raw, edited = jitted.raw_src, jitted.src.splitlines(keepends=True)
    decorators = next(k for k, line in enumerate(raw) if re.match(r"\s*def\s+\w+\s*\(", line))
    return edited, jitted.starting_line_number + decorators


def counterpart_module(name: str) -> Any:
    """Our module for one of `triton.language`'s, if there is one."""
    path = name.split(".")[2:]
    if path[-1:] == ["libdevice"] and path[1:-1] in ([], ["cuda"], ["hip"]):
        return language.extra.libdevice
    if path[1:2] in (["cann"], ["ascend"]):
        return getattr(language.extra.cann, "".join(path[2:3]), language.extra.cann)
    if path[:1] != ["extra"]:
        return language
    if path[1:2] in (["cuda"], ["hip"]):
        return language.extra.cuda
    return language.extra if len(path) == 1 else Unsupported(name)


def _counterpart(module: str, name: str) -> Any:
    ours = counterpart_module(module)
    return Unsupported(f"{module}.{name}") if isinstance(ours, Unsupported) else member(ours, name)


def member(module: ModuleType, name: str) -> Any:
    """A public name of one of the language's modules."""
    if name in _UNEXPORTED:
        return _UNEXPORTED[name]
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
        return TritonModule(value) if _is_language(value.__name__) else value
    if "triton" in sys.modules and (theirs := _adopt_tritons(value)) is not NotImplemented:
        return theirs
    return device_function_of(value) or value


def _is_language(module: Any) -> bool:
    """`target_info` is plain Python, which asks Triton's driver."""
    return isinstance(module, str) and module.startswith("triton.language") and "target_info" not in module


def _adopt_tritons(value: Any) -> Any:
    match _triton_class(value):
        case "constexpr":
            return adopt(value.value)
        case "tuple":
            return adopt(value.values)
        case "pointer_type":
            return PointerType(adopt(value.element_ty))
        case "dtype":
            return scalar_type_named(value.name) or Unsupported(f"the dtype {value}")
        case "PROPAGATE_NAN":
            return language.PropagateNan[value.name]
        case "SIGNEDNESS" | "KIND":
            return (dtypes.Kind if type(value).__name__ == "KIND" else dtypes.Signedness)[value.name]
        case "ConstexprFunction" | "BoundConstexprFunction":
            _inspecting.add(value.fn)
            return value.fn
        case "tensor" | "tensor_descriptor" if isinstance(value.handle, Tensor | TensorDescriptor):
            return value.handle
        case "block_type":
            return dtypes.BlockType(adopt(value.element_ty), adopt(value.shape))
    function = getattr(value, "fn", value) if _triton_class(value) else value
    if not callable(function) or not _is_language(module := getattr(function, "__module__", None)):
        return NotImplemented
    ours = _counterpart(str(module), function.__name__)
    if not isinstance(ours, Unsupported):
        return ours
    is_plain = (
        inspect.isfunction(value)
        and module == "triton.language.core"
        and not hasattr(value, "__triton_builtin__")
    )
    return value if is_plain else device_function_of(value) or ours


def may_inspect_tiles(function: Any) -> bool:
    return inspect.isfunction(function) and function in _inspecting


def as_tritons(value: Any) -> Any:
    """Undoes `adopt`, for plain Python that was written for Triton. Of a tile, it can ask only the type."""
    if not (theirs := sys.modules.get("triton.language")):
        return value
    if isinstance(value, PointerType):
        return theirs.pointer_type(as_tritons(value.element_ty))
    if isinstance(value, ScalarType):
        return getattr(theirs, value.long_name)
    if isinstance(value, dtypes.BlockType):
        return theirs.block_type(as_tritons(value.element_ty), list(value.shape))
    if isinstance(value, Tensor):
        return theirs.tensor(value, as_tritons(value.type))
    if isinstance(value, TensorDescriptor):
        shape, strides = ([as_tritons(to_tensor(x)) for x in part] for part in (value.shape, value.strides))
        return theirs.tensor_descriptor(value, shape, strides, as_tritons(value.block_type))
    return mapped(as_tritons, value) if isinstance(value, tuple) else value
