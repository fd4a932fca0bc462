"""What a client may send. Any other parameter is refused by name."""

from __future__ import annotations

import contextlib
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES = 128
# Clients often spell out a default for what we lack.
_HARMLESS = {
    "echo": False, "best_of": 1, "logit_bias": {}, "suffix": "", "tools": [], "store": False,
    "parallel_tool_calls": True, "response_format": {"type": "text"},
}  # fmt: skip
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value not in (None, _HARMLESS.get(name))}


class _StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    model: str
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str = ""
    seed: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    stop: str | list[str] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    def sampling(self, copy: int) -> dict[str, Any]:
        seed = None if self.seed is None else self.seed + copy
        return {name: getattr(self, name) for name in _SAMPLING} | {"seed": seed}


class Completion(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Call(_Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    index: int = Field(0, exclude=True)  # left over from a stream
    function: dict[str, Any]


class _Message(_Strict):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0, exclude=True)

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        for call in message.get("tool_calls", ()):  # templates take the arguments as an object
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class Chat(Body):
    messages: list[_Message]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] = "auto"

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        return self.tools if self.tool_choice == "auto" else None
