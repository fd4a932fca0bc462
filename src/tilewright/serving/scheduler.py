"""Continuous batching: which requests run in the next step, and how many tokens of each."""

from __future__ import annotations

from array import array
from typing import Any

from tilewright.serving.limits import Limits
from tilewright.serving.requests import Request

Work = list[tuple[Request, int]]


class Scheduler:
    """Serves in order of arrival. When pages run out, the youngest give up theirs and are recomputed later.

    The oldest request always advances, since each was checked to fit in the pool alone.
    """

    def __init__(self, limits: Limits, allocator: Any) -> None:
        self._limits, self._allocator = limits, allocator
        self.requests: list[Request] = []  # those that hold pages come first
        self.preemptions = 0

    @property
    def free_pages(self) -> int:
        running = self.requests[: self._limits.max_batch]
        return self._limits.num_pages - sum(len(request.pages) for request in running)

    def next_work(self) -> Work:
        work: Work = []
        candidates, page_size = self.requests[: self._limits.max_batch], self._limits.page_size
        budget, free = self._limits.max_step_tokens, self.free_pages
        for k, request in enumerate(candidates):
            # Counting a whole prompt keeps one from starting that could not finish.
            needed = -(-len(request.tokens) // page_size) - len(request.pages)
            if needed > free and request.pages:
                holders = [other for other in candidates[k:] if other.pages]
                while needed > free and request.pages:
                    free += self._release(holders.pop())
                    self.preemptions += 1
                if not request.pages:
                    break
            if needed > free or not budget:
                break
            work.append((request, min(len(request.tokens) - request.cached, budget)))
            budget, free = budget - work[-1][1], free - needed
        return work

    def would_repeat(self, work: Work) -> bool:
        """Whether, unless a stop token comes, this step is followed by one that decodes the same requests."""
        if len(work) < min(len(self.requests), self._limits.max_batch) or self.free_pages < 2 * len(work):
            return False
        return all(
            request.cached + count == len(request.tokens)
            and len(request.tokens) + 1 < request.prompt_length + request.sampling.max_new_tokens
            and request.logits is None  # the next step would overwrite them
            for request, count in work
        )

    def drop_finished(self) -> None:
        if finished := [request for request in self.requests if request.finish_reason]:
            self._release(*finished)
            self.requests = [request for request in self.requests if not request.finish_reason]

    def restart(self) -> None:
        """After a step that broke off, only the allocator knows which pages were taken: it takes back all."""
        self._allocator.free_pages(range(self._limits.num_pages + 1))
        for request in self.requests:
            request.cached, request.pages = 0, array("i")

    def _release(self, *requests: Request) -> int:
        pages = [page for request in requests for page in request.pages]
        for request in requests:
            request.cached, request.pages = 0, array("i")
        self._allocator.free_pages(pages)
        return len(pages)
