"""Ops of torch's that have no kernel for a CPU, and that tests take their references from."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from tilewright.testing.devices import unobserved
from tilewright.testing.dispatch import present_kernel


def provide(library: Any) -> None:
    kernels: dict[str, Any] = {"_flash_attention_forward": _flash_attention}
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernels |= dict.fromkeys((f"{name}.dtype", f"{name}.dtype_out"), functools.partial(_product, name))
    for name, kernel in kernels.items():
        if torch._C._dispatch_has_kernel(f"aten::{name}") and not present_kernel(f"aten::{name}", "CPU"):
            library.m.impl(name, "CPU", unobserved()(kernel), False)


def _product(name: str, *args: Any, out: Any = None, **factors: Any) -> Any:
    *operands, dtype = args
    wide = torch.promote_types(dtype, torch.float32)
    result = getattr(torch, name)(*(x.to(wide) for x in operands), **factors).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _flash_attention(q: Any, k: Any, v: Any, starts: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
    """On [batch, tokens, heads, d]. The last query lines up with the last key."""
    *_, dropout, is_causal, _ = args
    scale, left, right = (
        options.pop(name, None) for name in ("scale", "window_size_left", "window_size_right")
    )
    if starts is not None or dropout or any(value is not None for value in options.values()):
        raise NotImplementedError(
            "the stand-in GPU has flash attention only for whole batches, with no dropout or bias"
        )
    keys, values = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * (
        q.shape[3] ** -0.5 if scale is None else scale
    )
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    left, right = (math.inf if x is None or x < 0 else x for x in (left, 0 if is_causal else right))
    scores.masked_fill_((ahead < -left) | (ahead > right), -math.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3).nan_to_num(0), values).to(q.dtype).contiguous()
    lse = scores.logsumexp(3).nan_to_num(math.nan, math.inf, math.inf)  # +inf for a query that sees no key
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)
