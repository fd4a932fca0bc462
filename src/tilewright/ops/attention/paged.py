"""Attention over a paged KV cache, for any mix of decode and prefill."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
import weakref
from typing import Any, NamedTuple

from tilewright.ir import types
from tilewright.ops import arrays
from tilewright.ops.arrays import address_of, integer, layout_of
from tilewright.ops.attention import checks, kernels, merging, planning
from tilewright.ops.attention.tilings import Tiling, tilings_for
from tilewright.ops.planner.tiles import NO_LIMIT

# A traced graph names its object by a number.
BY_HANDLE: weakref.WeakValueDictionary[int, PagedAttention] = weakref.WeakValueDictionary()
_handles = itertools.count()


class Options(NamedTuple):
    """Of one layer."""

    sm_scale: float | None
    softcap: float | None
    sinks: Any
    k_scale: float
    v_scale: float
    tree_mask: Any
    window: int | None


class _Phase(NamedTuple):
    """Decode or prefill: its part of the plan, and room for its partial results."""

    tiling: Tiling
    programs: int
    shares: int
    table: Any
    partials: Any
    slot_rows: int
    tickets: Any  # the counter from which programs draw items, if they do


class PagedAttention:
    """Call `plan` once per step, then `run` once per layer.

    Both only launch kernels, on a workspace that is made here, so they can be captured in a CUDA graph, recorded
    in a workload or traced by torch.compile. One object serves one stream at a time. `num_cus` defaults to the
    device's. With `batch_invariant`, a request's bits depend on neither its batch nor how its prompt was chunked.
    """

    def __init__(
        self,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        dtype: Any,
        device: Any,
        *,
        max_batch: int,
        max_tokens: int,
        v_head_dim: int | None = None,
        num_cus: int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        v_size = head_dim if v_head_dim is None else v_head_dim
        self._heads = heads = checks.check_heads(
            num_qo_heads, num_kv_heads, head_dim, v_size, page_size, dtype, device
        )
        self.max_batch = integer("max_batch", max_batch, 0)
        self.max_tokens = integer("max_tokens", max_tokens, 0, NO_LIMIT // heads.qo_heads)
        units = arrays.compute_units(heads.device) if num_cus is None else integer("num_cus", num_cus)
        tilings = tilings_for(
            heads.device, heads.group, heads.k_size, heads.v_size, heads.dtype, batch_invariant
        )

        # With no more tokens than requests, prefill is too unlikely to be worth a launch in every run.
        self._group, self._spread = heads.group // tilings.spread, tilings.spread
        rows = self.max_tokens * self._group
        is_unlikely = self.max_tokens <= self.max_batch and not batch_invariant
        decode_only = is_unlikely or rows <= tilings.most_decode_rows
        kinds = (tilings.decode,) if decode_only else (tilings.decode, tilings.prefill)
        capacity = self.max_batch + rows // min(tiling.rows for tiling in kinds)
        self._width = max(capacity, planning.TOTALS, *(units * tiling.shares for tiling in kinds)) + 1
        self._tables = arrays.empty(
            (len(kinds), planning.TABLE_ROWS.value, self._width), types.i64, heads.device
        )
        self._phases = [self._phase(tiling, units, self._tables[k]) for k, tiling in enumerate(kinds)]
        self._units, self._merge_programs = units, units * tilings.merge_programs
        self._most_decode_rows = tilings.most_decode_rows

        first, last = self._phases[0], self._phases[-1]
        self._plan_sizes = (
            *(self._width, capacity, NO_LIMIT - 1 if decode_only else tilings.most_decode_rows),
            *(first.shares, last.shares, heads.qo_heads // self._group, heads.page_size, self._group),
            *((t.rows, t.unit_keys, t.overhead, t.margin) for t in (first.tiling, last.tiling)),
            tilings.small_item,
        )
        self._merge_buffers = (
            first.table,
            first.partials,
            *((None, None) if decode_only or batch_invariant else (last.table, last.partials)),
        )
        self._merge_sizes = (
            *(heads.qo_heads, self._group, heads.v_size),
            *((p.slot_rows, p.tiling.merge, batch_invariant) for p in (first, last)),
        )
        self._kv_indices: Any = None
        self._needs: checks.Needs | None = None
        self._window = NO_LIMIT
        self._torch: Any = sys.modules.get("torch")
        if self._torch:
            importlib.import_module("tilewright.ops.torch_ops")
            self._handle, self._order = next(_handles), self._torch.zeros(1, device=heads.device)
            BY_HANDLE[self._handle] = self

    def _phase(self, tiling: Tiling, units: int, table: Any) -> _Phase:
        heads, shares, rows = self._heads, units * tiling.shares, tiling.slot_rows or tiling.rows
        partials = arrays.empty((2 * shares, rows * (heads.v_size + 2)), types.fp32, heads.device)
        tickets = table[0, planning.TICKETS.value :][:1] if tiling.specialized or tiling.segments else None
        return _Phase(tiling, units * tiling.programs, shares, table, partials, rows, tickets)

    @property
    def workspace_bytes(self) -> int:
        """The memory held for plans and partial results."""
        return self._tables.nbytes + sum(phase.partials.nbytes for phase in self._phases)

    def plan(
        self,
        qo_indptr: Any,
        kv_indptr: Any,
        kv_indices: Any,
        context_lens: Any,
        *,
        causal: bool = True,
        window: int | None = None,
        validate: bool = False,
    ) -> None:
        """Shares out one step's work. `run` reads `kv_indices` in place, so leave it as it is until then.

        With no `kv_indptr`, `kv_indices` is a block table: [requests, pages].
        """
        if self._torch and self._torch.compiler.is_compiling():
            self._torch.ops.tilewright._plan_attention(
                self._handle,
                self._order,
                qo_indptr,
                kv_indptr,
                kv_indices,
                context_lens,
                causal,
                window,
                validate,
            )
            self._kv_indices = kv_indices
            return
        heads, listed = self._heads, layout_of("kv_indices", kv_indices)
        requests = checks.check_batch(
            heads, self.max_batch, listed, layout_of("qo_indptr", qo_indptr), _layout_if("kv_indptr", kv_indptr),
            layout_of("context_lens", context_lens),
        )  # fmt: skip
        window, needs = _window(window), None
        if (validate or heads.device == "cpu") and not arrays.is_recording():
            needs = checks.check_batch_data(
                heads, self.max_tokens, kv_indices, (qo_indptr, kv_indptr, context_lens)
            )
        planning.plan_attention[(len(self._phases),)](
            self._tables, qo_indptr, (listed.strides[0], listed.shape[1]) if kv_indptr is None else kv_indptr,
            context_lens, requests, min(listed.shape[0], NO_LIMIT), 1 if causal else 0, window, *self._plan_sizes,
            512, num_warps=16,
        )  # fmt: skip
        self._kv_indices, self._needs, self._window = kv_indices, needs, window

    def run(
        self,
        q: Any,
        k_cache: Any,
        v_cache: Any,
        *,
        sm_scale: float | None = None,
        softcap: float | None = None,
        sinks: Any = None,
        out: Any = None,
        return_lse: bool = False,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        tree_mask: Any = None,
        window: int | None = None,
    ) -> Any:
        """The output [tokens, qo_heads, v_head_dim], or (output, LSE) with `return_lse`.

        `window` is this layer's, at most the plan's. The caches hold their values divided by the two scales.
        """
        if self._kv_indices is None:
            raise ValueError("there is no plan yet: call plan before run")
        heads, owns_out = self._heads, out is None
        options = Options(sm_scale, softcap, sinks, k_scale, v_scale, tree_mask, window)
        if self._torch and self._torch.compiler.is_compiling():
            with self._torch.no_grad():
                new, lse = self._torch.ops.tilewright._run_attention(
                    self._handle,
                    self._order,
                    self._kv_indices,
                    q,
                    k_cache,
                    v_cache,
                    out,
                    return_lse,
                    *options,
                )
            out = new if owns_out else out
        else:
            queries = layout_of("q", q)
            rows = (*queries.shape[:1], heads.qo_heads)
            out = (
                arrays.empty((*rows, heads.v_size), heads.dtype, heads.device, queries.is_torch)
                if owns_out
                else out
            )
            lse = arrays.empty(rows, types.fp32, heads.device, queries.is_torch) if return_lse else None
            self._launch(self._kv_indices, q, k_cache, v_cache, out, lse, owns_out, options)
        return (out, lse) if return_lse else out

    def _launch(
        self,
        kv_indices: Any,
        q: Any,
        k_cache: Any,
        v_cache: Any,
        out: Any,
        lse: Any,
        owns_out: bool,
        options: Options,
    ) -> None:
        heads, sinks, tree_mask = self._heads, options.sinks, options.tree_mask
        queries, keys, values = (
            layout_of("q", q),
            layout_of("k_cache", k_cache),
            layout_of("v_cache", v_cache),
        )
        results, tree = layout_of("out", out), _layout_if("tree_mask", tree_mask)
        checks.check_layer(heads, queries, keys, values, results, _layout_if("sinks", sinks), tree)
        tokens, pages = queries.shape[0], keys.shape[0]
        if self._needs is not None:
            checks.check_needs(self._needs, queries, keys, tree)
        elif tokens > self.max_tokens:
            raise ValueError(f"q has {tokens} tokens, but max_tokens is {self.max_tokens}")
        if tokens and not pages:
            raise ValueError("the cache has no pages")
        if not owns_out:
            arrays.check_output("out", out, results)
            checks.check_out_apart(
                (results, queries, keys, values), *map(address_of, (out, q, k_cache, v_cache))
            )
        scale, softcap, v_scale, window = self._numbers(options, values)
        if heads.v_size < heads.k_size and (values.strides, values.dtype) == (keys.strides, keys.dtype):
            v_cache = None if address_of(v_cache) == address_of(k_cache) else v_cache
        if not tokens:
            return
        layer = (
            kv_indices, q, k_cache, v_cache, out, lse, sinks, scale, softcap, v_scale, window,
            tree and (tree_mask, *tree.strides, tree.shape[1]), self._width, tokens, pages - 1, *queries.strides,
            *keys.strides, *values.strides, *results.strides, scale > 0,
            heads.qo_heads, self._group, self._spread, heads.k_size, heads.v_size, heads.page_size,
        )  # fmt: skip
        is_regular = (
            _has_aligned_rows(queries, keys, values)
            and not (address_of(q) | address_of(k_cache) | (0 if v_cache is None else address_of(v_cache)))
            % 16
            and (v_cache is None or heads.k_size <= 256)
        )
        for (planned, _, shares, table, partials, slot_rows, tickets), grid in zip(
            self._phases, self._grids(tokens)
        ):
            tiling = planned.suited(keys.dtype.is_fp8(), is_regular)
            kernels.attend[(grid,)](
                table, partials, slot_rows, tickets, shares, *layer, tiling.rows, tiling.keys, planned.unit_keys,
                planned.segments > 0, tiling.peel, tiling.paired, tiling.specialized, num_warps=tiling.warps,
                num_stages=tiling.stages, specialize=tiling.specialized,
                launch_pdl=table is not self._phases[0].table,
            )  # fmt: skip
        merging.merge_partials[(min(self._merge_programs, tokens * heads.qo_heads),)](
            *self._merge_buffers, out, lse, sinks, v_scale, self._width, tokens, int(owns_out), *results.strides,
            *self._merge_sizes, launch_pdl=True,
        )  # fmt: skip

    def _numbers(self, options: Options, values: arrays.Layout) -> tuple[Any, ...]:
        """The scores' scale and cap, the output's scale and the layer's window, as the kernels take them."""
        given, size = options.sm_scale, self._heads.k_size
        scale = size**-0.5 if given is None else checks.number("sm_scale", given)
        if options.k_scale != 1:
            scale = checks.number("sm_scale * k_scale", scale * arrays.positive("k_scale", options.k_scale))
        softcap = (
            None if options.softcap is None else checks.number("softcap", options.softcap, positive=True)
        )
        is_scaled = options.v_scale != 1 or values.dtype in arrays.FP8_CACHES
        window = None if options.window is None else _window(options.window)
        if window and window > self._window:
            raise ValueError(f"window is {window}, but must be at most the plan's {self._window}")
        return scale, softcap, arrays.positive("v_scale", options.v_scale) if is_scaled else None, window

    def _grids(self, tokens: int) -> tuple[int, int]:
        """Prefill gets a program for each item that an uncut plan may have. An empty grid still compiles."""
        decode, prefill, rows = self._phases[0], self._phases[-1], tokens * self._group
        if rows <= self._most_decode_rows:
            return decode.programs, 0
        if prefill.tickets is not None:
            return decode.programs, prefill.programs
        return decode.programs, max(
            prefill.programs, self._heads.kv_heads * self._spread * -(-rows // prefill.tiling.rows)
        )

    def draw_plan(self) -> str:
        """The last plan as an SVG picture, with one bar of work for each program. It waits for a GPU."""
        from tilewright.ops.attention.picture import draw_plan

        if self._kv_indices is None:
            raise ValueError("there is no plan yet: call plan before draw_plan")
        return draw_plan([(p.tiling, p.shares, arrays.to_host(p.table)) for p in self._phases], self._units)


@functools.lru_cache(256)
def _has_aligned_rows(*layouts: arrays.Layout) -> bool:
    return all(
        x.strides[-1] == 1 and not any(n % 16 for n in (x.shape[-1], *x.strides[:-1])) for x in layouts
    )


def _layout_if(name: str, x: Any) -> arrays.Layout | None:
    return None if x is None else layout_of(name, x)


def _window(window: int | None) -> int:
    return NO_LIMIT if window is None else min(integer("window", window, most=types.i64.highest), NO_LIMIT)


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    qo_indptr: Any,
    kv_indptr: Any,
    kv_indices: Any,
    context_lens: Any,
    *,
    causal: bool = True,
    window: int | None = None,
    sm_scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    out: Any = None,
    return_lse: bool = False,
    validate: bool = False,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    tree_mask: Any = None,
    batch_invariant: bool = False,
) -> Any:
    """Plans and runs in one call, on a workspace of its own. For many layers, use `PagedAttention`."""
    queries, keys, values = layout_of("q", q), layout_of("k_cache", k_cache), layout_of("v_cache", v_cache)
    checks.check_ranks(queries, keys, values)
    (tokens, qo_heads, k_size), (_, page_size, kv_heads, _) = queries.shape, keys.shape
    lengths = layout_of("context_lens", context_lens)
    attention = PagedAttention(
        qo_heads, kv_heads, k_size, page_size, queries.dtype, queries.device,
        max_batch=lengths.shape[0] if lengths.shape else 0, max_tokens=tokens, v_head_dim=values.shape[3],
        batch_invariant=batch_invariant,
    )  # fmt: skip
    attention.plan(
        qo_indptr, kv_indptr, kv_indices, context_lens, causal=causal, window=window, validate=validate
    )
    return attention.run(
        q, k_cache, v_cache, sm_scale=sm_scale, softcap=softcap, sinks=sinks, out=out, return_lse=return_lse,
        k_scale=k_scale, v_scale=v_scale, tree_mask=tree_mask,
    )  # fmt: skip
