import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl


@pytest.fixture(autouse=True)
def interpreted():
    with tw.target("cpu_sim"):
        yield


@tw.jit
def copy(source, out, read_step, write_step):
    at = tl.arange(0, 4)
    values = tl.load(source + tl.program_id(0) * read_step + at)
    tl.store(out + tl.program_id(0) * write_step + at, values)


@pytest.mark.parametrize(("step", "program", "index"), [(4, 2, 10), (-1, 1, -1)])
def test_an_access_out_of_bounds(step, program, index):
    with pytest.raises(tw.KernelFault, match=rf"load at source\[{index}\] is out of bounds") as caught:
        copy[(3,)](np.zeros(10), np.zeros(12), step, 4)
    fault = caught.value
    assert (fault.program_id, fault.index, fault.file) == ((program, 0, 0), index, __file__)
    assert fault.text.startswith("values = tl.load(")


def test_bounds_are_the_whole_storage():
    x, out = np.arange(12.0), np.zeros(12)
    copy[(3,)](x[8:9], out, -4, 4)
    assert out[8:].tolist() == [0, 1, 2, 3]


def test_two_programs_write_one_place(monkeypatch):
    with pytest.raises(tw.KernelFault, match=r"store at out\[3\] races with a store in program \(0, 0, 0\)"):
        copy[(2,)](np.arange(8.0), np.zeros(8), 4, 3)
    monkeypatch.setenv("TILEWRIGHT_RACES", "warn")
    with pytest.warns(UserWarning, match="races"):
        copy[(2,)](np.arange(8.0), np.zeros(8), 4, 3)
    monkeypatch.setenv("TILEWRIGHT_RACES", "off")
    copy[(2,)](np.arange(8.0), np.zeros(8), 4, 3)


@pytest.mark.parametrize(
    ("reader", "writer", "message"), [(0, 4, "load .* a store"), (4, 0, "store .* a load")]
)
def test_a_race_through_two_views(reader, writer, message):
    x = np.arange(12.0)
    with pytest.raises(tw.KernelFault, match=message):
        copy[(2,)](x[reader:], x[writer:], 4, 4)


def test_identical_bits_are_no_race():
    out = np.zeros(4)
    copy[(5,)](np.arange(4.0), out, 0, 0)
    assert out.tolist() == [0, 1, 2, 3]


def test_an_atomic_races_with_a_plain_load():
    @tw.jit
    def kernel(x):
        tl.atomic_add(x, tl.load(x))

    with pytest.raises(tw.KernelFault, match="races with an atomic"):
        kernel[(2,)](np.ones(1, np.int32))


def test_a_failed_assertion():
    @tw.jit
    def kernel(x):
        assert tl.load(x + tl.arange(0, 4)) > 0, "positive"

    with pytest.raises(tw.KernelFault, match="'positive' failed") as caught:
        kernel[(1,)](np.array([1, 1, 0, 1]))
    assert caught.value.index == 2


def test_a_race_under_a_lock_says_how_to_allow_it(monkeypatch):
    @tw.jit
    def count(total, lock):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total, tl.load(total) + 1)
        tl.atomic_xchg(lock, 0)

    with tw.target("cpu_sim"):
        with pytest.raises(tw.KernelFault, match="TILEWRIGHT_RACES=off"):
            count[(3,)](np.zeros(1), np.zeros(1, np.int32))
        monkeypatch.setenv("TILEWRIGHT_RACES", "off")
        count[(3,)](total := np.zeros(1), np.zeros(1, np.int32))
    assert total == 3
