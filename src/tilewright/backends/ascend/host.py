"""What goes with a kernel on the host: its launcher and a build file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.backends.ascend.program import GRID, Program
from tilewright.ir import ElementType
from tilewright.ir.arithmetic import as_number

_ARCH_FLAGS = {"A2A3": ("dav-c220", "MEMORY_BASE"), "A5": ("dav-c310", "REGISTER_BASE")}

RUNTIME_HEADERS = "#ifndef __CPU_SIM\n#include <acl/acl.h>\n#include <runtime/rt.h>\n#endif"


def slot_bits(number: Any, dtype: ElementType) -> int:
    """A scalar argument as the integer whose low bytes are its bits."""
    return int(np.array(as_number(number, dtype), dtype.numpy).view(f"i{dtype.itemsize}"))


def workspace_bytes(program: Program) -> int:
    return program.report.workspace_bytes * program.max_blocks


def launch_statements(program: Program, kernel: str, arguments: list[str]) -> str:
    """They start `kernel` on `blocks` blocks of `stream`, with `workspace` and the flags as its last arguments."""
    passed = ", ".join([*arguments, "workspace", "flags"])
    find_flags = "    uint32_t length = 0;\n    rtGetC2cCtrlAddr(&flags, &length);\n" * (
        "idle" in program.cores
    )
    return f"""\
    uint64_t flags = 0;
#ifdef __CPU_SIM
    tw::sim::launch(NPUArch::{program.target.arch}, blocks, {len(program.cores)}, [&] {{ {kernel}({passed}); }});
#else
{find_flags}    {kernel}<<<blocks, nullptr, stream>>>({passed});
#endif"""


def launcher(program: Program) -> str:
    name, limit = program.name, program.max_blocks
    declared = ", ".join([*program.declarations(""), "uint8_t *workspace", "void *stream"])
    return f"""\
// Launches {name}. Pointers are addresses on the device, and `workspace` has {name}_workspace_bytes there.
#include "{name}.cpp"
{RUNTIME_HEADERS}

extern "C" const size_t {name}_workspace_bytes = {workspace_bytes(program)};

extern "C" void launch_{name}({declared}) {{
    // A larger grid is folded: each block runs every `blocks`-th program.
    int64_t programs = int64_t(grid_x) * grid_y * grid_z;
    uint32_t blocks = programs < {limit} ? programs : {limit};
    if (programs <= 0) return;
{launch_statements(program, f"{name}_kernel", [*program.arguments, *GRID, "blocks"])}
}}
"""


def makefile(library: str, sources: Mapping[str, Program | None]) -> str:
    """`sources` has the stem of each file, with its kernel unless it is host code alone."""
    rules = []
    for stem, program in sources.items():
        options = "-xc++"
        if program:
            arch, base = _ARCH_FLAGS[program.target.arch]
            options = f"-xcce --cce-aicore-arch={arch}{'-vec' * (len(program.cores) == 1)} -D{base}"
        rules.append(f"{stem}.o: {stem}.cpp\n\tbisheng {options} $(FLAGS) -c $< -o $@\n")
    objects, compiles = " ".join(f"{stem}.o" for stem in sources), "\n".join(rules)
    return f"""\
# Builds lib{library}.so with CANN's compiler. This file has not been run against a CANN install.
ASCEND_HOME_PATH ?= /usr/local/Ascend/ascend-toolkit/latest
PTO_ISA_INCLUDE ?= $(ASCEND_HOME_PATH)/include
FLAGS = -std=c++17 -O2 -ffp-contract=off -fPIC
FLAGS += -I$(PTO_ISA_INCLUDE) -I$(ASCEND_HOME_PATH)/include -I$(ASCEND_HOME_PATH)/pkg_inc

lib{library}.so: {objects}
\tbisheng --cce-fatobj-link -shared $^ -L$(ASCEND_HOME_PATH)/lib64 -lruntime -lascendcl -o $@

{compiles}"""
