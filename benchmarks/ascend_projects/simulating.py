"""Runs a kernel on the simulator and on `cpu_sim`, with made-up arguments on which it is well defined."""

from __future__ import annotations

import random
import re
import signal
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.ascend_projects.kernels import TARGET
from benchmarks.corpus.launches import siblings_after, too_slow, unambiguous_stores
from tilewright.cli.requests import Request
from tilewright.ir.types import parse_type
from tilewright.runtime.ascend_dialect import offering_ascend_dialect
from tilewright.tolerances import TOLERANCES, differing

_ATTEMPTS, _SECONDS_FOR_A_TRY = 24, 2
_MARGIN = 64
_ENOUGH_RESULTS = 8  # distinct values written, at which the search stops


def _array(name: str, dtype: Any, elements: int, rng: random.Random, is_first: bool) -> Any:
    numbers = np.random.default_rng(rng.randrange(1 << 30))
    if dtype.is_floating():
        values = numbers.uniform(0.05, 1, 10007) * numbers.choice([-1, 1, 1], 10007)
    elif dtype.is_bool():
        values = numbers.random(10007) < 0.7
    else:
        ramp = np.arange(256)
        usual = (
            24 * ramp
            if re.search("indptr|cu_|offset|start", name)
            else ramp // 2 * (1 - ramp % 2)  # pairs of a sequence and its first chunk
            if "chunk_indices" in name or "block_indices" in name
            else 21 + 0 * ramp
            if "len" in name
            else ramp
        )
        values = (
            usual if is_first else rng.choice([usual, usual, ramp, ramp + 1, ramp % 2, 3 * ramp, 70 + ramp])
        )
    return np.resize(values.astype(dtype.numpy), elements)


def _copy(x: Any) -> Any:
    """With zeros before it, as some kernels load from there and drop the value."""
    return np.concatenate([np.zeros(_MARGIN, x.dtype), x])[_MARGIN:]


def _launch(request: Request, attempt: int) -> tuple[Request, tuple[int, ...], dict[str, Any]]:
    rng, names = random.Random(attempt), request.parameters
    strides = [name for name in names if "stride" in name.lower() and name not in request.overrides]
    row, elements = rng.choice([64, 64, 128, 1024]), 1 << (19 if attempt < _ATTEMPTS // 2 else 21)
    arguments, constants = {}, dict(request.constants)
    for name in (name for name in strides if constants.get(name) != 1):
        later = siblings_after(name, strides, names)
        later += constants.get(names[names.index(name) + later]) != 1
        (constants if name in constants else arguments)[name] = row * [1, 32, 128, 256][min(later - 1, 3)]
    for name, text in request.signature.items():
        if (dtype := parse_type(text)).is_ptr():
            arguments[name] = _array(name.lower(), dtype.element_ty, elements, rng, attempt == 0)
        elif name not in arguments:
            few = re.search(r"head|group|top_?k|split|^h", name.lower()) and "dim" not in name
            arguments[name] = (
                0.5 if dtype.is_floating() else rng.choice([2, 4] if few else [3, 16, 27, 32, 70])
            )
    arguments |= {name: 3 for name in names if name not in arguments | constants}  # typed by an annotation
    return replace(request, constants=constants), ((2, 2, 1), (2, 1, 1), (1, 1, 1))[attempt % 3], arguments


def _run(request: Request, grid: Any, arguments: dict[str, Any], target: str) -> tuple[Any, dict[str, Any]]:
    arrays = {name: _copy(x) for name, x in arguments.items() if isinstance(x, np.ndarray)}
    compiled = request.kernel().compile(target, request.signature, request.constexprs)
    compiled[grid](**arguments | arrays)
    return compiled, arrays


def _best_attempt(request: Request) -> int | None:
    signal.signal(signal.SIGVTALRM, too_slow)
    counts = {}
    for attempt in range(_ATTEMPTS):
        launch = _launch(request, attempt)
        signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_FOR_A_TRY)
        try:
            with unambiguous_stores():
                arrays = _run(*launch, "cpu_sim")[1]
        except (tw.Error, TimeoutError):
            continue
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        written = [x[x != launch[2][name]].astype(np.float64) for name, x in arrays.items()]
        counts[attempt] = sum(len(np.unique(x[~np.isnan(x)])) for x in written)
        if counts[attempt] >= _ENOUGH_RESULTS:
            break
    return max((attempt for attempt in counts if counts[attempt]), key=counts.__getitem__, default=None)


def simulate(request: Request) -> str:
    """ "equal", or what else came of it."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), offering_ascend_dialect():
        try:
            request.kernel().compile(TARGET, request.signature, request.constexprs)
            if (attempt := _best_attempt(request)) is None:
                return "no arguments found"
            launch = _launch(request, attempt)
            expected, (compiled, actual) = _run(*launch, "cpu_sim")[1], _run(*launch, TARGET)
        except tw.Error as error:
            return f"refused: {error.message.splitlines()[-1][:200]}"
        if compiled.runs_on != "simulator":
            return "not on the simulator"
        used = {v.dtype.numpy.name for op in compiled.function.walk() for v in op.results}
        tolerance = 4 * max(TOLERANCES.get(name, 0) for name in used | {"float32"})
        for name, x in actual.items():
            wrong = differing(x, expected[name], launch[2][name], tolerance / TOLERANCES.get(x.dtype.name, 1))
            if wrong.any():
                at = int(np.argmax(wrong))
                return f"differs: {wrong.sum()} of {name}; [{at}] is {x[at]}, not {expected[name][at]}"
    return "equal"
