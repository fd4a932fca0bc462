"""Threads, signals and debuggers."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.backends.cpu import threads


@tw.jit
def busy(done, turns):
    x = 1.0
    for _ in range(turns):
        x = x * 0.5 + 1
    tl.store(done + tl.program_id(0) * 64 + tl.arange(0, 64), x)


@pytest.fixture
def alarm():
    """Calls a handler on the main thread, as SIGINT does, a little later."""

    def set_for(handler):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    previous = signal.getsignal(signal.SIGALRM)
    yield set_for
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("way", ["first launch", "warm launch", "workload"])
def test_ctrl_c_stops_a_grid_between_programs(alarm, way):
    kernel, done = tw.jit(busy.fn), np.zeros((20_000, 64), np.float32)
    launch = lambda: kernel[(len(done),)](done, 3_000_000)  # noqa: E731
    kernel.warmup(done, 3_000_000, grid=(1,))
    if way == "warm launch":
        kernel[(1,)](done, 16), kernel[(1,)](done, 16)
    elif way == "workload":
        launch = tw.workload(launch)().compile().execute
    alarm(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        launch()
    assert 0 < done.all(1).sum() == done.any(1).sum() < len(done) / 2


def test_a_handler_that_returns_lets_the_grid_finish(alarm):
    done, seen, other = np.zeros((200, 64), np.float32), [], np.zeros((2, 64), np.float32)
    busy[(1,)](done, 16)
    alarm(lambda *_: (seen.append(done.all()), busy[(2,)](other, 16)))
    busy[(len(done),)](done, 3_000_000)
    assert seen == [False] and done.all() and other.all()


def test_a_grid_that_turns_out_long_runs_each_program_once():
    @tw.jit
    def count(x, turns):
        total = 1.0
        for _ in range(turns):
            total = total * 0.5 + 0.5
        tl.store(x + tl.program_id(0), tl.load(x + tl.program_id(0)) + total)

    x, lengths = np.zeros(37, np.float32), [2, 50_000, 50_000, 2, 2, 300, 50_000]
    for turns in lengths:
        count[(len(x),)](x, turns)
    assert (x == len(lengths)).all()


def test_rows_and_scalars_updated_atomically_from_many_threads():
    @tw.jit
    def add(out, ids):
        i = tl.arange(0, 2048)
        tl.atomic_add(out + i, 1.0)
        tl.atomic_add(out + tl.load(ids + i), 1.0)
        tl.atomic_add(out + tl.program_id(0), 1.0)

    out, ids = np.zeros(2048, np.float32), np.random.default_rng(0).permutation(2048)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add[(2048,)](out, ids), range(8)))
    assert (out == 8 * (2 * 2048 + 1)).all()


def test_torchs_thread_count_holds_on_a_new_thread():
    torch, counts = pytest.importorskip("torch"), []
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        thread = threading.Thread(target=lambda: counts.append(threads.thread_count()))
        thread.start(), thread.join()
    finally:
        torch.set_num_threads(before)
    assert counts == [1]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "800000 100000"}, [8, 3]),
        (
            "4:memory:/a\n3:cpu,cpuacct:/hidden",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [1],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_quota_is_read(tmp_path, groups, files, expected):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(threads.cpu_quotas(tmp_path)) == expected


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs binutils")
def test_a_debugger_finds_the_kernels_own_lines(tmp_path):
    script = tmp_path / 'we"ird näme.py'
    script.write_text(
        "import tilewright as tw, tilewright.language as tl\n"
        "@tw.jit\n"
        "def kernel(x):\n"
        "    total = tl.sum(tl.exp(tl.load(x + tl.arange(0, 256))))\n"
        "    tl.store(x + tl.arange(0, 256), total)\n"
        "kernel.compile('cpu', {'x': '*fp32'})\n"
    )
    subprocess.run(
        [sys.executable, script], env=os.environ | {"TILEWRIGHT_CACHE_DIR": str(tmp_path)}, check=True
    )
    command = ["readelf", "--wide", "--debug-dump=decodedline", *tmp_path.glob("code/*.so")]
    rows = subprocess.check_output(command, text=True, errors="replace").splitlines()
    lines = {row.split("me.py")[1].split()[0] for row in rows if "me.py " in row}
    assert {"4", "5"} <= lines <= {"2", "3", "4", "5", "-"}
