"""Runs an expression over whole arrays, as one program."""

import numpy as np
import torch

from tests.fuzz.differential import load

KERNEL = """\
import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice

@tw.jit
def places(SHAPE: tl.constexpr):
    at = tl.zeros(SHAPE, tl.int32)
    return tl.reshape(tl.arange(0, at.numel), SHAPE)

{helpers}

@tw.jit
def fuzzed({names}, outs):
{loads}
    results = ({expressions},)
    for k in tl.static_range(len(outs)):
        tl.static_assert(results[k].shape == {shapes}[k], f"result {{k}} has the shape {{results[k].shape}}")
        tl.store(outs[k] + places(results[k].shape), results[k])
"""


def kernel_for(expressions, arrays, shapes, helpers=""):
    loads = "\n".join(f"    {name} = tl.load({name}_ptr + places({x.shape}))" for name, x in arrays.items())
    names = ", ".join(f"{name}_ptr" for name in arrays)
    return load(
        KERNEL.format(
            names=names, loads=loads, expressions=", ".join(expressions), shapes=shapes, helpers=helpers
        )
    )


def evaluate(device, expected, helpers="", **arrays):
    """`expected` has an array for each expression, which gives the shape and dtype of what comes back."""
    models = [np.asarray(x) for x in expected.values()]
    outs = tuple(torch.from_numpy(np.zeros_like(x, order="C")).to(device) for x in models)
    given = [torch.from_numpy(np.array(x, order="C")).to(device) for x in arrays.values()]
    kernel_for(expected, arrays, tuple(x.shape for x in models), helpers)[(1,)](*given, outs)
    return {text: out.cpu().numpy() for text, out in zip(expected, outs)}


def assert_equal(device, expected, helpers="", **arrays):
    for text, actual in evaluate(device, expected, helpers, **arrays).items():
        np.testing.assert_array_equal(actual, expected[text], err_msg=text)


def compiled_for(target, expected, helpers="", **arrays):
    import tilewright as tw

    models = [np.asarray(x) for x in expected.values()]
    kernel = kernel_for(expected, arrays, tuple(x.shape for x in models), helpers)
    seen = tw.runtime.arguments.specialize(kernel.named((*arrays.values(), tuple(models)), {}), kernel.policy)
    seen.arguments.clear()
    return kernel.variant(seen, target, {})
