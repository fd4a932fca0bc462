"""A memory operation's pointer tile and mask as a view: a base, a step for each axis, and bounds.

Run `carry_offsets` first, so that pointer tiles advanced in a loop are seen through.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.analysis.affine import Affine, AffineForms
from tilewright.analysis.masks import Condition, conditions_of
from tilewright.ir import Op, Value


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    base: Value | None  # the scalar pointer that every lane starts from, if there is one
    offset: Affine  # from the base, in elements; without a base, the whole address
    conditions: tuple[Condition, ...]

    def kind(self, axis: int) -> str:
        """ "uniform", "affine", "index" (it adds a vector that varies along no other axis) or "general".

        `runs.py` says more about the last two.
        """
        tiles = [lanes for lanes in self.offset.index_tiles if axis in lanes.axes]
        if not tiles:
            return "affine" if self.offset.varies_along(axis) else "uniform"
        return "index" if all(set(lanes.axes) <= {axis, None} for lanes in tiles) else "general"

    def lower(self, axis: int) -> list[Affine]:
        """Bounds that the mask puts on the index along `axis`: it is at least each of these."""
        return [bound for c in self.conditions if (bound := c.lower(axis))]

    def upper(self, axis: int) -> list[Affine]:
        """It is below each of these."""
        return [bound for c in self.conditions if (bound := c.upper(axis))]

    @property
    def residue(self) -> list[Condition]:
        """The conditions that bound no axis."""
        return [
            c for c in self.conditions if not any(c.lower(a) or c.upper(a) for a in range(len(self.shape)))
        ]


def view_of(op: Op, forms: AffineForms) -> View:
    """The view that a load, store or atomic reaches."""
    base, offset = forms[op.pointer].without_base()
    return View(op.pointer.shape, base, offset, tuple(conditions_of(op.mask, forms)) if op.mask else ())
