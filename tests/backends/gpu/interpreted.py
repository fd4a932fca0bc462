"""Runs the emitted Triton under Triton's own interpreter: `TRITON_INTERPRET=1 python -m` this module."""

import traceback
from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tilewright.backends.base import Executable
from tilewright.backends.gpu.backend import GpuBackend
from tilewright.backends.gpu.program import TritonProgram
from tilewright.buffers import Buffer
from tilewright.targets import TARGETS


class Interpreted(Executable):
    runs_on = "simulator"

    def __init__(self, program):
        self.program, self.function, self.source = program, program.function, program.source

    def launch(self, grid, arguments):
        self.program.kernel[grid](*map(typed, self.function.params, arguments))

    def files(self):
        return {}


class InterpretedBackend(GpuBackend):
    def compile(self, function, options):
        return Interpreted(TritonProgram(function, self.target, options))


def typed(param, argument):
    """The interpreter would choose each argument's type by its value."""
    if isinstance(argument, Buffer):
        dtype = tl.pointer_type(getattr(tl, param.dtype.element_ty.long_name))
        data = np.array([argument.address], np.uint64)
    else:
        dtype, data = getattr(tl, param.dtype.long_name), np.array([argument], param.dtype.numpy)
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def register():
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, *scope):  # its own fails on recent versions of NumPy
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index
    backend = f"{__name__}:InterpretedBackend"
    TARGETS["interpreted"] = replace(
        TARGETS["cuda"],
        name="interpreted",
        backend=backend,
        device="cpu",
        mispacks_short_integers=False,
        has_ptx=False,
    )


if __name__ == "__main__":
    from tests.backends.gpu.cases import CASES

    register()
    for name, case in CASES.items():
        if case.interpretable:
            try:
                case.check("interpreted")
                print("passed", name)
            except Exception:
                print("FAILED", name, traceback.format_exc(limit=-3))
