"""Prints a schedule as a Gluon module. Gluon shares Triton's spelling of the ordinary ops."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.backends.gpu.expressions import Expr, call, spells, type_name
from tilewright.backends.gpu.hopper import eviction
from tilewright.backends.gpu.hopper.ops import GROUP_WARPS, SWIZZLE_ROWS, Barrier, Face, Tile
from tilewright.backends.gpu.hopper.pipeline import Schedule
from tilewright.backends.gpu.printer import Printer, TritonModule
from tilewright.backends.gpu.tensor_maps import GRANULE, TensorMap, maps_of
from tilewright.ir import Function, Op, ScalarType

_ONE_LANE = "tl.BlockedLayout([1], [32], [tl.num_warps()], [0])"
_DEEPEST_HELD = 256  # columns of a left operand
_HEADER = """\
from triton.experimental import gluon
from triton.experimental.gluon import language as tl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.language import PropagateNan, cumprod, cumsum
from triton.language.extra import libdevice

MMA = tl.constexpr(tl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))"""
_RESERVED = (
    *("gluon", "async_copy", "fence_async_shared", "mbarrier", "tma", "warpgroup_mma", "warpgroup_mma_wait"),
    *("PropagateNan", "cumprod", "cumsum", "MMA", "GROUP", "stage"),
)


def launch_options(schedule: Schedule) -> dict[str, int]:
    """The first group gets the registers that the others leave."""
    return {"num_warps": GROUP_WARPS, "maxnreg": schedule.plan.team.launch_registers}


def descriptor_type(map: TensorMap) -> str:
    layout = _shared_layout(map.dtype, map.box[-1], len(map.box)).removeprefix("tl.")
    return f"tensordesc<{map.dtype.name}{list(map.box)},{layout}>".replace(" ", "")


def shared_items(functions: Iterable[Function]) -> list[Tile | Barrier]:
    attrs = (value for f in functions for op in f.walk() for value in op.attrs.values())
    items = (x.tile if isinstance(x, Face) else x for x in attrs)
    return list(dict.fromkeys(x for x in items if isinstance(x, Tile | Barrier)))


def gluon_module(schedule: Schedule) -> TritonModule:
    producers = {f"produce_{k}": f for k, f in enumerate(schedule.producers)}
    consumers = dict(zip(("consume", "follow"), schedule.consumers))
    roles = producers | consumers
    maps, shared, plan = maps_of(*roles.values()), shared_items(roles.values()), schedule.plan
    definitions: list[str] = []
    for role, function in roles.items():
        printer = Printer(
            function, maps, [*_RESERVED, *roles, *map(_name, shared)], "@gluon.jit", f"{role}_with"
        )
        printer.block(function.body)
        given = ", ".join([*printer.params, *printer.maps, *map(_name, shared)])
        header = f"def {role}({given}{', GROUP: tl.constexpr' * (role in consumers)}):"
        definitions += [
            *printer.helpers,
            "\n".join(["@gluon.jit", header, *(text for text, _ in printer.lines)]),
        ]
    team, others = plan.team, plan.team.consumers - 1
    partitions = [
        f"({role}, ({given}, tl.constexpr({k})))" for k, role in enumerate([*consumers] * team.groups)
    ]
    partitions += [f"({role}, ({given}))" for role in producers]
    warps = [*[GROUP_WARPS] * others, *(crew.warps for crew in plan.crews)]
    registers = [team.consumer_registers] * others + [team.producer_registers] * len(plan.crews)
    lines = [line for item in shared for line in _allocation(item)]
    lines += ["tl.warp_specialize([", *(f"    {p}," for p in partitions), f"], {warps}, {registers})"]
    definitions.append("\n    ".join([f"{printer.decorator()}\n{printer.signature()}", *lines]))
    text = "\n\n\n".join([_HEADER, *definitions]) + "\n"
    for name in ("PropagateNan", "cumprod", "cumsum"):  # which Gluon lacks
        text = text.replace(f"tl.{name}", name)
    return TritonModule(text, printer.kernel, (*printer.params, *printer.maps), ())


def _name(item: Tile | Barrier) -> str:
    return f"shared_{item.name}"


def _shared_layout(dtype: ScalarType, width: int, rank: int) -> str:
    swizzle = width * dtype.itemsize
    return f"tl.NVMMASharedLayout(swizzle_byte_width={swizzle}, element_bitwidth={dtype.bits}, rank={rank})"


def _allocation(item: Tile | Barrier) -> list[str]:
    name = _name(item)
    if isinstance(item, Barrier):
        return [
            f"{name} = tl.allocate_shared_memory(tl.int64, [{item.stages}, 1], mbarrier.MBarrierLayout())",
            f"for stage in tl.static_range({item.stages}):",
            f"    mbarrier.init({name}.index(stage), {item.arrivals})",
        ]
    layout = (
        _shared_layout(item.dtype, item.width, 2)
        if item.shape[1:]
        else "tl.SwizzledSharedLayout(1, 1, 1, [0])"
    )
    return [
        f"{name} = tl.allocate_shared_memory({type_name(item.dtype)}, {[item.copies, *item.shape]}, {layout})"
    ]


def _seen(face: Face, slot: Expr) -> str:
    text, rows = f"{_name(face.tile)}.index({slot.bare.text})", face.shape[0]
    if face.shares > 1:
        text += f".slice(GROUP * {rows}, {rows}, {int(face.transposed)})"
    if face.abreast > 1:
        columns, axis = face.shape[-1], 0 if face.transposed else len(face.shape) - 1
        text += f".slice(GROUP * {columns}, {columns}, {axis})"
    return text + ".permute((1, 0))" * face.transposed


def _piece(tile: Tile, shape: tuple[int, ...], slot: Expr, piece: Expr) -> str:
    count = tile.shape[0] // shape[-2] * (tile.shape[1] // tile.width)
    layout = _shared_layout(tile.dtype, tile.width, len(shape))
    pieces = f"{_name(tile)}._reinterpret({type_name(tile.dtype)}, {[tile.copies * count, *shape]}, {layout})"
    return f"{pieces}.index(({slot.text}) * {count} + ({piece.bare.text}))"


def _barrier(op: Op, slot: Expr) -> str:
    return f"{_name(op.attrs['barrier'])}.index({slot.bare.text})"


def _listed(values: Iterable[Expr]) -> str:
    return f"[{', '.join(x.text for x in values)}]"


def _statements(op: Op, *texts: str) -> Expr:
    return replace(call(op, ""), text="\n".join(texts))


@spells("group")
def _group(op: Op) -> Expr:
    return call(op, "tl.full", [], "GROUP", "tl.int32")


@spells("barrier.wait")
def _wait(op: Op, slot: Expr, parity: Expr) -> Expr:
    return call(op, "mbarrier.wait", _barrier(op, slot), parity.bare.text)


@spells("barrier.arrive")
def _arrive(op: Op, slot: Expr) -> Expr:
    """One thread arrives for all, so they meet first."""
    condition = f", pred={slot.text} >= 0" * op.attrs.get("if_any", False)
    return _statements(op, "tl.thread_barrier()", f"mbarrier.arrive({_barrier(op, slot)}{condition})")


@spells("barrier.expect")
def _expect(op: Op, slot: Expr) -> Expr:
    return _statements(
        op, "tl.thread_barrier()", f"mbarrier.expect({_barrier(op, slot)}, {op.attrs['bytes']})"
    )


@spells("barrier.await_copies")
def _await_copies(op: Op, slot: Expr) -> Expr:
    return call(op, "async_copy.mbarrier_arrive", _barrier(op, slot))


@spells("shared.fetch")
def _fetch(op: Op, slot: Expr, piece: Expr, *coordinates: Expr) -> Expr:
    to = _piece(op.attrs["tile"], op.attrs["map"].box, slot, piece)
    given = (op.attrs["map"].name, _listed(coordinates), _barrier(op, slot), to)
    fetch = call(op, "tma.async_copy_global_to_shared", *given)
    if mark := eviction.mark(op.attrs.get("eviction_policy")):
        return _statements(op, _assembly(op, mark, is_pure=False).text, fetch.text)
    return fetch


@spells("shared.send")
def _send(op: Op, slot: Expr, piece: Expr, *coordinates: Expr) -> Expr:
    source = _piece(op.attrs["tile"], op.attrs["map"].box, slot, piece)
    return call(op, "tma.async_copy_shared_to_global", op.attrs["map"].name, _listed(coordinates), source)


@spells("shared.drain")
def _drain(op: Op) -> Expr:
    written = 'tl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r", [], tl.int32, False, 1)'
    return _statements(op, written if op.attrs["written"] else "tma.store_wait(0)", "tl.thread_barrier()")


@spells("shared.copy")
def _copy(op: Op, slot: Expr, *source: Expr) -> Expr:
    return _copy_to(_seen(op.attrs["face"], slot), op, *source)


@spells("shared.copy_piece")
def _copy_piece(op: Op, slot: Expr, piece: Expr, *source: Expr) -> Expr:
    return _copy_to(_piece(op.attrs["tile"], source[0].type.shape, slot, piece), op, *source)


def _copy_to(place: str, op: Op, pointers: Expr, mask: Expr | None = None) -> Expr:
    """What the hints say was proved, or is checked."""
    texts, lead = [x.whole.text for x in (pointers, mask) if x], [1] * (len(pointers.type.shape) - 1)
    if (vector := op.attrs["vector"]) > 1:
        texts[0] = f"tl.max_contiguous(tl.multiple_of({texts[0]}, {[*lead, GRANULE]}), {[*lead, vector]})"
        texts[1:] = [f"tl.max_constancy({text}, {[*lead, vector]})" for text in texts[1:]]
    return call(op, "async_copy.async_copy_global_to_shared", place, *texts)


@spells("shared.put")
def _put(op: Op, slot: Expr, x: Expr) -> Expr:
    text, rows, columns = x.whole.text, x.type.shape[0], x.type.shape[-1]
    part, parts = op.attrs.get("part", 0), op.attrs.get("parts", 1)
    while parts > 1:
        parts, columns = parts // 2, columns // 2
        text = f"tl.split(tl.permute(tl.reshape({text}, [{rows}, 2, {columns}]), [0, 2, 1]))[{part // parts % 2}]"
    return call(op, f"{_seen(op.attrs['face'], slot)}.store", text)


@spells("shared.patch")
def _patch(op: Op, slot: Expr, piece: Expr, x: Expr) -> Expr:
    tile = op.attrs["tile"]
    to = _piece(tile, (SWIZZLE_ROWS, tile.width), slot, piece)
    return call(op, f"{to}.slice({op.attrs['column']}, {x.type.shape[1]}, 1).store", x.whole.text)


@spells("shared.tell")
def _tell(op: Op, slot: Expr, x: Expr) -> Expr:
    one = f"tl.full([1], {x.text}, {type_name(x.type.element)}, {_ONE_LANE})"
    return call(op, f"{_seen(Face(op.attrs['tile']), slot)}.store", one)


@spells("shared.hear")
def _hear(op: Op, slot: Expr) -> Expr:
    first = _seen(Face(op.attrs["tile"]), slot) + ".slice(0, 1)" * (op.attrs["tile"].shape != (1,))
    return call(op, "tl.max", f"{first}.load({_ONE_LANE})", 0)


def _assembly(op: Op, text: str, is_pure: bool) -> Expr:
    return call(op, "tl.inline_asm_elementwise", repr(text), '"=r"', [], "tl.int32", is_pure, 1)


@spells("opaque_number")
def _opaque_number(op: Op) -> Expr:
    return _assembly(op, f"mov.b32 $0, {op.attrs['value']};", is_pure=True)


@spells("agreed")
def _agreed(op: Op, x: Expr) -> Expr:
    text, given = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", f"[({x.text}).to(tl.int32)]"
    shuffled = call(op, "tl.inline_asm_elementwise", repr(text), '"=r,r"', given, "tl.int32", False, 1)
    return replace(shuffled, text=f"({shuffled.text} != 0)")


@spells("keep_rolled")
def _keep_rolled(op: Op) -> Expr:
    return _assembly(op, '.pragma "nounroll"; // $0', is_pure=False)


@spells("shared.fence")
def _fence(op: Op) -> Expr:
    return _statements(op, "fence_async_shared()", "tl.thread_barrier()")


@spells("shared.read")
def _read(op: Op, slot: Expr) -> Expr:
    return call(op, f"{_seen(op.attrs['face'], slot)}.load", op.attrs["layout"])


def _product_layout(columns: int, dtype: ScalarType) -> str:
    widest = 256 if dtype.is_floating() else 128  # Triton refuses a wider instruction for integers
    return f"tl.NVMMADistributedLayout([3, 0], [4, 1], [16, {min(columns, widest)}, {256 // dtype.bits}])"


@spells("mma.left")
def _left(op: Op, x: Expr) -> Expr:
    dtype = op.result.dtype
    layout = f"tl.DotOperandLayout(0, {_product_layout(op.attrs['columns'], dtype)}, {32 // dtype.bits})"
    return call(op, "tl.convert_layout", x.whole.text, layout)


@spells("mma")
def _mma(op: Op, acc: Expr, left: Expr, right: Expr) -> Expr:
    faces, total = (op.attrs["left"], op.attrs["right"]), acc.whole.text
    if not op.attrs["chained"]:
        total = f"tl.convert_layout({total}, {_product_layout(acc.type.shape[1], faces[1].tile.dtype)})"
    if faces[0] and faces[0].shape[1] > _DEEPEST_HELD:
        # This adds 0, but changes in the loop. LLVM would otherwise hold each instruction's descriptor in registers.
        left = replace(left, text=f"{left.text} + ({right.text} >> 16)", constant=None)
    operands = (_seen(face, x) if face else x.text for face, x in zip(faces, (left, right)))
    return call(op, "warpgroup_mma", *operands, total, f"use_acc={acc.constant != 0}", "is_async=True")


@spells("mma.wait")
def _wait_for_products(op: Op, *xs: Expr) -> Expr:
    waited = call(op, "warpgroup_mma_wait", op.attrs["pending"], _listed(xs))
    count = len(op.results)
    return (
        waited
        if count == len(xs)
        else replace(waited, text=waited.text + ("[0]" if count == 1 else f"[:{count}]"))
    )


@spells("relayout")
def _relayout(op: Op, x: Expr) -> Expr:
    return call(op, "tl.convert_layout", x.whole.text, op.attrs["layout"])
