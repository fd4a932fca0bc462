"""A program's own values for the sizes, tensors and symbols that its workload uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.buffers import Buffer
from tilewright.callsite import calling_line
from tilewright.errors import BindingError
from tilewright.runtime.arguments import one_device
from tilewright.workloads.expressions import Source, sources_in
from tilewright.workloads.nodes import Call, Group, Guard, Loop, Node, walk
from tilewright.workloads.tensors import Storage, Tensor


class Sources:
    """A value comes from `bind` or from the object itself, whichever was set last."""

    def __init__(self, root: Node) -> None:
        self.values: dict[Source, Any] = {}
        self._stamps: dict[Source, int] = {}
        self._seen = Source.latest
        self._fixed_devices: dict[str, str] = {}  # for each, the name of an array that no Tensor wraps
        self._names: dict[str, set[Source]] = {}
        self._argument_names: dict[str, set[Source]] = {}  # count only where nothing else has the name
        for node in walk(root):
            for source in self._note(node):
                self.values[source], self._stamps[source] = source.value, source.stamp
                if source.name:
                    self._names.setdefault(source.name, set()).add(source)

    def _note(self, node: Node) -> Iterator[Source]:
        if isinstance(node, Group):
            named = node.sources
        else:
            named = dict.fromkeys(node.names, node.source) if isinstance(node, Loop) and node.source else {}
        for name, source in named.items():
            self._names.setdefault(name, set()).add(source)
            yield source
        if isinstance(node, Loop | Guard):
            yield from sources_in(node.extent if isinstance(node, Loop) else node.condition)
        elif isinstance(node, Call):
            for name, x in node.bindings.items():
                if isinstance(x, Tensor):
                    self._argument_names.setdefault(name, set()).add(x.storage)
                elif isinstance(x, Buffer):
                    self._fixed_devices.setdefault(x.device, name)
            for x in (
                *node.params,
                *node.bindings.values(),
                *getattr(node, "args", getattr(node, "grid", ())),
            ):
                yield from x.sources() if isinstance(x, Tensor) else sources_in(x)

    def refresh(self) -> bool:
        """Takes in changes made through the objects, and says whether there were any."""
        if self._seen == Source.latest:
            return False
        self._seen = Source.latest
        changed = [source for source, stamp in self._stamps.items() if source.stamp != stamp]
        for source in changed:
            self.values[source], self._stamps[source] = source.value, source.stamp
        return bool(changed)

    def device(self) -> str | None:
        """That all the arrays are on."""
        names = {x.device: s.name or "a Tensor" for s, x in self.values.items() if isinstance(x, Buffer)}
        return one_device((name, device) for device, name in (names | self._fixed_devices).items())

    def allocate(self, device: str) -> None:
        """Gives zeros to the tensors that have no data."""
        for source, value in self.values.items():
            if value is None and isinstance(source, Storage):
                source.allocate(device)
        self.refresh()

    def checked(self, changes: Mapping[Any, Any]) -> dict[Source, Any]:
        """The sources that the keys name, with the values as they are stored."""
        found = {self._find(key): x.as_buffer() if isinstance(x, Tensor) else x for key, x in changes.items()}
        return {source: source.check(value) for source, value in found.items()}

    def _find(self, key: Any) -> Source:
        if isinstance(key, str):
            found = self._names.get(key) or self._argument_names.get(key, set())
        else:
            source = key.storage if isinstance(key, Tensor) else getattr(key, "source", None)
            found = {source} if source in self.values else set()
        if len(found) == 1:
            return next(iter(found))
        if found:
            problem = (
                f"{key!r} names {len(found)} different things; use the Tensor or the axis itself as the key"
            )
        else:
            known = ", ".join({**self._names, **self._argument_names}) or "none"
            problem = f"Unknown binding {key!r}: what can be rebound is {known}"
        raise BindingError(problem, calling_line())
