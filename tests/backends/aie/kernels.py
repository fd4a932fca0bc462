"""Builder kernels, and workloads that spread them over the cores."""

import numpy as np

import tilewright as tw
from tilewright import DType, NPUFunctionBuilder


def builder(name, dtype, memrefs, **tiles):
    built = NPUFunctionBuilder(name)
    for tile, shape in tiles.items():
        built.tile(tile, *shape, dtype)
    for memref in memrefs:
        built.memref(memref, dtype)
    return built


def swiglu(dtype, rows, cols):
    built = builder("swiglu", dtype, "UGY", **dict.fromkeys("ugs", (rows, cols)))
    built.load("u", "U").load("g", "G").mul("s", "g", -1).exp("s", "s").add("s", "s", 1).div("s", "g", "s")
    return built.mul("s", "s", "u").store("s", "Y").build(), [(rows, cols)] * 3


def rmsnorm(dtype, rows, cols):
    built = builder("rmsnorm", dtype, "XWY", x=(rows, cols), w=(1, cols), y=(rows, cols))
    built.load("x", "X").load("w", "W").rmsnorm("y", "x", "w").store("y", "Y")
    return built.build(), [(rows, cols), (1, cols), (rows, cols)]


def softmax(dtype, rows, cols):
    built = builder("softmax", dtype, "XY", x=(rows, cols), y=(rows, cols)).for_loop("i", 0, 3)
    built.load("x", "X", row=f"i*{rows}").softmax("y", "x").store("y", "Y", row=f"i*{rows}").end_for()
    return built.double_buffer("x", 3).double_buffer("y").build(), [(3 * rows, cols)] * 2


def matmul(dtype, rows, cols):
    built = (
        builder("matmul", dtype, "ABC", a=(rows, 32), b=(32, cols))
        .tile("c", rows, cols, DType.F32)
        .tile("d", rows, cols, dtype)
    )
    built.for_loop("k", 0, 96, 32).load("a", "A", col="k").load("b", "B", row="k").matmul(
        "c", "a", "b", acc="c"
    ).end_for()
    return built.cast("d", "c").store("d", "C").build(), [(rows, 96), (96, cols), (rows, cols)]


def spread(kernel, shapes, tasks, dtype=np.float32):
    """A workload of independent tasks, and its arrays."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((tasks, *shape)).astype(dtype) for shape in shapes]

    @tw.workload
    def each(*tensors):
        for k in tw.P(tasks):
            kernel[k](*(tensor[k] for tensor in tensors))

    return each(*map(tw.Tensor, arrays)), arrays


def sample_design():
    workload, _ = spread(*softmax(DType.F32, 4, 256), tasks=3)
    return workload.compile(target="amd_aie").files()["0_softmax/design.mlir"]
