"""The kernel builder under its PTO import path. These are tilewright's own objects."""

from tilewright.builder import (
    CompiledModule,
    DType,
    KernelHandle,
    KernelSignature,
    Location,
    NPUFunction,
    NPUFunctionBuilder,
    NPUModule,
    ScheduleHints,
)
from tilewright.memory import TileBufferAnalyzer

__all__ = [
    "CompiledModule",
    "DType",
    "KernelHandle",
    "KernelSignature",
    "Location",
    "NPUFunction",
    "NPUFunctionBuilder",
    "NPUModule",
    "ScheduleHints",
    "TileBufferAnalyzer",
]
