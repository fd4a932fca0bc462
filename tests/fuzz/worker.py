"""Runs programs in a process of its own, where a crash or an endless loop is one more result."""

import ctypes
import mmap
import os
import re
import resource
import signal
import sys
import warnings
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection

import numpy as np

import tilewright as tw
from tests.fuzz.program import load
from tilewright.buffers import describe, is_array
from tilewright.memory import chip_target
from tilewright.onchip.retiling import fit

# Of this process's own CPU time, so a busy machine does not matter.
_COMPILE_SECONDS, _RUN_SECONDS = float(os.environ.get("FUZZ_HANG_SECONDS", "120")), 15
_MOST_BYTES = 8 << 30  # so that one kernel cannot take the whole machine
_GUARD_BYTES, _FILLER = 1 << 24, 0xA5
# Limits that the targets state, and that only a launch can find.
_REFUSED_LAUNCH = re.compile("was re-tiled to fit")
_CUBE_STRIDES = re.compile("the cube core (loads|stores) only rows")


@dataclass
class Result:
    kind: str  # "ran", "refused", "failed", or what stood in for a run: "not split", "interpreted"
    message: str = ""
    arrays: list = field(default_factory=list)


class GuardedArray:
    """One of its ends touches unmapped pages. Filler lies between the other end and the next of them."""

    def __init__(self, contents, at_start):
        room = -(-contents.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, room + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANON)
        self.room = np.frombuffer(pages, np.uint8, room, _GUARD_BYTES)
        for guard in (self.room.ctypes.data - _GUARD_BYTES, self.room.ctypes.data + room):
            if ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(_GUARD_BYTES), 0):
                raise OSError("mprotect failed")
        start = 0 if at_start else room - contents.nbytes
        self.room[:] = _FILLER
        self.filler = self.room[contents.nbytes :] if at_start else self.room[:start]
        self.array = np.frombuffer(pages, contents.dtype, contents.size, _GUARD_BYTES + start)
        self.array[:] = contents


def _arguments(program, arrays):
    views = [x[start:] for array, x in zip(program.arrays, arrays) for start in array.views.values()]
    return [*views, *program.scalars.values()]


def _launch(kernel, program, arrays):
    arguments = _arguments(program, arrays)
    compiled = kernel.warmup(*arguments, grid=program.grid, **program.options)
    if signal.getitimer(signal.ITIMER_PROF)[0]:  # only a worker has a limit
        signal.setitimer(
            signal.ITIMER_PROF,
            _RUN_SECONDS if getattr(compiled, "runs_on", "") == "hardware" else _COMPILE_SECONDS,
        )
    return kernel[program.grid](*arguments, **program.options)


def _on_host(kernel, program, target, is_sanitized):
    arrays, guarded = [array.contents() for array in program.arrays], []
    if not is_sanitized:  # ASan guards both ends by itself
        guarded = [GuardedArray(x, array.seed % 3 == 0) for array, x in zip(program.arrays, arrays)]
        arrays = [x.array for x in guarded]
    with tw.target(target):
        compiled = _launch(kernel, program, arrays)
    for array, x in zip(program.arrays, guarded):
        if (x.filler != _FILLER).any():
            return Result("failed", f"stray store: next to {array.name}")
    stood_in = target != "cpu_sim" and compiled.runs_on == "interpreter"
    return Result("interpreted" if stood_in else "ran", arrays=arrays)


def _on_gpu(kernel, program):
    import torch

    arrays = [array.contents() for array in program.arrays]
    tensors = [torch.from_numpy(x.view(np.uint8)).cuda().view(getattr(torch, x.dtype.name)) for x in arrays]
    _launch(kernel, program, tensors)
    return Result(
        "ran", arrays=[t.view(torch.uint8).cpu().numpy().view(x.dtype) for t, x in zip(tensors, arrays)]
    )


def _retiled(kernel, program):
    """The printed module runs on the interpreter, if the launch is one that its header allows."""
    fitted = fit(
        kernel.lower(program.signature, None, "ascend_npu"), chip_target("ascend_npu"), False, for_vendor=True
    )
    if not fitted.loops:
        return Result("not split")
    arguments = _arguments(program, [array.contents() for array in program.arrays])
    fitted.check((*program.grid, 1, 1)[:3], [describe(x) if is_array(x) else x for x in arguments])
    source = tw.retile(kernel, "ascend_npu", program.signature)
    source = re.sub(r"^(import |from |@)triton\b", r"\1tilewright", source, flags=re.MULTILINE)
    return _on_host(load(source), program, "cpu_sim", False)


def _is_refusal(error, target):
    if target in ("cpu", "cpu_sim"):
        return False
    is_chip = target.startswith(("ascend", "amd_aie")) or "Ascend has no" in str(error)
    names_a_line = isinstance(error, tw.CompileError) and error.line is not None
    is_stated = isinstance(error, tw.LaunchError) and _REFUSED_LAUNCH.search(error.message)
    is_cube_limit = isinstance(error, tw.KernelFault) and _CUBE_STRIDES.search(error.message)
    is_limit = isinstance(error, tw.MemoryOverflowError) or is_stated or is_cube_limit
    return is_limit or (is_chip and names_a_line)


def run(program, source, mode):
    try:
        kernel = load(source)
        if mode.target == "retiled":
            return _retiled(kernel, program)
        if mode.target in ("cuda", "triton"):
            return _on_gpu(kernel, program)
        if mode.target != "cpu" and any(len(set(array.views.values())) > 1 for array in program.arrays):
            program = replace(
                program, options=program.options | {"fit": False}
            )  # re-tiling assumes otherwise
        return _on_host(kernel, program, mode.target, mode.is_sanitized)
    except Exception as error:
        if _is_refusal(error, mode.target):
            return Result("refused", getattr(error, "message", str(error)))
        return Result("failed", f"{type(error).__name__}: {error}"[:2000])


def serve(connection):
    os.environ.pop("LD_PRELOAD", None)  # the compiler need not run under the sanitizer
    warnings.simplefilter("ignore")
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        if not job[2].is_sanitized and job[2].target not in ("cuda", "triton"):  # those reserve terabytes
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        signal.setitimer(signal.ITIMER_PROF, _COMPILE_SECONDS)  # its signal ends the process
        connection.send(vars(run(*job)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
