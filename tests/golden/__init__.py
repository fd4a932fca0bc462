"""The code generated for a kernel on each kind of target, as text that is the same on every machine."""

import tilewright as tw
from tilewright.backends import get_backend
from tilewright.backends.cpu.isa import ISAS
from tilewright.backends.cpu.lines import without_paths
from tilewright.backends.cpu.pipeline import to_c
from tilewright.backends.gpu.program import TritonProgram
from tilewright.targets import TARGETS

KINDS = ("cpu", "cuda", "ascend_npu", "amd_aie")


def generated(function, target):
    try:
        if target == "cpu":
            return without_paths(to_c(function, ISAS["avx2"], {}).source)
        if target == "cuda":
            return TritonProgram(function, TARGETS[target], {}).source
        return get_backend(target).compile(function, {}).source
    except tw.CompileError as error:
        return f"Refused: {error.message}\n"
