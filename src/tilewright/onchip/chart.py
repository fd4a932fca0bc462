"""A memory plan as an SVG chart of address against time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from tilewright.onchip.report import MemoryReport

_LEFT, _WIDTH, _HEIGHT, _MARGIN = 80, 800, 300, 50
_COLOURS = ("#8ecae6", "#ffd166", "#95d5b2", "#cdb4db", "#f4a989", "#b8c0ff")


def chart(reports: Sequence[MemoryReport]) -> str:
    """One panel for each space that each kernel uses."""
    panels = [
        (r, space) for r in reports for k, (space, peak) in enumerate(r.peak_bytes.items()) if peak or not k
    ]
    pitch = _HEIGHT + 2 * _MARGIN
    size = f'width="{_LEFT + _WIDTH + 20}" height="{pitch * len(panels)}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    lines.append(f'<rect {size} fill="white"/>')
    for number, (report, space) in enumerate(panels):
        lines += [
            f'<g transform="translate({_LEFT},{number * pitch + _MARGIN})">',
            *_panel(report, space),
            "</g>",
        ]
    return "\n".join([*lines, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'


def _panel(report: MemoryReport, space: str) -> Iterator[str]:
    peak, capacity = report.peak_bytes[space], report.capacity_bytes[space]
    steps = 1 + max((buffer.last_read for buffer in report.buffers), default=0)
    top = max(peak, capacity)

    def height(nbytes: float) -> float:
        return _HEIGHT * nbytes / top

    yield _text(0, -14, f"{report.kernel}: {space} needs {peak:,} of {capacity:,} B", 'font-size="15"')
    for number, b in enumerate(buffer for buffer in report.buffers if buffer.space == space):
        x, width = _WIDTH * b.first_write / steps, _WIDTH * (b.last_read + 1 - b.first_write) / steps
        y, tall = _HEIGHT - height(b.offset + b.bytes), height(b.bytes)
        colour = "#d9d9d9" if b.kind == "scratch" else _COLOURS[number % len(_COLOURS)]
        title = escape(f"{b.label}: {b.bytes:,} B at {b.offset:,}" + (f", line {b.line}" if b.line else ""))
        box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{max(tall, 1):.1f}"'
        yield f'<rect {box} fill="{colour}" stroke="#555" stroke-width="0.5"><title>{title}</title></rect>'
        if tall >= 14 and width >= 7 * len(b.label):
            yield _text(x + 3, y + 12, b.label)
    limit = _HEIGHT - height(capacity)
    yield f'<path d="M0,0 V{_HEIGHT} H{_WIDTH}" fill="none" stroke="black"/>'
    yield f'<path d="M0,{limit:.1f} H{_WIDTH}" stroke="#c1121f" stroke-width="2" stroke-dasharray="6,4"/>'
    yield _text(_WIDTH, limit - 4, "capacity", 'fill="#c1121f" text-anchor="end"')
    for quarter in range(5):
        yield _text(
            -6,
            _HEIGHT - height(top * quarter / 4) + 4,
            f"{top * quarter / 4096:,.0f} KiB",
            'text-anchor="end"',
        )
    yield _text(_WIDTH / 2, _HEIGHT + 20, f"time ({steps} instructions)", 'text-anchor="middle"')
