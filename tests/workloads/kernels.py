"""Small kernels and helpers that the workload tests share."""

import json

import tilewright as tw
from tilewright import DispatchPolicy, DType, In, InOut, Out, Scalar, TaskWindow, Tile, tl

I32 = DType.I32


@tw.jit_kernel
def mix(x: In[Tile[4, 4, I32]], y: InOut[Tile[4, 4, I32]], salt: Scalar[I32] = 1):
    """The result depends on the order of any two tasks that share memory."""
    tl.store(y, y * 3 + x + salt)


@tw.jit_kernel
def fill(y: Out[Tile[4, 4, I32]], value: Scalar[I32] = 1):
    tl.store(y, value)


@tw.jit
def mix_range(x_ptr, y_ptr, n, salt, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(y_ptr + i, i < n) * 3 + tl.load(x_ptr + i, i < n) + salt, i < n)


def integers(*shape, device="cpu"):
    import torch  # here, since it cannot be loaded under ThreadSanitizer

    seed = torch.Generator().manual_seed(sum(shape))
    return torch.randint(1, 100, shape, generator=seed, dtype=torch.int32).to(device)


def traced(program, folder):
    """Runs a program, and returns its trace's tasks in the order in which they started."""
    program.execute(trace=folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [{**event, **event["args"]} for event in events if event["ph"] == "X"]


def first_loop(task):
    return task.get("i", task.id)


SCHEDULES = {
    "default": lambda w: w,
    "round_robin": lambda w: w.dispatch(DispatchPolicy.round_robin(3)),
    "affinity": lambda w: w.dispatch(DispatchPolicy.affinity(first_loop)).streams(2),
    "hash": lambda w: w.dispatch(DispatchPolicy.hash(lambda t: t.id // 2 - 5, 2)).task_graph(TaskWindow(5)),
    "work_steal": lambda w: w.dispatch(DispatchPolicy.work_steal(3)),
    "streams": lambda w: w.streams(3).stream_by(first_loop),
    "window": lambda w: w.dispatch(DispatchPolicy.work_steal(2)).task_graph(window=TaskWindow(3)),
}
