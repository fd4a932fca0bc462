"""Small integer kernels in the forms that people write, for chains that fusion may or may not take."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def mixed(a, b, OP: tl.constexpr):
    return (a + 2 * b if OP == 0 else a * b if OP == 1 else tl.maximum(a, b) - 1) % 251


@tw.jit
def flat(x, y, out, n, width, OP: tl.constexpr, STYLE: tl.constexpr, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    i = start + lanes
    inside = lanes < n - start if STYLE == "rest" else i < n
    a = tl.load(x + (n - 1 - i if STYLE == "reversed" else i), inside)
    if STYLE == "bias":
        b = tl.load(y + i % width, inside)
    elif STYLE == "gather":
        b = tl.load(y + tl.abs(a) % n, inside)
    elif STYLE == "neighbour":
        b = tl.load(y + i + 1, i + 1 < n, 7)
    else:
        b = tl.load(y + i, inside) + (lanes if STYLE == "lanes" else i if STYLE == "index" else 0)
    if STYLE == "sometimes":
        inside &= b % 3 != 0
    tl.store(out + i, mixed(a, b, OP), inside)


@tw.jit
def tiles(
    x,
    y,
    out,
    rows,
    width,
    sx,
    sy,
    so,
    OP: tl.constexpr,
    STYLE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    m, n = tl.program_id(0), tl.program_id(1)
    if STYLE == "split":
        m, n = m // tl.cdiv(width, C), m % tl.cdiv(width, C)
    i, j = m * R + tl.arange(0, R), n * C + tl.arange(0, C)
    if STYLE == "transposed":
        i, j = i[None, :], j[:, None]
    else:
        i, j = i[:, None], j[None, :]
    inside = (i < rows) & (j < width)
    if STYLE == "blocks":
        source = tl.make_block_ptr(x, (rows, width), sx, (m * R, n * C), (R, C), (1, 0))
        a = tl.load(source, boundary_check=(0, 1), padding_option="zero")
    else:
        a = tl.load(x + i * sx[0] + j * sx[1], inside)
    b = tl.load(y + j * sy[1], j < width) if STYLE == "bias" else tl.load(y + i * sy[0] + j * sy[1], inside)
    tl.store(out + i * so[0] + j * so[1], mixed(a, b, OP), inside & (j >= 2) if STYLE == "some" else inside)


@tw.jit
def by_row(
    x, y, out, totals, rows, width, sx, sy, so, OP: tl.constexpr, STYLE: tl.constexpr, C: tl.constexpr
):
    row, j = tl.program_id(0), tl.arange(0, C)
    if row >= rows:
        return
    a = tl.load(x + row * sx[0] + j * sx[1], j < width, 3 if STYLE == "padded" else 0)
    if STYLE == "scan":
        total = tl.sum(a)
        a = tl.cumsum(a)
    elif STYLE == "argmax":
        total = tl.argmax(a, 0)
    else:
        total = tl.sum(a - tl.max(a)) if STYLE == "twice" else tl.sum(a)
    if totals is not None:
        tl.store(totals + row, total)
    tl.store(
        out + row * so[0] + j * so[1], mixed(a + total, tl.load(y + j * sy[1], j < width), OP), j < width
    )


@tw.jit
def by_rows(x, y, out, totals, rows, width, sx, sy, so, OP: tl.constexpr, R: tl.constexpr, C: tl.constexpr):
    i, j = tl.program_id(0) * R + tl.arange(0, R), tl.arange(0, C)[None, :]
    inside = (i[:, None] < rows) & (j < width)
    a = tl.load(x + i[:, None] * sx[0] + j * sx[1], inside)
    total = tl.sum(a, 1)
    b = tl.load(y + i[:, None] * sy[0] + j * sy[1], inside)
    tl.store(out + i[:, None] * so[0] + j * so[1], mixed(a - total[:, None], b, OP), inside)
    if totals is not None:
        tl.store(totals + i, total, i < rows)


@tw.jit
def looped(x, out, rows, width, sx, so, STYLE: tl.constexpr, C: tl.constexpr):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        total, lanes = 0, tl.arange(0, C)
        places = x + row * sx[0] + lanes * sx[1]
        for start in range(0, width, C):
            total += tl.sum(tl.load(places, start + lanes < width))
            places += C * sx[1]
        for start in range(0, width, C):
            j = start + lanes
            own = out + row * so[0] + j * so[1]
            tl.store(own, (tl.load(x + row * sx[0] + j * sx[1], j < width) + total) % 251, j < width)
            if STYLE == "again":
                tl.store(own, tl.load(own, j < width) + 1, j < width)


@tw.jit
def product(x, w, out, rows, width, depth, sx, so, STYLE: tl.constexpr, R: tl.constexpr, C: tl.constexpr):
    n, m = tl.program_id(0), tl.program_id(1)
    i, j, k = m * R + tl.arange(0, R), n * C + tl.arange(0, C), tl.arange(0, 16)
    own = i % rows if STYLE == "wrapped" else i
    left, total = x + own[:, None] * sx[0] + k[None, :] * sx[1], tl.zeros([R, C], tl.float32)
    for start in range(0, depth, 16):
        a = tl.load(left, (own[:, None] < rows) & (k[None, :] < depth - start))
        b = tl.load(
            w + (start + k)[:, None] * width + j[None, :], (start + k < depth)[:, None] & (j < width)[None, :]
        )
        total += tl.dot((a % 16).to(tl.float16), (b % 16).to(tl.float16))
        left += 16 * sx[1]
    inside = (i[:, None] < rows) & (j[None, :] < width)
    tl.store(out + i[:, None] * so[0] + j[None, :] * so[1], total.to(tl.int32) % 251, inside)


@tw.jit
def scatter(x, out, rows, width, sx, so, C: tl.constexpr):
    j = tl.arange(0, C)
    tl.atomic_add(out + j * so[1], tl.load(x + tl.program_id(0) * sx[0] + j * sx[1], j < width), j < width)
