"""The PTO-ISA text of each step."""

from __future__ import annotations

import json
from collections.abc import Callable

from tilewright.backends.c.scalars import c_type
from tilewright.backends.c.writer import Writer
from tilewright.backends.cpu.lines import c_string
from tilewright.ir import ElementType, Op, Value, types
from tilewright.onchip.steps import WORKSPACE, Number, Ref, Step, round_up

_BINARY = {
    name: f"T{name.upper()}" for name in ("add", "sub", "mul", "div", "max", "min", "and", "or", "shl", "shr")
}
_REDUCED = {"add": "SUM", "max": "MAX", "min": "MIN"}
_MNEMONICS = {
    **_BINARY,
    **{name: f"T{name.upper()}" for name in ("exp", "log", "sqrt", "abs", "not")},
    **{f"{name}_column": f"TROWEXPAND{name.upper()}" for name in _BINARY},
    **{f"{name}_row": f"TCOLEXPAND{name.upper()}" for name in _BINARY},
    **{f"{name}_of_rows": f"TROW{word}" for name, word in _REDUCED.items()},
    **{f"{name}_of_columns": f"TCOL{word}" for name, word in _REDUCED.items()},
    **{"repeat_row": "TCOLEXPAND", "repeat_column": "TROWEXPAND", "transpose": "TTRANS", "copy": "TMOV"},
    **{"select": "TSEL", "fill": "TEXPANDS", "extract": "TEXTRACT", "pick": "TGATHER"},
}


def tile_type(dtype: ElementType) -> str:
    return {"fp16": "half", "bf16": "bfloat16_t"}.get(dtype.name) or c_type(dtype)


def _moved_type(dtype: ElementType) -> str:
    return f"int{8 * dtype.itemsize}_t"


class Instructions:
    def __init__(self, code: Writer, text_of: Callable[[Value], str], copy_of: dict[Op, str]) -> None:
        self.code, self.text_of, self.copy_of = code, text_of, copy_of
        self.has_stored = False

    def number(self, n: Number) -> str:
        return self.text_of(n) if isinstance(n, Value) else str(n)

    def address(self, ref: Ref) -> str:
        storage = ref.storage.root
        terms = [str(storage.offset + (ref.at * ref.dtype.itemsize if isinstance(ref.at, int) else 0))]
        if storage.rotating_loop in self.copy_of:
            terms.append(f"{self.copy_of[storage.rotating_loop]} * {storage.nbytes}")
        if isinstance(ref.at, Value):
            terms.append(f"{self.text_of(ref.at)} * {ref.dtype.itemsize}")
        return " + ".join(terms)

    def valid(self, ref: Ref) -> str:
        return ", ".join(map(self.number, ref.valid or (ref.rows, ref.cols)))

    def tile(self, ref: Ref, element: str = "") -> str:
        """A variable for the tile, declared once in each block."""
        element, space = element or tile_type(ref.dtype), ref.storage.space
        shape, extents = f"{element}, {ref.rows}, {ref.pitch}", f"({self.valid(ref)})"
        if space == "L1":
            kind = f"tw::Staged<{shape}, {str(ref.by_columns).lower()}>"
        elif space != "UB":
            kind, extents = f"Tile{ {'L0A': 'Left', 'L0B': 'Right', 'L0C': 'Acc'}[space] }<{shape}>", ""
        elif ref.by_columns:
            kind, extents = (
                f"tw::Column<{element}, {round_up(ref.rows, 32 // ref.dtype.itemsize)}>",
                f"({ref.rows})",
            )
        else:
            kind = f"tw::Vec<{shape}>"
        key = kind, extents, self.address(ref), ref.storage.root
        for scope in self.code.scopes:
            if key in scope.known:
                return scope.known[key]
        name = self.code.scopes[-1].known[key] = self.code.fresh(ref.storage.name.replace(" ", "_"))
        self.code.line(f"{kind} {name}{extents}; TASSIGN({name}, {key[2]});")
        return name

    def operand(self, value: Value) -> str:
        """Scalar code holds a half as its bits."""
        text = self.text_of(value)
        return f"half(from_fp16({text}))" if value.dtype is types.fp16 else text

    def write(self, step: Step) -> str:
        """Prints what the step needs first, and returns its statement, or the expression of its result."""
        if step.name in ("load", "store"):
            return self._transfer(step)
        if spelling := getattr(self, f"_{step.name}", None):
            return spelling(step)
        tiles = [self.tile(ref) for ref in (step.dst, *step.srcs, *step.scratch) if ref]
        suffix = "S" * (step.name in _BINARY and bool(step.operands))
        return f"{_MNEMONICS[step.name]}{suffix}({', '.join([*tiles, *map(self.operand, step.operands)])})"

    def _transfer(self, step: Step) -> str:
        refs = {ref.storage.space == WORKSPACE: ref for ref in step.refs}
        ref, place = refs[False], [self.text_of(x) for x in step.operands]
        if True in refs:
            place = [f"workspace + {self.address(refs[True])}", str(refs[True].pitch)]
        self.has_stored |= bool(step.writes)
        arguments = ", ".join([self.address(ref), self.valid(ref), *place])
        if step.attrs.get("adds"):
            return f"tw::add_to<{tile_type(ref.dtype)}, {ref.rows}, {ref.pitch}>({arguments})"
        if step.unit in ("load", "store"):
            return f"tw::{step.unit}<{_moved_type(ref.dtype)}, {ref.rows}, {ref.pitch}>({arguments})"
        order = f", {str(ref.by_columns).lower()}" * (step.unit == "stage")
        line = step.loc.line if step.loc else 0
        return f"tw::{step.unit}<{tile_type(ref.dtype)}, {ref.rows}, {ref.cols}{order}>({arguments}, {line})"

    def _tiles(self, step: Step) -> list[str]:
        return [self.tile(ref) for ref in step.refs]

    def _pad(self, step: Step) -> str:
        (ref,) = step.refs
        shape, bits = f"{ref.rows}, {ref.cols}, {ref.pitch}", step.attrs["bits"] % (1 << ref.dtype.bits)
        return f"tw::pad<{c_type(ref.dtype)}, {shape}, {bits:#x}>({self.address(ref)}, {self.valid(ref)})"

    def _move(self, step: Step) -> str:
        """A plain copy would round each row up to 32 bytes."""
        dst, src = self._tiles(step)
        return f"if ({dst}.GetValidRow() > 0 && {dst}.GetValidCol() > 0) TADDS({dst}, {src}, 0)"

    def _clear(self, step: Step) -> str:
        return f"TEXPANDS({self._tiles(step)[0]}, {tile_type(step.refs[0].dtype)}(0))"

    def _arange(self, step: Step) -> str:
        (dst,) = self._tiles(step)
        return f"TCI<decltype({dst}), int32_t, 0>({dst}, {self.text_of(step.operands[0])})"

    def _compare(self, step: Step) -> str:
        dst, src = self._tiles(step)
        return (
            f"TCMPS({dst}, {src}, {self.operand(step.operands[0])}, CmpMode::{step.attrs['order'].upper()})"
        )

    def _cast(self, step: Step) -> str:
        to, source = (ref.dtype for ref in step.refs)
        truncates = source.is_floating() and to.is_int()
        rounding = "TRUNC" if truncates else "NONE" if to.bits > source.bits else "RINT"
        modes = f"RoundMode::CAST_{rounding}, SaturationMode::{'ON' if truncates else 'OFF'}"
        return f"TCVT({', '.join(self._tiles(step))}, {modes})"

    def _multiply(self, step: Step) -> str:
        acc, left, right, *previous = self._tiles(step)
        return (
            f"TMATMUL_ACC({acc}, {acc}, {left}, {right})" if previous else f"TMATMUL({acc}, {left}, {right})"
        )

    def _print(self, step: Step) -> str:
        text = [] if step.attrs["text"] is None else [c_string(step.attrs["text"])]
        form = json.dumps(step.attrs["form"])
        return f"TW_PRINT({', '.join([form, *map(self.text_of, step.operands), *text])})"

    def _get(self, step: Step) -> str:
        return f"{self.tile(step.srcs[0], c_type(step.srcs[0].dtype))}.GetValue({self.text_of(step.operands[0])})"

    def _put(self, step: Step) -> str:
        (ref,) = step.refs
        return f"{self.tile(ref, c_type(ref.dtype))}.SetValue({', '.join(map(self.text_of, step.operands))})"

    def _fetch(self, step: Step) -> str:
        address = self.text_of(step.operands[0])
        if self.has_stored:  # the scalar unit's cache does not see transfers
            self.code.line(f"dcci(reinterpret_cast<__gm__ void *>({address}), SINGLE_CACHE_LINE);")
        return f"*reinterpret_cast<__gm__ {c_type(step.result.dtype)} *>({address})"
