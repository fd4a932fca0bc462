"""Evaluates a kernel's expressions: constants as Python does, tiles by emitting IR."""

from __future__ import annotations

import ast
import operator
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tilewright.errors import CompileError, SourceLine
from tilewright.frontend.aggregates import Aggregate, Method, call_builtin, construct, is_aggregate
from tilewright.frontend.foreign import adopt, as_tritons, may_inspect_tiles
from tilewright.frontend.scope import Outside
from tilewright.frontend.source import KernelSource
from tilewright.frontend.structures import at_run_time, flatten
from tilewright.ir import OpBuilder, ScalarType
from tilewright.ir.types import parse_type
from tilewright.language import text
from tilewright.language.context import setting
from tilewright.language.tensor import Tensor, to_tensor, truth

# The statements and expressions that a kernel may contain. Others may stand in a branch that is never compiled.
SYNTAX = {
    ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.If, ast.For, ast.While, ast.Return, ast.Break,
    ast.Continue, ast.Pass, ast.Assert, ast.With, ast.Constant, ast.Name, ast.Attribute, ast.Call, ast.BinOp,
    ast.UnaryOp, ast.Compare, ast.BoolOp, ast.IfExp, ast.Tuple, ast.List, ast.Subscript, ast.Slice,
    ast.ListComp, ast.Starred, ast.JoinedStr, ast.FormattedValue, ast.NamedExpr,
}  # fmt: skip

Choice = ast.If | ast.IfExp
C = TypeVar("C", ast.If, ast.IfExp)


def mod(a: Any, b: Any) -> Any:
    return text.interpolated(a, b) if isinstance(a, str) else a % b


def _not(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return not x
    return ~x if x.shape and x.dtype.is_int() and setting().is_triton_ascend else ~truth(x)


def _contains(item: Any, items: Any) -> bool:
    return item in items or (setting().triton is not None and as_tritons(item) in items)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: lambda x: not x if isinstance(x, bool) else ~x,
    ast.Not: _not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: _contains,
    ast.NotIn: lambda item, items: not _contains(item, items),
}
_CONSTRUCTS = {"Lambda": "lambda", "MatMult": "'@' (use tl.dot)", "Dict": "a dict"}
_CONSTRUCTS |= {"FunctionDef": "a nested function", "ImportFrom": "import", "GeneratorExp": "a generator"}


def unsupported(node: ast.AST) -> CompileError:
    kind = type(node).__name__
    return CompileError(f"{_CONSTRUCTS.get(kind, repr(kind.lower()))} is not supported in a kernel")


def _takes_tiles(function: Any) -> bool:
    return function in (len, tuple, list) or hasattr(function, "_make") or may_inspect_tiles(function)


def _converted(convert: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return [*map(convert, args)], {name: convert(value) for name, value in kwargs.items()}


def _logical(is_and: bool, operands: Iterable[Any]) -> Any:
    """Short-circuits on constants only."""
    combined = value = None
    for value in operands:
        if not isinstance(value, Tensor):
            if bool(value) != is_and:
                return value
        elif combined is None:
            combined = value
        else:
            combined = truth(combined) & truth(value) if is_and else truth(combined) | truth(value)
    return value if combined is None else combined


def _next_link(node: Any) -> Any:
    """The `elif` after an `if`, or the conditional expression that is another's `else`."""
    rest = node.orelse if isinstance(node.orelse, list) else [node.orelse]
    return rest[0] if len(rest) == 1 and type(rest[0]) is type(node) else None


def chain_from(node: Choice) -> list[Choice]:
    chain = [node]
    while link := _next_link(chain[-1]):
        chain.append(link)
    return chain


class Expressions(ABC):
    """One call of one jit function."""

    def __init__(self, source: KernelSource, builder: OpBuilder, outside: Outside, caller: SourceLine | None):
        self.source = source
        self.builder = builder
        self.outside = outside
        self.caller = caller
        self.variables: dict[str, Any] = {}
        self._lines: dict[int, SourceLine] = {}

    @abstractmethod
    def inline(self, callee: KernelSource, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def choose(self, condition: Tensor, node: ast.IfExp) -> Any: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...

    @abstractmethod
    def unrolled(self, iterable: Any) -> Sequence[Any]: ...

    def locate(self, node: ast.expr | ast.stmt) -> None:
        if node.lineno not in self._lines:
            self._lines[node.lineno] = self.source.line(node.lineno, self.caller)
        self.builder.loc = self._lines[node.lineno]
        if type(node) not in SYNTAX:
            raise unsupported(node)

    def evaluate(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return (
                    self.variables[name] if name in self.variables else self.outside.name(self.source, name)
                )
            case ast.Attribute(holder, name):
                return self.outside.attribute(self.evaluate(holder), name)
            case ast.Call():
                return self._call(node)
            case ast.BinOp():
                chain = [node]  # a + b + ... is as deep as it is long
                while isinstance(chain[-1].left, ast.BinOp):
                    chain.append(chain[-1].left)
                result = self.evaluate(chain[-1].left)
                for link in reversed(chain):
                    result = self.operate(link, link.op, result, self.evaluate(link.right))
                return result
            case ast.UnaryOp(op, operand):
                return self.operate(node, op, self.evaluate(operand))
            case ast.Compare():
                return _logical(True, self._comparisons(node))
            case ast.BoolOp():
                return _logical(isinstance(node.op, ast.And), map(self.evaluate, node.values))
            case ast.NamedExpr(target, value):
                self.assign(target, result := at_run_time(self.evaluate(value)))
                return result
            case ast.IfExp():
                condition, choice = self.first_open(node)
                if isinstance(condition, Tensor):
                    return self.choose(condition, choice)
                return self.evaluate(choice.body if condition else choice.orelse)
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._spread(items))
            case ast.Subscript(holder, index):
                return self._subscript(self.evaluate(holder), self.evaluate(index))
            case ast.Slice(lower, upper, step):
                return slice(self.evaluate(lower), self.evaluate(upper), self.evaluate(step))
            case ast.ListComp(item, [loop]):
                return self._comprehension(item, loop)
            case ast.JoinedStr(parts):
                return text.joined(map(self.evaluate, parts))
            case ast.FormattedValue(value, conversion, spec):
                return text.formatted(
                    self.evaluate(value), chr(conversion) if conversion > 0 else "", self.evaluate(spec) or ""
                )
        self.locate(node)
        raise unsupported(node)

    def first_open(self, node: C) -> tuple[Any, C]:
        """The first link of a chain that no constant rules out, or else the last one, with its condition."""
        while True:
            condition = self.evaluate(node.test)
            self.locate(node)
            if isinstance(condition, Tensor) or condition or not (link := _next_link(node)):
                return condition, node
            node = link

    def operate(self, node: ast.expr | ast.stmt, op: ast.AST, *operands: Any) -> Any:
        self.locate(node)
        if type(op) not in _OPERATORS:
            raise unsupported(op)
        for k, operand in enumerate(operands):
            if isinstance(operand, Aggregate) and not isinstance(op, ast.Is | ast.IsNot):
                name = f"__{'r' * k}{_OPERATORS[type(op)].__name__.rstrip('_')}__"
                return self.inline(operand._method(name).source, operands[::-1] if k else operands, {})
        return _OPERATORS[type(op)](*operands)

    def _comparisons(self, node: ast.Compare) -> Iterator[Any]:
        a = self.evaluate(node.left)
        for op, side in zip(node.ops, node.comparators):
            b = self.evaluate(side)
            if isinstance(op, ast.Eq | ast.NotEq) and (a is None or b is None):
                yield (a is b) == isinstance(op, ast.Eq)
            elif isinstance(op, ast.In | ast.NotIn) and flatten((a, b)):
                raise CompileError("'in' needs constants; combine tests with '&' and '|'")
            else:
                yield self.operate(node, op, a, b)
            a = b

    def _subscript(self, holder: Any, index: Any) -> Any:
        if isinstance(holder, int | float):
            holder = to_tensor(holder)
        if isinstance(holder, Aggregate):
            return self.inline(holder._method("__getitem__").source, [holder, index], {})
        if isinstance(index, Tensor) and not isinstance(holder, Tensor):
            raise CompileError(f"a tuple's index must be a compile-time constant, not {index!r}")
        return self.outside.item(holder, index)

    def _spread(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            values += self.evaluate(node.value) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return values

    def _comprehension(self, item: ast.expr, loop: ast.comprehension) -> tuple[Any, ...]:
        outer, results = self.variables, []
        self.variables = dict(outer)
        for value in self.unrolled(self.evaluate(loop.iter)):
            self.assign(loop.target, value)
            if all(self.evaluate(test) for test in loop.ifs):
                results.append(self.evaluate(item))
        self.variables = outer
        return tuple(results)

    def _call(self, node: ast.Call) -> Any:
        self.locate(node)
        function, args, kwargs = self.evaluate(node.func), self._spread(node.args), {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise CompileError("'**' arguments are not supported in a kernel")
            kwargs[keyword.arg] = self.evaluate(keyword.value)
        self.locate(node)
        if isinstance(function, KernelSource):
            return self.inline(function, args, kwargs)
        if isinstance(function, Method):
            return self.inline(function.source, [function.instance, *args], kwargs)
        if is_aggregate(function):
            return construct(function, args, kwargs)
        function = self._in_place_of(function)
        if (getattr(function, "__module__", None) or "").startswith("tilewright."):
            args, kwargs = _converted(self._callable, args, kwargs)
        elif flatten((*args, *kwargs.values())) and not _takes_tiles(function):
            advice = "use .to(dtype)" if function in (int, float, bool) else "is @tw.jit missing?"
            raise CompileError(f"{ast.unparse(node.func)} is plain Python and cannot take a tile; {advice}")
        elif hasattr(function, "__triton_builtin__"):
            return adopt(call_builtin(function, args, kwargs))
        elif (
            setting().triton
            and not self.source.is_lazy
            and not isinstance(function, type)
            and function is not len
        ):
            args, kwargs = _converted(as_tritons, args, kwargs)
        return adopt(function(*args, **kwargs))

    def _in_place_of(self, function: Any) -> Any:
        """For the builtins that must know of tiles, dtypes or Triton's modules."""
        if isinstance(getattr(function, "__self__", None), str) and function.__name__ == "format":
            return types.MethodType(text.filled_in, function.__self__)
        ours: dict[Any, Any] = {
            getattr: self.outside.lookup,
            hasattr: self.outside.has,
            ScalarType: parse_type,
        }
        ours |= {str: text.as_str, repr: text.as_repr}
        return next((own for theirs, own in ours.items() if theirs is function), function)

    def _callable(self, value: Any) -> Any:
        """Lets a function of the language, such as `reduce`, call a jit function."""
        return (lambda *args: self.inline(value, args, {})) if isinstance(value, KernelSource) else value
