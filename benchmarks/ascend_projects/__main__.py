"""Puts the kernels of some checkouts to `check`, the simulator and the vendor's compiler. Nothing runs on a chip."""

from __future__ import annotations

import argparse
import collections
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks.ascend_projects.kernels import TARGET, Shipped, has_dot, shipped_in, variants_of
from benchmarks.ascend_projects.simulating import simulate
from tilewright.backends.ascend import vendor
from tilewright.cli.requests import Request
from tilewright.memory import chip_target, retiled_source
from tilewright.onchip.planning import analyze_function, estimate_vendor
from tilewright.runtime.loader import KernelFile

STAGES = ("read", "simulate", "loops", "verdicts", "fit")


class Log:
    """Keeps slow answers, so that a run can be stopped and taken up again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.answers = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

    def answer(self, key: str, compute: Callable[..., Any], *args: Any) -> Any:
        if key not in self.answers:
            self.answers[key] = compute(*args)
            with self.path.open("a") as file:
                print(json.dumps([key, self.answers[key]]), file=file)
        return self.answers[key]


def _share(title: str, outcomes: dict[str, str], target: int) -> bool:
    """An empty outcome is a good one."""
    for place, outcome in outcomes.items():
        print(f"  {place}: {outcome}\n" * bool(outcome), end="")
    good = sum(not outcome for outcome in outcomes.values())
    share = 100 * good / max(len(outcomes), 1)
    print(f"{title}: {good} of {len(outcomes)}, {share:.1f}% (target {target}%)\n", flush=True)
    return share >= target


def _asked(function: Any, measure: bool = False) -> dict[str, Any]:
    try:
        return asdict(vendor.ask_about_function(function, "A2A3", True, measure))
    except tw.Error as error:
        return {"error": error.message}


def _mended(request: Request) -> dict[str, Any]:
    """The vendor's compiler gets the very module that `fit` prints."""
    function, start = request.lower(TARGET), time.process_time()
    try:
        source, outcome = retiled_source(function, chip_target(TARGET), True), ""
    except tw.Error as error:
        source, outcome = "", error.message.splitlines()[-1][:200]
    seconds = time.process_time() - start
    if source:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "fitted.py")).write_text(source)
            name = KernelFile(path).kernel_names[0]
        try:
            verdict = vendor.ask_about_source(source, name, request.signature, {}, True, measure=False)
            outcome = "" if verdict.fits else "it still overflows"
        except tw.Error as error:
            outcome = " ".join(error.message.split())[-200:]
    return {"outcome": outcome, "seconds": seconds}


def _readable(kernels: Sequence[Shipped]) -> Iterator[tuple[Shipped, Request]]:
    return ((each, each.reading) for each in kernels if isinstance(each.reading, Request))


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.all = args, shipped_in(args.checkouts, args.only)
        self.logs = {stage: Log(args.out / f"{stage}.jsonl") for stage in STAGES}

    def read(self) -> bool:
        problems = {each.place: each.reading if isinstance(each.reading, str) else "" for each in self.all}
        return _share("Read by check", problems, 95)

    def _sample(self) -> Iterator[tuple[Shipped, Request]]:
        return islice(_readable(self.all), self.args.sample)

    def _simulated(self) -> dict[str, str]:
        return {
            each.place: self.logs["simulate"].answer(each.place, simulate, r) for each, r in self._sample()
        }

    def simulate(self) -> bool:
        outcomes = {place: outcome * (outcome != "equal") for place, outcome in self._simulated().items()}
        return _share("Compiled, and equal to cpu_sim on the simulator", outcomes, 85)

    def loops(self) -> bool:
        """Of those that are equal on the simulator, or before that is known, of all."""
        outcomes, causes = {}, collections.Counter[str]()
        for each, request in self._sample():
            if self.logs["simulate"].answers.get(each.place, "equal") == "equal":
                notes = analyze_function(request.lower(TARGET), chip_target(TARGET)).scalar_loops
                outcomes[each.place] = "".join(f"\n      {note}" for note in notes)
                causes.update({note.message for note in notes})
        is_met = _share("With no scalar loop", outcomes, 70)
        print(*(f"{count:>4}  {cause}" for cause, count in causes.most_common()), sep="\n")
        return is_met

    def _for_the_vendor(self) -> Iterator[tuple[Shipped, list[tuple[int, Request]]]]:
        """A kernel with a dot and then two others, in turn, each with its variants."""
        half = [each for each in self.all if each.is_held_out != self.args.drawn_from]

        def of_kind(with_dot: bool) -> Iterator[tuple[Shipped, list[tuple[int, Request]]]]:
            for each, request in _readable(half):
                if has_dot(request.lower(TARGET)) == with_dot and (variants := list(variants_of(request))):
                    yield each, variants

        others = of_kind(False)
        for chosen in of_kind(True):
            yield chosen
            yield from islice(others, 2)
        if self.args.only:
            yield from others

    @cached_property
    def _verdicts(self) -> list[tuple[str, Request, dict[str, Any]]]:
        found = []
        for each, variants in islice(self._for_the_vendor(), self.args.sample):
            for lanes, variant in variants:
                place, function = f"{each.place} at {lanes} lanes", variant.lower(TARGET)
                asked = self.logs["verdicts"].answer(place, _asked, function, self.args.drawn_from)
                found.append((place, variant, asked))
        return found

    def verdicts(self) -> bool:
        outcomes, counts = {}, collections.Counter[str]()
        for place, variant, asked in self._verdicts:
            if "error" in asked:
                counts["left out, as the vendor's compiler fails before it plans memory"] += 1
                continue
            estimate = estimate_vendor(function := variant.lower(TARGET), chip_target(TARGET), True)
            assert estimate is not None
            agrees = estimate.fits == asked["fits"]
            outcomes[place] = "" if agrees else f"estimated {estimate.bytes:,} B, but {asked}"
            counts.update({"overflow": not asked["fits"], "with dot": has_dot(function)})
            counts.update({"with dot that agree": agrees and has_dot(function)})
        print(dict(counts))
        return _share("Verdicts that agree with the vendor's compiler", outcomes, 95)

    def fit(self) -> bool:
        answers = {
            place: self.logs["fit"].answer(place, _mended, variant)
            for place, variant, asked in self._verdicts
            if asked.get("fits") is False
        }
        seconds = sorted(answer["seconds"] for answer in answers.values()) or [0]
        slow = sum(n > 5 for n in seconds)
        print(
            f"fit takes {seconds[len(seconds) // 2]:.2f} s at the median, {seconds[-1]:.1f} s at most; {slow} over 5 s"
        )
        return _share("Overflows that fit mends", {place: a["outcome"] for place, a in answers.items()}, 85)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ascend_projects", description=__doc__)
    add = parser.add_argument
    add("checkouts", nargs="+", type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    add("--stage", action="append", choices=STAGES, help="default: all")
    add("--out", type=Path, help="a folder for slow answers; a run goes on from those there")
    add("--only", default="", metavar="REGEX", help="the kernels whose FILE:NAME matches")
    add("--sample", type=int, metavar="N", help="so many kernels in each stage but the first; default: all")
    add("--drawn-from", action="store_true", help="verdicts and fit take the kernels that are not held out")
    args = parser.parse_args(argv)
    args.out = args.out or Path(tempfile.mkdtemp())
    args.out.mkdir(parents=True, exist_ok=True)
    run = Run(args)
    if not run.all:
        parser.error("there is no kernel in these folders; pass the roots of the projects' repositories")
    return int(not all([getattr(run, stage)() for stage in args.stage or STAGES]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
