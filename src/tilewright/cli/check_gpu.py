"""`tilewright check --target cuda` or `rocm`: does Triton's own compiler take a kernel. It needs no GPU."""

from __future__ import annotations

import argparse
import functools
import json
import textwrap
from collections.abc import Callable
from typing import Any

from tilewright.backends.gpu.devices import is_installed
from tilewright.cli.built import Built
from tilewright.cli.requests import Request, requests_from
from tilewright.errors import LaunchError
from tilewright.runtime.triton_compiler import compile_declared, triton_target
from tilewright.testing.verdicts import ask_triton, shared_limit


def examiner(args: argparse.Namespace) -> Callable[[Request | Built], dict[str, Any]]:
    if args.plot or args.vendor:
        raise LaunchError(f"--plot and --vendor are for NPUs, not for '{args.target}'")
    if not is_installed("triton"):
        raise LaunchError(f"checking for '{args.target}' needs Triton: pip install triton")
    return lambda request: _examine(request, args)


def run(args: argparse.Namespace) -> int:
    results = list(map(examiner(args), requests_from(args, by_options=True)))
    if args.json:
        print(json.dumps(results[0] if len(results) == 1 else results, indent=1, default=str))
    else:
        print("\n\n".join(map(_explain, results)))
    return 0 if all(result["verdict"] == "compiles" for result in results) else 1


def _examine(request: Request | Built, args: argparse.Namespace) -> dict[str, Any]:
    target, notes = triton_target(args.target), []
    options = {
        name: value for name in ("num_warps", "num_stages") if (value := getattr(args, name)) is not None
    }
    if isinstance(request, Built):
        request.lower()  # it refuses a workload
        compile = functools.partial(_our_binary, request.value.compile, args.target, **options)
    else:
        kernel, options = request.kernel(), {**request.options, **options}
        types = {**kernel.source.declared_types, **request.signature}
        compile = functools.partial(
            _our_binary, kernel.compile, args.target, types, request.constexprs, **options
        )
        if kernel.source.language == "triton":
            jitted = request.file.triton_function(request.name, request.overrides)
            compile = functools.partial(compile_declared, jitted, types, request.constexprs, options, target)
            notes = request.unlike_triton()
    verdict = ask_triton(args.target, compile)
    return {
        "kernel": request.name,
        "target": args.target,
        "arch": f"sm_{target.arch}" if isinstance(target.arch, int) else target.arch,
        "verdict": "refused" if verdict.problem else "compiles",
        "reason": verdict.problem.removeprefix("refused: "),
        "shared_bytes": verdict.shared_bytes,
        "shared_limit": shared_limit(args.target),
        "warnings": notes,
        "signature": dict(request.signature),
        "constexprs": dict(request.constants),
    }


def _our_binary(compile: Any, *args: Any, **options: Any) -> Any:
    return compile(*args, **options).executable.binary


def _explain(result: dict[str, Any]) -> str:
    constants = ", ".join(f"{name}={value}" for name, value in result["constexprs"].items())
    kernel, where = f"{result['kernel']}({constants})", f"{result['target']} ({result['arch']})"
    if result["reason"]:
        text = f"{kernel} is refused on {where}:\n{textwrap.indent(result['reason'], '    ')}"
    else:
        shared = f"{result['shared_bytes']:,} of {result['shared_limit']:,} B of shared memory"
        text = f"{kernel} compiles for {where}, with {shared}."
    return "\n".join([text, *(f"warning: {note}" for note in result["warnings"])])
