"""Steps through the operations of one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.backends.base import Argument, Grid
from tilewright.backends.interpreter.debugger import Debugger
from tilewright.backends.interpreter.memory import Memory
from tilewright.buffers import Buffer
from tilewright.errors import KernelFault, warn
from tilewright.ir import OPS, Block, Function, Op, Value
from tilewright.ir.arithmetic import Array, as_number, ordered_by_bits


def scalar_values(function: Function, arguments: Sequence[Argument]) -> list[Array]:
    return [
        p.dtype.numpy.type(a.address if isinstance(a, Buffer) else as_number(a, p.dtype))
        for p, a in zip(function.params, arguments)
    ]


def _updated(op: Op, now: Array, given: Array) -> Array:
    kind = op.attrs["kind"]
    if kind in ("max", "min") and op.result.dtype.is_floating() and op.result.dtype.bits >= 32:
        return np.where((ordered_by_bits(given) > ordered_by_bits(now)) == (kind == "max"), given, now)
    meaning = kind != "xchg" and OPS[kind].evaluate
    return meaning(Op(kind, [op.operands[1]] * 2), now, given) if meaning else given


class _Shown:
    """A format applies to each lane."""

    def __init__(self, lanes: Array) -> None:
        is_foreign = lanes.dtype.kind == "V" or lanes.dtype.name.startswith(
            "float8"
        )  # ml_dtypes has no formats
        self.lanes = np.asarray(lanes, np.float32 if is_foreign else None)

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self.lanes)
        return np.array2string(self.lanes, formatter={"all": lambda x: format(np.asarray(x).item(), spec)})


class Program:
    def __init__(
        self, memory: Memory, program_id: tuple[int, int, int], grid: Grid, debugger: Debugger | None = None
    ) -> None:
        self.memory = memory
        self.debugger = debugger
        self.program_id = program_id
        self.grid = grid
        self.values: dict[Value, Array] = {}
        self.in_flight: dict[int, tuple[Any, Array]] = {}  # by a loaded array's id: its tag, and the array

    def run(self, block: Block, arguments: Sequence[Array] = ()) -> list[Array]:
        values = self.values
        values.update(zip(block.params, arguments))
        for op in block.ops:
            operands = [values[v] for v in op.operands]
            if self.in_flight and not op.regions:
                self._check_arrived(op, operands)
            meaning = op.traits.evaluate
            if meaning is None:
                values.update(
                    zip(op.results, getattr(self, f"_{op.name.replace('.', '_')}")(op, *operands) or ())
                )
            elif len(op.results) == 1:
                values[op.results[0]] = meaning(op, *operands)
            else:
                values.update(zip(op.results, meaning(op, *operands)))
        return [values[v] for v in block.yields]

    def _fault(self, op: Op, problem: str, index: int | None = None) -> KernelFault:
        return KernelFault(f"{problem}, in program {self.program_id}", op.loc, self.program_id, index)

    def _check_arrived(self, op: Op, operands: Sequence[Array]) -> None:
        for value, operand in zip(op.operands, operands):
            if flight := self.in_flight.get(id(operand)):
                raise self._fault(op, f"'{value.name}' is used before wait({flight[0]!r})")

    def _program_id(self, op: Op) -> list[Array]:
        return [np.int32(self.program_id[op.attrs["axis"]])]

    def _num_programs(self, op: Op) -> list[Array]:
        return [np.int32(self.grid[op.attrs["axis"]])]

    def _load(self, op: Op, pointers: Array, mask: Array = None, other: Array = None) -> list[Array]:
        if mask is None:
            result = self.memory.load(op, np.ravel(pointers)).reshape(op.result.shape)
        else:
            result, active = np.array(other, order="C"), np.ravel(mask)
            result.reshape(-1)[active] = self.memory.load(op, np.ravel(pointers)[active])
        if "tag" in op.attrs:
            self.in_flight[id(result)] = (op.attrs["tag"], result)
        return [result]

    def _store(self, op: Op, pointers: Array, value: Array, mask: Array = None) -> None:
        active = slice(None) if mask is None else np.ravel(mask)
        self.memory.store(op, np.ravel(pointers)[active], np.ravel(value)[active])

    def _atomic(self, op: Op, pointers: Array, value: Array, mask: Array = None) -> list[Array]:
        active = slice(None) if mask is None else np.ravel(mask)
        given, old = np.ravel(value)[active], np.zeros(op.result.type.size, op.result.dtype.numpy)
        old[active] = self.memory.update(
            op, np.ravel(pointers)[active], lambda now, lanes: _updated(op, now, given[lanes])
        )
        return [old.reshape(op.result.shape)]

    def _atomic_cas(self, op: Op, pointers: Array, expected: Array, value: Array) -> list[Array]:
        bits = f"u{op.result.dtype.itemsize}"

        def swap(now: Array, lanes: Array) -> Array:
            return np.where(
                now.view(bits) == np.ravel(expected)[lanes].view(bits), np.ravel(value)[lanes], now
            )

        return [self.memory.update(op, np.ravel(pointers), swap).reshape(op.result.shape)]

    def _wait(self, op: Op) -> None:
        self.in_flight = {
            key: flight for key, flight in self.in_flight.items() if flight[0] != op.attrs["tag"]
        }

    def _barrier(self, op: Op) -> None:
        pass

    def _assume(self, op: Op, condition: Array) -> None:
        pass

    def _assert(self, op: Op, condition: Array, *values: Array) -> None:
        if not np.all(condition):
            message = op.attrs["message"].format(*map(_Shown, values)) if values else op.attrs["message"]
            raise self._fault(op, f"the assertion '{message}' failed", int(np.argmin(condition)))

    def _print(self, op: Op, *values: Array) -> None:
        if "template" in op.attrs:
            return print(op.attrs["template"].format(*map(_Shown, values)), end="")
        if op.attrs.get("hex"):
            bits = [np.asarray(x).view(f"u{x.itemsize}") for x in values]
            values = tuple(format(_Shown(x), f"#0{2 + 2 * x.itemsize}x") for x in bits)
        print(f"pid {self.program_id} {op.attrs['prefix']}", *values)

    def _warn(self, op: Op, condition: Array, *values: Array) -> None:
        if np.any(condition) and op not in self.memory.warned:
            self.memory.warned.add(op)
            warn(f"{op.attrs['message'].format(*values)} (in program {self.program_id})", op.loc)

    def _stop(self, op: Op, *values: Array) -> None:
        if self.debugger:
            self.debugger.stop(op, values)

    def _if(self, op: Op, condition: Array) -> list[Array]:
        return self.run(op.regions[0 if condition else 1])

    def _for(self, op: Op, start: Array, stop: Array, step: Array, *carried: Array) -> Sequence[Array]:
        index = op.index.dtype.numpy.type
        runs = step > 0 or op.counts_down
        for i in range(int(start), int(stop), int(step)) if runs else ():
            carried = tuple(self.run(op.regions[0], [index(i), *carried]))
        return carried

    def _while(self, op: Op, *carried: Array) -> Sequence[Array]:
        while self.run(op.regions[0], carried)[0]:
            carried = tuple(self.run(op.regions[1], carried))
        return carried

    def _scan_with(self, op: Op, *tiles: Array) -> list[Array]:
        """Doubles the span that each lane has combined, so the region runs on whole arrays."""
        axis = op.attrs["axis"]
        lanes, span = [np.moveaxis(tile, axis, 0) for tile in tiles], 1
        while span < len(lanes[0]):
            merged = self._combine(op.regions[0], [x[:-span] for x in lanes] + [x[span:] for x in lanes])
            lanes, span = [np.concatenate([x[:span], tail]) for x, tail in zip(lanes, merged)], 2 * span
        return [np.moveaxis(x, 0, axis) for x in lanes]

    def _reduce_with(self, op: Op, *tiles: Array) -> list[Array]:
        return [np.take(x, -1, op.attrs["axis"]) for x in self._scan_with(op, *tiles)]

    def _combine(self, region: Block, arrays: list[Array]) -> list[Array]:
        shape = arrays[0].shape
        if all(op.traits.elementwise or op.name == "const" for op in region.ops):
            return [np.broadcast_to(result, shape) for result in self.run(region, arrays)]
        results = [np.empty(shape, v.dtype.numpy) for v in region.yields]
        for lane in np.ndindex(shape):
            for result, number in zip(results, self.run(region, [x[lane] for x in arrays])):
                result[lane] = number
        return results
