"""One prompt, and what has come of it so far."""

from __future__ import annotations

import numbers
import operator
import random
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.serving.errors import RequestError

MOST_LOGPROBS = 100
_MOST_STOPS, _LONGEST_STOP = 64, 1024
_HOTTEST = 1e30
_MOST_BITS = 14_000  # of an integer; Python refuses to print a longer one
_RULES: list[tuple[str, Any, Callable[[Any], bool], str]] = [
    ("max_new_tokens", numbers.Integral, lambda n: n >= 0, "an integer, 0 or more"),
    ("temperature", numbers.Real, lambda t: 0 <= t <= _HOTTEST, f"from 0 to {_HOTTEST:g}"),
    ("top_p", numbers.Real, lambda p: 0 < p <= 1, "above 0 and at most 1"),
    (
        "seed",
        numbers.Integral,
        lambda n: int(n).bit_length() <= _MOST_BITS,
        f"an integer of up to {_MOST_BITS} bits, or None",
    ),
    ("top_k", numbers.Integral, lambda k: k > 0, "a positive integer or None"),
    ("min_p", numbers.Real, lambda p: 0 <= p <= 1, "from 0 to 1"),
    (
        "logprobs",
        numbers.Integral,
        lambda n: 0 <= n <= MOST_LOGPROBS,
        f"an integer from 0 to {MOST_LOGPROBS}, or None",
    ),
    ("presence_penalty", numbers.Real, lambda p: abs(p) <= 1e9, "from -1e9 to 1e9"),
    ("frequency_penalty", numbers.Real, lambda p: abs(p) <= 1e9, "from -1e9 to 1e9"),
    ("repetition_penalty", numbers.Real, lambda p: 1e-9 <= p <= 1e9, "from 1e-9 to 1e9"),
]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    stop: Any = None  # a tuple of strings, once checked
    top_k: int | None = None
    min_p: float = 0.0
    logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, kind, is_right, wanted in _RULES:
            value = getattr(self, name)
            if hasattr(Sampling, name) and value is getattr(Sampling, name):  # a default needs no check
                continue
            # NumPy's narrow numbers would wrap or round, in the check too.
            plain = value.item() if isinstance(value, np.generic) else value
            if not isinstance(plain, kind) or not is_right(plain):
                is_huge = isinstance(plain, int) and plain.bit_length() > _MOST_BITS
                raise RequestError(
                    f"{name} must be {wanted}, not {'so long a number' if is_huge else repr(value)}"
                )
            object.__setattr__(self, name, (float if kind is numbers.Real else int)(plain))
        stop = (
            ()
            if self.stop is None
            else tuple(self.stop)
            if isinstance(self.stop, list | tuple)
            else (self.stop,)
        )
        if len(stop) > _MOST_STOPS or not all(
            isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stop
        ):
            raise RequestError(f"stop must be up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters")
        object.__setattr__(self, "stop", stop)

    @property
    def has_penalties(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


def token_ids(name: str, tokens: Any, vocab_size: int) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
        raise RequestError(f"{name} must be a list of token ids, not {tokens!r}")
    if (
        isinstance(tokens, list)
        and set(map(type, tokens)) == {int}
        and 0 <= min(tokens) <= max(tokens) < vocab_size
    ):
        return tokens.copy()  # the loop below would hold up a server's other clients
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
    """Read `output`, `finish_reason`, `logits`, `logprobs` and `cached_tokens`; the rest is the engine's."""

    def __init__(self, prompt: list[int], sampling: Sampling, keep_logits: bool = False) -> None:
        self.tokens, self.prompt_length, self.sampling = prompt, len(prompt), sampling
        self.finish_reason: str | None = None if sampling.max_new_tokens else "length"  # "stop", "cancelled"
        self.logits: list[Any] | None = [] if keep_logits else None  # float32, for each new token
        self.logprobs: list[dict[int, float]] | None = None if sampling.logprobs is None else []
        self.cached_tokens = 0  # of the prompt, that came from the prefix cache
        self.reads_logits = keep_logits or sampling.has_penalties or sampling.logprobs is not None
        self.is_followed = True  # whether anyone sees its tokens before it ends
        self.has_started = False
        self.text: Any = None  # what looks for the stop strings
        self.counts: Any = None  # of each token, for the penalties; up to the position `counted`
        self.counted = 0
        self.forget_pages()
        is_unseeded = sampling.seed is None and sampling.temperature > 0
        self._seed = random.SystemRandom().getrandbits(64) if is_unseeded else sampling.seed

    def forget_pages(self) -> None:
        self.cached = 0  # tokens whose keys and values are in the pool
        self.pages = array("i")
        self.chain: list[Any] = []  # those of its first pages that the prefix cache owns

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def draw(self, position: int) -> float:
        """A token's uniform number. It doesn't depend on the batch, or on steps that were retried."""
        return random.Random(f"{self._seed} {position}").random()

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.text:
            self.text.add(token)
        if token in self.sampling.stop_tokens or (self.text and self.text.has_stopped):
            self.finish_reason = "stop"
        elif len(self.tokens) - self.prompt_length >= self.sampling.max_new_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            self.counts = None
