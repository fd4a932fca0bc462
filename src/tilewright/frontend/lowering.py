"""Runs a kernel's statements, inlining the jit functions that it calls."""

from __future__ import annotations

import ast
import contextlib
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import language as tl
from tilewright.analysis.footprint import footprint_of
from tilewright.errors import CompileError, Error, too_deep
from tilewright.frontend.branches import BROKEN, RESULT, RETURNED, SKIPPING
from tilewright.frontend.expressions import unsupported
from tilewright.frontend.foreign import adopt
from tilewright.frontend.loops import Loops
from tilewright.frontend.scope import Guard, Outside
from tilewright.frontend.source import KernelSource
from tilewright.frontend.stepping import emit_stop, is_breakpoint
from tilewright.frontend.structures import at_run_time, flatten, like, mapped
from tilewright.ir import Block, ElementType, Function, OpBuilder, TileType, Value
from tilewright.language.coded_floats import lower_coded_floats
from tilewright.language.constants import static_int
from tilewright.language.context import Setting, building, following, setting
from tilewright.language.extra import cann
from tilewright.language.releases import Change
from tilewright.language.tensor import Tensor
from tilewright.notes import Note

MAX_CALL_DEPTH = 40
_EXITS = (ast.Return, ast.Break, ast.Continue)


@dataclass(frozen=True)
class Parameter:
    """Stands for a run-time value inside a tuple argument."""

    name: str


@dataclass(frozen=True)
class Lowered:
    function: Function
    guards: tuple[Guard, ...]
    notes: Sequence[Note] = ()
    unlike_triton: Sequence[Note] = ()  # where the installed Triton gives another result


def lower(
    source: KernelSource,
    signature: Mapping[str, ElementType],
    constants: Mapping[str, Any],
    aligned: Collection[str] = (),
    setting: Setting | None = None,
) -> Lowered:
    """`signature` lists the function's parameters. The kernel's other ones are in `constants`."""
    params = {name: Value(TileType(dtype), name) for name, dtype in signature.items()}
    body = Block(list(params.values()))
    outside, setting = Outside(), setting or Setting()

    def resolve(value: Any) -> Any:
        if isinstance(value, tuple):
            return mapped(resolve, value)
        return Tensor(params[value.name]) if isinstance(value, Parameter) else adopt(value)

    with building(OpBuilder(body, source.loc), setting) as builder:
        arguments = {
            name: resolve(constants.get(name, Parameter(name))) for name in source.signature.parameters
        }
        for option in sorted(cann.LAUNCH_OPTIONS & setting.options.keys() - arguments.keys()):
            cann.extension.ignore(option)
        if flatten(run_function(source, arguments, builder, outside)):
            raise CompileError(f"{source.name} returns a value, so it cannot be launched", source.loc)
    function = Function(source.name, body, frozenset(aligned), loc=source.loc)
    return Lowered(
        lower_coded_floats(function), tuple(outside.guards.values()), setting.notes, setting.unlike_triton
    )


def writes_through_const(source: KernelSource, function: Function) -> list[Note]:
    if not source.const_names:
        return []
    footprint = footprint_of(function)
    notes = (
        Note(f"this {op.name} writes through '{name}', which is a tl.const", op.loc)
        for op in footprint.accesses
        for name in sorted(source.const_names)
        if op.traits.writes and name in footprint.through(op)
    )
    return list(dict.fromkeys(notes))


def run_function(
    source: KernelSource, arguments: Mapping[str, Any], builder: OpBuilder, outside: Outside
) -> Any:
    """Emits the body of an outermost function. Whatever goes wrong gets the user's line."""
    try:
        result = Statements(source, builder, outside, None).run(arguments)
        outside.watch_readings()
        return result
    except Error as error:
        error.loc = error.loc or builder.loc
        raise error.with_traceback(None) from None
    except RecursionError:
        raise too_deep(builder.loc) from None
    except Exception as error:  # compile-time code is the user's own, and may raise anything
        raise CompileError(f"{type(error).__name__}: {error}", builder.loc) from error


class Statements(Loops):
    call_depth = 0
    callers_loops = 0

    def run(self, arguments: Mapping[str, Any]) -> Any:
        self.variables = {**arguments, RETURNED: False, SKIPPING: False, BROKEN: False}
        self.declared_constant: set[str] = set()
        self.is_stepped = setting().debugs and any(map(is_breakpoint, ast.walk(self.source.tree)))
        with following(self.outside.release_for(self.source)):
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
        frame.call_depth, frame.region_depth = self.call_depth + 1, self.region_depth
        frame.loop_depth = frame.callers_loops = self.loop_depth
        result = frame.run({name: adopt(value) for name, value in bound.arguments.items()})
        self.builder.loc = call_site
        return result

    def execute(self, statements: Sequence[ast.stmt]) -> None:
        pending = deque(statements)

        def guarded() -> None:
            """The rest nests inside this guard or, if that gets too deep, leaves to a guard that follows it."""
            if self.is_deep:
                return self._run_until_exit(pending)
            self.execute(_taken(pending))

        self._run_until_exit(pending)
        while pending and self.unless_left(guarded):
            pass

    def _run_until_exit(self, pending: deque[ast.stmt]) -> None:
        while pending and not self.may_have_left:
            statement = pending.popleft()
            if isinstance(statement, ast.Import) and ast.unparse(statement) == "import pdb":
                continue
            self.locate(statement)
            self.check_size()
            if self.is_stepped:
                emit_stop(self.builder, self.source, self.variables, statement)
            if isinstance(statement, ast.If):
                self._if(statement, pending)
            else:
                self._statement(statement)

    def _if(self, node: ast.If, rest: deque[ast.stmt]) -> None:
        """If one arm leaves the block, the other takes in the rest of it."""
        condition, link = self.first_open(node)
        if not isinstance(condition, Tensor):
            return self.execute(link.body if condition else link.orelse)
        exits = any(arm and isinstance(arm[-1], _EXITS) for arm in (link.body, link.orelse))
        tail = _taken(rest) if exits and link is node and not self.is_deep else []
        self.branch_on(condition, link, lambda arm: self.execute([*arm, *tail]))

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value) if not is_breakpoint(node):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, self._as_declared(target, result))
            case ast.AnnAssign(target, annotation, value) if value is not None:
                result = self.evaluate(value)
                self.assign(target, result if "constexpr" in ast.unparse(annotation) else at_run_time(result))
            case ast.AugAssign(target, op, value):
                self.assign(
                    target, at_run_time(self.operate(node, op, self.evaluate(target), self.evaluate(value)))
                )
            case ast.For() | ast.While():
                self.run_loop(node)
            case ast.Break() | ast.Continue():
                self.variables |= {SKIPPING: True, BROKEN: isinstance(node, ast.Break)}
            case ast.Return(value):
                if self.loop_depth > self.callers_loops:
                    raise CompileError("'return' is not supported inside a run-time loop")
                result = self.evaluate(value)
                result = result if Change.RETURNED_CONSTANTS.applies else at_run_time(result)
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
            case ast.AnnAssign(ast.Name(name), annotation) if "constexpr" in ast.unparse(annotation):
                self.declared_constant |= {name} if Change.BARE_ANNOTATIONS.applies else set()
            case ast.Pass() | ast.AnnAssign() | ast.Expr():
                pass
            case _:
                raise unsupported(node)

    def _as_declared(self, target: ast.expr, value: Any) -> Any:
        if isinstance(target, ast.Name) and target.id in self.declared_constant:
            self.declared_constant.remove(target.id)
            return value
        if self.declared_constant and isinstance(target, ast.Tuple) and len(target.elts) == len(value):
            return tuple(map(self._as_declared, target.elts, value))
        return at_run_time(value)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
            for leaf in flatten(value):
                leaf.name = leaf.name or target.id
        elif isinstance(target, ast.Subscript) and isinstance(held := self.evaluate(target.value), tuple):
            items = list(held)
            items[static_int(self.evaluate(target.slice), "a tuple's index")] = value
            self.assign(target.value, like(held, items))
        elif not isinstance(target, ast.Tuple | ast.List):
            raise CompileError(
                "only names and a tuple's items can be assigned to; tiles are immutable, so use tl.store or tl.where"
            )
        elif len(items := list(value)) != len(target.elts):
            raise CompileError(f"cannot unpack {len(items)} values into {len(target.elts)} names")
        else:
            for each, item in zip(target.elts, items):
                self.assign(each, item)


def _taken(statements: deque[ast.stmt]) -> list[ast.stmt]:
    return [statements.popleft() for _ in range(len(statements))]
