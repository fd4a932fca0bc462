"""`python -m benchmarks [NAME ...] [--json]`. Each benchmark is a module whose `run()` yields rows."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import platform
import re
import sys
import traceback
from pathlib import Path

import torch

from benchmarks.harness import Row

# A benchmark whose name starts with gpu_ needs one.
NAMES = [
    "cpu_kernels",
    "cpu_ordinary",
    "cpu_ordinary_compiled",
    "cpu_ops",
    "onchip_memory",
    "gpu_ops",
    "cpu_workloads",
    "cpu_fusion",
    "cpu_attention",
    "gpu_kernels",
    "gpu_hopper",
    "gpu_workloads",
    "gpu_fusion",
    "gpu_planner",
    "gpu_attention",
    "gpu_attention_forms",
    "cpu_serving",
    "cpu_transformers",
    "cpu_latency",
    "cpu_llama_cpp",
    "cpu_divergence",
    "gpu_dense",
    "gpu_experts",
    "gpu_steps",
    "gpu_serving",
]


def hardware(name: str) -> str:
    if name.startswith("gpu_"):
        return torch.cuda.get_device_name()
    from tilewright.backends.cpu.isa import chosen_isa

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{model[1] if model else platform.machine()}, {chosen_isa().name}, {torch.get_num_threads()} threads"
    )


def describe(row: Row) -> str:
    goals = [
        f"{sign} {goal:g}" for sign, goal in ((">=", row.at_least), ("<=", row.at_most)) if goal is not None
    ]
    verdict = f"{'met' if row.met else 'MISSED'} {goals[0]}" if goals else ""
    times = ", ".join(f"{name} {seconds * 1e6:,.1f} us" for name, seconds in row.seconds.items())
    return f"{row.work:52} {row.value:8.3f} {row.measure:24} {verdict:14} {times}"


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measures tilewright beside its peers."
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; by default all that can run"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON list instead of a table")
    args = parser.parse_args()
    usable = [name for name in NAMES if not name.startswith("gpu_") or torch.cuda.is_available()]
    for name in set(args.names) - set(usable):
        parser.error(f"{name} needs a GPU" if name in NAMES else f"there is no benchmark {name!r}")
    records, status = [], 0
    for name in args.names or usable:
        print(
            f"== {name}: {hardware(name)}, torch {torch.__version__}",
            file=sys.stderr if args.json else sys.stdout,
        )
        try:
            for row in importlib.import_module(f"benchmarks.{name}").run():
                records.append(
                    {"benchmark": name, "hardware": hardware(name), "met": row.met, **dataclasses.asdict(row)}
                )
                print(describe(row), file=sys.stderr if args.json else sys.stdout, flush=True)
        except Exception:  # the others' figures are still worth having
            traceback.print_exc()
            status = 1
    if args.json:
        print(json.dumps(records, indent=1))
    return status


if __name__ == "__main__":
    sys.exit(main())
