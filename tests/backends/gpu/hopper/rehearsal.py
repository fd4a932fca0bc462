"""Runs a warp-specialised schedule on the host: its roles take random turns, and its copies and products end late.

It raises `Hazard` for a deadlock, and for a stage that is read or overwritten at the wrong time.
"""

import itertools
import math
import random
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from tilewright.backends.base import Executable
from tilewright.backends.gpu.backend import GpuBackend
from tilewright.backends.gpu.hopper.ops import Face
from tilewright.backends.gpu.hopper.pipeline import prepare, schedule_of
from tilewright.backends.gpu.tensor_maps import maps_of, requirements_of
from tilewright.backends.interpreter import InterpreterExecutable
from tilewright.backends.interpreter.memory import Memory
from tilewright.backends.interpreter.program import Program, scalar_values
from tilewright.buffers import Buffer
from tilewright.ir import OPS, Op, PointerType, TileType, Value
from tilewright.targets import TARGETS

RESIDENT = 3  # programs of a persistent launch


class Hazard(AssertionError):
    pass


class Mbarrier:
    def __init__(self, arrivals):
        self.arrivals, self.pending, self.outstanding, self.phases = arrivals, arrivals, 0, 0

    def change(self, arrived=0, outstanding=0):
        self.pending -= arrived
        self.outstanding += outstanding
        if self.pending < 0:
            raise Hazard("a barrier got more arrivals than its phase takes")
        if not self.pending and not self.outstanding:
            self.pending, self.phases = self.arrivals, self.phases + 1


class Multiprocessor:
    """What the roles of one program share. Only the role whose turn it is runs."""

    def __init__(self, rng):
        self.rng, self.tiles, self.barriers, self.events = rng, {}, {}, []
        self.reading, self.writing = Counter(), Counter()
        self.filled = set()
        self.baton, self.error = threading.Semaphore(0), None

    def tile(self, tile):
        if tile not in self.tiles:
            self.tiles[tile] = np.full((tile.copies, *tile.shape), 77, tile.dtype.numpy)
        return self.tiles[tile]

    def barrier(self, barrier, slot):
        assert 0 <= slot < barrier.stages
        return self.barriers.setdefault((barrier, int(slot)), Mbarrier(barrier.arrivals))

    def begin_read(self, tile, slot):
        if self.writing[tile, int(slot)] or (tile, int(slot)) not in self.filled:
            raise Hazard(f"{tile.name}[{slot}] is read too early")
        self.reading[tile, int(slot)] += 1

    def begin_write(self, tile, slot):
        if self.reading[tile, int(slot)]:
            raise Hazard(f"{tile.name}[{slot}] is overwritten while it is read")
        self.writing[tile, int(slot)] += 1
        self.filled.add((tile, int(slot)))

    def run(self, roles):
        threads = [threading.Thread(target=role.play, daemon=True) for role in roles]
        for thread in threads:
            thread.start()
        weights = {role: self.rng.choice([1, 4, 30]) for role in [*roles, None]}
        try:
            while not self.error and (self.events or not all(role.is_done for role in roles)):
                ready = [role for role in roles if not role.is_done and role.can_go()] + [None] * bool(
                    self.events
                )
                if not ready:
                    raise Hazard(f"deadlock at {[role.waits_for for role in roles]}")
                (chosen,) = self.rng.choices(ready, [weights[role] for role in ready])
                if chosen is None:
                    self.events.pop(self.rng.randrange(len(self.events)))()
                else:
                    chosen.turn.release()
                    self.baton.acquire()
        finally:
            for role, thread in zip(roles, threads):
                role.is_dismissed = True
                role.turn.release()
                thread.join()
        if self.error:
            raise self.error


class Role(Program):
    def __init__(self, launch, unit, function, program_id, group):
        super().__init__(launch.memory, program_id, launch.grid)
        self.launch, self.unit, self.function, self.group = launch, unit, function, group
        self.turn, self.is_done, self.is_dismissed = threading.Semaphore(0), False, False
        self.can_go, self.waits_for = lambda: True, None
        self.products, self.copies, self.sends = [], [], []

    def play(self):
        self.turn.acquire()
        try:
            if not self.is_dismissed:
                with np.errstate(all="ignore"):
                    self.run(self.function.body, scalar_values(self.function, self.launch.arguments))
                if self.products or any(not send.is_read for send in self.sends):
                    raise Hazard("a role ends with work in flight")
        except BaseException as error:
            self.unit.error = self.unit.error or error
        self.is_done, self.waits_for = True, None
        self.unit.baton.release()

    def pause(self, until=lambda: True, reason=None):
        self.can_go, self.waits_for = until, reason
        self.unit.baton.release()
        self.turn.acquire()
        if self.is_dismissed:
            raise SystemExit

    def later(self, tile, slot, write, done=lambda: None):
        def event():
            write()
            self.unit.writing[tile, int(slot)] -= 1
            done()

        self.unit.begin_write(tile, slot)
        self.unit.events.append(event)

    def seen(self, face, slot):
        whole = self.unit.tile(face.tile)[int(slot)]
        whole = whole.T if face.transposed else whole
        whole = np.split(whole, face.shares)[self.group % face.shares]
        return np.split(whole, face.abreast, -1)[self.group % face.abreast]

    def piece(self, tile, slot, piece, rows):
        strip, row = divmod(int(piece) * rows, tile.shape[0])
        return self.unit.tile(tile)[
            int(slot), row : row + rows, strip * tile.width : (strip + 1) * tile.width
        ]

    def _check_arrived(self, op, operands):
        if op.name not in ("mma", "mma.wait", "relayout"):  # a product may add to one that is running
            super()._check_arrived(op, operands)

    def _store(self, op, *operands):
        self.pause()
        super()._store(op, *operands)

    def _group(self, op):
        return [np.int32(self.group)]

    def _barrier_wait(self, op, slot, parity):
        barrier = self.unit.barrier(op.attrs["barrier"], slot)
        self.pause(lambda: barrier.phases % 2 != parity, f"{op.attrs['barrier'].name}[{slot}]")

    def _barrier_arrive(self, op, slot):
        if slot >= 0 or not op.attrs.get("if_any"):
            self.unit.barrier(op.attrs["barrier"], slot).change(arrived=1)
        self.pause()

    def _barrier_expect(self, op, slot):
        self.unit.barrier(op.attrs["barrier"], slot).change(arrived=1, outstanding=op.attrs["bytes"])

    def _barrier_await_copies(self, op, slot):
        barrier = self.unit.barrier(op.attrs["barrier"], slot)
        for watchers in self.copies:
            barrier.change(outstanding=1)
            watchers.append(barrier)

    def _shared_fetch(self, op, slot, piece, *coordinates):
        tile, own, barrier = op.attrs["tile"], op.attrs["map"], self.unit.barrier(op.attrs["barrier"], slot)
        to = self.piece(tile, slot, piece, own.box[-2])
        self.later(
            tile,
            slot,
            lambda: np.copyto(to, self.launch.fetch(op, coordinates).reshape(to.shape)),
            lambda: barrier.change(outstanding=-to.nbytes),
        )

    def _shared_copy(self, op, slot, *source):
        self._copy(op, op.attrs["face"].tile, slot, self.seen(op.attrs["face"], slot), *source)

    def _shared_copy_piece(self, op, slot, piece, *source):
        tile = op.attrs["tile"]
        self._copy(op, tile, slot, self.piece(tile, slot, piece, len(source[0])), *source)

    def _copy(self, op, tile, slot, to, pointers, mask=None):
        vector, watchers = op.attrs["vector"], []
        mask = np.ones(pointers.shape, bool) if mask is None else mask
        if vector > 1:
            runs, kept = (x.reshape(-1, vector) for x in (pointers, mask))
            assert (kept == kept[:, :1]).all() and not (runs[kept[:, 0], 0] % 16).any()
            assert (np.diff(runs) == tile.dtype.itemsize).all()

        def done():
            self.copies[:] = [other for other in self.copies if other is not watchers]
            for barrier in watchers:
                barrier.change(outstanding=-1)

        self.copies.append(watchers)
        self.later(tile, slot, lambda: np.copyto(to, self.launch.load(tile.dtype, pointers, mask)), done)

    def _shared_send(self, op, slot, piece, *coordinates):
        tile, send = op.attrs["tile"], SimpleNamespace(is_read=False, is_written=False)
        source = self.piece(tile, slot, piece, op.attrs["map"].box[-2])

        def read():
            values, send.is_read = source.copy(), True
            self.unit.reading[tile, int(slot)] -= 1
            self.unit.events.append(
                lambda: (self.launch.send(op, coordinates, values), setattr(send, "is_written", True))
            )

        self.unit.begin_read(tile, slot)
        self.unit.events.append(read)
        self.sends.append(send)

    def _shared_drain(self, op):
        self.pause(
            lambda: all(s.is_written if op.attrs["written"] else s.is_read for s in self.sends), "drain"
        )

    def _write_now(self, tile, slot, to, values):
        self.unit.begin_write(tile, slot)
        to[...] = values
        self.unit.writing[tile, int(slot)] -= 1

    def _shared_put(self, op, slot, x):
        face = op.attrs["face"]
        part = np.split(x, op.attrs.get("parts", 1), axis=-1)[op.attrs.get("part", 0)]
        self._write_now(face.tile, slot, self.seen(face, slot), part)

    def _shared_patch(self, op, slot, piece, x):
        tile, first = op.attrs["tile"], op.attrs["column"]
        self._write_now(tile, slot, self.piece(tile, slot, piece, len(x))[:, first : first + x.shape[1]], x)

    def _shared_tell(self, op, slot, x):
        tile = op.attrs["tile"]
        self._write_now(tile, slot, self.unit.tile(tile)[int(slot)], x)

    def _shared_hear(self, op, slot):
        return [self._read_now(Face(op.attrs["tile"]), slot)[0]]

    def _shared_fence(self, op):
        pass

    _keep_rolled = _launch_wait = _launch_dependents = _shared_fence

    def _opaque_number(self, op):
        return [np.int32(op.attrs["value"])]

    def _shared_read(self, op, slot):
        return [self._read_now(op.attrs["face"], slot)]

    def _read_now(self, face, slot):
        self.unit.begin_read(face.tile, slot)
        self.unit.reading[face.tile, int(slot)] -= 1
        return self.seen(face, slot).copy()

    def _mma(self, op, acc, *operands):
        sides = list(zip((op.attrs["left"], op.attrs["right"]), operands))
        for face, slot in sides:
            if face:
                self.unit.begin_read(face.tile, slot)
        result = np.empty(op.result.shape, op.result.dtype.numpy)
        self.in_flight[id(result)] = ("mma", result)
        self.products.append((op, result, acc, sides))
        self.pause()
        return [result]

    def _mma_wait(self, op, *values):
        self.pause()
        while len(self.products) > op.attrs["pending"]:
            product, result, acc, sides = self.products.pop(0)
            a, b = (self.seen(face, x) if face else x for face, x in sides)
            result[...] = OPS["dot"].evaluate(product, a, b, acc)
            del self.in_flight[id(result)]
            self.unit.reading.subtract((face.tile, int(slot)) for face, slot in sides if face)
        return values[: len(op.results)]


class Launch:
    """Global memory, as plain loads and as TMA reach it."""

    def __init__(self, function, grid, arguments):
        self.grid, self.arguments = grid, arguments
        named = {p.name: a for p, a in zip(function.params, arguments)}
        self.numbers = {name: a.address if isinstance(a, Buffer) else a for name, a in named.items()}
        buffers = {name: a for name, a in named.items() if isinstance(a, Buffer)}
        anywhere = SimpleNamespace(accesses=[], through=lambda op: frozenset(buffers))
        self.memory = Memory(anywhere, buffers, (1, 1, 1))

    def takes(self, *functions):
        maps = maps_of(*functions)
        aligned = (number.given(self.numbers) % 16 == 0 for m in maps for number in (m.base, *m.strides))
        return all(
            low <= n.given(self.numbers) <= high for n, low, high in requirements_of(*functions)
        ) and all(aligned)

    def load(self, dtype, addresses, mask, padding=0):
        result = np.full(addresses.shape, padding, dtype.numpy)
        result[mask] = self.memory.load(self._access("load", dtype), addresses[mask])
        return result

    def _access(self, name, dtype):
        return Op(name, [Value(TileType(PointerType(dtype)))], results=[Value(TileType(dtype))])

    def _lanes(self, own, coordinates):
        assert int(coordinates[-1]) * own.dtype.itemsize % 16 == 0, "TMA needs an aligned column"
        indices = [int(at) + lanes for at, lanes in zip(coordinates, np.indices(own.box, np.int64))]
        strides = [*(stride.given(self.numbers) for stride in own.strides), own.dtype.itemsize]
        inside = [(i >= 0) & (i < extent.given(self.numbers)) for i, extent in zip(indices, own.extents)]
        return own.base.given(self.numbers) + sum(i * s for i, s in zip(indices, strides)), np.all(
            inside, axis=0
        )

    def fetch(self, op, coordinates):
        own = op.attrs["map"]
        return self.load(own.dtype, *self._lanes(own, coordinates), np.nan if own.pads_with_nan else 0)

    def send(self, op, coordinates, values):
        assert min(coordinates) >= 0, "a TMA store may not start outside its tensor"
        own = op.attrs["map"]
        addresses, inside = self._lanes(own, coordinates)
        self.memory.store(
            self._access("store", own.dtype), addresses[inside], values.reshape(own.box)[inside]
        )


def rehearse(schedule, grid, arguments, rng):
    """Returns False for a launch that the schedule declines."""
    if schedule.is_persistent:
        grid, arguments = (min(math.prod(grid), RESIDENT), 1, 1), [*arguments, *grid]
    launch = Launch(schedule.consumers[0], grid, arguments)
    if not launch.takes(*schedule.roles):
        return False
    for program_id in itertools.product(*map(range, grid)):
        unit = Multiprocessor(rng)
        parts = [
            *((f, 0) for f in schedule.producers),
            *((f, k) for k, f in enumerate(schedule.consumers * schedule.plan.groups)),
        ]
        unit.run([Role(launch, unit, function, program_id, group) for function, group in parts])
    return True


class Rehearsed(Executable):
    runs_on, source = "simulator", ""
    rng = random.Random(0)

    def __init__(self, function, options):
        self.function, self.declined = function, 0
        self.schedule = schedule_of(prepare(function, fuse=True), 227 << 10, options.get("num_stages"))

    def launch(self, grid, arguments):
        if not rehearse(self.schedule, grid, arguments, self.rng):
            self.declined += 1
            InterpreterExecutable(self.function).launch(grid, arguments)

    def files(self):
        return {}


class RehearsingBackend(GpuBackend):
    def compile(self, function, options):
        return Rehearsed(function, options)


TARGET = replace(TARGETS["cuda"], name="rehearsed", backend=f"{__name__}:RehearsingBackend", device="cpu")
