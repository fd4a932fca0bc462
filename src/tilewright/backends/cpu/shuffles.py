"""Moves vectors whose lanes lie a few elements apart in memory, or backwards. All are as they lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu import lanes
from tilewright.ir import ElementType

SHORT_STEPS = (-1, 2, 3, 4)  # elements between lanes, for which shuffles beat moving each lane


class Shuffler:
    def __init__(self, code: Writer, width: int, dtype: ElementType, level: int | None = None) -> None:
        self.code, self.width, self.dtype, self.level = code, width, dtype, level

    def _declare(self, vector: str) -> str:
        return self.code.declare(lanes.memory_type(self.dtype), "lanes", vector, self.level)

    def pick(self, sources: Sequence[str], picks: Sequence[tuple[int, int]]) -> str:
        """Lane l of the result is lane `picks[l][1]` of the source `picks[l][0]`."""
        first, *others = sorted({source for source, _ in picks})
        result, places = sources[first], [lane if source == first else 0 for source, lane in picks]
        for other in others or [-1]:
            places = [
                self.width + lane if source == other else at for (source, lane), at in zip(picks, places)
            ]
            second = result if other < 0 else sources[other]
            numbers = ", ".join(map(str, places))
            result = self._declare(f"SHUFFLE(vi{8 * self.dtype.itemsize}, {result}, {second}, {numbers})")
            places = list(range(self.width))
        return result

    def every_other(self, pair: Sequence[str], firsts: tuple[int, int]) -> str:
        """Every other lane of one vector and then of another, each from its own first one, 0 or 1."""
        if (self.width, self.dtype.itemsize) != (8, 4):
            return self.pick(pair, [(k, lane) for k in (0, 1) for lane in range(firsts[k], self.width, 2)])
        # Within halves first, as AVX2 crosses them slowly.
        picks = [(k, half + firsts[k] + lane) for half in (0, 4) for k in (0, 1) for lane in (0, 2)]
        pairs = f"(half_vi64){self.pick(pair, picks)}"
        return f"({lanes.memory_type(self.dtype)})SHUFFLE(half_vi64, {pairs}, {pairs}, 0, 2, 1, 3)"

    def load(self, address: str, step: int, count: str | None) -> str:
        """Reads nothing before the lowest of the `count` lanes, or past the highest."""
        width = self.width
        if step == 1:
            return lanes.load(address, self.dtype, count)
        starts = [1 - width] if step < 0 else [min(k * width, (width - 1) * (step - 1)) for k in range(step)]
        sources = [
            self._declare(
                lanes.load(f"{address} + {start}", self.dtype, "W")
                if count == "W"
                else lanes.load_where(f"{address} + {start}", self.dtype, _reached(start, step, count))
            )
            for start in starts
        ]
        if step == 2:
            return self.every_other(sources, (0, 1))
        holders = [max(lane * step, 0) // width for lane in range(width)]
        return self.pick(sources, [(k, lane * step - starts[k]) for lane, k in enumerate(holders)])

    def store(self, address: str, step: int, count: str | None, vectors: Sequence[str]) -> None:
        """Lane l of `vectors[k]` goes to the element `l * step + k`."""
        if step == 1:
            return self.code.line(lanes.store(address, self.dtype, count, vectors[0]))
        width, sources = self.width, [self._declare(vector) for vector in vectors]
        for start in [1 - width] if step < 0 else range(0, step * width, width):
            places = [divmod(start + lane, step) for lane in range(width)]
            x = self.pick(sources, [(min(k, len(sources) - 1), lane) for lane, k in places])
            masks = [] if count == "W" else [_reached(start, step, count, len(sources))]
            if len(sources) < step:
                masks.append(f"(vi32){{{', '.join(str(-(k < len(sources))) for _, k in places)}}}")
            to = f"{address} + {start}"
            self.code.line(
                lanes.store_where(to, self.dtype, f"({' & '.join(masks)})", x)
                if masks
                else f"STORE({to}, {x});"
            )


def _reached(start: int, step: int, count: str | None, together: int = 1) -> str:
    """Which of the W elements from `start` on lie among the first `count` lanes."""
    if step < 0:
        return f"~first_lanes(W - {count})"
    return f"first_lanes(({count} - 1) * {step} + {together - start})"
