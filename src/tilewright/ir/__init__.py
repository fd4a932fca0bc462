"""The typed SSA tile IR that every front end builds and every back end reads."""

from tilewright.ir import types
from tilewright.ir.builder import OpBuilder
from tilewright.ir.nodes import Block, Function, Op, Value, constant_of, mask_of, splat_source
from tilewright.ir.ops import OPS, has_effects
from tilewright.ir.printer import Names, format_function
from tilewright.ir.rewriter import Rewriter, carried_slots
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
    "TileType",
    "Value",
    "carried_slots",
    "constant_of",
    "format_function",
    "has_effects",
    "mask_of",
    "splat_source",
    "types",
    "verify",
]
