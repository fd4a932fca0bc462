"""`python -m tests.fuzz BACKEND FIRST COUNT [--jobs N]` prints each failure, shrunk."""

import argparse
import collections
import multiprocessing
import os
import subprocess
import sys
import time

from tests.fuzz.differential import Refused, failure, shrink
from tests.fuzz.generator import generate

BACKENDS = ["cpu", "sanitized", "retiled", "ascend_npu", "amd_aie", "cuda", "triton"]


def sanitizer_environment():
    """ASan must be loaded first, to put its guards around NumPy's arrays."""
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    flags = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
    return os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TILEWRIGHT_CFLAGS": flags,
    }


def program_for(seed, backend):
    simple = backend in ("ascend_npu", "amd_aie") or (backend == "retiled" and seed % 2 == 0)
    return generate(seed, plain=backend == "triton", simple=simple, streamed=backend == "amd_aie")


def check(job):
    seed, backend, shrinking, deadline = job
    if time.time() > deadline:
        return "not reached"
    program = program_for(seed, backend)
    try:
        if failure(program, backend) is None:
            return "agree"
    except Refused:
        return "refused"
    program = shrink(program, backend) if shrinking else program
    print(
        f"--- {seed}: {failure(program, backend)}\n# {program.scalars} {program.inputs} {program.work_dtype}"
    )
    print(program.source().split("\n", 5)[-1], flush=True)
    return "differ"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("backend", choices=BACKENDS, help="'sanitized' is the CPU under ASan and UBSan")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="start no program after this long"
    )
    parser.add_argument("--no-shrink", action="store_true")
    args = parser.parse_args()
    if args.backend == "sanitized":
        command = [
            sys.executable,
            "-m",
            "tests.fuzz",
            *("cpu" if a == "sanitized" else a for a in sys.argv[1:]),
        ]
        return subprocess.call(command, env=sanitizer_environment())
    os.environ.pop("LD_PRELOAD", None)  # the compiler need not run under the sanitizer
    os.environ["TILEWRIGHT_VERIFY"] = "1"
    seeds, deadline = range(args.first, args.first + args.count), time.time() + args.seconds
    jobs = [(seed, args.backend, not args.no_shrink, deadline) for seed in seeds]
    if args.jobs == 1:
        outcomes = collections.Counter(map(check, jobs))
    else:
        from concurrent.futures import ProcessPoolExecutor  # unlike a Pool, it notices a worker's crash

        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
            outcomes = collections.Counter(pool.map(check, jobs))
    print(f"{args.backend}, programs {seeds.start} to {seeds.stop - 1}: {dict(outcomes)}")
    return int(outcomes["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main())
