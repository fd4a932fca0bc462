"""What is compiled for sm_90, what the notes say of it, and that it is right on the GPU."""

import re

import pytest
import torch

pytest.importorskip("triton")

import tilewright as tw
import tilewright.language as tl
from benchmarks import product_kernels as kernels
from tests.backends.gpu.hopper import loops
from tests.backends.gpu.hopper.test_schedule import MAKE, SMALL, WORK, built_matmul
from tests.backends.gpu.test_emitted import SIGNATURE, compile_launch, scale
from tilewright.backends.gpu import choice
from tilewright.runtime.compiler import compile_function
from tilewright.runtime.kernel import Launchable
from tilewright.tolerances import assert_close

TMA = "cp.async.bulk.tensor"
with_gluon = pytest.mark.skipif(bool(reason := choice.why_never_specialized("sm_90")), reason=str(reason))
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs an sm_90 GPU"
)


def built(work, settings, vendor="cuda"):
    return compile_launch(vendor, tw.jit(work.kernel), work.bind(settings)[1], settings)


def said(executable):
    return "\n".join(map(str, executable.notes))


@with_gluon
@pytest.mark.parametrize("name", ["wrapped rows", "block scales", "gathered rows", "two loops"])
def test_is_specialised(name):
    make, settings = WORK[name]
    executable = built(make(), settings)
    assert executable.notes == []
    assert all(word in executable.binary.asm["ptx"] for word in (TMA, "wgmma.mma_async", "setmaxnreg"))


@with_gluon
def test_needs_no_knowledge_of_alignment():
    signature = dict.fromkeys("abc", "*fp16") | dict.fromkeys("MNK", "i32")
    assert "warp_specialize" in tw.jit(kernels.block_pointer_matmul).compile("cuda", signature, SMALL).source


@with_gluon
def test_a_fetch_keeps_the_eviction_policy_of_its_load():
    from triton import knobs

    @tw.jit
    def product(a, b, c, K):
        i, total = tl.arange(0, 64), tl.zeros([64, 64], tl.float32)
        for k in range(0, K, 64):
            x = tl.load(a + i[:, None] * K + k + i[None, :])
            total += tl.dot(x, tl.load(b + (k + i[:, None]) * 64 + i[None, :], eviction_policy="evict_last"))
        tl.store(c + i[:, None] * 64 + i[None, :], total, eviction_policy="evict_first")

    compiled = product.compile("cuda", dict.fromkeys("abc", "*fp16") | {"K": "i32"}, {})
    fetches = [line for line in compiled.asm["ptx"].splitlines() if f"{TMA}.4d.shared" in line]
    assert {"L2::evict_last" in line and "L2::cache_hint" in line for line in fetches} == {True, False}
    assert ["tl.store" in note for note in compiled.notes] == [True]
    assert knobs.runtime.add_stages_inspection_hook is None


def test_specialize_false_compiles_plain_triton():
    executable = built(MAKE.block_pointers(128, 64, 64), SMALL | {"specialize": False})
    assert "gluon" not in executable.source and TMA not in executable.binary.asm["ptx"]
    assert executable.notes == []


def test_a_parameter_named_specialize_is_the_kernel_s():
    @tw.jit
    def mark(x, specialize):
        tl.store(x, specialize)

    x = torch.zeros(1, dtype=torch.int32)
    mark[(1,)](x, specialize=7)
    assert x.item() == 7


def test_descriptors_reach_triton_as_descriptors():
    for executable in (
        built(MAKE.descriptor_sum(64, 64), {"BM": 32, "BN": 64}),
        built(MAKE.descriptors(128, 64, 64), SMALL | {"specialize": False}),
    ):
        assert "tl.load" not in executable.source and len(executable.program.maps) == 3


def test_another_triton_gets_tma_but_no_gluon(monkeypatch):
    monkeypatch.setattr(choice, "GLUON_RELEASE", "2.0")
    executable = built(MAKE.block_pointers(128, 64, 64), SMALL)
    assert "gluon" not in executable.source and TMA in executable.binary.asm["ptx"]
    assert "needs Triton 2.0" in said(executable)


@with_gluon
def test_the_notes_say_why_and_where():
    small = built(MAKE.block_pointers(64, 64, 64), {"BM": 32, "BN": 32, "BK": 32})
    assert "fewer than 64 rows" in said(small) and "total += tl.dot(x" in said(small)
    assert "is for sm_90, not gfx950" in said(built(MAKE.block_pointers(128, 64, 64), SMALL, "rocm"))
    assert "no dot" in scale.compile("cuda", SIGNATURE, {"BLOCK": 64}).notes[0]


@with_gluon
def test_num_stages_sets_the_ring():
    for stages in (2, 5):
        plan = built(
            MAKE.block_pointers(128, 64, 64), SMALL | {"BK": 64, "num_stages": stages}
        ).program.schedule.plan
        assert {tile.copies for tile in plan.tiles.values()} == {stages}


@with_gluon
@pytest.mark.parametrize(
    ("hint", "stages"), [(lambda b: b.pipeline("k", 3), 3), (lambda b: b.double_buffer("A", 4), 4)]
)
def test_a_builder_s_hints_set_the_ring(hint, stages):
    compiled = compile_function(built_matmul(hint).lower(), "cuda", {})
    assert compiled.notes == []
    assert {tile.copies for tile in compiled.program.schedule.plan.tiles.values()} == {stages}


def plain(seed):
    case = loops.generate(seed)
    given = list(case.bound("cpu")[0].values())
    return compile_launch(
        "cuda", case.kernel(), given, {"specialize": False, "num_stages": 1, "num_warps": 8}
    )


def test_products_avoid_the_faults_of_ptxas():
    scaled_queries, loaded_queries = plain(2278).binary, plain(2214).binary
    assert "%smid" in scaled_queries.asm["ptx"] and "%smid" not in loaded_queries.asm["ptx"]
    written = set()
    for instruction, result, operands in re.findall(r"(\S+) UR(\d+), (.*);", loaded_queries.asm["sass"]):
        assert instruction != "UIADD3" or set(map(int, re.findall(r"UR(\d+)", operands))) <= written
        written |= {int(result), int(result) + instruction.endswith(".64")}
    assert written


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("seed", [2214, 2278, 2304, 2332, 2434, 2440, 2241])
def test_loops_that_ptxas_or_triton_got_wrong(seed):
    assert loops.run_on_gpu(seed) == "specialised"


def test_nvidia_s_options_reach_triton():
    options = {"launch_cooperative_grid": True, "enable_reflect_ftz": False, "launch_pdl": True}
    metadata = scale.compile("cuda", SIGNATURE, {"BLOCK": 64}, **options).executable.binary.metadata
    assert {name: getattr(metadata, name) for name in options} == options
    assert "launch_pdl" not in scale.compile("rocm", SIGNATURE, {"BLOCK": 64}, **options).source


@tw.jit
def increment(x, BLOCK: tl.constexpr):
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    places = x + (tl.program_id(0) + 1) % tl.num_programs(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(places, tl.load(places) + 1)


def test_a_dependent_launch_keeps_its_wait():
    ptx = increment.compile("cuda", {"x": "*i32"}, {"BLOCK": 64}).executable.binary.asm["ptx"]
    assert (
        ptx.index("griddepcontrol.launch_dependents")
        < ptx.index("griddepcontrol.wait")
        < ptx.index("ld.global")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["launch_pdl", "launch_cooperative_grid"])
def test_launches_with_attributes_run_in_order(option):
    x = torch.zeros(64 * 1024, dtype=torch.int32, device="cuda")
    for _ in range(200):
        increment[(64,)](x, 1024, **{option: True})
    assert (x == 200).all()


@on_hopper
@pytest.mark.gpu
def test_strides_that_tma_cannot_take_get_the_plain_variant():
    kernel, maker = tw.jit(kernels.wrapped_matmul), kernels.Maker("cuda")
    for k in (200, 100, 100, 200, 333):  # the same class of argument
        work = maker.wrapped(300, 136, k)
        work.launcher(kernel, SMALL)()
        a, b = work.bind(SMALL)[1][:2]
        assert_close(work.out, (a.float() @ b.float()).bfloat16())


@on_hopper
@pytest.mark.gpu
def test_a_descriptor_store_ends_at_its_last_element():
    from triton.tools.tensor_descriptor import TensorDescriptor

    kernel = tw.jit(kernels.descriptor_add)
    for columns in (24, 13):  # TMA itself would go on to a multiple of 16 bytes
        x, out = (torch.full((16, 64), n, dtype=torch.bfloat16, device="cuda") for n in (1, 0))
        kernel[(1, 1)](*(TensorDescriptor.from_tensor(t[:, :columns], [16, 64]) for t in (x, x, out)), 16, 64)
        assert out.sum().item() == 2 * 16 * columns


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_warm_launch_with_descriptors_stays_native(device, monkeypatch):
    kernel, maker = tw.jit(kernels.descriptor_add), kernels.Maker(device)
    for settings in ({"BM": 16, "BN": 64}, {"BM": 32, "BN": 32}):
        for _ in range(3):
            maker.descriptor_sum(40, 80).launcher(kernel, settings)()
        work = maker.descriptor_sum(72, 96)
        with monkeypatch.context() as patch:
            patch.delattr(Launchable, "prepare")
            work.launcher(kernel, settings)()
        x, y, out = (descriptor.base for descriptor in work.bind(settings)[1])
        assert torch.equal(out, x + y)


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(10, 500, 10))]
)
def test_random_loops_agree_with_the_plain_path(first):
    assert "specialised" in [loops.run_on_gpu(seed) for seed in range(first, first + 10)]
