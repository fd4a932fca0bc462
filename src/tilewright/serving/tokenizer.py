"""Text to token ids and back, and the model's chat template."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.serving.checkpoint import read_json
from tilewright.serving.errors import ModelError, RequestError

_CONTEXT = 4  # earlier tokens that are decoded with a new one, since its spacing may depend on them


def _load(path: Path) -> Any:
    """A tokenizer that neither truncates nor pads. From version 1.0, the library's must be compiled."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = _load(folder / "tokenizer.json")
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"cannot read the tokenizer {folder / 'tokenizer.json'}: {error}") from None
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        file, template = folder / "chat_template.jinja", settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.chat_template: str | None = file.read_text("utf-8") if file.exists() else template

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise RequestError(f"the text is not valid Unicode: {error}") from None
        return [int(token) for token in self._tokenizer.encode(text, add_special_tokens=special_tokens).ids]

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are left out."""
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def decode_stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `after`, in pieces. A character is held back until it is whole."""
        window = list(after[-_CONTEXT:])
        shown, pending = self.decode(window), 0
        for token in tokens:
            window.append(token)
            text, pending = self.decode(window), pending + 1
            if len(text) > len(shown) and not text.endswith("\ufffd"):
                yield text[len(shown) :]
                window = window[-pending:]
                shown, pending = self.decode(window), 0
        if rest := self.decode(window)[len(shown) :]:
            yield rest

    def chat(self, messages: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The prompt that asks for the next reply. A string is one message from the user."""
        if self.chat_template is None:
            raise RequestError("this model has no chat template")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}] if messages else []
        if not messages:
            raise RequestError("the prompt is empty")
        if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
            raise RequestError("each message must be a dict with a role and content")
        try:
            text = _compiled(self.chat_template).render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self._special
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {error}") from error
        return self.encode(text, special_tokens=False)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    """Templates come with the model, so they run in a sandbox, with the helpers that their authors expect."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern)
    )
    return environment.from_string(template)
