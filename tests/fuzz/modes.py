"""What the fuzzer can test, and the forms that each mode's kernels keep to."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace

from tests.fuzz.program import FLOAT8, UNSIGNED


@dataclass(frozen=True)
class Mode:
    name: str
    target: str
    weights: dict = field(default_factory=dict)  # for the generator
    isa: str = ""

    @property
    def is_sanitized(self):
        return self.name.startswith("sanitized")

    def without(self, forms):
        return replace(self, weights=self.weights | _never(*forms))

    def environment(self):
        settings = {"TILEWRIGHT_CPU_ISA": self.isa} if self.isa else {}
        if self.is_sanitized:  # ASan must be loaded first, to put its guards around NumPy's arrays
            runtimes = [
                subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
                for name in ("libasan.so", "libstdc++.so")
            ]
            # At -O0, gcc 12 fails on AVX-512 code that takes half of a vector.
            flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
            settings |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
            settings["TILEWRIGHT_CFLAGS"] = f"{flags} -fno-sanitize-address-use-after-scope"
        return settings


def _never(*forms):
    return dict.fromkeys(forms, 0)


def _seldom(*forms):
    return dict.fromkeys(forms, 0.1)


_LIBDEVICE = ["libdevice function", "libdevice rounding", "sin, cos or erf", "pow or atan2", "fma", "randn"]
_LARGE = "tiles that overflow an NPU"
_OVERLAPPING = "loop that carries tiles over overlapping memory"

_CPU = _never("multibuffer")
# Re-tiling takes two arguments to be disjoint, or else one array at the same offsets.
_RETILED = _never("small tiles", "many programs", "overlapping views", "multibuffer", *FLOAT8) | _seldom(
    "atomic", "sort or count", "reverse scan", "tl.reshape", "tl.flip", "tl.gather", "interleave and split"
)
_RETILED |= {"loop": 2, "load of what is also stored": 2, "store to what is also loaded": 2, "branch": 0.5}
_RETILED |= {_OVERLAPPING: 4} | _never("float64", "copysign or fmod")
_ASCEND = _never("atomic", "float64", "copysign or fmod", "function of any float", *FLOAT8)
_ASCEND |= _seldom("bfloat16", "many programs") | {_LARGE: 15, _OVERLAPPING: 2}
_AIE = _never(
    *("mask", "atomic", "sort or count", "while", "branch on data", "function of any float", "array of bools"),
    *("float16", "float64", "bfloat16", "int8", "int16", "uint8", "uint16", *FLOAT8, *_LIBDEVICE),
    *("split by // and %", "whole tile split by // and %", "wrapped by %", "index vector", "paged", "clamped"),
    *("selected", "swizzled", "wrapped by a cast", "gather by data", "loaded offset", "loaded limit"),
    *("loaded mask", "tl.flip", "tl.gather", "interleave and split", "reverse scan", "copysign or fmod"),
) | _seldom("many programs", "advanced in a branch", "advanced in some iterations") | {_LARGE: 4}  # fmt: skip
# A GPU orders the accesses through one argument, and does not guard a division that only forms addresses.
_CUDA = _never("two arguments for one array", "divisor of 0", "cast that rounds twice", "multibuffer", _LARGE)
_CUDA |= _never("function of any float", "float64 dot", *FLOAT8) | _seldom("many programs")
_TRITON = _CUDA | _never(
    *("extent that is no power of two", "accesses without a barrier", "float outside an integer's range"),
    *("no other", "dot over a short axis", "tensor descriptor", "negative dividend", "negative divisor"),
    *("extreme loop bounds", "index near an end of its type", "int64 argument", "loaded offset", "top 1"),
    *("histogram of values out of range", "negative step", "array of bools", "tl.gather", *UNSIGNED[3:]),
)

MODES = {
    mode.name: mode
    for mode in [
        Mode("cpu", "cpu", _CPU),
        Mode("sanitized", "cpu", _CPU),
        Mode("retiled", "retiled", _RETILED),
        Mode("ascend_npu", "ascend_npu", _ASCEND),
        Mode("ascend_a5", "ascend_a5", _ASCEND),
        Mode("amd_aie", "amd_aie", _AIE),
        Mode("cuda", "cuda", _CUDA),
        Mode("triton", "triton", _TRITON),
        Mode("cpu_sim", "cpu_sim", _CPU),
    ]
}
REFERENCE = MODES["cpu_sim"]


@functools.cache
def instruction_sets():
    """Those that this machine runs, which the error for an unknown one lists."""
    command = [sys.executable, "-m", "tilewright", "targets"]
    result = subprocess.run(
        command, env=os.environ | {"TILEWRIGHT_CPU_ISA": "?"}, capture_output=True, text=True
    )
    return (result.stdout + result.stderr).split("runs only ")[1].splitlines()[0].split(", ")


def modes_named(name):
    """`cpu` stands for each instruction set, and `cpu:avx2` for one."""
    base, _, isa = name.partition(":")
    if MODES[base].target != "cpu":
        return [MODES[base]]
    return [replace(MODES[base], name=f"{base}:{x}", isa=x) for x in ([isa] if isa else instruction_sets())]
