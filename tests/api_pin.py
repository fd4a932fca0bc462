"""Reads, checks and extends public_api.txt, the list of all that users may rely on.

Each line is a name, a name with its parameters, or `a is b`. `python -m tests.api_pin [NAME ...]` adds new
exports, new optional parameters and the names given, such as `tilewright.Program.explain`. It removes nothing.
"""

import enum
import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import NamedTuple

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "tilewright",
    "tilewright.language",
    "tilewright.ops",
    "tilewright.serving",
    "tilewright.adapters.flashinfer",
    "pto_wsp",
    "pto.rt.npu",
]


class Parameter(NamedTuple):
    kind: str  # "", "positional ", "keyword ", "*" or "**"
    name: str
    default: str  # "" or "=value"


def handles():
    """The classes whose instances users get without importing them."""
    from tilewright.onchip.report import MemoryReport
    from tilewright.runtime.kernel import CompiledKernel, Kernel

    return {cls.__name__: cls for cls in (Kernel, CompiledKernel, MemoryReport)}


def resolve(path):
    module = max((m for m in MODULES if path.startswith(f"{m}.")), key=len, default="")
    first, *members = path.removeprefix(f"{module}.").split(".")
    if module and first not in importlib.import_module(module).__all__:
        raise AttributeError(f"{module} does not export {first}")
    value = getattr(sys.modules[module], first) if module else handles()[first]
    for member in members:
        value = getattr(value, member)
    return getattr(value, "__func__", value)


def parameters_of(function):
    kinds = {
        "POSITIONAL_ONLY": "positional ",
        "KEYWORD_ONLY": "keyword ",
        "VAR_POSITIONAL": "*",
        "VAR_KEYWORD": "**",
    }
    found = []
    for p in inspect.signature(function).parameters.values():
        default = "" if p.default is p.empty else f"={p.default!r}"
        kind = "" if p.name == "self" else kinds.get(p.kind.name, "")
        found.append(Parameter(kind, p.name, "=..." if " at 0x" in default else default))
    return found


def pinned_parameters(line):
    pattern = r"(positional |keyword |\*\*|\*|)(\w+)(=(?:\(.*?\)|<.*?>|'.*?'|[^,]*)|)(?:, |$)"
    return [Parameter(*parts) for parts in re.findall(pattern, line[line.index("(") + 1 : -1])]


def broken_call(old, new):
    """Why a call that `old` allowed may now fail or mean something else, or None."""
    now = {p.name: p for p in new}
    for position, was in enumerate(old):
        if was.name not in now:
            return f"'{was.name}' is gone"
        kind, _, default = now[was.name]
        if kind != was.kind and (kind or "*" in was.kind):
            return f"'{was.name}' is passed in another way"
        if was.kind not in ("keyword ", "**") and new.index(now[was.name]) != position:
            return f"'{was.name}' has moved"
        if was.default and default != was.default:
            return f"the default of '{was.name}' has changed"
    added = [p for p in new if p.name not in {was.name for was in old}]
    return next(
        (f"'{p.name}' is new and required" for p in added if not p.default and "*" not in p.kind), None
    )


def name_in(line):
    return re.match(r"[\w.]+", line)[0]


def broken(line):
    """How the code breaks this line's promise, or None."""
    try:
        value = resolve(name_in(line))
    except AttributeError as error:
        return str(error)
    if "(" in line:
        return broken_call(pinned_parameters(line), parameters_of(value))
    if " is " in line and value is not resolve(line.partition(" is ")[2]):
        return "they are two objects"
    return None


def described(path):
    value = resolve(path)
    if inspect.isfunction(value):
        return f"{path}({', '.join(map(''.join, parameters_of(value)))})"
    return path


def exports():
    """A line for each name in an `__all__`, and for each member of an enum there."""
    homes = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            home = homes.setdefault(id(value), path)
            yield described(path) if home == path else f"{path} is {home}"
            if home == path and isinstance(value, enum.EnumMeta):
                yield from (f"{path}.{member}" for member in value.__members__)


def pinned():
    return PINNED.read_text().splitlines()


if __name__ == "__main__":
    lines = {name_in(line): line for line in [*exports(), *map(described, sys.argv[1:])]}
    for line in pinned():
        if problem := broken(line):
            sys.exit(f"{line}: {problem}")
        lines[name_in(line)] = described(name_in(line)) if "(" in line else line
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines.values())))
