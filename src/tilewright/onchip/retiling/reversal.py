"""Finds reverse scans, which the IR has as a scan between two flips.

The three are marked `backward`, which changes nothing of their meaning. Together they give each piece from the same
piece of their input, in a loop that starts at the far end.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.analysis.affine import Affine, AffineForms
from tilewright.ir import Function, Op, Rewriter, Value
from tilewright.ir.rewriter import as_pass
from tilewright.passes.dead_code import remove_dead_code


def mark_reverse_scans(function: Function) -> Function:
    forms = AffineForms()
    marked: dict[tuple[Op, int], list[Value]] = {}  # by scan and block, as one scan may have several results

    def is_flip(op: Op | None, axis: int) -> bool:
        if op is None or op.name != "gather" or op.attrs["axis"] != axis:
            return False
        shape = op.operands[0].shape
        mirrored = Affine.number(shape[axis] - 1) - Affine.index(shape, axis)
        return op.result.shape == shape and forms[op.operands[1]] == mirrored

    @as_pass
    def mark(b: Rewriter, op: Op, operands: list[Value]) -> Sequence[Value]:
        scan = op.operands[0].op if op.name == "gather" else None
        if scan is None or not scan.traits.scans:
            return b.copy(op, operands)
        attrs = {"axis": scan.attrs["axis"], "backward": True}
        flips = [op, *(x.op for x in scan.operands)]
        if not all(is_flip(flip, scan.attrs["axis"]) for flip in flips):
            return b.copy(op, operands)
        if (key := (scan, id(b.block))) not in marked:
            inputs = [b.value("gather", b.new[f.operands[0]], operands[1], **attrs) for f in flips[1:] if f]
            marked[key] = b.copy(scan, inputs)
            b.block.ops[-1].attrs.update(attrs)
        return [b.value("gather", marked[key][scan.results.index(op.operands[0])], operands[1], **attrs)]

    return remove_dead_code(mark(function)) if any(op.traits.scans for op in function.walk()) else function
