"""Finds the views that Triton can take as they are."""

from __future__ import annotations

from tilewright.analysis.flow import feeding
from tilewright.analysis.uses import Uses
from tilewright.ir import Block, Function, Op, Value, constant_of, types
from tilewright.ir.ops import view_parts


def whole_view(access: Op) -> Op | None:
    """The `view` of a load or store that has no mask but that view's own, and pads with 0 or NaN."""
    view, mask = access.pointer.made_by("view"), access.mask
    if view is None or access.traits.atomic or any(n & (n - 1) for n in view.result.shape):
        return None
    if mask is None:
        return view
    bounds, (shape, _, offsets) = mask.made_by("view_mask"), view_parts(view)
    padding = repr(constant_of(access.other)) if access.other else "0"
    return (
        view if bounds and view_parts(bounds) == [shape, offsets] and padding in ("0", "0.0", "nan") else None
    )


def block_pointer_ops(function: Function) -> set[Op]:
    """The `view` and `view_mask` ops that can be printed as block pointers: all, or else none."""
    views = {op for op in function.walk() if op.name in ("view", "view_mask")}
    uses = Uses(function.body)
    users = (user for op in views for user in uses.users(op.result))
    if not views or not all(not isinstance(u, Block) and u.traits.accesses and whole_view(u) for u in users):
        return set()
    offsets = [offset for op in views for offset in view_parts(op)[-1]]
    terms = feeding(function.body, offsets, lambda op: op.operands if op.name == "add" else ())
    return views if all(_is_narrow(x, function) for x in terms) else set()


def _is_narrow(term: Value, function: Function) -> bool:
    """Triton's offsets have 32 bits, so ours must be sums of such."""
    if term.dtype.bits <= 32 or term.op is None:
        return term.dtype.bits <= 32 or term not in function.params
    if op := term.made_by("cast"):
        return op.operands[0].dtype.bits <= 32
    number = constant_of(term)
    return (
        term.op.traits.control
        or term.op.name == "add"
        or (number is not None and abs(number) <= types.i32.highest)
    )
