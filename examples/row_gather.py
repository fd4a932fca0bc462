"""Copies the rows of a table that an index array names, as an embedding lookup does."""

import numpy as np

import tilewright as tw
import tilewright.language as tl


@tw.jit
def gather_kernel(table_ptr, index_ptr, out_ptr, n_rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (rows[:, None] < n_rows) & (columns[None, :] < width)
    sources = tl.load(index_ptr + rows, mask=rows < n_rows)
    tile = tl.load(table_ptr + sources[:, None] * width + columns[None, :], mask=inside)
    tl.store(out_ptr + rows[:, None] * width + columns[None, :], tile, mask=inside)


def gather_rows(table, index, out, kernel=gather_kernel):
    """out = table[index], for contiguous NumPy arrays or torch tensors."""
    n_rows, width = out.shape
    block = min(tw.next_power_of_2(width), 1024)
    kernel[tw.cdiv(n_rows, 4), tw.cdiv(width, block)](table, index, out, n_rows, width, ROWS=4, BLOCK=block)
    return out


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    table, index = rng.standard_normal((1000, 300), np.float32), rng.integers(0, 1000, 77)
    print("equal:", np.array_equal(gather_rows(table, index, np.empty((77, 300), np.float32)), table[index]))
