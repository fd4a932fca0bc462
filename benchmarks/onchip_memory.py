"""The vendor estimate against the vendor's compiler, and the time that an analysis takes."""

from __future__ import annotations

import json
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import tilewright as tw
import tilewright.language as tl
from benchmarks.harness import Row
from tilewright.runtime.loader import KernelFile

HOLDOUT = Path(__file__).with_name("ub_holdout")


def accuracy(title: str, kernels: Path, verdicts: Path) -> Iterator[Row]:
    file, agreed, errors, seconds = KernelFile(kernels), [], [], {}
    for row in json.loads(verdicts.read_text()):
        kernel, start = file.kernel(row["kernel"]), time.perf_counter()
        report = tw.analyze(kernel, "ascend_npu", row["signature"], row["constexprs"], row["multibuffer"])
        seconds.setdefault(row["kernel"], []).append(time.perf_counter() - start)
        agreed.append(report.vendor_fits == row["fits"])
        errors.append(abs(report.vendor_bytes / row["need_bytes"] - 1))
    title = f"{title}, {len(agreed)} rows"
    yield Row(title, "% of verdicts agree", 100 * statistics.mean(agreed), at_least=95)
    yield Row(title, "% median error", 100 * statistics.median(errors), at_most=10)
    yield Row(title, "% largest error", 100 * max(errors))
    yield Row(title, "ms, slowest kernel", 1e3 * max(map(statistics.median, seconds.values())), at_most=100)


@tw.jit
def long_chain(x_ptr, STEPS: tl.constexpr):
    i = tl.arange(0, 1024)
    total = tl.load(x_ptr + i)
    for step in tl.static_range(1, STEPS):
        total = total * 0.5 + tl.exp(tl.load(x_ptr + step * 1024 + i))
    tl.store(x_ptr + i, total)


def run() -> Iterator[Row]:
    if shared := os.environ.get("TILEWRIGHT_SHARED"):
        yield from accuracy(
            "reference kernels", Path(shared, "data/ub_kernels.py"), Path(shared, "data/ub_verdicts.json")
        )
    yield from accuracy("held-out kernels", HOLDOUT / "kernels.py", HOLDOUT / "verdicts.json")
    for steps in (125, 1250):
        arguments = {"signature": {"x_ptr": "*fp32"}, "constexprs": {"STEPS": steps}}
        count, times = sum(1 for _ in long_chain.lower(**arguments).walk()), []
        for _ in range(3):
            start = time.perf_counter()
            tw.analyze(long_chain, **arguments)
            times.append(time.perf_counter() - start)
        yield Row(
            f"analysis of {count} operations", "us an operation", 1e6 * statistics.median(times) / count
        )
