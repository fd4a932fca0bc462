"""The planner on a GPU, beside the eight blocking copies that a planner on the host makes before any work."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import tilewright as tw
from benchmarks.harness import Row, kernel_times, wall_times

KV_HEADS, GROUP, PAGE = 8, 4, 16


def contenders(requests: int, max_qlen: int) -> dict[str, Callable[[], object]]:
    """One request in eight has `max_qlen` queries."""
    torch.manual_seed(0)
    queries = torch.where(torch.arange(requests) % 8 == 0, max_qlen, 1)
    contexts = queries + torch.randint(8192, (requests,))
    on_host = [F.pad(x.cumsum(0), (1, 0)).int() for x in (queries, (contexts + PAGE - 1) // PAGE)] + [
        contexts.int()
    ]
    info = tw.ops.get_ps_metadata_info_v1(requests, KV_HEADS, max_qlen)
    results = [torch.empty(shape, dtype=dtype) for shape, dtype in info]
    inputs, buffers = [x.cuda() for x in on_host], [x.cuda() for x in results]
    settings = (GROUP, 256, 128, PAGE)

    def plan() -> None:
        tw.ops.get_ps_metadata_v1(*inputs, GROUP, KV_HEADS, *buffers, *settings)

    def copies() -> None:
        for host, device in zip(on_host, inputs):
            host.copy_(device)
        for host, device in zip(results[1:], buffers[1:]):
            device.copy_(host)

    plan()
    tw.ops.get_ps_metadata_v1(*on_host, GROUP, KV_HEADS, *results, *settings, num_cus=len(results[1]) - 1)
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(buffers[1:], results[1:]))
    return {"tilewright": plan, "eight copies": copies}


def run() -> Iterator[Row]:
    for name, max_qlen in (("decode", 1), ("mixed", 512)):
        calls = contenders(256, max_qlen)
        replayed = kernel_times(
            {"256": calls["tilewright"], "2560": contenders(2560, max_qlen)["tilewright"]}
        )
        yield Row(f"planner, 256 requests, {name}: graph replay", "us", replayed["256"] * 1e6, at_most=25)
        seconds = wall_times(calls, sync=torch.cuda.synchronize)
        share = seconds["tilewright"] / seconds["eight copies"]
        yield Row(f"planner, 256 requests, {name}: eager", "of the copies' time", share, None, 0.5, seconds)
        growth = replayed["2560"] / replayed["256"]
        yield Row(f"planner, 2560 requests, {name}", "x the time of 256", growth, None, 10, replayed)
