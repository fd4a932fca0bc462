"""What the engine refuses."""

import contextlib
from collections.abc import Iterator

from tilewright.errors import Error


class ModelError(Error, ValueError):
    """A model cannot be found, read or run as asked."""


class RequestError(Error, ValueError):
    """A request cannot be served. No other is affected."""


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """transformers raises errors of every type for a bad file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"cannot read {what}: {' '.join(str(error).split()) or repr(error)}") from error
