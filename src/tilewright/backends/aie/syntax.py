"""A design as mlir-aie's text, in the custom syntax of late 2026, and back.

That syntax drifts between releases, so every spelling stands once, in `_FORMS`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from string import Template
from typing import Any

from tilewright.backends.aie.design import (
    Acquire,
    Call,
    Design,
    Fifo,
    Release,
    Repeat,
    Step,
    Tile,
    Transfer,
    Wait,
)
from tilewright.errors import CompileError, SourceLine

_FORMS = {
    "module": "module {",
    "device": "aie.device($name) {",
    "function": 'func.func private @$name($types) attributes {link_with = "kernels.o"}',
    "tile": "%$name = aie.tile($column, $row)",
    "buffer": '%$name = aie.buffer(%$tile) {sym_name = "$symbol"} : memref<${words}xi32>',
    "fifo": "aie.objectfifo @$name(%$producer, {%$consumer}, $depth : i32) : !aie.objectfifo<memref<${words}xi32>>",
    "core": "%$name = aie.core(%$tile) {",
    "constant": "%$name = arith.constant $value : $type",
    "repeat": "scf.for %$name = %$start to %$stop step %$step {",
    "acquire": "%$name = aie.objectfifo.acquire @$fifo($port, 1) : memref<${words}xi32>",
    "release": "aie.objectfifo.release @$fifo($port, 1)",
    "call": "func.call @$name($values) : ($types) -> ()",
    "end": "aie.end",
    "sequence": "aie.runtime_sequence($parameters) {",
    "transfer": "aiex.npu.dma_memcpy_nd(%$name[0, 0, 0, $offset][$sizes][$strides]) "
    "{id = $id : i64, issue_token = $token, metadata = @$fifo} : memref<${words}xi32>",
    "wait": "aiex.npu.dma_wait {symbol = @$fifo}",
    "close": "}",
}
_NUMBER, _NAME = r"[0-9]{1,19}", r"[A-Za-z_][A-Za-z0-9_]*"
_MEMREF = rf"memref<{_NUMBER}xi32>"
_INTEGERS = ("column", "row", "words", "depth", "offset", "id", "value")
_FIELDS = dict.fromkeys(_INTEGERS, _NUMBER) | {
    "value": f"-?{_NUMBER}",
    "port": "Produce|Consume",
    "token": "true|false",
    "sizes": ", ".join([_NUMBER] * 4),
    "strides": ", ".join([_NUMBER] * 4),
    "types": rf"(?:(?:{_MEMREF}|i64)(?:, )?)*",
    "values": rf"(?:%{_NAME}(?:, )?)*",
    "parameters": rf"(?:%{_NAME} : {_MEMREF}(?:, )?)*",
}
_DEEPEST = 64  # loops


def _pattern(form: str) -> re.Pattern[str]:
    parts = re.split(r"\$\{?(\w+)(?:(?<=words)\})?", form)
    fields = (f"(?P<{name}>{_FIELDS.get(name, _NAME)})" for name in parts[1::2])
    return re.compile(
        "".join(itertools.chain(*itertools.zip_longest(map(re.escape, parts[::2]), fields, fillvalue="")))
    )


_PATTERNS = {kind: _pattern(form) for kind, form in _FORMS.items()}


def _line(kind: str, **fields: Any) -> str:
    return Template(_FORMS[kind]).substitute(fields)


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [head, *(f"  {line}" for line in lines), _line("close")]


def _types(sizes: Sequence[int | None]) -> str:
    return ", ".join("i64" if words is None else f"memref<{words}xi32>" for words in sizes)


def _named(tile: Tile) -> str:
    return f"tile_{tile.column}_{tile.row}"


def format_design(design: Design) -> str:
    lines = [_line("function", name=name, types=_types(sizes)) for name, sizes in design.functions.items()]
    lines += [_line("tile", name=_named(tile), **tile._asdict()) for tile in design.tiles]
    lines += [
        _line("buffer", name=n, symbol=n, tile=_named(tile), words=words)
        for n, (tile, words) in design.buffers.items()
    ]
    for name, fifo in design.fifos.items():
        ends = {"producer": _named(fifo.producer), "consumer": _named(fifo.consumer)}
        lines.append(_line("fifo", name=name, depth=fifo.depth, words=fifo.words, **ends))
    for tile, steps in design.cores.items():
        body = [
            _line("constant", name=name, value=value, type="index")
            for value, name in enumerate(["zero", "one"])
        ]
        body += [*_steps(design, steps, itertools.count(), {}), _line("end")]
        lines += _block(_line("core", name=f"core_{tile.column}_{tile.row}", tile=_named(tile)), body)
    parameters = ", ".join(f"%{name} : memref<{words}xi32>" for name, words in design.arguments.items())
    lines += _block(_line("sequence", parameters=parameters), [_command(design, c) for c in design.sequence])
    return "\n".join(_block(_line("module"), _block(_line("device", name=design.device), lines))) + "\n"


def _steps(
    design: Design, steps: Sequence[Step], numbers: Iterator[int], held: dict[str, str]
) -> Iterator[str]:
    for step in steps:
        match step:
            case Acquire(fifo, port):
                held[fifo] = f"object{next(numbers)}"
                yield _line("acquire", name=held[fifo], fifo=fifo, port=port, words=design.fifos[fifo].words)
            case Release(fifo, port):
                yield _line("release", fifo=fifo, port=port)
            case Repeat(count, body):
                yield _line("constant", name=(stop := f"count{next(numbers)}"), value=count, type="index")
                head = _line("repeat", name=f"i{next(numbers)}", start="zero", stop=stop, step="one")
                yield from _block(head, list(_steps(design, body, numbers, held)))
            case Call(function, arguments):
                names = [held.get(x, x) if isinstance(x, str) else f"bits{next(numbers)}" for x in arguments]
                constants = ((name, x) for name, x in zip(names, arguments) if isinstance(x, int))
                yield from (_line("constant", name=name, value=x, type="i64") for name, x in constants)
                values = ", ".join(f"%{name}" for name in names)
                yield _line("call", name=function, values=values, types=_types(design.functions[function]))


def _command(design: Design, command: Transfer | Wait) -> str:
    if isinstance(command, Wait):
        return _line("wait", fifo=command.fifo)
    pattern = {"sizes": ", ".join(map(str, command.sizes)), "strides": ", ".join(map(str, command.strides))}
    labels = {"id": command.descriptor, "token": str(command.token).lower(), "fifo": command.fifo}
    words = design.arguments[command.argument]
    return _line("transfer", name=command.argument, offset=command.offset, words=words, **pattern, **labels)


def parse_design(text: str) -> Design:
    """Reads what `format_design` writes. Anything else is a CompileError at its line."""
    return _Parser(text).design


class _Parser:
    def __init__(self, text: str) -> None:
        lines = ((number, line.partition("//")[0].strip()) for number, line in enumerate(text.split("\n"), 1))
        self.lines = (SourceLine("design.mlir", number, line) for number, line in lines if line)
        self.loc: SourceLine | None = None
        self.tiles: dict[str, Tile] = {}
        self._next("module")
        self.design = Design(self._next("device")[1]["name"])
        for kind, fields in self._until("close", "function", "tile", "buffer", "fifo", "core", "sequence"):
            self._declare(kind, fields)
        self._next("close")
        for extra in self.lines:
            raise CompileError("the design has ended before this line", extra)

    def _next(self, *kinds: str) -> tuple[str, dict[str, Any]]:
        self.loc = next(self.lines, None)
        for kind in kinds if self.loc else ():
            if self.loc and (match := _PATTERNS[kind].fullmatch(self.loc.text)):
                return kind, {
                    name: int(x) if name in _INTEGERS else x for name, x in match.groupdict().items()
                }
        raise CompileError(f"the design must go on with one of: {', '.join(kinds)}", self.loc)

    def _until(self, last: str, *kinds: str) -> Iterator[tuple[str, dict[str, Any]]]:
        while (found := self._next(last, *kinds))[0] != last:
            yield found

    def _known(self, table: dict[str, Any], name: str) -> Any:
        if name not in table:
            raise CompileError(f"%{name} is not defined here", self.loc)
        return table[name]

    def _declare(self, kind: str, fields: dict[str, Any]) -> None:
        design, name = self.design, fields.get("name", "")
        if kind == "function":
            sizes = re.findall(r"<([0-9]+)x|i64", fields["types"])
            design.functions[name] = tuple(int(words) if words else None for words in sizes)
        elif kind == "tile":
            self.tiles[name] = Tile(fields["column"], fields["row"])
            design.tiles.append(self.tiles[name])
        elif kind == "buffer":
            design.buffers[name] = (self._known(self.tiles, fields["tile"]), fields["words"])
        elif kind == "fifo":
            producer, consumer = (self._known(self.tiles, fields[end]) for end in ("producer", "consumer"))
            design.fifos[name] = Fifo(producer, consumer, fields["depth"], fields["words"])
        elif kind == "core":
            tile = self._known(self.tiles, fields["tile"])
            design.cores[tile] = self._steps("end", {name: name for name in design.buffers}, 0)
            self._next("close")
        else:
            design.arguments = {
                n: int(words) for n, words in re.findall(r"%(\w+) : memref<([0-9]+)", fields["parameters"])
            }
            design.sequence = [self._command(*found) for found in self._until("close", "transfer", "wait")]

    def _steps(self, last: str, outer: dict[str, str | int], depth: int) -> tuple[Step, ...]:
        values, steps = dict(outer), list[Step]()
        for kind, fields in self._until(last, "constant", "acquire", "release", "call", "repeat"):
            if kind == "constant":
                values[fields["name"]] = fields["value"]
            elif kind == "acquire":
                values[fields["name"]] = fields["fifo"]
                steps.append(Acquire(fields["fifo"], fields["port"]))
            elif kind == "release":
                steps.append(Release(fields["fifo"], fields["port"]))
            elif kind == "call":
                given = (self._known(values, name) for name in re.findall(r"%(\w+)", fields["values"]))
                steps.append(Call(fields["name"], tuple(given)))
            else:
                start, stop, step = (
                    self._known(values, fields[bound]) for bound in ("start", "stop", "step")
                )
                if (
                    not all(isinstance(bound, int) for bound in (start, stop, step))
                    or step < 1
                    or depth == _DEEPEST
                ):
                    raise CompileError(
                        f"a loop needs constant bounds, a positive step and at most {_DEEPEST} around it",
                        self.loc,
                    )
                steps.append(
                    Repeat(max(-((start - stop) // step), 0), self._steps("close", values, depth + 1))
                )
        return tuple(steps)

    def _command(self, kind: str, fields: dict[str, Any]) -> Transfer | Wait:
        if kind == "wait":
            return Wait(fields["fifo"])
        self._known(self.design.arguments, fields["name"])
        sizes, strides = (tuple(map(int, fields[name].split(", "))) for name in ("sizes", "strides"))
        offset = fields["offset"] * strides[-1]
        return Transfer(
            fields["fifo"], fields["name"], offset, sizes, strides, fields["id"], fields["token"] == "true"
        )
