"""What was released keeps working, and an editor can see it. `api_pin.py` says how to add to the list."""

import enum
import inspect

import pytest

from tests import api_pin


def test_nothing_that_was_released_has_changed():
    assert {line: problem for line in api_pin.pinned() if (problem := api_pin.broken(line))} == {}


def test_every_export_is_pinned():
    missing = set(map(api_pin.name_in, api_pin.exports())) - set(map(api_pin.name_in, api_pin.pinned()))
    assert not missing, "run `python -m tests.api_pin`"


def has_docstring(value):
    # A dataclass's signature and an enum's inherited text say nothing.
    text = value.__doc__ or ""
    return (
        bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(") and text != enum.Enum.__doc__
    )


def test_every_public_name_has_a_docstring():
    values = {name: api_pin.resolve(name) for name in map(api_pin.name_in, api_pin.pinned())}
    described = (
        name for name, v in values.items() if callable(v) or isinstance(v, property) or inspect.ismodule(v)
    )
    missing = {
        name for name in described if not name.endswith("__init__") and not has_docstring(values[name])
    }
    assert missing == set()


PIN = "f(a, b=(1, 2), keyword c='x, y', keyword d=None)"
CHANGES = {
    "a, b=(1, 2), *, c='x, y', d=None": None,
    "a, b=(1, 2), e=0, *, f=1, d=None, c='x, y', **more": None,
    "a=0, b=(1, 2), c='x, y', d=None": None,
    "a, *, c='x, y', d=None": "'b' is gone",
    "z, b=(1, 2), *, c='x, y', d=None": "'a' is gone",
    "a, b=(1, 2), *, c='x, y', **d": "'d' is passed in another way",
    "a, /, b=(1, 2), *, c='x, y', d=None": "'a' is passed in another way",
    "a, *, b=(1, 2), c='x, y', d=None": "'b' is passed in another way",
    "b=(1, 2), a=0, *, c='x, y', d=None": "'a' has moved",
    "a, e=0, b=(1, 2), *, c='x, y', d=None": "'b' has moved",
    "a, b=(1, 3), *, c='x, y', d=None": "the default of 'b' has changed",
    "a, b=(1, 2), *, c='x, y', d": "the default of 'd' has changed",
    "a, b=(1, 2), *, c='x, y', d=None, e": "'e' is new and required",
}


@pytest.mark.parametrize("now", CHANGES)
def test_the_pin_allows_only_what_breaks_no_call(now):
    new = api_pin.parameters_of(eval(f"lambda {now}: None"))
    assert api_pin.broken_call(api_pin.pinned_parameters(PIN), new) == CHANGES[now]


@pytest.mark.parametrize(
    "line",
    [
        "tilewright.gone",
        "tilewright.importlib",
        "tilewright.Config.gone",
        "Kernel.gone(self)",
        "tilewright.cdiv(y, x)",
        "pto_wsp.kernel is tilewright.cdiv",
    ],
)
def test_the_pin_notices_a_broken_line(line):
    assert api_pin.broken(line)
