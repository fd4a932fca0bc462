import random

import pytest

from tests.backends.ascend.test_builder_kernels import matmul_builder, streaming
from tests.onchip.cases import kernel_of, signature_of
from tests.onchip.random_kernels import random_kernel
from tests.onchip.test_plan import attention_tile
from tilewright import DType, NPUFunctionBuilder
from tilewright.backends.ascend.hazards import Hazard, check_hazards
from tilewright.backends.ascend.pipes import Event
from tilewright.onchip.steps import Step


def reusing():
    builder = NPUFunctionBuilder("reuse").memref("X", DType.F32).memref("Y", DType.F32)
    builder.tile("a", 128, 256, DType.F32).tile("b", 128, 256, DType.F32)
    builder.fill("a", 1.0).store("a", "Y", async_=True, tag="out").fill("b", 2.0).store("b", "X").wait("out")
    return builder.build().compile("ascend_npu", fit=False)


KERNELS = {
    "single": lambda: streaming(1),
    "double": lambda: streaming(2),
    "triple": lambda: streaming(3),
    "matmul": lambda: matmul_builder().pipeline("i", 2).build().compile("ascend_npu"),
    "attention": lambda: attention_tile().build().compile("ascend_npu"),
    "reuse": reusing,
}


def blocks_of(body):
    return [body, *(region for op in body.walk() for region in op.regions)]


def assert_caught_without(body, events, match=None):
    saved = [(block, block.ops) for block in blocks_of(body)]
    for block, ops in saved:
        block.ops = [op for op in ops if op not in events]
    with pytest.raises(Hazard, match=match):
        check_hazards(body, "A2A3")
    for block, ops in saved:
        block.ops = ops


def dependencies(body):
    """The sets and waits that make up each dependency, so that the rest stays balanced without them."""
    groups = {}
    for op in body.walk():
        if isinstance(op, Event) and op.name != "fence":
            groups.setdefault(op.attrs["dependency"], []).append(op)
    # Around a loop, an event may only repeat what the loop's own events already order.
    innermost = [
        op
        for block in blocks_of(body)
        if any(isinstance(op, Step) and op.name == "load" for op in block.ops)
        for op in block.ops
    ]
    return [group for group in groups.values() if not innermost or any(event in innermost for event in group)]


@pytest.mark.parametrize("name", KERNELS)
def test_each_deleted_event_is_caught(name):
    body = KERNELS[name]().executable.program.body
    check_hazards(body, "A2A3")
    events = [op for op in body.walk() if isinstance(op, Event) and op.name != "fence"]
    assert len(events) >= 6
    for event in events:
        assert_caught_without(body, [event])
    for group in dependencies(body):
        assert_caught_without(body, group, match="may still be")


def test_a_deleted_barrier_between_vector_instructions_is_caught():
    body = streaming(2).executable.program.body
    fences = [
        op for op in body.walk() if isinstance(op, Event) and op.name == "fence" and op.source == "vector"
    ]
    assert_caught_without(body, fences[-1:], match="pipe V may still be writing")


def test_space_is_reused_only_after_the_store_from_it():
    compiled = reusing()
    a, b = compiled.memory.buffers
    assert a.offset == b.offset
    ops = [op for op in compiled.executable.program.body.walk() if isinstance(op, Event | Step)]
    first_store, second_fill = [k for k, op in enumerate(ops) if op.name in ("fill", "store")][1:3]
    between = [op for op in ops[first_store:second_fill] if getattr(op, "source", "") == "store"]
    assert [(op.name, op.target) for op in between] == [("set", "vector"), ("await", "vector")]
    assert_caught_without(compiled.executable.program.body, between, match="fill .* writes UB at 0 while")


def test_too_few_copies_for_the_events_are_caught():
    body = streaming(2).executable.program.body
    for step in (op for op in body.walk() if isinstance(op, Step)):
        for ref in step.refs:
            ref.storage.root.rotating_loop = None
    with pytest.raises(Hazard, match="may still be"):
        check_hazards(body, "A2A3")


def test_more_dependencies_in_flight_than_ids(tmp_path):
    lines = ["i = tl.arange(0, 64)", "for t in range(n):"]
    lines += [f"    v{k} = tl.load(x_ptr + (t * 12 + {k}) * 64 + i)" for k in range(12)]
    lines += [f"    tl.store(y_ptr + (t * 12 + {k}) * 64 + i, v{k} * 2)" for k in range(12)]
    signature = {"x_ptr": "*fp32", "y_ptr": "*fp32", "n": "i32"}
    compiled = kernel_of("x_ptr, y_ptr, n", lines, tmp_path).compile(
        "ascend_npu", signature, multibuffer=True
    )
    ids = {op.id for op in compiled.executable.program.body.walk() if isinstance(op, Event)}
    assert ids == set(range(8))


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.sweep)])
def test_the_events_of_random_kernels_pass_the_check(tmp_path, seeds):
    for seed in seeds:
        kernel, arguments = random_kernel(random.Random(seed), tmp_path, small=True)
        compiled = kernel.compile("ascend_npu", signature_of(kernel, arguments), multibuffer=seed % 2 == 0)
        check_hazards(compiled.executable.program.body, "A2A3")
