"""A pytest plug-in that runs a sample of a suite, and logs each case so that a run can go on after a crash."""

from __future__ import annotations

import collections
import hashlib
import json
import math
import os
import re
import resource
import signal
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

SETTINGS = "TILEWRIGHT_SUITE"  # a JSON object in the environment: log, sample, seconds, small and gigabytes
_NO_MEMORY = re.compile("MemoryError|can't allocate memory|Cannot allocate memory|bad_alloc")


class OutOfTime(BaseException):
    """No `except Exception` in a test hides it."""


def read_log(path: Path) -> dict[str, dict[str, Any]]:
    """The last word on each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["case"]: record for record in map(json.loads, lines)}


def write_log(path: Path, case: str, outcome: str, message: str = "", **more: Any) -> None:
    with path.open("a") as file:
        print(json.dumps({"case": case, "outcome": outcome, "message": message, **more}), file=file)


def _size(value: Any) -> float:
    if isinstance(value, tuple | list):
        return math.prod(map(_size, value))
    return max(value, 1) if type(value) is int else 1


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Sampler(**json.loads(os.environ[SETTINGS])))


class Sampler:
    def __init__(self, log: str, sample: int, seconds: float, small: bool, gigabytes: int) -> None:
        self.log, self.sample, self.seconds, self.small = Path(log), sample, seconds, small
        resource.setrlimit(resource.RLIMIT_AS, (gigabytes << 30,) * 2)

    def _rank(self, item: Any) -> tuple[float, bytes]:
        parameters = list(item.callspec.params.values()) if self.small and hasattr(item, "callspec") else []
        return _size(parameters), hashlib.sha256(f"0:{item.nodeid.rpartition('/')[2]}".encode()).digest()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        functions = collections.defaultdict(list)
        done = {case for case, record in read_log(self.log).items() if record["outcome"] != "started"}
        for item in items:
            functions[item.nodeid.partition("[")[0]].append(item)
        samples = [sorted(cases, key=self._rank)[: self.sample] for cases in functions.values()]
        # Every function gets a turn before any gets a second, so a run that is stopped is a fair sample too.
        turns = [(k, self._rank(item)[1], item) for cases in samples for k, item in enumerate(cases)]
        items[:] = [item for *_, item in sorted(turns, key=lambda turn: turn[:2]) if item.nodeid not in done]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            message = str(report.longrepr).strip().splitlines()[-1].removeprefix("E").strip()
            write_log(
                self.log, report.nodeid, "skipped" if "ModuleNotFoundError" in message else "failed", message
            )

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        """The limits are on CPU time, so that a busy machine does not matter. The second one ends the process."""
        import numpy as np
        import torch

        def stop(*_: Any) -> None:
            raise OutOfTime

        torch.manual_seed(0), np.random.seed(0)
        write_log(self.log, item.nodeid, "started")
        signal.signal(signal.SIGVTALRM, stop)
        (
            signal.setitimer(signal.ITIMER_VIRTUAL, self.seconds),
            signal.setitimer(signal.ITIMER_PROF, 3 * self.seconds),
        )
        yield
        signal.setitimer(signal.ITIMER_VIRTUAL, 0), signal.setitimer(signal.ITIMER_PROF, 0)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if call.when == "call" or (call.when == "setup" and not report.passed):
            message = f"{call.excinfo.typename}: {call.excinfo.value}"[:1500] if call.excinfo else ""
            outcome = report.outcome
            if report.passed and not report.tilewright_launched:
                outcome = "no launch"
            elif report.failed and (message.startswith("OutOfTime") or _NO_MEMORY.search(message)):
                outcome = "too large"
            write_log(self.log, item.nodeid, outcome, message, seconds=round(call.duration, 1))
