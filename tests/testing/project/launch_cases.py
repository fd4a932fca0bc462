"""Tests whose kernels compile, and whose launches would go wrong on a GPU, or as their names say would not."""

import pytest
import torch
import triton
import triton.language as tl
from kernels import double

from tilewright.errors import KernelWarning

pytestmark = pytest.mark.filterwarnings("ignore")


@triton.jit
def count(out, step):
    trips = 0
    for _ in range(0, 6, step):
        trips += 1
    tl.device_assert(trips + tl.arange(0, 4) != 5, "five")
    tl.store(out, trips)


def counted(step, grid=(1,), **options):
    count[grid](out := torch.zeros(1, device="cuda"), step, **options)
    return out.item()


def test_fine():
    assert counted(2) == 3 and counted(1, debug=True) == 6 and counted(2, (70000,)) == 3
    double[(1,)](torch.ones(1, pin_memory=True), 1, BLOCK=2)
    with pytest.warns(KernelWarning, match="its step is -3"):
        counted(-3)


def test_negative_step():
    assert counted(2) == 3 and counted(-2) == 0


@pytest.mark.filterwarnings("ignore::tilewright.errors.KernelWarning")
def test_fine_by_name():
    assert counted(-2) == 0


def test_assertion():
    counted(2, debug=True)


def test_tall_grid():
    counted(2, (1, 1, 70000))


def test_another_vendors_option():
    counted(2, waves_per_eu=2)


def test_no_allocator():
    @triton.jit
    def clear(x):
        tl.make_tensor_descriptor(x, [16, 16], [16, 1], [16, 16]).store(
            [0, 0], tl.zeros((16, 16), tl.float32)
        )

    clear[(1,)](torch.ones(256, device="cuda"))


def test_on_the_host():
    count[(1,)](torch.zeros(1), 2)


def test_tuned_in_place():
    @triton.autotune([triton.Config({}, num_warps=2), triton.Config({})], key=[], reset_to_zero=["total"])
    @triton.jit
    def add(x, total, scratch):
        tl.store(scratch, 1)
        tl.store(x, tl.load(x) + tl.load(scratch))
        tl.atomic_add(total, 1)

    add[(1,)](*(arrays := [torch.ones(1, device="cuda") for _ in range(3)]))
    assert [x.item() for x in arrays] == [2, 1, 1]


def test_fine_with_launch_hooks(monkeypatch):
    seen = []
    for name in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, name, lambda metadata: seen.append(metadata.get()["name"]))
    assert counted(2) == 3 and seen == ["count"] * 2
