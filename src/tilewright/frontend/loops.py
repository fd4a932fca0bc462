"""Loops: those that run and carry variables, and those that are unrolled."""

from __future__ import annotations

import ast
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import language as tl
from tilewright.errors import CompileError
from tilewright.frontend.branches import BROKEN, SKIPPING, Branches, LoopScope, Variables
from tilewright.frontend.structures import flatten, form_of, same_form
from tilewright.ir import Block, Value, types
from tilewright.language.constants import static_int
from tilewright.language.context import setting
from tilewright.language.debugging import warn_if_negative
from tilewright.language.promotion import common_type
from tilewright.language.tensor import Tensor, lift, to_tensor

MAX_OPERATIONS = 200_000
MAX_LOOP_DEPTH = 12  # each level doubles the time that Triton's compiler takes

Loop = ast.For | ast.While


def assigned_names(statements: Sequence[ast.stmt]) -> list[str]:
    names = []
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Subscript):
                node = node.value
            names += [node.id] if isinstance(node, ast.Name) else []
    return list(dict.fromkeys(names))


def _folded(value: Value, depth: int = 8) -> int | None:
    """The integer that a few steps from constants give, as `simplify` will find."""
    op = value.op
    if op is None or not op.traits.evaluate or not depth or value.shape or not value.dtype.is_int():
        return None
    numbers = [_folded(x, depth - 1) for x in op.operands]
    if None in numbers:
        return None
    with np.errstate(all="ignore"):
        return int(op.traits.evaluate(op, *(x.dtype.numpy.type(n) for x, n in zip(op.operands, numbers))))


def _has(kind: type[ast.Break | ast.Continue], loop: Loop) -> bool:
    """Whether the loop has such a statement of its own."""
    pending: list[ast.AST] = [*loop.body]
    while pending and not isinstance(pending[-1], kind):
        if isinstance(node := pending.pop(), ast.If | ast.With):
            pending += ast.iter_child_nodes(node)
    return bool(pending)


class Loops(Branches):
    loop_depth = 0  # of run-time loops, with those of the callers

    @abstractmethod
    def execute(self, statements: Sequence[ast.stmt]) -> None: ...

    def check_size(self, still_to_come: int = 0) -> None:
        if self.builder.op_count + still_to_come > MAX_OPERATIONS:
            raise CompileError(
                f"unrolling makes this kernel larger than {MAX_OPERATIONS} operations; use a run-time loop"
            )

    def unrolled(self, iterable: Any) -> Sequence[Any]:
        if isinstance(iterable, tuple):
            return iterable
        if not isinstance(iterable, tl.range | tl.static_range):
            raise CompileError(f"a loop runs over range, tl.range or tl.static_range, not {iterable!r}")
        indices = range(*(static_int(bound, "a bound of this range") for bound in iterable.bounds))
        self.check_size(len(indices))
        return indices

    def run_loop(self, node: Loop) -> None:
        if node.orelse:
            raise CompileError("a loop's `else` is not supported in a kernel")
        outer = self.loop
        if isinstance(node, ast.While):
            self._while(node)
        elif isinstance(iterable := self.evaluate(node.iter), tl.range):
            self._for(node, iterable)
        else:
            self._unroll(node, self.unrolled(iterable))
        self.loop = outer

    def _unroll(self, node: ast.For, items: Sequence[Any]) -> None:
        def run(item: Any) -> None:
            self.assign(node.target, item)
            self.execute(node.body)

        start, continues = self.builder.op_count, _has(ast.Continue, node)
        self.loop = LoopScope(frozenset(self.variables))
        for done, item in enumerate(items, 1):
            if self.variables[SKIPPING] is False:  # a `return` alone leaves the index a constant afterwards
                self.assign(node.target, item)
            if not self.unless_left(functools.partial(run, item)):
                break
            self.variables[SKIPPING] = self.variables[BROKEN]
            if continues:
                self._forget_skipped()
            self.builder.op_count += 1  # an iteration that emits nothing still takes time
            self.locate(node)
            # The first iterations may do more than the rest, so only a gross estimate refuses early.
            self.check_size((self.builder.op_count - start) * (len(items) - done) // (4 * done))
        self._forget_skipped()
        self.variables |= {SKIPPING: False, BROKEN: False}

    def _forget_skipped(self) -> None:
        while self.loop.skipped:
            self.variables.pop(self.loop.skipped.pop(), None)

    def _for(self, node: ast.For, loop: tl.range) -> None:
        bounds = [to_tensor(bound) for bound in loop.bounds]
        if any(bound.numel != 1 or not bound.dtype.is_int() for bound in bounds):
            raise CompileError(f"a loop's bounds must be integer scalars, not {form_of(tuple(bounds))}")
        if not isinstance(node.target, ast.Name):
            raise CompileError("a loop over a range has one index")
        if isinstance(loop.bounds[2], int) and loop.bounds[2] == 0:
            raise CompileError("a loop's step must not be 0")
        dtype = functools.reduce(common_type, (bound.dtype for bound in bounds))
        limits = [lift(tl.reshape(b, ()), types.i32 if dtype.is_bool() else dtype) for b in bounds]
        counts_down = self._check_step(node, loop.bounds[2], limits)
        index_name = node.target.id
        self.variables.pop(index_name, None)

        def run(index: Value) -> None:
            index.name = index_name
            self.variables[index_name] = Tensor(index)
            self.execute(node.body)

        if _has(ast.Break, node):
            return self._count_until_broken(node, limits, counts_down, run)
        carried, block = self._body(assigned_names(node.body), run, [limits[0].value])
        op = self.builder.append("for", flatten((*limits, *carried.values())), [block], **loop.hints)
        self.take_results(carried, op.results)

    def _check_step(self, node: ast.For, given: Any, limits: list[Tensor]) -> bool:
        """Whether the loop counts down. To Triton, a number in a plain variable is no constant, so it does not."""
        is_negative = (_folded(limits[2].value) or 0) < 0
        if not isinstance(given, Tensor) or (is_negative and not setting().triton):
            return is_negative
        if given.dtype.is_int_signed():
            self.locate(node)
            problem = "this loop runs no iteration: its step is {}, and only a constant step counts down"
            warn_if_negative(limits[2], problem)
        if is_negative:
            limits[1] = limits[0]
        return False

    def _count_until_broken(
        self, node: ast.For, limits: Sequence[Tensor], down: bool, run: Callable[[Value], None]
    ) -> None:
        (start, stop, step), counter = limits, f"the index of loop {self.loop_depth}"

        def precedes(a: Any, b: Any) -> Tensor:
            return a > b if down else a < b

        def advance() -> Tensor:
            index = self.variables[counter]
            self.variables[counter] = following = index + step
            return precedes(following, stop) & precedes(index, following)  # the second fails on overflow

        self.variables[counter] = start
        first = precedes(start, stop) & precedes(0, step)
        self._until_broken(node, first, lambda: run(self.variables[counter].value), advance, counter)
        del self.variables[counter]

    def _while(self, node: ast.While) -> None:
        def test() -> Tensor:
            return Tensor(self.condition(self.evaluate(node.test)))

        if _has(ast.Break, node):
            self._until_broken(node, test(), lambda: self.execute(node.body), test)
        else:
            self._repeat(node, assigned_names(node.body), test, lambda: self.execute(node.body))

    def _until_broken(
        self, node: Loop, first: Tensor, run: Callable[[], None], test: Callable[[], Tensor], *hidden: str
    ) -> None:
        """The test moves to the end of the body, where a `break` can skip it."""
        going = f"whether loop {self.loop_depth} goes on"

        def decide() -> None:
            holds = test()
            self.variables[going] = holds

        def run_and_test() -> None:
            run()
            self.locate(node)
            self.variables |= {SKIPPING: self.variables[BROKEN], going: to_tensor(False)}
            self.unless_left(decide)

        self.variables[going] = first
        self._repeat(
            node, [*assigned_names(node.body), going, *hidden], lambda: self.variables[going], run_and_test
        )
        del self.variables[going]

    def _repeat(
        self, node: Loop, names: list[str], test: Callable[[], Tensor], run: Callable[[], None]
    ) -> None:
        carried, block = self._body(names, run, [])
        initial = flatten(tuple(carried.values()))

        def condition(*values: Value) -> list[Value]:
            self.take_results(carried, values)
            return [test().value]

        regions = [self.builder.region([v.type for v in initial], condition), block]
        self.locate(node)
        self.take_results(carried, self.builder.append("while", initial, regions).results)

    def _body(
        self, names: list[str], run: Callable[..., None], leading: Sequence[Value]
    ) -> tuple[Variables, Block]:
        """The variables that the loop carries, with their first values, and its body."""
        if self.loop_depth >= MAX_LOOP_DEPTH:
            raise CompileError(f"run-time loops are nested more than {MAX_LOOP_DEPTH} deep")
        before, loc = self.variables, self.builder.loc
        carried = {name: before[name] for name in names if name in before}
        block = Block([Value(v.type) for v in (*leading, *flatten(tuple(carried.values())))])
        self.variables, self.loop = dict(before), LoopScope(frozenset(before))
        self.take_results(carried, block.params[len(leading) :])
        self.loop_depth += 1
        with self.nested(block):
            run(*block.params[: len(leading)])
        self.loop_depth -= 1
        after, self.variables, self.builder.loc = self.variables, before, loc
        # A constant, such as an argument of 1, may turn out to vary.
        changed = [name for name, first in carried.items() if not same_form(first, after.get(name, first))]
        if varying := [name for name in changed if isinstance(carried[name], int | float)]:
            before |= {name: to_tensor(carried[name]) for name in varying}
            return self._body(names, run, leading)
        for name in changed:
            raise CompileError(
                f"'{name}' is {form_of(carried[name])} before this loop but {form_of(after[name])} after an "
                "iteration; a variable that a loop carries keeps its dtype and shape"
            )
        block.yields = flatten(tuple(after.get(name, first) for name, first in carried.items()))
        return carried, block
