"""Random kernels over small whole numbers, whose results are exact in any order of summation."""

import numpy as np

from tests.onchip.cases import kernel_of
from tilewright.backends import get_backend
from tilewright.buffers import describe


def _small(text):
    return f"tl.maximum(-99, tl.minimum(99, {text}))"


def random_kernel(chance, folder, small=False):
    rows, cols = (
        chance.choice([1, 3, 16, 24, 64]),
        chance.choice([5, 16, 40] if small else [40, 64, 100, 256, 1000]),
    )
    dtype = chance.choice([np.float32, np.float32, np.int32])
    size, names = rows * cols, []
    lines = [f"r, c = tl.arange(0, {rows})[:, None], tl.arange(0, {cols})[None, :]", f"at = r * {cols} + c"]

    def mask():
        return chance.choice(
            ["", ", mask=c < n", ", mask=(r < m) & (c < n)", ", mask=c <= r + 5", ", mask=at % 3 != 0"]
        )

    def load():
        place = chance.choice(
            ["at", "at", "at", "at + 1", f"r + c * {rows}", f"(r * 5 % {rows}) * {cols} + c"]
        )
        return f"tl.load({chance.choice('xxy')}_ptr + {place}{mask()})"

    def moved(a, b):
        sizes = [chance.choice([n, n, -(-n // 2), -(-n // 4), 1]) for n in (rows, cols)]
        here, there = ([chance.choice([0, n - m]) for n, m in zip((rows, cols), sizes)] for _ in range(2))
        return f"{a}.insert_slice({b}.extract_slice({here}, {sizes}, [1, 1]), {there}, {sizes}, [1, 1])"

    def expression():
        a, b = chance.choice(names), chance.choice(names)
        return chance.choice([
            load(), f"{a} + {b}", f"{a} - {b} * 2", f"tl.where({a} > {b}, {a}, 3)", f"tl.where(c < n, {a}, {b})",
            f"tl.maximum({a}, {b})", f"{a} - tl.max({b}, 1)[:, None]", f"{a} + tl.min({b}, 0)[None, :]",
            f"{a} + {_small(f'tl.sum({b}, 1)')}[:, None]", _small(f"tl.cumsum({a}, {chance.randrange(2)})"),
            f"{a} + {_small(f'tl.sum({b})')}", f"{a} + tl.load(x_ptr + c)", f"{a} + tl.load(y_ptr + 7)",
            f"{a} - tl.flip({b}, {chance.randrange(2)})", _small(f"tl.cumsum({a}, {chance.randrange(2)}, True)"),
            f"{a} + {b}.get_element([m - 1, k])", moved(a, b),
        ])  # fmt: skip

    def store():
        place = chance.choice(
            [f"out_ptr + {chance.randrange(3) * size} + at"] * 9 + ["y_ptr + at", "y_ptr + at + 1"]
        )
        write = chance.choice(["store"] * 4 + ["atomic_add", "atomic_max"])
        return f"tl.{write}({place}, {chance.choice(names)}{mask()})"

    lines.append(f"v0 = {load()}")
    names.append("v0")
    for _ in range(chance.randrange(2, 8)):
        kind = chance.random()
        if kind < 0.25:
            header = "for t in range(k):" if kind < 0.17 else f"if k > {chance.randrange(4)}:"
            lines += [
                header,
                *(f"    {chance.choice(names)} = {expression()}" for _ in range(chance.randrange(1, 3))),
            ]
            lines += [f"    {store()}"] * (chance.random() < 0.3)
        elif kind < 0.4:
            lines.append(store())
        else:
            lines.append(f"v{len(names)} = {expression()}")
            names.append(f"v{len(names)}")
    lines += [store(), f"tl.store(out_ptr + {3 * size} + at, {names[-1]})"]
    rng = np.random.default_rng(chance.randrange(1 << 30))
    arrays = [rng.integers(-4, 5, n * size + 8).astype(dtype) for n in (1, 1, 4)]
    numbers = [max(rows - 1, 1), chance.choice([0, cols - 3, cols]), chance.randrange(4)]
    return kernel_of("x_ptr, y_ptr, out_ptr, m, n, k", lines, folder), [*arrays, *numbers]


def run_ir(function, arguments, target="cpu_sim", **options):
    copies = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    bound = [describe(a) if isinstance(a, np.ndarray) else a for a in copies]
    get_backend(target).compile(function, options).launch((1, 1, 1), bound)
    return [a for a in copies if isinstance(a, np.ndarray)]
