"""Strings that may hold run-time values, as f-strings, `str.format` and `%` make them."""

from __future__ import annotations

import itertools
import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from tilewright.language.dtypes import spelled
from tilewright.language.tensor import Tensor


class Text(NamedTuple):
    """A string with run-time values in it: a template for `str.format`, and a value for each of its fields."""

    template: str
    values: tuple[Tensor, ...]

    def __add__(self, other: Any) -> Any:
        return joined([self, other]) if isinstance(other, str | Text) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return joined([other, self]) if isinstance(other, str) else NotImplemented

    def __str__(self) -> str:
        return self.template.format(*(_Unknown(str(x.value.type)) for x in self.values))


class _Unknown(str):
    def __format__(self, spec: str) -> str:
        return str(self)


def as_text(piece: str | Text) -> Text:
    return piece if isinstance(piece, Text) else Text(piece.replace("{", "{{").replace("}", "}}"), ())


def joined(pieces: Iterable[str | Text], separator: str = "") -> str | Text:
    texts = [*map(as_text, pieces)]
    template = as_text(separator).template.join(text.template for text in texts)
    values = tuple(x for text in texts for x in text.values)
    return Text(template, values) if values else template.format()


def formatted(value: Any, conversion: str = "", spec: str = "") -> str | Text:
    """What `f"{value!conversion:spec}"` gives."""
    if isinstance(value, Tensor):
        format(0.0 if value.dtype.is_floating() else 0, spec)  # a bad one fails now, with its line
        return Text(f"{{:{spec}}}" if spec else "{}", (value,))
    if isinstance(value, Text):
        return value
    if type(value) is tuple and not spec:
        items = joined((formatted(item, "r") for item in value), ", ")
        return joined(["(", items, ",)" if len(value) == 1 else ")"])
    shown = {"r": repr, "s": str, "a": ascii}[conversion](value) if conversion else spelled(value)
    return format(shown, spec)


def as_str(value: Any = "") -> str | Text:
    return formatted(spelled(value), "s")


def as_repr(value: Any) -> str | Text:
    return formatted(value, "r")


def filled_in(template: str, /, *args: Any, **kwargs: Any) -> str | Text:
    """`template.format(*args, **kwargs)`."""
    parser, positions, pieces = string.Formatter(), itertools.count(), list[str | Text]()
    for literal, field, spec, conversion in parser.parse(template):
        pieces.append(literal)
        if field is not None:
            value, _ = parser.get_field(field or str(next(positions)), args, kwargs)
            pieces.append(formatted(value, conversion or "", (spec or "").format(*args, **kwargs)))
    return joined(pieces)


def interpolated(template: str, given: Any) -> str | Text:
    """`template % given`."""
    values = given if type(given) is tuple else (given,)
    if not any(isinstance(value, Tensor) for value in values):
        return template % (tuple(map(spelled, values)) if values is given else spelled(given))
    pieces: list[Any] = re.split(r"(%[-+ #\d.]*[a-zA-Z%])", template)
    fields = [k for k in range(1, len(pieces), 2) if pieces[k] != "%%"]
    for k, value in zip(fields, values, strict=True):
        spec = "" if pieces[k][-1] in "sr" else pieces[k][1:].replace("i", "d").replace("-", "<")
        pieces[k] = formatted(value, "", spec) if isinstance(value, Tensor) else pieces[k] % (spelled(value),)
    return joined("%" if k % 2 and k not in fields else piece for k, piece in enumerate(pieces))
