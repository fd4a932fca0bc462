"""Continuous batching: which requests run in the next step, and how many tokens of each."""

from __future__ import annotations

import itertools
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

from tilewright.serving.limits import Limits
from tilewright.serving.prefixes import PrefixCache
from tilewright.serving.requests import Request

Work = list[tuple[Request, int]]


class Scheduler:
    """Serves in order of arrival. When pages run out, the youngest give up theirs and are recomputed later.

    The oldest request always advances, since each was checked to fit in the pool alone. Any thread may append
    to `arrived` and `ended`; all else is for the one that steps.
    """

    def __init__(
        self, limits: Limits, allocator: Any, shared_step_tokens: int, caches_prefixes: bool
    ) -> None:
        self._limits, self._allocator, self._shared_step_tokens = limits, allocator, shared_step_tokens
        self._requests: OrderedDict[Request, None] = OrderedDict()  # those that hold pages come first
        self._caches_prefixes, self.prefixes = caches_prefixes, PrefixCache(limits.page_size)
        self.arrived: deque[Request] = deque()
        self.ended: deque[Request] = deque()
        self.preemptions = 0
        self._returned: list[int] = []  # pages that are free, but that the allocator does not have yet

    def _front(self) -> list[Request]:
        while self.arrived:
            if not (request := self.arrived[0]).finish_reason:
                self._requests[request] = None
            self.arrived.popleft()  # only now, or an interrupt could lose it
        return list(itertools.islice(self._requests, self._limits.max_batch))

    def _available(self, front: list[Request]) -> int:
        own = sum(len(request.pages) - len(request.chain) for request in front)
        return self._limits.num_pages - own - len(self.prefixes) + self.prefixes.idle

    def _spare(self, available: int) -> None:
        """Keeps at most so many unused pages from the allocator."""
        self._returned += self.prefixes.evict(self.prefixes.idle - available)
        if len(self._returned) + self.prefixes.idle > available:
            self.hand_back()

    def hand_back(self) -> None:
        """This takes launches. So unless the pages are needed sooner, it waits until a step keeps the device busy."""
        pages, self._returned = self._returned, []
        if pages:
            self._allocator.free_pages(pages)

    def next_work(self) -> Work:
        work: Work = []
        front, page_size = self._front(), self._limits.page_size
        budget, available = self._limits.max_step_tokens, self._available(front)
        for request in front:
            self._remember(request, False)
        if waiting := sum(r.is_followed and r.cached + 1 == len(r.tokens) > r.prompt_length for r in front):
            budget = min(budget, max(self._shared_step_tokens, 2 * waiting, len(front)))
        for k, request in enumerate(front):
            known = [] if request.pages or not budget else self.prefixes.find(request.tokens)
            # Counting a whole prompt keeps one from starting that could not finish.
            needed = (
                -(-len(request.tokens) // page_size) - len(request.pages) - sum(p.users > 0 for p in known)
            )
            if needed > available and request.pages:
                holders = [other for other in front[k:] if other.pages]
                while needed > available and request.pages:
                    before = self._available(front)
                    self._release([holders.pop()])
                    available += self._available(front) - before
                    self.preemptions += 1
                if not request.pages:
                    break
            if needed > available or not budget:
                break
            if known:
                self.prefixes.borrow(known)
                request.chain, request.pages = known, array("i", (page.number for page in known))
                request.cached = len(known) * page_size
                if not request.has_started:
                    request.cached_tokens = request.cached
            request.has_started = True
            work.append((request, min(len(request.tokens) - request.cached, budget)))
            budget, available = budget - work[-1][1], available - needed
        self._spare(available)
        return work

    def can_repeat(self, work: Work) -> bool:
        """Whether, unless a stop comes, the next step decodes the same requests. It then makes room for that."""
        front = self._front()
        if len(work) < len(front) or (left := self._available(front) - 2 * len(work)) < 0:
            return False
        repeats = all(
            request.cached + count == len(request.tokens)
            and len(request.tokens) + 1 < request.prompt_length + request.sampling.max_new_tokens
            and not request.reads_logits  # the next step would overwrite them
            and not request.finish_reason
            for request, count in work
        )
        if repeats:
            self._spare(left)
        return repeats

    def drop_ended(self) -> None:
        self._front()
        ended = []
        while self.ended:
            if (request := self.ended.popleft()) in self._requests:
                del self._requests[request]
                ended.append(request)
        self._release(ended)

    def restart(self) -> None:
        """After a step that broke off, only the allocator knows which pages were taken: it takes back all."""
        self._returned = []
        self._allocator.free_pages(range(self._limits.num_pages + 1))
        self.prefixes = PrefixCache(self._limits.page_size)
        for request in self._requests:
            request.forget_pages()
        self.ended.extend(request for request in self._requests if request.finish_reason)

    def _remember(self, request: Request, is_done: bool) -> list[int]:
        first, end = len(request.chain), request.cached // self._limits.page_size
        if first == end or not self._caches_prefixes:
            return []
        return self.prefixes.adopt(request.chain, request.tokens, request.pages[first:end], is_done)

    def _release(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._returned += self._remember(request, True)
            self._returned += request.pages[len(request.chain) :]
            self.prefixes.give_back(request.chain)
            request.forget_pages()
