"""A small serving engine for Llama-family models. It needs `pip install 'tilewright[serve]'`."""

from tilewright.serving.engine import Engine
from tilewright.serving.errors import ModelError, RequestError
from tilewright.serving.requests import Request

__all__ = ["Engine", "ModelError", "Request", "RequestError"]
