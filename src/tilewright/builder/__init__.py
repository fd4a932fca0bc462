"""Kernels that are one task over tiles: the fluent builder, and tile-style Python functions."""

from tilewright.builder.annotations import Constexpr, In, InOut, Out, Scalar, Tile
from tilewright.builder.declarations import KernelSignature, ScheduleHints
from tilewright.builder.fluent import NPUFunctionBuilder
from tilewright.builder.function import CompiledModule, KernelHandle, NPUFunction, NPUModule
from tilewright.workloads.dtypes import DType, Location

__all__ = [
    "CompiledModule",
    "Constexpr",
    "DType",
    "In",
    "InOut",
    "KernelHandle",
    "KernelSignature",
    "Location",
    "NPUFunction",
    "NPUFunctionBuilder",
    "NPUModule",
    "Out",
    "Scalar",
    "ScheduleHints",
    "Tile",
]
