"""`inline_asm_elementwise`: passed through to a target that has PTX, and translated for the others."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.constants import static_int
from tilewright.language.context import builder, following, setting
from tilewright.language.dtypes import check_dtype
from tilewright.language.lanewise import collected, dealt
from tilewright.language.ptx.machine import Machine
from tilewright.language.ptx.registers import packed, unpacked
from tilewright.language.tensor import Tensor, broadcast_all, stretch, to_tensor

_WIDTHS = {"b": 1, "c": 8, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64, "n": 32, "i": 32}


def inline_asm_elementwise(
    asm: str, constraints: str, args: Sequence[Any], dtype: Any, is_pure: bool, pack: int
) -> Any:
    """Runs PTX on `pack` lanes of `args` at a time, and gives a tile of `dtype`, or one for each in a tuple.

    Off NVIDIA's GPUs it is translated, which works for arithmetic, conversions and global memory.
    """
    if not isinstance(asm, str) or not isinstance(constraints, str) or not isinstance(args, tuple | list):
        raise CompileError("inline_asm_elementwise takes two compile-time strings, and then a list of tiles")
    if static_int(pack, "pack") < 1:
        raise CompileError(f"pack must be at least 1, not {pack}")
    is_many = type(dtype) in (tuple, list)
    dtypes = tuple(map(check_dtype, dtype if is_many else [dtype]))
    tiles = broadcast_all(*map(to_tensor, args)) if args else []
    letters = _letters(constraints, dtypes, [x.dtype for x in tiles], pack)
    if setting().has_ptx:
        stores = bool(re.search(r"\b(st|atom|red|cp|multimem)\.", asm))
        attrs: dict[str, Any] = {
            "text": asm,
            "constraints": constraints,
            "pack": pack,
            "to": dtypes,
            "stores": stores,
        }
        op = builder().append("ptx" if is_pure else "ptx_effect", [x.value for x in tiles], **attrs)
        results = [Tensor(value) for value in op.results]
    else:
        with following(None):
            results = _translated(asm, letters, tiles, dtypes, pack)
    return tuple(results) if is_many else results[0]


def _per_register(dtype: Any, pack: int) -> int:
    """Lanes of fewer than 32 bits share a register."""
    return max(1, min(32 // dtype.bits, pack))


def _letters(constraints: str, outputs: Sequence[Any], inputs: Sequence[Any], pack: int) -> list[str]:
    given = [part for part in constraints.replace(" ", "").split(",") if part and not part.startswith("~")]
    counts = [sum(pack // _per_register(dtype, pack) for dtype in side) for side in (outputs, inputs)]
    if [part.startswith("=") for part in given] != [True] * counts[0] + [False] * counts[1]:
        wanted = f"{counts[0]} outputs and then {counts[1]} inputs"
        raise CompileError(f"with pack={pack}, the constraints must name {wanted}, not {constraints!r}")
    return [part.lstrip("=&") for part in given]


def _translated(
    asm: str, letters: list[str], tiles: Sequence[Tensor], dtypes: Sequence[Any], pack: int
) -> list[Tensor]:
    shape, lanes = tiles[0].shape if tiles else (), [dealt(x, pack) for x in tiles]
    inputs = [
        packed(each[k : k + count])
        for each in lanes
        for count in [_per_register(each[0].dtype, pack)]
        for k in range(0, pack, count)
    ]
    machine, first = Machine(lanes[0][0].shape if lanes else ()), len(letters) - len(inputs)
    for number, letter in enumerate(letters):
        is_tied = letter.isdigit() and int(letter) < first <= number
        if letter not in _WIDTHS and not is_tied:
            raise CompileError(
                f"the constraint '{letter}' is not one of PTX's, and this target runs no other assembly"
            )
        name = f"${letter if is_tied else number}"
        machine.registers.declare(f"${number}", 0 if is_tied else _WIDTHS[letter], alias=name)
        if number >= first:
            machine.registers.write(name, inputs[number - first])
    machine.run(asm)
    results, numbers = [], iter(range(first))
    for dtype in dtypes:
        count = _per_register(dtype, pack)
        words = [machine.registers.result(f"${next(numbers)}") for _ in range(pack // count)]
        parts = [stretch(lane, machine.shape) for word in words for lane in unpacked(word, dtype, count)]
        results.append(collected(parts, shape))
    return results
