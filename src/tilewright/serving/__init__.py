"""A small serving engine for Llama, Qwen and Gemma models. It needs the `serve` extra."""

from tilewright.serving.engine import Engine
from tilewright.serving.errors import ModelError, RequestError
from tilewright.serving.requests import Request

__all__ = ["Engine", "ModelError", "Request", "RequestError"]
