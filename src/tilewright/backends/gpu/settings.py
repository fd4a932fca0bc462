"""Changes Triton's process-wide settings while kernels with products compile."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from tilewright.backends.gpu.assembler import sound_ptxas
from tilewright.backends.gpu.hopper.eviction import marks_honoured


class _Settings:
    """Only compiles that want the same settings run at once."""

    def __init__(self) -> None:
        self._turn, self._scope = threading.Condition(), contextlib.ExitStack()
        self._users, self._for_products = 0, False
        self._options: dict[str, int] = {}

    @contextlib.contextmanager
    def held(self, has_products: bool) -> Iterator[dict[str, int]]:
        """Gives further options for the compile."""
        with self._turn:
            self._turn.wait_for(lambda: not self._users or self._for_products == has_products)
            if not self._users:
                self._for_products, self._options = has_products, {}
                if has_products:
                    self._options = self._scope.enter_context(sound_ptxas())
                    self._scope.enter_context(marks_honoured())
            self._users += 1
        try:
            yield self._options
        finally:
            with self._turn:
                self._users -= 1
                if not self._users:
                    self._scope.close()
                    self._turn.notify_all()


compile_settings = _Settings().held
