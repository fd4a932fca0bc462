"""python -m tests.workloads.fuzz FIRST COUNT: prints each random workload that differs from its model."""

import argparse
import faulthandler
import sys

from tests.workloads.fuzz.differential import difference, schedules_for
from tests.workloads.fuzz.generator import generate

SECONDS_FOR_A_CASE = 120


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--runs", type=int, default=20, help="of each schedule and binding")
    args, failures = parser.parse_args(), 0
    for seed in range(args.first, args.first + args.count):
        print(f"seed {seed}", end="\r", flush=True)  # the last one shown is the one that hung
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
        case = generate(seed, portable=args.target == "cuda")
        if problem := difference(case, schedules_for(seed), args.target, args.runs):
            print(f"seed {seed}: {problem}\n")
            failures += 1
    print(f"{failures} of {args.count} workloads differ")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
