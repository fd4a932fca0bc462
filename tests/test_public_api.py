"""Pins every public name and signature. A line of public_api.txt may gain optional parameters, but never goes.

A class's public members are those that the manual names. Run this file to rewrite the list after an addition.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

from tilewright.onchip.report import MemoryReport
from tilewright.runtime.kernel import CompiledKernel, Kernel

PINNED = Path(__file__).with_name("public_api.txt")
MANUAL = "".join(page.read_text() for page in PINNED.parents[1].glob("docs/*.md"))
MODULES = [
    "tilewright",
    "tilewright.language",
    "tilewright.ops",
    "tilewright.serving",
    "pto_wsp",
    "pto.rt.npu",
]


def spelled(parameter):
    star = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**", parameter.KEYWORD_ONLY: "keyword "}
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return star.get(parameter.kind, "") + parameter.name + ("=..." if " at 0x" in default else default)


def is_public(cls, member):
    if member == "__init__":
        return re.search(rf"\b{cls.__name__}\(", MANUAL)
    is_own = not member.startswith("_") and not hasattr(Exception, member)
    return is_own and re.search(rf"[.`]{member}[`(]", MANUAL)


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{name}({', '.join(map(spelled, inspect.signature(value).parameters.values()))})"
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (name, *(f"{name}.{member}" for member in value.__members__))
    elif inspect.isclass(value):
        yield name
        for member, attribute in inspect.getmembers(value):
            if is_public(value, member):
                yield from describe(f"{name}.{member}", getattr(attribute, "__func__", attribute))
    else:
        yield name


def current():
    lines, seen = [], {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            first = seen.setdefault(id(value), path)
            lines += describe(path, value) if first == path else [f"{path} is {first}"]
    handles = Kernel, CompiledKernel, MemoryReport  # users get these without importing them
    return lines + [line for cls in handles for line in describe(cls.__name__, cls)]


def test_nothing_that_was_released_has_changed():
    assert set(PINNED.read_text().splitlines()) - set(current()) == set()


def test_every_export_is_pinned():
    pinned = {re.match(r"[\w.]+", line)[0] for line in PINNED.read_text().splitlines()}
    for module in map(importlib.import_module, MODULES):
        assert {f"{module.__name__}.{name}" for name in module.__all__} <= pinned


if __name__ == "__main__":
    PINNED.write_text("\n".join(current()) + "\n")
