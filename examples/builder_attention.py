"""softmax(Q·K)·V for each batch entry and head: a builder kernel, run as a workload."""

import numpy as np

import tilewright as tw
from tilewright import DType, P

QUERIES, WIDTH = 32, 128


def build_kernel():
    builder = tw.NPUFunctionBuilder("attention_tile")
    for name in ("q", "s", "p", "o"):
        builder.tile(name, QUERIES, WIDTH, DType.F32)
    for name in ("k", "v"):
        builder.tile(name, WIDTH, WIDTH, DType.F32)
    for name in "QKVO":
        builder.memref(name, DType.F32)
    builder.load("q", "Q").load("k", "K").load("v", "V")
    builder.matmul("s", "q", "k").softmax("p", "s").matmul("o", "p", "v")
    return builder.store("o", "O").double_buffer("q", 2).build()


attention_tile = build_kernel()


@tw.workload
def attention(batch, heads, q, k, v, out):
    for b, h in P(batch, heads):
        attention_tile[b, h](Q=q[b, h], K=k[b], V=v[b], O=out[b, h])


def scheduled(q, k, v, out, workers=0):
    """The heads of one batch entry share a worker, as they share K and V."""
    tasks = attention(tw.DenseDyn(q.shape[0]), tw.Dense(q.shape[1]), *map(tw.Tensor, (q, k, v, out)))
    return tasks.dispatch(tw.DispatchPolicy.affinity(lambda task: task.get("batch"), workers)).streams(2)


def main():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((4, 8, QUERIES, WIDTH), np.float32) / 8
    k, v = rng.standard_normal((2, 4, WIDTH, WIDTH), np.float32)
    out = np.zeros_like(q)
    program = scheduled(q, k, v, out).compile()
    program.execute()

    weights = np.exp(q @ k[:, None])
    np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v[:, None], atol=1e-4)
    print(program.stats)


if __name__ == "__main__":
    main()
