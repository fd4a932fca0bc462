"""The instructions and buffers that Triton-Ascend's compiler is seen to make of each operation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilewright.analysis.affine import AffineForms
from tilewright.analysis.flow import closure
from tilewright.analysis.lanes import long_axes, origin
from tilewright.analysis.views import View, view_of
from tilewright.ir import Block, Function, Op, Value, constant_of, splat_source, types
from tilewright.ir.arithmetic import is_narrow_float
from tilewright.onchip.steps import Ref, Step, Storage, keep_only, matrix_shape, needed_steps, steps_in
from tilewright.onchip.tracing import Tracer
from tilewright.targets import ChipTarget

# Tiles of the operand's size that an expansion keeps live beside it.
_TEMPORARIES = {
    "sin": 4,
    "cos": 4,
    "tan": 4,
    "erf": 2,
    "atan": 3,
    "tanh": 1,
    "rsqrt": 1,
    "log2": 1,
    "log10": 1,
    "pow": 3,
}
_TAKE_NO_SCALAR = ("and", "or", "xor", "pow", "fma")


def vendor_steps(function: Function, target: ChipTarget, code_motion: bool) -> Block:
    tracer = _VendorTracer(function, target, code_motion)
    tracer.trace(function.body)
    body = Block(ops=[*tracer.constants, *tracer.block.ops])
    alive = needed_steps(body, lambda op: isinstance(op, Step) and op.dst is None, through_storage=True)
    keep_only(body, alive.__contains__)
    _space_out(body, tracer.spaced, target.alignment)
    for storage in {ref.storage for step in steps_in(body) for ref in step.refs} if tracer.is_shared else ():
        storage.nbytes //= 2
    return body


def _space_out(body: Block, spaced: set[Storage], block_bytes: int) -> None:
    """A layout with a block for each lane spreads to all that is computed from a tile, or with it."""
    linked: dict[Storage, list[Ref]] = defaultdict(list)
    for step in steps_in(body) if spaced else ():
        if step.dst and step.name in ("compute", "copy"):
            for ref in step.srcs:
                if ref.cols == step.dst.cols > 1 and ref.rows <= step.dst.rows:
                    linked[ref.storage] += [ref, step.dst]
                    linked[step.dst.storage] += [ref, step.dst]
    for storage in closure(spaced, lambda storage: (ref.storage for ref in linked[storage])):
        for ref in (ref for ref in linked[storage] if ref.storage is storage):
            storage.nbytes = max(storage.nbytes, block_bytes * ref.rows * ref.cols)


class _VendorTracer(Tracer):
    """Every tile op becomes steps. Those that only feed addresses and bounds are then dead."""

    def __init__(self, function: Function, target: ChipTarget, code_motion: bool) -> None:
        super().__init__(target.vector_space, target.alignment)
        self.code_motion = code_motion  # without it, a constant becomes a tile where it is used
        self.forms = AffineForms()
        self.constants: list[Op] = []  # filled at the start of the kernel
        self.filled: dict[tuple[object, ...], Ref] = {}
        self.blocks: list[tuple[Block, bool]] = []  # the enclosing ones, and whether each is around a loop
        self.depth_of: dict[Value, int] = {}
        self.widened: dict[tuple[int, Ref], Ref] = {}
        self.births: dict[Storage, int] = {}
        self.in_cube = _kept_in_cube(function)
        self.multiplied = {x for op in function.walk() if op.name == "dot" for x in op.operands[:2]}
        self.is_shared = bool(
            self.multiplied
        )  # by the two vector cores of a cube core, each taking half the rows
        self.spaced: set[Storage] = set()  # where each lane has a block of its own

    def carries(self, value: Value) -> bool:
        return value.type.size > 1 and not value.dtype.is_ptr() and value not in self.in_cube

    def allocate(self, value: Value, nbytes: int | None = None, name: str = "", kind: str = "tile") -> Ref:
        ref = super().allocate(value, nbytes, name, kind)
        self.births[ref.storage] = len(self.births)
        return ref

    def enter(self, op: Op, region: Block) -> None:
        self.blocks.append((self.block, op.traits.loop))
        self.depth_of.update(dict.fromkeys(region.params, len(self.blocks)))
        self.depth_of.update(dict.fromkeys(op.results, len(self.blocks) - 1))
        super().enter(op, region)

    def leave(self) -> None:
        depth = len(self.blocks)
        self.filled = {key: ref for key, ref in self.filled.items() if key[0] != depth}
        self.blocks.pop()

    def _hoisted_depth(self, values: Sequence[Value]) -> int:
        """How far out of its loops an op on these values is hoisted."""
        depth, bound = len(self.blocks), max((self.depth_of.get(v, 0) for v in values), default=0)
        while depth > bound and self.blocks[depth - 1][1]:
            depth -= 1
        return depth

    def _block_at(self, depth: int) -> Block:
        return self.blocks[depth][0] if depth < len(self.blocks) else self.block

    def visit(self, op: Op) -> None:
        movable = not op.traits.accesses
        depth, here = self._hoisted_depth(op.operands) if movable else len(self.blocks), self.block
        self.depth_of.update(dict.fromkeys(op.results, depth))
        if all(v.type.size == 1 for v in (*op.operands, *op.results)):
            return
        self.block = self._block_at(depth)
        if not movable:
            self._access(op)
        elif op.name in ("broadcast", "reshape", "hint", "bitcast", "addptr", "view", "view_mask"):
            pass  # no instruction, unless a user needs the whole tile
        elif op.name in ("add", "cast") and op.result in self.in_cube:
            pass
        elif op.traits.elementwise:
            self.refs[op.result] = self._elementwise(op)
        else:
            self._other(op)
        self.block = here

    def _like(self, value: Value, bits: int, name: str = "") -> Ref:
        return self.allocate(value, self.size_of(value.shape, bits), name)

    def _scratch(self, value: Value, nbytes: int) -> list[Ref]:
        name = f"({value.op.name if value.op else 'instruction'} scratch)"
        return [self.allocate(value, nbytes, name, "scratch")] if nbytes else []

    def _apply(
        self, like: Value, bits: int, *srcs: Ref, in_place: bool = True, scratch: int = 0, name: str = ""
    ) -> Ref:
        dst = self._like(like, bits, name)
        newest_first = sorted(srcs, key=lambda ref: -self.births[ref.storage])  # the one that it overwrites
        self.step("compute", dst, *newest_first, in_place=in_place, scratch=self._scratch(like, scratch))
        return dst

    def _filled(self, scalar: Value, like: Value) -> Ref:
        """A scalar as a whole tile."""
        number = constant_of(scalar)
        if number is not None and not self.code_motion:
            return self._apply(like, like.dtype.bits, name=f"({number!r} as a tile)")
        depth = self._hoisted_depth([scalar]) if number is None else 0
        key = (scalar if number is None else number, like.type)
        for level in range(len(self.blocks) + 1):
            if (level, *key) in self.filled:
                return self.filled[(level, *key)]
        name = f"({scalar.name or (repr(number) if number is not None else 'scalar')} as a tile)"
        ref = self.filled[(depth, *key)] = self._like(like, like.dtype.bits, name)
        place = self._block_at(depth).ops if number is None else self.constants
        place.append(Step("fill", [], loc=self.loc, dst=ref))
        return ref

    def ref(self, value: Value) -> Ref:
        """The value as a whole tile."""
        while value not in self.refs and (op := value.made_by("hint", "bitcast", "reshape")):
            value = op.operands[0]
        if value in self.in_cube and value not in self.refs:
            self.refs[value] = self.allocate(value)
            self.step("load", self.refs[value])
        if value in self.refs:
            return self.refs[value]
        if scalar := splat_source(value):
            return self._filled(scalar, value)
        if value.made_by("view_mask"):
            return self._apply(value, 1)
        if value.dtype.is_ptr() or value.type.size == 1:
            return self._apply(value, 64)
        source = self.ref(origin(value)[0] if value.op is None else value.op.operands[0])
        if value.dtype.is_bool():  # a mask is spread as halves
            return self._apply(value, 1, self._apply(value, 16, source, in_place=False, name="(mask)"))
        return self._apply(value, value.dtype.bits, source, in_place=False)

    def _operands(self, op: Op) -> tuple[list[Ref], int]:
        """The tiles of an instruction that takes scalars, rows and columns as they are, and its scratch."""
        refs, scratch = [], 0
        for x in op.operands:
            source = x
            while (made := source.made_by("broadcast")) and not x.dtype.is_bool():
                source = made.operands[0]
            if source.type.size > 1:
                refs.append(self.ref(source))
                if source.shape[-1] < x.shape[-1]:
                    scratch += 32 * matrix_shape(x.shape)[0]
        return refs, scratch

    def _elementwise(self, op: Op) -> Ref:
        result, first, dtype = op.result, op.operands[0], op.operands[-1].dtype
        bits = 32 if dtype is types.bf16 else dtype.bits
        if op.name == "cast":
            return self._cast(first, result)
        if op.traits.compares:
            return self._compare(op)
        if op.name == "select":
            arms = [self.ref(x) for x in op.operands[1:] if not splat_source(x)]
            wide = dtype.bits == 64
            return self._apply(
                result,
                dtype.bits,
                *arms,
                self.ref(first),
                in_place=wide,
                scratch=0 if wide else 32 * (3 - len(arms)),
            )
        refs, scratch = self._operands(op)
        if op.name == "mul" and (divided := _as_division(op)):
            return self._apply(result, bits, *map(self.ref, divided))
        if op.name in _TAKE_NO_SCALAR or (op.name == "div" and splat_source(first)):
            refs += [self._just_filled(x) for x in op.operands if splat_source(x) and not dtype.is_bool()]
        if dtype is types.bf16:
            refs = [self._as_float32(result, ref) for ref in refs]
        if op.name == "rem":  # a select patches division by zero
            outer, self.block = self.block, self._block_at(self._hoisted_depth(op.operands[1:]))
            divisor = self.ref(op.operands[1])
            by_zero = self._wide_mask(result, divisor) if bits == 64 else None
            self.block, rest = outer, self._like(result, bits)
            self.step("compute", rest, *refs, in_place=True)
            by_zero = by_zero or self._apply(result, 1, divisor, name="(mask)")
            held = [divisor] if bits == 64 and splat_source(op.operands[1]) else []
            return self._apply(result, bits, rest, by_zero, *held, in_place=bits == 64)
        if op.name in ("max", "min") and dtype.is_floating():  # two selects drop NaN
            wholes = refs if len(refs) == 2 else [self.ref(x) for x in op.operands]
            masks = [self._apply(result, 1, whole, name="(mask)") for whole in wholes]
            extreme = self._apply(result, bits, *refs)
            patched = self._apply(result, bits, extreme, masks[0], *refs[1:], in_place=False, scratch=32)
            return self._apply(result, bits, patched, masks[1], *refs[:1], in_place=False, scratch=32)
        if op.name == "xor" and not dtype.is_bool():
            refs = [self._apply(result, bits, *refs), self._apply(result, bits, *refs)]
        if count := _TEMPORARIES.get(op.name):
            scratch += count * self.size_of(result.shape, 32)
        return self._apply(result, bits, *refs, scratch=scratch)

    def _just_filled(self, x: Value) -> Ref:
        """Outside loops, a scalar that an instruction cannot take is spread right before it."""
        return (
            self.ref(x)
            if self._hoisted_depth([]) < len(self.blocks)
            else self._apply(x, x.dtype.bits, name="(scalar as a tile)")
        )

    def _as_float32(self, like: Value, ref: Ref) -> Ref:
        if ref.storage.nbytes >= 4 * ref.rows * ref.cols:
            return ref
        key = id(self.block), ref
        if key not in self.widened:
            self.widened[key] = self.allocate(like, 2 * ref.storage.nbytes, "(as float32)")
            self.step("compute", self.widened[key], ref)
        return self.widened[key]

    def _wide_mask(self, like: Value, *operands: Ref) -> Ref:
        """Comparing 64-bit integers gives bytes, which become bits by way of halves."""
        halves = self._apply(like, 16, self._apply(like, 8, *operands, name="(mask)"), name="(mask)")
        return self._apply(like, 1, halves, self._apply(like, 16, name="(mask)"))

    def _cast(self, x: Value, result: Value) -> Ref:
        source, to = x.dtype, result.dtype
        if splat_source(x):
            return self._filled(x, result)
        ref = self.ref(x)
        scratch = 8 * result.type.size if to.bits == 8 and source.bits >= 32 else 0
        in_place = to.bits <= source.bits and not scratch and not (source is types.i64 and to is types.i32)
        return self._apply(result, to.bits, ref, in_place=in_place, scratch=scratch)

    def _compare(self, op: Op) -> Ref:
        result, dtype = op.result, op.operands[0].dtype
        if (
            dtype.is_int() and dtype.bits <= 32 and op.name not in ("eq", "ne")
        ):  # as equality with the maximum
            refs, scratch = self._operands(op)
            if splat_source(op.operands[op.name in ("gt", "le")]):
                return self._apply(result, 1, self._apply(result, 32, *refs, scratch=scratch))
            kept = self.ref(op.operands[op.name in ("gt", "le")])
            return self._apply(
                result, 1, self._apply(result, 32, *refs, kept, in_place=False, scratch=scratch), kept
            )
        refs = [self.ref(x) for x in op.operands]
        if dtype is types.bf16:
            refs = [self._as_float32(result, ref) for ref in refs]
        return self._wide_mask(result, *refs) if dtype.bits == 64 else self._apply(result, 1, *refs)

    def _other(self, op: Op) -> None:
        if op.name == "extract_slice" and op.result.type.size == 1:  # computed again from what was loaded
            self.step("extract", None, *map(self.ref, _leaves(op.operands[0])))
            return
        if op.name == "dot":  # the cube core's operands pass through global memory
            for x in op.operands[:2]:
                if origin(x)[0] not in self.in_cube and not self._cube_loads(x):
                    self.step("store", None, self.ref(x))
            if op.result in self.in_cube:
                return
            self.refs[op.result] = dst = self.allocate(op.result)
            self.step("load", dst)
            if constant_of(op.operands[2]) is None:
                self.refs[op.result] = self._apply(
                    op.result, op.result.dtype.bits, self.ref(op.operands[2]), dst
                )
            return
        refs, scratch = [self.ref(x) for x in op.operands if x.type.size > 1], 0
        if op.traits.reduces and (searched := _searched_tile(op)):  # a second run looks for NaN
            whole = self.ref(searched)
            refs = [whole, self._apply(searched, searched.dtype.bits, whole, in_place=False)]
        elif op.name == "reduce":
            x, scratch = op.operands[0], self._reduction_scratch(op)
            refs = [self._as_float32(x, refs[0])] if is_narrow_float(x.dtype) else refs
        for result in op.results:
            self.refs[result] = self._apply(result, result.dtype.bits, *refs, in_place=False, scratch=scratch)
            if result.type.size == 1:
                self.step("extract", None, self.refs[result])

    def _cube_loads(self, x: Value) -> bool:
        if (load := origin(x)[0].made_by("load")) is None:
            return False
        view = view_of(load, self.forms)
        in_rows = view.offset.constant_stride(len(view.shape) - 1) == 1 or load.pointer.made_by("view")
        if in_rows and not view.offset.index_tiles and not _needs_select(view):
            return True
        self.is_shared = False
        return False

    def _reduction_scratch(self, op: Op) -> int:
        x, is_sum = op.operands[0], op.attrs.get("kind") == "add"
        (rows, cols), whole = matrix_shape(x.shape), self.size_of(x.shape, 32)
        if x.dtype.bits == 64 or x.shape[op.attrs["axis"]] == 1:
            return 0
        if rows == 1:
            return 288 if x.dtype.is_int() else 256 if not is_sum else whole // 2 if cols > 64 else 0
        return whole if op.attrs["axis"] != long_axes(x.shape)[-1] else whole // 2 if cols > 32 else 0

    def _access(self, op: Op) -> None:
        view, mask = view_of(op, self.forms), op.mask
        tiles = [
            self.ref(lanes.tile)
            for lanes in view.offset.index_tiles
            if lanes.tile and self._is_read(lanes.tile)
        ]
        indirect = bool(view.offset.index_tiles)
        by_select = mask is not None and (_needs_select(view) or (indirect and op.name == "load"))
        if op.name == "load":
            self.refs[op.result] = self._load(op.result, view, tiles, indirect)
            if by_select and mask:
                wide, loaded = op.result.dtype.bits == 64, self.refs[op.result]
                self.refs[op.result] = self._apply(
                    op.result, op.result.dtype.bits, loaded, self.ref(mask), in_place=wide
                )
            return
        value = op.operands[1]
        if value in self.in_cube and not (by_select or indirect or self._strided_bytes(view, value)):
            return
        if indirect and op.traits.atomic:  # a scalar loop
            held = (x for tile in op.operands[1:] if not splat_source(tile) for x in _leaves(tile))
            self.step("scatter", None, *map(self.ref, held), *tiles)
            self.refs[op.result] = self._apply(op.result, op.result.dtype.bits)
            return
        stored = self.ref(value)
        if by_select and mask:
            old = self._like(value, value.dtype.bits, "(old values)")
            self.step("load", old, *tiles)
            stored = self._apply(
                value,
                value.dtype.bits,
                stored,
                old,
                self.ref(mask),
                in_place=value.dtype.bits == 64,
                scratch=32,
            )
        if not indirect and (spread := self._strided_bytes(view, value)):
            stored.storage.nbytes = max(stored.storage.nbytes, spread * value.type.size)
            self.spaced.add(stored.storage)
        self.step("scatter" if indirect else "store", None, stored, *tiles)
        for result in op.results:
            self.refs[result] = self._apply(result, result.dtype.bits)

    def _is_read(self, index: Value) -> bool:
        """A scalar loop works out again what comes from indices alone."""
        made_from = closure([index], lambda v: (x for x in v.op.operands if x.type.size > 1) if v.op else ())
        return any(v.op is None or v.op.name == "load" or v.op.regions for v in made_from)

    def _strided_bytes(self, view: View, value: Value) -> int:
        """What an element takes when its neighbours are not adjacent, as each then has a block of its own."""
        strides = [view.offset.constant_stride(axis) for axis in long_axes(view.shape)]
        return 0 if strides[-1] in (0, 1) else 2 * value.dtype.itemsize if strides[-1] == 2 else 32

    def _load(self, result: Value, view: View, tiles: list[Ref], indirect: bool) -> Ref:
        spread = 0 if indirect else self._strided_bytes(view, result)
        is_transposed = spread and any(
            view.offset.constant_stride(axis) == 1 for axis in long_axes(view.shape)
        )
        dst = self._like(result, 8 * (spread if spread and not is_transposed else result.dtype.itemsize))
        by_rows = view.offset.constant_stride(long_axes(view.shape)[-1]) == 1
        self.step("gather" if indirect and not by_rows else "load", dst, *tiles)
        if is_transposed and result in self.multiplied:
            return dst
        if spread and not is_transposed and view.offset.constant_stride(long_axes(view.shape)[-1]) is None:
            self.spaced.add(dst.storage)
            return dst
        return self._apply(result, result.dtype.bits, dst, in_place=False) if spread else dst


def _leaves(value: Value) -> list[Value]:
    """The tiles that it is computed from lane by lane."""

    def parts(v: Value) -> list[Value]:
        is_repeated = v.op and v.op.traits.elementwise and v.op.name != "select"
        return [x for x in v.op.operands if not splat_source(x)] if v.op and is_repeated else []

    return [v for v in closure([value], parts) if not parts(v) and not v.made_by("arange")]


def _as_division(product: Op) -> tuple[Value, Value] | None:
    """The compiler turns `a * (1 / b)` into `a / b`."""
    for a, reciprocal in (product.operands, product.operands[::-1]):
        if (
            (division := reciprocal.made_by("div"))
            and constant_of(division.operands[0]) == 1
            and not splat_source(a)
        ):
            return a, division.operands[1]
    return None


def _searched_tile(reduction: Op) -> Value | None:
    """The tile of an argmax or argmin, which the IR has as the first place that holds the extreme."""
    places = reduction.operands[0].made_by("select")
    found = places.operands[0].made_by("eq") if places and reduction.attrs.get("kind") == "min" else None
    if found is None:
        return reduction.operands[0] if reduction.regions else None
    widening = found.operands[0].made_by("cast")
    return (
        widening.operands[0] if widening and widening.operands[0].dtype is types.fp16 else found.operands[0]
    )


def _kept_in_cube(function: Function) -> set[Value]:
    """Products, sums of them and their roundings. The vector core loads one only if it computes with it."""
    found: set[Value] = set()
    for op in function.walk():
        for (first, last), names in op.slots if op.name == "for" else ():
            if (constant_of(first) == 0 or first in found) and _adds_products(last, names[1]):
                found.update(names)
        if op.name == "dot":
            is_kept = constant_of(op.operands[2]) == 0 or op.operands[2] in found
        elif op.name == "add":
            is_sum = all(x in found or constant_of(x) == 0 for x in op.operands)
            is_kept = is_sum and any(x.made_by("dot") for x in op.operands)
        else:
            is_kept = op.name == "cast" and op.operands[0] in found and is_narrow_float(op.result.dtype)
        found.update(op.results if is_kept else ())
    return found


def _adds_products(total: Value, start: Value) -> bool:
    if total is start or total.op is None:
        return total is start
    if total.op.name == "dot":
        return _adds_products(total.op.operands[2], start)
    terms = total.op.operands if total.op.name == "add" else []
    return any(a.made_by("dot") and _adds_products(b, start) for a, b in zip(terms, terms[::-1]))


def _needs_select(view: View) -> bool:
    """Its transfers take upper bounds and a block pointer's, and conditions that hold for all lanes or none."""
    rest = [c for c in view.conditions if not c.value.made_by("view_mask")]
    rest = [c for c in rest if not any(c.upper(axis) for axis in range(len(view.shape)))]
    return any(
        c.axes and not (c.value.made_by("ge") and any(map(c.lower, range(len(view.shape))))) for c in rest
    )
