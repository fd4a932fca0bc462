"""Random batches over a paged cache, and attention on them in float64."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class Case:
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor
    context_lens: torch.Tensor

    @property
    def layer(self):
        return self.q, self.k_cache, self.v_cache

    @property
    def batch(self):
        return self.qo_indptr, self.kv_indptr, self.kv_indices, self.context_lens

    def slots(self, request):
        """The page and the slot of each of a request's keys."""
        keys, page_size = torch.arange(int(self.context_lens[request])), self.k_cache.shape[1]
        return self.kv_indices.cpu().long()[
            int(self.kv_indptr[request]) + keys // page_size
        ], keys % page_size


def make_case(
    requests,
    device="cpu",
    heads=(4, 2),
    sizes=(32, 32),
    page=4,
    dtype=torch.float32,
    index=torch.int32,
    seed=0,
):
    """`requests` are (queries, keys). Every slot that no request owns holds NaN."""
    generator = torch.Generator().manual_seed(seed)
    queries, contexts = [q for q, _ in requests], [keys for _, keys in requests]
    kv_indptr = np.cumsum([0, *(-(-keys // page) for keys in contexts)])
    pages = int(kv_indptr[-1]) + 2
    caches = [torch.full((pages, page, heads[1], size), torch.nan) for size in sizes]
    indices = (np.cumsum([0, *queries]), kv_indptr, torch.randperm(pages, generator=generator), contexts)
    q = torch.randn(sum(queries), heads[0], sizes[0], generator=generator)
    case = Case(q, *caches, *(torch.as_tensor(x).to(index) for x in indices))
    for b, keys in enumerate(contexts):
        for cache in caches:
            cache[case.slots(b)] = torch.randn(keys, *cache.shape[2:], generator=generator)
    return Case(*(x.to(device, dtype) for x in case.layer), *(x.to(device) for x in case.batch))


def reference(case, causal=True, window=None, sm_scale=None, softcap=None, sinks=None, tree_mask=None):
    """The output and the LSE."""
    q, k_cache, v_cache = case.layer
    (tokens, heads, size), group = q.shape, q.shape[1] // k_cache.shape[2]
    out = torch.zeros(tokens, heads, v_cache.shape[3], dtype=torch.float64)
    lse = torch.full((tokens, heads), -torch.inf, dtype=torch.float64)
    for b, keys in enumerate(case.context_lens.tolist()):
        start, end = case.qo_indptr[b : b + 2].tolist()
        k, v = (cache[case.slots(b)].double().cpu() for cache in (k_cache, v_cache))
        asked = q[start:end].double().cpu().unflatten(1, (-1, group))
        scores = torch.einsum("qhgd,khd->qhgk", asked, k).flatten(1, 2)
        scores *= size**-0.5 if sm_scale is None else sm_scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        behind = torch.arange(keys - (end - start), keys)[:, None, None] - torch.arange(keys)
        hidden = ((behind < 0) & causal) | (behind >= (window or 2**40))
        if tree_mask is not None:
            hidden = torch.nn.functional.pad(
                ~tree_mask[start:end, None, : end - start], (keys - (end - start), 0)
            )
        scores = scores.masked_fill(hidden, -torch.inf)
        lse[start:end] = scores.logsumexp(-1)
        if sinks is not None:
            lse[start:end] = torch.logaddexp(lse[start:end], sinks.double().cpu())
        weights = (scores - lse[start:end, :, None]).exp().nan_to_num(0.0)
        out[start:end] = torch.einsum("qhgk,khd->qhgd", weights.unflatten(1, (-1, group)), v).flatten(1, 2)
    return out, lse
