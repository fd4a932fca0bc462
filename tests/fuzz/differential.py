"""Runs a generated program on the interpreter and on another back end, and shrinks it if they differ."""

import dataclasses
import hashlib
import linecache

import numpy as np

import tilewright as tw
from tests.fuzz.generator import FLOATS, PROGRAMS
from tilewright.backends import get_target
from tilewright.errors import MemoryOverflowError
from tilewright.ir.types import parse_type

_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 255.0, 65504.0, 1e10, -1e10, 3e38, 1e-20, np.inf, -np.inf, np.nan]


class Refused(Exception):
    """The back end has said that it cannot take this program, which is allowed."""


def load(source):
    path = f"fuzzed-{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace = {"__name__": "fuzzed"}
    exec(compile(source, path, "exec"), namespace)
    return namespace["fuzzed"]


def random_array(rng, dtype, size):
    element = parse_type(dtype)
    if dtype in FLOATS:
        values = np.where(rng.random(size) < 0.03, rng.choice(_EDGES, size), rng.standard_normal(size) * 4)
    elif dtype == "int1":
        values = rng.random(size) < 0.5
    else:
        edges = rng.choice(np.array([element.lowest, element.highest, 0], element.numpy), size)
        values = np.where(rng.random(size) < 0.05, edges, rng.integers(-20, 40, size).astype(element.numpy))
    with np.errstate(all="ignore"):
        return values.astype(element.numpy)


def arrays_for(program):
    rng = np.random.default_rng(program.seed)
    arrays = [random_array(rng, dtype, program.span) for dtype in program.inputs]
    arrays += [random_array(rng, dtype, PROGRAMS * size) for dtype, size, _ in program.outputs]
    return [*arrays, random_array(rng, program.work_dtype, PROGRAMS * program.span), np.zeros(40, np.int32)]


def launch(kernel, program, arrays, shift=0):
    """`alias` is `work`, `shift` elements on."""
    *others, work, counts = arrays
    kernel[(PROGRAMS,)](
        *others, work, work[shift:], counts, *program.scalars.values(), enable_fp_fusion=False
    )
    return arrays


def on_gpu(kernel, program):
    import torch

    arrays = arrays_for(program)
    tensors = [torch.from_numpy(x.view(np.uint8)).cuda().view(getattr(torch, x.dtype.name)) for x in arrays]
    launch(kernel, program, tensors)
    return [t.view(torch.uint8).cpu().numpy().view(x.dtype) for t, x in zip(tensors, arrays)]


def retiled(program):
    """The program re-tiled for a memory that is much too small for it."""
    from tilewright.memory import retiled_source

    with tw.target("cpu_sim"):
        *others, work, counts = arrays_for(program)
        kernel = load(program.source())
        types = [f"*{x.dtype.name}" for x in (*others, work, work, counts)] + ["i32"] * 4 + ["fp32"]
        function = kernel.lower(dict(zip(program.parameters, types)))
    target = get_target("ascend_npu")
    needed = tw.analyze(kernel, signature=dict(zip(program.parameters, types))).peak_bytes["UB"]
    small = dataclasses.replace(
        target, memory={**target.memory, "UB": max(needed // (2 + program.seed % 3), 2048)}
    )
    source = retiled_source(function, small, False).replace("@triton.jit", "@tilewright.jit")
    return load(
        source.replace("import triton.language", "import tilewright.language")
        .replace("import triton\n", "import tilewright\n")
        .replace("from triton.", "from tilewright.")
    )


def results(program, backend):
    """The interpreter's arrays and the back end's. Only the CPU lets two arguments partly overlap."""
    source = program.source()
    shift = 3 * (program.seed % 2) if backend == "cpu" else 0
    if backend != "cpu":  # there, order holds through one base pointer
        program = dataclasses.replace(
            program, statements=[s.replace("alias +", "work +") for s in program.statements]
        )
        source = program.source()
    with tw.target("cpu_sim"):
        expected = launch(load(source), program, arrays_for(program), shift)
    if backend == "triton":
        return expected, on_gpu(load(program.source("triton")), program)
    try:
        kernel = retiled(program) if backend == "retiled" else load(source)
        with tw.target("cpu_sim" if backend == "retiled" else backend):
            return expected, on_gpu(kernel, program) if backend == "cuda" else launch(
                kernel, program, arrays_for(program), shift
            )
    except tw.CompileError as error:
        if isinstance(error, MemoryOverflowError) or (backend in ("ascend_npu", "amd_aie") and error.line):
            raise Refused(error.message) from error
        raise


def difference(program, backend):
    """What differs, or None."""
    exact = [True] * len(program.inputs) + [output[2] for output in program.outputs] + [True, True]
    names = [name for name in program.parameters if name != "alias"]
    for name, is_exact, expected, actual in zip(names, exact, *results(program, backend)):
        if expected.dtype.name in FLOATS:
            expected, actual = expected.astype(np.float64), actual.astype(np.float64)
            tolerance = 0 if is_exact else 2e-5
            same = np.isclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        else:
            same = actual == expected
        if not same.all():
            k = np.argmin(same)
            return f"{name}[{k}] is {actual[k]}, not {expected[k]} ({np.count_nonzero(~same)} differ)"
    return None


def failure(program, backend):
    try:
        return difference(program, backend)
    except Refused:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:1500]


def shrink(program, backend):
    """Drops each line that the failure can do without."""
    kind = failure(program, backend).partition(":")[0].partition("[")[0].rstrip("0123456789")
    lines = "\n".join(program.statements).split("\n")
    for k in reversed(range(len(lines))):
        depth = len(lines[k]) - len(lines[k].lstrip())
        end = next(
            (j for j in range(k + 1, len(lines)) if not lines[j].startswith(" " * (depth + 1))), len(lines)
        )
        smaller = dataclasses.replace(program, statements=lines[:k] + lines[end:])
        if "+= 1" in lines[k] or not _compiles(smaller):  # the first keeps a `while` finite
            continue
        try:
            if (failure(smaller, backend) or "").startswith(kind):
                program, lines = smaller, smaller.statements
        except Refused:
            pass
    return program


def _compiles(program):
    try:
        with tw.target("cpu_sim"):
            launch(load(program.source()), program, arrays_for(program))
    except (SyntaxError, tw.Error):
        return False
    return True
