"""Asks Triton-Ascend's own compiler whether a kernel fits. It needs neither an NPU nor CANN."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.backends.ascend.downloads import install_once, run_installer, tool_folder
from tilewright.backends.gpu.pipeline import as_written
from tilewright.backends.gpu.printer import triton_module
from tilewright.errors import CompileError, LaunchError
from tilewright.ir import Function

PACKAGES = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11")
CHIPS = {"A2A3": "Ascend910B3"}
_FOLDER = "triton-ascend-3.2.0"
_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class VendorVerdict:
    fits: bool
    need_bytes: int | None  # of its first attempt, if that could be measured
    turned_off: list[str]


def is_installed() -> bool:
    return bool(os.environ.get("TILEWRIGHT_VENDOR_PYTHON")) or tool_folder(_FOLDER).is_dir()


def vendor_python() -> Path:
    """The compiler installs itself as `triton`, so it gets an environment of its own."""
    if own := os.environ.get("TILEWRIGHT_VENDOR_PYTHON"):
        return Path(own)

    def fill(folder: Path) -> None:
        run_installer([sys.executable, "-m", "venv", folder], "the vendor's compiler")
        run_installer(
            [folder / "bin/python", "-m", "pip", "install", "--no-deps", *PACKAGES],
            " and ".join(PACKAGES[:2]),
        )

    return install_once(_FOLDER, fill) / "bin/python"


def ask_about_function(
    function: Function, arch: str, multibuffer: bool, measure: bool = True
) -> VendorVerdict:
    module = triton_module(as_written(function, pad=False), libdevice="triton.language.extra.ascend")
    signature = {name: str(param.dtype) for name, param in zip(module.params, function.params)}
    return ask_about_source(module.text, module.kernel, signature, {}, multibuffer, arch, measure)


def ask_about_source(
    source: str,
    name: str,
    signature: Mapping[str, str],
    constexprs: Mapping[str, Any],
    multibuffer: bool,
    arch: str = "A2A3",
    measure: bool = True,
) -> VendorVerdict:
    """`source` is a module that imports nothing but Triton. To `measure` its need takes a dozen more runs."""
    if arch not in CHIPS:
        raise LaunchError(
            f"{PACKAGES[0]} has no planner for {arch}; pass --target ascend_npu, or drop --vendor"
        )
    job = {"name": name, "signature": signature, "constexprs": constexprs, "multibuffer": multibuffer}
    command = [str(vendor_python()), "-I", str(Path(__file__).with_name("vendor_worker.py"))]
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        Path(folder, "kernel.py").write_text(source, encoding="utf-8")
        try:
            result = subprocess.run(
                command,
                input=json.dumps({**job, "chip": CHIPS[arch], "measure": measure}),
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise LaunchError(f"the vendor's compiler did not answer: {error}") from None
    answer = (
        {"error": result.stderr[-1000:]} if result.returncode else json.loads(result.stdout.splitlines()[-1])
    )
    if "error" in answer:
        raise CompileError(
            f"the vendor's compiler failed on {name} before it planned memory:\n{answer['error']}"
        )
    return VendorVerdict(**answer)
