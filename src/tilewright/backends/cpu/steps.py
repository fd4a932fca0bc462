"""The ways in which a product multiplies a word of each operand, by the names of the headers' functions."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.packing import largest_byte, packed_words
from tilewright.ir import ElementType, Op, types

_SHORTEST_RUN = 4
# For each dtype of operand, the instructions that can take it, best first, with the dtype that each wants.
_INSTRUCTIONS = {
    types.bf16: {"bf16": types.bf16},
    types.i8: {"i8": types.i8, "u8_i8": types.i8, "i16": types.i16},
    types.u8: {"i16": types.i16},
    types.i16: {"i16": types.i16},
}


@dataclass(frozen=True)
class Step:
    function: str
    parts: tuple[
        tuple[str, str], ...
    ] = ()  # if a word is multiplied in parts: what takes each, left and right
    run: int = 0  # if its sums have little room: how many words they hold
    finish: str = ""  # and what makes int32s of them


RAISED = Step("dot_u8_i8")
# Each 16-bit half of a word becomes a float32 in one instruction, which is cheaper than widening a vector.
BF16_HALVES = Step("multiply_add_fp32", (("", "low_bf16"), ("", "high_bf16")))
_BYTE_PAIRS = Step(
    "dot_i16", (("even_bytes", "even_bytes_raised"), ("odd_bytes", "odd_bytes_raised")), 64, "lowered_sums"
)


def _instruction(op: Op, isa: Isa) -> str | None:
    (a, *_), is_32_bits = op.operands, op.result.dtype in (types.fp32, types.i32)
    known = _INSTRUCTIONS.get(a.dtype, {}).items() if is_32_bits else ()
    return next((s for s, dtype in known if s in isa.dots and not a.shape[-1] * dtype.itemsize % 4), None)


def operand_type(op: Op, isa: Isa) -> ElementType:
    """What the operands of a `dot` are to be converted to."""
    if packed_words(op):
        return types.i8
    instruction = _instruction(op, isa)
    return _INSTRUCTIONS[op.operands[0].dtype][instruction] if instruction else op.result.dtype


def step_for(op: Op, isa: Isa, along_rows: bool) -> Step | None:
    """None for operands as wide as the result. `along_rows` says that the lanes run along the result's rows."""
    dtype, words, is_x86 = op.operands[0].dtype, packed_words(op), "i16" in isa.dots
    if dtype is op.result.dtype:
        return None
    if words and is_x86 and (largest := largest_byte(words)) < 128:
        if "u8_i8" in isa.dots:
            return Step("dot_i8_u7_vnni")
        run = 32767 // (2 * 128 * max(largest, 1))
        is_worth_it = along_rows and run >= _SHORTEST_RUN
        return Step("dot_i8_u7_in_halves", (), run, "sum_of_halves") if is_worth_it else Step("dot_i8_u7")
    instruction = _instruction(op, isa)
    if dtype is types.i8 and instruction not in ("i8", "u8_i8"):
        return _BYTE_PAIRS if is_x86 and along_rows else Step("dot_bytes")
    return Step(f"dot_{instruction}")
