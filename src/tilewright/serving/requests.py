"""One prompt, and what has come of it so far."""

from __future__ import annotations

import numbers
import operator
import random
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.serving.errors import RequestError

_HOTTEST = 1e30


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop_tokens: frozenset[int]

    def __post_init__(self) -> None:
        for name, kind, is_right, wanted in (
            ("max_new_tokens", numbers.Integral, lambda n: n >= 0, "an integer, 0 or more"),
            ("temperature", numbers.Real, lambda t: 0 <= t <= _HOTTEST, f"from 0 to {_HOTTEST:g}"),
            ("top_p", numbers.Real, lambda p: 0 < p <= 1, "above 0 and at most 1"),
            ("seed", numbers.Integral | None, lambda _: True, "an integer or None"),
        ):
            if not isinstance(value := getattr(self, name), kind) or not is_right(value):
                raise RequestError(f"{name} must be {wanted}, not {value!r}")
            if value is not None:  # NumPy's small integers would wrap
                object.__setattr__(self, name, (float if kind is numbers.Real else int)(getattr(self, name)))


def token_ids(name: str, tokens: Any, vocab_size: int) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
        raise RequestError(f"{name} must be a list of token ids, not {tokens!r}")
    ids = []
    for k, token in enumerate(tokens):
        if not isinstance(token, numbers.Integral):
            raise RequestError(f"{name} holds {token!r} at position {k}, which is no integer token id")
        if not 0 <= int(token) < vocab_size:
            raise RequestError(
                f"{name} holds the token id {token} at position {k}, outside the vocabulary of {vocab_size}"
            )
        ids.append(operator.index(token))
    return ids


class Request:
    """Read `output`, `finish_reason` and `logits`; the rest is the engine's."""

    def __init__(self, prompt: list[int], sampling: Sampling, keep_logits: bool = False) -> None:
        self.tokens, self.prompt_length, self.sampling = prompt, len(prompt), sampling
        self.finish_reason: str | None = None if sampling.max_new_tokens else "length"  # "stop", "cancelled"
        self.logits: list[Any] | None = [] if keep_logits else None  # float32, for each new token
        self.cached = 0  # tokens whose keys and values are in the pool
        self.pages = array("i")
        self._seed = random.SystemRandom().getrandbits(64) if sampling.seed is None else int(sampling.seed)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def draw(self, position: int) -> float:
        """A token's uniform number. It doesn't depend on the batch, or on steps that were retried."""
        return random.Random(f"{self._seed} {position}").random()

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.sampling.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) - self.prompt_length >= self.sampling.max_new_tokens:
            self.finish_reason = "length"
