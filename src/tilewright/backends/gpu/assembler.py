"""Avoids two faults of ptxas that give wrong products on sm_90. `short_integers.py` avoids a third."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

from tilewright.analysis.flow import depending_on
from tilewright.analysis.order import Order
from tilewright.backends.gpu.hopper.eviction import marks_honoured
from tilewright.backends.gpu.hopper.ops import GLUON_RELEASE
from tilewright.ir import Function, Op, Rewriter, TileType, Value, types
from tilewright.ir.traits import define

_FAULTY_RELEASE = "12.8"


class _Assembler:
    """ptxas 12.8 can make a matrix descriptor from a register that it never set. Triton also ships 12.9.

    Triton's choice holds for the whole process, so only compiles that want the same one run at once.
    """

    def __init__(self) -> None:
        self._turn, self._scope = threading.Condition(), contextlib.ExitStack()
        self._users, self._for_products = 0, False
        self._options: dict[str, int] = {}

    @contextlib.contextmanager
    def sound(self, has_products: bool) -> Iterator[dict[str, int]]:
        """Gives options for the compile, which keep its result apart in Triton's cache."""
        from triton import __version__, knobs

        with self._turn:
            self._turn.wait_for(lambda: not self._users or self._for_products == has_products)
            if not self._users:
                self._for_products, self._options = has_products, {}
                if has_products and knobs.nvidia.ptxas.version == _FAULTY_RELEASE:
                    self._scope.enter_context(knobs.nvidia.scope())
                    knobs.nvidia.ptxas, self._options = knobs.nvidia.ptxas_blackwell.path, {"ptx_version": 87}
                if has_products and __version__.startswith(f"{GLUON_RELEASE}."):
                    self._scope.enter_context(marks_honoured())
            self._users += 1
        try:
            yield self._options
        finally:
            with self._turn:
                self._users -= 1
                if not self._users:
                    self._scope.close()
                    self._turn.notify_all()


sound_assembler = _Assembler().sound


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
