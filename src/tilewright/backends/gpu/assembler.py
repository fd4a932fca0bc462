"""Avoids two faults of ptxas that give wrong products on sm_90. `short_integers.py` avoids a third."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tilewright.analysis.flow import depending_on
from tilewright.analysis.order import Order
from tilewright.ir import Function, Op, Rewriter, TileType, Value, types
from tilewright.ir.traits import define

_FAULTY_RELEASE = "12.8"


@contextlib.contextmanager
def sound_ptxas() -> Iterator[dict[str, int]]:
    """ptxas 12.8 can make a matrix descriptor from a register that it never set. Triton also ships 12.9.

    Gives options for the compile, which keep its result apart in Triton's cache.
    """
    from triton import knobs

    if knobs.nvidia.ptxas.version != _FAULTY_RELEASE:
        yield {}
        return
    with knobs.nvidia.scope():
        knobs.nvidia.ptxas = knobs.nvidia.ptxas_blackwell.path
        yield {"ptx_version": 87}


@define("gpu.unforeseen", lambda op: types.i32.numpy.type(0), ordered=True)
def _unforeseen(op: Op) -> list[TileType]:
    """gpu.unforeseen(): a number that is never negative, and that ptxas must read again each time."""
    return [TileType(types.i32)]


def refresh_left_operands(function: Function, also_outer: bool = True) -> Function:
    """Copies, in each iteration, a computed left operand that its loop does not change.

    Such an operand is held in registers, and ptxas can give those to something else after the first iteration.
    `also_outer` takes in those that are computed before the loop.
    """
    order, stale = Order(function.body), set()
    for dot in function.walk():
        if dot.name == "dot" and (loops := order.loops(dot)) and _is_in_registers(dot):
            loop, left = loops[-1], dot.operands[0]
            changing = depending_on(loop.body, loop.body.params, through_control=False)
            if left not in changing and (also_outer or loop in order.loops(left)):
                stale.add(dot)
    return _Refresher(stale).run(function) if stale else function


def _is_in_registers(dot: Op) -> bool:
    left = dot.operands[0]
    if left.dtype is types.fp32 and dot.attrs.get("precision") != "tf32":
        return dot.attrs.get("precision") != "ieee"  # the others split their operands
    while op := left.made_by("permute", "reshape"):
        left = op.operands[0]
    return not left.made_by("load", "tma.load")


class _Refresher(Rewriter):
    def __init__(self, stale: set[Op]) -> None:
        super().__init__()
        self.stale = stale

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.stale:
            left = operands[0]
            always = self.broadcast(self.binary("ge", self.value("gpu.unforeseen"), 0), left.shape)
            operands[0] = self.value("select", always, left, self.const(0, left.dtype, left.shape))
        return self.copy(op, operands)
