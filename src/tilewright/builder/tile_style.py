"""Python kernels whose parameters are tiles. They go through the same front end as pointer-style ones."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright import language as tl
from tilewright.analysis.footprint import footprint_of
from tilewright.builder.annotations import Constexpr, Direction, Scalar
from tilewright.builder.frame import Frame
from tilewright.builder.task_kernel import TaskKernel
from tilewright.callsite import calling_frame, calling_line
from tilewright.errors import BindingError, BuildError, CompileError, recursion_reported
from tilewright.frontend import Guard, KernelSource, adopt
from tilewright.frontend.lowering import run_function
from tilewright.frontend.scope import Outside
from tilewright.frontend.structures import flatten
from tilewright.ir import Function, ScalarType
from tilewright.language.context import building
from tilewright.language.rows import widened
from tilewright.language.tensor import Tensor, to_tensor
from tilewright.passes.simplify import simplify
from tilewright.runtime.arguments import constant_key
from tilewright.workloads.dtypes import DType
from tilewright.workloads.expressions import Expr
from tilewright.workloads.view_kernel import Operand


class TileKernel(TaskKernel):
    """One set of constexprs of a tile-style function; without any given, their defaults."""

    def __init__(self, source: KernelSource, kinds: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        self._source, self._kinds, self._constants = source, kinds, constants
        self.name = self.__name__ = source.name
        self.__doc__ = source.fn.__doc__
        self._guards: list[Guard] = []
        self._specialised: dict[Any, TileKernel] = {}

    @staticmethod
    def of(fn: Callable[..., Any]) -> TileKernel:
        source = KernelSource(fn)
        try:
            kinds = inspect.get_annotations(fn, locals=calling_frame().f_locals, eval_str=True)
        except NameError as error:
            raise BuildError(f"in the annotations of {source.name}: {error}", source.loc) from None
        parameters = source.signature.parameters
        kinds = {
            name: Constexpr if kinds.get(name) is tl.constexpr else kinds.get(name) for name in parameters
        }
        for name, kind in kinds.items():
            if not (kind is Constexpr or isinstance(kind, Direction | Scalar)):
                wanted = "In[Tile[...]], Out[...], InOut[...], Scalar[...] or Constexpr[...]"
                raise BuildError(
                    f"the parameter '{name}' of a tile-style kernel must be {wanted}", source.loc
                )
        with recursion_reported(source.loc):
            source.tree = _ImplicitLoads(kinds).visit(source.tree)
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        return TileKernel(
            source, kinds, {name: x for name, x in defaults.items() if kinds[name] is Constexpr}
        )

    def __repr__(self) -> str:
        return f"<kernel {self.name} at {self._source.loc}>"

    def _constant(self, name: str) -> Any:
        if name not in self._constants:
            raise BuildError(f"{self.name} needs a value for the Constexpr '{name}'", self._source.loc)
        return self._constants[name]

    @functools.cached_property
    def operands(self) -> Sequence[Operand]:
        operands = []
        for name, kind in self._kinds.items():
            if isinstance(kind, Direction):
                shape = tuple(self._constant(n) if isinstance(n, str) else n for n in kind.tile.shape)
                operands.append(Operand(name, kind.tile.dtype, shape, kind.reads, kind.writes))
        return operands

    @functools.cached_property
    def scalar_types(self) -> Mapping[str, ScalarType]:
        return {name: kind.dtype for name, kind in self._kinds.items() if isinstance(kind, Scalar)}

    def bind_names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[TaskKernel, dict[str, Any]]:
        parameters = self._source.signature.parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        bound = (
            defaults
            | dict(self._constants)
            | self.match_names([*parameters], args, kwargs, [*defaults, *self._constants])
        )
        constants = {name: bound.pop(name) for name, kind in self._kinds.items() if kind is Constexpr}
        return self.specialised(**constants), bound

    def specialised(self, **constexprs: Any) -> TileKernel:
        """The kernel for these values of its Constexpr parameters."""
        for name, value in constexprs.items():
            if self._kinds.get(name) is not Constexpr or isinstance(value, Expr):
                raise BindingError(
                    f"'{name}' of '{self.name}' must be a Constexpr, bound to a constant", calling_line()
                )
        constants = {**self._constants, **{name: adopt(value) for name, value in constexprs.items()}}
        key = tuple((name, constant_key(constants[name])) for name in sorted(constants))
        found = self._specialised.get(key)
        if found is None or not all(guard.holds() for guard in found._guards):
            found = self._specialised[key] = TileKernel(self._source, self._kinds, constants)
        return found

    def trace(self, **constexprs: Any) -> Function:
        """The kernel's IR."""
        return self.specialised(**constexprs).lower()

    def _emit(self, frame: Frame) -> Function:
        outside, frame.builder.loc = _TileNames(), self._source.loc
        with building(frame.builder) as builder:
            zero = builder.const(0, frame.index_type)
            values = {
                o.name: frame.pointers(o.name, zero, zero, o.shape or ()) for o in self.operands
            } | frame.scalars
            arguments = {
                name: Tensor(values[name]) if name in values else self._constant(name) for name in self._kinds
            }
            if flatten(run_function(self._source, arguments, builder, outside)):
                raise CompileError(f"{self.name} returns a value; store it to an Out tile", self._source.loc)
        self._guards += outside.guards.values()
        function = simplify(frame.finish(self._source.loc))
        self._check_directions(function)
        return function

    def _check_directions(self, function: Function) -> None:
        origins = footprint_of(function).origins
        for op in function.walk():
            reads, writes = op.traits.reads, op.traits.writes
            for name in origins[op.operands[0]] if reads or writes else ():
                if name is None:
                    raise CompileError("a tile-style kernel reaches memory only through its tiles", op.loc)
                kind = self._kinds[name]
                if (reads and not kind.reads) or (writes and not kind.writes):
                    done = "written" if kind.reads else "read"
                    raise CompileError(
                        f"'{name}' is {type(kind).__name__}, so it cannot be {done}; use InOut", op.loc
                    )


def _value(x: Any) -> Any:
    return tl.load(x) if isinstance(x, Tensor) and x.dtype.is_ptr() else x


class _ImplicitLoads(ast.NodeTransformer):
    """A tile parameter stands for its contents, except where a call loads it, stores it or may fill it."""

    def __init__(self, kinds: Mapping[str, Any]) -> None:
        self.tiles = {name: kind for name, kind in kinds.items() if isinstance(kind, Direction)}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self.tiles or not isinstance(node.ctx, ast.Load):
            return node
        loader = ast.copy_location(ast.Constant(_value), node)  # type: ignore[arg-type]
        return ast.copy_location(ast.Call(loader, [node], []), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not (isinstance(node.target, ast.Name) and node.target.id in self.tiles):
            return self.generic_visit(node)
        old = ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
        new = ast.copy_location(ast.BinOp(old, node.op, node.value), node)
        return self.generic_visit(ast.copy_location(ast.Assign([node.target], new), node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        called = getattr(node.func, "attr", getattr(node.func, "id", ""))

        def argument(x: ast.expr, first: bool) -> Any:
            kind = self.tiles.get(getattr(x, "id", ""))
            moves = first and (called in ("load", "store") or called.startswith("atomic_"))
            return x if kind and (moves or not (kind.reads or hasattr(tl, called))) else self.visit(x)

        node.func = self.visit(node.func)
        node.args = [argument(x, k == 0) for k, x in enumerate(node.args)]
        for keyword in node.keywords:
            keyword.value = argument(keyword.value, keyword.arg == {"store": "dst"}.get(called, "src"))
        return node


def _mask(offset: Any, mask: Any) -> Any:
    if isinstance(offset, tuple) and any(isinstance(n, Tensor) or n for n in offset):
        raise CompileError(
            "a tile is loaded and stored whole; bind a slice of the Tensor instead of an offset"
        )
    return mask if isinstance(offset, tuple) else offset  # Triton has the mask in that position


def _load(src: Any, offset: Any = (0, 0), mask: Any = None, other: Any = None) -> Tensor:
    mask = _mask(offset, mask)
    if to_tensor(src).dtype.is_ptr():
        return tl.load(src, mask, other)
    return src if mask is None else tl.where(mask, src, other or 0)  # a helper was given the contents


def _store(dst: Any, src: Any, offset: Any = (0, 0), mask: Any = None) -> None:
    tl.store(dst, _value(src), _mask(offset, mask))


def _in_fp32(function: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    return lambda x: function(widened(x)).to(to_tensor(x).dtype)


def _extreme(reduce: Callable[..., Any], pairwise: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, *rest: Any, **options: Any) -> Any:
        return (pairwise if rest and isinstance(rest[0], Tensor | float) else reduce)(x, *rest, **options)

    return apply


_MATH = (tl.exp, tl.exp2, tl.log, tl.log2, tl.sqrt, tl.rsqrt, tl.sin, tl.cos, tl.tanh, tl.erf, tl.sigmoid)
_REPLACEMENTS = {id(function): _in_fp32(function) for function in _MATH}
_REPLACEMENTS |= {id(tl.max): _extreme(tl.max, tl.maximum), id(tl.min): _extreme(tl.min, tl.minimum)}
_REPLACEMENTS |= {id(tl.load): _load, id(tl.store): _store}  # type: ignore[dict-item]


class _TileNames(Outside):
    """The language as tile-style kernels see it: it allows more, and changes the meaning of nothing."""

    @staticmethod
    def _replaced(value: Any) -> Any:
        return value.element if isinstance(value, DType) else _REPLACEMENTS.get(id(value), value)

    def name(self, source: KernelSource, name: str) -> Any:
        return self._replaced(super().name(source, name))

    def attribute(self, holder: Any, name: str) -> Any:
        return self._replaced(super().attribute(holder, name))
