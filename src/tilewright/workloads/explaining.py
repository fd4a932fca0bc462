"""Says in words what fusion did to a plan."""

from __future__ import annotations

from collections import Counter

from tilewright.workloads.batches import Batch
from tilewright.workloads.plan import BatchPlan


def explanation(name: str, plan: BatchPlan, unfused: str | None, launches: int, dependent: int) -> str:
    lines = [f"{name}: {plan.task_count:,} tasks in {launches:,} launches on {plan.target}"]
    if plan.machine is None:
        lines.append(f"Nothing is fused, as {unfused or 'that is for cpu and GPUs'}.")
    if dependent:
        lines.append(f"{dependent:,} are dependent launches.")
    if plan.scratch_count:
        lines.append(
            f"{plan.scratch_count:,} scratch tensors are still in use, in {plan.scratch_bytes:,} bytes."
        )
    for text, count in Counter(_described(batch) for batch in plan.batches if batch.count).items():
        title, _, rest = text.partition("\n")
        lines += ["", title + (f", {count:,} times" if count > 1 else ""), *rest.splitlines()]
    return "\n".join(lines) + "\n"


def _described(batch: Batch) -> str:
    places = ", ".join(
        dict.fromkeys(f"{call.site.call.loc.file}:{call.site.call.loc.line}" for call in batch.calls)
    )
    title = f"{'Fused: ' * bool(batch.members)}{batch.title} ({places})"
    return "\n  ".join([title, *batch.steps, *batch.refusals])
