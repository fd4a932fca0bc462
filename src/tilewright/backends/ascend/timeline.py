"""When each pipe would be busy under a simple cost model. Nothing here was measured on a chip."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from tilewright.backends.ascend.pipes import PIPES, Event, core_of
from tilewright.ir import Block, Op
from tilewright.onchip.steps import Step

_TRANSFERS = ("load", "store", "stage", "drain")
_LATENCY = 200  # until a transfer's last bytes arrive. Its pipe starts on the next one meanwhile.
# Cycles to start an instruction, and the bytes that a pipe then handles in each cycle.
_COSTS = {
    **dict.fromkeys(_TRANSFERS, (16, 64)),
    "vector": (16, 256),
    "feed": (16, 256),
    "scalar": (4, 4),
}
_PRODUCT_START, _PRODUCTS_PER_CYCLE = 16, 4096
UNKNOWN_TRIPS = 4
_MOST_DRAWN = {False: 16, True: 2}  # iterations of a loop, and of one over rows or lanes

MODEL = (
    "Modelled, not measured. A transfer holds its pipe for 16 cycles plus one for each 64 bytes, and ends 200 later; "
    "a vector instruction or a move into L0 takes 16 plus one for each 256 bytes; "
    "a product takes 16 plus one for each 4096 multiplications; "
    f"a scalar access takes 4. Tiles are full, branches are taken, and a loop of unknown length runs {UNKNOWN_TRIPS} "
    "times. One microsecond on the time axis stands for one cycle."
)


def _cycles(step: Step) -> int:
    if step.name == "multiply":
        left, right = step.srcs[:2]
        return _PRODUCT_START + left.rows * left.cols * right.cols // _PRODUCTS_PER_CYCLE
    start, rate = _COSTS[step.unit]
    if step.unit == "scalar" and step.name != "arange":
        return start
    return start + max(ref.rows * ref.cols * ref.dtype.itemsize for ref in step.refs) // rate


def _trips(loop: Op) -> int:
    if loop.attrs.get("programs"):
        return 1
    return UNKNOWN_TRIPS if loop.trip_count is None else loop.trip_count


class Timeline:
    def __init__(self, name: str, body: Block) -> None:
        self.name = name
        self.slices: list[tuple[str, str, int, int, Op]] = []  # pipe, name, start, end
        self._free: dict[Any, int] = defaultdict(
            int
        )  # when each pipe is idle, has all done, and each flag is set
        self._copy_of: dict[Op | None, int] = {}
        self._run(body)
        self.cycles = max(self._free.values(), default=0)

    def _run(self, block: Block) -> None:
        free = self._free
        for op in block.ops:
            if isinstance(op, Event):
                flag = op.channel, op.id + self._copy_of.get(op.rotating_loop, 0)
                if op.name == "set":
                    free[flag] = max(free[op.source], free["done", op.source])
                else:
                    free[op.target] = max(
                        free[op.target], free[flag if op.name == "await" else ("done", op.target)]
                    )
            elif isinstance(op, Step) and op.name not in ("wait", "pad"):
                start = max(free[op.unit], free["scalar"] if core_of(op.unit) == "vector" else 0)
                free[op.unit] = start + _cycles(op)
                free["done", op.unit] = free[op.unit] + _LATENCY * (op.unit in _TRANSFERS)
                tile = next((ref.storage.name for ref in op.refs), "")
                self.slices.append((op.unit, f"{op.name} {tile}".strip(), start, free[op.unit], op))
            elif op.traits.loop:
                self._loop(op)
            elif op.regions:
                self._run(
                    op.regions[0] if op.attrs.get("usual") else max(op.regions, key=lambda arm: len(arm.ops))
                )

    def _loop(self, loop: Op) -> None:
        trips = _trips(loop)
        drawn = min(trips, _MOST_DRAWN[bool(loop.attrs.get("per_lane"))])
        before: dict[Any, int] = {}
        for trip in range(drawn):
            self._copy_of[loop], before = trip % loop.attrs.get("depth", 1), dict(self._free)
            self._run(loop.body)
        if trips > drawn:  # the rest go at the pace of the last one
            moved = {key: time for key, time in self._free.items() if time != before.get(key, 0)}
            rest = (trips - drawn) * max(
                (time - before.get(key, 0) for key, time in moved.items()), default=0
            )
            for key, time in moved.items():
                self._free[key] += rest
                if key in PIPES:
                    self.slices.append((key, f"{trips - drawn} more iterations", time, time + rest, loop))

    def to_json(self) -> str:
        """A Chrome trace, which Perfetto opens."""
        used, tracks = {unit for unit, *_ in self.slices}, list(PIPES)
        names = [("process_name", 0, f"{self.name} (modelled, not measured)")]
        names += [
            ("thread_name", tracks.index(u), f"{core_of(u)} core: {PIPES[u]}") for u in tracks if u in used
        ]
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": kind, "pid": 0, "tid": track, "args": {"name": name}}
            for kind, track, name in names
        ]
        for unit, name, start, end, op in self.slices:
            where = {
                "pid": 0,
                "tid": tracks.index(unit),
                "cat": PIPES[unit],
                "args": {"line": op.loc and op.loc.line},
            }
            events.append({"ph": "X", "name": name, "ts": start, "dur": end - start, **where})
        return json.dumps({"otherData": {"model": MODEL}, "traceEvents": events})
