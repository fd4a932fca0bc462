"""Symbolic integers: loop variables, values that can be rebound, and arithmetic on them."""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from tilewright.callsite import calling_line
from tilewright.workloads.errors import WorkloadError
from tilewright.workloads.series import Series, Shape, array_of, bounds, tabulated

_clock = itertools.count(1)
_LARGE = 64  # parts; a smaller expression is evaluated by recursion, which is quicker


class Source:
    """Something that may change between runs: a size, a list of lengths, a tensor's data or a symbol."""

    latest = 0  # the stamp of the last change to any source, so that a replay need not look at each

    def __init__(self, value: Any, check: Callable[[Any], Any]) -> None:
        self.check = check  # returns what to store, or raises
        self.name: str | None = None
        self.value = value
        self.stamp = 0

    def set(self, value: Any) -> None:
        self.value = self.check(value)
        self.stamp = Source.latest = next(_clock)


class Scope:
    """What expressions are evaluated in: the loops' counters, and a program's values for the sources."""

    def __init__(
        self, read: Callable[[Source], Any], shape: Shape = (), counters: Mapping[Any, Any] = {}
    ) -> None:
        self.read, self.shape, self.counters = read, shape, counters

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Expr):
            return x
        if x.size < _LARGE:
            return x.evaluate(self, *map(self, x.operands))
        values: dict[int, Any] = {}
        for part in _parts(x):
            values[id(part)] = part.evaluate(self, *(values.get(id(y), y) for y in part.operands))
        return values[id(x)]


CURRENT = Scope(operator.attrgetter("value"))  # outside any loop and program


def _operator(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[..., Any]:
    def apply(self: Expr, other: Any) -> Any:
        if not isinstance(other, Expr | numbers.Real):
            return NotImplemented
        other = int(other) if isinstance(other, numbers.Integral) else other
        return Apply(function, other, self) if swapped else Apply(function, self, other)

    return apply


class Expr:
    """A number that is known only when the workload runs."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators here
    operands: tuple[Any, ...] = ()
    size = 1  # of its tree, up to _LARGE

    def __init__(self, *operands: Any) -> None:
        self.operands = operands
        self.size = min(1 + sum(x.size for x in operands if isinstance(x, Expr)), _LARGE)

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        """A number, or a Series of integers, from the values of the operands."""
        raise NotImplementedError

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __xor__, __rxor__ = _operator(operator.xor), _operator(operator.xor, True)
    __lshift__, __rlshift__ = _operator(operator.lshift), _operator(operator.lshift, True)
    __rshift__, __rrshift__ = _operator(operator.rshift), _operator(operator.rshift, True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __hash__: Any = None

    def __neg__(self) -> Expr:
        return self * -1

    def _unsupported(self, *others: Any) -> NoReturn:
        raise WorkloadError(
            "a loop variable or a symbol takes + - * // % & | ^ and comparisons; "
            "negate a condition with `== 0`, and do other arithmetic inside the kernel",
            calling_line(),
        )

    __invert__ = __abs__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _unsupported

    def __bool__(self) -> NoReturn:
        raise WorkloadError(
            "a workload's body runs once, so Python cannot branch on a loop variable or a symbol: "
            "use `with P.when(condition):`",
            calling_line(),
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WorkloadError(
            "a loop variable has no value while the workload is traced; "
            "to index an array with it, wrap it in Tensor, and to loop over it, use P",
            calling_line(),
        )

    __index__ = __array__ = __float__ = _refuse
    __torch_function__: Any = classmethod(_refuse)  # type: ignore[arg-type]


class Apply(Expr):
    def __init__(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> None:
        super().__init__(left, right)
        self.function = function

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        left, right = operands
        divides = self.function in (operator.floordiv, operator.mod)
        if divides and not np.all(array_of(right)) and 0 not in scope.shape:
            raise WorkloadError("an index expression divides by zero")
        if self.function in (operator.lshift, operator.rshift) and bounds(right)[0] < 0:
            if 0 not in scope.shape:
                raise WorkloadError("an index expression shifts by a negative count")
            right = 0
        if not (isinstance(left, Series) or isinstance(right, Series)):
            result = 0 if divides and not right else self.function(left, right)
            return int(result) if isinstance(result, numbers.Integral | np.bool_) else result
        if not all(isinstance(side, int | Series) for side in (left, right)):
            raise WorkloadError("arithmetic on a loop variable takes only integers")
        if self.function in (operator.add, operator.sub, operator.mul):
            return self.function(left, right)
        return tabulated(self.function, left, right)


class Counter(Expr):
    """Counts a loop's iterations from 0."""

    __hash__ = object.__hash__

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        if self not in scope.counters:
            raise WorkloadError(
                "a loop variable is used outside its loop, or in an op's argument: "
                "an op takes the whole tensor, or a slice in a loop over `range`"
            )
        return scope.counters[self]


class Known(Expr):
    """Gives an evaluated number the operators of an expression."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        return self.value


class Read(Expr):
    """A source's value, or a number that `part` takes from it."""

    def __init__(self, source: Source, part: Callable[[Any], Any] = lambda value: value) -> None:
        self.source, self.part = source, part

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        return self.part(scope.read(self.source))


class Lookup(Expr):
    """An entry of an array of integers."""

    def __init__(self, array: Read, index: Any, what: str) -> None:
        super().__init__(array, index)
        self.what = what

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        array, index = map(array_of, operands)
        if 0 in scope.shape:
            return Series.of(scope.shape, np.zeros(scope.shape))
        for extreme in (np.min(index), np.max(index)):
            if not 0 <= extreme < len(array):
                raise WorkloadError(f"out of range: {self.what} {extreme} of {len(array)}")
        return Series.of(scope.shape, array[index.astype(np.int64)]) if np.ndim(index) else int(array[index])


def _number(value: Any) -> int | float:
    if not isinstance(value, numbers.Real):
        raise WorkloadError(f"a symbol's value must be a number, not {value!r}", calling_line())
    return int(value) if isinstance(value, numbers.Integral) else float(value)


class Symbol(Read):
    """A named number that can change between runs, through `program.bind(name=value)`."""

    __hash__ = object.__hash__

    def __init__(self, name: str, value: int | float | None = None) -> None:
        super().__init__(Source(None if value is None else _number(value), _number))
        self.name = name
        self.source.name = name

    def evaluate(self, scope: Scope, *operands: Any) -> Any:
        value = scope.read(self.source)
        if value is None:
            raise UnboundSymbol(
                f"the symbol '{self.name}' has no value: give it one with bind({self.name}=...)"
            )
        return value


class UnboundSymbol(WorkloadError):
    pass


def _parts(x: Expr) -> Iterator[Expr]:
    """Each part once, after its operands. A Python loop can make an expression deep, and share its parts."""
    seen, path = {id(x)}, [(x, iter(x.operands))]
    while path:
        for operand in path[-1][1]:
            if isinstance(operand, Expr) and id(operand) not in seen:
                seen.add(id(operand))
                path.append((operand, iter(operand.operands)))
                break
        else:
            yield path.pop()[0]


def sources_in(x: Any) -> list[Source]:
    return [part.source for part in _parts(x) if isinstance(part, Read)] if isinstance(x, Expr) else []


def integer(x: Any, what: str) -> Any:
    """`x` as an int or an Expr."""
    if isinstance(x, Expr):
        return x
    try:
        return operator.index(x)
    except TypeError:
        raise WorkloadError(
            f"{what} must be an integer or a loop variable, not {x!r}", calling_line()
        ) from None


def whole(x: Any, what: str) -> Any:
    """Refuses an evaluated expression that a float symbol has made fractional."""
    if not isinstance(x, int | Series):
        raise WorkloadError(f"{what} must be an integer, not {x!r}")
    return x
