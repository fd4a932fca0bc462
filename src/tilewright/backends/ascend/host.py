"""What goes with a kernel on the host: its launcher, a build file, and a workload's dispatch."""

from __future__ import annotations

from tilewright.backends.ascend.program import GRID, Program

_ARCH_FLAGS = {"A2A3": ("dav-c220", "MEMORY_BASE"), "A5": ("dav-c310", "REGISTER_BASE")}
_RUNTIME_HEADER = "#ifndef __CPU_SIM\n#include <runtime/rt.h>\n#endif\n"
_FLAG_ADDRESS = "\n    uint32_t length = 0;\n    rtGetC2cCtrlAddr(&flags, &length);"


def launcher_declaration(program: Program) -> str:
    arguments = ", ".join([*program.declarations(""), "uint8_t *workspace", "void *stream"])
    return f'extern "C" void launch_{program.name}({arguments})'


def workspace_bytes(program: Program) -> int:
    return program.report.workspace_bytes * program.max_blocks


def launcher(program: Program) -> str:
    name, limit = program.name, program.max_blocks
    passed = ", ".join([*program.arguments, *GRID, "blocks", "workspace", "flags"])
    needs_flags = "idle" in program.cores
    return f"""\
// Launches {name}. Pointers are addresses on the device, and `workspace` has {name}_workspace_bytes there.
#include "{name}.cpp"
{_RUNTIME_HEADER * needs_flags}
extern "C" const size_t {name}_workspace_bytes = {workspace_bytes(program)};

{launcher_declaration(program)} {{
    // A larger grid is folded: each block runs every `blocks`-th program.
    int64_t programs = int64_t(grid_x) * grid_y * grid_z;
    uint32_t blocks = programs < {limit} ? programs : {limit};
    uint64_t flags = 0;
    if (programs <= 0) return;
#ifdef __CPU_SIM
    tw::sim::launch(NPUArch::{program.target.arch}, blocks, {len(program.cores)}, [&] {{ {name}_kernel({passed}); }});
#else{_FLAG_ADDRESS * needs_flags}
    {name}_kernel<<<blocks, nullptr, stream>>>({passed});
#endif
}}
"""


def makefile(program: Program) -> str:
    name, (arch, base) = program.name, _ARCH_FLAGS[program.target.arch]
    arch += "-vec" * (len(program.cores) == 1)
    return f"""\
# Builds lib{name}.so with CANN's compiler. This file has not been run against a CANN install.
ASCEND_HOME_PATH ?= /usr/local/Ascend/ascend-toolkit/latest
PTO_ISA_INCLUDE ?= $(ASCEND_HOME_PATH)/include

lib{name}.so: {name}_launch.cpp {name}.cpp
\tbisheng -xcce --cce-aicore-arch={arch} -D{base} -std=c++17 -O2 -fPIC -shared \\
\t\t-I$(PTO_ISA_INCLUDE) -I$(ASCEND_HOME_PATH)/include -I$(ASCEND_HOME_PATH)/pkg_inc \\
\t\t-L$(ASCEND_HOME_PATH)/lib64 $< -lruntime -o $@
"""
