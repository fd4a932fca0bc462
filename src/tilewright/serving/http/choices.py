"""A request's tokens as a choice of OpenAI's."""

from __future__ import annotations

import json
import secrets
from typing import Any

from tilewright.serving.http.bodies import Body, Chat
from tilewright.serving.requests import Request
from tilewright.serving.tokenizer import Text, Tokenizer


class Choice:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, body: Body) -> None:
        is_chat = isinstance(body, Chat)
        self._tools = body.offered_tools if isinstance(body, Chat) and tokenizer.reads_calls else None
        self._index, self._request, self._tokenizer, self._is_chat = index, request, tokenizer, is_chat
        self._text = Text(
            tokenizer, () if is_chat else request.tokens[: request.prompt_length], request.sampling.stop
        )
        self._taken, self._length, self.is_done = 0, 0, False

    def news(self, is_streamed: bool) -> dict[str, Any] | None:
        """What has come since the last call. A reply that may hold tool calls comes whole."""
        request, first = self._request, self._taken
        reason = request.finish_reason  # read before the tokens, which another thread appends to
        tokens = request.tokens[request.prompt_length + first :]
        if self.is_done or not (reason or (tokens and not self._tools)):
            return None
        text, offsets = "", []
        for token in tokens:
            offsets.append(self._length + len(text))
            text += self._text.add(token)
        text += self._text.finish() if reason else ""
        self._taken, self._length, self.is_done = first + len(tokens), self._length + len(text), bool(reason)
        chances = (
            None
            if request.logprobs is None
            else self._logprobs(request.logprobs[first : self._taken], offsets)
        )
        choice: dict[str, Any] = {"index": self._index, "logprobs": chances, "finish_reason": reason}
        if not self._is_chat:
            return choice | {"text": text}
        message = {"content": text} | ({} if first else {"role": "assistant"})
        if (
            self._tools
            and reason == "stop"
            and not self._text.has_stopped
            and (calls := self._calls(is_streamed))
        ):
            message, choice["finish_reason"] = message | calls, "tool_calls"
        return choice | {"delta" if is_streamed else "message": message}

    def _calls(self, is_streamed: bool) -> dict[str, Any]:
        prompt = self._request.tokens[: self._request.prompt_length]
        if not (read := self._tokenizer.read_calls(prompt, self._request.output, self._tools)):
            return {}
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": given if isinstance(given, str) else json.dumps(given),
                },
            }
            | ({"index": k} if is_streamed else {})
            for k, (name, given) in enumerate(read[1])
        ]
        return {"content": read[0] or None, "tool_calls": calls}

    def _logprobs(self, steps: list[dict[int, float]], offsets: list[int]) -> dict[str, Any]:
        spelled = [
            [(self._tokenizer.spelling(t), max(-9999.0, p)) for t, p in step.items()] for step in steps
        ]
        best = [
            sorted(step, key=lambda pair: -pair[1])[: self._request.sampling.logprobs] for step in spelled
        ]
        if self._is_chat:
            return {
                "content": [
                    _entry(*step[0]) | {"top_logprobs": [_entry(*x) for x in top]}
                    for step, top in zip(spelled, best)
                ]
            }
        return {
            "tokens": [step[0][0] for step in spelled],
            "token_logprobs": [step[0][1] for step in spelled],
            "top_logprobs": [dict(reversed(step)) for step in spelled],
            "text_offset": offsets,
        }


def _entry(text: str, logprob: float) -> dict[str, Any]:
    return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}
