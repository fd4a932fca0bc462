"""Whether a target that is not at hand would take a kernel that was launched here."""

from __future__ import annotations

import functools
import os
import pickle
import signal
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.backends import get_target
from tilewright.backends.base import Grid
from tilewright.errors import Error, LaunchError, MemoryOverflowError
from tilewright.runtime.kernel import CompiledKernel
from tilewright.runtime.triton_compiler import triton_target
from tilewright.targets import ChipTarget, GpuTarget

# The most that one program can have, by Triton's name for the architecture.
_SHARED_BYTES: dict[Any, int] = {80: 163 << 10, 90: 227 << 10, "gfx950": 160 << 10}
_MOST_THREADS = 1024
_TALLEST_GRID = 65535


@dataclass(frozen=True)
class Verdict:
    problem: str = ""  # why it is refused
    is_passed_over: bool = False  # by an autotuner, which then tries its other configurations
    is_unknown: bool = False  # then `problem` says why
    shared_bytes: int | None = None
    needs_allocator: bool = False

    @property
    def is_refusal(self) -> bool:
        return bool(self.problem) and not self.is_unknown


def judge_for(name: str) -> Callable[[CompiledKernel], Verdict]:
    target = get_target(name)
    if isinstance(target, GpuTarget) and target.triton_backend:
        return functools.partial(_on_a_gpu, name)
    if isinstance(target, ChipTarget):
        return functools.partial(_on_a_chip, target)
    raise LaunchError(
        f"'{name}' has no on-chip memory to plan, and no compiler to ask; try cuda, rocm or ascend_npu"
    )


def _on_a_chip(target: ChipTarget, compiled: CompiledKernel) -> Verdict:
    from tilewright.onchip.planning import analyze_function

    try:
        report = analyze_function(compiled.function_for(target.name), target, False)
    except Error as error:
        return Verdict(f"cannot be checked: {error.message}", is_unknown=True)
    if report.refusal:
        return Verdict(f"refused: {report.refusal}")
    if report.fits if report.vendor_fits is None else report.vendor_fits:
        return Verdict()
    space = target.vector_space
    needed = report.vendor_bytes or report.peak_bytes[space]
    return Verdict(f"overflows: it needs {needed:,} bytes of {space}, of {report.capacity_bytes[space]:,}")


def _on_a_gpu(name: str, compiled: CompiledKernel) -> Verdict:
    if compiled.origin and not hasattr(compiled.origin.jitted, "params"):
        return Verdict("cannot be checked while TRITON_INTERPRET is set", is_unknown=True)
    if compiled.origin and (foreign := compiled.origin.foreign_options(triton_target(name))):
        return Verdict(f"refused: Triton has no option '{foreign[0]}' for {name}")
    return ask_triton(name, lambda: compiled._triton_binary(name))


@dataclass(frozen=True)
class Circumstances:
    """What may keep a GPU from launching a variant that compiles."""

    tallest_grid: int = 0  # along the second or third axis
    lacks_allocator: bool = False

    def including(self, grid: Grid) -> Circumstances:
        from triton.runtime import _allocation

        is_unset = isinstance(_allocation._allocator.get(), _allocation.NullAllocator)
        return Circumstances(max(self.tallest_grid, *grid[1:]), self.lacks_allocator or is_unset)

    def amend(self, verdict: Verdict, name: str) -> Verdict:
        if verdict.problem:
            return verdict
        if name == "cuda" and self.tallest_grid > _TALLEST_GRID:
            limit = f"its second and third axes may have at most {_TALLEST_GRID:,}"
            return Verdict(f"refused: a grid has {self.tallest_grid:,} programs where {limit}")
        if verdict.needs_allocator and self.lacks_allocator:
            return Verdict(
                "refused: it needs memory for its descriptors, and triton.set_allocator was not called"
            )
        return verdict


def shared_limit(name: str) -> int:
    import triton

    target = triton_target(name)
    if (driver := triton.runtime.driver._active) and driver.get_current_target() == target:
        return int(driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"])
    return _SHARED_BYTES[target.arch]


def ask_triton(name: str, compile: Callable[[], Any]) -> Verdict:
    """Compiles in a child process, since LLVM and MLIR end the process over some of what they refuse."""
    _load_the_compiler(triton_target(name))
    limit = shared_limit(name)
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as output:
        with warnings.catch_warnings(
            action="ignore", category=DeprecationWarning
        ):  # of forking among threads
            child = os.fork()
        if child == 0:
            try:
                for stream in (1, 2):
                    os.dup2(output.fileno(), stream)
                signal.signal(signal.SIGABRT, signal.SIG_DFL)
                pickle.dump(_compiled_within(compile, limit), answer)
                answer.flush()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        answer.seek(0), output.seek(0)
        verdict = pickle.loads(answer.read() or pickle.dumps(Verdict("refused: Triton's compiler crashed")))
        errors = [
            line for line in output.read().decode(errors="replace").splitlines() if "error" in line.lower()
        ]
    if verdict.problem and errors and not verdict.is_passed_over:
        return Verdict(f"{verdict.problem}\n{errors[0].strip()[:400]}")
    return verdict


@functools.cache
def _load_the_compiler(target: Any) -> None:
    """Once, not in each child. The keys are hashes of all of Triton."""
    import triton.compiler.code_generator
    import triton.runtime.cache

    triton.runtime.cache.triton_key()
    triton.compiler.make_backend(target).hash()


def _compiled_within(compile: Callable[[], Any], limit: int) -> Verdict:
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import PTXASError

    try:
        metadata = compile().metadata
    except Exception as error:
        is_passed_over = isinstance(error, CompileTimeAssertionFailure | PTXASError | MemoryOverflowError)
        return Verdict(f"refused: {_reason(error)}", is_passed_over)
    if metadata.shared > limit:
        problem = f"refused: it needs {metadata.shared:,} bytes of shared memory, of {limit:,}"
        return Verdict(problem, True, shared_bytes=metadata.shared)
    if (threads := metadata.num_warps * metadata.target.warp_size) > _MOST_THREADS:
        return Verdict(f"refused: it needs {threads:,} threads, of {_MOST_THREADS:,}", True)
    return Verdict(
        shared_bytes=metadata.shared, needs_allocator=bool(getattr(metadata, "global_scratch_size", 0))
    )


def _reason(error: BaseException) -> str:
    """Triton wraps an error in one for each function that led to it. The innermost of those has the line."""
    line = ""
    while hasattr(error, "error_message") and getattr(error, "src", None):
        if number := getattr(error.node, "lineno", None):  # type: ignore[attr-defined]
            line = error.src.splitlines()[number - 1].strip()  # type: ignore[attr-defined]
        if error.__cause__ is None:
            break
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error) or type(error).__name__
    return message.strip()[:600] + f"\nat `{line}`" * bool(line)
