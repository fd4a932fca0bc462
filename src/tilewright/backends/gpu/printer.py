"""Prints the IR as a Triton module. Nothing here needs Triton itself."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.analysis.hints import LOOP_HINTS
from tilewright.analysis.order import Order
from tilewright.analysis.uses import Uses
from tilewright.backends.gpu.expressions import Expr, expression, keywords, type_name
from tilewright.backends.gpu.tensor_maps import TensorMap, maps_of
from tilewright.errors import SourceLine
from tilewright.ir import Block, Function, Names, Op, Value, types

_RESERVED = {*keyword.kwlist, "tl", "triton", "libdevice", "range", "float", "LAUNCH_OPTIONS"}
_LONGEST_INLINE = 72  # a longer expression gets a name

Line = tuple[str, SourceLine | None]


@dataclass(frozen=True)
class TritonModule:
    text: str
    kernel: str  # its name in the text
    params: tuple[str, ...]
    body_origins: tuple[SourceLine | None, ...]  # the user's line for each line of the kernel, from `def` on


def triton_module(function: Function, libdevice: str = "triton.language.extra") -> TritonModule:
    """Takes what `pipeline.py` gives. `libdevice` is the package that has that module."""
    printer = Printer(function, maps_of(function))
    printer.block(function.body)
    kernel = [(printer.signature(), function.loc), *(printer.lines or [("    pass", None)])]
    definitions = [*printer.helpers, "\n".join([printer.decorator(), *(text for text, _ in kernel)])]
    imports = ["import triton", "import triton.language as tl"]
    if any("libdevice." in text for text in definitions):
        imports.append(f"from {libdevice} import libdevice")
    text = "\n\n\n".join(["\n".join(imports), *definitions]) + "\n"
    return TritonModule(
        text, printer.kernel, (*printer.params, *printer.maps), tuple(loc for _, loc in kernel)
    )


class Printer:
    def __init__(
        self,
        function: Function,
        maps: Sequence[TensorMap],
        reserved: Sequence[str] = (),
        jit: str = "@triton.jit",
        helper: str = "combine",
    ) -> None:
        self.function, self.jit, self.helper = function, jit, helper
        self.scheduled = jit != "@triton.jit"
        self.maps = [tensor_map.name for tensor_map in maps]
        given, taken = (
            [function.name, *(p.name for p in function.params)],
            {*_RESERVED, *reserved, *self.maps},
        )
        safe = [name for name in given if name.isascii() and name.isidentifier() and name not in taken]
        self.names = Names([*taken, *safe])
        self.kernel, *self.params = (name if name in safe else self.names.fresh(name) for name in given)
        self.exprs: dict[Value, Expr] = {}
        self.lines: list[Line] = []
        self.helpers: list[str] = []  # the combining functions of reductions and scans
        self.depth = 1
        self.loc: SourceLine | None = None
        self.uses, self.order = Uses(function.body), Order(function.body)
        self._name(function.params, self.params)

    def decorator(self) -> str:
        """Triton would turn the argument 1 into a constant, which has no dtype."""
        pairs = zip(self.function.params, self.params)
        loose = [name for p, name in pairs if p.dtype.is_int() and p.name not in self.function.aligned]
        return f"{self.jit}(do_not_specialize={loose})".replace("'", '"') if loose else self.jit

    def signature(self) -> str:
        def declared(param: Value, name: str) -> str:
            inferred = param.dtype.is_ptr() or param.dtype in (types.i1, types.i32, types.fp32)
            return name if inferred else f"{name}: {type_name(param.dtype)}"

        return f"def {self.kernel}({', '.join([*map(declared, self.function.params, self.params), *self.maps])}):"

    def _emit(self, text: str) -> None:
        self.lines += [("    " * self.depth + line, self.loc) for line in text.split("\n")]

    @contextmanager
    def _suite(self, header: str) -> Iterator[None]:
        self._emit(header)
        count = len(self.lines)
        self.depth += 1
        yield
        if len(self.lines) == count:
            self._emit("pass")
        self.depth -= 1

    def _name(self, values: Sequence[Value], names: Sequence[str] | None = None) -> list[str]:
        names = [self.names.fresh(v.name) for v in values] if names is None else list(names)
        for value, name in zip(values, names, strict=True):
            self.exprs[value] = Expr(name, value.type, value.shape)
        return names

    def block(self, block: Block, all_inline: bool = False) -> list[str]:
        """Prints the ops, and returns the text of what the block yields."""
        for op in block.ops:
            self.loc = op.loc
            operands = [self.exprs[v] for v in op.operands]
            if op.regions:
                getattr(self, f"_{op.name}")(op, operands)
                continue
            expr = expression(op, operands)
            if not any(v in self.uses for v in op.results):
                if op.has_effects:
                    self._emit(expr.text)
                self._name(op.results, ["_"] * len(op.results))
            elif len(op.results) > 1:
                self._emit(f"{', '.join(self._name(op.results))} = {expr.text}")
            elif all_inline or self._stays_inline(op, expr, block):
                self.exprs[op.result] = expr
            else:
                name = self.names.fresh(op.result.name)
                self._emit(f"{name} = {expr.text}")
                self.exprs[op.result] = Expr(name, expr.type, expr.shape, layout=expr.layout)
        return [self.exprs[v].whole.text for v in block.yields]

    def _stays_inline(self, op: Op, expr: Expr, block: Block) -> bool:
        if (
            expr.constant is not None
            or op.name == "view_mask"
            or re.fullmatch(r"\w+(\[[:, None]*\])?", expr.text)
        ):
            return True
        result = op.result
        user, *others = self.uses.users(result)
        if (
            op.traits.reads
            or op.traits.ordered
            or (self.scheduled and op.traits.evaluate is None)
            or others
            or (user if isinstance(user, Block) else self.order.block_of[user]) is not block
        ):
            return False
        if self.scheduled and self._is_ordered_before(op, user, block):
            return False
        return result in block.yields or (not result.name and len(expr.text) <= _LONGEST_INLINE)

    def _is_ordered_before(self, op: Op, user: Op | Block, block: Block) -> bool:
        """Whether a wait stands between them, which the op's work is meant to overlap."""
        between = block.ops[
            block.ops.index(op) + 1 : None if isinstance(user, Block) else block.ops.index(user)
        ]
        return any(other.traits.ordered for other in between)

    def _assign(self, names: Sequence[str], texts: Sequence[str]) -> None:
        """Sets all the names at once."""
        pairs = [(name, text) for name, text in zip(names, texts) if name != text]
        words = [set(re.findall(r"\w+", text)) for _, text in pairs]
        if any(name in later for k, (name, _) in enumerate(pairs) for later in words[k + 1 :]):
            pairs = [(", ".join(name for name, _ in pairs), ", ".join(text for _, text in pairs))]
        for name, text in pairs:
            self._emit(f"{name} = {text}")

    def _carry(self, op: Op, initial: Sequence[Expr]) -> list[str]:
        """Starts one variable for each value that a loop carries."""
        count = len(initial)
        params = [region.params[len(region.params) - count :] for region in op.regions]
        names = [self.names.fresh(p.name or r.name) for p, r in zip(params[-1], op.results)]
        self._assign(names, [x.whole.text for x in initial])
        for values in (*params, op.results):
            self._name(values, names)
        return names

    def _loop_body(self, header: str, body: Block, names: Sequence[str]) -> None:
        with self._suite(header):
            texts = self.block(body)
            # Triton takes a variable for unchanged if it is given another's value and both began equal.
            copied = [text in names and text != name for name, text in zip(names, texts)]
            self._assign(names, [f"tl.where(True, {t}, {t})" if c else t for t, c in zip(texts, copied)])

    def _for(self, op: Op, operands: list[Expr]) -> None:
        (body,), bounds = op.regions, operands[:3]
        names = self._carry(op, operands[3:])
        texts = [bound.bare.text for bound in bounds]
        if body.params[0].dtype is types.i64 and all(bound.constant is not None for bound in bounds):
            texts[0] = bounds[0].text
        if bounds[2].constant is not None:
            texts[2:] = [] if bounds[2].constant == 1 else [str(bounds[2].constant)]
        hints = keywords(op, *LOOP_HINTS)
        (index,) = self._name(body.params[:1])
        steps = f"{'tl.' if hints else ''}range({', '.join([*texts, *hints])})"
        self._loop_body(f"for {index} in {steps}:", body, names)

    def _while(self, op: Op, operands: list[Expr]) -> None:
        names = self._carry(op, operands)
        (condition,) = self.block(op.regions[0], all_inline=True)
        self._loop_body(f"while {condition}:", op.regions[1], names)

    def _if(self, op: Op, operands: list[Expr]) -> None:
        names = self._name(op.results)
        for header, arm in zip((f"if {operands[0].text}:", "else:"), op.regions):
            if header != "else:" or arm.ops or names:
                with self._suite(header):
                    self._assign(names, self.block(arm))

    def _reduce_with(self, op: Op, operands: list[Expr]) -> None:
        (region,), outer = op.regions, (self.lines, self.depth)
        helper = self.names.fresh(self.helper)
        self.lines, self.depth = [], 0
        with self._suite(f"def {helper}({', '.join(self._name(region.params))}):"):
            self._emit(f"return {', '.join(self.block(region))}")
        self.helpers.append("\n".join([self.jit, *(text for text, _ in self.lines)]))
        (self.lines, self.depth), self.loc = outer, op.loc
        tiles = ", ".join(x.whole.text for x in operands)
        function = "tl.reduce" if op.traits.reduces else "tl.associative_scan"
        arguments = f"({tiles})" if len(operands) > 1 else tiles
        self._emit(
            f"{', '.join(self._name(op.results))} = {function}({arguments}, {op.attrs['axis']}, {helper})"
        )

    _scan_with = _reduce_with
