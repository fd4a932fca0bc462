"""Runs in the environment of the vendor's compiler: reads one job as JSON, and prints its verdict as JSON.

It must not import tilewright, which is not installed there.
"""

import json
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_FEATURES = ("auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
_UB_BYTES, _BLOCK_BYTES = 196608, 32
_SECONDS = 110  # less than the caller waits, which could end this process but not the compiler
_DEADLINE = time.monotonic() + _SECONDS


def tool(name: str, *arguments: str) -> str:
    import ascendnpuir  # type: ignore[import-not-found]

    program = Path(ascendnpuir.__file__).parent / "bin" / name
    left = _DEADLINE - time.monotonic()
    try:
        result = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace", timeout=left
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{name} gave no answer within {_SECONDS} s") from None
    return result.stderr


def to_linalg(job: dict[str, Any]) -> str:
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    backend, context = compiler.AscendBackend(GPUTarget("npu", job["chip"], 0)), ir.context()
    ir.load_dialects(context)
    options = backend.parse_options({})
    metadata = vars(options).copy()
    kernel = ASTSource(runpy.run_path("kernel.py")[job["name"]], job["signature"], job["constexprs"])
    module = kernel.make_ir(options, backend.get_codegen_implementation(), {}, context)
    text = compiler.ttir_to_linalg(
        compiler.make_ttir(module, metadata, options), metadata, options, named_ops=True
    )
    return str(compiler._parse_linalg_metadata(text, metadata)[0])


def overflow(text: str) -> int | None:
    """The bytes that the planner asks for, if they are too many."""
    Path("attempt.mlir").write_text(text)
    found = re.search(
        r"ub overflow, requires (\d+) bits", tool("bishengir-opt", "--hivm-plan-memory", "attempt.mlir")
    )
    return int(found[1]) // 8 if found else None


def with_ballast(text: str, nbytes: int) -> str:
    """The function, with one more buffer that is live throughout."""
    header, _, body = text.partition("\n")
    tile = f"memref<{nbytes}xi8, #hivm.address_space<ub>>"
    outside = tile.replace("<ub>", "<gm>")
    header = header.replace(") attributes", f", %outside: {outside}) attributes", 1)
    begin = f"%ballast = memref.alloc() : {tile}\nhivm.hir.load ins(%outside : {outside}) outs(%ballast : {tile})\n"
    end = f"hivm.hir.store ins(%ballast : {tile}) outs(%outside : {outside})\n"
    before, keyword, after = body.rpartition("  return")
    return f"{header}\n{begin}{before}{end}{keyword}{after}"


def first_need(log: str) -> int | None:
    """A kernel that fits is laid out loosely, so its need is found from the most ballast that fits beside it."""
    dumps = [d.partition("\n")[2] for d in log.split("// -----// IR Dump")[1:]]
    text = next(
        (d[: d.index("\n}") + 2] for d in dumps if "memref.alloc" in d and "address_space<ub>" in d), None
    )
    if text is None or overflow(with_ballast(text, _UB_BYTES)) is None:
        return None
    if need := overflow(text):
        return need
    fits, too_much = 0, _UB_BYTES // _BLOCK_BYTES
    while too_much - fits > 1:
        middle = (fits + too_much) // 2
        fits, too_much = (
            (fits, middle) if overflow(with_ballast(text, middle * _BLOCK_BYTES)) else (middle, too_much)
        )
    return _UB_BYTES - fits * _BLOCK_BYTES


def verdict(job: dict[str, Any]) -> dict[str, Any]:
    Path("kernel.mlir").write_text(to_linalg(job))
    log = tool(
        "bishengir-compile",
        *("kernel.mlir", "-o", "kernel", f"--target={job['chip']}", "--enable-memory-display"),
        *(f"--enable-{feature}=true" for feature in _FEATURES),
        f"--enable-auto-multi-buffer={str(job['multibuffer']).lower()}",
        "--mlir-print-ir-before=hivm-plan-memory",
    )
    reports = [json.loads(path.read_text())["Record"] for path in Path().glob("memory_info_*.json")]
    if not reports:
        errors = [line for line in log.splitlines() if "error" in line.lower() and "hivmc" not in line]
        return {"error": "\n".join(errors[:5]) or log[-1000:]}
    return {
        "fits": all(space["status"] == "success" for report in reports for space in report),
        "need_bytes": first_need(log) if job["measure"] else None,
        "turned_off": list(dict.fromkeys(re.findall(r"set enable-(\S+) to false", log))),
    }


if __name__ == "__main__":
    try:
        answer = verdict(json.load(sys.stdin))
    except Exception as error:
        detail = getattr(error, "stderr", None) or error.__cause__ or error
        answer = {"error": f"{type(error).__name__}: {str(detail)[-1000:]}"}
    print(json.dumps(answer))
