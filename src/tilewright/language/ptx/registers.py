"""PTX's registers. Each holds the tile that was last written, and is read in whichever type an instruction names."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import ScalarType, types
from tilewright.language.math import where
from tilewright.language.tensor import Tensor, cast, constant

TYPES: dict[str, ScalarType] = {
    **{f"{k}{bits}": types.integer_type(bits, signed=k == "s") for k in "bus" for bits in (8, 16, 32, 64)},
    **{"pred": types.i1, "f16": types.fp16, "bf16": types.bf16, "f32": types.fp32, "f64": types.fp64},
}
# Two lanes in one register.
PAIRS = {f"{name}x2": TYPES[name] for name in ("f16", "bf16", "f32", "s16", "u16")}


def word(bits: int) -> ScalarType:
    return types.integer_type(max(bits, 8), signed=False)


def viewed(x: Tensor, dtype: Any) -> Tensor:
    """The low bits as this type. A signed integer is extended with its sign, and anything else with zeros."""
    if x.dtype.is_bool() or dtype.is_bool():
        return cast(x, dtype)
    if x.dtype.bits == dtype.bits:
        return cast(x, dtype, bitcast=True)
    whole = x if x.dtype.is_int() else cast(x, word(x.dtype.bits), bitcast=True)
    return cast(cast(whole, word(dtype.bits)), dtype, bitcast=True)


def packed(lanes: Sequence[Tensor]) -> Tensor:
    """The first lane takes the lowest bits."""
    if len(lanes) == 1:
        return lanes[0]
    bits = lanes[0].dtype.bits
    if bits * len(lanes) not in (16, 32, 64):
        raise CompileError(f"{len(lanes)} lanes of {lanes[0].dtype} do not fill a register")
    total = constant(0, word(bits * len(lanes)))
    for k, lane in enumerate(lanes):
        total |= cast(viewed(lane, word(bits)), total.dtype) << k * bits
    return total


def unpacked(x: Tensor, dtype: Any, count: int) -> list[Tensor]:
    if count == 1:
        return [viewed(x, dtype)]
    if dtype.bits * count not in (16, 32, 64):
        raise CompileError(f"{count} lanes of {dtype} do not fill a register")
    return [viewed(viewed(x, word(dtype.bits * count)) >> k * dtype.bits, dtype) for k in range(count)]


@dataclass
class _Register:
    bits: int
    content: Tensor | None = None


class Registers:
    def __init__(self) -> None:
        self.scopes: ChainMap[str, _Register] = ChainMap()

    def declare(self, name: str, bits: int, alias: str | None = None) -> None:
        self.scopes[name] = _Register(bits) if alias in (None, name) else self._named(str(alias))

    def _named(self, name: str) -> _Register:
        if name not in self.scopes:
            raise CompileError(f"'{name}' is no declared register")
        return self.scopes[name]

    def read(self, name: str) -> Tensor:
        if (content := self._named(name).content) is None:
            raise CompileError(f"the register '{name}' is read before it is written")
        return content

    def result(self, name: str) -> Tensor:
        """An output that was never written is a dummy, which Triton asks of assembly that only has an effect."""
        content = self._named(name).content
        return constant(0, types.u32) if content is None else content

    def write(self, name: str, x: Tensor, active: Tensor | None = None) -> None:
        if name == "_":
            return
        register = self._named(name)
        if x.dtype.bits != register.bits:
            x = viewed(x, types.i1 if register.bits == 1 else word(register.bits))
        if active is not None and register.content is not None:
            x = where(active, x, viewed(register.content, x.dtype))
        register.content = x
