"""Assertions and printing, at compile time and at run time."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.language.context import builder, setting
from tilewright.language.dtypes import spelled
from tilewright.language.tensor import Tensor, to_tensor, truth
from tilewright.language.text import Text, as_text, formatted, joined


def static_assert(cond: Any, msg: str = "") -> None:
    """Stops the compile with `msg` unless the compile-time `cond` is true."""
    if not cond:
        raise CompileError(f"static_assert failed{': ' if msg else ''}{msg}")


def static_print(*values: Any, **options: Any) -> None:
    """Prints while the kernel compiles: constants as they are, and the types of run-time values."""
    print(*(v.value.type if isinstance(v, Tensor) else spelled(v) for v in values), **options)


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """On `cpu_sim`, raises KernelFault with `msg` if `cond` is false in a lane that `mask` selects."""
    holds, message = truth(cond) if mask is None else truth(cond) | ~truth(mask), formatted(msg)
    if isinstance(message, Text) and setting().debugs:
        builder().append("assert", [x.value for x in (holds, *message.values)], message=message.template)
    else:
        builder().append("assert", [holds.value], message=str(message))


def device_print(prefix: str, *args: Any, hex: bool = False) -> None:
    """Prints `prefix` and the values of `args` from each program that gets here; with `hex`, their bits."""
    if isinstance(prefix, Text):
        return python_print(prefix, *args)
    if not isinstance(prefix, str):
        raise CompileError(f"the first argument of device_print must be a string, not {prefix!r}")
    builder().append(
        "print", [to_tensor(x).value for x in args], [], prefix=prefix, **{"hex": True} if hex else {}
    )


def python_print(*args: Any, **options: Any) -> None:
    """`device_print` where Triton would take the arguments, and otherwise Python's `print`."""
    if unknown := options.keys() - {"sep", "end", "flush", "hex"}:
        raise CompileError(f"print has no parameter '{unknown.pop()}' in a kernel")
    is_tritons = (
        args and isinstance(args[0], str) and all(isinstance(x, Tensor | int | float) for x in args[1:])
    )
    if options.get("hex") or (is_tritons and not options.keys() & {"sep", "end"}):
        return device_print(*args, hex=options.get("hex", False))
    sep, end = (
        default if options.get(k) is None else options[k] for k, default in (("sep", " "), ("end", "\n"))
    )
    text = as_text(joined(map(formatted, args), sep))
    attrs = {"template": text.template + as_text(end).template} if setting().debugs else {}
    builder().append("print", [x.value for x in text.values], [], prefix=text.template, **attrs)


def warn_if_negative(number: Tensor, template: str) -> None:
    """A KernelWarning at run time, on a target that can give one."""
    if setting().debugs or setting().is_watched:
        builder().append("warn", [(number < 0).value, number.value], message=template)
