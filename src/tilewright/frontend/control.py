"""Run-time branches and loops: turns assignments to variables into the results of IR regions."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import language as tl
from tilewright.errors import CompileError
from tilewright.frontend.expressions import Expressions
from tilewright.frontend.structures import at_run_time, flatten, form_of, rebuild, same_form
from tilewright.ir import Block, Value, types
from tilewright.language.promotion import common_type
from tilewright.language.tensor import Tensor, lift, to_tensor, truth

# The IR has no early exit, so `return` sets two hidden variables that branches merge like any others.
RETURNED, RESULT = "whether it has returned", "the returned value"

Variables = dict[str, Any]


def assigned_names(statements: Sequence[ast.stmt]) -> list[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return list({n.id: None for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)})


class Control(Expressions):
    loop_depth = 0

    def condition(self, value: Any) -> Value:
        tile = to_tensor(value)
        if tile.numel != 1:
            raise CompileError(f"a condition must be one value, not a tile {list(tile.shape)}; use tl.where")
        return truth(tl.reshape(tile, ())).value

    def choose(self, condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        name = "this conditional expression"
        self.variables[name] = None
        self.branch(condition, *(functools.partial(self._bind, name, arm) for arm in (then, otherwise)))
        return self.variables.pop(name)

    def _bind(self, name: str, compute: Callable[[], Any]) -> None:
        value = at_run_time(compute())
        self.variables[name] = value

    def branch(self, condition: Tensor, *arms: Callable[[], None]) -> None:
        test, loc, before = self.condition(condition), self.builder.loc, self.variables
        blocks, after = [Block(), Block()], []
        for block, arm in zip(blocks, arms):
            self.variables = dict(before)
            with self.builder.inside(block):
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
        self._take_results(merged, self.builder.append("if", [test], blocks).results)

    def _fill_in_what_no_longer_matters(
        self, blocks: list[Block], after: list[Variables], before: Variables
    ) -> None:
        """An arm that has returned needs no variables, and one that hasn't needs no result."""
        for block, own, other in zip(blocks, after, reversed(after)):
            if own[RETURNED] is True and other[RETURNED] is not True:
                unneeded = [name for name in other if name not in (RETURNED, RESULT)]
            else:
                unneeded = [RESULT] if RESULT in other and RESULT not in own else []
            for name in unneeded:
                if name in before and same_form(before[name], other[name]):
                    own[name] = before[name]
                    continue
                with self.builder.inside(block):
                    zeros = [self.builder.const(0, v.dtype, v.shape) for v in flatten(other[name])]
                own[name] = rebuild(other[name], iter(zeros))

    def _take_results(self, forms: Variables, values: Sequence[Value]) -> None:
        leaves = iter(values)
        for name, form in forms.items():
            self.variables[name] = rebuild(form, leaves)
            for leaf in flatten(self.variables[name]):
                leaf.name = leaf.name or (name if name.isidentifier() else "")

    def for_loop(self, node: ast.For, loop: tl.range, body: Callable[[], None]) -> None:
        bounds = [to_tensor(bound) for bound in loop.bounds]
        if any(bound.numel != 1 or not bound.dtype.is_int() for bound in bounds):
            raise CompileError(f"a loop's bounds must be integer scalars, not {form_of(tuple(bounds))}")
        if not isinstance(node.target, ast.Name):
            raise CompileError("a loop over a range has one index")
        if isinstance(loop.bounds[2], int) and loop.bounds[2] == 0:
            raise CompileError("a loop's step must not be 0")
        dtype = functools.reduce(common_type, (bound.dtype for bound in bounds))
        limits = [lift(tl.reshape(b, ()), types.i32 if dtype.is_bool() else dtype).value for b in bounds]
        index_name = node.target.id
        self.variables.pop(index_name, None)

        def run_body(index: Value) -> None:
            index.name = index_name
            self.variables[index_name] = Tensor(index)
            body()

        carried, block = self._loop_body(node.body, run_body, [limits[0]])
        op = self.builder.append("for", [*limits, *flatten(tuple(carried.values()))], [block], **loop.hints)
        self._take_results(carried, op.results)

    def while_loop(self, node: ast.While, body: Callable[[], None]) -> None:
        carried, block = self._loop_body(node.body, body, [])
        initial = flatten(tuple(carried.values()))

        def test(*values: Value) -> list[Value]:
            self._take_results(carried, values)
            return [self.condition(self.evaluate(node.test))]

        regions = [self.builder.region([v.type for v in initial], test), block]
        self.locate(node)
        self._take_results(carried, self.builder.append("while", initial, regions).results)

    def _loop_body(
        self, statements: Sequence[ast.stmt], run: Callable[..., None], leading: Sequence[Value]
    ) -> tuple[Variables, Block]:
        """The variables that the loop carries, with their first values, and its body."""
        before, loc = self.variables, self.builder.loc
        carried = {name: before[name] for name in assigned_names(statements) if name in before}
        block = Block([Value(v.type) for v in (*leading, *flatten(tuple(carried.values())))])
        self.variables = dict(before)
        self._take_results(carried, block.params[len(leading) :])
        self.loop_depth += 1
        with self.builder.inside(block):
            run(*block.params[: len(leading)])
        self.loop_depth -= 1
        after, self.variables, self.builder.loc = self.variables, before, loc
        for name, first in carried.items():
            last = after.get(name, first)
            if same_form(first, last):
                block.yields += flatten(last)
            elif isinstance(
                first, int | float
            ):  # a constant, such as an argument of 1, that turns out to vary
                before[name] = to_tensor(first)
                return self._loop_body(statements, run, leading)
            else:
                raise CompileError(
                    f"'{name}' is {form_of(first)} before this loop but {form_of(last)} after an iteration; "
                    "a variable that a loop carries keeps its dtype and shape"
                )
        return carried, block
