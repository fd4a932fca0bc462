"""SwiGLU and the KV allocator on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from benchmarks.harness import Row, speedup, wall_times
from tilewright import ops
from tilewright.tolerances import assert_close


def eager_swiglu(up: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def swiglu_rows(rows: int, dtype: torch.dtype) -> Iterator[Row]:
    """All sides allocate their outputs. Eager counts at the faster of its two spellings."""
    up, gate = torch.randn(2, rows, 4096).to(dtype)
    torch.compiler.reset()
    compiled = torch.compile(eager_swiglu, dynamic=False)
    assert_close(ops.swiglu(up, gate), eager_swiglu(up.double(), gate.double()))
    seconds = wall_times(
        {
            "tilewright": lambda: ops.swiglu(up, gate),
            "torch eager": lambda: eager_swiglu(up, gate),
            "in place": lambda: F.silu(gate).mul_(up),
            "torch.compile": lambda: compiled(up, gate),
        }
    )
    seconds["torch eager"] = min(seconds["torch eager"], seconds["in place"])
    work = f"swiglu, {rows}x4096 {str(dtype)[6:]}"
    yield speedup(work, seconds, "torch eager", 2.0)
    yield speedup(work, seconds, "torch.compile", 1.3)


def extend_arguments(batch: int, tokens: int, device: str) -> list[torch.Tensor]:
    """Requests of uneven length that start on a page's edge and fill whole pages of 16."""
    generator = torch.Generator().manual_seed(0)
    pages = torch.bincount(torch.randint(batch, (tokens // 16,), generator=generator), minlength=batch)
    before = 16 * torch.randint(100, (batch,), generator=generator)
    free = torch.randperm(tokens // 16, generator=generator)
    return [
        x.to(device)
        for x in (before, before + 16 * pages, before - 1, free, torch.zeros(tokens, dtype=torch.int64))
    ]


def check_slots(arguments: list[torch.Tensor]) -> None:
    free, out = arguments[3:]
    assert torch.equal(out, (free[:, None] * 16 + torch.arange(16, device=out.device)).flatten())


def growth_row(device: str, timer: Callable[..., dict[str, float]]) -> Row:
    cases = {f"{batch} requests": extend_arguments(batch, 64 * batch, device) for batch in (2560, 25600)}
    seconds = timer({name: lambda a=a: ops.alloc_extend(*a, 16) for name, a in cases.items()})
    for arguments in cases.values():
        check_slots(arguments)
    growth = seconds["25600 requests"] / seconds["2560 requests"]
    return Row("alloc_extend, ten times the requests", "x the time", growth, at_most=11, seconds=seconds)


def run() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for rows in (256, 1024):
            yield from swiglu_rows(rows, dtype)
    yield growth_row("cpu", wall_times)
