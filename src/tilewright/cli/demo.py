"""`tilewright demo`: compiles a few kernels, checks them and times them, on whatever hardware is here."""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
import tilewright.language as tl
from tilewright.backends import get_backend
from tilewright.cli.generate import answer, load_engine
from tilewright.runtime.context import choose_target
from tilewright.tolerances import assert_close

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION = "Why is the sky blue?"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("demo", help="compile, check and time a few kernels, then generate text")
    parser.add_argument(
        "--model", default=_MODEL, help="a hub name or a folder (default: %(default)s, 270 MB)"
    )
    parser.add_argument("--no-model", action="store_true", help="leave out the text, and download nothing")


@tw.jit
def layer_norm(x_ptr: Any, out_ptr: Any, width: Any, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(x_ptr + row, mask=inside)
    centred = tl.where(inside, x - tl.sum(x) / width, 0.0)
    tl.store(out_ptr + row, centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5), mask=inside)


def _layer_norm(x: Any, out: Any) -> Any:
    layer_norm[(len(x),)](x, out, x.shape[1], BLOCK=tw.next_power_of_2(x.shape[1]))
    return out


def _numpy_peers(x: Any, y: Any, weight: Any) -> list[Callable[[], Any]]:
    def softmax() -> Any:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    return [
        lambda: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
        lambda: y / (1 + np.exp(-y)) * x,
        lambda: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
        softmax,
    ]


def _torch_peers(x: Any, y: Any, weight: Any) -> list[Callable[[], Any]]:
    from torch.nn import functional

    return [
        lambda: functional.layer_norm(x, weight.shape),
        lambda: functional.silu(y) * x,
        lambda: functional.rms_norm(x, weight.shape, weight, 1e-6),
        lambda: functional.softmax(x, -1),
    ]


def _median_times(calls: list[Callable[[], Any]], sync: Callable[[], Any], rounds: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for times, call in zip(samples, calls):
            start = time.perf_counter()
            call()
            sync()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def _show_kernels() -> str:
    """Returns the device that it used."""
    from rich.console import Console
    from rich.table import Column, Table

    data = np.random.default_rng(0).standard_normal((2, 256, 4096), np.float32)
    peer, device, peers, empty_like, sync = "NumPy", "cpu", _numpy_peers, np.empty_like, lambda: None
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available() and get_backend(choose_target("cuda")).target.device == "cuda":
            device, sync = "cuda", torch.cuda.synchronize
        peer, peers, empty_like, data = (
            "torch",
            _torch_peers,
            torch.empty_like,
            torch.from_numpy(data).to(device),
        )
    (x, y), weight, target = data, data[1, 0], choose_target(device)
    here = get_backend(target).availability()
    print(f"Target {target} ({here.runs_on}): {here.detail}", flush=True)
    ours = {
        "layer_norm (@tw.jit)": lambda: _layer_norm(x, empty_like(x)),
        "ops.swiglu": lambda: tw.ops.swiglu(x, y),
        "ops.rms_norm": lambda: tw.ops.rms_norm(x, weight),
        "ops.softmax": lambda: tw.ops.softmax(x),
    }
    figures = (Column(title, justify="right") for title in ("first call", "tilewright", peer, "speed-up"))
    table = Table("256x4096 float32", "result", *figures, box=None)
    for (name, call), reference in zip(ours.items(), peers(x, y, weight)):
        (first,) = _median_times([call], sync, 1)
        assert_close(call(), reference())
        own, theirs = _median_times([call, reference], sync, 51 if here.runs_on == "hardware" else 1)
        table.add_row(
            name,
            "agrees",
            f"{first:.2f} s",
            f"{own * 1e6:,.0f} us",
            f"{theirs * 1e6:,.0f} us",
            f"{theirs / own:.1f}x",
        )
    Console().print(table)
    return device


def _show_npu_check() -> None:
    print("\nThe same layer_norm on an Ascend NPU, planned without one:")
    for block in (4096, 65536):
        signature = {"x_ptr": "*fp32", "out_ptr": "*fp32", "width": "i32"}
        report = tw.analyze(layer_norm, target="ascend_npu", signature=signature, constexprs={"BLOCK": block})
        verdict = "fits" if report.fits else "overflows; `tilewright fit` re-tiles it"
        print(
            f"  BLOCK={block}: {report.peak_bytes['UB']:,} of {report.capacity_bytes['UB']:,} bytes of UB; {verdict}"
        )


def _show_generation(model: str, device: str) -> None:
    print(f"\nText from {model}, on these kernels:", flush=True)
    try:
        engine = load_engine(model, device, "auto")
        print(f"> {_QUESTION}", flush=True)
        answer(engine, [_QUESTION], max_new_tokens=64)
    except tw.Error as error:
        print(f"  Skipped: {error}")


def run(args: argparse.Namespace) -> int:
    device = _show_kernels()
    _show_npu_check()
    if not args.no_model:
        _show_generation(args.model, device)
    return 0
