"""The engine: requests go in at any time, and every step advances all that fit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from tilewright.ops.arrays import integer
from tilewright.serving.checkpoint import Checkpoint
from tilewright.serving.config import ModelConfig
from tilewright.serving.display import Display
from tilewright.serving.errors import ModelError, RequestError
from tilewright.serving.limits import Limits, default_pages
from tilewright.serving.linear import describe_matmuls
from tilewright.serving.model import Model
from tilewright.serving.ranks import Ranks
from tilewright.serving.refining import Refiner
from tilewright.serving.requests import Request, Sampling, token_ids
from tilewright.serving.scheduler import Scheduler
from tilewright.serving.steps import Flight, Stepper
from tilewright.serving.tokenizer import Text, Tokenizer
from tilewright.serving.weights import RandomSource, Source, Weights

F = TypeVar("F", bound=Callable[..., Any])
Prompt = str | Sequence[int]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_SHARED_STEP_TOKENS = {"cpu": 16, "cuda": 512}  # while someone waits for the next token of another request
_OPTIONS = [field.name for field in dataclasses.fields(Sampling)][1:]


def _outside_inference_mode(function: F) -> F:
    """Buffers made in that mode could be written only in it."""
    return torch.inference_mode(False)(function)


class Engine:
    """Make one with `from_pretrained` or `from_config`. Threads may share it; their requests then batch."""

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], device: Any = "cpu", dtype: Any = "float32", *,
        revision: str | None = None, **options: Any,
    ) -> Engine:  # fmt: skip
        """Takes a hub name or a folder. The dtype "auto" is the checkpoint's. `options` go to `__init__`."""
        device, dtype = _device(device), dtype if dtype == "auto" else _dtype(dtype)
        checkpoint = Checkpoint(model, revision)
        dtype = checkpoint.dtype if dtype == "auto" else dtype
        engine = cls(checkpoint.config, checkpoint, device, dtype, checkpoint.matrix_dtype, **options)
        engine._folder = checkpoint.folder
        ends = checkpoint.stop_tokens
        with contextlib.suppress(ModelError):  # token ids need no tokenizer, and text will raise this again
            ends |= {-1 if engine.tokenizer.end_token is None else engine.tokenizer.end_token}
        engine.stop_tokens = frozenset(t for t in ends if 0 <= t < engine.config.vocab_size)
        return engine

    @classmethod
    def from_config(cls, config: Any, device: Any = "cpu", dtype: Any = "float32", **options: Any) -> Engine:
        """Random weights and no stop tokens, for benchmarks. `config` is a dict or a transformers config."""
        return cls(ModelConfig.read(config), RandomSource(_device(device)), device, dtype, **options)

    @_outside_inference_mode
    def __init__(
        self, config: ModelConfig, source: Source, device: Any, dtype: Any, stored: Any = None, *,
        max_batch: int = 64, max_step_tokens: int | None = None, page_size: int = 16, num_pages: int | None = None,
        tensor_parallel: Any = False, progress: bool | None = None, quantize: str | None = None,
        kv_dtype: str | None = None, prefix_cache: bool = True,
    ) -> None:  # fmt: skip
        self.config, self.device, self.dtype = config, _device(device), _dtype(dtype)
        self.stop_tokens: frozenset[int] = frozenset()
        self._folder: Path | None = None
        self._stream = torch.cuda.current_stream(self.device.index) if self.device.type == "cuda" else None
        self._lock, self._quantize = threading.Lock(), quantize
        if quantize not in (None, "int8", "int4"):
            raise ModelError(f"quantize must be None, 'int8' or 'int4', not {quantize!r}")
        if quantize and config.experts:
            warnings.warn("quantize leaves the experts' weights as they are", stacklevel=4)
        if kv_dtype not in (None, "float8"):
            raise ModelError(f"kv_dtype must be None or 'float8', not {kv_dtype!r}")
        pooled = torch.float8_e4m3fn if kv_dtype else self.dtype
        step_tokens = _STEP_TOKENS[self.device.type] if max_step_tokens is None else max_step_tokens
        step_tokens, page_size = integer("max_step_tokens", step_tokens), integer("page_size", page_size)
        max_batch = min(integer("max_batch", max_batch), step_tokens)
        num_pages = None if num_pages is None else integer("num_pages", num_pages)

        with self._on_device():
            self._ranks = ranks = Ranks(tensor_parallel, self.device)
            own = config.shard(ranks.count)
            display = Display(progress if ranks.index == 0 else False)
            # Widening is exact, so a CPU does it as it reads: float32's results, for half the memory traffic.
            widens = stored and self.device.type == "cpu" and self.dtype == torch.float32
            dtypes = (self.dtype, stored if widens else self.dtype)
            weights = Weights(
                config, source, dtypes, quantize, self.device, ranks.index, ranks.count, display.track
            )
            (pages,) = ranks.agree(
                [num_pages or default_pages(own, pooled, self.device, max_batch, page_size)]
            )
            self.limits = Limits(max_batch, step_tokens, page_size, pages)
            self._model = Model(config, weights, self.limits, ranks, pooled)
            self._stepper = Stepper(self._model, self.limits)
            self._scheduler = Scheduler(
                self.limits, self._stepper.allocator, _SHARED_STEP_TOKENS[self.device.type], prefix_cache
            )
            self._refiner = Refiner(config.vocab_size, self.dtype, self.device)
            self._flight: Flight | None = None  # a step that was launched before the last one had ended
            self._runs_ahead = self.device.type == "cuda" and ranks.count == 1
            with display.status("Compiling kernels, unless they are cached"):
                self._compile_kernels()
        self.weight_bytes, self.kv_pool_bytes = weights.nbytes, self._model.kv_pool.nbytes

    def _compile_kernels(self) -> None:
        """A prompt takes those of the allocator too."""
        self._stepper.compile_kernels()
        prompt = [0] * min(self.limits.longest(self.config), self.limits.max_step_tokens, 2)
        self._scheduler.arrived.append(Request(prompt, Sampling(1, logprobs=1, presence_penalty=1)))
        self.step()
        self._scheduler.restart()

    def warm_up(self) -> None:
        """Records the steps of every size now, rather than when each is first met."""
        with self._exclusive():
            self._land()
            self._stepper.warm_up()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self._folder is None:
            raise ModelError("a model with random weights has no tokenizer; pass token ids")
        return Tokenizer(self._folder)

    @property
    def available_pages(self) -> int:
        """How many pages of the KV cache no request holds. The prefix cache gives up its own when they are needed."""
        with self._exclusive():
            self._scheduler.hand_back()
            return int(self._stepper.allocator.available_pages) + self._scheduler.prefixes.idle

    @property
    def matmuls(self) -> str:
        """Says which dense layers run on tilewright's kernels, and which on torch's."""
        return describe_matmuls(self.device, self.dtype, self._quantize)

    @property
    def preemptions(self) -> int:
        """How often a request has given up its pages, to be recomputed later."""
        return self._scheduler.preemptions

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 32,
        *,
        return_errors: bool = False,
        **sampling: Any,
    ) -> list[Any]:
        """Each prompt's new token ids, or its new text if it is a string. `sampling` is as for `submit`.

        A bad prompt raises before anything runs; with `return_errors`, its error takes its place instead.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise RequestError("prompts must be a list of prompts; put a single one in a list")
        prompts, settings = list(prompts), self._sampling(max_new_tokens, **sampling)
        outcomes: list[Any] = []
        for k, prompt in enumerate(prompts):
            try:
                outcomes.append(self._request(prompt, settings, f"prompt {k}"))
            except RequestError as error:
                if not return_errors:
                    raise
                outcomes.append(error)
        requests = [outcome for outcome in outcomes if isinstance(outcome, Request)]
        for request in requests:
            request.is_followed = False
        with self._serving(requests):
            for request in requests:
                while not request.finish_reason:
                    self.step()
        return [self._result(p, o) if isinstance(o, Request) else o for p, o in zip(prompts, outcomes)]

    def _result(self, prompt: Prompt, request: Request) -> Any:
        if not isinstance(prompt, str):
            return request.output
        return "".join(self._text(request, request.output))

    def _text(self, request: Request, tokens: Iterable[int]) -> Iterator[str]:
        return self.tokenizer.decode_stream(
            tokens, request.tokens[: request.prompt_length], request.sampling.stop
        )

    def stream(self, prompt: Prompt, max_new_tokens: int = 32, **sampling: Any) -> Iterator[Any]:
        """Yields token ids as they come, or pieces of text for a string. Closing it cancels the request."""
        request = self._request(prompt, self._sampling(max_new_tokens, **sampling), "the prompt")

        def tokens() -> Iterator[int]:
            with self._serving([request]):
                yield from self.follow(request)

        return self._text(request, tokens()) if isinstance(prompt, str) else tokens()

    def submit(
        self, prompt: Prompt, max_new_tokens: int = 32, *, keep_logits: bool = False, **sampling: Any
    ) -> Request:
        """Queues a request for `step`, without waiting for one that runs.

        `sampling` is `temperature`, `top_p`, `top_k`, `min_p`, `seed`, `stop`, `stop_tokens`, `logprobs`,
        `presence_penalty`, `frequency_penalty` and `repetition_penalty`.
        """
        request = self._request(prompt, self._sampling(max_new_tokens, **sampling), "the prompt", keep_logits)
        self._enqueue([request])
        return request

    def follow(self, request: Request) -> Iterator[int]:
        """Yields a submitted request's new tokens, taking steps whenever the next one isn't there yet."""
        for at in itertools.count(request.prompt_length):
            while len(request.tokens) <= at and not request.finish_reason:
                self.step()
            if len(request.tokens) <= at:
                return
            yield request.tokens[at]

    def step(self) -> list[Request]:
        """Advances the batch, and returns the requests that gained a token. A prompt may take several steps."""
        with self._exclusive():
            flight, self._flight = self._flight, None
            if flight is None:
                if not (work := self._scheduler.next_work()):
                    return []
                flight = self._stepper.launch(work)
            if self._runs_ahead and flight.picks is None and self._scheduler.can_repeat(flight.work):
                self._flight = self._stepper.launch_after(flight)
            self._scheduler.hand_back()
            return self._append_tokens(flight)

    def cancel(self, *requests: Request) -> None:
        """Ends these requests where they are. Their pages are freed now, or when the running step ends."""
        for request in requests:
            if not request.finish_reason:
                request.finish_reason = "cancelled"
                self._scheduler.ended.append(request)
        self._tidy_if_idle()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        try:
            with self._lock, self._on_device():
                self._drop_ended()
                with self._restarting():
                    yield
        finally:
            self._tidy_if_idle()

    def _tidy_if_idle(self) -> None:
        """Whoever holds the lock comes here after it, so no ended request is left."""
        while self._scheduler.ended and self._lock.acquire(blocking=False):
            try:
                with self._on_device():
                    self._drop_ended()
            finally:
                self._lock.release()

    def _drop_ended(self) -> None:
        if self._scheduler.ended:
            with self._restarting():
                self._land()
                self._scheduler.drop_ended()

    def _land(self) -> None:
        """Learns the pages of the step that runs ahead. Its tokens wait for the next `step`."""
        if self._flight:
            self._flight.land(self.limits.page_size)
            if all(request.finish_reason for request, _ in self._flight.work):
                self._flight = None

    def _append_tokens(self, flight: Flight) -> list[Request]:
        picks, logits = list(flight.land(self.limits.page_size)), self._model.logits
        due = {
            r: row
            for row, (r, _) in enumerate(flight.work)
            if r.cached == len(r.tokens) and not r.finish_reason
        }
        for request, row in due.items():
            if request.sampling.has_penalties:
                picks[row] = self._refiner.penalised_pick(request, logits[row])
        picks = self._ranks.agree(picks)
        for request, row in due.items():
            if not picks[row] and logits[row, 0].isnan():  # a row of NaN picks token 0
                warnings.warn(f"the logits are NaN: the model has overflowed {self.dtype}", stacklevel=1)
            done = len(request.tokens) - request.prompt_length
            if request.logits is not None:
                request.logits[done:] = [logits[row].to(torch.float32, copy=True)]
            if request.logprobs is not None:
                request.logprobs[done:] = [
                    self._refiner.logprobs(logits[row], picks[row], request.sampling.logprobs or 0)
                ]
            request.append(picks[row])
            if request.finish_reason:
                self._scheduler.ended.append(request)
        return list(due)

    def _sampling(
        self, max_new_tokens: int, stop_tokens: Iterable[int] | None = None, **options: Any
    ) -> Sampling:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise RequestError(
                f"there is no option {', '.join(unknown)}; sampling takes {', '.join(_OPTIONS)}"
            )
        stops = self.stop_tokens if stop_tokens is None else stop_tokens
        stops = frozenset(token_ids("stop_tokens", stops, self.config.vocab_size))
        return Sampling(max_new_tokens, stop_tokens=stops, **options)

    def _request(self, prompt: Prompt, sampling: Sampling, name: str, keep_logits: bool = False) -> Request:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt) if prompt else []
        if not (tokens := token_ids(name, prompt, self.config.vocab_size)):
            raise RequestError(f"{name} is empty")
        length, limits = len(tokens) + sampling.max_new_tokens, self.limits
        asked = f"{name} is too long: its {len(tokens)} tokens and {sampling.max_new_tokens} new ones exceed"
        if length > self.config.max_length:
            raise RequestError(f"{asked} the model's context of {self.config.max_length}")
        if length - 1 > limits.pool_tokens:  # the last token is never cached
            raise RequestError(
                f"{asked} the KV pool of {limits.num_pages} pages of {limits.page_size}; raise num_pages"
            )
        request = Request(tokens, sampling, keep_logits)
        request.text = Text(self.tokenizer, tokens, sampling.stop) if sampling.stop else None
        return request

    def _enqueue(self, requests: list[Request]) -> None:
        self._scheduler.arrived.extend(requests)

    @contextlib.contextmanager
    def _serving(self, requests: list[Request]) -> Iterator[None]:
        try:
            self._enqueue(requests)
            yield
        finally:
            self.cancel(*requests)

    @contextlib.contextmanager
    def _restarting(self) -> Iterator[None]:
        """Whatever breaks a step off, no page leaks, and the unfinished requests are recomputed."""
        try:
            yield
        except BaseException:
            self._flight = None
            self._scheduler.restart()
            if self._stream is not None:  # a download in flight would land in the next step's tables
                self._stream.synchronize()
            raise

    def _on_device(self) -> Any:
        """Steps share buffers, so all take the stream that was current when the engine was made."""
        if self._stream is None:
            return contextlib.nullcontext()
        theirs = torch.cuda.current_stream(self.device.index)
        return torch.cuda.device(self.device.index) if theirs == self._stream else self._instead_of(theirs)

    @contextlib.contextmanager
    def _instead_of(self, theirs: Any) -> Iterator[None]:
        with torch.cuda.device(self.device.index), torch.cuda.stream(self._stream):
            yield
        theirs.wait_stream(self._stream)  # for the logits that a request keeps


def _device(name: Any) -> torch.device:
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise ModelError(f"the device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise ModelError(f"the device is '{name}', but torch finds {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or torch.cuda.current_device()))


def _dtype(name: Any) -> torch.dtype:
    if (dtype := _DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise ModelError(f"the dtype must be one of {', '.join(_DTYPES)}, not {name!r}")
    return dtype
