"""Runs random kernels in each mode, compares them with cpu_sim, and prints those that differ, shrunk."""

import argparse
import collections
import contextlib
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fuzz.differential import Checker
from tests.fuzz.generator import generate
from tests.fuzz.modes import MODES, modes_named
from tests.fuzz.program import Program
from tests.fuzz.shrinking import shrink

COLUMNS = ["agree", "differ", "invalid", "refused", "not split", "interpreted", "wrote nothing"]


class Tally:
    def __init__(self, mode):
        self.mode, self.seconds, self.results = mode, 0.0, []

    def count(self, kind):
        return sum(outcome.kind == kind for _, _, outcome in self.results)

    def row(self):
        counts = "".join(f"{self.count(kind):>{len(kind) + 3}}" for kind in COLUMNS)
        return f"{self.mode.name:<20}{len(self.results):>7}{counts}{self.seconds:>10.0f}"

    def details(self, with_forms):
        if failed := sorted(seed for seed, _, outcome in self.results if outcome.is_failure):
            yield f"{self.mode.name} fails on {' '.join(map(str, failed))}"
        refusals = (outcome.message for _, _, outcome in self.results if outcome.kind == "refused")
        reasons = collections.Counter(_reason(message) for message in refusals)
        yield from (f"{self.mode.name} refused {count}: {reason}" for reason, count in reasons.most_common(5))
        written = collections.Counter(form for _, forms, _ in self.results for form in forms)
        agreed = collections.Counter(
            form for _, forms, x in self.results if x.kind == "agree" for form in forms
        )
        yield from (
            f"{agreed[form]:>7} of {written[form]:<7} {form}" for form in sorted(written) if with_forms
        )


def _reason(message):
    """Without what belongs to one kernel."""
    return re.sub(r"\d[\d,]*", "N", message.rpartition("re-tiled: ")[2].splitlines()[0])[:120]


def _report(title, program, outcome, args):
    comment = f"{title}: {outcome.kind}, {outcome.message}".replace("\n", "\n# ")
    print(text := f"# {comment}\n{program.text()}", flush=True)
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        (args.save / (re.sub(r"\W", "_", title) + ".py")).write_text(text)


@contextlib.contextmanager
def _checker(mode, args):
    """Kernels that never run again would crowd out the user's cache, and slow each addition to it."""
    with tempfile.TemporaryDirectory(prefix="tilewright-fuzz-") as folder:
        own_cache = {"TILEWRIGHT_CACHE_DIR": folder, "TILEWRIGHT_CACHE_SIZE_MB": "8"}
        needs_tools = mode.target.startswith("ascend")
        with Checker(mode, {} if needs_tools else own_cache, args.reference) as checker:
            yield checker


def sweep(mode, seeds, seconds, args):
    tally, waiting, began = Tally(mode), iter(seeds), time.monotonic()

    def work():
        with _checker(mode, args) as checker:
            while time.monotonic() < began + seconds and (seed := next(waiting, None)) is not None:
                program = generate(seed, mode.weights)
                outcome = checker.check(program)
                tally.results.append((seed, program.forms, outcome))
                if outcome.kind == "differ" and tally.count("differ") <= args.shrink:
                    smaller, again = shrink(program, checker)
                    if again.is_failure:  # one that does not repeat is reported as it was first seen
                        program, outcome = smaller, again
                if outcome.is_failure:
                    _report(f"{mode.name} {seed}", program, outcome, args)

    with ThreadPoolExecutor(args.jobs) as pool:
        try:
            for job in [pool.submit(work) for _ in range(args.jobs)]:
                job.result()
        finally:
            seeds.clear()  # so that Ctrl-C stops the other threads
    tally.seconds = time.monotonic() - began
    return tally


def replay(mode, args):
    program, tally = Program.from_text(args.replay.read_text()), Tally(mode)
    with _checker(mode, args) as checker:
        tally.results.append((args.replay, (), outcome := checker.check(program)))
    print(f"{mode.name}: {outcome.kind} {outcome.message}")
    return tally


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("modes", help=f"any of {','.join(MODES)}; cpu:avx2 keeps to one instruction set")
    add("first", type=int, nargs="?", default=0, help="the first seed")
    add("count", type=int, nargs="?", default=1, help="kernels in each mode")
    add("--jobs", type=int, default=1)
    add("--seconds", type=float, default=float("inf"), help="start no kernel after this long in a mode")
    add("--shrink", type=int, default=5, metavar="N", help="shrink the first N failures of a mode")
    add("--save", type=Path, metavar="FOLDER", help="write each failure there")
    add("--replay", type=Path, metavar="FILE", help="run a saved failure")
    add("--forms", action="store_true", help="list each form, and how many kernels with it agreed")
    add("--without", action="append", default=[], metavar="FORM", help="leave a form out")
    add("--reference", metavar="SRC", help="take cpu_sim from another checkout's src folder")
    return parser


def main(arguments=None):
    args = (parser := _parser()).parse_args(arguments)
    if unknown := [name for name in args.modes.split(",") if name.partition(":")[0] not in MODES]:
        parser.error(f"there is no mode '{unknown[0]}'")
    tallies = []
    for modes in map(modes_named, args.modes.split(",")):
        for k, mode in enumerate(mode.without(args.without) for mode in modes):
            seeds = [seed for seed in range(args.first, args.first + args.count) if seed % len(modes) == k]
            if args.replay or seeds:
                tallies.append(
                    replay(mode, args) if args.replay else sweep(mode, seeds, args.seconds / len(modes), args)
                )
    print(f"{'mode':<20}kernels" + "".join(f"   {kind}" for kind in [*COLUMNS, "seconds"]))
    for line in [*(tally.row() for tally in tallies), *(x for t in tallies for x in t.details(args.forms))]:
        print(line)
    return int(any(tally.count("differ") or tally.count("invalid") for tally in tallies))


if __name__ == "__main__":
    sys.exit(main())
