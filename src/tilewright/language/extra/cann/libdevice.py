"""Triton-Ascend's libdevice. It has a few more names, and takes 16-bit floats."""

from __future__ import annotations

from typing import Any

from tilewright.ir import types
from tilewright.language import math, rows, shapes
from tilewright.language.extra import libdevice
from tilewright.language.tensor import Tensor, cast

_OWN: dict[str, Any] = {
    "relu": rows.relu,
    "reciprocal": libdevice.rcp_rn,
    "gamma": libdevice.tgamma,
    "flip": shapes.flip,
}
_OWN |= {"umulhi": math.umulhi, "fdiv": math.fdiv}


def __getattr__(name: str) -> Any:
    function: Any = _OWN.get(name) or getattr(libdevice, name if name[0] != "_" else "")

    def apply(*args: Any, **kwargs: Any) -> Tensor:
        floats = {x.dtype for x in args if isinstance(x, Tensor) and x.dtype.is_floating()}
        if floats not in ({types.fp16}, {types.bf16}):
            return function(*args, **kwargs)
        result = function(*(rows.widened(x) if isinstance(x, Tensor) else x for x in args), **kwargs)
        return cast(result, *floats) if result.dtype.is_floating() else result

    apply.__name__ = name
    return globals().setdefault(name, apply)
