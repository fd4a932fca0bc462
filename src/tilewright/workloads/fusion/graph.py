"""Goes through a plan's batches in order, and fuses each with those that feed it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.buffers import describe
from tilewright.ir import Function
from tilewright.runtime.compiler import compiled_once
from tilewright.workloads.batches import Batch
from tilewright.workloads.binding import Bound, view_uses
from tilewright.workloads.fusion import choice
from tilewright.workloads.fusion.collapsing import collapsed
from tilewright.workloads.fusion.geometry import check_tasks_pair_up, depend, fed_by, launches_of, meet
from tilewright.workloads.fusion.guests import is_guest
from tilewright.workloads.fusion.launches import Fused, Given, Launch, NotFused
from tilewright.workloads.fusion.liveness import Liveness
from tilewright.workloads.fusion.streaming import fit_to_stream
from tilewright.workloads.regions import Region
from tilewright.workloads.series import settled

_LOOK_BACK = 16  # batches, for a producer
_MOST_MEMBERS = 8  # calls in one launch
_MOST_READERS = 4  # that each compute a producer again
_MOST_PAIRS, _MOST_KERNELS = 128, 32  # different ones in a program; they bound its compile time
_MUST_AGREE = (
    "enable_fp_fusion",
    "enable_reflect_ftz",
    "max_num_imprecise_acc_default",
    "ptx_options",
    "debug",
)
_OWN_LAUNCH = ("launch_pdl", "launch_cooperative_grid")


class Fuser:
    """`upload` copies an array to the device. `placed_alike` says whether the schedule lets two batches be one."""

    def __init__(
        self, batches: Sequence[Batch], machine: choice.Machine, upload: Callable[[Any], Any],
        placed_alike: Callable[[Batch, Batch], bool],
    ) -> None:  # fmt: skip
        self.machine, self.upload, self.placed_alike = machine, upload, placed_alike
        self.batches: list[Batch | None] = list(batches)
        self.liveness = Liveness(self.batches)
        self.moved: dict[int, int] = {}  # where a batch's tasks went
        self.pairs: set[Any] = set()
        self.kernels: set[Function] = set()

    def run(self, target: str) -> list[Batch]:
        for position in range(len(self.batches)):
            while self.batches[position] and (fused := self._with_a_producer(position)) is not None:
                position = fused
        awaited = {earlier for batch in self.batches if batch for earlier in self._after(batch)}
        kept = {k: batch for k, batch in enumerate(self.batches) if batch and (batch.count or k in awaited)}
        numbers = {k: number for number, k in enumerate(kept)}
        for k, batch in kept.items():
            batch.after = tuple(numbers[earlier] for earlier in self._after(batch) - {k})
        fusions = [batch for batch in kept.values() if batch.members]
        for batch in fusions if self.machine.is_gpu else ():
            fit_to_stream(batch)
        _compile(fusions, target)
        return list(kept.values())

    def _after(self, batch: Batch) -> set[int]:
        return {self._place_of(earlier) for earlier in batch.after}

    def _place_of(self, position: int) -> int:
        while self.batches[position] is None:
            position = self.moved[position]
        return position

    def _with_a_producer(self, position: int) -> int | None:
        """Returns where the fused batch stands."""
        consumer = self.batches[position]
        assert consumer is not None
        consumer.refusals = []
        read = consumer.read
        for earlier in range(position - 1, max(position - 1 - _LOOK_BACK, -1), -1):
            if (producer := self.batches[earlier]) and (fed := fed_by(producer, read)):
                try:
                    return self._fuse(earlier, position)
                except NotFused as refusal:
                    consumer.refusals = [*consumer.refusals, f"not fused with {producer.title}: {refusal}"]
                read = [footprint for footprint in read if footprint not in fed]
        return None

    def _at(self, position: int) -> Batch:
        batch = self.batches[position]
        assert batch is not None
        return batch

    def _fuse(self, earlier: int, later: int) -> int:
        producer, consumer = self._paired(self._at(earlier), self._at(later))
        position, reasons = self._meeting_point(earlier, later), []
        launches = () if position is None else self._launches(producer, consumer)
        # A pair of programs needs twice the registers.
        joined = functools.partial(choice.joined, may_pair=not producer.bound.options.get("maxnreg"))
        for way in (joined, None, choice.sequenced):
            try:
                if way is None:
                    return self._recompute(earlier, later)
                if position is None:
                    raise NotFused("another task must run between them")
                if isinstance(fused := way(*launches, self.machine), str):
                    raise NotFused(fused)
                return self._replace(earlier, later, position, self._batch(producer, consumer, fused))
            except NotFused as refusal:
                reasons.append(str(refusal))
        raise NotFused(choice.most_telling([reasons[1], reasons[0], reasons[2]]))

    def _launches(self, producer: Batch, consumer: Batch) -> tuple[Launch, ...]:
        launches = launches_of(producer, consumer)
        if launches not in self.pairs and (
            len(self.pairs) >= _MOST_PAIRS or len(self.kernels) >= _MOST_KERNELS
        ):
            raise NotFused(
                f"a program has at most {_MOST_KERNELS} fused kernels, from {_MOST_PAIRS} different pairs"
            )
        self.pairs.add(launches)
        return launches

    def _paired(self, producer: Batch, consumer: Batch) -> tuple[Batch, Batch]:
        """The two, in a form in which their tasks go one with one."""
        for batch in (producer, consumer):
            function = batch.bound.function
            if function is None:
                raise NotFused(f"{batch.title} is a host task")
            if batch.serial and batch.count > 1:
                raise NotFused(f"the tasks of {batch.title} run in order")
            if any(use.region is None for use in batch.bound.accesses) or _orders_itself(function):
                raise NotFused(
                    f"{batch.title} makes addresses from integers, prints, or orders its own launch"
                )
            if any(map(batch.bound.options.get, _OWN_LAUNCH)) or 0 in map(settled, batch.bound.grid):
                raise NotFused(f"{batch.title} has a launch option that orders it, or an empty grid")
        if len(producer.calls) + len(consumer.calls) > _MOST_MEMBERS:
            raise NotFused(f"a launch takes at most {_MOST_MEMBERS} calls")
        for name in _MUST_AGREE:
            if producer.bound.options.get(name) != consumer.bound.options.get(name):
                raise NotFused(f"they differ in {name}")
        if producer.shape == consumer.shape:
            check_tasks_pair_up(producer, consumer)
        if not self.placed_alike(producer, consumer):
            raise NotFused("the schedule places them apart")
        if producer.shape == consumer.shape:
            return producer, consumer
        return collapsed(producer), collapsed(consumer)

    def _between(self, earlier: int, later: int) -> list[tuple[int, Batch]]:
        return [(k, batch) for k in range(earlier + 1, later) if (batch := self.batches[k])]

    def _meeting_point(self, earlier: int, later: int) -> int | None:
        """The place of one of the two, if the other can move there."""
        producer, consumer, between = self._at(earlier), self._at(later), self._between(earlier, later)
        if not any(k in self._after(consumer) or depend(batch, consumer) for k, batch in between):
            return earlier
        if not any(earlier in self._after(batch) or depend(producer, batch) for _, batch in between):
            return later
        return None

    def _replace(self, earlier: int, later: int, position: int, fused: Batch) -> int:
        self.batches[position] = fused
        self.batches[gone := earlier + later - position], self.moved[gone] = None, position
        self._trim(position)
        return position

    def _recompute(self, earlier: int, later: int) -> int:
        """Each reader of the producer's results computes them for itself, and the producer goes."""
        producer = self._at(earlier)
        written = [use for use in producer.bound.accesses if use.writes]
        if not all(map(self.liveness.is_scratch, written)) or not is_guest(producer.bound.function):
            raise NotFused("")
        readers: set[int] = set()
        for use in written:
            for position in self.liveness.readers(use, producer.shape, earlier):
                readers.add(position)
                if len(readers) > _MOST_READERS or position > later + _LOOK_BACK:
                    raise NotFused("too many tasks, or too late ones, would have to compute it again")
        if later not in readers:
            raise NotFused("")
        touched = [footprint for footprint, _ in producer.footprints]
        for _, batch in self._between(earlier, max(readers)):
            changes = any(
                writes and meet(theirs, ours) for theirs, writes in batch.footprints for ours in touched
            )
            if changes or batch.host_call:
                raise NotFused("its arrays may change before it could be computed again")
        fused = {}
        for position in sorted(readers):
            pair = self._paired(producer, self._at(position))
            if isinstance(found := choice.recomputed(*self._launches(*pair), self.machine), str):
                raise NotFused(found)
            fused[position] = self._batch(*pair, found)
        # What had to follow the producer now follows what that followed.
        self.batches[earlier] = Batch.join(producer.site, producer.after)
        for position, batch in fused.items():
            self.batches[position] = batch
            self._trim(position)
        return later

    def _batch(self, producer: Batch, consumer: Batch, fused: Fused) -> Batch:
        given = [*producer.bound.arguments, *consumer.bound.arguments]

        def argument(source: Any) -> Any:
            if isinstance(source, np.ndarray):
                return Region.whole(describe(self.upload(source)))
            return given[source.position] if isinstance(source, Given) else source

        arguments = [*map(argument, fused.sources)]
        bound = Bound(
            (), None, fused.function, (producer, consumer)[fused.leader].bound.options, fused.grid, arguments
        )
        batch = replace(
            producer, bound=bound, serial=False, after=(*producer.after, *consumer.after), refusals=()
        )
        batch.members = [*producer.calls, *consumer.calls]
        batch.steps = [
            *producer.steps,
            *consumer.steps,
            f"{consumer.title} joins {producer.title}, {fused.how}",
        ]
        return batch

    def _trim(self, position: int) -> None:
        batch = self._at(position)
        assert batch.bound.function is not None
        unwanted = frozenset(
            use.name
            for use in view_uses(batch.bound.function, batch.bound.arguments)
            if use.writes and self.liveness.is_scratch(use)
            if next(self.liveness.readers(use, batch.shape, position), None) is None
        )
        function, kept = choice.trimmed(launches_of(batch)[0], unwanted)
        arguments = [batch.bound.arguments[k] for k in kept]
        batch.bound = replace(
            batch.bound, function=function, arguments=arguments, accesses=view_uses(function, arguments)
        )
        dropped = sorted(unwanted - {p.name for p in function.params})
        batch.steps = [*batch.steps, *(f"the scratch '{name}' is never written" for name in dropped)]
        self.kernels.add(function)
        self.liveness.note(position)


@functools.lru_cache(maxsize=1024)
def _orders_itself(function: Function) -> bool:
    return any(
        op.name in ("launch.wait", "launch.dependents", "print", "ptx_effect") for op in function.walk()
    )


def _compile(batches: Sequence[Batch], target: str) -> None:
    kernels: list[Any] = [(batch.bound.function, batch.bound.options) for batch in batches]
    for batch, executable in zip(batches, compiled_once(kernels, target)):
        batch.bound = replace(batch.bound, executable=executable)
