"""Triton's aggregates: records whose methods are jit functions. An instance is a tuple, so loops can carry it."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.foreign import adopt, as_tritons
from tilewright.frontend.source import KernelSource
from tilewright.frontend.structures import flatten


@dataclass(frozen=True)
class Method:
    source: KernelSource
    instance: Aggregate


class Aggregate(tuple[Any, ...]):
    theirs: Any  # the class that the user wrote

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Aggregate:
        return cls(items)

    def __getattr__(self, name: str) -> Any:
        return self._method(name)

    def _method(self, name: str) -> Any:
        function = adopt(getattr(self.theirs, name))
        return (
            Method(function, self)
            if isinstance(function, KernelSource)
            else functools.partial(function, self)
        )


@functools.cache
def _class_for(theirs: Any, fields: tuple[str, ...]) -> type[Aggregate]:
    members = {name: property(operator.itemgetter(k)) for k, name in enumerate(fields)}
    return type(theirs.__name__, (Aggregate,), members | {"theirs": theirs, "__module__": __name__})


def is_aggregate(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "__triton_aggregate__")


def construct(theirs: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Aggregate:
    initialise, made = theirs.hash_attrs[0], SimpleNamespace()
    if isinstance(adopt(initialise), KernelSource):
        raise CompileError(f"{theirs.__name__}.__init__ cannot be a jit function")
    if inspect.isfunction(initialise):
        call_builtin(functools.partial(initialise, made), args, kwargs)
    else:  # a constexpr_function
        initialise.fn(made, *as_tritons(tuple(args)), **{name: as_tritons(x) for name, x in kwargs.items()})
    fields = tuple(sorted(vars(made)))
    return _class_for(theirs, fields)(adopt(getattr(made, name)) for name in fields)


def call_builtin(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls Python that extends Triton's front end as that would: with constants wrapped, but with no builder."""

    def wrapped(value: Any) -> Any:
        is_bare = isinstance(value, tuple) or flatten(value)
        return value if is_bare else sys.modules["triton.language"].constexpr(as_tritons(value))

    extra = {
        name: SimpleNamespace()
        for name in ("_semantic", "_generator")
        if name in inspect.signature(function).parameters
    }
    return function(*map(wrapped, args), **{name: wrapped(x) for name, x in kwargs.items()}, **extra)
