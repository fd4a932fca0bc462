"""Remembers which full pages of the KV pool hold which beginnings of prompts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Page:
    number: int
    key: tuple[Page | None, tuple[int, ...]]  # the page before it, and its tokens
    users: int = 0


class PrefixCache:
    """It owns its pages, and requests borrow them. Whoever borrows a page borrows all before it."""

    def __init__(self, page_size: int) -> None:
        self._size = page_size
        self._pages: dict[tuple[Page | None, tuple[int, ...]], Page] = {}
        self._idle: OrderedDict[Page, None] = (
            OrderedDict()
        )  # the longest unused first, and after their followers

    def __len__(self) -> int:
        return len(self._pages)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def _key(self, chain: list[Page], tokens: Sequence[int]) -> tuple[Page | None, tuple[int, ...]]:
        start = len(chain) * self._size
        return chain[-1] if chain else None, tuple(tokens[start : start + self._size])

    def find(self, tokens: Sequence[int]) -> list[Page]:
        """The last token is never among them, since its logits are wanted."""
        chain: list[Page] = []
        while (len(chain) + 1) * self._size < len(tokens) and (
            page := self._pages.get(self._key(chain, tokens))
        ):
            chain.append(page)
        return chain

    def borrow(self, pages: Sequence[Page]) -> None:
        for page in pages:
            page.users += 1
            self._idle.pop(page, None)

    def give_back(self, chain: list[Page]) -> None:
        for page in reversed(chain):
            page.users -= 1
            if not page.users:
                self._idle[page] = None

    def adopt(
        self, chain: list[Page], tokens: Sequence[int], full: Sequence[int], is_done: bool
    ) -> list[int]:
        """Extends a request's chain by its further full pages, and returns those that were known already.

        A request that goes on still reads its own copy, so for it the chain ends there.
        """
        copies = []
        for number in full:
            page = self._pages.setdefault(key := self._key(chain, tokens), Page(number, key))
            if page.number != number:
                if not is_done:
                    break
                copies.append(number)
            self.borrow([page])
            chain.append(page)
        return copies

    def evict(self, count: int) -> list[int]:
        pages = [self._idle.popitem(last=False)[0] for _ in range(min(count, self.idle))]
        return [self._pages.pop(page.key).number for page in pages]
