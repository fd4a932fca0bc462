"""Runs a launch on `cpu`, and compares every array with what a reference leaves in it."""

from __future__ import annotations

import ast
import os
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.corpus.launches import Launch
from tilewright.frontend import KernelSource, adopt
from tilewright.ir import ScalarType
from tilewright.runtime.loader import KernelFile
from tilewright.tolerances import TOLERANCES, assert_close


def _for_triton(value: Any, made: dict[KernelSource, Any]) -> Any:
    """The loader gives a file's names our meanings; this gives them Triton's again."""
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    ours = adopt(value)
    if isinstance(ours, KernelSource):
        return made.get(ours) or _triton_function(ours, made)
    if isinstance(ours, ModuleType) and ours.__name__.startswith("tilewright"):
        names = {
            "language": tl,
            "math": tl.math,
            "extra": tl.extra,
            "cuda": tl.extra.cuda,
            "libdevice": libdevice,
        }
        return names[ours.__name__.rpartition(".")[2]]
    if isinstance(ours, ScalarType):
        return getattr(tl, ours.long_name)
    if isinstance(ours, int | float | str | tuple):
        return tl.constexpr(ours)
    return triton if hasattr(ours, "constexpr_function") else ours


def _triton_function(source: KernelSource, made: dict[KernelSource, Any]) -> Any:
    import triton

    fn, namespace = source.fn, {"__name__": "corpus"}
    copy = FunctionType(fn.__code__, namespace, argdefs=fn.__defaults__)
    copy.__annotations__ = fn.__annotations__
    made[source] = triton.jit(copy)
    for name in {node.id for node in ast.walk(source.tree) if isinstance(node, ast.Name)} - {
        *fn.__code__.co_varnames
    }:
        if name in fn.__globals__:
            value = fn.__globals__[name]
            if getattr(value, "__module__", "").startswith("tilewright.language") and callable(value):
                homes = (tw.tl.extra.cuda, tw.tl.extra.libdevice, tw.tl)
                home = next(home for home in homes if getattr(home, value.__name__, None) is value)
                namespace[name] = getattr(_for_triton(home, made), value.__name__)
            else:
                namespace[name] = _for_triton(value, made)
    return made[source]


def _on_gpu(kernel: Any, launch: Launch, is_triton: bool) -> dict[str, Any]:
    import torch

    values = {
        k: torch.from_numpy(v).cuda() if isinstance(v, np.ndarray) else v for k, v in launch.values().items()
    }
    if is_triton:
        values = {k: _for_triton(v, {}) if isinstance(v, ScalarType) else v for k, v in values.items()}
    kernel[tuple(launch.grid)](**values)
    return {name: x.cpu().numpy() for name, x in values.items() if isinstance(x, torch.Tensor)}


def _on_host(kernel: Any, launch: Launch, target: str) -> tuple[dict[str, Any], float]:
    """The arrays, and the tolerance of the narrowest float that the kernel computes with."""
    values = launch.values()
    with tw.target(target):
        function = kernel[tuple(launch.grid)](**values).function
    used = {result.dtype.numpy.name for op in function.walk() for result in op.results}
    tolerance = max(TOLERANCES.get(name, 0) for name in used | {"float32"})
    return {name: x for name, x in values.items() if isinstance(x, np.ndarray)}, tolerance


def compare(folder: Path, launch: Launch, reference: str) -> str:
    """`reference` is "triton", which needs a GPU, or "cpu_sim"."""
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    kernel = KernelFile(folder / launch.file).kernel(launch.name)
    try:
        ours, tolerance = _on_host(kernel, launch, "cpu")
    except tw.Error as error:
        return f"refused: {error.message[:260]}"
    try:
        if reference == "triton":
            theirs = _on_gpu(_triton_function(kernel.source, {}), launch, True)
        else:
            theirs = _on_host(kernel, launch, reference)[0]
    except Exception as error:
        return f"no reference: {str(error).strip().splitlines()[-1:]}"
    for name, array in ours.items():
        try:
            assert_close(array, theirs[name], slack=4 * tolerance / TOLERANCES["float32"])
        except AssertionError as error:
            return f"differs: {name}: {' '.join(str(error).split())[:260]}"
    return "agrees"
