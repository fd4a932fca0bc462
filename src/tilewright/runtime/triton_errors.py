"""Makes our errors about Triton's kernels Triton's errors too, so that its users' `except` clauses still hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilewright.errors import CompileError, Error, MemoryOverflowError


@functools.cache
def _both(ours: Any, theirs: Any) -> type[Error]:
    members = {
        "__module__": ours.__module__,
        "__str__": lambda self: ours.__str__(self) + self.tritons_words,
        "__reduce__": lambda self: (ours, (self.message, self.loc)),
    }
    return type(ours.__name__, (ours, theirs), members)


def also(error: Error, kind: Any, **attributes: object) -> Error:
    """A copy that is of this class too."""
    ours = type(error).__bases__[0] if hasattr(error, "tritons_words") else type(error)
    both = _both(ours, kind)
    copy = both.__new__(both)
    copy.args = error.args
    vars(copy).update(vars(error) | {"tritons_words": ""} | attributes, message=error.message)
    copy.__cause__, copy.__suppress_context__ = error.__cause__, True
    return copy.with_traceback(error.__traceback__)


def as_tritons(error: Error, refusal: Callable[[], Exception | None] = lambda: None) -> Error:
    """Where Triton refuses the launch too, the error takes on that one's class, words and cause."""
    import triton

    if isinstance(error, MemoryOverflowError):
        return also(error, triton.OutOfResources, required=None, limit=None, name="on-chip memory")
    if (theirs := refusal()) is not None:
        words = f"\nTriton refuses it too, with {type(theirs).__name__}: {theirs}"
        copy = also(error, type(theirs), **vars(theirs) | {"tritons_words": words})
        copy.__cause__ = theirs.__cause__ or error.__cause__
        return copy
    if isinstance(error, CompileError):
        return also(error, triton.CompilationError, src=None, node=None, error_message=error.message)
    return error
