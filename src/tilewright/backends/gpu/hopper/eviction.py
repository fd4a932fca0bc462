"""Gives a fetch by TMA the eviction policy of its load.

Gluon has no argument for it. So a comment goes before the fetch, and the PTX is then rewritten there.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from tilewright.backends.gpu.hopper.ops import GLUON_RELEASE

_MARKED_FETCH = re.compile(
    r"(// fetch with (evict_\w+) .*?)(@%p\d+ cp\.async\.bulk\.tensor\S+) ([^;]+);", re.DOTALL
)
_WITH_POLICY = (
    r"\1{ .reg .b64 policy; createpolicy.fractional.L2::\2.b64 policy, 1.0; \3.L2::cache_hint \4, policy; }"
)


def mark(policy: str | None) -> str | None:
    """As inline assembly, which must have a result."""
    return f"// fetch with {policy} $0" if policy in ("evict_first", "evict_last") else None


@contextlib.contextmanager
def marks_honoured() -> Iterator[None]:
    """By what Triton compiles meanwhile, in any thread."""
    from triton import __version__
    from triton.knobs import runtime

    # Other releases get no marks, and call their hooks with other arguments.
    if not __version__.startswith(f"{GLUON_RELEASE}."):
        yield
        return

    def hook(backend: Any, stages: dict[str, Any], *rest: Any) -> None:
        if make := stages.get("ptx"):
            stages["ptx"] = lambda *given: _MARKED_FETCH.sub(_WITH_POLICY, make(*given))
        if theirs:
            theirs(backend, stages, *rest)

    theirs, runtime.add_stages_inspection_hook = runtime.add_stages_inspection_hook, hook
    try:
        yield
    finally:
        runtime.add_stages_inspection_hook = theirs
