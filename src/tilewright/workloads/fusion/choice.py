"""Tries each way to fuse two launches, and weighs what it would compute twice."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
_SPARE_SHARE = 0.25  # of a consumer's own work, that it may spend on computing its input again


class Machine(NamedTuple):
    """Costs count operations on one lane."""

    at_once: int  # programs
    byte_cost: int  # of memory traffic
    product_cost: float  # of one multiplication in a `dot`
    launch_cost: int
    is_gpu: bool


def machine_for(backend: Backend, device: str) -> Machine | None:
    """None for a target that runs its tasks as they were written."""
    from tilewright.backends.cpu import CpuBackend

    if backend.target.device == "cuda":
        return Machine(8 * backend.compute_units(device), 8, 1 / 32, 1 << 25, True)
    return (
        Machine(backend.compute_units(device), 2, 0.5, 1 << 17, False)
        if isinstance(backend, CpuBackend)
        else None
    )


@functools.lru_cache(maxsize=1024)
def joined(producer: Launch, consumer: Launch, machine: Machine) -> Fused | str:
    """One launch that does all that both do, or why there is none."""
    return _first_of(producer, consumer, _ways(producer, consumer, machine))


def _ways(producer: Launch, consumer: Launch, machine: Machine) -> Iterator[Callable[[], Fused]]:
    yield lambda: as_epilogue(producer, consumer)
    yield lambda: _if_cheap(as_prologue(producer, consumer, stores=True), producer, consumer, machine)
    yield lambda: as_paired_epilogue(producer, consumer)


@functools.lru_cache(maxsize=1024)
def recomputed(producer: Launch, consumer: Launch, machine: Machine) -> Fused | str:
    """The consumer with no need of the producer, whose stores it does not make."""
    ways = [lambda: _if_cheap(as_prologue(producer, consumer, stores=False), producer, consumer, machine)]
    return _first_of(producer, consumer, iter(ways))


@functools.lru_cache(maxsize=1024)
def sequenced(producer: Launch, consumer: Launch, machine: Machine) -> Fused | str:
    """The last resort, as what passes between the two still goes through memory."""
    if machine.is_gpu and any(
        op.name == "dot" for part in (producer, consumer) for op in part.function.walk()
    ):
        return "a product is faster in a kernel of its own"
    return _first_of(producer, consumer, iter([lambda: in_sequence(producer, consumer, machine.at_once)]))


def _first_of(producer: Launch, consumer: Launch, ways: Iterator[Callable[[], Fused]]) -> Fused | str:
    if sum(1 for part in (producer, consumer) for _ in part.function.walk()) > _MOST_OPS:
        return f"together they have more than {_MOST_OPS:,} operations"
    reasons = []
    for way in ways:
        try:
            return way()
        except (NotFused, Unknown) as refusal:
            reasons.append(str(refusal))
        except RecursionError:
            reasons.append("its expressions are nested too deeply")
    return most_telling(reasons)


def most_telling(reasons: Sequence[str]) -> str:
    """The first that is more than the form of a kernel."""
    return min(reasons, key=lambda reason: (not reason, NO_GUEST in reason))


def _if_cheap(fused: Fused, producer: Launch, consumer: Launch, machine: Machine) -> Fused:
    both, own = _work(fused.launch(producer, consumer), machine), _work(consumer.simplified(), machine)
    if both > _work(producer, machine) + own * (1 + _SPARE_SHARE) + machine.launch_cost:
        raise NotFused("computing its input again in each program would cost more than it saves")
    return fused


def _work(launch: Launch, machine: Machine) -> float:
    """Addresses count for nothing, and an array comes from memory only once."""
    work, touched = 0.0, Counter[str]()
    for op in launch.function.walk():
        if not op.operands or not op.operands[0].shape:
            continue
        first = op.operands[0]
        lanes = first.type.size * launch.execution.visit_count(op)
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
