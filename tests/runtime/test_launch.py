"""Each check runs on a cold kernel and then on a warm one, whose launches the native launcher takes."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as tl
from tilewright import dlpack
from tilewright.runtime.kernel import Launchable

FACTOR = tl.constexpr(2)


def scale_function(x, out, n, amount=1.0, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, FACTOR * amount * tl.load(x + at, mask=at < n), mask=at < n)


@pytest.fixture(params=["cold", "warm"])
def scale(request):
    kernel, x = tw.jit(scale_function), np.ones(8, np.float32)
    for _ in range(3 * (request.param == "warm")):
        kernel[(1,)](x, x, 8)
        kernel[(1,)](torch.ones(8), torch.ones(8), 8)
    return kernel


def test_a_warm_launch_runs_no_python(monkeypatch):
    kernel, x = tw.jit(scale_function), torch.ones(40)
    for turn in range(4):
        if turn == 3:
            monkeypatch.setattr(Launchable, "prepare", None)
        kernel[lambda given: (tw.cdiv(given["n"], given["BLOCK"]),)](
            x, out=x.numpy(), n=33 + turn, num_warps=2
        )
    assert x[32:37].tolist() == [16, 8, 4, 2, 1]


def test_bad_launches(scale):
    x, frozen = np.ones(8, np.float32), np.ones(8, np.float32)
    frozen.flags.writeable = False
    for message, call in {
        "missing a required argument: 'n'": lambda: scale[(1,)](x, x),
        "multiple values for argument 'n'": lambda: scale[(1,)](x, x, 8, n=8),
        "unexpected keyword argument 'BLOK'": lambda: scale[(1,)](x, x, 8, BLOK=8),
        "too many positional": lambda: scale[(1,)](x, x, 8, 1.0, 16, 0),
        "'x' must be an array, a number or None, not a list": lambda: scale[(1,)]([1.0], x, 8),
        "complex64 are not supported": lambda: scale[(1,)](x.astype(np.complex64), x, 8),
        "byte order": lambda: scale[(1,)](x.astype(">f4"), x, 8),
        "device 'meta'": lambda: scale[(1,)](torch.ones(8, device="meta"), torch.ones(8), 8),
        "at most 64 bits": lambda: scale[(1,)](x, x, 2**64),
        "writes through 'out', but that array is read-only": lambda: scale[(1,)](x, frozen, 8),
        r"grid must be .* not \(-1,\)": lambda: scale[(-1,)](x, x, 8),
        r"grid must be .* not \(1.0,\)": lambda: scale[(1.0,)](x, x, 8),
        r"grid must be .* not \(1, 1, 1, 1\)": lambda: scale[1, 1, 1, 1](x, x, 8),
        "launch it as": lambda: scale(x, x, 8),
        "unknown target 'gpu'": lambda: tw.target("gpu"),
    }.items():
        with pytest.raises(tw.LaunchError, match=message):
            call()
    with tw.target("cuda"), pytest.raises(tw.LaunchError, match="needs arrays on 'cuda'"):
        scale[(1,)](x, x, 8)
    scale[(1,)](frozen, x, 8)
    assert x.tolist() == [2] * 8


def test_each_class_of_argument_gets_its_variant(scale):
    for _ in range(3):
        for dtype, start, n, amount in [
            (np.float32, 0, 8, 3),
            (np.float32, 1, 1, 0.5),
            (np.int64, 0, 16, 2**40),
            (np.float64, 3, 5, True),
        ]:
            x, out = np.ones(20, dtype), np.zeros(20, dtype)
            scale[(1,)](x[start:], torch.from_numpy(out)[start:], n, amount)
            assert out.tolist() == [2 * amount * (start <= k < start + n) for k in range(20)]


def test_an_edited_global_takes_effect(scale, monkeypatch):
    x = np.ones(8, np.float32)
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(5))
    scale[(1,)](x, x, 8)
    assert x[0] == 5


def test_the_target_is_chosen_per_thread(scale, monkeypatch):
    def launch():
        return scale[(1,)](np.ones(8, np.float32), np.ones(8, np.float32), 8).runs_on

    with tw.target("cpu_sim"), ThreadPoolExecutor(1) as pool:
        assert (launch(), pool.submit(launch).result()) == ("interpreter", "hardware")
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu_sim")
    assert launch() == "interpreter"


def test_any_dlpack_exporter(scale):
    class Exporter:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = np.ones(8, np.float32)
    scale[(1,)](Exporter(x[4:]), Exporter(x[2:]), 2)
    assert x.tolist() == [1, 1, 2, 2, 1, 1, 1, 1]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="exports no versioned DLPack")
@pytest.mark.parametrize(("field", "cause"), [("lanes", "2 lanes"), ("version", "DLPack 2")])
def test_dlpack_that_we_cannot_read_is_refused(scale, field, cause):
    x = np.ones(8, np.float32)

    class Exporter:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, **options):
            capsule = x.__dlpack__(**options)
            managed = dlpack._VersionedTensor.from_address(dlpack.capsule_pointer(capsule)[1])
            if field == "lanes":
                managed.tensor.lanes = 2
            else:
                managed.version[0] = 2
            return capsule

    with pytest.raises(tw.LaunchError, match=cause):
        scale[(1,)](Exporter(), x, 2)


def test_a_handle_launches_again_on_other_arguments(scale):
    x = np.ones(40, np.float32)
    handle = scale[(1,)](x, x, 1, BLOCK=32)
    for _ in range(3):
        handle[(1,)](x[1:], x[1:], 2)
    handle[(1,)](x[3:], x[3:], 30, 1.5, 32)
    assert x.tolist() == [2, 8, 8] + [3] * 30 + [1] * 7


def test_compiling_ahead_of_time():
    kernel, x = tw.jit(scale_function), np.ones(8, np.float32)
    signature = {"x": "*fp32", "out": "*float32", "n": "i8", "amount": "fp32"}
    compiled = kernel.compile(target="cpu", signature=signature, constexprs={"BLOCK": 4})
    compiles = tw.cache_info().compiles
    for n in (8, 1, 2, 3):
        compiled[(2,)](x, x, n, 2)
    assert x.tolist() == [256, 64, 16, 4, 4, 4, 4, 4] and tw.cache_info().compiles == compiles
    assert "void body(" in compiled.source and "store" in compiled.ir and compiled.runs_on == "hardware"
    for message, args in {
        "'n' must be i8": (x, x, 300, 2),
        r"'out' must be \*fp32": (x, np.ones(8), 8, 2),
    }.items():
        with pytest.raises(tw.LaunchError, match=message):
            compiled[(1,)](*args)
    with pytest.raises(tw.CompileError, match="needs a type for out, a type for n"):
        kernel.compile("cpu", {"x": "*fp32"})


def test_sixteen_threads_compile_and_launch_at_once():
    kernel = tw.jit(scale_function)

    def work(k):
        x, block = np.zeros(50000, np.float32), 2 ** (6 + k % 4)
        for turn in range(50):
            x[:] = turn
            kernel[(tw.cdiv(50000, block),)](x, x, 50000, float(k), block)
            assert x.min() == x.max() == 2 * k * turn

    compiles = tw.cache_info().compiles
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert tw.cache_info().compiles - compiles == 4


def run_python(code):
    return subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True, timeout=120)


def test_a_forked_child_can_launch():
    run_python("""
        import os, numpy as np, tilewright as tw
        x = np.ones((512, 4096), np.float32)
        tw.ops.softmax(x)
        if not (child := os.fork()):
            os._exit(int(tw.ops.softmax(x).max() != 2**-12))
        assert os.waitpid(child, 0)[1] == 0 and tw.ops.softmax(x).max() == 2**-12
    """)


def test_importing_loads_neither_torch_nor_triton():
    run_python("""
        import sys, numpy as np, tilewright as tw
        tw.ops.softmax(np.ones(3))
        assert not {"torch", "triton", "ml_dtypes"} & set(sys.modules)
    """)


def test_a_million_launches_keep_memory_flat():
    kernel, x, y = tw.jit(scale_function), np.zeros(8, np.float32), torch.zeros(8)

    def resident_after(count):
        for n in range(count):
            kernel[lambda given: (1,)](x, y, n % 8, amount=0.5)
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * 4096, sys.getrefcount(x), sys.getrefcount(y)

    before, after = resident_after(1000), resident_after(1_000_000)
    assert after[0] - before[0] < 2**20 and after[1:] == before[1:]


SETTINGS = {"scale": 1, "shifts": [0]}
BIAS = 0


def biased(n):
    return n + BIAS


def test_what_a_kernel_reads_from_outside_may_change_in_place(monkeypatch):
    @tw.jit
    def kernel(out):
        tl.store(out, biased(SETTINGS["scale"] + SETTINGS["shifts"][0]))

    def launched():
        outs = np.zeros((3, 4), np.int32)
        for out in outs:
            kernel[(1,)](out)
        return set(outs[:, 0])

    monkeypatch.setitem(SETTINGS, "shifts", [0])
    assert launched() == {1}
    monkeypatch.setitem(SETTINGS, "scale", 2)
    assert launched() == {2}
    SETTINGS["shifts"][0] = 10
    assert launched() == {12}
    monkeypatch.setitem(globals(), "BIAS", 100)
    assert launched() == {112}
    before = tw.cache_info().compiles
    assert launched() == {112} and tw.cache_info().compiles == before


def test_slots_properties_and_array_items_are_watched():
    class Settings:
        __slots__ = ("scale",)
        half = property(lambda self: self.scale / 2)

    settings, table, out = Settings(), np.array([1, 2]), np.zeros(2)

    @tw.jit
    def kernel(out):
        tl.store(out, settings.half)
        tl.store(out + 1, table[1])

    for settings.scale, table[1] in [(2, 2), (2, 2), (2, 2), (6, 2), (6, 2), (6, 5)]:
        kernel[(1,)](out)
        assert out.tolist() == [settings.half, table[1]]


def test_tuning_leaves_no_trace_behind_a_table_of_pointers():
    @tw.autotune([tw.Config({"BLOCK": 1}), tw.Config({"BLOCK": 2})], key=[])
    @tw.jit
    def count(table: tl.const, BLOCK: tl.constexpr):
        tl.atomic_add(tl.load(table).to(tl.pointer_type(tl.float64)), 1.0)

    total = np.zeros(1)
    count[(1,)](np.array([total.ctypes.data]))
    assert total == 1
