"""From simplified IR to C."""

from __future__ import annotations

from functools import partial

from tilewright.backends.base import Options
from tilewright.backends.c.pipeline import prepare
from tilewright.backends.cpu.accumulators import reduce_early
from tilewright.backends.cpu.emitter import Generated, generate
from tilewright.backends.cpu.grouping import group_programs
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.pairing import pair_stores
from tilewright.backends.cpu.powers import expand_small_powers
from tilewright.backends.cpu.steps import operand_type
from tilewright.ir import Function
from tilewright.passes import run_passes
from tilewright.passes.simplify import simplify


def to_c(function: Function, isa: Isa, options: Options) -> Generated:
    fuse = bool(options.get("enable_fp_fusion", True))
    prepared = prepare(function, fuse, partial(operand_type, isa=isa))
    if any(op.name == "pow" for op in prepared.walk()):
        prepared = run_passes(prepared, expand_small_powers, simplify)
    if (reduced := pair_stores(reduce_early(prepared, fuse))) is not prepared:
        prepared = run_passes(reduced, simplify)
    return generate(prepared, isa, group_programs(prepared))
