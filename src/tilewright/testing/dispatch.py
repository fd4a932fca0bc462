"""Gives tensors on the stand-in GPU the kernels that a program registers for CUDA. torch knows them as the CPU's."""

from __future__ import annotations

import contextlib
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tilewright.testing.devices import CUDA, OnTheCpu, is_on_gpu

Kernel = Callable[..., Any]  # takes the dispatch keys, and then the op's arguments


def route(library: Any, name: str, key: str, on_gpu: Kernel, on_host: Kernel) -> None:
    """Makes a key's kernel depend on where the tensors are, for as long as the library lives."""

    def routed(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return (on_gpu if is_on_gpu((args, tuple(kwargs.values()))) else on_host)(keys, *args, **kwargs)

    with _quietly():
        library.m.impl(name, key, routed, True)


def _quietly() -> Any:
    """torch warns when a kernel is replaced."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def parameters_of(name: str) -> Any:
    operator, _, overload = name.partition(".")
    return torch._C._get_schema(operator, overload).arguments


def present_kernel(name: str, key: str) -> Kernel | None:
    try:
        kernel = torch.library.get_kernel(name, key)
    except RuntimeError:  # it has none
        return None
    parameters = parameters_of(name)

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = (
            _as_tensor(x, args) if isinstance(x, numbers.Number) and str(p.type) == "Tensor" else x
            for x, p in zip(args, parameters)
        )
        return kernel.call_boxed(keys, *given, **kwargs)

    return call


def _as_tensor(number: Any, operands: tuple[Any, ...]) -> Any:
    """Python gets the 2 of `x + 2` as a number. As a tensor again, it must not widen the result."""
    other = next((x for x in operands if isinstance(x, torch.Tensor)), number)
    dtype = torch.result_type(other, number)
    is_widened = isinstance(other, torch.Tensor) and other.dim() and other.is_floating_point()
    return torch.tensor(number, dtype=torch.float64 if is_widened and not dtype.is_complex else dtype)


def registering(mode: OnTheCpu) -> Callable[..., None]:
    """Takes the place of `Library.impl`, through which every kernel that is written in Python is registered."""
    impl = torch.library.Library.impl

    def register(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key
        if fn is torch.library.fallthrough_kernel or not callable(fn) or key == "Meta":
            return impl(library, op_name, fn, dispatch_key, **options)
        in_mode = mode.around(fn)
        name = op_name if isinstance(op_name, str) else op_name.name()
        name = name if "::" in name else f"{library.ns}::{name}"

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if key.endswith("CUDA") and "device" in kwargs:
                kwargs["device"] = CUDA
            return in_mode(*[keys] * bool(options.get("with_keyset")), *args, **kwargs)

        cpu_key = key.replace("CUDA", "CPU")
        former = present_kernel(name, cpu_key) if cpu_key.endswith("CPU") else None
        with _quietly() if former else contextlib.nullcontext():
            impl(library, op_name, in_mode, dispatch_key, **options)
        if key != cpu_key:
            route(library, name, cpu_key, kernel, former or kernel)
        elif former:
            route(library, name, cpu_key, former, kernel)

    return register
