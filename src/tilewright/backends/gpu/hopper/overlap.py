"""Orders the consumers' work so that the matrix units stay busy: late waits, early releases, products in flight."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.analysis.uses import Uses
from tilewright.backends.gpu.hopper.ops import Barrier
from tilewright.ir import Block, Function, Op, Rewriter, Value, types

_TURNS = Barrier("turns", 1, 1)


def _inputs(op: Op) -> Iterator[Value]:
    for inner in op.walk():
        yield from inner.operands
        yield from (value for region in inner.regions for value in region.yields)


def _products(ops: Sequence[Op]) -> list[Op]:
    return [inner for op in ops for inner in op.walk() if inner.name == "mma"]


def _has_spare_stage(product: Op, loop: Op) -> bool:
    """Whether the next iteration's operands can arrive while it holds its own."""
    left = product.attrs["left"]
    is_taken = left and product.operands[1].op in loop.body.ops and product.operands[1].made_by("ring.next")
    return bool(product.attrs["right"].tile.copies > 1 and not (is_taken and left.tile.copies == 1))


def hold_briefly(function: Function) -> Function:
    """Takes each stage just before its first use, and gives it back after its last.

    A read into registers waits for the products before its use to start, and so runs beside them.
    """
    function = Rewriter().run(function)
    for block in [function.body, *(region for op in function.walk() for region in op.regions)]:
        for read in [op for op in block.ops if op.name in ("shared.read", "shared.hear")]:
            later = block.ops[block.ops.index(read) + 1 :]
            unused = itertools.takewhile(lambda op: read.result not in _inputs(op), later)  # noqa: B023
            if passed := [op for op in unused if op.name == "mma"]:
                block.ops.remove(read)
                block.ops.insert(block.ops.index(passed[-1]) + 1, read)
        for take in [op for op in block.ops if "then" in op.attrs]:
            users = [op for op in block.ops if take.result in _inputs(op)]
            if users:
                block.ops.remove(take)
                block.ops.insert(block.ops.index(users[0]), take)
            release = Op("barrier.arrive", [take.result], {"barrier": take.attrs["then"]}, loc=take.loc)
            block.ops.insert(block.ops.index([take, *users][-1]) + 1, release)
    return function


def take_turns(function: Function) -> Function:
    """Where a loop scales each product, two groups take turns, so that one scales while the other multiplies."""
    return _Alternator(Uses(function.body)).run(function)


class _Alternator(Rewriter):
    def __init__(self, uses: Uses) -> None:
        super().__init__()
        self.uses = uses
        self.alternating: set[Op] = set()

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.traits.loop and len(products := _products([op])) == 1 and products[0] in op.body.ops:
            if op.body not in self.uses.users(products[0].result):
                self.alternating.add(products[0])
        if op not in self.alternating:
            return self.copy(op, operands)
        slot = self.const(0, types.i32)  # each phase is one turn
        self.append("barrier.wait", [slot, self.binary("xor", self.value("group"), 1)], barrier=_TURNS)
        results = self.copy(op, operands)
        self.append("barrier.arrive", [slot], barrier=_TURNS)
        return results


def delay_last_products(function: Function) -> Function:
    """Starts a loop's last product after the next iteration's first, so that the work between them overlaps it."""
    return _Rotator(Uses(function.body)).run(function)


@dataclass
class _Rotation:
    slot: int  # that carries the last product
    before: list[Op]  # up to the last of the other products
    tail: list[Op]  # the last product, with the taking and releasing of its stages
    beside: list[Op]  # what runs while it does
    after: list[Op]  # what needs its result, or overwrites its operand
    held: list[Value]  # what the tail needs of its own iteration


class _Rotator(Rewriter):
    def __init__(self, uses: Uses) -> None:
        super().__init__()
        self.uses = uses

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        rotation = self._rotation(op) if op.name == "for" and not op.counts_down else None
        if rotation is None:
            return self.copy(op, operands)
        return self.branch(
            self.value("lt", *operands[:2]),
            lambda: self._rotated(op, operands, rotation),
            lambda: operands[3:],
        )

    def _rotation(self, loop: Op) -> _Rotation | None:
        body = loop.body
        products = _products(body.ops)
        if len(products) < 2 or any(p not in body.ops for p in products):
            return None
        *others, last = products
        if (
            self.uses.users(last.result) != [body]
            or not _has_spare_stage(last, loop)
            or last.operands[0].op in others
        ):
            return None
        if any(op.traits.writes or op.name == "shared.put" for op in body.walk()):
            return None
        slots = [x for x in last.operands[1:] if x.op in body.ops and x.made_by("ring.next")]
        releases = [op for op in body.ops if op.name == "barrier.arrive" and op.operands[0] in slots]
        takes = [x.op for x in slots if all(user is last or user in releases for user in self.uses.users(x))]
        if len(takes) < len(slots) and last.attrs["right"].tile.copies < 3:
            return None  # two iterations would hold both stages, and none would be filling
        tail = [op for op in body.ops if op is last or op in releases or op in takes]
        if any(
            body.ops.index(op) > body.ops.index(last) and x in _inputs(op)
            for x in slots
            for op in body.ops
            if op not in tail
        ):
            return None
        slot = body.yields.index(last.result)
        late, left = {loop.carried[slot]}, last.operands[1]
        while left.op in body.ops and left.made_by("mma.left", "cast") and self.uses.count(left) == 1:
            late.add(left)
            left = left.op.operands[0]
        early: list[Op] = []
        after: list[Op] = []
        for op in (op for op in body.ops if op not in tail):
            is_late = not late.isdisjoint([*_inputs(op), *op.results])
            (after if is_late else early).append(op)
            late.update(op.results if is_late else ())
        if _products(after) or any(op.has_effects for op in after):
            return None
        cut = early.index(others[-1]) + 1
        held = [
            x
            for x in dict.fromkeys(last.operands)
            if x in body.params or (x.op in body.ops and x.op not in tail)
        ]
        return _Rotation(slot, early[:cut], tail, early[cut:], after, held)

    def _emit(self, ops: Sequence[Op]) -> None:
        self.inline(Block(ops=list(ops)))

    def _rotated(self, loop: Op, operands: list[Value], rotation: _Rotation) -> list[Value]:
        (start, stop, step), initial, slot = operands[:3], operands[3:], rotation.slot
        count = len(initial) - 1
        params, yields = (
            [v for k, v in enumerate(vs) if k != slot] for vs in (loop.carried, loop.body.yields)
        )

        def tail(held: Sequence[Value]) -> Value:
            now = {v: self.new[v] for v in rotation.held}
            self.new.update(zip(rotation.held, held))
            self._emit(rotation.tail)
            self.new.update(now)
            return self.new[loop.body.yields[slot]]

        def front(index: Value, carried: Sequence[Value], total: Callable[[], Value]) -> list[Value]:
            self.bind([loop.index, *params], [index, *carried])
            self._emit(rotation.before)
            self.new[loop.carried[slot]] = total()
            self._emit(rotation.beside)
            self.append("mma.wait", [], pending=0, results=0)
            self._emit(rotation.after)
            return [self.new[v] for v in (*yields, *rotation.held)]

        def iteration(index: Value, *state: Value) -> list[Value]:
            return front(index, state[:count], lambda: tail(state[count:]))

        state = front(start, [v for k, v in enumerate(initial) if k != slot], lambda: initial[slot])
        unsigned = types.integer_type(start.dtype.bits, signed=False)
        goes_on = self.value(
            "gt", self.cast(self.value("sub", stop, start), unsigned), self.cast(step, unsigned)
        )
        second = self.value("select", goes_on, self.value("add", start, step), stop)
        self.loc = loop.loc
        state = self.loop([second, stop, step], state, iteration)
        return [*state[:slot], tail(state[count:]), *state[slot:count]]


def wait_for_products(function: Function) -> Function:
    """Waits for each product only where its result is needed, and releases its stages then."""
    return _Waiter(Uses(function.body)).run(function)


@dataclass
class _Flight:
    product: Op
    is_chained: bool = False  # whether a later product has taken over its result
    releases: list[Op] = field(default_factory=list)


class _Waiter(Rewriter):
    def __init__(self, uses: Uses) -> None:
        super().__init__()
        self.uses = uses

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        flights = self._start(block, arguments)
        self._land(flights, len(flights))
        return [self.new[v] for v in block.yields]

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return self._streamed(op, operands) if self._can_stream(op) else self.copy(op, operands)

    def _start(self, block: Block, arguments: Sequence[Value]) -> list[_Flight]:
        """Emits the block's ops, and returns the products that are still running."""
        self.bind(block.params, arguments)
        flights: list[_Flight] = []
        for op in block.ops:
            self.loc, inputs = op.loc, set(_inputs(op))
            readers = [f for f in flights if not inputs.isdisjoint(f.product.operands[1:])]
            if op.name == "barrier.arrive" and readers:
                readers[-1].releases.append(op)
                continue
            onto = next((f for f in flights if op.name == "mma" and f.product.result is op.operands[0]), None)
            if onto := onto if onto and self.uses.count(onto.product.result) == 1 else None:
                onto.is_chained = True
            needed = [k for k, f in enumerate(flights) if f.product.result in inputs and f is not onto]
            is_fence = op.name in ("mma.wait", "shared.put") or (op.regions and self._synchronises(op))
            self._land(flights, len(flights) if is_fence else max(needed, default=-1) + 1, keep=onto)
            operands = [self.new[v] for v in op.operands]
            if op.name == "mma":
                self.bind(op.results, [self.value("mma", *operands, **op.attrs, chained=onto in flights)])
                flights.append(_Flight(op))
            elif op.name != "mma.wait":
                self.bind(op.results, self.rewrite(op, operands))
        return flights

    @staticmethod
    def _synchronises(op: Op) -> bool:
        return op.traits.loop or any(inner.name == "mma" or inner.traits.ordered for inner in op.walk())

    def _land(self, flights: list[_Flight], count: int, keep: _Flight | None = None) -> None:
        """Waits for the first `count` products."""
        landed, flights[:] = flights[:count], flights[count:]
        if not landed:
            return
        results = [f.product.result for f in landed if not f.is_chained or f is keep]
        lefts = [self.new[f.product.operands[1]] for f in landed if not f.product.attrs["left"]]
        lefts = [x for x in lefts if x.dtype.bits > 8]  # Triton cannot name the others in a wait
        waited = self._wait([self.new[v] for v in results], len(flights), lefts)
        self.new.update(zip(results, waited))
        for release in (op for flight in landed for op in flight.releases):
            self.copy(release, [self.new[release.operands[0]]])

    def _wait(self, results: list[Value], pending: int, lefts: Sequence[Value] = ()) -> list[Value]:
        waited = self.append("mma.wait", [*results, *lefts], pending=pending, results=len(results)).results
        return [self.value("relayout", x, layout="MMA") for x in waited]

    def _can_stream(self, loop: Op) -> bool:
        """Whether its products only add up, from shared memory, so that they may run on into the next iteration."""
        products = _products([loop]) if loop.name == "for" else []

        def adds_up(op: Op) -> bool:
            acc, (user, *others) = op.operands[0], self.uses.users(op.result)
            if op not in loop.body.ops or others or not op.attrs["left"] or not _has_spare_stage(op, loop):
                return False
            is_passed_on = user is loop.body or (user in products and user.operands[0] is op.result)
            return is_passed_on and self.uses.count(acc) == 1 and (acc in loop.carried or acc.op in products)

        ends = [k for k, v in enumerate(loop.body.yields) if v.op in products] if products else []
        starts = (
            [k for k, v in enumerate(loop.carried) if any(p.operands[0] is v for p in products)]
            if ends
            else []
        )
        is_plain = (
            not any(op.regions or op.name in ("shared.put", "mma.wait") for op in loop.body.ops)
            if ends
            else False
        )
        return is_plain and starts == ends and all(map(adds_up, products))

    def _streamed(self, loop: Op, operands: list[Value]) -> list[Value]:
        body, count = loop.body, len(loop.results)
        products = _products([loop])
        sums = [k for k, v in enumerate(body.yields) if v.op in products]
        read = {x for op in products for x in op.operands[1:]}
        releases = [op for op in body.ops if op.name == "barrier.arrive" and op.operands[0] in read]
        rest = Block(body.params, [op for op in body.ops if op not in releases])

        def settled(values: Sequence[Value], slots: Sequence[Value], pending: int) -> list[Value]:
            waited = dict(zip(sums, self._wait([values[k] for k in sums], pending)))
            for release, slot in zip(releases, slots):
                self.append("barrier.arrive", [slot], **release.attrs, if_any=True)
            return [waited.get(k, value) for k, value in enumerate(values)]

        def iteration(index: Value, *state: Value) -> list[Value]:
            self._start(rest, [index, *state[:count]])
            following = settled([self.new[v] for v in body.yields], state[count:], len(products))
            return [*following, *(self.new[op.operands[0]] for op in releases)]

        none = [self.const(-1, types.i32)] * len(releases)
        state = self.loop(operands[:3], [*operands[3:], *none], iteration)
        return settled(state[:count], state[count:], 0)
