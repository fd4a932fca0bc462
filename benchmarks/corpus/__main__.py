"""`python -m benchmarks.corpus {survey,search,compare} WHEEL ...`"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.corpus.comparison import compare
from benchmarks.corpus.launches import Launch, find_launch
from benchmarks.corpus.reading import LEFT_OUT, surveys, unpack

_PLAIN_KERNELS_PER_FILE = 1


def survey(folder: Path, args: argparse.Namespace) -> int:
    everything = list(surveys(folder))
    wanted = [s for s in everything if not s.is_left_out]
    causes = collections.defaultdict(list)
    for each in wanted:
        for cause in each.lacking:
            causes[cause].append(f"{each.file}:{each.name}")
    for cause, kernels in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"{cause}: {len(kernels)}", *kernels, sep="\n    ")
    taken = sum(not s.lacking for s in wanted)
    print(f"{len(everything)} kernels, of which {len(everything) - len(wanted)} use {', '.join(LEFT_OUT)}.")
    print(
        f"The front end supports all that {taken} of the other {len(wanted)} use ({taken / len(wanted):.1%})."
    )
    return 0


def search(folder: Path, args: argparse.Namespace) -> int:
    """Tries every kernel with a dot or an atomic, and a file's others until one runs."""
    found, plain = [], collections.Counter[str]()
    for each in (s for s in surveys(folder) if not s.lacking):
        is_plain = not any(call == "dot" or call.startswith("atomic_") for call in each.calls)
        if not (is_plain and plain[each.file] >= _PLAIN_KERNELS_PER_FILE) and (
            launch := find_launch(folder, each.file, each.name)
        ):
            found.append(launch)
            plain[each.file] += is_plain
    args.launches.write_text(json.dumps([dataclasses.asdict(launch) for launch in found]))
    print(f"Found arguments for {_counted(found)}.")
    return 0


def compare_all(folder: Path, args: argparse.Namespace) -> int:
    launches = [Launch(**fields) for fields in json.loads(args.launches.read_text())]
    outcomes = collections.defaultdict(list)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        verdicts = pool.map(functools.partial(compare, folder, reference=args.reference), launches)
        for launch, verdict in zip(launches, verdicts):
            outcomes[verdict.partition(":")[0]].append(launch)
            print(f"{launch.file}:{launch.name} {launch.features}: {verdict}", flush=True)
    for outcome, kernels in outcomes.items():
        print(f"{outcome}: {_counted(kernels)}")
    return int("differs" in outcomes)


def _counted(launches: list[Launch]) -> str:
    packages = collections.Counter(launch.file.partition("/")[0] for launch in launches)
    dots, atomics = (sum(feature in launch.features for launch in launches) for feature in ("dot", "atomic"))
    files = len({launch.file for launch in launches})
    return f"{len(launches)} kernels from {files} files {dict(packages)}, {dots} with dot and {atomics} with atomics"


def main() -> int:
    commands = {"survey": survey, "search": search, "compare": compare_all}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus")
    parser.add_argument("command", choices=commands)
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL")
    parser.add_argument(
        "--launches", type=Path, default=Path("launches.json"), help="search writes it; compare reads it"
    )
    parser.add_argument("--reference", choices=["triton", "cpu_sim"], default="triton")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for wheel in args.wheels:
            unpack(wheel, Path(folder))
        return commands[args.command](Path(folder), args)


if __name__ == "__main__":
    sys.exit(main())
