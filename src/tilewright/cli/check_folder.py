"""`tilewright check FOLDER`: one table for all the kernels of a project."""

from __future__ import annotations

import argparse
import ast
import collections
import json
import os
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilewright.cli.built import Built
from tilewright.cli.projects import Entry, Project
from tilewright.cli.requests import Request, given_options
from tilewright.cli.suggestions import Guess
from tilewright.errors import CompileError, Error, LaunchError

Examine = Callable[[Request | Built], dict[str, Any]]

_TAKEN = ("fits", "compiles")


def run(args: argparse.Namespace, examine: Examine) -> int:
    if args.plot:
        raise LaunchError("--plot draws the kernels of one file; pass FILE[:KERNEL]")
    folder, (signature, constants) = Path(args.kernel), given_options(args)
    project = Project(folder)
    known = {
        getattr(node, "arg", None) or getattr(node, "id", None)
        for file, name in project.kernels()
        for node in ast.walk(file.definitions[name])
    }
    if unknown := [name for name in (*signature, *constants) if name not in known]:
        raise CompileError(f"no kernel in {folder} has '{unknown[0]}'")
    rows = [_row(entry, folder, examine) for entry in project.entries(args.launches, signature, constants)]
    if not rows:
        raise CompileError(f"{folder} has no kernel; pass a folder with a @triton.jit or @tw.jit function")
    print(json.dumps(rows, indent=1, default=str) if args.json else "\n".join(_table(rows, args.target)))
    verdicts = {row["verdict"] for row in rows}
    return 1 if verdicts - {*_TAKEN, "unread"} else 2 if "unread" in verdicts else 0


def _row(entry: Entry, folder: Path, examine: Examine) -> dict[str, Any]:
    row = {"file": os.path.relpath(entry.path, folder), "kernel": entry.name, "basis": entry.basis}
    if entry.request is None:
        return row | {"verdict": "unread", "reason": str(entry.problem)}
    try:
        return examine(entry.request) | row
    except Exception as error:  # even a fault of tilewright's must not hide the other kernels
        reason = str(error) if isinstance(error, Error) else f"tilewright failed: {error!r}"
        given = {"signature": dict(entry.request.signature), "constexprs": dict(entry.request.constants)}
        return row | given | {"verdict": "unread", "reason": reason}


def _bytes(row: dict[str, Any]) -> str:
    asked = (row.get("vendor_compiler") or {}).get("need_bytes")
    found = (asked, row.get("vendor_bytes"), row.get("peak_bytes", {}).get("UB"), row.get("shared_bytes"))
    return next((f"{n:,}" for n in found if n is not None), "")


def _is_retried(row: dict[str, Any]) -> bool:
    asked = row.get("vendor_compiler")
    return row["verdict"] == "fits" and bool(asked["turned_off"] if asked else row.get("vendor_turned_off"))


def _table(rows: list[dict[str, Any]], target: str) -> Iterator[str]:
    lines = [("verdict", "bytes", "kernel", "constants")]
    for row in rows:
        sizes = ",".join(f"{k}={v}" for k, v in row.get("constexprs", {}).items() if type(v) is int)
        sizes = sizes if len(sizes) <= 60 else sizes[:57] + "..."
        place = ":".join(filter(None, (row["file"], row["kernel"])))
        lines.append((row["verdict"] + "*" * _is_retried(row), _bytes(row), place, f"{row['basis']} {sizes}"))
    widths = [max(len(line[k]) for line in lines) for k in range(3)]
    for verdict, need, place, sizes in lines:
        yield f"{verdict:<{widths[0]}}  {need:>{widths[1]}}  {place:<{widths[2]}}  {sizes}".rstrip()
    for row, (verdict, _, place, _) in zip(rows, lines[1:]):
        if row["verdict"] not in _TAKEN:
            options = Guess(row.get("signature", {}), row.get("constexprs", {}), []).options
            details = filter(None, (row.get("reason"), options and f"with {options}"))
            yield f"\n{place}: {verdict}\n" + textwrap.indent("\n".join(details), "    ")
    counts = collections.Counter(row["verdict"] for row in rows)
    yield f"\nOn {target}: {', '.join(f'{verdict} {n}' for verdict, n in counts.most_common())}."
    if any(map(_is_retried, rows)):
        yield "* Only once the vendor's compiler has turned off some of its optimisations."
    if guessed := sum(row["basis"] == "guessed" for row in rows):
        yield f"{guessed} of these verdicts hold only for guessed constants; pass --launches or --const for real ones."
