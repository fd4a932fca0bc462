"""Turns a Python function in the kernel language into IR."""

from tilewright.frontend.foreign import adopt, device_function_of
from tilewright.frontend.lowering import Lowered, Parameter, lower, writes_through_const
from tilewright.frontend.scope import Guard
from tilewright.frontend.source import KernelSource

__all__ = [
    "Guard",
    "KernelSource",
    "Lowered",
    "Parameter",
    "adopt",
    "device_function_of",
    "lower",
    "writes_through_const",
]
