"""A host model of the array. It runs a design's text with its compiled C++, stepping its parts in random order.

It knows nothing of time, of routing or of the cores' own arithmetic.
"""

from __future__ import annotations

import ctypes
import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.backends.aie.design import (
    SHIM_ROW,
    Acquire,
    Call,
    Design,
    Fifo,
    Release,
    Step,
    Transfer,
)
from tilewright.errors import KernelFault

Actor = Iterator[str]  # yields "" after making progress, and otherwise what it is waiting for
_JUNK = 0x7FC1FFC1  # a NaN, as float32 and as two bfloat16


class _Ring:
    def __init__(self, fifo: Fifo) -> None:
        self.objects = np.full((fifo.depth, fifo.words), _JUNK, np.int32)
        self.released = {"Produce": 0, "Consume": 0}

    def acquire(self, name: str, port: str) -> Actor:
        while self.released["Produce"] - self.released["Consume"] == (
            len(self.objects) if port == "Produce" else 0
        ):
            yield f"{'room in' if port == 'Produce' else 'data from'} @{name}"

    def held(self, port: str) -> Any:
        return self.objects[self.released[port] % len(self.objects)]

    def release(self, port: str) -> None:
        if port == "Consume":
            self.held(port)[:] = _JUNK
        self.released[port] += 1


def simulate(design: Design, library: ctypes.CDLL, addresses: Mapping[str, int], seed: int) -> None:
    """`addresses` binds the runtime sequence's arguments. Raises KernelFault if nothing can go on."""
    _Array(design, library, addresses).run(random.Random(seed))


class _Array:
    def __init__(self, design: Design, library: ctypes.CDLL, addresses: Mapping[str, int]) -> None:
        self.design, self.library, self.addresses = design, library, addresses
        self.rings = {name: _Ring(fifo) for name, fifo in design.fifos.items()}
        self.buffers = {name: np.full(words, _JUNK, np.int32) for name, (_, words) in design.buffers.items()}
        self.queues: dict[str, deque[Transfer]] = {name: deque() for name in design.fifos}
        self.tokens: Counter[str] = Counter()
        self.all_issued = False

    def run(self, rng: random.Random) -> None:
        actors = {f"the core on {tile}": self._core(steps, {}) for tile, steps in self.design.cores.items()}
        actors |= {f"the DMA of @{name}": self._dma(name) for name in self.design.fifos}
        actors["the host"] = self._host()
        while actors:
            waits, order = {}, rng.sample(list(actors), len(actors))
            for name in order:
                for _ in range(rng.choice((1, 3, 50))):  # some run far ahead of others
                    outcome = next(actors[name], None)
                    if outcome is None:
                        del actors[name]
                    elif outcome and name not in waits:
                        waits[name] = outcome
                    waits.setdefault(name, "")
                    if outcome != "":
                        break
            if all(waits.values()):
                stuck = "; ".join(f"{name} waits for {what}" for name, what in sorted(waits.items()))
                raise KernelFault(f"deadlock in the AIE design: {stuck}")

    def _core(self, steps: Sequence[Step], held: dict[str, Any]) -> Actor:
        for step in steps:
            if isinstance(step, Acquire):
                yield from self.rings[step.fifo].acquire(step.fifo, step.port)
                held[step.fifo] = self.rings[step.fifo].held(step.port)
            elif isinstance(step, Release):
                self.rings[step.fifo].release(step.port)
                yield ""
            elif isinstance(step, Call):
                memory = self.buffers | held
                values = (memory[x].ctypes.data if isinstance(x, str) else x for x in step.arguments)
                getattr(self.library, step.function)(*map(ctypes.c_int64, values))
            else:
                for _ in range(step.count):
                    yield from self._core(step.body, held)

    def _dma(self, name: str) -> Actor:
        """A shim channel sees a stream of words, so one transfer may end in the middle of an object."""
        ring, queue, filled = self.rings[name], self.queues[name], 0
        port = "Produce" if self.design.fifos[name].producer.row == SHIM_ROW else "Consume"
        while queue or not self.all_issued:
            if not queue:
                yield "a transfer"
                continue
            transfer, done = queue.popleft(), 0
            size = self.design.arguments[transfer.argument]
            host = np.ctypeslib.as_array(
                (ctypes.c_int32 * size).from_address(self.addresses[transfer.argument])
            )
            places = transfer.offset + np.tensordot(transfer.strides, np.indices(transfer.sizes), 1).ravel()
            while done < len(places):
                yield from ring.acquire(name, port)
                room = ring.held(port)[filled:]
                part = places[done : done + len(room)]
                if port == "Produce":
                    room[: len(part)] = host[part]
                else:
                    host[part] = room[: len(part)]
                done, filled = done + len(part), (filled + len(part)) * (len(part) < len(room))
                if not filled:
                    ring.release(port)
                self.tokens[name] += transfer.token and done == len(places)
                yield ""

    def _host(self) -> Actor:
        for command in self.design.sequence:
            if isinstance(command, Transfer):
                self.queues[command.fifo].append(command)
            else:
                while not self.tokens[command.fifo]:
                    yield f"the transfers of @{command.fifo}"
                self.tokens[command.fifo] -= 1
            yield ""
        self.all_issued = True
