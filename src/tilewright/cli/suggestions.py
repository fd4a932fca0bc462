"""Guesses a kernel's types and constants: from its launch, from what it does with them, and from their names."""

from __future__ import annotations

import ast
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright.analysis.affine import AffineForms
from tilewright.cli.launch_sites import Site
from tilewright.errors import CompileError
from tilewright.ir import Function, types
from tilewright.onchip.planning import with_plain_offsets
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.loader import UnresolvedName

_MOST_TRIES = 120  # for each of the float types
_INDEX = re.compile(
    r"indptr|indices|table|cu_|seqlens|(^|_)(index|ids?|idx|lens?|locs?|slots?|pages?|pos|positions)(_ptr)?$"
)
_FLAG = re.compile(r" is not None$|^(has|is|use|do|no|need|store|save|return|enable|apply|even|with|output)_")
_FLOAT = re.compile(r"scale$|eps|alpha$|beta$|threshold|cap$|limit$|temperature")
_SIZES = (16, 32, 64, 128, 8, 4, 2, 1, 256, 1024, 4096)
_USUAL_SIZES = {
    r"element_size|itemsize": 2,
    r"core|num_programs": 40,
    r"(num|n)_\w*heads?$|heads?_num|heads$|^h[gqkv]?$|top_?k|width|group|split|stages|num_\w+": 4,
    r"hidden|vocab|cols": 512,
    r"dim|head_size|^[dkv]$": 64,
}


@dataclass(frozen=True)
class Guess:
    signature: dict[str, str]
    constants: dict[str, Any]
    guessed: list[str]  # the constants that no source gave

    def with_constants(self, more: Mapping[str, Any]) -> Guess:
        signature = {name: dtype for name, dtype in self.signature.items() if name not in more}
        return Guess(signature, {**self.constants, **more}, self.guessed)

    @property
    def options(self) -> str:
        """As a command line has them."""
        listed: dict[str, Mapping[str, Any]] = {"--sig": self.signature, "--const": self.constants}
        pairs = {option: ",".join(f"{k}={v}" for k, v in items.items()) for option, items in listed.items()}
        return " ".join(f"{option} {shlex.quote(text)}" for option, text in pairs.items() if text)


def guess(
    kernel: Kernel,
    definition: ast.FunctionDef,
    site: Site | None,
    signature: Mapping[str, str],
    constants: Mapping[str, Any],
    floats: tuple[str, ...] = ("*fp32", "*bf16"),
) -> Guess:
    """Completes `signature` and `constants` so that the kernel compiles, or else gets as far as it can."""
    outcomes = []
    for pointer in floats:
        outcomes.append(_Search(kernel, definition, site, signature, constants, pointer).run())
        if outcomes[-1][1] is None:
            return _with_unit_strides(kernel, site, outcomes[-1][0], {*signature, *constants})
    return max(outcomes, key=lambda outcome: _lines(outcome[1]))[0]


def _with_unit_strides(kernel: Kernel, site: Site | None, made: Guess, given: set[str]) -> Guess:
    """A launch makes a constant of a stride of 1, and the last stride of an access usually is one."""
    passed = {name: ast.unparse(x) for name, x in (site.arguments(kernel.arg_names) if site else {}).items()}
    open_ = [n for n in kernel.arg_names if n in made.guessed or made.signature.get(n) in ("i32", "i64")]
    strides = [n for n in open_ if n not in given and re.search("stride", n.lower() + passed.get(n, ""))]
    primes = (n for n in itertools.count(1009) if all(n % k for k in range(2, 64)))
    marks = dict(zip(strides, primes))  # by which each is known again in an address
    try:
        function = with_plain_offsets(_lowered(kernel, made.with_constants(marks))) if marks else None
    except CompileError:
        return made
    forms, units = AffineForms(), {}
    for op in (op for op in function.walk() if op.traits.accesses) if function else ():
        form = forms[op.pointer]
        steps = [form.constant_stride(axis) for axis in range(len(op.pointer.shape))]
        used = [n for n, mark in marks.items() if any(c % mark == 0 for c in form.terms.values())]
        if used and 1 not in steps and (used[1:] or "-1" in passed.get(used[0], "")):
            units.update({name: 1 for name in used[-1:] if marks[name] in steps})
    return replace(made.with_constants(units), guessed=[*made.guessed, *units])


def _lowered(kernel: Kernel, made: Guess) -> Function:
    return kernel.lower(made.signature, {k: v for k, v in made.constants.items() if k in kernel.arg_names})


def _lines(error: CompileError | None) -> list[int]:
    """Where a compile stopped: in the kernel, then in each helper."""
    lines: list[int] = []
    loc = error.loc if error else None
    while loc:
        lines, loc = [loc.line, *lines], loc.caller
    return lines


class _Search:
    """Each choice is a parameter's type, or a value that its launch leaves open. An error tells which to change."""

    def __init__(
        self,
        kernel: Kernel,
        definition: ast.FunctionDef,
        site: Site | None,
        signature: Mapping[str, str],
        constants: Mapping[str, Any],
        floats: str,
    ) -> None:
        self.kernel, self.definition, self.site, self.floats = kernel, definition, site, floats
        self.signature, self.constants = signature, constants
        self.passed = site.arguments(kernel.arg_names) if site else {}
        self.tuned = _first_configuration(definition)
        self.pointers, self.indices = pointer_names(definition)
        tests = (n.test for n in ast.walk(definition) if isinstance(n, ast.If | ast.IfExp))
        self.flags = {name.id for test in tests for name in _flags(test)}
        self.offers: dict[str, list[Any]] = {}  # for each choice, the likeliest first
        self.choices_of: dict[str, list[str]] = {}  # for each parameter

    def run(self) -> tuple[Guess, CompileError | None]:
        chosen: dict[str, Any] = {}
        best = self._made(chosen)
        error, tries = self._error(best), 0
        seen = {(error.message, error.line)} if error else set()
        while error and not isinstance(error, UnresolvedName) and "not supported" not in error.message:
            step = None
            for choice, value in self._changes(error, chosen):
                if (tries := tries + 1) > _MOST_TRIES:
                    return best, error
                made = self._made(chosen | {choice: value})
                after = self._error(made)
                if after is None or _lines(after) > _lines(error):
                    step = chosen | {choice: value}, made, after
                    break
                if not step and _lines(after) == _lines(error) and (after.message, after.line) not in seen:
                    step = chosen | {choice: value}, made, after  # one line may have two faults
            if step is None:
                break
            chosen, best, error = step
            seen |= {(error.message, error.line)} if error else set()
        return best, error

    def _error(self, made: Guess) -> CompileError | None:
        try:
            _lowered(self.kernel, made)
        except CompileError as error:
            return error
        return None

    def _changes(self, error: CompileError, chosen: Mapping[str, Any]) -> list[tuple[str, Any]]:
        names = _feeding(self.definition, next(iter(_lines(error)), 0))
        choices = list(dict.fromkeys(choice for name in names for choice in self.choices_of.get(name, ())))
        ranked = [
            (rank + 2 * distance, choice, value)
            for distance, choice in enumerate(choices)
            for rank, value in enumerate(self.offers[choice])
            if value != chosen.get(choice, self.offers[choice][0])
        ]
        return [(choice, value) for _, choice, value in sorted(ranked, key=lambda each: each[0])]

    def _made(self, chosen: Mapping[str, Any]) -> Guess:
        made, source = Guess({}, dict(self.constants), []), self.kernel.source
        for name, parameter in self.kernel.parameters.parameters.items():
            has_default = parameter.default is not parameter.empty
            if name in self.signature and name not in source.constexpr_names:
                made.signature[name] = self.signature[name]
            elif name in made.constants or name in source.declared_types:
                continue
            elif name in self.tuned:
                made.constants[name] = self.tuned[name]
            elif has_default and name not in self.passed:
                continue
            elif name in source.constexpr_names:
                made.constants[name] = self._constant(name, chosen)
                made.guessed.extend([name] * bool(self.choices_of[name]))
            else:
                self.choices_of[name] = [choice := f"the type of {name}"]
                if choice not in self.offers:
                    self.offers[choice] = list(dict.fromkeys(self._types(name)))
                made.signature[name] = chosen.get(choice, self.offers[choice][0])
        return made

    def _constant(self, name: str, chosen: Mapping[str, Any]) -> Any:
        used = self.choices_of[name] = []

        def unknown(choice: str, *likeliest: Any) -> Any:
            used.append(choice)
            if choice not in self.offers:
                self.offers[choice] = [*likeliest, *self._values(choice, name)]
            return chosen.get(choice, self.offers[choice][0])

        return (
            self.site.value(self.passed[name], unknown, name)
            if self.site and name in self.passed
            else unknown(name)
        )

    def _values(self, choice: str, parameter: str) -> list[Any]:
        word = choice.lower()
        is_whole = isinstance(self.passed.get(parameter), ast.Name | None) or choice == parameter
        if _FLAG.search(word) or (parameter in self.flags and is_whole):
            return [True, False]
        if "type" in word:
            return [types.scalar_type_named(self.floats[1:]), types.fp32, types.i32, 0]
        if "precision" in word:
            return ["ieee"]
        if words := _compared_with(self.definition, parameter):
            return words
        if _FLOAT.search(word) and not re.search("block|size", word):
            return [0.5, 16]
        blocks = sum("block" in name.lower() for name in self.kernel.source.constexpr_names)
        usual = next((n for pattern, n in _USUAL_SIZES.items() if re.search(pattern, word)), 32)
        return list(
            dict.fromkeys([1024 if blocks == 1 and re.fullmatch("x?block(_size)?", word) else usual, *_SIZES])
        )

    def _types(self, name: str) -> Iterator[str]:
        passed, word = self.passed.get(name), name.lower()
        if self.site and passed and (dtype := self.site.element_type(passed)):
            yield f"*{dtype}"
        is_number = passed is not None and re.search(r"\.(stride|shape|size|numel)\b", ast.unparse(passed))
        if (name in self.pointers or re.search(r"(^|_)ptr(_?\d*$|_)", word)) and not is_number:
            yield "*i32" if name in self.indices or _INDEX.search(word) else self.floats
        elif _FLOAT.search(word) and not is_number and "stride" not in word:
            yield "fp32"
        yield from ("i32", self.floats, "*i32", "fp32", "*fp32", "*bf16", "*i64", "*i1", "i64")


def _flags(test: ast.expr) -> list[ast.Name]:
    if isinstance(test, ast.BoolOp):
        return [name for value in test.values for name in _flags(value)]
    if isinstance(test, ast.UnaryOp):
        return _flags(test.operand)
    return [test] if isinstance(test, ast.Name) else []


def _compared_with(definition: ast.FunctionDef, name: str) -> list[str]:
    tests = (n for n in ast.walk(definition) if isinstance(n, ast.Compare) and ast.unparse(n.left) == name)
    return [
        n.value
        for t in tests
        for n in ast.walk(t)
        if isinstance(n, ast.Constant) and isinstance(n.value, str)
    ]


def _names(node: ast.AST) -> list[str]:
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name)]


def _assignments(definition: ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(node, ast.AugAssign):
                yield from ((name, ast.BinOp(target, node.op, node.value)) for name in _names(target))
            elif isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from (
                    (name, x) for part, x in zip(target.elts, node.value.elts) for name in _names(part)
                )
            else:
                yield from ((name, node.value) for name in _names(target))
        elif isinstance(node, ast.For):
            yield from ((name, node.iter) for name in _names(node.target))


def _feeding(definition: ast.FunctionDef, line: int) -> list[str]:
    """The names that the statement at a line is computed from, the nearest first."""
    around = [
        n for n in ast.walk(definition) if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0)
    ]
    statement = around[-1] if around else definition
    names, assignments = list(dict.fromkeys(_names(statement))), list(_assignments(definition))
    for name in names:  # it grows
        found = (n for target, value in assignments if target == name for n in _names(value))
        names += [n for n in dict.fromkeys(found) if n not in names]
    return names + [n for s in around if isinstance(s, ast.If) for n in _names(s.test)]


def _base(expression: ast.expr) -> str | None:
    while isinstance(expression, ast.BinOp | ast.Subscript):
        expression = expression.left if isinstance(expression, ast.BinOp) else expression.value
    return expression.id if isinstance(expression, ast.Name) else None


def _accesses(
    node: ast.AST, by: str = r"load|store|atomic_\w+|make_block_ptr|make_tensor_descriptor"
) -> list[ast.expr]:
    calls = (n for n in ast.walk(node) if isinstance(n, ast.Call))
    return [
        address
        for call in calls
        if re.search(f"({by})$", ast.unparse(call.func))
        for address in call.args[:1] or [k.value for k in call.keywords if k.arg in ("base", "pointer")]
    ]


def pointer_names(definition: ast.FunctionDef) -> tuple[set[str | None], set[str | None]]:
    """The names that addresses start from, and those through which the kernel loads parts of addresses."""
    assignments = list(_assignments(definition))
    pointers = {_base(address) for address in _accesses(definition)}
    ranges = [n.iter for n in ast.walk(definition) if isinstance(n, ast.For)]
    offsets = {name for e in (*_accesses(definition), *ranges) for name in _names(e)}
    indices: set[str | None] = set()
    count = -1
    while count < (count := len(pointers) + len(offsets) + len(indices)):
        for name, value in assignments:
            if name in pointers:
                pointers.add(_base(value))
            if name in indices:
                indices.add(_base(value))
            if name in offsets:
                offsets.update(_names(value))
                indices.update(map(_base, _accesses(value, by="load")))
    return pointers, indices


def _first_configuration(definition: ast.FunctionDef) -> dict[Any, Any]:
    for node in (n for decorator in definition.decorator_list for n in ast.walk(decorator)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Config") and node.args:
            try:
                return dict(ast.literal_eval(node.args[0]))
            except (ValueError, TypeError):
                continue
    return {}
