"""Reads PTX as statements. An operand stays text, or is a list of them for `{a, b}`."""

from __future__ import annotations

import ast
import contextlib
import operator
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.errors import CompileError

Operand = str | list[str]

_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)")
_INSTRUCTION = re.compile(
    r"(?:@\s*(?P<guard>!?\s*[\w$%]+)\s+)?(?P<name>\.?[a-z][\w:]*(?:\s*\.[a-zA-Z0-9][\w:]*)*)(?P<rest>.*)",
    re.S,
)
_DECIMAL = r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_OPERATORS: dict[type, Any] = {ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor}
_OPERATORS |= {
    ast.Invert: operator.invert,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
}
_OPERATORS |= {ast.Mult: operator.mul}


class Statement(NamedTuple):
    text: str
    opcode: str  # or "{", "}", ":" for a label, or ".reg"
    suffixes: list[str]
    operands: list[Operand]
    guard: str | None = None


def statements(asm: str) -> Iterator[Statement]:
    code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", asm, flags=re.S).replace("${:uid}", "")
    code, position = re.sub(r"\$\{(\d+)(?::\w+)?\}", r"$\1", code).rstrip(), 0
    while position < len(code):
        if not (match := _STATEMENT.match(code, position)):
            raise CompileError(f"this is not PTX, or lacks its ';': {code[position:].strip()!r}")
        position, text = match.end(), " ".join(match[0].split())
        if match["brace"] or match["label"]:
            yield Statement(text, match["brace"] or ":", [], [match["label"]])
        elif parts := _INSTRUCTION.fullmatch(match["text"]):
            opcode, *suffixes = re.findall(r"^\.?[\w:]+|[\w:]+", parts["name"])
            operands = re.findall(r"\{[^}]*\}|[^,]+", "".join(parts["rest"].split()))
            listed: list[Operand] = [x[1:-1].split(",") if x[0] == "{" else x for x in operands]
            yield Statement(
                text, opcode, suffixes, listed, parts["guard"] and "".join(parts["guard"].split())
            )
        elif match["text"]:
            raise CompileError(f"this is not PTX: {text!r}")


def number_in(text: str) -> int | float | None:
    """The value of a literal. One such as 0f3F800000 gives a float's bits."""
    if bits := re.fullmatch(r"(-?)0([fF][0-9a-fA-F]{8}|[dD][0-9a-fA-F]{16})", text):
        (number,) = struct.unpack(f">{bits[2][0].lower()}", bytes.fromhex(bits[2][1:]))
        return -number if bits[1] else number
    if re.fullmatch(r"[-~(\d].*[-+*&|^)].*|~.*", text) and not re.fullmatch(_DECIMAL, text):
        with contextlib.suppress(SyntaxError, KeyError):
            return _folded(ast.parse(text, mode="eval").body)
    if re.fullmatch(r"-?0[0-7]+U?", text):
        return int(text.rstrip("U"), 8)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?", text):
        return int(text.rstrip("U"), 0)
    return float(text) if re.fullmatch(_DECIMAL, text) else None


def _folded(node: Any) -> int:
    """An expression of integers, as the table of a lop3 is often written."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    operate = _OPERATORS[type(getattr(node, "op", None))]
    return operate(*map(_folded, [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]))
