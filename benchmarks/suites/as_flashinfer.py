"""A pytest plug-in under which `import flashinfer` gives our paged wrappers, and plain torch for their references."""

from __future__ import annotations

import inspect
import sys
from typing import Any
from unittest import mock

import pytest
import torch

import tilewright.adapters.flashinfer as adapter

_MODULES = "decode prefill jit utils quantization quantization.nvfp4_quantization_utils fp4_quantization"


def _prefill(
    q: Any, k: Any, v: Any, *, causal: bool = False, window_left: int = -1, logits_soft_cap: float | None = None,
    pos_encoding_mode: str = "NONE", backend: str = "auto",
) -> Any:  # fmt: skip
    assert pos_encoding_mode == "NONE"
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * q.shape[2] ** -0.5
    if logits_soft_cap:
        scores = logits_soft_cap * (scores / logits_soft_cap).tanh()
    seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
    seen = seen.tril(len(k) - len(q)) if causal else seen
    seen = seen.triu(len(k) - len(q) - window_left) if window_left >= 0 else seen
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), values).to(q.dtype)


def _decode(q: Any, k: Any, v: Any, **options: Any) -> Any:
    return _prefill(q[None], k, v, **options)[0]


def pytest_configure() -> None:
    """All else in the package only builds or chooses its kernels, or serves the tests that are left out."""
    package = mock.MagicMock(single_prefill_with_kv_cache=_prefill, single_decode_with_kv_cache=_decode)
    package.configure_mock(**{name: getattr(adapter, name) for name in adapter.__all__})
    package.decode = package.prefill = package
    package.utils.has_flashinfer_jit_cache = package.utils.is_sm90a_supported = lambda *_: True
    sys.modules["flashinfer"] = package
    for name in _MODULES.split():
        sys.modules[f"flashinfer.{name}"] = getattr(package, name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    wanted = {f: "WithPagedKVCacheWrapper" in inspect.getsource(f) for f in {item.function for item in items}}
    items[:] = [item for item in items if wanted[item.function]]
