"""Checks a design against the array's limits, which MLIR tools without the AIE dialect cannot see."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tilewright.backends.aie.design import (
    COLUMNS,
    FIRST_CORE_ROW,
    LARGEST_REPEAT,
    LARGEST_SIZE,
    LARGEST_STRIDE,
    ROWS,
    SHIM,
    SHIM_ROW,
    STACK_BYTES,
    WORD,
    Acquire,
    Call,
    Design,
    Release,
    Repeat,
    Step,
    Tile,
    Transfer,
)
from tilewright.errors import CompileError, SourceLine

Words = Counter[tuple[str, str]]  # that pass through each port of each FIFO


def check_resources(design: Design, loc: SourceLine | None = None) -> None:
    """Raises CompileError for the first rule that is broken. Each message starts with its rule."""
    for problem in _problems(design):
        raise CompileError(f"the AIE design breaks a rule of {problem}", loc)


def usage(design: Design) -> dict[Tile, dict[str, tuple[int, int]]]:
    """What each tile uses of each resource, and what it has."""
    used: dict[Tile, Counter[str]] = defaultdict(Counter)
    for tile in design.cores:
        used[tile]["memory"] += STACK_BYTES
    for tile, words in design.buffers.values():
        used[tile]["memory"] += words * WORD
    for fifo in design.fifos.values():
        ends = (fifo.producer, fifo.consumer)
        distance = abs(ends[0].column - ends[1].column) + abs(ends[0].row - ends[1].row)
        is_shared = distance == 1 and min(end.row for end in ends) >= FIRST_CORE_ROW  # neighbours need no DMA
        for end, channel in zip(ends[: 1 if is_shared else 2], ("output channels", "input channels")):
            buffers = 0 if end.row == SHIM_ROW else fifo.depth
            used[end].update({"memory": buffers * fifo.words * WORD, "locks": 2})
            used[end].update({} if is_shared else {channel: 1, "descriptors": buffers})
    resources = ("memory", "input channels", "output channels", "descriptors", "locks")
    return {
        tile: {name: (used[tile][name], getattr(tile.limits, name.split()[-1])) for name in resources}
        for tile in sorted(used)
    }


def describe_usage(design: Design) -> str:
    rows = (
        f"{tile}: "
        + ", ".join(f"{name} {used:,} of {limit:,}" for name, (used, limit) in counts.items() if used)
        for tile, counts in usage(design).items()
    )
    return "\n".join([f"Resources on {design.device}; memory is in bytes.", *rows]) + "\n"


def _problems(design: Design) -> Iterator[str]:
    if design.device not in COLUMNS:
        yield f"the grid: the devices are {' and '.join(COLUMNS)}, not {design.device}"
    for tile in design.tiles:
        lowest = FIRST_CORE_ROW if tile in design.cores else 0
        if not (tile.column < COLUMNS[design.device] and lowest <= tile.row < ROWS):
            yield f"the grid: {tile} is not in the {COLUMNS[design.device]} columns and the rows {lowest} to {ROWS - 1}"
    for tile, counts in usage(design).items():
        yield from (
            f"{name}: {tile} needs {n:,} but has {limit:,}"
            for name, (n, limit) in counts.items()
            if n > limit
        )
    words: Words = Counter()
    for tile, steps in design.cores.items():
        yield from _core_problems(design, tile, steps, 1, words)
    yield from _sequence_problems(design, words)
    for name, fifo in design.fifos.items():
        if not fifo.depth or not fifo.words:
            yield f"memory: @{name} has no room for an object"
        if words[name, "Produce"] != words[name, "Consume"]:
            yield f"balance: {words[name, 'Produce']:,} words enter @{name}, but {words[name, 'Consume']:,} leave it"


def _core_problems(
    design: Design, tile: Tile, steps: Sequence[Step], times: int, words: Words
) -> Iterator[str]:
    held: dict[str, int] = {}
    own = {name: size for name, (owner, size) in design.buffers.items() if owner == tile}
    for step in steps:
        if isinstance(step, Repeat):
            yield from _core_problems(design, tile, step.body, times * step.count, words)
        elif isinstance(step, Call):
            sizes = tuple((own | held).get(x, -1) if isinstance(x, str) else None for x in step.arguments)
            if design.functions.get(step.function) != sizes:
                yield f"names: {tile} calls @{step.function} with what it does not hold, or what that does not take"
        elif not (fifo := design.fifos.get(step.fifo)) or tile != (
            fifo.producer if step.port == "Produce" else fifo.consumer
        ):
            yield f"names: {tile} is not the {step.port} end of a FIFO @{step.fifo}"
        elif isinstance(step, Acquire) and step.fifo not in held:
            held[step.fifo] = fifo.words
        elif isinstance(step, Release) and step.fifo in held:
            words[step.fifo, step.port] += times * held.pop(step.fifo)
        else:
            yield f"balance: {tile} must acquire and release @{step.fifo} in turn"
    yield from (f"balance: {tile} does not release @{name} where it acquired it" for name in held)


def _sequence_problems(design: Design, words: Words) -> Iterator[str]:
    in_flight: list[tuple[Tile, Transfer]] = []
    for command in design.sequence:
        fifo = design.fifos.get(command.fifo)
        if fifo is None or SHIM_ROW not in (fifo.producer.row, fifo.consumer.row):
            yield f"names: @{command.fifo} is no FIFO with an end on a shim"
        elif isinstance(command, Transfer):
            shim, port = (
                (fifo.producer, "Produce") if fifo.producer.row == SHIM_ROW else (fifo.consumer, "Consume")
            )
            taken = [other.descriptor for place, other in in_flight if place == shim]
            if command.descriptor >= SHIM.descriptors or command.descriptor in taken:
                yield f"descriptors: number {command.descriptor} of {shim} is in use, or over {SHIM.descriptors - 1}"
            yield from _pattern_problems(command, design.arguments[command.argument])
            in_flight.append((shim, command))
            words[command.fifo, port] += math.prod(command.sizes)
        elif tokens := [k for k, (_, t) in enumerate(in_flight) if t.fifo == command.fifo and t.token]:
            in_flight = [x for k, x in enumerate(in_flight) if k > tokens[0] or x[1].fifo != command.fifo]
        else:
            yield f"balance: no transfer gives the token that the wait for @{command.fifo} needs"
    for _, transfer in in_flight:
        if design.fifos[transfer.fifo].consumer.row == SHIM_ROW:
            yield f"balance: nothing waits for the output of @{transfer.fifo}"


def _pattern_problems(transfer: Transfer, words: int) -> Iterator[str]:
    sizes, strides = transfer.sizes, transfer.strides
    pattern = f"access patterns: the sizes {list(sizes)} and strides {list(strides)} for @{transfer.fifo}"
    if min(sizes) < 1 or transfer.span.stop > words:
        yield f"{pattern} are empty, or leave the {words:,} words of %{transfer.argument}"
    if sizes[:3] != (1, 1, 1) or strides[3] != 1:
        if max(sizes[2:]) > LARGEST_SIZE or sizes[0] > LARGEST_REPEAT:
            yield f"{pattern} exceed {LARGEST_SIZE} inside, or {LARGEST_REPEAT} repeats"
        if max(strides) > LARGEST_STRIDE or any(n > 1 and not s for n, s in zip(sizes[1:], strides[1:])):
            yield f"{pattern} must step by 1 to {LARGEST_STRIDE:,} words"
