"""Run-time branches: turns assignments to variables into the results of IR regions."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright import language as tl
from tilewright.errors import CompileError
from tilewright.frontend.expressions import Choice, Expressions, chain_from
from tilewright.frontend.structures import at_run_time, flatten, form_of, rebuild, same_form
from tilewright.ir import OPS, Block, Value, types
from tilewright.language.tensor import Tensor, to_tensor, truth

# Passes and back ends recurse into regions. Long chains of branches are kept well below the limit.
MAX_REGION_DEPTH = 64
_FLATTENING_DEPTH = 16

# The IR has no early exit. `return`, `break` and `continue` set hidden variables, which branches merge like others.
RETURNED, RESULT = "whether it has returned", "the returned value"
SKIPPING, BROKEN = "whether it has left this iteration", "whether it has left the loop"
_EXITS = (RETURNED, RESULT, SKIPPING, BROKEN)

Variables = dict[str, Any]


@dataclass
class LoopScope:
    outer: frozenset[str] = frozenset()  # the variables from before the loop
    skipped: set[str] = field(
        default_factory=set
    )  # others, whose assignment a `break` or `continue` may skip


class Branches(Expressions):
    region_depth = 0
    loop = LoopScope()

    @property
    def is_deep(self) -> bool:
        return self.region_depth >= _FLATTENING_DEPTH

    @contextlib.contextmanager
    def nested(self, block: Block) -> Iterator[None]:
        if self.region_depth >= MAX_REGION_DEPTH:
            raise CompileError(f"run-time branches and loops are nested more than {MAX_REGION_DEPTH} deep")
        self.region_depth += 1
        with self.builder.inside(block):
            yield
        self.region_depth -= 1

    def condition(self, value: Any) -> Value:
        tile = to_tensor(value)
        if tile.numel != 1:
            raise CompileError(f"a condition must be one value, not a tile {list(tile.shape)}; use tl.where")
        return truth(tl.reshape(tile, ())).value

    def choose(self, condition: Tensor, node: ast.IfExp) -> Any:
        name = "this conditional expression"

        def bind(arm: ast.expr) -> None:
            value = at_run_time(self.evaluate(arm))
            self.variables[name] = value

        self.variables[name] = None
        self.branch_on(condition, node, bind)
        return self.variables.pop(name)

    def branch_on(self, condition: Tensor, node: Choice, run: Callable[[Any], None]) -> None:
        """Runs the arm that holds, of `node` or of the `elif`s after it. `condition` is `node`'s own."""
        if self.is_deep and len(chain := chain_from(node)) > 2:
            arms, position = self._arms_of(condition, chain)
            self._bisect(position, 0, [functools.partial(run, arm) for arm in arms])
        else:
            self.branch(condition, functools.partial(run, node.body), functools.partial(run, node.orelse))

    def _arms_of(self, condition: Tensor, chain: Sequence[Choice]) -> tuple[list[Any], Tensor]:
        """The arms that may run, and the position of the one that does: how many tests fail before it."""
        arms, failing = [chain[0].body], ~Tensor(self.condition(condition))
        position = failing.to(types.i32)
        for link in chain[1:]:
            with self.nested(block := Block()):
                holds = self.evaluate(link.test)
                self.locate(link)
                block.yields = [self.condition(holds if isinstance(holds, Tensor) else bool(holds))]
            if all(OPS[op.name].evaluate for op in block.ops):
                self.builder.block.ops += block.ops
                (result,) = block.yields
            else:  # such as a load, which an earlier test may be there to prevent
                otherwise = self.builder.region([], lambda: [self.builder.const(False, types.i1)])
                result = self.builder.append("if", [failing.value], [block, otherwise]).result
            if isinstance(holds, Tensor):
                failing &= ~Tensor(result)
                arms, position = [*arms, link.body], position + failing
            elif holds:
                return [*arms, link.body], position
        return [*arms, chain[-1].orelse], position

    def _bisect(self, position: Tensor, first: int, arms: Sequence[Callable[[], None]]) -> None:
        if not (half := len(arms) // 2):
            return arms[0]()
        self.branch(
            position < first + half,
            lambda: self._bisect(position, first, arms[:half]),
            lambda: self._bisect(position, first + half, arms[half:]),
        )

    @property
    def may_have_left(self) -> bool:
        return self.variables[RETURNED] is not False or self.variables[SKIPPING] is not False

    def unless_left(self, run: Callable[[], None]) -> bool:
        """Runs what a `return`, `break` or `continue` would skip. Returns whether it may run at all."""
        if self.variables[RETURNED] is True or self.variables[SKIPPING] is True:
            return False
        if not self.may_have_left:
            run()
            return True
        flag = RETURNED if isinstance(self.variables[RETURNED], Tensor) else SKIPPING

        def go_on() -> None:
            self.variables |= {flag: False, BROKEN: False} if flag == SKIPPING else {flag: False}
            self.unless_left(run)

        self.branch(self.variables[flag], lambda: self.variables.update({flag: True}), go_on)
        return True

    def branch(self, condition: Tensor, *arms: Callable[[], None]) -> None:
        test, loc, before = self.condition(condition), self.builder.loc, self.variables
        blocks, after = [Block(), Block()], []
        for block, arm in zip(blocks, arms):
            self.variables = dict(before)
            with self.nested(block):
                arm()
            after.append(self.variables)
        self.builder.loc = loc
        self._fill_in_what_no_longer_matters(blocks, after, before)
        self.variables, merged = {}, {}
        for name in (name for name in after[0] if name in after[1]):
            pair = [variables[name] for variables in after]
            if pair[0] is pair[1] or (not flatten(pair[0]) and same_form(*pair)):
                self.variables[name] = pair[0]
                continue
            for side, block in enumerate(blocks):
                with self.builder.inside(block):
                    pair[side] = at_run_time(pair[side])
            if same_form(*pair):
                merged[name] = pair[0]
                for block, value in zip(blocks, pair):
                    block.yields += flatten(value)
            elif name in before or name == RESULT:
                shown = f"'{name}'" if name.isidentifier() else name
                raise CompileError(
                    f"{shown} is {form_of(pair[0])} in one arm but {form_of(pair[1])} in the other"
                )
        self.take_results(merged, self.builder.append("if", [test], blocks).results)

    def _fill_in_what_no_longer_matters(
        self, blocks: list[Block], after: list[Variables], before: Variables
    ) -> None:
        """An arm that has returned needs no variables, one that hasn't needs no result, and one that has left
        an iteration needs none of those that the rest of it would have made."""
        for block, own, other in zip(blocks, after, reversed(after)):
            if own[RETURNED] is True and other[RETURNED] is not True:
                unneeded = [name for name in other if name not in (RETURNED, RESULT)]
            else:
                unneeded = [RESULT] if RESULT in other and RESULT not in own else []
                if own[SKIPPING] is True and other[RETURNED] is not True:
                    unneeded += self._skipped(own, other)
            for name in unneeded:
                if name in before and same_form(before[name], other[name]):
                    own[name] = before[name]
                    continue
                with self.builder.inside(block):
                    zeros = [self.builder.const(0, v.dtype, v.shape) for v in flatten(other[name])]
                own[name] = rebuild(other[name], iter(zeros))

    def _skipped(self, own: Variables, other: Variables) -> list[str]:
        inner = [name for name in other if name not in self.loop.outer and name not in _EXITS]
        with self.builder.inside(Block()):
            names = [n for n in inner if n not in own or not same_form(*at_run_time((own[n], other[n])))]
        self.loop.skipped.update(names)
        return names

    def take_results(self, forms: Variables, values: Sequence[Value]) -> None:
        leaves = iter(values)
        for name, form in forms.items():
            self.variables[name] = rebuild(form, leaves)
            for leaf in flatten(self.variables[name]):
                leaf.name = leaf.name or (name if name.isidentifier() else "")
