"""Faults that once gave wrong answers. With its fix taken out of a copy of the package, each must be found."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright
from tests.fuzz.differential import Checker
from tests.fuzz.generator import generate
from tests.fuzz.modes import MODES

pytestmark = pytest.mark.sweep


def package_with(folder, file, old, new):
    shutil.copytree(Path(tilewright.__file__).parent, folder / "tilewright")
    text = (path := folder / "tilewright" / file).read_text()
    assert text.count(old) == 1, f"the fix has moved from {file}"
    path.write_text(text.replace(old, new))
    return {"PYTHONPATH": str(folder)}


FAULTS = {
    "a load is repeated after a loop's store": (
        "retiled",
        "tile from where the loop writes",
        ("onchip/retiling/splitting.py", "order.writers_in_loops_around(access.op, at)", "()"),
    ),
    "pieces of a loop's stores swap places": (
        "retiled",
        "carried tile that slides",
        ("onchip/retiling/splitting.py", "not set(loops).isdisjoint(self._ancestors(first.op))", "False"),
    ),
    "an index steps past the end of its type": (
        "amd_aie",
        "extreme loop that only counts",
        ("backends/c/loops.py", "if known in (1, -1):", "if True:"),
    ),
    "a limit overflows": (
        "ascend_npu",
        "limit that means no limit",
        (
            "backends/ascend/lowering/bounds.py",
            'holds = c.value("le", low, high)',
            'holds = c.value("lt", low, c.value("add", high, c.number(int(sides.inclusive), i64)))',
        ),
    ),
}


@pytest.mark.parametrize(("mode", "form", "edit"), FAULTS.values(), ids=FAULTS)
def test_random_kernels_find_it(mode, form, edit, tmp_path, request):
    """They are the fuzzer's usual ones. To save time, those without the form are not run."""
    if mode == "ascend_npu":
        request.getfixturevalue("simulator")
    mode, environment = MODES[mode], package_with(tmp_path, *edit) | {"FUZZ_HANG_SECONDS": "10"}
    with Checker(mode, environment) as faulty, Checker(mode) as mended:
        for seed in range(2000):
            program = generate(seed, mode.weights)
            if form in program.forms and (outcome := faulty.check(program)).kind == "differ":
                print(f"seed {seed}: {outcome.message}", flush=True)
                assert not mended.check(program).is_failure
                assert ("hang" in outcome.message) == (
                    mode.name == "amd_aie"
                )  # elsewhere, only a slow kernel
                return
    pytest.fail("no kernel differs")


WINDOWED = """
import faulthandler
import numpy as np
from tests.workloads.kernels import mix
from tilewright import DispatchPolicy, P, Tensor, workload

memory = np.zeros((64, 4, 4), np.int32)
x, ones = Tensor(memory[:60]), np.ones((4, 4), np.int32)

@workload
def loops():
    for k in range(20):
        for i in P(3):
            mix(ones, x[3 * k + i])

program = loops().dispatch(DispatchPolicy.work_steal(3)).task_graph(2).compile("cpu")
for run in range(200):
    print(run, flush=True)
    faulthandler.dump_traceback_later(20, exit=True)
    memory[:] = 0
    program.execute()
    assert (memory[:60] == 2).all() and not memory[60:].any()
"""


def test_a_window_that_is_read_twice_is_found(tmp_path):
    """A worker must be overtaken between the two reads. Random pauses make that likely on any machine."""
    function = "static word min(word a, word b) { return a < b ? a : b; }"
    pause = "rand() % 3 || nanosleep(&(struct timespec){0, 1000}, 0)"
    choice = f"({pause}, (a) < (b) ? ({pause}, (a)) : (b))"

    def run(name, definition):
        edited = package_with(tmp_path / name, "workloads/executors/scheduler.c", function, definition)
        command, root = [sys.executable, "-c", WINDOWED], Path(__file__).parents[2]
        return subprocess.run(command, env=os.environ | edited, cwd=root, capture_output=True, text=True)

    faulty = run("faulty", f"#define min(a, b) {choice}")
    print(f"run {faulty.stdout.split()[-1]}: {faulty.stderr[-200:] or faulty.returncode}", flush=True)
    assert faulty.returncode
    mended = run("mended", f"static word min(word a, word b) {{ return {choice}; }}")
    assert not mended.returncode, mended.stderr
