"""Shows a Python debugger a frame that has a kernel's file, lines and variables.

The frame is a generator's, which pdb follows from one statement to the next as it would a function's.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Generator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.ir import Function, Op
from tilewright.ir.arithmetic import Array

# Only the marked statements stand on the user's line. The others run with line events off.
_STOP = """
if __now__.stop == {number}:
    {everything} = __now__.values
    del {unbound}
    __now__.hook() if __now__.hook else 'marked'
    __now__.frame.f_trace_lines = True
    yield 'marked'
"""


class Debugger:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.frames: dict[tuple[str, str], _Frame] = {}

    def stop(self, op: Op, operands: Sequence[Array]) -> None:
        if not op.attrs["hook"] and not (self.frames and sys.gettrace()):
            return
        key = _function_of(op)
        if key not in self.frames:
            stops = [o for o in self.function.walk() if o.name == "stop" and _function_of(o) == key]
            self.frames[key] = _Frame(stops)
        self.frames[key].visit(op, op.attrs["variables"]([np.array(x)[()] for x in operands]))

    def close(self) -> None:
        while self.frames:
            self.frames.popitem()[1].resume(None)


def _function_of(op: Op) -> tuple[str, str]:
    assert op.loc
    return op.loc.file, op.loc.function


def _line_of(op: Op) -> int:
    assert op.loc
    return op.loc.line


class _Frame:
    def __init__(self, stops: Sequence[Op]) -> None:
        self.numbers = {op: number for number, op in enumerate(stops)}
        self.names = [
            *dict.fromkeys(name for op in stops for name in op.attrs["variables"].forms),
            "__spare__",
        ]
        tree: Any = ast.parse("def kernel():\n while __now__.stop is not None: pass")
        _place(tree, 1)
        tree.body[0].body[0].body = [self._statement(op) for op in stops]
        (file, name), self.now = _function_of(stops[0]), SimpleNamespace()
        namespace = {**stops[0].attrs["variables"].globals, "__now__": self.now}
        tree.body[0].name, made = name, dict[str, Any]()
        exec(compile(tree, file, "exec"), namespace, made)
        self.generator: Generator[Any] = made[name]()
        self.now.frame = self.generator.gi_frame

    def _statement(self, op: Op) -> ast.stmt:
        unbound = [name for name in self.names if name not in op.attrs["variables"].forms]
        text = _STOP.format(
            number=self.numbers[op], everything=f"{', '.join(self.names)},", unbound=", ".join(unbound)
        )
        statement: Any = ast.parse(text).body[0]
        _place(statement, 1)
        for inner in statement.body:
            # From 3.13 on, pdb stops at once, where it used to wait for the next line.
            stops_at_once = op.attrs["hook"] and sys.version_info >= (3, 13)
            if stops_at_once or "'marked'" in ast.unparse(inner):
                _place(inner, _line_of(op))
        return statement

    def visit(self, op: Op, variables: dict[str, Any]) -> None:
        import pdb  # takes a while, and is seldom needed

        self.now.hook = {"": None, "breakpoint": breakpoint, "pdb.set_trace": pdb.set_trace}[op.attrs["hook"]]
        self.now.values = [variables.get(name) for name in self.names]
        self.resume(self.numbers[op])

    def resume(self, stop: int | None) -> None:
        self.now.stop, self.now.frame.f_trace_lines = stop, False
        next(self.generator, None)


def _place(tree: ast.AST, line: int) -> None:
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
