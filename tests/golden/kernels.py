import tilewright as tw
import tilewright.language as tl


@tw.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    at, kept = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    row = tl.load(x + at, kept, -float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), kept)


@tw.jit
def product(a, b, out, K: tl.constexpr):
    left = tl.make_block_ptr(a, (16, K), (K, 1), (0, 0), (16, 16), (1, 0))
    right = tl.make_block_ptr(b, (K, 16), (16, 1), (0, 0), (16, 16), (1, 0))
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(K // 16):
        total += tl.dot(tl.load(left), tl.load(right))
        left, right = left.advance((0, 16)), right.advance((16, 0))
    tl.store(tl.make_block_ptr(out, (16, 16), (16, 1), (0, 0), (16, 16), (1, 0)), total)


KERNELS = {
    "softmax": (softmax, {"x": "*fp32", "out": "*fp32", "n": "i32"}, {"BLOCK": 256}),
    "product": (product, dict.fromkeys(("a", "b", "out"), "*fp32"), {"K": 64}),
}
