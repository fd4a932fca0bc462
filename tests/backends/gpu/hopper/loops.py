"""Random matmul and attention-like kernels with ragged edges, and inputs in which all that they must not read is NaN.

`python -m tests.backends.gpu.hopper.loops FIRST COUNT [cuda]` rehearses them against cpu_sim, or runs them on a GPU
against the plain path.
"""

import linecache
import random
import sys
from collections import Counter
from dataclasses import dataclass

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
import tilewright.language as tl
from tests.backends.gpu.hopper import rehearsal
from tilewright.backends.gpu.hopper.ops import NotSpecialized
from tilewright.targets import TARGETS
from tilewright.tolerances import assert_close

UNTOUCHED = -7.0
FP8 = torch.float8_e4m3fn


def cdiv(a, b):
    return -(-a // b)


@dataclass
class Case:
    source: str
    grid: tuple
    arguments: dict
    descriptors: dict  # the block of each argument that is given as one
    options: dict

    def kernel(self):
        path, namespace = f"<loop {hash(self.source)}>", {"tl": tl}
        linecache.cache[path] = (len(self.source), None, self.source.splitlines(True), path)
        exec(compile(self.source, path, "exec"), namespace)
        return tw.jit(namespace["kernel"])

    def bound(self, device):
        """Fresh arguments, and the whole allocations of the outputs."""
        given, outputs = dict(self.arguments), []
        for name, x in self.arguments.items():
            if isinstance(x, torch.Tensor):
                whole = (x if x._base is None else x._base).to(device, copy=True)
                given[name] = whole.as_strided(x.shape, x.stride(), x.storage_offset())
                outputs += [whole] * name.startswith("out")
            if name in self.descriptors:
                given[name] = TensorDescriptor.from_tensor(given[name], self.descriptors[name])
        return given, outputs

    def run(self, target, device="cpu", **options):
        given, outputs = self.bound(device)
        with tw.target(target):
            compiled = self.kernel()[self.grid](**given, **self.options | options)
        return compiled, [x.cpu() for x in outputs]


class Writer:
    def __init__(self, seed):
        self.rng, self.values = random.Random(seed), torch.Generator().manual_seed(seed)
        self.arguments, self.descriptors, self.lines, self.depth = {}, {}, [], 1
        self.is_wide = seed % 20 in (8, 9)  # for one group's registers

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def chance(self, p):
        return self.rng.random() < p

    def emit(self, *lines):
        self.lines += ["    " * self.depth + line for line in lines]

    def size(self, block, most=3):
        blocks = self.rng.randint(1, most) * block
        return max(blocks - self.one_of(0, 0, 16, 16, 8, 1, self.rng.randrange(block)), 1)

    def numbers(self, shape, dtype):
        """Small whole numbers, whose sums are exact in any order."""
        return torch.randint(-2, 3, shape, generator=self.values).to(dtype)

    def matrix(self, name, rows, columns, dtype, fill=None, aligned=False):
        """A view into a larger array, with the argument `<name>_row` as its stride."""
        odd = not aligned and self.chance(0.03)
        stride = cdiv(columns, 16) * 16 + self.one_of(0, 0, 16, 64) + odd
        first = 16 * self.rng.randrange(3) + (not aligned and self.chance(0.02))
        poison = UNTOUCHED if name.startswith("out") else float("nan") if dtype.is_floating_point else 99
        whole = torch.full((first + rows * stride,), poison).to(dtype)
        view = whole.as_strided((rows, columns), (stride, 1), first)
        if not name.startswith("out") or fill:
            view.copy_(self.numbers((rows, columns), dtype))
        self.arguments |= {name: view, f"{name}_row": stride}

    def tile(self, name, extents, starts, block, dtype, wraps=(False, False), transposed=False):
        """Text that loads a block of a new matrix. Lanes past the edge of an axis that `wraps` may hold anything."""
        if transposed:
            inner = self.tile(name, extents[::-1], starts[::-1], block[::-1], dtype, wraps[::-1])
            return f"{inner}.T"
        way = self.one_of("mask", "mask", "wrap", "block", "device", "host", "gather", "pages", "shifted")
        self.matrix(name, *(self.arguments[n] for n in extents), dtype, aligned=way in ("device", "host"))
        shape, at = f"[{', '.join(extents)}]", f"[{', '.join(starts)}]"
        if way == "host":
            self.descriptors[name] = list(block)
            return f"{name}.load({at})"
        if way == "device":
            return f"tl.make_tensor_descriptor({name}, {shape}, [{name}_row, 1], {list(block)}).load({at})"
        if way == "block":
            pointer = f"tl.make_block_ptr({name}, {shape}, [{name}_row, 1], {at}, {list(block)}, (1, 0))"
            return f"tl.load({pointer}, boundary_check=(0, 1), padding_option='zero')"
        indices, masks = [f"({start} + tl.arange(0, {n}))" for start, n in zip(starts, block)], []
        for axis, (extent, spread) in enumerate(zip(extents, ("[:, None]", "[None, :]"))):
            index = indices[axis]
            if way == "wrap" and wraps[axis]:
                forms = ("({0} % {1})", "tl.where({0} < {1}, {0}, 0)", "tl.minimum({0}, {1} - 1)")
                indices[axis] = self.one_of(*forms).format(index, extent)
                continue
            masks.append(self.one_of(f"({index} < {extent})", f"({extent} - 1 >= {index})") + spread)
            if way == "shifted" and self.chance(0.6):
                self.arguments[f"{name}_low{axis}"] = self.one_of(0, 3, 16, 70)
                masks.append(f"({index} >= {name}_low{axis}){spread}")
            if axis == 0 and way in ("gather", "pages"):
                indices[0] = self._through_table(
                    name, index, extent, 1 if way == "gather" else self.one_of(4, 16, 64, 256)
                )
        mask = f", {' & '.join(masks)}, {self.one_of(*[0] * 30, 1)}" if masks else ""
        return f"tl.load({name} + {indices[0]}[:, None] * {name}_row + {indices[1]}[None, :]{mask})"

    def _through_table(self, name, index, extent, page):
        """Moves the matrix's rows to shuffled pages."""
        x, stride = self.arguments[name], self.arguments[f"{name}_row"]
        pages = torch.randperm(cdiv(len(x), page) + 1, generator=self.values)
        whole = torch.full((len(pages) * page * stride,), float("nan") if x.is_floating_point() else 99).to(
            x.dtype
        )
        moved = whole.view(-1, stride)[:, : x.shape[1]]
        for k in range(cdiv(len(x), page)):
            rows = x[k * page : (k + 1) * page]
            moved[pages[k] * page :][: len(rows)] = rows
        self.arguments |= {name: moved, f"{name}_pages": pages.to(self.one_of(torch.int32, torch.int64))}
        listed = self.one_of(f"{index} < {extent}", f"{index} // {page} < tl.cdiv({extent}, {page})")
        return f"(tl.load({name}_pages + {index} // {page}, {listed}, 0) * {page} + {index} % {page})"

    def store(self, value, extents, starts, block):
        dtype = self.one_of(torch.float16, torch.bfloat16, torch.float32)
        way = self.one_of("mask", "mask", "block", "host", "transposed", "reversed", "update", "atomic")
        if way == "transposed":
            value, extents, starts, block = f"{value}.T", extents[::-1], starts[::-1], block[::-1]
        dtype = torch.float32 if way == "atomic" else dtype
        sizes = [self.arguments[n] for n in extents]
        self.matrix("out", *sizes, dtype, fill=way in ("update", "atomic"), aligned=way == "host")
        shape, at = f"[{', '.join(extents)}]", f"[{', '.join(starts)}]"
        if way == "host":
            self.descriptors["out"] = list(block)
            return self.emit(f"out.store({at}, {value}.to(out.dtype))")
        if way == "block":
            pointer = f"tl.make_block_ptr(out, {shape}, [out_row, 1], {at}, {list(block)}, (1, 0))"
            return self.emit(f"tl.store({pointer}, {value}.to(out.dtype.element_ty), boundary_check=(0, 1))")
        i, j = (f"({start} + tl.arange(0, {n}))" for start, n in zip(starts, block))
        row = f"({extents[0]} - 1 - {i})" if way == "reversed" else i
        self.emit(
            f"places = out + {row}[:, None] * out_row + {j}[None, :]",
            f"inside = ({i} < {extents[0]})[:, None] & ({j} < {extents[1]})[None, :]",
        )
        value += " + tl.load(places, inside)" * (way == "update")
        return self.emit(f"tl.{'atomic_add' if way == 'atomic' else 'store'}(places, {value}, inside)")

    def open_tiles(self, down, across):
        """Starts the code for tile (m, n), in one of the ways that programs are given tiles. Returns the grid."""
        way = self.one_of("grid", "grid", "flat", "strided", "drawn")
        self.arguments |= {"across": across, "tiles": down * across}
        if way == "grid":
            self.emit("m, n = tl.program_id(0), tl.program_id(1)")
            return down, across
        if way == "flat":
            self.emit("tile = tl.program_id(0)", "if tile >= tiles:", "    return")
        elif way == "strided":
            self.emit("for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):")
        else:
            self.arguments["tickets"] = torch.zeros(1, dtype=torch.int32)
            self.emit("coming = tl.program_id(0)", "while coming < tiles:", "    tile = coming")
            self.emit("    coming = tl.num_programs(0) + tl.atomic_add(tickets, 1, sem='relaxed')")
        self.depth += way != "flat"
        self.emit("m, n = tile // across, tile % across")
        return (down * across + 2,) if way == "flat" else (2,)

    def open_loop(self, start, stop, step):
        if self.chance(0.15):
            self.emit(
                f"coming_k = {start}",
                f"while coming_k < {stop}:",
                "    k = coming_k",
                f"    coming_k += {step}",
            )
        else:
            hint = self.one_of("", "", "", f", num_stages={self.rng.randint(1, 4)}")
            self.emit(f"for k in tl.range({start}, {stop}, {step}{hint}):")
        self.depth += 1

    def matmul(self):
        dtype = self.one_of(torch.float16, torch.bfloat16, torch.bfloat16, FP8, torch.int8)
        is_narrow, extra = dtype.itemsize == 1, self.one_of(*[None] * 4, "gate", "scales", "weights", "left")
        bm, bn = self.one_of(
            (64, 64), (64, 128), (128, 32), (128, 64), (128, 128), (16, 128), (256, 64), (128, 256)
        )
        bk = self.one_of(32, 64, 128)
        bm, bn, bk = (64, 256 if extra or is_narrow else 512, 32) if self.is_wide else (bm, bn, bk)
        m, n, k = self.size(bm), self.size(bn, 2), self.size(bk, 6)
        self.arguments |= {"M": m, "N": n, "K": k, "depth": self.one_of(0, 1, k, k, k, k)}
        grid = self.open_tiles(cdiv(m, bm), cdiv(n, bn))
        kind = "tl.int32" if dtype is torch.int8 and extra != "scales" else "tl.float32"
        self.emit(f"total = tl.zeros([{bm}, {bn}], {kind})", "gate = total")
        if extra == "scales":
            self.arguments["group"] = (1, 48, bn, 2 * bn)[k // bk % 4]
            self.emit(f"groups = scales + (n * {bn} + tl.arange(0, {bn})) % N // group")
        self.open_loop(0, "depth", bk)

        def right(name, dtype):
            transposed = self.chance(0.9 if is_narrow else 0.5) and bn <= 256
            return self.tile(name, ("K", "N"), ("k", f"n * {bn}"), (bk, bn), dtype, (False, True), transposed)

        left = self.tile(
            "a", ("M", "K"), (f"m * {bm}", "k"), (bm, bk), dtype, (True, False), self.chance(0.2)
        )
        self.emit(f"x = {left}{' * 2' * (extra == 'left' and not is_narrow)}")
        is_converted = extra == "weights" and not is_narrow
        self.emit(f"y = {right('b', torch.int8 if is_converted else dtype)}{'.to(x.dtype)' * is_converted}")
        if extra == "scales":
            self.arguments["scales"] = self.numbers((max(m, n) * 8,), torch.float32)
            by_row = f"tl.load(scales + (m * {bm} + tl.arange(0, {bm})) % M * 8 + k // {bk})[:, None]"
            by_column = self.one_of("tl.load(scales + n)", f"tl.load(groups + k // {bk})[None, :]")
            self.emit(f"total += tl.dot(x, y) * {by_row} * {by_column}")
        else:
            self.emit(self.one_of("total += tl.dot(x, y)", f"total = tl.dot(x, y, total, out_dtype={kind})"))
        if extra == "gate":
            self.emit(f"gate += tl.dot(x, {right('g', dtype)})")
        self.depth -= 1
        self.emit("result = (total - gate).to(tl.float32)")
        if self.chance(0.4):
            self.arguments["bias"] = self.numbers((n,), torch.float16)
            self.emit(
                f"j = n * {bn} + tl.arange(0, {bn})",
                "result = tl.maximum(result + tl.load(bias + j, j < N), -9)",
            )
        if self.chance(0.1):
            self.arguments["out_marks"] = torch.full((cdiv(m, bm) * cdiv(n, bn),), UNTOUCHED)
            self.emit("tl.store(out_marks + m * across + n, tl.load(out_marks + m * across + n) + m)")
        self.store("result", ("M", "N"), (f"m * {bm}", f"n * {bn}"), (bm, bn))
        return grid

    def attention(self):
        dtype = self.one_of(torch.float16, torch.bfloat16)
        bm, bn, d = self.one_of(64, 128, 128), self.one_of(16, 32, 64, 128), self.one_of(32, 64, 128)
        bm, bn, d = (64, 16 if bn < 128 else 32, 512) if self.is_wide else (bm, bn, d)
        m, n = self.size(bm), self.size(bn, 6)
        self.arguments |= {
            "M": m,
            "N": n,
            "D": self.one_of(d, d, d - 16),
            "length": self.one_of(0, 1, n, n, n, n),
        }
        grid = self.open_tiles(cdiv(m, bm), 1)
        q = self.tile("q", ("M", "D"), (f"m * {bm}", "0"), (bm, d), dtype, (True, False))
        self.emit(f"asked = {q}", *["asked = (asked * 0.5).to(asked.dtype)"] * self.chance(0.3))
        self.emit(f"rows = m * {bm} + tl.arange(0, {bm})", f"total = tl.zeros([{bm}, {d}], tl.float32)")
        self.emit(f"peak, mass = tl.full([{bm}], -1e3, tl.float32), tl.full([{bm}], 1e-9, tl.float32)")
        keys = self.tile("keys", ("D", "N"), ("0", "k"), (d, bn), dtype, transposed=self.chance(0.8))
        values = "kt.T" if self.chance(0.15) else self.tile("values", ("N", "D"), ("k", "0"), (bn, d), dtype)
        bias = (
            self.tile("bias", ("M", "N"), (f"m * {bm}", "k"), (bm, bn), dtype) if self.chance(0.15) else None
        )
        masking = self.one_of("always", "branch", "causal")
        stop = f"tl.minimum(length, (m + 1) * {bm})" if masking == "causal" else "length"
        middle = f"{stop} // {2 * bn} * {bn}"
        for start, end in self.one_of([(0, stop)], [(0, stop)], [(0, middle), (middle, stop)]):
            self.open_loop(start, end, bn)
            self.emit(f"kt = {keys}", *[f"v = {values}"] * (early := self.chance(0.5)))
            self.emit("scores = tl.dot(asked, kt) * 0.125", *[f"scores += {bias}"] * bool(bias))
            seen = f"(k + tl.arange(0, {bn}))[None, :] <= " + (
                "tl.minimum(rows[:, None], N - 1)" if masking == "causal" else "N - 1"
            )
            self.emit(
                f"if {f'k + {bn} > N' if masking == 'branch' else True}:",
                f"    scores = tl.where({seen}, scores, -1e4)",
            )
            self.emit("top = tl.maximum(peak, tl.max(scores, 1))", "fade = tl.exp2(peak - top)")
            self.emit("shares = tl.exp2(scores - top[:, None])", *[f"v = {values}"] * (not early))
            self.emit("total = total * fade[:, None] + tl.dot(shares.to(v.dtype), v)")
            self.emit("peak, mass = top, mass * fade + tl.sum(shares, 1)")
            self.depth -= 1
        if self.chance(0.4):
            self.arguments["out_peaks"] = torch.full((m + 3,), UNTOUCHED)
            self.emit("tl.store(out_peaks + rows, peak, rows < M)")
        self.emit("result = total / mass[:, None] + 4")
        self.store("result", ("M", "D"), (f"m * {bm}", "0"), (bm, d))
        return grid


def generate(seed):
    writer = Writer(seed)
    grid = writer.matmul() if seed % 2 else writer.attention()
    source = "\n".join([f"def kernel({', '.join(writer.arguments)}):", *writer.lines, ""])
    options = {"num_stages": writer.one_of(None, None, 2, 3, 5)}
    return Case(source, grid, writer.arguments, writer.descriptors, options)


def agree(found, expected, whose="the default path"):
    for x, y in zip(found, expected, strict=True):
        try:
            assert_close(x.to(torch.bfloat16), y.to(torch.bfloat16))
        except AssertionError as error:
            raise AssertionError(f"on {whose}, {error}") from None


def rehearse(seed):
    """What became of the case. Raises if its results are wrong."""
    case = generate(seed)
    try:
        compiled, found = case.run("rehearsed")
    except NotSpecialized as refusal:
        return f"plain: {refusal}"
    agree(found, case.run("cpu_sim")[1])
    return "declined at launch" if compiled.executable.declined else "specialised"


def run_on_gpu(seed):
    case = generate(seed)
    try:
        expected = case.run("cuda", "cuda", specialize=False, num_stages=1, num_warps=8)[1]
        compiled, found = case.run("cuda", "cuda")
    except tw.MemoryOverflowError:
        return "too large for shared memory"
    simulated = case.run("cpu_sim")[1]
    agree(expected, simulated, "the plain path")
    agree(found, simulated)
    agree(found, expected)
    return "specialised" if "warp_specialize" in compiled.source else compiled.notes[0].split(": <loop")[0]


if __name__ == "__main__":
    TARGETS["rehearsed"] = rehearsal.TARGET
    first, count, outcomes = int(sys.argv[1]), int(sys.argv[2]), Counter()
    for seed in range(first, first + count):
        try:
            outcome, why = (run_on_gpu if sys.argv[3:] else rehearse)(seed), ""
        except Exception as error:
            outcome, why = "FAILED", f" {error!r}"[:300]
        outcomes[outcome] += 1
        print(f"seed {seed}: {outcome}{why}", flush=True)
    print(dict(outcomes))
    sys.exit("FAILED" in outcomes)
