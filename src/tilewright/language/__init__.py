"""The kernel language: Triton's names, with Triton's meaning."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tilewright.ir import types as _types
from tilewright.language import extra, math
from tilewright.language import indexing as indexing  # gives tiles their subscripts
from tilewright.language.blocks import (
    advance,
    load_tensor_descriptor,
    make_block_ptr,
    make_tensor_descriptor,
    store_tensor_descriptor,
)
from tilewright.language.constants import PropagateNan, condition, const, pointer_type, range, static_range
from tilewright.language.debugging import device_assert, device_print, static_assert, static_print
from tilewright.language.directives import (
    assume,
    debug_barrier,
    expect_zero,
    max_constancy,
    max_contiguous,
    multiple_of,
)
from tilewright.language.lanewise import map_elementwise
from tilewright.language.math import (
    abs,
    add,
    cdiv,
    ceil,
    clamp,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    mul,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sqrt_rn,
    sub,
    swizzle2d,
    tanh,
    umulhi,
    where,
)
from tilewright.language.memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xchg,
    atomic_xor,
    load,
    store,
)
from tilewright.language.products import dot, dot_scaled
from tilewright.language.ptx import inline_asm_elementwise
from tilewright.language.random import (
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from tilewright.language.reductions import (
    argmax,
    argmin,
    associative_scan,
    cumprod,
    cumsum,
    histogram,
    max,
    min,
    reduce,
    reduce_or,
    softmax,
    sort,
    sum,
    topk,
    xor_sum,
)
from tilewright.language.rows import (
    alloc,
    coladd,
    colmax,
    colmul,
    colsum,
    constant,
    div,
    gelu,
    matmul,
    neg,
    relu,
    rowadd,
    rowdiv,
    rowmax,
    rowmean,
    rowmul,
    rowsub,
    rowsum,
    silu,
)
from tilewright.language.shapes import (
    arange,
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    flip,
    full,
    gather,
    interleave,
    join,
    num_programs,
    permute,
    program_id,
    ravel,
    reshape,
    split,
    squeeze,
    trans,
    unsqueeze,
    view,
    zeros,
    zeros_like,
)
from tilewright.language.tensor import Tensor as tensor
from tilewright.language.tensor import cast

if _TYPE_CHECKING:
    constexpr: _Any
    """Marks a parameter or local as known at compile time. It is whatever Python value it was given."""
else:
    from tilewright.language.constants import constexpr

int1, int8, int16, int32, int64 = _types.i1, _types.i8, _types.i16, _types.i32, _types.i64
uint8, uint16, uint32, uint64 = _types.u8, _types.u16, _types.u32, _types.u64
float8e4nv, float8e5, float16, bfloat16 = _types.fp8e4nv, _types.fp8e5, _types.fp16, _types.bf16
float8e4b15, float8e4b8, float8e5b16 = _types.CODED_FLOATS
float32, float64 = _types.fp32, _types.fp64
dtype = _types.ScalarType

# fmt: off
__all__ = [  # noqa: RUF022
    "PropagateNan", "abs", "add", "advance", "alloc", "arange", "argmax", "argmin", "associative_scan",
    "assume", "atomic_add", "atomic_and", "atomic_cas", "atomic_load", "atomic_max", "atomic_min",
    "atomic_or", "atomic_store", "atomic_xchg", "atomic_xor", "bfloat16", "broadcast", "broadcast_to", "cast",
    "cat", "cdiv", "ceil", "clamp", "coladd", "colmax", "colmul", "colsum", "condition", "const", "constant",
    "constexpr", "cos", "cumprod", "cumsum", "debug_barrier", "device_assert", "device_print", "div",
    "div_rn", "dot", "dot_scaled", "dtype", "erf", "exp", "exp2", "expand_dims", "expect_zero", "extra",
    "fdiv", "flip", "float16", "float32", "float64", "float8e4b15",
    "float8e4b8", "float8e4nv", "float8e5", "float8e5b16", "floor", "fma", "full",
    "gather", "gelu", "histogram", "inline_asm_elementwise", "int1", "int16", "int32", "int64", "int8",
    "interleave", "join", "load", "load_tensor_descriptor", "log", "log2", "make_block_ptr",
    "make_tensor_descriptor", "map_elementwise", "math", "matmul", "max", "max_constancy", "max_contiguous",
    "maximum", "min", "minimum", "mul", "multiple_of", "neg", "num_programs", "permute", "philox",
    "philox_impl", "pointer_type", "program_id", "rand", "rand4x", "randint", "randint4x", "randn", "randn4x",
    "range", "ravel", "reduce", "reduce_or", "relu", "reshape", "rowadd", "rowdiv", "rowmax", "rowmean",
    "rowmul", "rowsub", "rowsum", "rsqrt", "sigmoid", "silu", "sin", "softmax", "sort", "split", "sqrt",
    "sqrt_rn", "squeeze", "static_assert", "static_print", "static_range", "store", "store_tensor_descriptor",
    "sub", "sum", "swizzle2d", "tanh", "tensor", "topk", "trans", "uint16", "uint32", "uint64", "uint8",
    "uint_to_uniform_float", "umulhi", "unsqueeze", "view", "where", "xor_sum", "zeros", "zeros_like",
]
# fmt: on
