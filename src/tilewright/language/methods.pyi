"""What editors see of a tile's methods. At run time `tensor.method` registers them."""

from tilewright.language import math, memory, reductions, shapes
from tilewright.language.extra.cann import extension
from tilewright.language.tensor import cast as _cast

# The bases let a tile stand where a number did, as in `total = 0.0; total += tile` or `range(n)`.
class Methods(int, float):  # type: ignore[misc]
    to, cast = _cast, _cast
    abs, cdiv, ceil, floor, sigmoid = math.abs, math.cdiv, math.ceil, math.floor, math.sigmoid
    exp, exp2, log, log2, erf = math.exp, math.exp2, math.log, math.log2, math.erf
    sin, cos, tanh, sqrt, sqrt_rn, rsqrt = math.sin, math.cos, math.tanh, math.sqrt, math.sqrt_rn, math.rsqrt
    logical_and, logical_or = math.logical_and, math.logical_or
    store, atomic_cas, atomic_xchg = memory.store, memory.atomic_cas, memory.atomic_xchg
    atomic_add, atomic_max, atomic_min = memory.atomic_add, memory.atomic_max, memory.atomic_min
    atomic_and, atomic_or, atomic_xor = memory.atomic_and, memory.atomic_or, memory.atomic_xor
    broadcast_to, expand_dims, reshape = shapes.broadcast_to, shapes.expand_dims, shapes.reshape
    view, ravel, item, permute, trans = shapes.view, shapes.ravel, shapes.item, shapes.permute, shapes.trans
    extract_slice, insert_slice = extension.extract_slice, extension.insert_slice
    get_element = extension.get_element
    squeeze, unsqueeze = shapes.squeeze, shapes.unsqueeze
    atomic_load, atomic_store = memory.atomic_load, memory.atomic_store
    split, gather, flip = shapes.split, shapes.gather, shapes.flip
    sum, xor_sum, reduce_or = reductions.sum, reductions.xor_sum, reductions.reduce_or
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    cumsum, cumprod, softmax = reductions.cumsum, reductions.cumprod, reductions.softmax
    reduce, associative_scan = reductions.reduce, reductions.associative_scan
    sort, histogram = reductions.sort, reductions.histogram
