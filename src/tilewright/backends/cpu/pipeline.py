"""From simplified IR to C."""

from __future__ import annotations

from tilewright.backends.base import Options
from tilewright.backends.c.pipeline import prepare
from tilewright.backends.cpu.emitter import Generated, generate
from tilewright.backends.cpu.isa import Isa
from tilewright.ir import Function


def to_c(function: Function, isa: Isa, options: Options) -> Generated:
    return generate(prepare(function, fuse=bool(options.get("enable_fp_fusion", True))), isa)
