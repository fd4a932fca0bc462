"""`pytest --tilewright=cpu` and `--tilewright-check=ascend_npu`. Without those options it does nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from tilewright.errors import Error
from tilewright.runtime.interception import intercepting
from tilewright.runtime.kernel import CompiledKernel

_PROPERTY = "tilewright_check"  # findings travel on the test reports, so that they survive pytest-xdist


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tilewright")
    group.addoption(
        "--tilewright", choices=["cpu", "cpu_sim"], help="run Triton kernels on this target, with no GPU"
    )
    group.addoption(
        "--tilewright-check", metavar="TARGET", help="report kernels that would overflow this NPU's memory"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Starts before any conftest.py, as those often ask for a GPU while they are imported."""
    options = early_config.known_args_namespace
    target, chip = options.tilewright, options.tilewright_check
    if not target and not chip:
        return
    cleanup = contextlib.ExitStack()
    early_config.add_cleanup(cleanup.close)
    try:
        import torch

        checker = _Checker(chip) if chip else None
        cleanup.enter_context(intercepting(checker.observe if checker else None))
    except (ImportError, Error) as error:
        raise pytest.UsageError(f"tilewright: {error}") from None
    if checker:
        early_config.pluginmanager.register(checker)
    if target or not torch.cuda.is_available():
        from tilewright.testing.stand_ins import pretend_to_have_a_gpu

        patch = cleanup.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("TILEWRIGHT_TARGET", target or "cpu")
        cleanup.enter_context(pretend_to_have_a_gpu(patch))


def pytest_report_header(config: pytest.Config) -> list[str]:
    target = config.getoption("tilewright")
    return [f"tilewright: Triton kernels run on {target}, and device 'cuda' means the CPU"] if target else []


class _Checker:
    def __init__(self, name: str) -> None:
        from tilewright.memory import chip_target

        self.target = chip_target(name)
        self.seen: set[CompiledKernel] = set()
        self.pending: list[tuple[str, str]] = []  # a variant, and what is wrong with it if anything
        self.findings: dict[str, str] = {}

    def observe(self, compiled: CompiledKernel, grid: tuple[int, int, int]) -> None:
        from tilewright.onchip.planning import analyze_function

        if compiled in self.seen:
            return
        self.seen.add(compiled)
        constants = (
            f"{k}={v}" for k, v in compiled.constants.items() if k in compiled.kernel.policy.constexprs
        )
        pointers = dict.fromkeys(str(dtype) for dtype in compiled.signature.values() if dtype.is_ptr())
        variant = f"{compiled.kernel.source.loc}: {compiled.name}({', '.join([*pointers, *constants])})"
        try:
            report = analyze_function(compiled.function, self.target, False)
        except Error as error:
            return self.pending.append((variant, f"cannot be checked: {error.message}"))
        space = self.target.vector_space
        fits = report.fits if report.vendor_fits is None else report.vendor_fits
        needed = report.vendor_bytes or report.peak_bytes[space]
        problem = f"overflows: it needs {needed:,} bytes of {space}, of {report.capacity_bytes[space]:,}"
        self.pending.append((variant, "" if fits else problem))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        report.user_properties += [(_PROPERTY, finding) for finding in self.pending]
        self.pending = []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        findings: list[Any] = [finding for name, finding in report.user_properties if name == _PROPERTY]
        for variant, problem in findings:
            self.findings[variant] = self.findings.get(variant) or (
                problem and f"{problem} ({report.nodeid})"
            )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section(f"tilewright check: {self.target.name}")
        problems = {variant: problem for variant, problem in self.findings.items() if problem}
        for variant, problem in problems.items():
            terminalreporter.line(f"{variant}\n    {problem}", red=True)
        terminalreporter.line(
            f"{len(self.findings) - len(problems)} of {len(self.findings)} kernel variants fit"
        )
