"""A workload as C++: a launch for each group of tasks, in which each core runs the tasks placed on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.backends.ascend import host
from tilewright.backends.ascend.program import Program
from tilewright.backends.ascend.regions import Region, region_of, regions_of
from tilewright.backends.c.scalars import c_type
from tilewright.backends.dispatch import Dispatch, PlacedTask
from tilewright.buffers import Buffer
from tilewright.ir import Names, Value

_LAUNCH = "const int64_t *table, uint32_t blocks, uint8_t *workspace, void *stream"


def dispatch_files(dispatch: Dispatch) -> dict[str, str]:
    name, groups = Names().fresh(dispatch.name), [(group, list(group.tasks())) for group in dispatch.groups]
    executables: list[Any] = list(dict.fromkeys(group.executable for group, _ in groups if group.executable))
    stems = {executable: f"{executable.program.name}_tasks{k}" for k, executable in enumerate(executables)}
    programs = {stem: executable.program for executable, stem in stems.items()}
    records = [task.record for _, tasks in groups for task in tasks if task.record]
    regions = regions_of(a for record in records for a in record.arguments if isinstance(a, Buffer))
    table: list[tuple[str, list[tuple[int, int]]]] = []
    statements = []
    for group, tasks in groups:
        if group.executable is None:
            statements += [f"aclrtSynchronizeStream(stream); host_task({task.id});" for task in tasks]
            continue
        one_by_one = group.serial or programs[stems[group.executable]].runs_alone
        for batch in [[task] for task in tasks] if one_by_one else [tasks]:
            start = sum(len(words) for _, words in table)
            table += _rows(batch, programs[stems[group.executable]].params, dispatch.workers, regions)
            statements.append(
                f"launch_{stems[group.executable]}(table + {start}, {dispatch.workers}, workspace, stream);"
            )
    workspace = dispatch.workers * max((e.program.report.workspace_bytes for e in executables), default=0)
    files = {f"{stem}.cpp": _task_kernel(program, stem) for stem, program in programs.items()}
    files["dispatch.cpp"] = _driver(name, list(programs), regions, table, statements, workspace)
    files["Makefile"] = host.makefile(name, {**programs, "dispatch": None})
    return {f"dispatch/{file}": text for file, text in files.items()}


def _rows(
    tasks: Sequence[PlacedTask], params: Sequence[Value], workers: int, regions: Sequence[Region]
) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Where each core's tasks start, and then the tasks. A word is a number, or an offset into a buffer."""
    yield (
        "the first task of each core",
        [(-1, sum(task.worker < core for task in tasks)) for core in range(workers + 1)],
    )
    for task in sorted(tasks, key=lambda task: (task.worker, task.id)):
        assert task.record is not None
        words = []
        for param, argument in zip(params, task.record.arguments):
            if isinstance(argument, Buffer):
                region = region_of(argument, regions)
                words.append((regions.index(region), argument.address - region.low))
            else:
                words.append((-1, host.slot_bits(argument, param.dtype)))
        yield (
            f"task {task.id} on core {task.worker}",
            [*words, *((-1, extent) for extent in task.record.grid)],
        )


def _task_kernel(program: Program, stem: str) -> str:
    kinds = ["uint8_t *" if p.dtype.is_ptr() else c_type(p.dtype) for p in program.params] + ["int32_t"] * 3
    words = [
        f"reinterpret_cast<__gm__ uint8_t *>(task[{k}])"
        if kind.endswith("*")
        else f"*reinterpret_cast<__gm__ const {kind} *>(task + {k})"
        for k, kind in enumerate(kinds)
    ]
    arguments = ",\n            ".join([*words, "0, 1, workspaces, flags"])
    return f"""\
{program.definitions(stem)}{host.RUNTIME_HEADERS}

extern "C" __global__ AICORE void {stem}_kernel(__gm__ const int64_t *table, uint32_t cores,
        __gm__ uint8_t *workspaces, uint64_t flags) {{
    for (int64_t number = table[get_block_idx()]; number < table[get_block_idx() + 1]; ++number) {{
        __gm__ const int64_t *task = table + cores + 1 + number * {len(kinds)};
        {stem}({arguments});
    }}
}}

extern "C" void launch_{stem}({_LAUNCH}) {{
{host.launch_statements(program, f"{stem}_kernel", ["table", "blocks"])}
}}
"""


def _driver(
    name: str,
    stems: Sequence[str],
    regions: Sequence[Region],
    table: Sequence[tuple[str, list[tuple[int, int]]]],
    statements: Sequence[str],
    workspace: int,
) -> str:
    count = sum(len(words) for _, words in table)
    rows = [
        " ".join(f"{{{buffer}, {value}LL}}," for buffer, value in words) + f"  // {what}"
        for what, words in table
    ]
    lines = [
        f"// The workload {name}. `buffers` has its arrays on the device, in the order of their first use:",
        *(f"//   buffers[{k}]: {region.high - region.low} bytes" for k, region in enumerate(regions)),
        "// `table` and `workspace` are on the device too, with the sizes below.",
        "#include <cstddef>\n#include <cstdint>\n#include <vector>",
        host.RUNTIME_HEADERS,
        "",
        *(f'extern "C" void launch_{stem}({_LAUNCH});' for stem in stems),
        f'extern "C" const size_t {name}_table_bytes = {8 * count}, {name}_workspace_bytes = {workspace};',
        "",
        "static const struct { int buffer; int64_t value; } words[] = {",
        *(f"    {row}" for row in (*rows, "{-1, 0},")),
        "};",
        "",
        f'extern "C" void run_{name}(uint8_t *const *buffers, int64_t *table, uint8_t *workspace,',
        "        void (*host_task)(int64_t id), void *stream) {",
        "    std::vector<int64_t> filled;",
        "    for (auto word : words)",
        "        filled.push_back(word.value + (word.buffer < 0 ? 0 : int64_t(buffers[word.buffer])));",
        f"    aclrtMemcpy(table, {name}_table_bytes, filled.data(), {name}_table_bytes, ACL_MEMCPY_HOST_TO_DEVICE);",
        *(f"    {statement}" for statement in statements),
        "}\n",
    ]
    return "\n".join(lines)
