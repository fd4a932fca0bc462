"""Raises a memory operation's pointer tile and mask to a view: a base, a step per axis and bounds.

Run `carry_offsets` first, so that pointers advanced in a loop are seen through.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import OPS, Function, Op, Value, carried_slots, constant_of, mask_of
from tilewright.passes.affine import Affine, AffineForms, axis_mapping, long_axes


@dataclass(frozen=True)
class Condition:
    """One of the bool values whose conjunction is a mask."""

    value: Value
    axes: dict[int, int]  # the mask's axis for each of the value's axes of extent over 1
    slack: Affine | None  # for a comparison of offsets: a form over the mask's axes, positive where it holds

    def varies_along(self, axis: int) -> bool:
        return axis in self.axes.values() and (self.slack is None or self.slack.varies_along(axis))

    def limit(self, axis: int) -> Affine | None:
        """The uniform n for which this says `index along axis < n`, if it says just that."""
        if self.slack is None or self.slack.constant_stride(axis) != -1:
            return None
        rest = self.slack.uniform_part
        return rest if len(self.slack.terms) == len(rest.terms) + 1 else None


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    base: Value | None  # the scalar pointer that every lane starts from, if there is one
    offset: Affine  # from the base, in elements; without a base, the whole address
    conditions: tuple[Condition, ...]

    def kind(self, axis: int) -> str:
        """ "uniform", "affine", "index" (it adds a vector that varies along no other axis) or "general"."""
        tiles = [lanes for lanes in self.offset.index_tiles if axis in lanes.axes]
        if not tiles:
            return "affine" if self.offset.varies_along(axis) else "uniform"
        return "index" if all(set(lanes.axes) <= {axis, None} for lanes in tiles) else "general"

    def limits(self, axis: int) -> list[Affine]:
        """The upper bounds that the mask puts on the index along `axis`."""
        return [limit for c in self.conditions if (limit := c.limit(axis)) is not None]

    @property
    def residue(self) -> list[Condition]:
        """The conditions that are no upper bound on an axis."""
        return [c for c in self.conditions if all(c.limit(a) is None for a in range(len(self.shape)))]


def view_of(op: Op, forms: AffineForms) -> View:
    """The view that a load, store or atomic reaches."""
    pointer, mask = op.operands[0], mask_of(op)
    offset = forms[pointer]
    base = next((s[0] for s, lanes in offset.terms if not lanes and s and s[0].dtype.is_ptr()), None)
    if base is not None:
        offset -= Affine.opaque(base)
    return View(pointer.shape, base, offset, tuple(conditions_of(mask, forms)) if mask else ())


def conditions_of(mask: Value, forms: AffineForms) -> list[Condition]:
    found: list[Condition] = []
    seen = set()
    pending = [(mask, {axis: axis for axis in long_axes(mask.shape)})]
    while pending:
        value, axes = pending.pop()
        key = (value, tuple(sorted(axes.items())))
        if key in seen or constant_of(value) is True:
            continue
        seen.add(key)
        if op := value.made_by("and"):
            pending += [(operand, axes) for operand in reversed(op.operands)]
        elif (op := value.made_by("broadcast", "reshape", "permute")) and (
            moves := axis_mapping(op)
        ) is not None:
            pending.append((op.operands[0], {old: axes[new] for old, new in moves.items()}))
        else:
            slack = _slack(value, forms)
            found.append(Condition(value, axes, slack and slack.moved(axes)))
    return found


def _slack(value: Value, forms: AffineForms) -> Affine | None:
    op = value.made_by("lt", "le", "gt", "ge")
    if op is None or op.operands[0].dtype.kind != "int":
        return None
    low, high = op.operands if op.name in ("lt", "le") else reversed(op.operands)
    return forms[high] - forms[low] + Affine.number(op.name in ("le", "ge"))


def pointer_origins(function: Function) -> dict[Value, frozenset[str | None]]:
    """The parameters that each pointer may come from. None stands for an address made from an integer."""
    origins: dict[Value, frozenset[str | None]] = {
        p: frozenset([p.name]) for p in function.params if p.dtype.is_ptr()
    }
    flows: list[tuple[list[Value], list[Value]]] = []
    for op in function.walk():
        flows += carried_slots(op)
        if op.name in ("reduce_with", "scan_with"):
            flows.append((op.operands, op.results + op.regions[0].params))
        elif not op.regions and op.results and op.results[0].dtype.is_ptr():
            flows.append((op.operands, op.results))
    flows = [([v for v in sources if v.dtype.is_ptr()], names) for sources, names in flows]
    flows = [(sources, names) for sources, names in flows if any(v.dtype.is_ptr() for v in names)]
    changed = True
    while changed:
        changed = False
        for sources, names in flows:
            found = (
                frozenset().union(*(origins.get(v, ()) for v in sources)) if sources else frozenset([None])
            )
            for value in names:
                changed |= origins.get(value) != found
                origins[value] = found
    return origins


def accessed_parameters(function: Function) -> tuple[frozenset[str | None], frozenset[str | None]]:
    """The parameters that a kernel may read through, and those that it may write through."""
    origins = pointer_origins(function)
    read: frozenset[str | None] = frozenset()
    written = read
    for op in function.walk():
        if OPS[op.name].reads:
            read |= origins[op.operands[0]]
        if OPS[op.name].writes:
            written |= origins[op.operands[0]]
    return read, written
