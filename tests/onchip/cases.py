"""Launches of the reference kernels, and ways to compare two runs of a kernel."""

import json

import numpy as np

import tilewright as tw
from tilewright.runtime.loader import KernelFile
from tilewright.tolerances import assert_close

REFERENCE_KERNELS = [
    "vector_add",
    "swiglu",
    "row_softmax",
    "alloc_extend_untiled",
    "alloc_extend_tiled",
    "broadcast_add_2d",
    "masked_where",
    "loop_dot",
    "gather",
    "row_cumsum",
]


def reference(shared, name, scale):
    """A kernel with its signature and constexprs: its smallest, or `scale` times the first that overflows."""
    rows = [
        row for row in json.loads((shared / "data/ub_verdicts.json").read_text()) if row["kernel"] == name
    ]
    row = next(row for row in rows if not scale or not row["fits"])
    *_, size = constexprs = dict(row["constexprs"])
    constexprs[size] *= scale or 1
    return KernelFile(shared / "data/ub_kernels.py").kernel(name), row["signature"], constexprs


def launch_of(name, constexprs):
    """A grid and arguments with ragged ends."""
    rng, block = np.random.default_rng(0), list(constexprs.values())[-1]

    def normal(*shape, dtype=np.float32):
        return rng.standard_normal(shape).astype(dtype)

    n, row = block + 37, block - 37
    if name.startswith("alloc"):
        tokens = min(constexprs["MAX_TOKENS"], 70000)
        prefix = np.array([0, 130, 5], np.int64)
        lengths = prefix + np.array([tokens - 100, 700, 3])
        return (3,), [prefix, lengths, rng.permutation(2000), np.full(tokens + 1000, -1)]
    if name == "broadcast_add_2d":
        m = constexprs["BLOCK_M"] + 3
        return (2, 2), [normal(m, n), normal(m), normal(n), normal(m, n), m, n]
    return {
        "vector_add": lambda: ((2,), [normal(n), normal(n), normal(n + 9), n]),
        "swiglu": lambda: ((2,), [*(normal(n + 9, dtype=np.float16) for _ in range(3)), n]),
        "row_softmax": lambda: ((2,), [normal(2, block), normal(2, block), block, row]),
        "masked_where": lambda: ((2,), [normal(n), normal(n), normal(n + 9), 0.25, n]),
        "loop_dot": lambda: ((2,), [np.abs(normal(2, n)), np.abs(normal(2, n)), normal(2), n]),
        "gather": lambda: ((2,), [normal(999), rng.integers(0, 999, n), normal(n + 9), n]),
        "row_cumsum": lambda: ((2,), [normal(2, row), normal(2, row), row]),
    }[name]()


def results(kernel, target, grid, arguments, **keywords):
    """The arrays after a launch on copies of them. An array that is passed twice stays one."""
    copies = {id(a): a.copy() for a in arguments if isinstance(a, np.ndarray)}
    with tw.target(target):
        kernel[grid](*(copies.get(id(a), a) for a in arguments), **keywords)
    return list(copies.values())


def assert_same(actual, expected, slack=1.0):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, slack)


def kernel_from(source, folder, name):
    path = folder / f"{name}_{len(list(folder.iterdir()))}.py"
    path.write_text(source)
    return KernelFile(path).kernel(name)


def kernel_of(parameters, lines, folder):
    imports = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
    body = "".join(f"    {line}\n" for line in lines)
    return kernel_from(f"{imports}@triton.jit\ndef made({parameters}):\n{body}", folder, "made")


def signature_of(kernel, arguments):
    def kind(a):
        return f"*{a.dtype.name}" if isinstance(a, np.ndarray) else "fp32" if isinstance(a, float) else "i32"

    return dict(zip(kernel.arg_names, map(kind, arguments)))
