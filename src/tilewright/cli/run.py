"""`tilewright run`: a Triton script, unchanged, with no GPU."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from typing import Any

from tilewright.backends import get_target
from tilewright.errors import LaunchError
from tilewright.runtime import trials
from tilewright.runtime.interception import intercept_triton
from tilewright.testing.cards import CARDS, DEFAULT_CARD


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a Triton script with no GPU",
        description="Runs a script as Python would, with the CPU standing in for a GPU. Exits as the script does.",
    )
    parser.add_argument("--target", default="cpu", help="where its kernels run; default: cpu")
    parser.add_argument(
        "--device",
        choices=list(CARDS),
        default=DEFAULT_CARD,
        help=f"what it takes the machine for; default: {DEFAULT_CARD}",
    )
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def run(args: argparse.Namespace) -> int:
    if get_target(args.target).device != "cpu":
        raise LaunchError(f"'{args.target}' needs a GPU; pass --target cpu, cpu_sim or a simulated NPU")
    if not os.path.isfile(args.script):
        raise LaunchError(f"there is no file {args.script}; pass a Python script")
    try:
        from tilewright.testing.stand_ins import pretend_to_have
    except ImportError as error:
        raise LaunchError(f"{error}; pip install triton torch") from None
    sys.argv, sys.path[0] = [args.script, *args.arguments], os.path.dirname(os.path.realpath(args.script))
    with (
        intercept_triton(),
        trials.tuning_by(trials.Policy("first")),
        pretend_to_have(CARDS[args.device], args.target),
    ):
        try:
            runpy.run_path(args.script, run_name="__main__")
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != args.script:  # ours and runpy's
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 1
    return 0
