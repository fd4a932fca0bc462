"""Runs a kernel's statements, inlining the jit functions that it calls."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import language as tl
from tilewright.errors import CompileError, Error
from tilewright.frontend.control import RESULT, RETURNED, Control
from tilewright.frontend.expressions import unsupported
from tilewright.frontend.foreign import adopt
from tilewright.frontend.scope import Guard, Outside
from tilewright.frontend.source import KernelSource
from tilewright.frontend.structures import at_run_time, flatten, mapped
from tilewright.ir import Block, ElementType, Function, OpBuilder, TileType, Value
from tilewright.language.constants import static_int
from tilewright.language.context import building
from tilewright.language.tensor import Tensor

MAX_OPERATIONS = 200_000
MAX_CALL_DEPTH = 40


@dataclass(frozen=True)
class Parameter:
    """Stands for a run-time value inside a tuple argument."""

    name: str


@dataclass(frozen=True)
class Lowered:
    function: Function
    guards: tuple[Guard, ...]


def lower(
    source: KernelSource,
    signature: Mapping[str, ElementType],
    constants: Mapping[str, Any],
    aligned: Collection[str] = (),
) -> Lowered:
    """`signature` lists the function's parameters. The kernel's other ones are in `constants`."""
    params = {name: Value(TileType(dtype), name) for name, dtype in signature.items()}
    body = Block(list(params.values()))
    outside = Outside()

    def resolve(value: Any) -> Any:
        if isinstance(value, tuple):
            return mapped(resolve, value)
        return Tensor(params[value.name]) if isinstance(value, Parameter) else adopt(value)

    with building(OpBuilder(body, source.loc)) as builder:
        arguments = {
            name: resolve(constants.get(name, Parameter(name))) for name in source.signature.parameters
        }
        if flatten(run_function(source, arguments, builder, outside)):
            raise CompileError(f"{source.name} returns a value, so it cannot be launched", source.loc)
    function = Function(source.name, body, frozenset(aligned), loc=source.loc)
    return Lowered(function, tuple(outside.guards.values()))


def run_function(
    source: KernelSource, arguments: Mapping[str, Any], builder: OpBuilder, outside: Outside
) -> Any:
    """Emits the body of an outermost function. Whatever goes wrong gets the user's line."""
    try:
        return Statements(source, builder, outside, None).run(arguments)
    except Error as error:
        error.loc = error.loc or builder.loc
        raise error.with_traceback(None) from None
    except Exception as error:  # compile-time code is the user's own, and may raise anything
        raise CompileError(f"{type(error).__name__}: {error}", builder.loc) from error


class Statements(Control):
    call_depth = 0

    def run(self, arguments: Mapping[str, Any]) -> Any:
        self.variables = {**arguments, RETURNED: False}
        self.execute(self.source.tree.body)
        if self.variables[RETURNED] is not True and self.variables.get(RESULT) is not None:
            raise CompileError(f"{self.source.name} does not return a value on every path", self.source.loc)
        return self.variables.get(RESULT)

    def inline(self, callee: KernelSource, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call_site = self.builder.loc
        if self.call_depth >= MAX_CALL_DEPTH:
            raise CompileError(
                f"calls are nested more than {MAX_CALL_DEPTH} deep; does {callee.name} recurse?"
            )
        try:
            bound = callee.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CompileError(f"in the call of {callee.name}: {error}") from None
        bound.apply_defaults()
        frame = Statements(callee, self.builder, self.outside, call_site)
        frame.call_depth = self.call_depth + 1
        result = frame.run({name: adopt(value) for name, value in bound.arguments.items()})
        self.builder.loc = call_site
        return result

    def execute(self, statements: Sequence[ast.stmt]) -> None:
        for position, statement in enumerate(statements):
            if self.variables[RETURNED] is not False:
                return self._unless_returned(lambda: self.execute(statements[position:]))  # noqa: B023
            self.locate(statement)
            self._check_size(0)
            if not isinstance(statement, ast.If):
                self._statement(statement)
            elif self._if(statement, statements[position + 1 :]):
                break

    def _unless_returned(self, run: Callable[[], None]) -> None:
        def go_on(returned: bool) -> None:
            self.variables[RETURNED] = returned
            if not returned:
                run()

        returned = self.variables[RETURNED]
        if isinstance(returned, Tensor):
            self.branch(returned, lambda: go_on(True), lambda: go_on(False))
        elif not returned:
            run()

    def _if(self, node: ast.If, rest: Sequence[ast.stmt]) -> bool:
        """Returns whether it has taken in the rest of the block, which it does if one arm returns."""
        condition = self.evaluate(node.test)
        self.locate(node)
        if not isinstance(condition, Tensor):
            self.execute(node.body if condition else node.orelse)
            return False
        exits = any(arm and isinstance(arm[-1], ast.Return) for arm in (node.body, node.orelse))
        tail = rest if exits else []
        self.branch(
            condition, lambda: self.execute([*node.body, *tail]), lambda: self.execute([*node.orelse, *tail])
        )
        return exits

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = at_run_time(self.evaluate(value))
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, annotation, value) if value is not None:
                result = self.evaluate(value)
                self.assign(target, result if "constexpr" in ast.unparse(annotation) else at_run_time(result))
            case ast.AugAssign(target, op, value):
                self.assign(
                    target, at_run_time(self.operate(node, op, self.evaluate(target), self.evaluate(value)))
                )
            case ast.For(orelse=[]):
                self._for(node)
            case ast.While(orelse=[]):
                self.while_loop(node, lambda: self.execute(node.body))
            case ast.For() | ast.While():
                raise CompileError("a loop's `else` is not supported in a kernel")
            case ast.Return(value):
                if self.loop_depth:
                    raise CompileError("'return' is not supported inside a run-time loop")
                result = at_run_time(self.evaluate(value))
                self.variables |= {RESULT: result, RETURNED: True}
            case ast.Assert(test, message):
                if (holds := self.evaluate(test)) is not True:
                    tl.device_assert(holds, self.evaluate(message) or ast.unparse(test))
            case ast.With(items, body):
                with contextlib.ExitStack() as managers:
                    for item in items:
                        entered = managers.enter_context(self.evaluate(item.context_expr))
                        if item.optional_vars:
                            self.assign(item.optional_vars, adopt(entered))
                    self.execute(body)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise unsupported(node)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
            for leaf in flatten(value):
                leaf.name = leaf.name or target.id
        elif not isinstance(target, ast.Tuple | ast.List):
            raise CompileError(
                "only names can be assigned to; tiles are immutable, so use tl.store or tl.where"
            )
        elif len(items := tuple(value)) != len(target.elts):
            raise CompileError(f"cannot unpack {len(items)} values into {len(target.elts)} names")
        else:
            for each, item in zip(target.elts, items):
                self.assign(each, item)

    def unrolled(self, iterable: Any) -> Sequence[Any]:
        if isinstance(iterable, tuple):
            return iterable
        if not isinstance(iterable, tl.range | tl.static_range):
            raise CompileError(f"a loop runs over range, tl.range or tl.static_range, not {iterable!r}")
        indices = range(*(static_int(bound, "a bound of this range") for bound in iterable.bounds))
        self._check_size(len(indices))
        return indices

    def _for(self, node: ast.For) -> None:
        iterable = self.evaluate(node.iter)
        if isinstance(iterable, tl.range):
            return self.for_loop(node, iterable, lambda: self.execute(node.body))
        items, start = self.unrolled(iterable), self.builder.op_count
        for done, item in enumerate(items, 1):
            self.assign(node.target, item)
            self._unless_returned(lambda: self.execute(node.body))
            self.builder.op_count += 1  # an iteration that emits nothing still takes time
            self.locate(node)
            # The first iterations may do more than the rest, so only a gross estimate refuses early.
            self._check_size((self.builder.op_count - start) * (len(items) - done) // (4 * done))

    def _check_size(self, still_to_come: int) -> None:
        if self.builder.op_count + still_to_come > MAX_OPERATIONS:
            raise CompileError(
                f"unrolling makes this kernel larger than {MAX_OPERATIONS} operations; use a run-time loop"
            )
