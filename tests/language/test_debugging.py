"""What `cpu_sim` shows of a running kernel: printed values, breakpoints, warnings and the bounds of views."""

import io
import pdb
import sys
import warnings

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright.errors import KernelWarning


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with tw.target("cpu_sim"):
        yield


@tw.jit
def chatty(p, N: tl.constexpr):
    row = tl.program_id(0)
    x = tl.load(p + row * N + tl.arange(0, N))
    print(row, x)
    label = f"row {row:02d} of {{{N}}}"
    print(label + ":", f"{x:.1f}", (row, "a"), x.dtype, x.shape, sep="|", end="!\n")
    tl.device_print("bits", row + 254, hex=True)
    assert tl.sum(x) < 9, f"the sum is {tl.sum(x)}"


def test_print_and_f_strings_see_run_time_values(capsys):
    with pytest.raises(tw.KernelFault, match=r"the sum is 9\.0"):
        chatty[(3,)](torch.arange(6, dtype=torch.bfloat16), 2)
    assert capsys.readouterr().out.splitlines()[3:6] == [
        *("1 [2. 3.]", "row 01 of {2}:|[2.0 3.0]|(1, 'a')|bf16|(2,)!", "pid (1, 0, 0) bits 0x000000ff")
    ]


def test_the_older_ways_to_format(capsys):
    @tw.jit
    def kernel(n, MODE: tl.constexpr):
        print("%03d%% %s %s" % (n, n / 2, MODE), "{1} {x:>3} {0!r}".format(MODE, n, x=n), str(n) + repr(MODE))  # noqa: UP031, UP032
        tl.static_assert(isinstance(MODE, str) and "%s-%d" % (tl.int8, 1) == "int8-1")  # noqa: UP031

    kernel[(1,)](7, "a")
    assert capsys.readouterr().out == "007% 3.5 a 7   7 'a' 7'a'\n"


def test_other_targets_print_the_values_after_the_text(capfd):
    with tw.target("cpu"):
        chatty[(1,)](np.array([1.5, 2], np.float32), 2)
    printed = capfd.readouterr().out
    assert "{} {} 0 1.5 2" in printed and "bits 0x000000fe" in printed


@tw.jit
def stopping(p, n, STEP: tl.constexpr):
    x = tl.load(p + tl.arange(0, 4))
    for i in range(n):
        if i == 1:
            breakpoint()
        y = x * STEP
        x += y
    tl.store(p + tl.arange(0, 4), x)


def test_a_breakpoint_has_the_kernels_frame(monkeypatch):
    stops = []

    def hook():
        frame = sys._getframe(1)
        stops.append((frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno, dict(frame.f_locals)))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    stopping[(1,)](x := np.arange(4, dtype=np.int32), 3, 2)
    ((file, function, line, variables),) = stops
    assert (file, function, line) == (__file__, "stopping", stopping.fn.__code__.co_firstlineno + 5)
    assert variables.keys() == {"p", "n", "STEP", "x", "i"} and variables["x"].tolist() == [0, 3, 6, 9]
    with tw.target("cpu"):
        stopping[(1,)](x, 3, 2)
    assert len(stops) == 1 and x[1] == 3**6


def test_pdb_steps_through_the_kernel(monkeypatch):
    shown = io.StringIO()
    debugger = pdb.Pdb(
        stdin=io.StringIO("p i, x\nn\nn\np y.sum()\nn\np i\nc\n"), stdout=shown, nosigint=True, readrc=False
    )
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    stopping[(1,)](np.arange(4, dtype=np.int32), 3, 2)
    lines = [line.removeprefix("(Pdb) ") for line in shown.getvalue().splitlines()]
    assert [line[3:] for line in lines if line.startswith("-> ")] == [
        "breakpoint()",
        "y = x * STEP",
        "x += y",
        "if i == 1:",
    ]
    assert "[0, 3, 6, 9]" in lines[2] and any("36" in line for line in lines) and "2" in lines[-2]


@tw.jit
def counted(out, step):
    for _ in range(9, 0, step):
        tl.atomic_add(out, 1)


def test_a_negative_run_time_step_warns_once_a_launch():
    out = np.zeros(1, np.int32)
    for _ in range(2):
        with pytest.warns(KernelWarning, match="no iteration: its step is -2") as caught:
            counted[(3,)](out, -2)
        assert [(w.filename, w.lineno) for w in caught] == [
            (__file__, counted.fn.__code__.co_firstlineno + 2)
        ]
    with warnings.catch_warnings(action="error"):
        counted[(1,)](out, 2)
    assert out[0] == 0


def test_another_target_can_be_asked_about_what_ran_here():
    compiled = counted[(1,)](np.zeros(1, np.int32), 2)
    names = [{op.name for op in f.walk()} for f in (compiled.function, compiled.function_for("ascend_npu"))]
    assert names[0] - names[1] >= {"warn"}


@tw.jit
def copied(source: tl.const, result, BACK: tl.constexpr):
    to = source + 1 if BACK else result
    tl.store(to, tl.load(source))


@pytest.mark.parametrize("name", ["cpu_sim", "cpu"])
def test_a_store_through_const_warns_at_each_launch(name):
    x = np.arange(2.0)
    with tw.target(name):
        with warnings.catch_warnings(action="error"):
            copied[(1,)](x, x, False)
        for _ in range(3):
            with pytest.warns(KernelWarning, match="store writes through 'source', which is a tl.const"):
                compiled = copied[(1,)](x, x, True)
    assert "tl.store(to" in compiled.notes[0]


@tw.jit
def peek(p, at):
    tl.store(p + at, tl.load(p + at))


STORAGE = np.zeros((6, 10), np.float32)
VIEWS = {
    "rows": STORAGE[2:4],
    "a block": STORAGE[1:4, 2:7],
    "backwards": STORAGE[::-2, 8:1:-3].T,
    "overlapping": np.lib.stride_tricks.as_strided(STORAGE[1:], (3, 4, 2), (28, 12, 0)),
    "torch": torch.from_numpy(STORAGE)[1::2, :3],
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_bounds_of_a_view(monkeypatch, name):
    view = VIEWS[name]
    STORAGE.flat = np.arange(STORAGE.size)
    members, first = set(np.asarray(view).flat), int(np.asarray(view).flat[0])
    peek[(1,)](view, -first)
    monkeypatch.setenv("TILEWRIGHT_BOUNDS", "view")
    for position in range(STORAGE.size):
        if position in members:
            peek[(1,)](view, position - first)
        else:
            with pytest.raises(tw.KernelFault, match="out of bounds of its view") as caught:
                peek[(1,)](view, position - first)
            assert caught.value.index == position - first


def test_a_mistyped_choice_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BOUNDS", "views")
    with pytest.raises(tw.LaunchError, match="must be storage or view, not 'views'"):
        peek[(1,)](STORAGE, 0)
