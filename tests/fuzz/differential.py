"""Runs a program on the interpreter and in one mode, and compares every array."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

import numpy as np

from tests.fuzz.modes import REFERENCE
from tests.fuzz.program import FLOAT8, FLOATS, load
from tests.fuzz.worker import Result, run

__all__ = ["Checker", "Outcome", "difference", "load"]

_ROOT = str(Path(__file__).parents[2])
_STALL_SECONDS = 600
_PROGRAMS_IN_ONE_PROCESS = 500  # each leaves its library loaded


@dataclass(frozen=True)
class Outcome:
    kind: str  # "agree", "differ", "invalid" if the interpreter fails, or why the run shows less
    message: str = ""

    @property
    def is_failure(self):
        return self.kind in ("differ", "invalid")


class Worker:
    """A process that runs programs in one mode. It starts when it is needed, and again after a crash."""

    def __init__(self, mode, environment):
        self.mode, self.process = mode, None
        self.environment = os.environ | {"TILEWRIGHT_VERIFY": "1", "TILEWRIGHT_RACES": "error"}
        self.environment.setdefault("TILEWRIGHT_SIMULATOR_TIMEOUT", "60")
        self.environment.setdefault("OMP_WAIT_POLICY", "passive")
        self.environment |= mode.environment() | environment
        paths = [self.environment.get("PYTHONPATH"), _ROOT]
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def _start(self):
        self.connection, theirs = Pipe()
        self.log, self.count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.fuzz.worker", str(theirs.fileno())],
                env=self.environment,
                pass_fds=[theirs.fileno()],
                stdout=self.log,
                stderr=self.log,
            )

    def run(self, program, source):
        if self.process is None:
            self._start()
        try:
            self.connection.send((program, source, self.mode))
            if not self.connection.poll(_STALL_SECONDS):
                self.close()
                return Result("failed", f"hang: no result within {_STALL_SECONDS} s")
            result = Result(**self.connection.recv())
        except (EOFError, ConnectionError):
            return Result("failed", self._cause_of_death())
        self.count += 1
        is_spoilt = result.kind == "failed" and self.mode.target in ("cuda", "triton")
        if is_spoilt or self.count == _PROGRAMS_IN_ONE_PROCESS:
            self.close()
        return result

    def _cause_of_death(self):
        code = self.process.wait()
        self.log.seek(0)
        output = self.log.read(1500).decode(errors="replace")
        self.close()
        if code == -signal.SIGPROF:
            return "hang: it used up its CPU time"
        return f"crash: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}\n{output}".strip()

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.connection.close()
            self.log.close()
            self.process = None


def _difference(array, expected, actual):
    if array.dtype in FLOATS + FLOAT8:
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        same = np.isclose(actual, expected, rtol=array.tolerance, atol=array.tolerance / 10, equal_nan=True)
    else:
        same = actual == expected
    if same.all():
        return None
    k, count = np.argmin(same), np.count_nonzero(~same)
    at = k - array.views[array.name]
    return (
        f"wrong value: {array.name}[{at}] is {actual[k]}, not {expected[k]} ({count} of {len(same)} differ)"
    )


def difference(program, mode):
    """What differs, or None. It runs in this process, where a test may have planted a fault."""
    expected, actual = (run(program, program.source(), x) for x in (REFERENCE, mode))
    outcome = _compare(program, expected, actual)
    return outcome.message if outcome.is_failure else None


def _compare(program, expected, actual):
    if expected.kind != "ran":
        return Outcome("invalid", expected.message)
    if actual.kind == "failed":
        return Outcome("differ", actual.message)
    for compared in zip(program.arrays, expected.arrays, actual.arrays):
        if message := _difference(*compared):
            return Outcome("differ", message)
    if actual.kind != "ran":
        return Outcome(actual.kind, actual.message)
    changed = (array.contents().tobytes() != x.tobytes() for array, x in zip(program.arrays, expected.arrays))
    return Outcome("agree" if any(changed) else "wrote nothing")


class Checker:
    def __init__(self, mode, environment=None, reference_source=None):
        """`reference_source` is the `src` folder of another tilewright, whose interpreter then decides."""
        self.mode, self.tested = mode, Worker(mode, environment or {})
        self.reference = Worker(REFERENCE, {"PYTHONPATH": reference_source} if reference_source else {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tested.close()
        self.reference.close()

    def check(self, program, reference_source=None):
        expected = self.reference.run(program, reference_source or program.source())
        if expected.kind != "ran":
            return Outcome("invalid", expected.message)
        actual = self.tested.run(
            program, program.source("triton" if self.mode.target == "triton" else "tilewright")
        )
        return _compare(program, expected, actual)
