"""Searches for arguments on which a kernel is well defined, since its own caller needs a whole server."""

from __future__ import annotations

import ast
import random
import re
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.backends.interpreter.memory import Memory
from tilewright.cli.suggestions import pointer_names
from tilewright.ir.types import parse_type
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.loader import KernelFile

_ELEMENTS = 1 << 19
_SECONDS_FOR_A_TRY = 2
_FEWEST_RESULTS = 8  # distinct values written; with fewer, agreement would say little


@dataclass
class Launch:
    file: str
    name: str
    grid: list[int]
    arguments: dict[str, Any]  # an array is {"array": dtype, "ramp": step}, and a dtype is {"dtype": name}
    features: list[str]

    def values(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        return {name: _value(given, rng) for name, given in self.arguments.items()}


def _value(given: Any, rng: np.random.Generator) -> Any:
    if not isinstance(given, dict):
        return given
    if "dtype" in given:
        return parse_type(given["dtype"])
    dtype = parse_type(given["array"])
    if dtype.is_floating():
        return np.resize(rng.uniform(0.05, 1, 10007) * rng.choice([-1, 1, 1], 10007), _ELEMENTS).astype(
            dtype.numpy
        )
    return np.resize(np.arange(256) * given["ramp"] + (given["ramp"] == 0) * 21, _ELEMENTS).astype(
        dtype.numpy
    )


def _guess(kernel: Kernel, rng: random.Random, attempt: int) -> dict[str, Any]:
    pointers, indices = pointer_names(kernel.source.tree)
    tests = [n.test for n in ast.walk(kernel.source.tree) if isinstance(n, ast.If | ast.IfExp)]
    strides = [name for name in kernel.arg_names if re.search(r"stride|_s\d$", name.lower())]
    unit_last, arguments = attempt % 2 == 0, {}
    for name in kernel.arg_names:
        low, is_constexpr = name.lower(), name in kernel.policy.constexprs
        is_flag = re.match(r"(has|is|use|store|save|return|do|enable|apply|even|output)_", low) or any(
            isinstance(test, ast.Name) and test.id == name for test in tests
        )
        if (
            not is_constexpr
            and name not in strides
            and (name in pointers or low.endswith("ptr") or name in tuple("QKVXYABW"))
        ):
            is_index = name in indices or re.search(
                r"ind|idx|ids|len|loc|count|offset|cu_|table|slot|label", low
            )
            ramp = 24 if re.search(r"indptr|cu_|offset|start", low) else 0 if "len" in low else 1
            arguments[name] = {"array": "i32" if is_index else "fp32", "ramp": ramp}
        elif name in strides:
            later = siblings_after(name, strides, kernel.arg_names)
            arguments[name] = [1, 64, 4096, 32768, 65536][
                min(later + (not unit_last or len(strides) == 1), 4)
            ]
        elif is_flag:
            arguments[name] = rng.random() < 0.3
        elif "type" in low:
            arguments[name] = {"dtype": "fp32"}
        elif (
            re.search(r"scale|eps|alpha|beta|threshold|cap$|temperature|limit|_m(ax|in)$", low)
            and "block" not in low
        ):
            arguments[name] = 0.5
        elif re.search(r"head(s|_num)$|^h[qkv]?$|group_num|num_kv|topk|top_k|split|num_(stages|warps)", low):
            arguments[name] = rng.choice([1, 2])
        else:
            arguments[name] = rng.choice([16, 32]) if is_constexpr else rng.choice([16, 27, 32])
    return arguments


def siblings_after(name: str, strides: list[str], order: list[str]) -> int:
    """How many strides of the same tensor follow this one: their names differ only at the end."""
    count = 0
    for other in order[order.index(name) + 1 :]:
        stems = [re.sub(r"_?stride_?", "", x.lower()) for x in (name, other)]
        if other not in strides or (
            stems[0][:-1] != stems[1][:-1] and stems[0].split("_")[0] != stems[1].split("_")[0]
        ):
            break
        count += 1
    return count


def unambiguous_stores() -> Any:
    """Within it, `cpu_sim` faults where two lanes of a store have one address."""
    store = Memory.store

    def unambiguous(memory: Memory, op: Any, addresses: Any, stored: Any) -> None:
        if len(np.unique(addresses)) < len(addresses):
            raise tw.KernelFault("two lanes store to one address")
        store(memory, op, addresses, stored)

    return mock.patch.object(Memory, "store", unambiguous)


def _is_well_defined(kernel: Kernel, launch: Launch) -> bool:
    """The interpreter finds no fault, no store has two lanes at one address, and the result is not trivial."""
    values = launch.values()
    with tw.target("cpu_sim"), unambiguous_stores():
        compiled = kernel[tuple(launch.grid)](**values)
    used = {op.name.partition("_")[0] for op in compiled.function.walk()}
    launch.features = sorted(used & {"dot", "atomic"})
    before = launch.values()
    written = [x[x != before[name]] for name, x in values.items() if isinstance(x, np.ndarray)]
    return sum(len(np.unique(x[np.isfinite(x)])) for x in written) >= _FEWEST_RESULTS


def too_slow(signum: int, frame: Any) -> None:
    raise TimeoutError


def find_launch(folder: Path, file: str, name: str, attempts: int = 4) -> Launch | None:
    kernel, rng = KernelFile(folder / file).kernel(name), random.Random(name)
    signal.signal(signal.SIGVTALRM, too_slow)
    for attempt in range(attempts):
        launch = Launch(
            file, name, [[2, 2, 1], [2, 1, 1]][attempt // 2 % 2], _guess(kernel, rng, attempt), []
        )
        signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_FOR_A_TRY)
        try:
            if _is_well_defined(kernel, launch):
                return launch
        except (tw.Error, TimeoutError):
            pass
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return None
