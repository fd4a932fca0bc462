"""What the engine refuses."""

from tilewright.errors import Error


class ModelError(Error, ValueError):
    """A model cannot be found, read or run as asked."""


class RequestError(Error, ValueError):
    """A request cannot be served. No other is affected."""
