"""Importing this registers the ops as `torch.ops.tilewright.*`, for autograd and torch.compile.

A custom op returns either new tensors or nothing, so none of these takes `out=`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright import ops

_library = torch.library.Library("tilewright", "FRAGMENT")


def _op(fake: Callable[..., Any] = lambda *_, **__: None, writes: Sequence[str] = ()) -> Callable[[Any], Any]:
    """`fake` gives the results' shapes and dtypes."""

    def register(function: Any) -> Any:
        op = torch.library.custom_op(f"tilewright::{function.__name__}", function, mutates_args=writes)
        op.register_fake(fake)
        return op

    return register


def _inner_op(fake: Callable[..., Any], writes: Sequence[str]) -> Callable[[Any], Any]:
    """For ops that autograd never sees. `custom_op`'s wrappers would cost several times their launches."""

    def register(function: Any) -> Any:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=writes))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tilewright::{name}", fake, lib=_library)
        return function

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
def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    ops.write_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale)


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
    q: Tensor, k_cache: Tensor, v_cache: Tensor, qo_indptr: Tensor, kv_indptr: Tensor | None, kv_indices: Tensor,
    context_lens: Tensor, causal: bool = True, window: int | None = None, sm_scale: float | None = None,
    softcap: float | None = None, sinks: Tensor | None = None, k_scale: float = 1.0, v_scale: float = 1.0,
    tree_mask: Tensor | None = None, batch_invariant: bool = False,
) -> Tensor:  # fmt: skip
    return ops.paged_attention(**locals())


@_op(lambda q, *rest: (_attended(q, *rest), _lse_like(q)))
def paged_attention_with_lse(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, qo_indptr: Tensor, kv_indptr: Tensor | None, kv_indices: Tensor,
    context_lens: Tensor, causal: bool = True, window: int | None = None, sm_scale: float | None = None,
    softcap: float | None = None, sinks: Tensor | None = None, k_scale: float = 1.0, v_scale: float = 1.0,
    tree_mask: Tensor | None = None, batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return ops.paged_attention(**locals(), return_lse=True)


@_inner_op(lambda *_: None, writes=("order",))
def _plan_attention(
    handle: int, order: Tensor, qo_indptr: Tensor, kv_indptr: Tensor | None, kv_indices: Tensor,
    context_lens: Tensor, causal: bool, window: int | None, validate: bool,
) -> None:  # fmt: skip
    """`order` stands for the plan, which keeps the runs behind it."""
    from tilewright.ops.attention.paged import BY_HANDLE

    batch = (qo_indptr, kv_indptr, kv_indices, context_lens)
    BY_HANDLE[handle].plan(*batch, causal=causal, window=window, validate=validate)


def _new_results(
    handle: int, order: Tensor, kv_indices: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None,
    return_lse: bool, *_: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the LSE; one that is not wanted is empty. Inductor can fail on writes to a graph's own `empty`."""
    return (
        q.new_empty((*q.shape[:2], *v_cache.shape[3:]) if out is None else 0),
        q.new_empty(q.shape[:2] if return_lse else 0, dtype=torch.float32),
    )


@_inner_op(_new_results, writes=("out",))
def _run_attention(
    handle: int, order: Tensor, kv_indices: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None,
    return_lse: bool, sm_scale: float | None, softcap: float | None, sinks: Tensor | None, k_scale: float,
    v_scale: float, tree_mask: Tensor | None, window: int | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from tilewright.ops.attention.paged import BY_HANDLE, Options

    layer = (kv_indices, q, k_cache, v_cache)
    new, lse = _new_results(handle, order, *layer, out, return_lse)
    options = Options(sm_scale, softcap, sinks, k_scale, v_scale, tree_mask, window)
    BY_HANDLE[handle]._launch(
        *layer, new if out is None else out, lse if return_lse else None, out is None, options
    )
    return new, lse


@_op(lambda x, weight, *_: x.new_empty((*x.shape[:-1], len(weight))))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.linear(x, weight, bias)


@_op(_like)
def moe(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    return ops.moe(x, gate_up, down, expert_ids, expert_weights)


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


class _Overwritten(torch.autograd.Function):
    """Tells autograd that an op is about to change `x` in place. Without `undo`, no gradient passes that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, undo: Any, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.name, ctx.undo = name, undo
        ctx.save_for_backward(*sources if undo else ())
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if ctx.undo is None or any(ctx.needs_input_grad[3:]):
            raise RuntimeError(f"tilewright's {ctx.name} has no gradient for these inputs")
        return ctx.undo(grad, *ctx.saved_tensors), *[None] * (len(ctx.needs_input_grad) - 1)


def _note_write(x: Tensor, name: str, undo: Any, *sources: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *sources)):
        _Overwritten.apply(x, name, undo, *sources)


def _rope_for_autograd(
    q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> None:
    def turned_back(grad: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        grad = grad.clone(memory_format=torch.contiguous_format)
        rope(grad, grad.new_empty((len(grad), 0, grad.shape[2])), positions, cos, -sin, interleaved)
        return grad

    for x in (q, k):
        _note_write(x, "rope", turned_back, positions, cos, sin)
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        rope(q, k, positions, cos, sin, interleaved)


def _write_kv_for_autograd(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> None:
    _note_write(k_cache, "write_kv", None, k)
    _note_write(v_cache, "write_kv", None, v)
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        write_kv(k, v, k_cache, v_cache, *rest)


# torch takes no backward formula for a custom op that writes in place, and would pass gradients through unchanged.
for _key in ("AutogradCPU", "AutogradCUDA"):
    _library.impl("rope", _rope_for_autograd, _key)
    _library.impl("write_kv", _write_kv_for_autograd, _key)

swiglu.register_autograd(_swiglu_gradients, setup_context=_save_inputs)
silu_and_mul.register_autograd(_silu_and_mul_gradient, setup_context=_save_inputs)
rms_norm.register_autograd(_rms_norm_gradients, setup_context=_save_inputs)
