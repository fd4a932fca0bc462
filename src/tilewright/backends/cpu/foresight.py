"""Works out one lane of an index or a pointer ahead of its place in the kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.analysis.flow import closure
from tilewright.analysis.lanes import regroups, source_position
from tilewright.analysis.order import Order
from tilewright.backends.c import scalars
from tilewright.backends.c.writer import Writer
from tilewright.ir import Op, Value

_MOST_STEPS = 60


class Foresight:
    def __init__(self, order: Order) -> None:
        self.order = order
        self._known: dict[tuple[Value, Op], bool] = {}

    def knows(self, value: Value, at: Op) -> bool:
        """Whether it follows from the scalars that there are just before an op."""

        def parts(x: Value) -> list[Value]:
            return x.op.operands if x.op and _is_index_step(x.op) and not self._is_at_hand(x, at) else []

        if (value, at) not in self._known:
            steps = closure([value], parts)
            self._known[value, at] = len(steps) <= _MOST_STEPS and all(
                self._is_at_hand(x, at) or (x.op and _is_index_step(x.op)) for x in steps
            )
        return self._known[value, at]

    def _is_at_hand(self, value: Value, at: Op) -> bool:
        order = self.order
        around = (order.block_of[op] for op in (at, *order.ancestors(at)))
        is_earlier = value.op is None or order.end[value.op] < order.start[at]
        return not value.shape and is_earlier and order.block_of[value] in around

    def lane(
        self, code: Writer, value: Value, position: Sequence[str], at: Op, names: Mapping[Value, str]
    ) -> str:
        """Declares it, from the C `names` of those scalars."""
        op, known = value.op, code.scopes[-1].known
        if op is None or self._is_at_hand(value, at):
            return names[value]
        if op.traits.layout:
            return self.lane(code, op.operands[0], source_position(op, position, "0"), at, names)
        if (key := (self, value, *position)) not in known:
            if op.name == "const":
                given = scalars.literal(op.attrs["value"], value.dtype)
            elif op.name == "arange":
                given = f"{op.attrs['start']} + {position[0]}"
            elif op.traits.asks_grid:
                given = f"{'program' if op.name == 'program_id' else 'grid'}[{op.attrs['axis']}]"
            else:
                given = scalars.expression(op, [self.lane(code, x, position, at, names) for x in op.operands])
            known[key] = code.declare(scalars.c_type(value.dtype), value.name, given)
        return known[key]


def _is_index_step(op: Op) -> bool:
    if op.traits.elementwise:
        return not any(x.dtype.is_floating() for x in op.operands)
    return (op.traits.layout and not regroups(op)) or op.name in (
        "const",
        "arange",
        "program_id",
        "num_programs",
    )
