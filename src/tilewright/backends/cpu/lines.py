"""`#line` directives, by which a debugger or a profiler shows the kernel's own source."""

from __future__ import annotations

import os
import re

from tilewright.errors import SourceLine

_DIRECTIVE = re.compile(r'^ *(#line \d+) ".*"$', re.MULTILINE)


def c_string(text: str) -> str:
    plain = re.compile(r"[\w /.+=,:()<>-]", re.ASCII).fullmatch
    return (
        '"' + "".join(chr(byte) if plain(chr(byte)) else f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
    )


def line_directive(source: SourceLine) -> str:
    return f"#line {max(source.line, 1)} {c_string(source.file)}"


def held_on_their_lines(source: str) -> str:
    """A directive only says where counting starts, so it is repeated for each line that it stands for."""
    lines, directive = [], ""
    for line in source.split("\n"):
        if found := _DIRECTIVE.match(line):
            directive = found[1]
        elif directive:
            lines.append(directive)
        lines.append(line)
    return "\n".join(lines)


def without_paths(source: str) -> str:
    """What the machine code depends on, so that a cache serves a project that has moved."""
    return _DIRECTIVE.sub(r"\1", source)
