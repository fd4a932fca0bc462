"""Loads, stores and atomics."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import PointerType, types
from tilewright.language.constants import static_ints
from tilewright.language.context import builder
from tilewright.language.tensor import (
    Tensor,
    broadcast_all,
    cast,
    constant,
    emit,
    method,
    stretch,
    to_tensor,
    truth,
)


def pointer_operand(pointer: Any) -> Tensor:
    if not isinstance(pointer, Tensor) or not pointer.dtype.is_ptr():
        raise CompileError(f"expected a pointer, not {pointer!r}")
    return pointer


def padding_value(option: str) -> float:
    if option not in (None, "", "zero", "nan"):
        raise CompileError(f"padding_option must be 'zero' or 'nan', not {option!r}")
    return float("nan") if option == "nan" else 0


def _is_window(pointer: Any, mask: Any) -> bool:
    if isinstance(pointer, tuple) and hasattr(pointer, "lanes"):
        if mask is not None:
            raise CompileError("a block pointer takes boundary_check, not a mask")
        return True
    return False


def _mask_operand(mask: Any) -> Tensor:
    tile = to_tensor(mask)
    if not tile.dtype.is_int():
        raise CompileError(f"a mask must be of bools or integers, not of {tile.dtype}")
    return truth(tile)


def _checked_axes(boundary_check: Any) -> tuple[int, ...]:
    return () if boundary_check is None else static_ints([boundary_check], "boundary_check")


def _stored(value: Any, pointer: Tensor) -> Tensor:
    return stretch(cast(value, pointer.dtype.element_ty), pointer.shape)


def _hints(**hints: Any) -> dict[str, Any]:
    return {name: hint for name, hint in hints.items() if hint}


def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    care_padding: bool = True,
) -> Tensor:
    """Reads through a tile of pointers or a block pointer. Lanes that `mask` leaves out hold `other`, or 0."""
    if _is_window(pointer, mask):
        pointer, mask = pointer.lanes(_checked_axes(boundary_check))
        other = None if mask is None else padding_value(padding_option)
    pointer = pointer_operand(pointer)
    hints = _hints(cache_modifier=cache_modifier, eviction_policy=eviction_policy, volatile=volatile)
    if mask is None:
        if other is not None:
            raise CompileError("`other` needs a mask")
        return emit("load", pointer, **hints)
    pointer, mask = broadcast_all(pointer, _mask_operand(mask))
    fill = constant(0, pointer.dtype.element_ty) if other is None else other
    return emit("load", pointer, mask, _stored(fill, pointer), **hints)


def _write(name: str, pointer: Any, value: Any, mask: Any, **attrs: Any) -> list[Tensor]:
    operands = [pointer_operand(pointer), _stored(value, pointer)]
    if mask is not None:
        operands.append(stretch(_mask_operand(mask), pointer.shape))
    return [Tensor(v) for v in builder().append(name, [x.value for x in operands], **attrs).results]


@method
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """Writes `value`, cast to the pointer's type, in the lanes that `mask` or `boundary_check` selects."""
    if _is_window(pointer, mask):
        pointer, mask = pointer.lanes(_checked_axes(boundary_check))
    hints = _hints(cache_modifier=cache_modifier, eviction_policy=eviction_policy)
    _write("store", pointer, value, mask, **hints)


def atomic(kind: str, pointer: Any, val: Any, mask: Any, sem: Any, scope: Any) -> Tensor:
    return _write("atomic", pointer, val, mask, kind=kind, **_hints(sem=sem, scope=scope))[0]


@method
def atomic_add(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Adds `val` to memory in one indivisible step for each lane, and returns what was there."""
    return atomic("add", pointer, val, mask, sem, scope)


@method
def atomic_max(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Raises memory to at least `val` in one indivisible step for each lane, and returns what was there."""
    return atomic("max", pointer, val, mask, sem, scope)


@method
def atomic_min(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Lowers memory to at most `val` in one indivisible step for each lane, and returns what was there."""
    return atomic("min", pointer, val, mask, sem, scope)


@method
def atomic_xchg(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Puts `val` in memory in one indivisible step for each lane, and returns what was there."""
    return atomic("xchg", pointer, val, mask, sem, scope)


@method
def atomic_and(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Clears the bits in memory that `val` lacks in one indivisible step for each lane, and returns what was there."""
    return atomic("and", pointer, val, mask, sem, scope)


@method
def atomic_or(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Sets the bits of `val` in memory in one indivisible step for each lane, and returns what was there."""
    return atomic("or", pointer, val, mask, sem, scope)


@method
def atomic_xor(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Flips the bits of `val` in memory in one indivisible step for each lane, and returns what was there."""
    return atomic("xor", pointer, val, mask, sem, scope)


def _fence(sem: Any, weakest: str) -> None:
    if sem not in (None, "relaxed", weakest):
        raise CompileError(f"sem must be '{weakest}' or 'relaxed', not {sem!r}")


@method
def atomic_load(pointer: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Tensor:
    """Reads 32- or 64-bit numbers that other programs may be changing with atomics."""
    _fence(sem, "acquire")
    words = _as_integers(pointer, "atomic_load")
    pointers, *masks = broadcast_all(words, *([] if mask is None else [_mask_operand(mask)]))
    old = atomic("or", pointers, 0, masks[0] if masks else None, sem or "acquire", scope)
    return cast(old, pointer.dtype.element_ty, bitcast=True)


@method
def atomic_store(pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> None:
    """Writes 32- or 64-bit numbers that other programs may be reading with atomics."""
    _fence(sem, "release")
    words = _as_integers(pointer, "atomic_store")
    bits = cast(_stored(val, pointer), words.dtype.element_ty, bitcast=True)
    atomic("xchg", words, bits, mask, sem or "release", scope)


def _as_integers(pointer: Any, function: str) -> Tensor:
    element = pointer_operand(pointer).dtype.element_ty
    if element.bits < 32:
        raise CompileError(f"{function} needs 32 or 64 bits, not {element}")
    return cast(pointer, PointerType(types.integer_type(element.bits, signed=True)))


@method
def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None) -> Tensor:
    """Writes `val` where memory has the bits of `cmp`, in one indivisible step, and returns what was there."""
    operands = pointer_operand(pointer), _stored(cmp, pointer), _stored(val, pointer)
    return emit("atomic_cas", *operands, **_hints(sem=sem, scope=scope))
