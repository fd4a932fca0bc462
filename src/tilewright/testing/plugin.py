"""The options of `pytest --tilewright=cpu`. Every pytest run loads this file, so without them it does nothing."""

from __future__ import annotations

import contextlib

import pytest

from tilewright.testing.cards import CARDS, DEFAULT_CARD

_OPTIONS = ("tilewright", "tilewright_device", "tilewright_check", "tilewright_strict", "tilewright_autotune")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tilewright").addoption
    add(
        "--tilewright",
        choices=["cpu", "cpu_sim", "ascend_npu"],
        help="run Triton kernels on this target, with no GPU",
    )
    add(
        "--tilewright-device",
        choices=list(CARDS),
        help=f"what the tests take the machine for; {DEFAULT_CARD} by default",
    )
    add(
        "--tilewright-check",
        metavar="TARGET",
        help="list the launched kernels that this target would refuse: cuda, rocm, or an NPU such as ascend_npu",
    )
    add(
        "--tilewright-strict",
        action="store_true",
        help="fail the tests that launched them, or whose kernels warn",
    )
    add(
        "--tilewright-autotune",
        choices=["first", "all"],
        help="take each kernel's first configuration (the default), or run all and fail if their results differ",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Starts before any conftest.py, as those often ask for a GPU while they are imported."""
    options = early_config.known_args_namespace
    if not any(getattr(options, name, None) for name in _OPTIONS):
        return
    from tilewright.errors import Error

    cleanup = contextlib.ExitStack()
    early_config.add_cleanup(cleanup.close)
    try:
        from tilewright.testing.session import Session

        early_config.pluginmanager.register(Session(options, cleanup))
    except ImportError as error:
        raise pytest.UsageError(f"tilewright: {error}; pip install triton torch") from None
    except Error as error:
        raise pytest.UsageError(f"tilewright: {error}") from None
