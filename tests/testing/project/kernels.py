import triton
import triton.language as tl


@triton.autotune(
    [triton.Config({}, num_warps=2), triton.Config({}, num_warps=4)], key=["n"], restore_value=["x"]
)
@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


def doubled(x):
    double[(1,)](x, x.numel(), BLOCK=128)
    return x
