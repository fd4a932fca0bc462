"""A pytest run under tilewright: what each test launched, and what is said about that at the end.

Findings travel on the test reports, so that they survive pytest-xdist. The hook wrappers are of the old style,
which pluggy 1.0 has too.
"""

from __future__ import annotations

import argparse
import contextlib
import textwrap
import warnings
import weakref
from collections.abc import Callable, Generator
from typing import Any
from unittest import mock

import pytest
import torch

from tilewright.backends.base import LaunchRecord
from tilewright.buffers import Buffer
from tilewright.errors import KernelWarning
from tilewright.notes import Note
from tilewright.runtime import trials
from tilewright.runtime.interception import intercepting
from tilewright.runtime.kernel import CompiledKernel, Launchable
from tilewright.testing.cards import CARDS, DEFAULT_CARD
from tilewright.testing.devices import is_out_of_reach
from tilewright.testing.stand_ins import pretend_to_have
from tilewright.testing.verdicts import Circumstances, Verdict, judge_for
from tilewright.workloads.program import Program

_MOST_LISTED = 50  # tests without a launch, unless the run is verbose


class Session:
    def __init__(self, options: argparse.Namespace, cleanup: contextlib.ExitStack) -> None:
        is_npu = options.tilewright_device == "npu"
        self.checked = options.tilewright_check or ("ascend_npu" if is_npu else None)
        self.is_strict = options.tilewright_strict
        self.judge = judge_for(self.checked) if self.checked else None
        self.verdicts: weakref.WeakKeyDictionary[CompiledKernel, Verdict] = weakref.WeakKeyDictionary()
        self.is_for_a_gpu = self.checked in ("cuda", "rocm")
        # Of the test that is running:
        self.has_launched = False
        self.unjudged: dict[CompiledKernel, Circumstances] = {}
        self.unreported: list[Note] = []
        # Of the whole run, each with a test that got there:
        self.findings: dict[str, dict[str, str]] = {}  # a variant's problems
        self.notes: dict[str, str] = {}  # where Triton on a GPU would do something else
        self.idle_tests: list[str] = []
        self.passed = 0
        choice: Any = options.tilewright_autotune or "first"
        cleanup.enter_context(intercepting(self._observe if self.judge else None))
        note = self.unreported.append if self.is_for_a_gpu else None
        cleanup.enter_context(trials.tuning_by(trials.Policy(choice, self._is_passed_over, note)))
        self._watch_launches(cleanup)
        self.header = []
        if options.tilewright or options.tilewright_device or not torch.cuda.is_available():
            target, card = options.tilewright or "cpu", options.tilewright_device or DEFAULT_CARD
            cleanup.enter_context(pretend_to_have(CARDS[card], target, fills_empty=choice == "all"))
            device = "'npu'" if is_npu else f"'cuda' ({card})"
            self.header = [f"tilewright: Triton kernels run on {target}, and device {device} means the CPU"]

    def _watch_launches(self, cleanup: contextlib.ExitStack) -> None:
        with_grid = Launchable.__getitem__

        def watched(launchable: Launchable, grid: Any) -> Callable[..., Any]:
            launcher = with_grid(launchable, grid)

            def launch(*args: Any, **kwargs: Any) -> Any:
                self.has_launched = True
                if isinstance(compiled := launcher(*args, **kwargs), CompiledKernel):
                    self._compiled(compiled)
                return compiled

            return launch

        def noting(method: Callable[..., Any]) -> Callable[..., Any]:
            def noted(*args: Any, **kwargs: Any) -> Any:
                self.has_launched = True
                return method(*args, **kwargs)

            return noted

        cleanup.enter_context(mock.patch.object(Launchable, "__getitem__", watched))
        for holder, name in ((LaunchRecord, "run"), (Program, "execute")):
            cleanup.enter_context(mock.patch.object(holder, name, noting(getattr(holder, name))))

    def _compiled(self, compiled: CompiledKernel) -> None:
        if self.judge:
            self.unjudged.setdefault(compiled, Circumstances())

    def _observe(self, compiled: CompiledKernel, record: LaunchRecord, is_warmup: bool) -> None:
        self._compiled(compiled)
        if is_warmup or 0 in record.grid or not self.is_for_a_gpu:
            return
        self.unjudged[compiled] = self.unjudged[compiled].including(record.grid)
        for name, argument in zip(compiled.signature, record.arguments):
            if isinstance(argument, Buffer) and argument.address and is_out_of_reach(argument.owner):
                problem = f"a GPU could not reach '{name}' of {compiled.name}, which is in the host's memory"
                self.unreported += {Note(problem, compiled.kernel.source.loc)} - set(self.unreported)

    def _verdict(self, compiled: CompiledKernel) -> Verdict:
        assert self.judge
        if compiled not in self.verdicts:
            self.verdicts[compiled] = self.judge(compiled)
        return self.verdicts[compiled]

    def _is_passed_over(self, compiled: CompiledKernel) -> bool:
        if self.judge and self._verdict(compiled).is_passed_over:
            return True
        self._compiled(compiled)
        return False

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        """Inside pytest's own filters, since only one that names KernelWarning should outweigh `strict`."""
        if self.is_strict:
            own = [entry for entry in warnings.filters if entry[2] is KernelWarning and entry[0] != "error"]
            warnings.simplefilter("error", KernelWarning)
            warnings.filters[:0] = own  # type: ignore[index]
        yield

    def pytest_report_header(self) -> list[str]:
        return self.header

    def pytest_runtest_logstart(self) -> None:
        self.has_launched = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        launched, self.unjudged = self.unjudged, {}
        verdicts = [
            (_describe(compiled), circumstances.amend(self._verdict(compiled), str(self.checked)))
            for compiled, circumstances in launched.items()
        ]
        report.tilewright_findings = [(variant, verdict.problem) for variant, verdict in verdicts]
        report.tilewright_launched = self.has_launched
        if self.is_for_a_gpu:
            notes = [*self.unreported, *(note for compiled in launched for note in compiled.unlike_triton)]
            report.tilewright_notes = list(map(str, notes))
            self.unreported.clear()
        refusals = [_entry(variant, verdict.problem) for variant, verdict in verdicts if verdict.is_refusal]
        if self.is_strict and refusals and report.passed:
            report.outcome = "failed"
            report.longrepr = "\n".join([f"{self.checked} would refuse what this test launched:", *refusals])

    def pytest_runtest_logreport(self, report: Any) -> None:
        for variant, problem in getattr(report, "tilewright_findings", ()):
            problems = self.findings.setdefault(variant, {})
            if problem:
                problems.setdefault(problem, report.nodeid)
        for note in getattr(report, "tilewright_notes", ()):
            self.notes.setdefault(note, report.nodeid)
        if report.when == "call" and report.passed:
            self.passed += 1
            self.idle_tests += [] if getattr(report, "tilewright_launched", True) else [report.nodeid]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.idle_tests:
            terminalreporter.section("tilewright: tests that launched no kernel")
            listed = self.idle_tests if terminalreporter.verbosity > 0 else self.idle_tests[:_MOST_LISTED]
            for test in listed:
                terminalreporter.line(test, yellow=True)
            rest = "; -v lists them all" * (len(listed) < len(self.idle_tests))
            terminalreporter.line(
                f"{len(self.idle_tests)} of {self.passed} tests passed with no kernel launched{rest}"
            )
        if self.checked:
            terminalreporter.section(f"tilewright check: {self.checked}")
            problems = {variant: found for variant, found in self.findings.items() if found}
            for variant, found in problems.items():
                for problem, test in found.items():
                    terminalreporter.line(_entry(variant, f"{problem} ({test})"), red=True)
            for note, test in self.notes.items():
                terminalreporter.line(f"warning: {note} ({test})", yellow=True)
            verb = "compile" if self.is_for_a_gpu else "fit"
            terminalreporter.line(
                f"{len(self.findings) - len(problems)} of {len(self.findings)} kernel variants {verb}"
            )


def _describe(compiled: CompiledKernel) -> str:
    constants = (f"{k}={v}" for k, v in compiled.constants.items() if k in compiled.kernel.policy.constexprs)
    pointers = dict.fromkeys(str(dtype) for dtype in compiled.signature.values() if dtype.is_ptr())
    options = (f"{k}={compiled.options[k]}" for k in ("num_warps", "num_stages") if k in compiled.options)
    traits = ", ".join(dict.fromkeys([*pointers, *constants, *options]))
    return f"{compiled.kernel.source.loc}: {compiled.name}({traits})"


def _entry(variant: str, problem: str) -> str:
    return f"{variant}\n{textwrap.indent(problem, '    ')}"
