"""Warp-specialised schedules, rehearsed on the host: they give cpu_sim's results, and planted faults are found."""

import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import tilewright as tw
import tilewright.language as tl
from benchmarks import product_kernels as kernels
from tests.backends.gpu.hopper import loops, rehearsal
from tests.ops.attention_cases import make_case, reference
from tilewright.ops.attention import paged, tilings
from tilewright.runtime.context import recording
from tilewright.targets import TARGETS
from tilewright.tolerances import assert_close

MAKE = kernels.Maker("cpu", units=2)
SMALL, ATTENTION = {"BM": 128, "BN": 64, "BK": 32}, {"BM": 128, "BN": 32}
WORK = {
    "wrapped rows": (lambda: MAKE.wrapped(300, 136, 200), SMALL),
    "an epilogue": (lambda: MAKE.with_silu(130, 80, 208), SMALL),
    "block pointers": (lambda: MAKE.block_pointers(300, 80, 208), SMALL | {"BM": 256}),
    "block scales": (lambda: MAKE.block_scaled(130, 144, 384), SMALL | {"BK": 128}),
    "int8 weights": (lambda: MAKE.int8_weights(100, 144, 208), SMALL),
    "gathered rows": (lambda: MAKE.experts(100, 80, 208, experts=3), SMALL),
    "descriptors": (lambda: MAKE.descriptors(304, 80, 208), SMALL),
    "attention": (lambda: MAKE.attention(kernels.pointer_attention, 2, 300, 32), ATTENTION),
    "two loops": (lambda: MAKE.attention(kernels.block_pointer_attention, 2, 256, 32), ATTENTION),
}


@pytest.fixture(autouse=True)
def rehearsed(monkeypatch):
    monkeypatch.setitem(TARGETS, "rehearsed", rehearsal.TARGET)


def bound(work, settings):
    grid, arguments = work.bind(settings)
    with tw.target("rehearsed"):
        return tw.jit(work.kernel).bind(grid, *arguments, **settings)


def check(work, settings, turns=1):
    with tw.target("cpu_sim"):
        work.launcher(tw.jit(work.kernel), settings)()
    expected, record = work.out.clone(), bound(work, settings)
    for seed in range(turns):
        work.out.fill_(torch.nan)
        assert rehearsal.rehearse(
            record.executable.schedule, record.grid, record.arguments, random.Random(seed)
        )
        assert_close(work.out, expected)


@pytest.mark.parametrize("name", WORK)
def test_gives_cpu_sim_s_results(name):
    make, settings = WORK[name]
    check(make(), settings)


@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("iterations", [0, 1, 7])
def test_any_number_of_iterations_in_any_interleaving(iterations, stages):
    work = MAKE.wrapped(256, 128, 448)
    grid, arguments = work.bind(SMALL)
    arguments[work.kernel.arg_names.index("K")] = 64 * iterations
    check(replace(work, bind=lambda _: (grid, arguments)), SMALL | {"BK": 64, "num_stages": stages}, 3)


@pytest.mark.parametrize("group", [32, 96])
def test_a_tile_s_columns_may_have_one_scale_or_several(group):
    work = MAKE.block_scaled(130, 200, 384)
    grid, arguments = work.bind(SMALL)
    arguments[2:4], arguments[-2:] = torch.rand(2, 130, 12), (group, 12)
    check(replace(work, bind=lambda _: (grid, arguments)), SMALL, 2)


def built_matmul(hint):
    half, builder = tw.DType.F16, tw.NPUFunctionBuilder("product")
    builder.tile("a", 64, 64, half).tile("b", 64, 64, half).tile("c", 64, 64, tw.DType.F32)
    builder.memref("A", half).memref("B", half).memref("C", tw.DType.F32).scalar("n", tw.DType.I32)
    builder.for_loop("k", 0, "n", 64).load("a", "A", col="k", async_=True, tag="in")
    builder.load("b", "B", row="k", async_=True, tag="in").wait("in").matmul("c", "a", "b", acc="c")
    return hint(builder.end_for().store("c", "C")).build()


def test_a_builder_s_asynchronous_loads_are_staged():
    a, b, c = torch.randn(64, 320).half(), torch.randn(320, 64).half(), torch.empty(64, 64)
    built_matmul(lambda builder: builder.pipeline("k", 2)).compile("rehearsed")(A=a, B=b, C=c, n=320)
    assert_close(c, a.float() @ b.float())


def test_a_launch_with_a_stride_that_tma_cannot_take_is_declined():
    record = bound(MAKE.wrapped(128, 64, 100), SMALL)
    assert not rehearsal.rehearse(record.executable.schedule, record.grid, record.arguments, random.Random(0))


def ops_named(function, name, barrier):
    blocks = [function.body, *(region for op in function.walk() for region in op.regions)]
    found = [
        (b, op) for b in blocks for op in b.ops if op.name == name and barrier in op.attrs["barrier"].name
    ]
    assert found
    return found


def never_release(schedule):
    for block, op in ops_named(schedule.consumers[0], "barrier.arrive", "empty"):
        block.ops.remove(op)


def never_wait_for_data(schedule):
    for block, op in ops_named(schedule.consumers[0], "barrier.wait", "full"):
        block.ops.remove(op)


def never_wait_for_room(schedule):
    for block, op in ops_named(schedule.producers[-1], "barrier.wait", "empty"):
        block.ops.remove(op)


def release_too_soon(schedule):
    for op in schedule.consumers[0].walk():
        if op.name == "mma.wait" and op.attrs["pending"]:
            op.attrs["pending"] += 1


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (never_release, "deadlock"),
        (never_wait_for_data, "read too early"),
        (never_wait_for_room, "more arrivals|overwritten"),
        (release_too_soon, "overwritten"),
    ],
)
def test_a_planted_fault_is_found(plant, found):
    record = bound(MAKE.block_pointers(128, 64, 512), SMALL | {"BK": 64, "num_stages": 2})
    plant(record.executable.schedule)
    with pytest.raises(rehearsal.Hazard, match=found):
        for seed in range(5):
            rehearsal.rehearse(record.executable.schedule, record.grid, record.arguments, random.Random(seed))


def rehearse_attention(monkeypatch, case, change=lambda tilings: tilings, units=2, window=None, **options):
    """Two runs of one plan, on the tilings of an H100, with every specialised kernel rehearsed."""
    (tokens, heads, k_size), (_, page, kv_heads, v_size) = case.q.shape, case.v_cache.shape
    shape = (heads // kv_heads, k_size, v_size)
    chosen = change(tilings.for_hopper(tilings.for_gpu(*shape, 2, 227 << 10), *shape))
    monkeypatch.setattr(paged, "tilings_for", lambda *_: chosen)
    attention = tw.ops.PagedAttention(
        *(heads, kv_heads, k_size, page, torch.bfloat16, "cpu"),
        **{"max_batch": 3, "max_tokens": tokens + 3, "num_cus": units, "v_head_dim": v_size},
        batch_invariant=chosen.small_item == 0,
    )
    attention.plan(*case.batch, window=window)

    def launch(kernel, grid, args, kwargs):
        with tw.target("rehearsed" if kwargs.get("specialize") else "cpu"):
            record = kernel.prepare(grid, args, kwargs)[1]
        record.run()
        assert not getattr(record.executable, "declined", 0)

    with recording(launch):
        outputs = [attention.run(*case.layer, **options) for _ in range(2)]
    for out in outputs:
        assert_close(out, reference(case, window=window, **options)[0].to(out.dtype), slack=2)


@pytest.mark.parametrize(("page", "window", "units"), [(16, None, 2), (16, 70, 30), (2, 9, 2)])
def test_paged_prefill_keeps_unused_slots_out(page, window, units, monkeypatch):
    case = make_case([(150, 150), (40, 300), (1, 77)], heads=(8, 2), page=page, dtype=torch.bfloat16)
    rehearse_attention(monkeypatch, case, lambda tilings: replace(tilings, small_item=2), units, window)


def test_a_tree_mask_is_read_beside_the_products(monkeypatch):
    case = make_case([(20, 270), (7, 30)], heads=(8, 2), page=16, dtype=torch.bfloat16)
    rehearse_attention(monkeypatch, case, tree_mask=torch.rand(27, 20) < 0.5)


@pytest.mark.parametrize("units", [1, 3])
@pytest.mark.sweep
def test_segments_are_folded_by_one_program_or_by_the_merge(units, monkeypatch):
    monkeypatch.setattr(tilings, "_SEGMENT_KEYS", 256)
    case = make_case([(1, 2100), (20, 520), (2, 0)], heads=(8, 2), page=16, dtype=torch.bfloat16)
    rehearse_attention(monkeypatch, case, lambda chosen: tilings.invariant(chosen, 32), units)


def test_latent_attention_s_groups_work_abreast(monkeypatch):
    case = make_case([(1, 330), (2, 20)], heads=(128, 1), sizes=(576, 512), page=16, dtype=torch.bfloat16)
    case.v_cache = case.k_cache[..., :512]
    rehearse_attention(monkeypatch, case, units=4)


@tw.jit
def wide_sums(q, keys, values, out, masses, n):
    """Nothing scales the sums between their products, and each row's mass is updated in place."""
    rows, columns, lanes = tl.arange(0, 64), tl.arange(0, 512)[None, :], tl.arange(0, 32)
    asked = tl.load(q + rows[:, None] * 32 + lanes[None, :])
    total, mass = tl.zeros([64, 512], tl.float32), tl.zeros([64], tl.float32)
    for start in range(0, n, 32):
        at = start + lanes[:, None]
        scores = tl.dot(asked, tl.load(keys + at * 32 + lanes[None, :]).T)
        mass += tl.sum(scores, 1)
        total += tl.dot(scores.to(tl.float16), tl.load(values + at * 512 + columns))
    earlier = tl.load(masses + rows)
    tl.store(masses + rows, earlier + mass)
    tl.store(out + rows[:, None] * 512 + columns, total + earlier[:, None])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_groups_abreast_may_only_add_up_and_may_update_rows_in_place(device):
    torch.manual_seed(0)
    q, keys, values = (torch.randint(-2, 3, shape).float() for shape in ((64, 32), (96, 32), (96, 512)))
    for n in (0, 32, 96):
        out, masses = torch.empty(64, 512, device=device), torch.ones(64, device=device)
        with tw.target("rehearsed" if device == "cpu" else "cuda"):
            wide_sums[(1,)](*(x.to(device, torch.float16) for x in (q, keys, values)), out, masses, n)
        scores = q @ keys[:n].T
        assert torch.equal(out.cpu(), scores @ values[:n] + 1)
        assert torch.equal(masses.cpu(), scores.sum(1) + 1)


def test_random_loops():
    assert [loops.rehearse(seed) for seed in range(16)].count("specialised") >= 8


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(100, 600, 50))
def test_many_random_loops(first):
    assert [loops.rehearse(seed) for seed in range(first, first + 50)].count("specialised") >= 25
