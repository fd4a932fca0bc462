"""Runs in the environment of the vendor's compiler: reads one job as JSON, and prints its verdict as JSON.

It must not import tilewright, which is not installed there.
"""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

_FEATURES = ("auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile")
_BALLAST_BYTES = 1 << 18


def tool(name: str, *arguments: str) -> str:
    import ascendnpuir  # type: ignore[import-not-found]

    program = Path(ascendnpuir.__file__).parent / "bin" / name
    return subprocess.run([str(program), *arguments], capture_output=True, text=True, errors="replace").stderr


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


def overflow_bytes(log: str) -> list[int]:
    return [int(bits) // 8 for bits in re.findall(r"ub overflow, requires (\d+) bits", log)]


def first_need(log: str) -> int | None:
    """A kernel that fits is laid out loosely, so it is planned again beside a buffer that makes it overflow."""
    dumps = [d.partition("\n")[2] for d in log.split("// -----// IR Dump")[1:]]
    text = next((d for d in dumps if "memref.alloc" in d and "address_space<ub>" in d), None)
    if text is None:
        return None
    header, _, body = text[: text.index("\n}") + 2].partition("\n")
    tile = f"memref<{_BALLAST_BYTES}xi8, #hivm.address_space<ub>>"
    outside = tile.replace("<ub>", "<gm>")
    header = header.replace(") attributes", f", %outside: {outside}) attributes", 1)
    begin = f"%ballast = memref.alloc() : {tile}\nhivm.hir.load ins(%outside : {outside}) outs(%ballast : {tile})\n"
    end = f"hivm.hir.store ins(%ballast : {tile}) outs(%outside : {outside})\n"
    before, keyword, after = body.rpartition("  return")
    Path("ballast.mlir").write_text(f"{header}\n{begin}{before}{end}{keyword}{after}")
    needs = overflow_bytes(tool("bishengir-opt", "--hivm-plan-memory", "ballast.mlir"))
    return needs[0] - _BALLAST_BYTES if needs else None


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
        "need_bytes": first_need(log),
        "turned_off": list(dict.fromkeys(re.findall(r"set enable-(\S+) to false", log))),
    }


if __name__ == "__main__":
    try:
        answer = verdict(json.load(sys.stdin))
    except Exception as error:
        detail = getattr(error, "stderr", None) or error.__cause__ or error
        answer = {"error": f"{type(error).__name__}: {str(detail)[-1000:]}"}
    print(json.dumps(answer))
