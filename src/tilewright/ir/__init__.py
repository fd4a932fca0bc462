"""The typed SSA tile IR that every front end builds and every back end reads."""

from tilewright.ir import ops, types
from tilewright.ir.builder import OpBuilder
from tilewright.ir.nodes import Block, Function, Op, Slot, Value, constant_of, splat_source
from tilewright.ir.printer import Names, format_function
from tilewright.ir.rewriter import Rewriter
from tilewright.ir.traits import OPS
from tilewright.ir.types import ElementType, PointerType, ScalarType, TileType
from tilewright.ir.verifier import verify

__all__ = [
    "OPS",
    "Block",
    "ElementType",
    "Function",
    "Names",
    "Op",
    "OpBuilder",
    "PointerType",
    "Rewriter",
    "ScalarType",
    "Slot",
    "TileType",
    "Value",
    "constant_of",
    "format_function",
    "ops",
    "splat_source",
    "types",
    "verify",
]
