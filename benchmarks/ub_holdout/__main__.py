"""`python -m benchmarks.ub_holdout` asks the vendor's compiler about each kernel again, and rewrites verdicts.json."""

from __future__ import annotations

import itertools
import json
from dataclasses import asdict
from pathlib import Path

from tilewright.backends.ascend.vendor import ask_about_source
from tilewright.runtime.loader import KernelFile

KERNELS = Path(__file__).with_name("kernels.py")
POINTEES = {"ptr": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "i8", "i32": "i32", "i64": "i64"}


def type_of(parameter: str) -> str:
    """A pointer's name ends in its type."""
    if "_" in parameter:
        return f"*{POINTEES[parameter.rpartition('_')[2]]}"
    return "fp32" if parameter in ("alpha", "beta") else "i32"


def main() -> None:
    file, rows = KernelFile(KERNELS), []
    for name, block, multibuffer in itertools.product(
        file.kernel_names, (4096, 8192, 16384, 32768), (False, True)
    ):
        signature = {parameter: type_of(parameter) for parameter in file.kernel(name).arg_names[:-1]}
        job = {"signature": signature, "constexprs": {"BLOCK": block}, "multibuffer": multibuffer}
        rows.append({"kernel": name, **job, **asdict(ask_about_source(KERNELS.read_text(), name, **job))})
    KERNELS.with_name("verdicts.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    main()
