"""`device_print`, from the scalar unit."""

from __future__ import annotations

import functools

from tilewright.analysis.lanes import long_axes
from tilewright.backends.ascend.lowering.context import Context, Index
from tilewright.ir import Op, Value, types


def lower(c: Context, op: Op) -> None:
    def write(form: str, *values: Value, text: str | None = None) -> None:
        c.step("print", None, scalars=values, unit="scalar", attrs={"form": form, "text": text})

    def one_lane(x: Value, index: Index) -> None:
        lane, dtype = c.lane(x, index), x.dtype
        if op.attrs.get("hex"):
            unsigned = types.integer_type(8 * dtype.itemsize, signed=False)
            bits = c.cast(lane, unsigned) if dtype.is_bool() else c.value("bitcast", lane, to=unsigned)
            write(f" 0x%0{2 * dtype.itemsize}lx", c.cast(bits, types.u64))
        elif dtype.is_floating():
            write(" %g", c.cast(lane, types.fp32))
        elif dtype.is_int_unsigned():
            write(" %lu", c.cast(lane, types.u64))
        else:
            write(" %ld", lane if dtype.is_ptr() else c.cast(lane, types.i64))

    places = [c.value("program_id", axis=axis) for axis in range(3)]
    write("pid (%d, %d, %d) %s", *places, text=op.attrs["prefix"])
    for x in op.operands:
        c.each(x.shape, long_axes(x.shape), functools.partial(one_lane, x), note="scalar loop (print)")
    write("\n")
