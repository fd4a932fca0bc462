"""`tilewright check`: does a kernel fit on-chip memory, and if not, why."""

from __future__ import annotations

import argparse
import ast
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.backends import get_target
from tilewright.cli import check_folder
from tilewright.cli.built import Built
from tilewright.cli.requests import Request, add_kernel_arguments, requests_from
from tilewright.errors import CompileError, LaunchError
from tilewright.ir.types import MAX_TILE_ELEMENTS
from tilewright.runtime.loader import local_constexprs

if TYPE_CHECKING:
    from tilewright.backends.ascend.vendor import VendorVerdict
    from tilewright.onchip.report import MemoryReport
    from tilewright.targets import ChipTarget


@dataclass(frozen=True)
class Finding:
    request: Request | Built
    report: MemoryReport
    largest: dict[str, int | None]  # for each block size, the largest power of two that fits
    asked: VendorVerdict | None

    @property
    def fits(self) -> bool:
        return self.asked.fits if self.asked else _fits(self.report)

    @property
    def verdict(self) -> str:
        return "refused" if self.report.refusal else "fits" if self.fits else "overflows"

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.report.to_dict(),
            "verdict": self.verdict,
            "reason": str(self.report.refusal or ""),
            "signature": dict(self.request.signature),
            "constexprs": dict(self.request.constants),
            "largest_block": self.largest,
            "vendor_compiler": self.asked and asdict(self.asked),
        }


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="ascend_npu", help="default: ascend_npu")
    parser.add_argument(
        "--multibuffer",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="double what loops load and store, as the vendor's compiler does by default",
    )


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="explain a kernel's on-chip memory, or ask Triton's compiler about it",
        description="Explains a kernel's on-chip memory. With --target cuda or rocm, puts it through Triton's own "
        "compiler. Exits with 0 if the target takes it, 1 if not, and 2 for bad input.",
    )
    add_kernel_arguments(parser, or_folder=True)
    add_target_arguments(parser)
    for option in ("--num-warps", "--num-stages"):
        parser.add_argument(
            option, type=int, metavar="N", help="for a GPU; default: as recorded, or Triton's"
        )
    parser.add_argument("--json", action="store_true", help="print one object, or a list for several kernels")
    parser.add_argument("--plot", metavar="F.svg", help="draw the plan: address against time")
    parser.add_argument(
        "--vendor", action="store_true", help="ask Triton-Ascend's compiler too, installing it once"
    )


def run(args: argparse.Namespace) -> int:
    from tilewright.memory import chip_target
    from tilewright.onchip.chart import chart

    is_folder = Path(args.kernel).is_dir()
    if getattr(get_target(args.target), "triton_backend", None):
        from tilewright.cli import check_gpu

        return check_folder.run(args, check_gpu.examiner(args)) if is_folder else check_gpu.run(args)
    if args.num_warps is not None or args.num_stages is not None:
        raise LaunchError("--num-warps and --num-stages are for --target cuda or rocm")
    target = chip_target(args.target)
    if is_folder:
        return check_folder.run(args, lambda request: _examine(request, target, args).to_dict())
    findings = [
        _with_largest(_examine(request, target, args), target, args.multibuffer)
        for request in requests_from(args)
    ]
    if args.plot:
        try:
            Path(args.plot).write_text(chart([finding.report for finding in findings]), encoding="utf-8")
        except OSError as error:
            raise LaunchError(f"cannot write {args.plot}: {error.strerror}; pass another --plot") from None
    if args.json:
        results = [finding.to_dict() for finding in findings]
        print(json.dumps(results[0] if len(results) == 1 else results, indent=1, default=str))
    else:
        print("\n\n\n".join("\n".join(_explain(finding, target)) for finding in findings))
    return 0 if all(finding.fits for finding in findings) else 1


def _fits(report: MemoryReport) -> bool:
    return report.fits if report.vendor_fits is None else report.vendor_fits


def _examine(request: Request | Built, target: ChipTarget, args: argparse.Namespace) -> Finding:
    from tilewright.backends.ascend import vendor
    from tilewright.onchip.planning import analyze_function

    function, asked = request.lower(target.name), None
    report = analyze_function(function, target, args.multibuffer)
    if isinstance(request, Built) and not args.vendor:  # only tilewright compiles it
        report = replace(report, vendor=None)
    if args.vendor and not report.refusal:
        if not vendor.is_installed():
            print(f"Installing {', '.join(vendor.PACKAGES)} into the cache, once...", file=sys.stderr)
        asked = vendor.ask_about_function(function, target.arch, args.multibuffer)
    return Finding(request, report, {}, asked)


def _with_largest(finding: Finding, target: ChipTarget, multibuffer: bool) -> Finding:
    if isinstance(finding.request, Built) or finding.report.refusal:
        return finding
    return replace(
        finding, largest=dict(_largest_blocks(finding.request, target, multibuffer, finding.report))
    )


def _sizes(request: Request) -> dict[str, int]:
    """The integer constants of a kernel, which may be block sizes."""
    kernel = request.kernel()
    values = {name: p.default for name, p in kernel.parameters.parameters.items()}
    for name, (first, *_) in local_constexprs(kernel.source.tree).items():
        values[name] = first.value.value if isinstance(first.value, ast.Constant) else None
    values = {name: value for name, value in values.items() if name not in request.signature} | dict(
        request.constants
    )
    return {name: value for name, value in values.items() if type(value) is int and value > 1}


def _largest_blocks(
    request: Request, target: ChipTarget, multibuffer: bool, report: MemoryReport
) -> Iterator[tuple[str, int | None]]:
    """Tries each constant by itself, and leaves out those that memory hardly depends on."""
    from tilewright.onchip.planning import analyze_function

    def trial(name: str, size: int) -> MemoryReport | None:
        try:
            return analyze_function(request.with_constant(name, size).lower(target.name), target, multibuffer)
        except CompileError:  # the kernel does not take this size
            return None

    def need(each: MemoryReport) -> int:
        return each.vendor_bytes or sum(each.peak_bytes.values())

    for name, given in _sizes(request).items():
        size = 1 << (given.bit_length() - 1)
        half = trial(name, size // 2)
        if half is None or need(half) > 0.9 * need(report):
            continue
        if _fits(report):
            while size < MAX_TILE_ELEMENTS and (larger := trial(name, 2 * size)) and _fits(larger):
                size *= 2
        else:
            while size and not ((smaller := trial(name, size)) and _fits(smaller)):
                size //= 2
        yield name, size or None


def _verdict(fits: bool, turned_off: list[str]) -> str:
    if not fits:
        return "overflows"
    return f"fits only with {' and '.join(turned_off)} turned off" if turned_off else "fits"


def _explain(finding: Finding, target: ChipTarget) -> Iterator[str]:
    from tilewright.onchip.report import buffer_lines

    report, asked, space = finding.report, finding.asked, target.vector_space
    capacity = report.capacity_bytes[space]
    if report.refusal:
        yield f"{report.kernel} is refused on {target.name}.\n{report.refusal}"
        return
    yield f"{report.kernel} {finding.verdict} on {target.name}."
    if asked:
        need = (
            "" if asked.need_bytes is None else f"{space} needs {asked.need_bytes:,} of {capacity:,} B and "
        )
        yield f"\nThe vendor's compiler, asked: {need}{_verdict(asked.fits, asked.turned_off)}."
    if estimate := report.vendor:
        verdict = _verdict(estimate.fits, report.vendor_turned_off)
        yield f"\nThe vendor's compiler, estimated: {space} needs {estimate.bytes:,} of {capacity:,} B and {verdict}."
        yield from ["Live at the peak:", *buffer_lines(list(estimate.at_peak))] if estimate.at_peak else ()
        if any(op.name == "dot" for op in finding.request.lower(target.name).walk()) and not asked:
            yield "The estimate is rough for a kernel with tl.dot; pass --vendor to ask the compiler itself."
    for used in (name for name, peak in report.peak_bytes.items() if peak):
        yield f"\ntilewright's plan: {report.describe_space(used)}"
    if report.notes:
        yield from ["", *map(str, report.notes)]
    if largest := [f"{name}={size}" for name, size in finding.largest.items() if size]:
        yield f"\nLargest block size that fits: {', or '.join(largest)}."
    if not finding.fits:
        yield "`tilewright fit`, with the same arguments, prints this kernel re-tiled, or says why it cannot."
