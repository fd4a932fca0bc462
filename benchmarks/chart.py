"""`python -m benchmarks.chart RESULTS.json CHART.svg`: each speed-up as a bar, with a tick at its target."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter


def draw(records: list[dict], path: Path) -> None:
    rows = [r for r in records if r["at_least"] is not None and r["measure"].startswith("x ")]
    figure = Figure(figsize=(9, 1 + 0.19 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    colours = ["#3b7dbd" if r["met"] else "#d9822b" for r in rows]
    axes.barh(places, [r["value"] - 1 for r in rows], left=1, color=colours)
    axes.plot([r["at_least"] for r in rows], places, "k|")
    axes.set_yticks(places, [f"{r['work']}, against {r['measure'][2:]}" for r in rows], fontsize=7)
    axes.set(
        xscale="log", ylim=(len(rows), -1), xlabel="speed-up; a tick is the target, and orange misses it"
    )
    axes.set_xticks([0.5, 1, 2, 5, 10, 20])
    axes.xaxis.set(major_formatter=FormatStrFormatter("%g×"), minor_formatter=NullFormatter())
    axes.set_title(rows[0]["hardware"], fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
