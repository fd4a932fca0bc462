"""Steps through PTX once, for all lanes. A predicate or a forward branch only narrows the lanes that are active."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir import PointerType, types
from tilewright.language import memory
from tilewright.language.context import builder
from tilewright.language.debugging import device_assert
from tilewright.language.ptx import conversions, floats, integers
from tilewright.language.ptx.instruction import Instruction, Unknown
from tilewright.language.ptx.registers import PAIRS, TYPES, Registers, packed, unpacked, viewed, word
from tilewright.language.ptx.syntax import Operand, Statement, number_in, statements
from tilewright.language.shapes import num_programs, program_id
from tilewright.language.tensor import Tensor, cast, constant, stretch

# A program is one thread here, and launches never overlap.
_WITHOUT_EFFECT = (
    "fence",
    "membar",
    "bar",
    "barrier",
    "nanosleep",
    "prefetch",
    "prefetchu",
    "griddepcontrol",
)
_ACCESS_HINTS = (
    r"global|weak|volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys"
    r"|nc|noftz|c[agsv]|lu|w[bt]|L[12]::\w+|v[24]"
)
_ATOMICS = {"add": "add", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor", "exch": "xchg"}
_MAX_REGISTERS = 4096  # in one declaration


class Machine:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.registers = Registers()
        self.active: Tensor | None = None  # None for all lanes
        self.jumped: dict[str, Tensor] = {}  # the lanes that wait at each label

    def run(self, asm: str) -> None:
        for statement in statements(asm):
            try:
                self._step(statement)
            except Unknown as error:
                where = "it is passed through on NVIDIA's GPUs, but not translated for this target"
                raise CompileError(
                    f"the PTX '{statement.text}' is not supported here{error}: {where}"
                ) from None
            except CompileError as error:
                raise CompileError(f"in the PTX '{statement.text}': {error.message}") from None
        for label in self.jumped:
            raise CompileError(f"PTX that loops is not supported here: no label '{label}' follows its branch")

    def _step(self, statement: Statement) -> None:
        scopes = self.registers.scopes
        if statement.opcode in ("{", "}"):
            self.registers.scopes = scopes.new_child() if statement.opcode == "{" else scopes.parents
        elif statement.opcode == ".reg":
            self._declare(statement)
        elif statement.opcode == ":":
            waiting = self.jumped.pop(str(statement.operands[0]), None)
            self.active = self.active if waiting is None or self.active is None else self.active | waiting
        elif statement.opcode not in _WITHOUT_EFFECT:
            active = self.active
            if statement.guard:
                guard = self.read(statement.guard, types.i1)
                active = guard if active is None else active & guard
            self._execute(statement, active)

    def _declare(self, statement: Statement) -> None:
        (name,) = statement.suffixes if len(statement.suffixes) == 1 else [""]
        if name not in TYPES and name not in PAIRS:
            raise Unknown
        bits = TYPES[name].bits if name in TYPES else 2 * PAIRS[name].bits
        for declared in map(str, statement.operands):
            many = re.fullmatch(r"(.+)<(\d+)>", declared)
            if many and int(many[2]) > _MAX_REGISTERS:
                raise CompileError(f"the limit is {_MAX_REGISTERS} registers")
            for each in [f"{many[1]}{k}" for k in range(int(many[2]))] if many else [declared]:
                self.registers.declare(each, bits)

    def read(self, operand: Operand, dtype: Any) -> Tensor:
        if isinstance(operand, list):
            return viewed(packed([self.read(x, word(dtype.bits // len(operand))) for x in operand]), dtype)
        if operand.startswith("!"):
            return ~self.read(operand[1:], dtype)
        if grid := re.fullmatch(r"%(n?)ctaid\.([xyz])", operand):
            return viewed((num_programs if grid[1] else program_id)("xyz".index(grid[2])), dtype)
        if (number := number_in(operand)) is None:
            if operand.startswith("%") and operand not in self.registers.scopes:
                raise Unknown(f", as it reads the special register {operand}")
            return viewed(self.registers.read(operand), dtype)
        if isinstance(number, float) and not dtype.is_floating():
            return viewed(
                Tensor(builder().const(number, types.fp64 if dtype.bits == 64 else types.fp32)), dtype
            )
        return Tensor(builder().const(number, dtype))

    def _write(self, operand: Operand, x: Tensor, active: Tensor | None) -> None:
        names = operand if isinstance(operand, list) else [operand]
        for name, part in zip(
            names, unpacked(x, word(x.dtype.bits // len(names)), len(names)) if names[1:] else [x]
        ):
            self.registers.write(name, part, active)

    def _execute(self, statement: Statement, active: Tensor | None) -> None:
        opcode, operands = statement.opcode, statement.operands
        lanes = constant(True, types.i1) if active is None else active
        if opcode == "trap":
            return device_assert(~lanes, "trap")
        if opcode == "bra" and len(operands) == 1:
            label = str(operands[0])
            self.jumped[label] = self.jumped[label] | lanes if label in self.jumped else lanes
            self.active = ~lanes if self.active is None else self.active & ~lanes
            return None
        if opcode in ("ld", "ldu", "st", "atom", "red"):
            return self._access(statement, active)
        instruction = Instruction(statement, self.read)
        translate = (
            conversions.convert
            if opcode == "cvt"
            else floats.compute
            if floats.takes(instruction)
            else integers.compute
        )
        results = translate(instruction)
        instruction.check_understood()
        destinations: Sequence[Operand] = (
            operands[0].split("|") if isinstance(operands[0], str) else operands[:1]
        )
        for destination, result in zip(destinations, results):
            self._write(destination, result, active)
        return None

    def _access(self, statement: Statement, active: Tensor | None) -> None:
        opcode, operands = statement.opcode, statement.operands
        *kinds, name = [s for s in statement.suffixes if not re.fullmatch(_ACCESS_HINTS, s)] or [""]
        place = 0 if opcode in ("st", "red") else 1
        address = re.fullmatch(r"\[([^+]+)(?:\+(.+))?\]", str(operands[place])) if operands[1:] else None
        is_known = kinds in ([[kind] for kind in (*_ATOMICS, "cas")] if opcode in ("atom", "red") else [[]])
        if name not in TYPES or not address or not is_known:
            raise Unknown
        dtype, base = TYPES[name], self.registers.read(address[1])
        pointer = cast(base, PointerType(types.u8)) + self.read(address[2] or "0", types.i64)
        pointer = stretch(cast(pointer, PointerType(dtype)), self.shape)
        if base.dtype.is_ptr() and base.dtype.element_ty.bits == dtype.bits and not address[2]:
            pointer = stretch(base if not kinds else pointer, self.shape)  # the analyses can follow this one
        data = operands[1 if place == 0 else 2 if kinds else 0]
        for k, item in enumerate(data if isinstance(data, list) else [data]):
            if kinds == ["cas"]:
                if active is not None or len(operands) != 4:
                    raise Unknown(", with a predicate")
                self._write(
                    operands[0],
                    memory.atomic_cas(pointer, self.read(item, dtype), self.read(operands[3], dtype)),
                    None,
                )
            elif kinds:
                old = memory.atomic(
                    _ATOMICS[kinds[0]], pointer + k, self.read(item, dtype), active, None, None
                )
                if opcode == "atom":
                    self.registers.write(
                        operands[0][k] if isinstance(data, list) else str(operands[0]), old, active
                    )
            elif opcode == "st":
                memory.store(pointer + k, viewed(self.read(item, dtype), pointer.dtype.element_ty), active)
            else:
                self.registers.write(item, viewed(memory.load(pointer + k, active), dtype), active)
