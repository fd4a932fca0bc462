"""Variables hold tiles, constants or tuples of them; loops and branches carry only flat lists of values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tilewright.ir import Value
from tilewright.language.tensor import Tensor, to_tensor


def like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of these items, with the model's field names if it has any."""
    return model._make(items) if hasattr(model, "_make") else tuple(items)


def mapped(apply: Callable[[Any], Any], items: tuple[Any, ...]) -> tuple[Any, ...]:
    return like(items, [apply(item) for item in items])


def at_run_time(value: Any) -> Any:
    """What a plain assignment or a `return` makes of a value: its numbers stop being constants."""
    if type(value) is tuple:
        return mapped(at_run_time, value)
    return to_tensor(value) if isinstance(value, int | float) else value


def flatten(value: Any) -> list[Value]:
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in flatten(item)]
    return [value.value] if isinstance(value, Tensor) else []


def rebuild(form: Any, leaves: Iterator[Value]) -> Any:
    if isinstance(form, tuple):
        return mapped(lambda item: rebuild(item, leaves), form)
    return Tensor(next(leaves)) if isinstance(form, Tensor) else form


def same_form(a: Any, b: Any) -> bool:
    """Whether two values differ only in what their tiles hold."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same_form, a, b))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.value.type == b.value.type
    return a is b or (type(a) is type(b) and a == b)


def form_of(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(form_of, value))})"
    return str(value.value.type) if isinstance(value, Tensor) else repr(value)
