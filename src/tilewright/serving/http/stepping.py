"""Steps an engine on a thread of its own, and wakes the handlers whose requests have moved on."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator

from tilewright.serving.engine import Engine
from tilewright.serving.requests import Request


class Stepping:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._has_work, self._is_closed = engine, threading.Event(), False
        self.watchers: dict[Request, asyncio.Event] = {}

    @contextlib.asynccontextmanager
    async def running(self, app: object) -> AsyncIterator[None]:
        thread = threading.Thread(
            target=self._run, args=(asyncio.get_running_loop(),), name="tilewright steps"
        )
        thread.start()
        try:
            yield
        finally:
            self._is_closed = True
            self._has_work.set()
            await asyncio.to_thread(thread.join)

    def watch(self, request: Request, event: asyncio.Event) -> None:
        self.watchers[request] = event
        self._has_work.set()

    def end(self, requests: list[Request]) -> None:
        self._engine.cancel(*requests)
        self._wake(requests)
        for request in requests:
            self.watchers.pop(request, None)

    def _wake(self, requests: list[Request]) -> None:
        for request in requests:
            if event := self.watchers.get(request):
                event.set()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._has_work.wait() and not self._is_closed:
            self._has_work.clear()
            while not self._is_closed and any(not request.finish_reason for request in self.watchers.copy()):
                try:
                    loop.call_soon_threadsafe(self._wake, self._engine.step())
                except Exception:  # the same step would fail again, so its requests end with an error
                    logging.getLogger("uvicorn.error").exception("a step failed")
                    self._engine.cancel(*(failed := list(self.watchers.copy())))
                    loop.call_soon_threadsafe(self._wake, failed)
