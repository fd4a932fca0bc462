"""The kernels of some checkouts as `check` reads them, and variants of each with larger and smaller tiles."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import tilewright as tw
from tilewright.cli.projects import Project
from tilewright.cli.requests import Request
from tilewright.ir import Function
from tilewright.runtime.loader import KernelFile

TARGET = "ascend_npu"
LANES = (4096, 8192, 16384, 32768)  # of a variant's largest tile; most kernels begin to overflow among these


@dataclass(frozen=True, eq=False)
class Shipped:
    """It is read when first asked for, so that a sample pays only for its own kernels."""

    place: str
    name: str
    project: Project
    file: KernelFile

    def draw(self, purpose: str, among: int) -> int:
        """By the name alone, since the projects copy kernels from each other."""
        stem = re.sub(r"_|npu|kernel|kda", "", self.name)
        return hashlib.sha256(f"{purpose}:{stem}".encode()).digest()[0] % among

    @property
    def is_held_out(self) -> bool:
        return self.draw("held out", 2) == 0

    @cached_property
    def reading(self) -> Request | str:
        """Or why it is unread. Every second one has its float32 arrays in bfloat16, if it then compiles."""
        (entry,) = self.project.entries_of(self.file, self.name, None, {}, {})
        if not isinstance(request := entry.request, Request):
            return str(entry.problem)
        try:
            tw.analyze(request.kernel(), TARGET, request.signature, request.constexprs)
        except tw.Error as error:
            return error.message
        short = replace(
            request, signature={k: v.replace("*fp32", "*bf16") for k, v in request.signature.items()}
        )
        return short if self.draw("bf16", 2) and _largest_tile(short) else request


def shipped_in(checkouts: Sequence[Path], only: str) -> list[Shipped]:
    """Shuffled, so that a run which is stopped is a fair sample too."""
    found = []
    for checkout in checkouts:
        project = Project(checkout)
        for file, name in project.kernels():
            place = f"{checkout.name}/{os.path.relpath(file.path, checkout)}:{name}"
            if re.search(only, place):
                found.append(Shipped(place, name, project, file))
    return sorted(found, key=lambda each: each.draw("", 256))


def has_dot(function: Function) -> bool:
    return any(op.name == "dot" for op in function.walk())


def _largest_tile(request: Request) -> int:
    """Or 0, if it does not compile."""
    with contextlib.suppress(tw.Error):
        return max((v.type.size for op in request.lower(TARGET).walk() for v in op.results), default=1)
    return 0


def variants_of(request: Request) -> Iterator[tuple[int, Request]]:
    """Doubles or halves in turn the constants that the largest tile depends on, block sizes before others."""
    sizes = [name for name, n in request.constants.items() if type(n) is int and n >= 4]
    sizes.sort(key=lambda name: not re.search(r"(?i:block)|^B[A-Z]$", name))

    def scaled(request: Request, now: int, grows: bool) -> tuple[int, Request] | None:
        for name in sorted(sizes, key=lambda name: request.constants[name] >= 256 if grows else 0):
            n = request.constants[name]
            other = request.with_constant(name, 2 * n if grows else max(n // 2, 1))
            if (then := _largest_tile(other)) and (then > now if grows else then < now):
                sizes.insert(0, sizes.pop(sizes.index(name)))
                return then, other
        return None

    lanes = _largest_tile(request)
    while lanes >= 2 * LANES[0] and (smaller := scaled(request, lanes, grows=False)):
        lanes, request = smaller
    while lanes < 2 * LANES[-1]:
        if lanes >= LANES[0]:
            yield lanes, request
        if not (larger := scaled(request, lanes, grows=True)):
            return
        lanes, request = larger
