"""On a GPU, torch adds 16-bit floats up in float32. Some of its CPU kernels round after every term."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tilewright.testing.devices import unobserved
from tilewright.testing.dispatch import Kernel, parameters_of, present_kernel, route

_SHORT = (torch.float16, torch.bfloat16)
# They also return their statistics, in float32.
_NORMS = ["native_layer_norm", "native_group_norm", "native_batch_norm"]
# Many CPUs would also multiply these types very slowly.
_PRODUCTS = ["mm", "addmm", "bmm", "baddbmm", "addmv", "dot", "convolution", "convolution_backward"]
_PRODUCTS += ["mm.out", "addmm.out", "bmm.out", "baddbmm.out", "addmm_", "baddbmm_"]
_SUMS = [
    *(f"{name}_backward" for name in _NORMS),
    *(
        "_softmax",
        "_log_softmax",
        "_softmax_backward_data",
        "_log_softmax_backward_data",
        "prod",
        "prod.dim_int",
    ),
    *("embedding_dense_backward", "_embedding_bag_dense_backward", "nll_loss2d_forward", "col2im"),
    *("avg_pool2d_backward", "avg_pool3d", "avg_pool3d_backward", "max_pool2d_with_indices_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu_backward", "_index_put_impl_"),
]


def accumulate_in_float32(library: Any) -> None:
    for name in (*_NORMS, *_PRODUCTS, *_SUMS):
        if kernel := present_kernel(f"aten::{name}", "CPU"):
            route(library, name, "CPU", functools.partial(_widened, name, kernel), kernel)


def _widened(name: str, kernel: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    with unobserved():
        floats = [
            x.dtype
            for x in tree_leaves((args, kwargs))
            if isinstance(x, torch.Tensor) and x.is_floating_point()
        ]
    short = floats[0] if floats else None
    is_mixed = name in _PRODUCTS and len(set(floats)) > 1  # an error, there too
    only_assigns = name == "_index_put_impl_" and not any(args[3:4])
    if short not in _SHORT or is_mixed or only_assigns:
        return kernel(keys, *args, **kwargs)

    def widen(x: Any) -> Any:
        return (
            torch.float32
            if x is short
            else x.float()
            if isinstance(x, torch.Tensor) and x.dtype is short
            else x
        )

    def narrow(x: Any) -> Any:
        return x.to(short) if isinstance(x, torch.Tensor) and x.dtype is torch.float32 else x

    parameters = parameters_of(f"aten::{name}")
    with unobserved():
        wide_args, wide_kwargs = tree_map(widen, (args, kwargs))
        result = kernel(keys, *wide_args, **wide_kwargs)
        given, wide = (
            dict(zip((p.name for p in parameters), a)) | k
            for a, k in ((args, kwargs), (wide_args, wide_kwargs))
        )
        for p in parameters:
            if p.is_write or (p.name.startswith("running_") and name in _NORMS and given[p.name] is not None):
                if given[p.name].shape != wide[p.name].shape:
                    given[p.name].resize_(wide[p.name].shape)
                given[p.name].copy_(wide[p.name])
                if p.is_write:
                    return given[p.name]
        return (narrow(result[0]), *result[1:]) if name in _NORMS else tree_map(narrow, result)
