"""Resolves the names that a kernel takes from outside, and remembers what they were."""

from __future__ import annotations

import builtins
import contextlib
import enum
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from tilewright import language as tl
from tilewright.errors import CompileError
from tilewright.frontend.aggregates import Aggregate
from tilewright.frontend.foreign import (
    TritonModule,
    Unsupported,
    adopt,
    as_tritons,
    installed_release,
    member,
)
from tilewright.frontend.source import KernelSource
from tilewright.ir import PointerType, ScalarType
from tilewright.language import dtypes
from tilewright.language.context import Release, setting
from tilewright.language.debugging import python_print
from tilewright.language.tensor import Tensor, is_method, to_tensor


class Guard(NamedTuple):
    """Compiled code is current only while `holder[name]`, or that attribute of it, is still `value`."""

    holder: Any
    name: str
    value: Any

    def holds(self) -> bool:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, Guard) is self.value
        return getattr(self.holder, self.name, Guard) is self.value


class _Reading:
    """What identity cannot watch, such as a list's items or a property, is read again by a guard."""

    def __init__(self, read: Callable[[], Any], keep_alive: Any = None) -> None:
        self.read, self.first, self.keep_alive = read, read(), keep_alive

    @property
    def unchanged(self) -> bool:
        try:
            return bool(self.read() == self.first)
        except Exception:  # the next compile meets the same error, and gives it a line
            return False


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return set(code.co_names).union(*nested)


def _extremum(on_constants: Callable[..., Any], on_tiles: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*values: Any, **options: Any) -> Any:
        if any(isinstance(value, Tensor) for value in values):
            return functools.reduce(functools.partial(on_tiles, **options), values)
        return on_constants(*values)

    return apply


def _absolute(x: Any) -> Any:
    return tl.abs(x) if isinstance(x, Tensor) else abs(x)


_CLASSES: dict[Any, Any] = {
    tl.pointer_type: PointerType,
    tl.dtype: (ScalarType, PointerType, dtypes.BlockType),
}


def _is_instance(value: Any, kinds: Any) -> bool:
    """Constants are not wrapped here, so whatever is no run-time value counts as a constexpr."""
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    kinds = tuple(_CLASSES.get(kind, kind) for kind in kinds)
    return isinstance(value, kinds) or (tl.constexpr in kinds and not isinstance(value, Tensor))


BUILTINS: dict[str, Any] = {
    name: getattr(builtins, name)
    for name in (
        "len",
        "int",
        "float",
        "bool",
        "str",
        "repr",
        "tuple",
        "list",
        "getattr",
        "hasattr",
        "round",
        "pow",
    )
}
BUILTINS |= {
    "range": tl.range,
    "print": python_print,
    "abs": _absolute,
    "isinstance": _is_instance,
}
BUILTINS |= {"min": _extremum(min, tl.minimum), "max": _extremum(max, tl.maximum)}


class Outside:
    """Everything that one compile looks up beyond its functions' own variables."""

    def __init__(self) -> None:
        self.guards: dict[tuple[int, str], Guard] = {}
        self._entered: dict[int, Any] = {}

    def _watch(self, holder: Any, name: str, value: Any) -> Any:
        self._guard(holder, name, value)
        return adopt(value)

    def _guard(self, holder: Any, name: str, value: Any) -> None:
        self.guards[id(holder), name] = Guard(holder, name, value)
        self._guard_inside(value)

    def release_for(self, source: KernelSource) -> Release | None:
        """The Triton whose rules a function follows. One that names no language follows its caller."""
        if source.language != "triton":
            return None if source.language else setting().triton
        if triton := sys.modules.get("triton"):
            self._guard(triton, "__version__", triton.__version__)
        return installed_release()

    def watch_readings(self) -> None:
        for what, read in setting().readings.items():
            self._reread(None, what, read)

    def _reread(self, holder: Any, what: str, read: Callable[[], Any], keep_alive: Any = None) -> None:
        self.guards[id(holder), what] = Guard(_Reading(read, keep_alive), "unchanged", True)

    def _guard_inside(self, value: Any) -> None:
        """Watches what a container holds, and what a plain function reads from outside itself."""
        if type(value).__name__ in ("constexpr", "ConstexprFunction"):
            value = value.value if type(value).__name__ == "constexpr" else value.fn
        if id(value) in self._entered:
            return
        self._entered[id(value)] = value
        if isinstance(value, list | dict | set):
            self._reread(value, "[:]", lambda: [*map(id, _items_of(value))], _items_of(value))
        if isinstance(value, tuple | list | dict):
            for item in _items_of(value):
                self._guard_inside(item)
        elif inspect.isfunction(value) and not _is_library(value.__module__):
            for name in _names_in(value.__code__) & value.__globals__.keys():
                self._guard_read(value.__globals__, name, value.__globals__[name], value)
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is still empty
                    self._guard_read(cell, "cell_contents", cell.cell_contents, value)

    def _guard_read(self, holder: Any, name: str, value: Any, reader: Any) -> None:
        """Follows calls within one module only, as those into a library would lead everywhere."""
        if not inspect.isfunction(value) or value.__globals__ is reader.__globals__:
            self._guard(holder, name, value)

    def name(self, source: KernelSource, name: str) -> Any:
        code = source.fn.__code__
        if name in code.co_freevars:
            cell = (source.fn.__closure__ or ())[code.co_freevars.index(name)]
            return self._watch(cell, "cell_contents", cell.cell_contents)
        if name in source.fn.__globals__:
            return self._watch(source.fn.__globals__, name, source.fn.__globals__[name])
        if name in BUILTINS:
            return BUILTINS[name]
        if name in code.co_varnames:
            raise CompileError(
                f"'{name}' is not defined here; a name first bound in a loop, or in only one arm of a "
                "run-time `if`, does not outlive it"
            )
        if hasattr(builtins, name):
            raise CompileError(f"Python's '{name}' is not supported in a kernel")
        raise CompileError(f"the name '{name}' is not defined")

    def attribute(self, holder: Any, name: str) -> Any:
        if isinstance(holder, Unsupported):
            return Unsupported(f"{holder.name}.{name}", holder.reason)
        if isinstance(holder, TritonModule):
            return holder.member(name)
        if name in dtypes.ATTRIBUTES and (holder is tl.dtype or isinstance(holder, ScalarType | PointerType)):
            return dtypes.ATTRIBUTES[name](holder)
        if name == "type" and not hasattr(holder, name):
            return dtypes.ConstantType(holder)
        if isinstance(holder, ModuleType) and holder.__name__.startswith("tilewright.language"):
            return member(holder, name)
        if isinstance(holder, int | float) and (name in ("dtype", "shape") or is_method(name)):
            holder = to_tensor(holder)
        if name == "value" and (isinstance(holder, Tensor) or not hasattr(holder, name)):
            return holder  # of a constexpr
        if isinstance(holder, ScalarType | PointerType | dtypes.BlockType) and setting().triton:
            holder = holder if hasattr(holder, name) else as_tritons(holder)
        if isinstance(holder, Aggregate):
            return getattr(holder, name)
        value = getattr(holder, name)
        # A property or a method is made anew each time, so its identity says nothing.
        is_stored = hasattr(holder, "__dict__") and getattr(holder, name) is value
        if is_stored and not _is_ours(holder):
            return self._watch(holder, name, value)
        return self._computed(holder, f".{name}", lambda: getattr(holder, name))

    def lookup(self, holder: Any, name: str, *default: Any) -> Any:
        """Python's `getattr`."""
        if default and not self.has(holder, name):
            return default[0]
        return self.attribute(holder, name)

    def has(self, holder: Any, name: str) -> bool:
        """Python's `hasattr`."""
        return hasattr(holder.theirs if isinstance(holder, TritonModule) else holder, name)

    def item(self, holder: Any, index: Any) -> Any:
        if isinstance(holder, dict) and setting().triton and index not in holder:
            index = as_tritons(index)
        return self._computed(holder, f"[{index!r}]", lambda: holder[index])

    def _computed(self, holder: Any, what: str, read: Callable[[], Any]) -> Any:
        value = adopt(read())
        is_mutable = not _is_ours(holder) and not isinstance(
            holder, int | float | str | tuple | dict | enum.Enum
        )
        if is_mutable and isinstance(value, int | float | str | None):
            self._reread(holder, what, lambda: repr(read()))
        return value


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("tilewright", "triton", "torch", "numpy")


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("tilewright.")
