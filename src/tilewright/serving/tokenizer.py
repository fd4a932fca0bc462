"""Text to token ids and back, and the model's chat template, all by transformers."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tilewright.serving.errors import ModelError, RequestError, reading

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_CONTEXT, _LONGEST_CONTEXT = (
    4,
    16,
)  # earlier tokens that are decoded with a new one, whose spacing depends on them
_BROKEN = "\ufffd"
_TEMPLATE_OPTIONS = {"documents", "add_generation_prompt", "continue_final_message"}
# Qwen's checkpoints, and others that write calls as it does, come with no response template.
_JSON_IN_TAGS = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json",
            "transform": {"function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}  # fmt: skip


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not any(
            (folder / name).exists() for name in _VOCABULARIES
        ):  # transformers would make an empty one
            raise ModelError(f"cannot read the tokenizer: {folder} has no tokenizer.json")
        with reading(f"the tokenizer in {folder}"):
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.encode("")  # the first call changes its settings, which threads must not race to do
        self.end_token: int | None = self._tokenizer.eos_token_id
        self.chat_template: Any = self._tokenizer.chat_template
        self._response_template = getattr(self._tokenizer, "response_template", None) or (
            _JSON_IN_TAGS if "<tool_call>" in str(self.chat_template) else None
        )
        self.reads_calls = self._response_template is not None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise RequestError(f"the text is not valid Unicode: {error}") from None
        return self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are left out."""
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def decode_stream(
        self, tokens: Iterable[int], after: Sequence[int] = (), stop: Sequence[str] = ()
    ) -> Iterator[str]:
        """The text that `tokens` add to `after`, in pieces, up to the first of the `stop` strings."""
        text = Text(self, after, stop)
        yield from filter(None, map(text.add, tokens))
        if rest := text.finish():
            yield rest

    def spelling(self, token: int) -> str:
        """One token as it reads inside a text, even a special one."""
        lead = self.encode("a", special_tokens=False)
        whole = self._tokenizer.decode([*lead, token], clean_up_tokenization_spaces=False)
        return whole.removeprefix(self.decode(lead))

    def chat(
        self, messages: str | Sequence[Mapping[str, Any]], tools: Any = None, **template_arguments: Any
    ) -> list[int]:
        """The prompt that asks for the next reply. A string is one message from the user."""
        if self.chat_template is None:
            raise RequestError("this model has no chat template")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}] if messages else []
        if not messages:
            raise RequestError("the prompt is empty")
        if not all(
            isinstance(m, Mapping) and "role" in m and m.keys() & {"content", "tool_calls"} for m in messages
        ):
            raise RequestError("each message must be a dict with a role, and content or tool_calls")
        apply = self._tokenizer.apply_chat_template
        if (
            taken := template_arguments.keys()
            & inspect.signature(apply).parameters.keys() - _TEMPLATE_OPTIONS
        ):
            raise RequestError(f"{', '.join(sorted(taken))} is no argument for a chat template")
        options = {
            "add_generation_prompt": not template_arguments.get("continue_final_message")
        } | template_arguments
        try:
            text = apply(list(messages), tools=tools, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {error}") from error
        return self.encode(text, special_tokens=False)

    def read_calls(
        self, prompt: Sequence[int], reply: Sequence[int], tools: Any
    ) -> tuple[str, list[tuple[str, Any]]] | None:
        """A reply's text, and each call's name and arguments. None if it has no call, or a malformed one."""
        reply = reply[:-1] if reply and reply[-1] == self.end_token else reply
        prompt = () if self._response_template is _JSON_IN_TAGS else prompt  # its anchor may not be there
        try:
            message = self._tokenizer.parse_response(
                list(reply), self._response_template, prefix=list(prompt), tools=tools
            )
            calls = [
                (call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]
            ]
        except Exception:  # a model may write anything
            return None
        is_sound = calls and all(isinstance(name, str) for name, _ in calls)
        return (message.get("content", ""), calls) if is_sound else None


class Text:
    """Decodes token by token. It holds back a character until it is whole, and what may begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._decode, self._stop, self._held, self.has_stopped = tokenizer.decode, stop, "", False
        # A run of byte tokens is decoded as one, so the context must not begin inside a character.
        tails = [list(after[-n:]) for n in (*range(_CONTEXT, _LONGEST_CONTEXT), *range(_CONTEXT - 1, 0, -1))]
        self._context = next(
            (tail for tail in tails if (text := self._decode(tail)) and _BROKEN not in text), tails[0]
        )
        self._shown, self._pending = self._decode(self._context), list[int]()

    def add(self, token: int) -> str:
        self._pending.append(token)
        if self.has_stopped or not (new := self._new_text()) or new.endswith(_BROKEN):
            return ""
        self._context, self._pending = self._pending, []
        self._shown = self._decode(self._context)
        return self._release(new, False)

    def finish(self) -> str:
        return "" if self.has_stopped else self._release(self._new_text(), True)

    def _new_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(whole := self._shown.rstrip(_BROKEN)):
            return text[len(self._shown if text.startswith(self._shown) else whole) :]
        return self._decode(self._pending)  # a stray byte has spoilt the run that the context ends in

    def _release(self, new: str, is_last: bool) -> str:
        text = self._held + new
        # The stop that ends first counts, however the text was cut into tokens.
        if found := [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)[1]]
        starts = range(len(text) if self._stop and not is_last else 0)
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop)), len(text))
        self._held = text[cut:]
        return text[:cut]
