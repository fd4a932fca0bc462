"""`moe` at the shape of Qwen3-30B-A3B, beside torch's grouped matmul and SGLang's Triton kernels.

TILEWRIGHT_SGLANG names a folder in which SGLang's wheel is unpacked; it need not be installed. Both peers get their
pairs sorted by expert for free, while our time includes that. The routes differ from call to call.
"""

from __future__ import annotations

import ast
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.harness import Row, kernel_times, speedup
from tilewright import ops

EXPERTS, SIZE, WIDTH, CHOICES = 128, 2048, 768, 8
TOKENS = (1, 3, 4, 16, 64, 256, 1024, 4096)
Call = Callable[[], torch.Tensor]


def with_torch(x: Any, gate_up: Any, down: Any, ids: Any, shares: Any) -> Call:
    order = ids.flatten().argsort()
    ends = ids.flatten().bincount(minlength=EXPERTS).cumsum(0).int()
    tokens, back, weights = order // CHOICES, order.argsort(), shares.to(x.dtype)[:, None]

    def call() -> torch.Tensor:
        hidden = ops.silu_and_mul(torch._grouped_mm(x[tokens], gate_up.mT, ends))
        results = torch._grouped_mm(hidden, down.mT, ends)[back]
        return (weights @ results.view(-1, CHOICES, SIZE))[:, 0]

    return call


@functools.cache
def read_sglang(folder: Path) -> tuple[Any, dict[int, dict[str, int]]]:
    """Its file of kernels, with no import from the rest of it; and its newest tuning for this shape and card."""
    path, card = (
        next(folder.rglob("fused_moe_triton_kernels.py")),
        torch.cuda.get_device_name().replace(" ", "_"),
    )
    tree = ast.parse(path.read_text())
    own = [node for node in tree.body if isinstance(node, ast.ImportFrom) and "sglang" in (node.module or "")]
    tree.body = [node for node in tree.body if node not in own]
    names: dict[str, Any] = dict.fromkeys(alias.name for node in own for alias in node.names)
    names |= dict.fromkeys(("is_cuda", "is_sm90_supported", "is_arch_support_pdl"), lambda: True)
    names |= dict.fromkeys(
        ("is_hip", "is_batch_invariant_mode_enabled", "get_moe_padding_size"), lambda *_: 0
    )
    names |= {
        "envs": SimpleNamespace(SGLANG_USE_AITER=SimpleNamespace(get=bool)),
        "__name__": "sglang_kernels",
    }
    exec(compile(tree, str(path), "exec"), names)
    tuned = json.loads(max(folder.rglob(f"E={EXPERTS},N={WIDTH},device_name={card}.json")).read_text())
    return SimpleNamespace(**names), {int(tokens): config for tokens, config in tuned.items()}


def aligned(ids: Any, rows: int) -> tuple[Any, Any, Any]:
    """The pairs, padded to whole tiles for each expert; the tiles' experts; and the padded length."""
    pairs, (experts, order) = ids.numel(), ids.flatten().long().sort()
    counts = experts.bincount(minlength=EXPERTS)
    tiles = (counts + rows - 1) // rows
    gaps = tiles * rows - counts
    listed = ids.new_full((min(pairs * rows, pairs + EXPERTS * (rows - 1)),), pairs)
    listed[torch.arange(pairs, device="cuda") + (gaps.cumsum(0) - gaps)[experts]] = order.int()
    return listed, torch.repeat_interleave(tiles).int(), (tiles.sum() * rows).int()


def with_sglang(folder: Path, x: Any, gate_up: Any, down: Any, ids: Any, shares: Any) -> Call:
    sglang, tuned = read_sglang(folder)
    config = dict(tuned[min(tuned, key=lambda tokens: abs(tokens - len(x)))])
    by_tma, routing = config.pop("USE_TMA", False), aligned(ids, config["BLOCK_SIZE_M"])
    both, hidden, results = (x.new_empty(ids.numel(), n) for n in (2 * WIDTH, WIDTH, SIZE))
    out, by_token = torch.empty_like(x), results.view(-1, CHOICES, SIZE)

    def multiply(a: Any, b: Any, c: Any, is_last: bool) -> None:
        sglang.invoke_fused_moe_kernel(
            a, b, None, c, None, None, None, shares, ids, *routing, is_last, 1 if is_last else CHOICES, config,
            sglang.tl.bfloat16, *[False] * 5, b_use_tma=by_tma, filter_expert=False,
        )  # fmt: skip

    def call() -> torch.Tensor:
        multiply(x, gate_up, both, False)
        ops.silu_and_mul(both, out=hidden)  # its own is in CUDA
        multiply(hidden, down, by_token, True)
        sglang.moe_sum_reduce_triton(by_token, out, 1.0)
        return out

    return call


def weights() -> list[torch.Tensor]:
    shapes = (EXPERTS, 2 * WIDTH, SIZE), (EXPERTS, SIZE, WIDTH)
    return [
        torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(shape[2] ** -0.5) for shape in shapes
    ]


def measure(tokens: int, layer: list[torch.Tensor], peers: dict[str, Callable[..., Call]]) -> Iterator[Row]:
    makers = {"tilewright": lambda *given: functools.partial(ops.moe, *given)} | peers
    calls: dict[str, list[Call]] = {name: [] for name in makers}
    for _ in range(count := 8 if tokens < 64 else 2):
        x = torch.randn(tokens, SIZE, dtype=torch.bfloat16, device="cuda")
        scores, ids = torch.randn(tokens, EXPERTS, device="cuda").topk(CHOICES)
        for name, make in makers.items():
            calls[name].append(make(x, *layer, ids.int(), scores.softmax(1)))
    ours = calls["tilewright"][0]().float()
    for name in peers:
        if not (error := float((calls[name][0]() - ours).norm() / ours.norm())) < 0.01:
            raise AssertionError(f"at {tokens} tokens, the result of {name} differs by {error:.2g}")
    times = kernel_times({name: lambda own=own: [c() for c in own] for name, own in calls.items()}, calls=2)
    for name in peers:
        yield speedup(f"{tokens} tokens", {name: time / count for name, time in times.items()}, name, 1.0)


def run() -> Iterator[Row]:
    peers: dict[str, Callable[..., Call]] = {"torch._grouped_mm": with_torch}
    if folder := os.environ.get("TILEWRIGHT_SGLANG"):
        peers["SGLang"] = functools.partial(with_sglang, Path(folder))
    else:
        warnings.warn("TILEWRIGHT_SGLANG is not set, so SGLang is left out", stacklevel=1)
    torch.manual_seed(0)
    layer = weights()
    for tokens in TOKENS:
        yield from measure(tokens, layer, peers)
