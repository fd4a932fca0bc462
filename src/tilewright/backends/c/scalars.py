"""Each elementwise op on scalars, as a C expression over `scalars.h`.

A narrow float is its raw bits and can only be moved or converted to and from fp32, as
`widen_float_arithmetic` arranges. A pointer is an int64_t.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.ir import ElementType, Op, ScalarType, types
from tilewright.ir.arithmetic import bfloat16_bits, is_narrow_float
from tilewright.ir.ops import BINARY_MATH, UNARY_MATH

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_LIBM = {name: name for name in (*UNARY_MATH, *BINARY_MATH, "fma")} | {"abs": "fabs", "rem": "fmod"}


def header_text(name: str, folder: Path) -> str:
    """`scalars.h`, or a header in a back end's own folder."""
    return ((Path(__file__).parent if name == "scalars.h" else folder) / name).read_text()


def headers_of(source: str) -> list[str]:
    return _INCLUDE.findall(source)


def with_headers(source: str, folder: Path) -> str:
    """One text to compile, whose hash then covers the headers too."""
    return _INCLUDE.sub(lambda match: header_text(match[1], folder), source)


def c_type(dtype: ElementType) -> str:
    if dtype.is_floating() and not is_narrow_float(dtype):
        return "float" if dtype.bits == 32 else "double"
    return f"{'' if dtype.kind in ('int', 'pointer') else 'u'}int{8 * dtype.itemsize}_t"


def literal(number: Any, dtype: ElementType) -> str:
    if dtype is types.bf16:
        number = bfloat16_bits(number)
    elif is_narrow_float(dtype):
        number = int(np.array(number, dtype.numpy).view(f"u{dtype.itemsize}"))
    elif dtype.is_floating():
        suffix = "f" * (dtype.bits == 32)
        if math.isfinite(number):
            return f"({float(number)!r}{suffix})"
        return (
            f'__builtin_nan{suffix}("")'
            if math.isnan(number)
            else f"({'-' * (number < 0)}__builtin_inf{suffix}())"
        )
    digits = str(int(number)) if abs(number) < 2**31 else f"{int(number) % 2**64:#x}ULL"
    return f"(({c_type(dtype)}){digits})"


def expression(op: Op, operands: Sequence[str]) -> str:
    """`operands` must be free of side effects and of loose operators, as they may be repeated."""
    source, target = op.operands[0].dtype, op.result.dtype
    match op.name:
        case "cast":
            return convert(operands[0], source, target)
        case "bitcast":
            return reinterpret(operands[0], source, target)
        case "select":
            return "({} ? {} : {})".format(*operands)
        case "addptr":
            step = f"(uint64_t){operands[1]} * {target.element_ty.itemsize}"
            return f"(int64_t)((uint64_t){operands[0]} + {step})"
        case "hint":
            return operands[0]
    return arithmetic(op.name, source, operands)


def arithmetic(name: str, dtype: ScalarType, operands: Sequence[str]) -> str:
    a, b = operands[0], operands[-1]
    if name in COMPARISONS:
        return f"({a} {COMPARISONS[name]} {b})"
    if name in ("max", "min", "max_nan", "min_nan"):
        wins = f"{a} {'>' if name.startswith('max') else '<'} {b}"
        nan = a if name.endswith("nan") else b
        return f"({wins}{f' || {nan} != {nan}' * dtype.is_floating()} ? {a} : {b})"
    if not dtype.is_floating():
        return f"({c_type(dtype)})({_integer(name, dtype, a, b)})"
    if name in INFIX:
        return f"({a} {INFIX[name]} {b})"
    if name == "rsqrt":
        return f"(1 / {arithmetic('sqrt', dtype, operands)})"
    return f"__builtin_{_LIBM[name]}{'f' * (dtype.bits == 32)}({', '.join(operands)})"


def _integer(name: str, dtype: ScalarType, a: str, b: str) -> str:
    """Computes in an unsigned type wherever the result may wrap, and never traps."""
    unsigned, signed, bits = f"(uint{max(dtype.bits, 32)}_t)", dtype.is_int_signed(), dtype.bits
    in_range = f"(uint64_t){b} < {bits}"
    match name:
        case "quot":
            return f"{b} == 0 ? 0 : {f'{b} == -1 ? ({c_type(dtype)})-{unsigned}{a} : ' * signed}{a} / {b}"
        case "rem":
            return f"{b} == 0{f' || {b} == -1' * signed} ? 0 : {a} % {b}"
        case "shl":
            return f"{in_range} ? {unsigned}{a} << {b} : 0"
        case "shr":
            return f"{a} >> ({in_range} ? {b} : {bits - 1})" if signed else f"{in_range} ? {a} >> {b} : 0"
        case "abs":
            return f"{a} < 0 ? -{unsigned}{a} : {unsigned}{a}"
        case "umulhi" if bits == 64:
            return f"high_product({a}, {b})"
        case "umulhi":
            return f"(uint64_t)(uint{bits}_t){a} * (uint{bits}_t){b} >> {bits}"
    return f"{unsigned}{a} {INFIX[name]} {unsigned}{b}"


def convert(x: str, source: Any, target: Any) -> str:
    if is_narrow_float(source):
        return convert(f"from_{source.name}({x})", types.fp32, target)
    if is_narrow_float(target):
        return f"to_{target.name}((float){x})"
    if target.is_bool():
        return f"({x} != 0)"
    if source.is_floating() and target.is_int():
        low, high = (literal(bound, target) for bound in (target.lowest, target.highest))
        inside = f"{x} <= (double){low} ? {low} : {x} >= (double){high} ? {high} : ({c_type(target)}){x}"
        return f"({x} != {x} ? 0 : {inside})"
    return f"({c_type(target)}){x}"


def reinterpret(x: str, source: ElementType, target: ElementType) -> str:
    if c_type(source) in ("float", "double"):
        x = f"bits_of_{c_type(source)}({x})"
    return (
        f"{c_type(target)}_of_bits({x})"
        if c_type(target) in ("float", "double")
        else f"({c_type(target)}){x}"
    )
