"""FlashInfer's two paged wrappers, with their own arguments. FlashInfer itself is not needed.

Arguments that only choose among its kernels are accepted. Those for what we lack raise `NotImplementedError`.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tilewright.ops import PagedAttention
from tilewright.runtime.sizes import next_power_of_2

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
]

_QUERY_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_Heads = tuple[int, int, int, int]  # of queries and of keys, a head's size, and a page's
_Layer = tuple[int, int, int, int, torch.dtype]


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"tilewright does not support this value of {name}")


def _unless(value: Any, *usual: Any) -> Any:
    return None if value in usual else value


def _query_dtype(*names: Any) -> torch.dtype:
    q, kv, out = (getattr(torch, name) if isinstance(name, str) else name for name in names)
    _refuse(
        q_data_type=_unless(q, *_QUERY_DTYPES),
        kv_data_type=_unless(kv, q, *_FP8),
        o_data_type=_unless(out, q),
    )
    return q


def _scales(**scales: Any) -> list[float]:
    _refuse(**{name: x for name, x in scales.items() if isinstance(x, Tensor) and x.numel() != 1})
    return [1.0 if x is None else float(x) for x in scales.values()]


class _Wrapper:
    def __init__(
        self, workspace: Tensor, kv_layout: str, use_cuda_graph: bool, indices: Tensor | None
    ) -> None:
        if kv_layout not in ("NHD", "HND"):
            raise KeyError(f"kv_layout must be 'NHD' or 'HND', not {kv_layout!r}")
        if use_cuda_graph and indices is None:
            raise ValueError("use_cuda_graph needs the buffer for the page indices")
        self.device, self.is_cuda_graph_enabled = workspace.device, use_cuda_graph
        self._kv_layout, self._indices = kv_layout, indices
        self._attention: Any = None

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """The buffers are not used: the plan has a workspace of its own."""

    def end_forward(self) -> None:
        """There is nothing to release."""

    def _prepare(self, layer: _Layer, v_size: int, is_invariant: bool, requests: int, tokens: int) -> bool:
        """Whether it made a new workspace. A captured graph holds on to the old one."""
        known, kind = self._attention, (layer, v_size, is_invariant)
        if known and kind == self._kind and requests <= known.max_batch and tokens <= known.max_tokens:
            if tokens <= requests or known.max_tokens > known.max_batch or self.is_cuda_graph_enabled:
                return False
        if known and self.is_cuda_graph_enabled:
            raise ValueError(
                "with use_cuda_graph, a plan must have the first one's heads, and no more tokens"
            )
        most = next_power_of_2(requests)
        self._attention = PagedAttention(
            *layer, self.device, max_batch=most, v_head_dim=v_size, batch_invariant=is_invariant,
            max_tokens=most if tokens <= requests else max(next_power_of_2(tokens), 2 * most),
        )  # fmt: skip
        self._kind: Any = kind
        return True

    def _plan(
        self, batch: tuple[Tensor, ...], tokens: int, seq_lens: Tensor | None, heads: _Heads, v_size: int,
        dtypes: tuple[Any, ...], is_invariant: bool, causal: bool, window_left: int, softcap: float | None,
        sm_scale: float | None,
    ) -> None:  # fmt: skip
        self._dtype = _query_dtype(*dtypes)
        qo_indptr, kv_indptr, indices, last = (x.to(self.device).contiguous() for x in batch)
        is_new = self._prepare((*heads, self._dtype), v_size, is_invariant, len(last), tokens)
        if seq_lens is None:
            lengths = ((kv_indptr.diff() - 1) * heads[3] + last).clamp(min=0)
        else:
            lengths = seq_lens.to(self.device, torch.int32).flatten()
        if self.is_cuda_graph_enabled and self._indices is not None:
            if len(indices) > len(self._indices) or not (is_new or len(last) == len(self._batch[3])):
                raise ValueError(
                    "with use_cuda_graph, the batch size is fixed and the indices must fit their buffer"
                )
            self._indices[: len(indices)].copy_(indices)
            indices, given = self._indices, (qo_indptr, kv_indptr, lengths)
            kept = map(torch.empty_like, given) if is_new else (*self._batch[:2], self._batch[3])
            qo_indptr, kv_indptr, lengths = (old.copy_(new) for old, new in zip(kept, given))
        self._batch: tuple[Tensor, ...] = (qo_indptr, kv_indptr, indices, lengths)
        self._softcap, self._sm_scale, self._size = softcap, sm_scale, heads[2]
        self._tree_mask: Tensor | None = None
        self._share_out(causal, window_left)
        self._is_replanned = False

    def _share_out(self, causal: bool, window_left: int) -> None:
        self._attention.plan(*self._batch, causal=causal, window=None if window_left < 0 else window_left + 1)
        self._causal, self._window_left = causal, window_left

    def _caches(self, cache: Any) -> list[Tensor]:
        halves = cache.unbind(1) if isinstance(cache, Tensor) else cache
        is_by_head = self._kv_layout == "HND"
        return [x[:, None] if x.dim() == 3 else x.transpose(1, 2) if is_by_head else x for x in halves]

    def run(
        self, q: Tensor, paged_kv_cache: Any, *args: Any, q_scale: float | None = None,
        k_scale: float | None = None, v_scale: float | None = None, out: Tensor | None = None,
        lse: Tensor | None = None, return_lse: bool = False, enable_pdl: bool | None = None,
        window_left: int | None = None, sinks: Tensor | None = None, q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None, kv_cache_sf: Any = None,
    ) -> Any:  # fmt: skip
        """The output, or (output, LSE in base 2)."""
        if self._attention is None:
            raise ValueError("there is no plan yet: call plan before run")
        _refuse(
            args=args or None, kv_cache_sf=kv_cache_sf, window_left=_unless(window_left, self._window_left),
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
        )  # fmt: skip
        self._check_queries(q, q_len_per_req)
        if lse is not None and (lse.shape, lse.dtype) != (q.shape[:2], torch.float32):
            raise ValueError(
                f"lse must be float32 of {tuple(q.shape[:2])}, not {lse.dtype} of {tuple(lse.shape)}"
            )
        has_lse = return_lse or lse is not None
        scale = self._size**-0.5 if self._sm_scale is None else self._sm_scale
        q_scale, k_scale, v_scale = _scales(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        found = self._attention.run(
            q, *self._caches(paged_kv_cache), sm_scale=scale * q_scale, softcap=self._softcap or None, sinks=sinks,
            out=out, return_lse=has_lse, k_scale=k_scale, v_scale=v_scale, tree_mask=self._tree_mask,
        )  # fmt: skip
        if not has_lse:
            return found
        lse = torch.mul(found[1], 1 / math.log(2), out=found[1] if lse is None else lse)
        return (found[0], lse) if return_lse else found[0]

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def _check_queries(self, q: Tensor, each: int | None) -> None:
        _refuse(q_len_per_req=each)

    def _set_options(
        self, causal: bool, encoding: str, window_left: int, softcap: float | None, sm_scale: float | None
    ) -> None:
        _refuse(pos_encoding_mode=_unless(encoding, "NONE"))
        if self._attention is None:
            raise ValueError("there is no plan yet: call plan before forward")
        # Each call then plans, so that a graph which captures any of them has the plan.
        self._is_replanned |= (causal, window_left) != (self._causal, self._window_left)
        if self._is_replanned:
            self._share_out(causal, window_left)
        self._softcap, self._sm_scale = softcap, sm_scale


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    """Attention for one new token of each request, or `q_len_per_req`."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        use_tensor_cores: bool = False, paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None, paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto", jit_args: Any = None,
    ) -> None:  # fmt: skip
        _refuse(jit_args=jit_args)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, paged_kv_indices_buffer)
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int,
        head_dim: int, page_size: int, pos_encoding_mode: str = "NONE", window_left: int = -1,
        logits_soft_cap: float | None = None, q_data_type: Any = "float16", kv_data_type: Any = None,
        o_data_type: Any = None, data_type: Any = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, non_blocking: bool = True,
        block_tables: Tensor | None = None, seq_lens: Tensor | None = None, fixed_split_size: int | None = None,
        disable_split_kv: bool = False, q_len_per_req: int = 1,
    ) -> None:  # fmt: skip
        """Shares out one step's work."""
        _refuse(pos_encoding_mode=_unless(pos_encoding_mode, "NONE"))
        qo_indptr = torch.arange(len(indptr), dtype=torch.int32, device=self.device) * q_len_per_req
        self._plan(
            (qo_indptr, indptr, indices, last_page_len), len(last_page_len) * q_len_per_req, seq_lens,
            (num_qo_heads, num_kv_heads, head_dim, page_size), head_dim,
            (q_data_type or data_type or "float16", kv_data_type or data_type, o_data_type),
            disable_split_kv or (fixed_split_size or 0) > 0, True, window_left, logits_soft_cap, sm_scale,
        )  # fmt: skip
        self._each = q_len_per_req

    begin_forward = plan

    def _check_queries(self, q: Tensor, each: int | None) -> None:
        if each not in (None, self._each) or len(q) != self._each * len(self._batch[3]):
            raise ValueError(
                f"q has {len(q)} tokens, but the plan has {len(self._batch[3])} requests of {self._each}"
            )

    def forward(
        self, q: Tensor, paged_kv_cache: Any, pos_encoding_mode: str = "NONE", q_scale: float | None = None,
        k_scale: float | None = None, v_scale: float | None = None, window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, *, return_lse: bool = False,
    ) -> Any:  # fmt: skip
        """The older form of `run`, whose options replace the plan's."""
        self._set_options(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return self.run(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse
        )

    forward_return_lse = functools.partialmethod(forward, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The same with `use_cuda_graph`."""

    def __init__(
        self, workspace_buffer: Tensor, indptr_buffer: Tensor, indices_buffer: Tensor, last_page_len_buffer: Tensor,
        kv_layout: str = "NHD", use_tensor_cores: bool = False,
    ) -> None:  # fmt: skip
        buffers = (indptr_buffer, indices_buffer, last_page_len_buffer)
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper, indptr: Tensor, indices: Tensor, last_page_len: Tensor,
    num_qo_heads: int, num_kv_heads: int, head_dim: int, page_size: int, pos_encoding_mode: str = "NONE",
    window_left: int = -1, logits_soft_cap: float | None = None, q_data_type: Any = None, kv_data_type: Any = None,
    data_type: Any = None, sm_scale: float | None = None, rope_scale: float | None = None,
    rope_theta: float | None = None, non_blocking: bool = True, fixed_split_size: int | None = None,
    disable_split_kv: bool = False, global_override_indptr_cpu: Tensor | None = None,
) -> None:  # fmt: skip
    """What SGLang puts in the place of `plan` after the first step. It keeps that plan's dtype."""
    if self._attention is None:
        raise ValueError("there is no plan yet: call plan before fast_decode_plan")
    BatchDecodeWithPagedKVCacheWrapper.plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, pos_encoding_mode,
        window_left, logits_soft_cap, self._dtype, sm_scale=sm_scale, fixed_split_size=fixed_split_size,
        disable_split_kv=disable_split_kv,
    )  # fmt: skip


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    """Attention for any number of new tokens of each request."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None, paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None, backend: str = "auto",
        jit_args: Any = None, jit_kwargs: Any = None,
    ) -> None:  # fmt: skip
        # For cuDNN, qo_indptr counts elements and not tokens.
        _refuse(jit_args=jit_args, jit_kwargs=jit_kwargs, backend=backend if backend == "cudnn" else None)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, paged_kv_indices_buf)
        self._kept_mask: Tensor | None = None

    def plan(
        self, qo_indptr: Tensor, paged_kv_indptr: Tensor, paged_kv_indices: Tensor, paged_kv_last_page_len: Tensor,
        num_qo_heads: int, num_kv_heads: int, head_dim_qk: int, page_size: int, head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
        window_left: int = -1, logits_soft_cap: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, q_data_type: Any = "float16", kv_data_type: Any = None,
        o_data_type: Any = None, non_blocking: bool = True, prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None, token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None, seq_lens: Tensor | None = None, seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None, max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None, fixed_split_size: int | None = None, disable_split_kv: bool = False,
    ) -> None:  # fmt: skip
        """Shares out one step's work. A `custom_mask` may hide only new tokens."""
        _refuse(
            pos_encoding_mode=_unless(pos_encoding_mode, "NONE"), packed_custom_mask=packed_custom_mask,
            prefix_len_ptr=prefix_len_ptr, token_pos_in_items_ptr=token_pos_in_items_ptr, seq_lens_q=seq_lens_q,
            max_item_len_ptr=max_item_len_ptr,
        )  # fmt: skip
        self._plan(
            (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len), int(qo_indptr[-1]), seq_lens,
            (num_qo_heads, num_kv_heads, head_dim_qk, page_size), head_dim_vo or head_dim_qk,
            (q_data_type, kv_data_type, o_data_type), disable_split_kv or (fixed_split_size or 0) > 0, causal,
            window_left, logits_soft_cap, sm_scale,
        )  # fmt: skip
        if custom_mask is not None:
            attention, self._attention = self._attention, None  # a refused mask leaves no plan
            tree = self._as_tree(custom_mask.to(self.device, torch.bool))
            if self.is_cuda_graph_enabled:  # a graph reads the same memory at every replay
                if self._kept_mask is None:
                    self._kept_mask = tree.new_zeros((attention.max_tokens,) * 2)
                self._kept_mask[: len(tree), : tree.shape[1]] = tree
                tree = self._kept_mask[: len(tree)]
            self._tree_mask, self._attention = tree, attention

    begin_forward = plan

    def _as_tree(self, flat: Tensor) -> Tensor:
        starts, keys, queries = (x.tolist() for x in (self._batch[0], self._batch[3], self._batch[0].diff()))
        tree = flat.new_zeros((starts[-1], max(queries, default=0)))
        sizes = [n * length for n, length in zip(queries, keys)]
        if flat.numel() < sum(sizes):
            raise ValueError(f"custom_mask has {flat.numel()} entries, but the batch needs {sum(sizes)}")
        parts = flat.flatten()[: sum(sizes)].split(sizes)
        for start, n, length, part in zip(starts, queries, keys, parts):
            mask, older = part.view(n, length), max(length - n, 0)
            if not mask[:, :older].all():
                raise NotImplementedError("tilewright does not support hiding older keys with custom_mask")
            tree[start : start + n, max(n - length, 0) : n] = mask[:, older:]
        return tree

    def forward(
        self, q: Tensor, paged_kv_cache: Any, causal: bool = False, pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False, k_scale: float | None = None, v_scale: float | None = None,
        window_left: int = -1, logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, *, return_lse: bool = False,
    ) -> Any:  # fmt: skip
        """The older form of `run`, whose options replace the plan's."""
        self._set_options(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    forward_return_lse = functools.partialmethod(forward, return_lse=True)
