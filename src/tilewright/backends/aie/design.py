"""A design, as it is printed, parsed, checked and simulated. Every size counts 4-byte words."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

WORD = 4
COLUMNS = {"npu1": 4, "npu2": 8}
SHIM_ROW, MEMORY_ROW, FIRST_CORE_ROW, ROWS = 0, 1, 2, 6
STACK_BYTES = 1024


class Limits(NamedTuple):
    memory: int  # bytes
    channels: int  # in each direction
    descriptors: int
    locks: int


SHIM, MEMORY_TILE, CORE = Limits(0, 2, 16, 16), Limits(512 << 10, 6, 48, 64), Limits(64 << 10, 2, 16, 16)
LARGEST_SIZE, LARGEST_STRIDE, LARGEST_REPEAT = 1023, 1 << 20, 64  # of a strided shim transfer


class Tile(NamedTuple):
    column: int
    row: int

    @property
    def limits(self) -> Limits:
        return {SHIM_ROW: SHIM, MEMORY_ROW: MEMORY_TILE}.get(self.row, CORE)

    def __str__(self) -> str:
        return f"tile ({self.column}, {self.row})"


@dataclass(frozen=True)
class Fifo:
    producer: Tile
    consumer: Tile
    depth: int
    words: int  # in one object


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[str | int, ...]  # a buffer, the object held of a FIFO, or a 64-bit constant


@dataclass(frozen=True)
class Acquire:
    fifo: str
    port: str  # "Produce" or "Consume"


@dataclass(frozen=True)
class Release:
    fifo: str
    port: str


@dataclass(frozen=True)
class Repeat:
    count: int
    body: tuple[Step, ...]


Step = Call | Acquire | Release | Repeat


@dataclass(frozen=True)
class Transfer:
    """Starts a shim DMA between a FIFO and an argument of the runtime sequence."""

    fifo: str
    argument: str
    offset: int
    sizes: tuple[int, ...]  # four, the outermost first
    strides: tuple[int, ...]
    descriptor: int = 0
    token: bool = False  # whether a wait may follow

    @property
    def span(self) -> range:
        return range(
            self.offset, self.offset + 1 + sum((n - 1) * s for n, s in zip(self.sizes, self.strides))
        )


@dataclass(frozen=True)
class Wait:
    fifo: str


@dataclass
class Design:
    device: str
    functions: dict[str, tuple[int | None, ...]] = field(
        default_factory=dict
    )  # a memref's size, or None for i64
    tiles: list[Tile] = field(default_factory=list)
    buffers: dict[str, tuple[Tile, int]] = field(default_factory=dict)
    fifos: dict[str, Fifo] = field(default_factory=dict)
    cores: dict[Tile, tuple[Step, ...]] = field(default_factory=dict)
    arguments: dict[str, int] = field(default_factory=dict)
    sequence: list[Transfer | Wait] = field(default_factory=list)
