"""The routes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tilewright.serving.engine import Engine
from tilewright.serving.errors import RequestError
from tilewright.serving.http.bodies import MOST_CHOICES, Body, Chat, Completion
from tilewright.serving.http.choices import Choice
from tilewright.serving.http.stepping import Stepping
from tilewright.serving.requests import Request

_FAILED = "the engine failed; the server's log says why"


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _problem(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message[:2000], "type": kind, "param": param, "code": status}}


async def _refusal(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json(_problem(error.status_code, error.detail), error.status_code)
    if not isinstance(error, ValidationError):
        return _json(_problem(400, str(error)), 400)
    faults = error.errors(include_input=False)[:8]
    causes = [
        f"{'.'.join(map(str, fault['loc'])) or 'the body'}: "
        + ("this parameter is not supported" if fault["type"] == "extra_forbidden" else fault["msg"])
        for fault in faults
    ]
    return _json(_problem(400, "; ".join(causes), next(map(str, faults[0]["loc"]), None)), 400)


def _with_key(app: ASGIApp, key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                given.encode("latin-1"), key.encode()
            ):
                return await _json(_problem(401, "the API key is missing or wrong"), 401)(
                    scope, receive, send
                )
        await app(scope, receive, send)

    return guarded


class _Routes:
    def __init__(self, engine: Engine, name: str, max_queue: int, max_body_bytes: int) -> None:
        self._engine, self._tokenizer, self._name = engine, engine.tokenizer, name
        self._max_queue, self._max_body_bytes = max_queue, max_body_bytes
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tilewright"}
        self.stepping = Stepping(engine)

    async def models(self, http: HttpRequest) -> Response:
        if "name" not in http.path_params:
            return _json({"object": "list", "data": [self._card]})
        self._check_model(http.path_params["name"])
        return _json(self._card)

    def _check_model(self, name: str) -> None:
        if name != self._name:
            raise HTTPException(404, f"there is no model {name!r}; this server has {self._name!r}")

    async def _read(self, http: HttpRequest) -> bytes:
        data = bytearray()
        async for piece in http.stream():
            data += piece
            if max(len(data), int(http.headers.get("content-length", 0))) > self._max_body_bytes:
                raise HTTPException(413, f"the body is over the limit of {self._max_body_bytes} bytes")
        return bytes(data)

    async def completions(self, http: HttpRequest) -> _Answer:
        body = Completion.model_validate_json(await self._read(http))
        self._check_model(body.model)
        given: Any = (
            body.prompt
            if body.prompt[:1] and isinstance(body.prompt, list) and not isinstance(body.prompt[0], int)
            else [body.prompt]
        )
        if len(given) * body.n > MOST_CHOICES:
            raise RequestError(f"the prompts times n must be at most {MOST_CHOICES}")
        encode = self._tokenizer.encode
        prompts = await asyncio.to_thread(
            lambda: [encode(p) if p and isinstance(p, str) else p for p in given]
        )
        return self._answer(body, prompts, 16 if body.max_tokens is None else body.max_tokens, body.logprobs)

    async def chat(self, http: HttpRequest) -> _Answer:
        body = Chat.model_validate_json(await self._read(http))
        self._check_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs=true")
        prompt = await asyncio.to_thread(self._prompt, body)
        room = max(self._engine.limits.longest(self._engine.config) - len(prompt), 1)
        most = next(n for n in (body.max_completion_tokens, body.max_tokens, room) if n is not None)
        return self._answer(body, [prompt], most, body.top_logprobs if body.logprobs else None)

    def _prompt(self, body: Chat) -> list[int]:
        if taken := body.chat_template_kwargs.keys() & {"self", "messages", "tools"}:
            raise RequestError(f"chat_template_kwargs may not hold {min(taken)}")
        messages, tools = [message.for_template() for message in body.messages], body.offered_tools
        prompt = self._tokenizer.chat(messages, tools, **body.chat_template_kwargs)
        if tools and prompt == self._tokenizer.chat(messages, **body.chat_template_kwargs):
            raise RequestError("tools: this model's chat template has no place for them")
        return prompt

    def _answer(self, body: Body, prompts: list[Any], most: int, logprobs: int | None) -> _Answer:
        if len(self.stepping.watchers) + len(prompts) * body.n > self._max_queue:
            raise HTTPException(
                429, f"the queue is full: the server takes {self._max_queue} requests at a time"
            )
        answer = _Answer(self.stepping, body)
        try:
            for prompt in prompts:
                for copy in range(body.n):
                    request = self._engine.submit(prompt, most, logprobs=logprobs, **body.sampling(copy))
                    answer.add(request, Choice(len(answer.requests), request, self._tokenizer, body))
        except BaseException:
            self.stepping.end(answer.requests)
            raise
        return answer


class _Answer:
    """A response. However it ends, its requests end with it."""

    def __init__(self, stepping: Stepping, body: Body) -> None:
        self._stepping, self._body, self._moved = stepping, body, asyncio.Event()
        self.requests: list[Request] = []
        self._choices: list[Choice] = []
        is_chat = isinstance(body, Chat)
        self._head = {
            "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }

    def add(self, request: Request, choice: Choice) -> None:
        request.is_followed = self._body.stream
        self.requests.append(request)
        self._choices.append(choice)
        self._stepping.watch(request, self._moved)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._ending_on_disconnect(receive):
            if self._body.stream:
                await StreamingResponse(self._events(), media_type="text/event-stream").stream_response(send)
            else:
                await (await self._whole())(scope, receive, send)

    @contextlib.contextmanager
    def _ending_on_disconnect(self, receive: Receive) -> Iterator[None]:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._stepping.end(self.requests)

        task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()
            self._stepping.end(self.requests)

    def _is_broken(self) -> bool:
        return any(request.finish_reason == "cancelled" for request in self.requests)

    async def _whole(self) -> Response:
        while not all(request.finish_reason for request in self.requests):
            await self._moved.wait()
            self._moved.clear()
        if self._is_broken():
            return _json(_problem(500, _FAILED), 500)
        choices = await asyncio.to_thread(lambda: [choice.news(False) for choice in self._choices])
        return _json(self._head | {"choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        def event(content: Any) -> str:
            return f"data: {json.dumps(content)}\n\n"

        while not all(choice.is_done for choice in self._choices):
            self._moved.clear()
            news = [new for choice in self._choices if (new := choice.news(True))]
            if self._is_broken():
                yield event(_problem(500, _FAILED))
                return
            if news:
                yield "".join(event(self._head | {"choices": [new]}) for new in news)
            else:
                await self._moved.wait()
        if self._body.stream_options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        firsts, new = self.requests[:: self._body.n], sum(len(request.output) for request in self.requests)
        prompts = sum(request.prompt_length for request in firsts)
        return {
            "prompt_tokens": prompts,
            "completion_tokens": new,
            "total_tokens": prompts + new,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }


def make_app(
    engine: Engine, name: str, api_key: str | None, max_queue: int, max_body_bytes: int
) -> Starlette:
    own = _Routes(engine, name, max_queue, max_body_bytes)
    routes = [
        Route("/health", _json({"status": "ok"}), methods=["GET"]),
        Route("/v1/models", own.models),
        Route("/v1/models/{name:path}", own.models),
        Route("/v1/completions", own.completions, methods=["POST"]),
        Route("/v1/chat/completions", own.chat, methods=["POST"]),
    ]
    return Starlette(
        routes=routes,
        middleware=[] if api_key is None else [Middleware(_with_key, key=api_key)],
        exception_handlers=dict.fromkeys(
            (HTTPException, ValidationError, RequestError, ClientDisconnect), _refusal
        ),
        lifespan=own.stepping.running,
    )
