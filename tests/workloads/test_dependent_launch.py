"""What a GPU would launch, compiled here for sm_90."""

import pytest
import torch

pytest.importorskip("triton")

import tilewright as tw
import tilewright.language as tl
from tests.workloads.test_fusion import add, normal, scale
from tilewright import ops
from tilewright.ops.dense import linear, tilings
from tilewright.runtime import context
from tilewright.workloads import plan, program
from tilewright.workloads.fusion.choice import Machine


@pytest.fixture
def launched(monkeypatch):
    """Gives the PTX and the options of each launch of a workload, whose arrays are taken to be on a GPU."""
    for module in (program, context):
        monkeypatch.setattr(module, "target_for", lambda *_: "cuda")
    monkeypatch.setattr(tilings, "on_cpu", lambda m, n, k: tilings.on_gpu(m, n, k, 2, 132, True))
    monkeypatch.setattr(plan, "machine_for", lambda *_: Machine.gpu(132))
    linear._plan.cache_clear()

    def launches(body, stage="ptx", **options):
        executor = tw.workload(body)().streams(1).compile(**options)._prepared()
        binaries = [
            step.record.executable.binary for steps in executor._segments for step in steps if step.record
        ]
        return [(binary.asm[stage], binary.metadata.launch_pdl) for binary in binaries]

    yield launches
    linear._plan.cache_clear()


def test_only_what_no_task_writes_is_loaded_before_the_wait(launched):
    x, y, gain, weight = (
        normal(*shape, dtype=torch.bfloat16) for shape in ((1, 1024), (1, 1024), (1024,), (1024, 1024))
    )
    normed = tw.scratch((1, 1024), torch.bfloat16)

    def layers():
        for source, out in ((x, y), (y, x), (x, y)):
            ops.linear(ops.rms_norm(source, gain, out=normed), weight, out=out)

    (first, is_dependent), (second, _), (last, _) = found = launched(layers)
    assert not is_dependent and "griddepcontrol.wait" not in first and all(pdl for _, pdl in found[1:])
    assert "launch_dependents" in first and "launch_dependents" not in last
    before, after = second.split("griddepcontrol.wait")
    assert "st.global" not in before and "evict_first" in before and "evict_first" not in after
    assert before.count("ld.global.v4") == after.count("ld.global.v4") == 1  # the gain; the input
    assert not any(pdl for _, pdl in launched(layers, fuse=False))


def test_a_specialised_product_fetches_its_weights_early_and_announces_late(launched):
    shapes = (8, 256), (8, 8192), (8192, 256)
    x, y, weight = (normal(*shape, dtype=torch.bfloat16) for shape in shapes)

    def layers():
        ops.linear(x, weight, out=y)
        ops.linear(y[:, :256], weight[:256], out=x)
        ops.linear(x[:, :128], y[:, 128:256], out=y[:, :8])

    (first, _), (second, _), (last, _) = launched(layers)
    assert first.index("wgmma.mma_async") < first.index("launch_dependents")
    assert second.index("launch_dependents") < second.index("wgmma.mma_async")  # it leaves the card room
    # Its consumers wait, and so does the producer of each operand that a task writes.
    assert (second.count("griddepcontrol.wait"), last.count("griddepcontrol.wait")) == (2, 3)


@pytest.mark.parametrize(("width", "count"), [(64, 1), (2048, 3)])
def test_only_a_brief_product_takes_a_prologue(launched, width, count):
    x, gain, weight = (normal(*shape, dtype=torch.bfloat16) for shape in ((4, width), (width,), (64, width)))
    normed, out = tw.scratch((4, width), torch.bfloat16), normal(4, 64, dtype=torch.bfloat16)
    found = launched(lambda: ops.linear(ops.rms_norm(x, gain, out=normed), weight, out=out))
    assert len(found) == count  # the long one is split, and its parts are added


def test_a_launch_after_a_host_task_is_an_ordinary_one(launched):
    x, y = normal(512), normal(512)

    def tasks():
        scale[(4,)](x, y, 512, 2.0, 128)
        tw.host_task(print, writes=[y], args=(), capturable=True)
        add[(2,)](y[:256], y[256:], x, 256, 128)
        add[(1,)](x[:128], x[128:], y, 128, 128, enable_fp_fusion=False)

    assert [pdl for _, pdl in launched(tasks)] == [False, False, True]


def test_a_chain_never_starts_with_a_launch_that_overlaps_earlier_work(launched):
    @tw.jit
    def eager(x):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
        tl.store(x, 1.0)

    x, y, given = normal(128), normal(128), normal(128)

    def tasks():
        for _ in range(2):
            eager[(1,)](x, launch_pdl=True)
            add[(1,)](x, given, y, 128, 128)

    assert [pdl for _, pdl in launched(tasks)] == [True, False, True, True]


@pytest.mark.parametrize(("waiter", "is_awaited"), [(0, True), (1, False)])
def test_one_program_that_surely_waits_continues_a_chain(launched, waiter, is_awaited):
    @tw.jit
    def lazy(x, WAITER: tl.constexpr):
        if tl.program_id(0) == WAITER:
            tl.extra.cuda.gdc_wait()
            tl.store(x, 1.0)

    x, y, given = normal(128), normal(128), normal(128)

    def tasks():
        add[(1,)](y, given, x, 128, 128)
        lazy[(1,)](x, waiter, launch_pdl=True)
        add[(1,)](x, given, y, 128, 128)

    assert [pdl for _, pdl in launched(tasks)] == [False, True, is_awaited]


@pytest.mark.parametrize(
    ("count", "options", "warps", "streams"),
    [
        (1 << 25, {}, 16, True),
        (1 << 25, {"num_warps": 2}, 2, True),
        (1 << 25, {"maxnreg": 168}, 4, True),
        (1 << 20, {}, 4, False),
    ],
)
def test_a_fused_kernel_over_large_arrays_streams(launched, count, options, warps, streams):
    x, y, between = torch.empty(count), torch.empty(count), tw.scratch((count,), torch.float32)

    def tasks():
        for source, out in ((x, between), (between, y)):
            scale[(count // 2048,)](source, out, count, 2.0, 2048, **options)

    ((ptx, _),) = launched(tasks)
    assert f".reqntid {32 * warps}" in ptx and ("evict_first" in ptx) == streams


@tw.jit
def listed_products(order, x, weight, out, count, K):
    i = tl.arange(0, 64)
    for item in range(tl.program_id(0), count, tl.num_programs(0)):
        rows, total = tl.load(order + item) * 64 + i[:, None], tl.zeros([64, 64], tl.float32)
        for k in range(0, K, 64):
            total += tl.dot(tl.load(x + rows * K + k + i), tl.load(weight + (k + i[:, None]) * 64 + i))
        tl.store(out + rows * K + i, total)


def test_a_program_looks_up_its_first_item_before_it_waits(launched):
    x, y, weight = (normal(*shape, dtype=torch.float16) for shape in ((256, 64), (256, 64), (64, 64)))
    order = torch.zeros(4, dtype=torch.int32)

    def early_loads(changes_order):
        def tasks():
            scale[(1,)](*[order if changes_order else x] * 2, 4, 1, 4)
            tw.host_task(print, args=(), capturable=True)
            for source, out in ((x, y), (y, x)):
                listed_products[(2,)](order, source, weight, out, 4, 64, specialize=False)

        before = launched(tasks, "ttir")[-1][0].split("griddepcontrol.wait")[0]
        assert "tt.store" not in before
        return before.count("tt.load")

    assert (early_loads(False), early_loads(True)) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("programs", [3, 100, 600])
def test_a_chain_of_item_loops_keeps_its_order(specialize, programs):
    torch.manual_seed(programs)
    start, order = torch.randn(512 * 64, 64, device="cuda").half(), torch.randperm(512, device="cuda").int()
    weight, x, y = torch.eye(64, device="cuda").roll(1, 0).half(), start.clone(), start.clone()
    orders = order, order.flip(0)

    @tw.workload
    def tasks():
        for own, (source, out) in zip(orders * 5, ((x, y), (y, x)) * 5):
            listed_products[(programs,)](own, source, weight, out, 512, 64, specialize=specialize)

    compiled = tasks().compile()
    for run in range(1, 4):
        compiled.execute()
        assert torch.equal(x, start.roll(-10 * run, 1))
