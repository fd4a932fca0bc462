"""Runs a sample of another project's tests, unedited, from a checkout of it, and lists the failures by cause."""

from __future__ import annotations

import argparse
import collections
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.suites.sampling import SETTINGS, read_log, write_log

_TRITON_FILES = (
    "core standard random block_pointer tensor_descriptor tuple annotations conversions compile_errors"
)
_TRITON_FILES += " frontend decorator libdevice matmul pipeliner"
_FLASHINFER_FILES = """batch_decode_kernels batch_invariant_fa2 batch_prefill batch_prefill_kernels decode_prefill_lse
decode_fp8_calibration_scale fp8_prefill hopper hopper_fp8_attention non_contiguous_decode non_contiguous_prefill
sliding_window tensor_cores_decode"""
_TUTORIALS = "python/tutorials/[01][0-9]-*.py"


@dataclass(frozen=True)
class Suite:
    patterns: list[str]
    source: str = ""  # the folder that its package is imported from
    environment: dict[str, str] = field(default_factory=dict)
    device: str = "ampere"
    by_function: bool = False  # a function counts once, and fails if any of its cases does
    options: tuple[str, ...] = ()  # for pytest


SUITES = {
    "triton": Suite(
        [f"python/test/unit/language/test_{name}.py" for name in _TRITON_FILES.split()]
        + [f"python/test/unit/runtime/test_{name}.py" for name in ("autotuner", "launch")],
        by_function=True,
    ),
    "tutorials": Suite([_TUTORIALS], environment={"MPLBACKEND": "Agg"}),
    "fla": Suite(["tests/ops/**/test_*.py", "tests/modules/test_*.py"], "."),
    "flaggems": Suite(["tests/test_*.py"], "src", {"GEMS_VENDOR": "nvidia"}),  # or it asks nvidia-smi
    "liger": Suite(["test/transformers/test_*.py"], "src"),
    "flashinfer": Suite(
        [f"tests/attention/test_{name}.py" for name in _FLASHINFER_FILES.split()],
        ".",
        options=("--noconftest", "-p", "suites.as_flashinfer"),
    ),
    "other": Suite(["test*/**/test_*.py", "test*/**/*_test.py"], "."),
    "triton-ascend": Suite(["third_party/ascend/unittest/pytest_ut/test_*.py"], device="npu"),
    "sgl-kernel-npu": Suite(["tests/python/sgl_kernel_npu/test_*.py"], "python/sgl_kernel_npu", device="npu"),
}
# A script that only says that it needs another card ends well, but has run nothing.
_UNMET_NEED = re.compile(r"This example requires.*|Could not find `libcublas.*")
_REFUSAL = "NotImplementedError: tilewright does not support"  # of an adapter
_VENDOR_OPERATOR = re.compile(r"stand-in NPU has no torch_npu|_OpNamespace' 'npu'")


def _environment(suite: Suite, args: argparse.Namespace) -> dict[str, str]:
    paths = [str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    paths = [str(args.checkout / suite.source)] * bool(suite.source) + [
        os.path.abspath(x) for x in paths if x
    ]
    settings = {"log": str(args.log)} | {
        k: vars(args)[k] for k in ("sample", "seconds", "small", "gigabytes")
    }
    own = {"PYTHONPATH": os.pathsep.join(paths), SETTINGS: json.dumps(settings), "HF_HUB_OFFLINE": "1"}
    return os.environ | suite.environment | own | {"FLAGGEMS_CACHE_DIR": str(args.out / "flaggems-cache")}


def _run_tests(files: list[Path], suite: Suite, args: argparse.Namespace) -> None:
    """Starts again after each case that ends the process."""
    command = [sys.executable, "-m", "pytest", *suite.options, "--tilewright-autotune=first"]
    if args.target != "cuda":
        command += [f"--tilewright={args.target}", f"--tilewright-device={args.device}"]
    command += [
        "-p",
        "suites.sampling",
        "-p",
        "no:cacheprovider",
        "-o",
        "addopts=",
        "-q",
        "--tb=short",
        "--continue-on-collection-errors",
        *map(str, files),
    ]
    while True:
        with args.log.with_suffix(".txt").open("a") as output:
            process = subprocess.run(
                command, cwd=args.checkout, env=_environment(suite, args), stdout=output, stderr=output
            )
        unfinished = [case for case, record in read_log(args.log).items() if record["outcome"] == "started"]
        for case in unfinished:
            outcome = "too large" if process.returncode == -signal.SIGPROF else "failed"
            write_log(args.log, case, outcome, f"the process ended with the code {process.returncode}")
        if not unfinished:
            if process.returncode not in (0, 1, 2, 5):
                write_log(args.log, "pytest", "failed", f"pytest ended with the code {process.returncode}")
            return


def _run_script(file: Path, suite: Suite, args: argparse.Namespace) -> None:
    command = [
        sys.executable,
        "-m",
        "tilewright",
        "run",
        "--target",
        args.target,
        "--device",
        args.device,
        *[str(Path(__file__).with_name("first_size.py"))] * args.small,
        str(file),
    ]
    output = args.out / f"{file.stem}.txt"
    try:
        with output.open("w") as log:
            code = subprocess.call(
                command,
                cwd=args.out,
                env=_environment(suite, args),
                stdout=log,
                stderr=log,
                timeout=args.seconds,
            )
    except subprocess.TimeoutExpired:
        return write_log(args.log, file.name, "too large")
    text = output.read_text().strip()
    if differs := re.search("❌.*", text):  # the scripts print their verdicts
        return write_log(args.log, file.name, "failed", differs[0])
    if unmet := _UNMET_NEED.search(text):
        return write_log(args.log, file.name, "skipped", unmet[0])
    write_log(args.log, file.name, "failed" if code else "passed", text.splitlines()[-1] if code else "")


def _summarize(suite: Suite, args: argparse.Namespace) -> bool:
    """Prints the counts, and returns whether nothing failed."""
    internal = set(Path(__file__).with_name("triton_internals.txt").read_text().splitlines())
    units, causes = collections.defaultdict(set), collections.defaultdict(list)
    for case, record in read_log(args.log).items():
        function = case.partition("[")[0].rpartition("/")[2]
        if record["outcome"] == "failed" and _VENDOR_OPERATOR.search(record["message"]):
            record["outcome"] = "vendor"
        if record["message"].startswith(_REFUSAL):
            causes[f"refused: {record['message'].split()[-1]}"].append(case)
            record["outcome"] = "refused"
        if not (suite.by_function and function in internal):
            units[function if suite.by_function else case].add(record["outcome"])
            if record["outcome"] == "failed":
                causes[re.sub(r"\d[\d,.e+-]*", "N", record["message"].partition("\n")[0])[:140]].append(case)
    for cause, cases in sorted(causes.items(), key=lambda item: len(item[1])):
        print(f"{len(cases):>4}  {cause}\n        {cases[0]}")
    order = ["failed", "passed", "too large", "no launch", "vendor", "refused", "skipped", "started"]
    counts = collections.Counter(min(outcomes, key=order.index) for outcomes in units.values())
    judged, unit = counts["passed"] + counts["failed"], "functions" if suite.by_function else "cases"
    print(
        f"{args.suite}: {counts['passed']} of {judged} {unit} pass ({counts['passed'] / max(judged, 1):.1%})"
    )
    print(
        f"Left out: {counts['too large']} too large, {counts['no launch']} that passed with no launch, ",
        end="",
    )
    print(f"{counts['vendor']} that need a vendor's operator, " * bool(counts["vendor"]), end="")
    print(f"{counts['refused']} refused by name, " * bool(counts["refused"]), end="")
    print(f"{counts['skipped']} that the suite skips. The logs are in {args.out}.")
    return judged > 0 and not counts["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites", description=__doc__)
    add = parser.add_argument
    add("suite", choices=list(SUITES))
    add("checkout", type=lambda text: Path(text).resolve(), help="the root of its repository")
    add(
        "--out",
        type=lambda text: Path(text).resolve(),
        help="a folder for the logs; a run goes on from those there",
    )
    add("--only", default="", metavar="REGEX", help="the files whose names match")
    add("--sample", type=int, default=4, help="cases of each test function; default: 4")
    add(
        "--small",
        action="store_true",
        help="take the cases with the smallest parameters, not a random sample; of a tutorial's benchmarks, the first",
    )
    add("--seconds", type=float, help="after which a case is too large; default: 40, and 1800 for a tutorial")
    add("--gigabytes", type=int, default=8, help="of address space, likewise")
    add("--target", default="cpu", help="default: cpu; cuda takes the real GPU, and needs more --gigabytes")
    add("--device", help="default: npu for Ascend's projects, and else ampere")
    add("--summary", action="store_true", help="run nothing, and read the logs")
    args = parser.parse_args()
    suite, is_scripts = SUITES[args.suite], args.suite == "tutorials"
    files = sorted(file for pattern in suite.patterns for file in args.checkout.glob(pattern))
    if not files:
        parser.error(
            f"{args.checkout} has no {suite.patterns[0]}; pass the root of that project's repository"
        )
    args.out, args.seconds = (
        args.out or Path(tempfile.mkdtemp()),
        args.seconds or (1800 if is_scripts else 40),
    )
    args.device = args.device or suite.device
    args.out.mkdir(parents=True, exist_ok=True)
    args.log = args.out / f"{args.suite}.jsonl"
    files = [file for file in files if re.search(args.only, file.name) and not args.summary]
    if is_scripts:
        for file in (file for file in files if file.name < "11" and file.name not in read_log(args.log)):
            _run_script(file, suite, args)
    elif files:
        _run_tests(files, suite, args)
    return 0 if _summarize(suite, args) else 1


if __name__ == "__main__":
    sys.exit(main())
