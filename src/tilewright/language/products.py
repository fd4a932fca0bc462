"""Matrix products."""

from __future__ import annotations

import math
import os
import sys
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import ScalarType, types
from tilewright.language import minifloats
from tilewright.language.constants import static_int
from tilewright.language.context import setting
from tilewright.language.releases import Change
from tilewright.language.shapes import broadcast_to, interleave, reshape, trans
from tilewright.language.tensor import Tensor, cast, constant, emit, to_tensor

_PRECISIONS = {"tf32": "tf32", "tf32x3": "tf32x3", "bf16x3": "tf32x3", "bf16x6": "tf32x3", "ieee": "ieee"}
_FORMATS = {
    "e2m1": types.u8,
    "e4m3": types.fp8e4nv,
    "e5m2": types.fp8e5,
    "bf16": types.bf16,
    "fp16": types.fp16,
}


def _default_precision() -> str:
    knobs = sys.modules.get("triton.knobs")  # a program may set it there instead
    given = knobs and vars(knobs.language).get("fp32_default")
    return given or os.environ.get("TRITON_F32_DEFAULT") or "tf32"


def _precision(a: Tensor, input_precision: str | None, allow_tf32: bool | None) -> str:
    what, name = "input_precision", input_precision or ("ieee" if allow_tf32 is False else None)
    if (
        name is None
        and a.dtype is types.fp32
        and getattr(setting().target, "has_tf32", setting().target is None)
    ):
        what, name = "TRITON_F32_DEFAULT", _default_precision()
        setting().readings[what] = _default_precision
    if name == "hf32" and setting().is_triton_ascend:  # it allows rounding, and does not demand it
        return "ieee"
    if (name or "tf32").lower() not in _PRECISIONS:
        raise CompileError(f"{what} must be one of {', '.join(_PRECISIONS)}, not {name!r}")
    return _PRECISIONS[(name or "tf32").lower()]


def dot(
    input: Tensor,
    other: Tensor,
    acc: Tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = types.fp32,
) -> Tensor:
    """acc + input @ other, where leading axes are a batch. Floats give float32 by default, and int8 gives int32.

    An NVIDIA GPU rounds float32 operands to TF32 unless `input_precision` is "ieee" or "tf32x3".
    """
    a, b = to_tensor(input), to_tensor(other)
    hints: dict[str, Any] = {"precision": _precision(a, input_precision, allow_tf32)}
    if max_num_imprecise_acc is not None and a.dtype.is_fp8() and a.shape:
        run = static_int(max_num_imprecise_acc, "max_num_imprecise_acc")
        if run < 0 or (run > a.shape[-1] and setting().triton):
            raise CompileError(f"max_num_imprecise_acc ({run}) must be from 0 to K ({a.shape[-1]})")
        hints["max_num_imprecise_acc"] = min(run, a.shape[-1])
    if (
        acc is not None
        and acc.dtype is types.fp16
        and (out_dtype is None or Change.ACCUMULATOR_DTYPE.applies)
    ):
        out_dtype = acc.dtype
    dtype, shape = _product_type(a.dtype, out_dtype or types.fp32), (*a.shape[:-1], *b.shape[-1:])
    if acc is None:
        acc = constant(0, dtype, shape)
    elif acc.dtype is not dtype:
        raise CompileError(f"the accumulator of this dot must be {dtype}, not {acc.dtype}")
    if len(shape) > 3 and a.shape[:-2] == b.shape[:-2] and acc.shape == shape:
        batched = (reshape(x, math.prod(shape[:-2]), *x.shape[-2:]) for x in (a, b, acc))
        return reshape(emit("dot", *batched, **hints), shape)
    if len(a.shape) != len(b.shape) or len(a.shape) not in (2, 3):
        shapes = f"{list(acc.shape)} + {list(a.shape)} @ {list(b.shape)}"
        raise CompileError(f"dot needs matrices with the same leading axes, not {shapes}")
    return emit("dot", a, b, acc, **hints)


def _product_type(operand: ScalarType, asked: ScalarType) -> ScalarType:
    if operand.is_int():
        return types.i32
    if asked is types.bf16:
        raise CompileError("dot cannot give bf16; take fp32 and cast it")
    return {types.fp64: types.fp64, types.fp32: types.fp32, types.bf16: types.fp32}.get(operand, asked)


def dot_scaled(
    lhs: Tensor,
    lhs_scale: Tensor | None,
    lhs_format: str,
    rhs: Tensor,
    rhs_scale: Tensor | None,
    rhs_format: str,
    acc: Tensor | None = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: Any = types.fp32,
) -> Tensor:
    """A `dot` of microscaled matrices, in the format "e2m1" (two to a byte), "e4m3", "e5m2", "bf16" or "fp16".

    The scales are [M, K / 32] and [N, K / 32] bytes that hold e8m0, or float8e4nv for each 16 lanes, or None.
    """
    if out_dtype is not types.fp32:
        raise CompileError(f"dot_scaled gives only fp32, not {out_dtype}")
    if min(len(to_tensor(x).shape) for x in (lhs, rhs)) < 2:
        raise CompileError(f"dot_scaled needs matrices, not {lhs!r} and {rhs!r}")
    dtype = types.fp16 if "fp16" in (lhs_format, rhs_format) else types.bf16  # as a GPU without these formats
    a = _scaled(_decoded(lhs, lhs_format, lhs_k_pack), lhs_scale)
    b = _scaled(_decoded(trans(rhs), rhs_format, rhs_k_pack), rhs_scale)
    return dot(cast(a, dtype), trans(cast(b, dtype)), acc)


def _decoded(x: Tensor, format: str, packed_along_k: bool) -> Tensor:
    """As float32, with K along the last axis."""
    if format not in _FORMATS:
        raise CompileError(f"a format must be one of {', '.join(_FORMATS)}, not {format!r}")
    dtype = _FORMATS[format]
    if x.dtype is not dtype and not (x.dtype.is_int() and x.dtype.bits == dtype.bits):
        raise CompileError(f"the format {format} takes {dtype} or its bits, not {x.dtype}")
    if not packed_along_k and format != "e2m1":
        raise CompileError(f"only e2m1 can be packed along another axis than K, not {format}")
    x = cast(x, dtype, bitcast=True)
    if format != "e2m1":
        return cast(x, types.fp32)
    if not packed_along_k:
        return trans(_decoded(trans(x), format, True))
    return interleave(minifloats.from_e2m1(x), minifloats.from_e2m1(x >> 4))


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return x
    *rows, depth = x.shape
    if scale.dtype not in (types.u8, types.i8, types.fp8e4nv):
        raise CompileError(f"scales must be e8m0 in bytes, or float8e4nv, not {scale.dtype}")
    groups = scale.shape[-1] if scale.shape else 0
    if scale.shape[-2:-1] != x.shape[-2:-1] or depth not in (16 * groups, 32 * groups):
        wanted = [*rows, depth // (16 if scale.dtype.is_fp8() else 32)]
        raise CompileError(f"this operand needs scales of shape {wanted}, not {list(scale.shape)}")
    if scale.dtype is types.i8 and setting().is_triton_ascend:
        scale += 127  # its signed bytes hold the exponent itself
    factors = cast(scale, types.fp32) if scale.dtype.is_fp8() else minifloats.from_e8m0(scale)
    return x * reshape(broadcast_to(factors[..., None], *rows, groups, depth // groups), x.shape)
