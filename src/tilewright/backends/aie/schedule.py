"""Lays tasks out on the array: each core's program, and the host's list of transfers."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.backends.aie.core import CoreProgram
from tilewright.backends.aie.design import (
    COLUMNS,
    FIRST_CORE_ROW,
    LARGEST_SIZE,
    LARGEST_STRIDE,
    SHIM,
    SHIM_ROW,
    WORD,
    Acquire,
    Call,
    Design,
    Fifo,
    Release,
    Repeat,
    Step,
    Tile,
    Transfer,
    Wait,
)
from tilewright.backends.base import Argument, Grid
from tilewright.backends.interpreter.program import Program, scalar_values
from tilewright.buffers import Buffer
from tilewright.errors import CompileError, KernelFault
from tilewright.ir import Block, Names, Op
from tilewright.ir.arithmetic import Array

CORES_PER_COLUMN = SHIM.channels  # each core needs a channel of its column's shim, in each direction
_QUEUED = 4  # transfers that are started on one channel before a wait
_MOST_ITERATIONS = 1 << 20  # of one task's loops, which the host's sequence writes out


class SequenceTooLong(CompileError):
    """The loops around a task's transfers run too often to be written out."""


@dataclass(frozen=True)
class Task:
    worker: int
    program_id: tuple[int, int, int]
    grid: Grid
    arguments: Sequence[Argument]


def design_for(program: CoreProgram, tasks: Sequence[Task], serial: bool) -> tuple[Design, dict[str, int]]:
    """The design, and the address that each argument of its runtime sequence stands for."""
    design, columns = Design(program.target.arch), COLUMNS[program.target.arch]
    workers = [task.worker % (columns * CORES_PER_COLUMN) for task in tasks]
    places = [Tile(worker % columns, FIRST_CORE_ROW + worker // columns) for worker in workers]
    sharing = Counter(tile.column for tile in set(places))
    fifos = {
        tile: _add_core(design, program, tile, SHIM.channels // sharing[tile.column])
        for tile in sorted(set(places))
    }
    traces = [_Trace(program, task, _state_of(tile), fifos[tile]) for task, tile in zip(tasks, places)]
    for tile in fifos:
        design.cores[tile] = _rolled(trace.steps for trace, place in zip(traces, places) if place == tile)
    pairs = list(zip(places, traces))
    for together in ([pair] for pair in pairs) if serial else [pairs]:
        queues: dict[Tile, deque[Transfer]] = {tile: deque() for tile, _ in together}
        for tile, trace in together:
            queues[tile].extend(trace.transfers)
        while any(queues.values()):
            design.sequence += _wave(design, queues, sharing)
    for name, parameters in program.functions.items():
        stream = program.split.streams[int(name[4:])] if name.startswith("move") else None
        moved = [program.split.object_words(stream.is_input)] if stream else [None] * len(parameters)
        design.functions[name] = (program.state_words, *moved)
    return design, _rebase(design)


def _state_of(tile: Tile) -> str:
    return f"state_{tile.column}_{tile.row}"


def _add_core(design: Design, program: CoreProgram, tile: Tile, channels: int) -> dict[tuple[str, bool], str]:
    """Returns the FIFO of each operand, as an input or an output."""
    shim, fifos = Tile(tile.column, SHIM_ROW), dict[tuple[str, bool], str]()
    design.tiles += [shim, tile] if shim not in design.tiles else [tile]
    design.buffers[_state_of(tile)] = (tile, program.state_words)
    for is_input, ends in ((True, (shim, tile)), (False, (tile, shim))):
        for k, (operands, depth) in enumerate(program.split.channels(is_input, channels)):
            name = f"{'in' if is_input else 'out'}{k}_{tile.column}_{tile.row}"
            design.fifos[name] = Fifo(*ends, depth, program.split.object_words(is_input))
            fifos |= {(operand, is_input): name for operand in operands}
    return fifos


def _rolled(parts: Iterable[tuple[Step, ...]]) -> tuple[Step, ...]:
    """Equal neighbours become a loop."""
    runs = ((body, len(list(group))) for body, group in itertools.groupby(parts) if body)
    return tuple(step for body, count in runs for step in (body if count == 1 else [Repeat(count, body)]))


class _Trace(Program):
    """Interprets the addresses of one task. Its transfers' offsets are still whole addresses, in words."""

    def __init__(
        self, program: CoreProgram, task: Task, state: str, fifos: dict[tuple[str, bool], str]
    ) -> None:
        super().__init__(None, task.program_id, task.grid)  # type: ignore[arg-type]
        function = program.split.addresses
        self.program, self.state, self.fifos = program, state, fifos
        self.arguments = {p.name: argument for p, argument in zip(function.params, task.arguments)}
        self.transfers: list[Transfer] = []
        self.iterations: list[tuple[Step, ...]] = []
        self.trips = 0
        with np.errstate(all="ignore"):
            values = dict(zip(self.arguments, scalar_values(function, task.arguments)))
            queries = {"program_id": task.program_id, "num_programs": task.grid}
            given = (_bits(values[x]) if isinstance(x, str) else queries[x[0]][x[1]] for x in program.given)
            self.steps: tuple[Step, ...] = (Call("begin", (state, *given)),)
            super().run(function.body, list(values.values()))

    def run(self, block: Block, arguments: Sequence[Array] = ()) -> list[Array]:
        yields = super().run(block, arguments)
        if block.params:  # the end of a loop's body
            self.iterations.append(self.steps)
            self.steps = ()
        return yields

    def _for(self, op: Op, *operands: Array) -> Sequence[Array]:
        start, stop, step = map(int, operands[:3])
        self.trips += max(-((start - stop) // step), 0) if step > 0 or op.counts_down else 0
        if self.trips > _MOST_ITERATIONS:
            raise SequenceTooLong(
                f"the runtime sequence lists every transfer, so a task's loops may run {_MOST_ITERATIONS:,} "
                f"times in all; this one goes from {start:,} to {stop:,} in steps of {step:,}",
                op.loc,
            )
        before, outer = self.steps, self.iterations
        self.steps, self.iterations = (), []
        results = super()._for(op, *operands)
        self.steps, self.iterations = before + _rolled(self.iterations), outer
        return results

    def _aie_step(self, op: Op) -> None:
        if op.attrs["function"] in self.program.functions:
            self.steps += (Call(op.attrs["function"], (self.state,)),)

    def _aie_transfer(self, op: Op, pointers: Array) -> None:
        stream, addresses = self.program.split.streams[op.attrs["stream"]], np.atleast_1d(pointers)
        fifo, port = self.fifos[stream.operand, stream.is_input], "Consume" if stream.is_input else "Produce"
        one = (
            Acquire(fifo, port),
            Call(f"move{op.attrs['stream']}", (self.state, fifo)),
            Release(fifo, port),
        )
        self.steps += _rolled(
            [one] * (stream.tile.nbytes // WORD // self.program.split.object_words(stream.is_input))
        )
        size, buffer = stream.tile.element.itemsize, self.arguments[stream.operand]
        if isinstance(buffer, Buffer) and buffer.owner is not None:
            if not buffer.storage[0] <= addresses.min() <= addresses.max() <= buffer.storage[1] - size:
                raise KernelFault(f"this transfer leaves '{stream.operand}'", stream.loc, self.program_id)
        start = int(addresses.flat[0])
        axes = [
            (n, int(addresses.take(1, axis).flat[0]) - start)
            for axis, n in enumerate(addresses.shape)
            if n > 1
        ]
        axes = _merged([*axes, (size, 1)])
        if any(n % WORD for n in (start, axes[-1][0], *(stride for _, stride in axes[:-1]))):
            strides = [stride for _, stride in axes[:-1]]
            raise CompileError(
                f"a DMA moves whole {WORD}-byte words, but this part of '{stream.operand}' starts at byte "
                f"{start % WORD} of one, in runs of {axes[-1][0]} bytes with the strides {strides}",
                stream.loc,
            )
        in_words = [*((n, stride // WORD) for n, stride in axes[:-1]), (axes[-1][0] // WORD, 1)]
        self.transfers += (
            Transfer(fifo, stream.operand, *pattern) for pattern in _patterns(start // WORD, in_words)
        )


def _bits(number: Any) -> int:
    return int(np.asarray(number).view(f"i{number.itemsize}"))


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    if len(axes) < 2:
        return axes
    (count, stride), inner = axes[0], _merged(axes[1:])
    return (
        [(count * inner[0][0], inner[0][1]), *inner[1:]]
        if stride == inner[0][0] * inner[0][1]
        else [axes[0], *inner]
    )


def _patterns(
    offset: int, axes: list[tuple[int, int]]
) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """Access patterns within a shim's limits: the outermost axis is written out until the rest is one."""
    if len(axes) == 1 or (
        len(axes) <= 3 and all(n <= LARGEST_SIZE and 0 < s <= LARGEST_STRIDE for n, s in axes)
    ):
        sizes, strides = zip(*[(1, 0)] * (4 - len(axes)), *axes)
        yield offset, sizes, strides
    else:
        for k in range(axes[0][0]):
            yield from _patterns(offset + k * axes[0][1], axes[1:])


def _wave(
    design: Design, queues: dict[Tile, deque[Transfer]], sharing: Counter[int]
) -> list[Transfer | Wait]:
    """As many of each core's next transfers as may be in flight together, and then waits for them all.

    They are a prefix of what the core does next, so the waits always end.
    """
    wave: list[Transfer] = []
    for tile, queue in queues.items():
        budget, own = SHIM.descriptors // sharing[tile.column], list[Transfer]()
        while queue and len(own) < budget and sum(t.fifo == queue[0].fifo for t in own) < _QUEUED:
            stored, span = [t.span for t in own if design.fifos[t.fifo].producer == tile], queue[0].span
            if any(other.start < span.stop and span.start < other.stop for other in stored):
                break
            first = budget * ((tile.row - FIRST_CORE_ROW) % sharing[tile.column])
            own.append(replace(queue.popleft(), descriptor=first + len(own)))
        wave += own
    last = {transfer.fifo: transfer for transfer in wave}
    return [*(replace(t, token=t is last[t.fifo]) for t in wave), *map(Wait, last)]


def _rebase(design: Design) -> dict[str, int]:
    """Makes each operand one argument that spans all that its transfers touch."""
    spans: dict[str, tuple[int, int]] = {}
    for transfer in (t for t in design.sequence if isinstance(t, Transfer)):
        span = transfer.span
        low, high = spans.get(transfer.argument, (span.start, span.stop))
        spans[transfer.argument] = min(low, span.start), max(high, span.stop)
    fresh = Names().fresh
    names = {operand: fresh(f"host_{operand}") for operand in spans}
    design.arguments = {names[operand]: high - low for operand, (low, high) in spans.items()}
    design.sequence = [
        replace(t, argument=names[t.argument], offset=t.offset - spans[t.argument][0])
        if isinstance(t, Transfer)
        else t
        for t in design.sequence
    ]
    return {names[operand]: low * WORD for operand, (low, _) in spans.items()}
