"""Tries each way to fuse two launches, and weighs what it would compute twice."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.analysis.spans import Unknown
from tilewright.backends.base import Backend
from tilewright.ir import Function, format_function
from tilewright.workloads.fusion.guests import NO_GUEST
from tilewright.workloads.fusion.hazards import without_needless_stores
from tilewright.workloads.fusion.inlining import as_epilogue, as_prologue
from tilewright.workloads.fusion.joining import in_sequence
from tilewright.workloads.fusion.launches import Fused, Launch, NotFused, used_params
from tilewright.workloads.fusion.merging import with_params
from tilewright.workloads.fusion.pairing import as_paired_epilogue

_MOST_OPS = 2000  # of two kernels together
_UNKNOWN_TRIPS = 64  # of a loop that data decide
_SPARE_SHARE = 0.25  # of their time apart, which makes up for how rough the costs are


class Machine(NamedTuple):
    """Costs count operations on one lane."""

    units: int  # threads or multiprocessors
    at_once: int  # programs
    byte_cost: int  # of memory traffic
    product_cost: float  # of one multiplication in a `dot`
    launch_cost: int  # to each unit
    is_gpu: bool

    @staticmethod
    def cpu(threads: int) -> Machine:
        return Machine(threads, threads, 2, 0.5, 1 << 16, False)

    @staticmethod
    def gpu(multiprocessors: int) -> Machine:
        return Machine(multiprocessors, 8 * multiprocessors, 8, 1 / 32, 1 << 18, True)


def machine_for(backend: Backend, device: str) -> Machine | None:
    """None for a target that runs its tasks as they were written."""
    from tilewright.backends.cpu import CpuBackend

    if backend.target.device == "cuda":
        return Machine.gpu(backend.compute_units(device))
    return Machine.cpu(backend.compute_units(device)) if isinstance(backend, CpuBackend) else None


@functools.lru_cache(maxsize=1024)
def joined(producer: Launch, consumer: Launch, machine: Machine, may_pair: bool = True) -> Fused | str:
    """One launch that does all that both do, or why there is none."""
    ways = (as_epilogue, _as_prologue(consumer, machine, stores=True), as_paired_epilogue)
    return _first_of(ways[: 2 + may_pair], producer, consumer, machine)


@functools.lru_cache(maxsize=1024)
def recomputed(producer: Launch, consumer: Launch, machine: Machine) -> Fused | str:
    """The consumer with no need of the producer, whose stores it does not make."""
    return _first_of([_as_prologue(consumer, machine, stores=False)], producer, consumer, machine)


@functools.lru_cache(maxsize=1024)
def sequenced(producer: Launch, consumer: Launch, machine: Machine) -> Fused | str:
    """The last resort, as what passes between the two still goes through memory."""
    if machine.is_gpu and (_has_dot(producer) or _has_dot(consumer)):
        return "a product is faster in a kernel of its own"
    return _first_of([functools.partial(in_sequence, at_once=machine.at_once)], producer, consumer, None)


def _has_dot(launch: Launch) -> bool:
    return any(op.name == "dot" for op in launch.function.walk())


def _as_prologue(consumer: Launch, machine: Machine, stores: bool) -> Callable[[Launch, Launch], Fused]:
    """A GPU fetches a product's operands ahead unless they are computed. Only a brief product can do without."""

    def attempt(*parts: Launch) -> Fused:
        if (
            machine.is_gpu
            and _has_dot(consumer)
            and _time(consumer.simplified(), machine) > machine.launch_cost
        ):
            raise NotFused("a long product is faster on operands that are loaded, not computed")
        return as_prologue(parts[0], parts[1], stores)

    return attempt


def _first_of(
    ways: Sequence[Callable[[Launch, Launch], Fused]],
    producer: Launch,
    consumer: Launch,
    machine: Machine | None,
) -> Fused | str:
    """With a machine, it must be no slower there."""
    if sum(1 for part in (producer, consumer) for _ in part.function.walk()) > _MOST_OPS:
        return f"together they have more than {_MOST_OPS:,} operations"
    reasons, dividing = [], None
    for way in ways:
        try:
            fused = way(producer, consumer)
            if machine:
                _check_cost(fused, producer, consumer, machine)
            if not fused.divides:
                return fused
            dividing = dividing or fused
        except (NotFused, Unknown) as refusal:
            reasons.append(str(refusal))
        except RecursionError:
            reasons.append("its expressions are nested too deeply")
    return dividing or most_telling(reasons)


def most_telling(reasons: Sequence[str]) -> str:
    """The first that is more than the form of a kernel."""
    return min(reasons, key=lambda reason: (not reason, NO_GUEST in reason))


def _check_cost(fused: Fused, producer: Launch, consumer: Launch, machine: Machine) -> None:
    launches = (fused.launch(producer, consumer), producer.simplified(), consumer.simplified())
    both, first, second = (_time(x, machine) for x in launches)
    if both > (first + second) * (1 + _SPARE_SHARE) + machine.launch_cost:
        raise NotFused("doing its work again, or in fewer programs, would cost more than it saves")


def _time(launch: Launch, machine: Machine) -> float:
    return _work(launch, machine) / min(math.prod(launch.grid), machine.units)


def _work(launch: Launch, machine: Machine) -> float:
    """Addresses count for nothing, and an array comes from memory only once."""
    work, touched = 0.0, Counter[str]()
    for op in launch.function.walk():
        if not op.operands or not op.operands[0].shape:
            continue
        first = op.operands[0]
        try:
            lanes = first.type.size * launch.execution.visit_count(op)
        except Unknown:
            lanes = first.type.size * math.prod(launch.grid) * _UNKNOWN_TRIPS
        if op.traits.accesses:
            work += lanes
            touched[launch.array(op)] += lanes * first.dtype.element_ty.itemsize
        elif op.name == "dot":
            work += lanes * op.result.shape[-1] * machine.product_cost
        elif (op.traits.computes or op.traits.reduces) and first.dtype.is_floating():
            work += lanes
    for name, size in touched.items():
        footprint = launch.places[name].footprint
        work += (
            min(size, math.prod(last + 1 for _, last in footprint.dims) if footprint else 0)
            * machine.byte_cost
        )
    return work


_kernels: dict[tuple[str, ...], Function] = {}


@functools.lru_cache(maxsize=1024)
def trimmed(launch: Launch, unwanted: frozenset[str]) -> tuple[Function, list[int]]:
    """Without the stores that nothing needs; and the positions of the parameters that are left.

    Equal kernels become one object, so that they are compiled once.
    """
    function = without_needless_stores(launch, unwanted)
    params = used_params(function)
    names = {p.name for p in params}
    kept = [k for k, p in enumerate(function.params) if p.name in names]
    function = replace(with_params(function, params), aligned=function.aligned & names)
    if len(_kernels) > 1024:
        _kernels.clear()
    key = (format_function(function), repr(function.attrs), *(str(op.loc) for op in function.walk()))
    return _kernels.setdefault(key, function), kept
