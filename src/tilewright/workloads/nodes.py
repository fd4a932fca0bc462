"""The tree that tracing a workload gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import SourceLine
from tilewright.workloads.expressions import Counter, Source
from tilewright.workloads.view_kernel import ViewKernel


@dataclass(eq=False)
class Call:
    """One place where a task is made. Its bindings are arrays, Tensors, numbers and symbolic integers."""

    name: str
    params: tuple[Any, ...]  # the task's coordinates
    bindings: Mapping[str, Any]
    loc: SourceLine


@dataclass(eq=False)
class TileCall(Call):
    kernel: ViewKernel


@dataclass(eq=False)
class LaunchCall(Call):
    """A pointer-style launch. The bindings include its constexprs."""

    kernel: Any
    grid: tuple[Any, ...]
    options: Mapping[str, Any]


@dataclass(eq=False)
class HostCall(Call):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    capturable: bool
    exclusive: bool


@dataclass(eq=False)
class Block:
    body: list[Node] = field(default_factory=list, kw_only=True)


@dataclass(eq=False)
class Group(Block):
    ordered: bool = False  # each part follows the last, even if they share no memory
    sources: Mapping[str, Source] = field(default_factory=dict)  # by the name of a workload's parameter


@dataclass(eq=False)
class Loop(Block):
    counter: Counter
    extent: Any
    variable: Any  # what the user's code sees: the counter, or a sparse axis's index
    names: Sequence[str]  # that the variable answers to
    ordered: bool
    independent: bool
    loc: SourceLine
    source: Source | None = None  # that its extent comes from


@dataclass(eq=False)
class Guard(Block):
    condition: Any
    holds: bool  # False for P.otherwise
    loc: SourceLine


Node = Call | Block


def walk(root: Node) -> Iterator[Node]:
    """Each node once, though a part may be used in several places."""
    seen, pending = set(), [root]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += reversed(node.body) if isinstance(node, Block) else ()
