"""What a kernel needs of on-chip memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import MemoryOverflowError, SourceLine
from tilewright.notes import Note, place_of


def _source_fields(source: SourceLine | None) -> dict[str, Any]:
    return {"file": source.file, "line": source.line, "text": source.text.strip()} if source else {}


@dataclass(frozen=True)
class BufferReport:
    """Its times count instructions, and it is live at both."""

    name: str  # a temporary is named in brackets, after the operation that makes it
    space: str
    bytes: int  # of all its copies
    offset: int
    first_write: int
    last_read: int
    source: SourceLine | None
    copies: int = 1
    kind: str = "tile"  # or "scratch", which an instruction needs while it runs
    holds: tuple[str, ...] = ()  # every named value that is computed in it

    @property
    def line(self) -> int | None:
        return self.source.line if self.source else None

    @property
    def label(self) -> str:
        names = ", ".join(self.holds[:3]) + ", ..." * (len(self.holds) > 3)
        return (names or self.name) + (f" ({self.copies} copies)" if self.copies > 1 else "")

    def to_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "source"}
        return {**fields, "holds": list(self.holds), **_source_fields(self.source)}


@dataclass(frozen=True)
class VendorEstimate:
    bytes: int  # that its first attempt needs
    fits: bool
    turned_off: tuple[str, ...]
    at_peak: tuple[BufferReport, ...]


def live_at_peak(buffers: list[BufferReport]) -> list[BufferReport]:
    """The buffers that are live when they add up to the most, largest first."""
    changes = [(b.first_write, b.bytes) for b in buffers] + [(b.last_read + 1, -b.bytes) for b in buffers]
    total = most = when = 0
    for time, change in sorted(changes):
        total += change
        if total > most:
            most, when = total, time
    return sorted((b for b in buffers if b.first_write <= when <= b.last_read), key=lambda b: -b.bytes)


def buffer_lines(buffers: list[BufferReport]) -> list[str]:
    width = max((len(buffer.label) for buffer in buffers), default=0)
    return [f"  {b.bytes:>9,} B  {b.label:<{width}}  {place_of(b.source)}".rstrip() for b in buffers]


@dataclass(frozen=True)
class MemoryReport:
    """What a kernel needs of each on-chip memory, buffer by buffer."""

    kernel: str
    target: str
    peak_bytes: Mapping[str, int]  # the end of the highest buffer in each space
    capacity_bytes: Mapping[str, int]
    buffers: tuple[BufferReport, ...]
    notes: tuple[Note, ...] = ()
    workspace_bytes: int = 0  # of global memory for each running program
    vendor: VendorEstimate | None = None
    refusal: Note | None = None  # what the target cannot do at any tile size

    @property
    def overflowing(self) -> list[str]:
        return [space for space, peak in self.peak_bytes.items() if peak > self.capacity_bytes[space]]

    @property
    def fits(self) -> bool:
        """Whether every memory holds its peak, and the target has all that the kernel asks for."""
        return not self.overflowing and not self.refusal

    @property
    def vendor_bytes(self) -> int | None:
        """The estimated need of the vendor compiler's first attempt."""
        return self.vendor.bytes if self.vendor else None

    @property
    def vendor_fits(self) -> bool | None:
        """Whether the vendor's compiler is expected to accept the kernel."""
        return self.vendor.fits and not self.refusal if self.vendor else None

    @property
    def vendor_turned_off(self) -> list[str]:
        """The features that the vendor's compiler is expected to give up to make it fit."""
        return list(self.vendor.turned_off) if self.vendor else []

    @property
    def scalar_loops(self) -> list[Note]:
        """The lines that run one element at a time."""
        return [note for note in self.notes if note.message.startswith("scalar loop")]

    def live_at_peak(self, space: str) -> list[BufferReport]:
        """The buffers that are live when this memory, such as "UB", is fullest, largest first."""
        return live_at_peak([buffer for buffer in self.buffers if buffer.space == space])

    def describe_space(self, space: str) -> str:
        peak, capacity = self.peak_bytes[space], self.capacity_bytes[space]
        verdict = f"overflows by {peak - capacity:,} B" if peak > capacity else "fits"
        head = f"{space} needs {peak:,} of {capacity:,} B and {verdict}. Live at the peak:"
        return "\n".join([head, *buffer_lines(self.live_at_peak(space))])

    def overflow_error(self, remark: str = "", loc: SourceLine | None = None) -> MemoryOverflowError:
        spaces = self.overflowing
        parts = [f"{self.kernel} does not fit on {self.target}.", *map(self.describe_space, spaces), remark]
        largest = self.live_at_peak(spaces[0])[0].source if spaces else None
        return MemoryOverflowError("\n".join(filter(None, parts)), loc or largest, self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "target": self.target,
            "fits": self.fits,
            "refusal": self.refusal
            and {"message": self.refusal.message, **_source_fields(self.refusal.source)},
            "peak_bytes": dict(self.peak_bytes),
            "capacity_bytes": dict(self.capacity_bytes),
            "workspace_bytes": self.workspace_bytes,
            "vendor_bytes": self.vendor_bytes,
            "vendor_fits": self.vendor_fits,
            "vendor_turned_off": self.vendor_turned_off,
            "vendor_live_at_peak": [b.to_dict() for b in self.vendor.at_peak] if self.vendor else [],
            "buffers": [buffer.to_dict() for buffer in self.buffers],
            "notes": [{"message": note.message, **_source_fields(note.source)} for note in self.notes],
        }

    def __str__(self) -> str:
        spaces = [self.describe_space(space) for space, peak in self.peak_bytes.items() if peak]
        verdict = f"{self.kernel} {'fits' if self.fits else 'does not fit'} on {self.target}."
        return "\n".join([verdict, *spaces, *map(str, filter(None, (self.refusal, *self.notes)))])
