"""Importing this registers the ops as `torch.ops.tilewright.*`, for autograd and torch.compile.

A custom op returns either new tensors or nothing, so none of these takes `out=`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright import ops


def _op(fake: Callable[..., Any] = lambda *_, **__: None, writes: Sequence[str] = ()) -> Callable[[Any], Any]:
    """`fake` gives the results' shapes and dtypes."""

    def register(function: Any) -> Any:
        op = torch.library.custom_op(f"tilewright::{function.__name__}", function, mutates_args=writes)
        op.register_fake(fake)
        return op

    return register


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _lse_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:2], dtype=torch.float32)


def _attended(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any, **__: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], v_cache.shape[3]))


@_op(lambda up, gate: up.new_empty(torch.broadcast_shapes(up.shape, gate.shape)))
def swiglu(up: Tensor, gate: Tensor) -> Tensor:
    return ops.swiglu(up, gate)


@_op(lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)))
def silu_and_mul(x: Tensor) -> Tensor:
    return ops.silu_and_mul(x)


@_op(_like)
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return ops.rms_norm(x, weight, eps)


@_op(lambda x, *_: (_like(x), _like(x)))
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    return ops.add_rms_norm(x, residual, weight, eps)


@_op(_like)
def softmax(x: Tensor) -> Tensor:
    return ops.softmax(x)


@_op(writes=("q", "k"))
def rope(
    q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> None:
    ops.rope(q, k, positions, cos, sin, interleaved)


@_op(writes=("k_cache", "v_cache"))
def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    ops.write_kv(k, v, k_cache, v_cache, slots)


@_op(writes=("out_indices",))
def alloc_extend(
    prefix_lens: Tensor, seq_lens: Tensor, last_loc: Tensor, free_pages: Tensor, out_indices: Tensor, page_size: int
) -> None:  # fmt: skip
    ops.alloc_extend(prefix_lens, seq_lens, last_loc, free_pages, out_indices, page_size)


@_op(writes=("out_indices",))
def alloc_decode(
    seq_lens: Tensor, last_loc: Tensor, free_pages: Tensor, out_indices: Tensor, page_size: int
) -> None:
    ops.alloc_decode(seq_lens, last_loc, free_pages, out_indices, page_size)


@_op(
    writes=(
        "work_metadata_ptrs",
        "work_indptr",
        "work_info",
        "reduce_indptr",
        "reduce_final_map",
        "reduce_partial_map",
    )
)
def get_ps_metadata_v1(
    seqlens_qo_indptr: Tensor, pages_kv_indptr: Tensor, context_lens: Tensor, gqa_ratio: int, num_heads_k: int,
    work_metadata_ptrs: Tensor, work_indptr: Tensor, work_info: Tensor, reduce_indptr: Tensor,
    reduce_final_map: Tensor, reduce_partial_map: Tensor, qhead_granularity: int = 1, qlen_granularity: int = 256,
    kvlen_granularity: int = 16, block_size: int = 16, is_causal: bool = True, need_lse: bool = False,
    num_cus: int | None = None,
) -> None:  # fmt: skip
    ops.get_ps_metadata_v1(**locals())


@_op(_attended)
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor,
    context_lens: Tensor, causal: bool = True, window: int | None = None, sm_scale: float | None = None,
    softcap: float | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return ops.paged_attention(
        q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, context_lens, causal=causal, window=window,
        sm_scale=sm_scale, softcap=softcap, sinks=sinks,
    )  # fmt: skip


@_op(lambda q, *rest: (_attended(q, *rest), _lse_like(q)))
def paged_attention_with_lse(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor,
    context_lens: Tensor, causal: bool = True, window: int | None = None, sm_scale: float | None = None,
    softcap: float | None = None, sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return ops.paged_attention(
        q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, context_lens, causal=causal, window=window,
        sm_scale=sm_scale, softcap=softcap, sinks=sinks, return_lse=True,
    )  # fmt: skip


@_op(lambda outs, lses: (_like(outs[0]), _lse_like(outs[0])))
def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return ops.merge_states(outs, lses)


@_op(lambda grad, up, gate: (_like(grad), _like(grad)))
def _swiglu_backward(grad: Tensor, up: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    from tilewright.ops.gradients import swiglu_backward

    return swiglu_backward(grad, up, gate)


@_op(lambda grad, x, weight, eps: (_like(x), _like(weight)))
def _rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from tilewright.ops.gradients import rms_norm_backward

    return rms_norm_backward(grad.contiguous(), x.contiguous(), weight.contiguous(), eps)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))
    ctx.numbers = [x for x in inputs if not isinstance(x, Tensor)]


def _swiglu_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    inputs = ctx.saved_tensors
    return tuple(wide.sum_to_size(x.shape) for wide, x in zip(_swiglu_backward(grad, *inputs), inputs))


def _silu_and_mul_gradient(ctx: Any, grad: Tensor) -> Tensor:
    gate, up = ctx.saved_tensors[0].chunk(2, -1)
    return torch.cat(_swiglu_backward(grad, up, gate)[::-1], -1)


def _rms_norm_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *_rms_norm_backward(grad, *ctx.saved_tensors, *ctx.numbers), None


swiglu.register_autograd(_swiglu_gradients, setup_context=_save_inputs)
silu_and_mul.register_autograd(_silu_and_mul_gradient, setup_context=_save_inputs)
rms_norm.register_autograd(_rms_norm_gradients, setup_context=_save_inputs)
