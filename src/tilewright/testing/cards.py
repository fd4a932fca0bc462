"""The accelerators that a machine can be taken for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    backend: str  # as Triton's driver names it
    capability: tuple[int, int]
    shared_bytes: int  # the most that one program can have

    @property
    def arch(self) -> int:
        return 10 * self.capability[0] + self.capability[1]


CARDS = {
    # New enough for bf16, and old enough that libraries take their simpler paths.
    "ampere": Card("tilewright CPU", "cuda", (8, 0), 163 << 10),
    "hopper": Card("NVIDIA H100 (tilewright CPU)", "cuda", (9, 0), 227 << 10),
    # Libraries know this back end as one on which no vendor's instructions can be used.
    "generic": Card("tilewright generic", "cpu", (8, 0), 163 << 10),
    "npu": Card("Ascend910B1", "npu", (0, 0), 192 << 10),
}
DEFAULT_CARD = "ampere"
