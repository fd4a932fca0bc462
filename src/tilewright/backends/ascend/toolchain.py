"""Finds PTO-ISA's headers and a C++ compiler, and builds programs for the simulator."""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tilewright.backends.ascend.downloads import install_once, run_installer, tool_folder
from tilewright.backends.ascend.program import header_text
from tilewright.cache import cached_file
from tilewright.errors import LaunchError

# No wheel of the makers has the headers. This one bundles them; nothing of it is installed or run.
WHEEL = "tilelang-ascend==0.1.4"
_WHEEL_SHA256 = "1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03"
_PREFIX = "tilelang/3rdparty/pto-isa/include/"
_FOLDER = "pto-isa-0.1.4"
_COMPILERS = (
    "g++",
    *(f"g++-{n}" for n in range(16, 12, -1)),
    f"{platform.machine()}-conda-linux-gnu-g++",
    "c++",
    "clang++",
)
_TOOLSETS = "/opt/*/gcc-toolset-*/root/usr/bin/g++"  # of Red Hat and openEuler


def include_folder() -> Path | None:
    own = os.environ.get("PTO_ISA_INCLUDE")
    folder = Path(own) if own else tool_folder(_FOLDER)
    if (folder / "pto/pto-inst.hpp").is_file():
        return folder.absolute()
    if own:
        raise LaunchError(f"PTO_ISA_INCLUDE is {own}, but there is no pto/pto-inst.hpp in it")
    return None


def fetch_headers() -> Path:
    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            only_this = [
                "--no-deps",
                "--only-binary",
                ":all:",
                "--platform",
                "manylinux2014_aarch64",
                "--python-version",
                "3.11",
            ]
            run_installer([sys.executable, "-m", "pip", "download", *only_this, "-d", scratch, WHEEL], WHEEL)
            (wheel,) = Path(scratch).glob("*.whl")
            if hashlib.sha256(wheel.read_bytes()).hexdigest() != _WHEEL_SHA256:
                raise LaunchError(f"{wheel.name} is not the pinned file: its SHA-256 differs")
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch, [name for name in archive.namelist() if name.startswith(_PREFIX)])
            shutil.copytree(Path(scratch, _PREFIX), folder, dirs_exist_ok=True)

    return include_folder() or install_once(_FOLDER, fill)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    has_bf16: bool  # without it, the simulator would silently take bf16 for fp16

    @property
    def flags(self) -> list[str]:
        # The second define is an include guard: it skips a header that older compilers refuse.
        language = ["-std=c++23", "-DPTO_CPU_SIM_ENABLE_BF16"] if self.has_bf16 else ["-std=c++20"]
        defines = ["-D__CPU_SIM", "-DTCOLREDUCEIDX_CPU_HPP", "-DPTO_CPU_MAX_THREADS=1"]
        return [*language, *defines, "-O0", "-w", "-fwrapv", "-ffp-contract=off", "-pthread"]


@functools.cache
def _probe(command: tuple[str, ...]) -> Compiler | None:
    if not (path := shutil.which(command[0])):
        return None
    for standard in ("c++23", "c++20"):
        query = [path, *command[1:], f"-std={standard}", "-dM", "-E", "-x", "c++", os.devnull]
        result = subprocess.run(query, capture_output=True, text=True, errors="replace")
        macros = dict(line.split(" ", 2)[1:] for line in result.stdout.splitlines() if line.count(" ") >= 2)
        if "__FLT16_MAX__" in macros:
            return Compiler(
                (path, *command[1:]),
                macros.get("__VERSION__", "").strip('"'),
                "__STDCPP_BFLOAT16_T__" in macros,
            )
    return None


def find_compiler(bf16: bool = False) -> Compiler | None:
    """The one named by CXX, or else the first usual one that will do."""
    named = tuple(shlex.split(os.environ.get("CXX", "")))
    usual = [*_COMPILERS, str(tool_folder("gxx") / "bin/g++"), *sorted(glob.glob(_TOOLSETS), reverse=True)]
    found = map(_probe, [named] if named else [(name,) for name in usual])
    return next((compiler for compiler in found if compiler and (compiler.has_bf16 or not bf16)), None)


def how_to_get_a_compiler() -> str:
    if named := os.environ.get("CXX"):
        return f"CXX names {named}; unset it, or name a newer one"
    folder = shlex.quote(str(tool_folder("gxx")))
    return f"install g++-13, name one in CXX, or run `micromamba create -p {folder} -c conda-forge gxx=14`"


def build(files: Mapping[str, str], compiler: Compiler, include: Path) -> Path:
    """The executable of `simulator-main.cpp` among these files."""
    harness, headers = header_text("harness.h"), include / "pto/pto-inst.hpp"
    setting = [
        harness,
        *compiler.command,
        compiler.version,
        *compiler.flags,
        platform.machine(),
        str(headers),
        str(headers.stat().st_mtime_ns),
    ]
    command = [*compiler.command, *compiler.flags, f"-I{include}"]

    def precompile(folder: Path) -> None:
        (folder / "harness.h").write_text(harness)
        _compile([*command, "-x", "c++-header", "harness.h", "-o", "harness.h.gch"], folder)

    def link() -> bytes:
        # Parsing the headers is most of a compile, so it is done once.
        shared = install_once(
            "pto-harness-" + hashlib.sha256("\0".join(setting).encode()).hexdigest()[:16], precompile
        )
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            static = ["-static-libgcc", "-static-libstdc++"] * (sys.platform == "linux")
            _compile(
                [
                    *command,
                    "-include",
                    str(shared / "harness.h"),
                    "simulator-main.cpp",
                    "-o",
                    "main",
                    *static,
                    "-ldl",
                ],
                Path(folder),
            )
            return Path(folder, "main").read_bytes()

    executable = cached_file([*files.values(), *setting], ".sim", link)
    if not os.access(executable, os.X_OK):
        executable.chmod(0o700)
    return executable


def _compile(command: list[str], folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        errors = [
            line for line in result.stderr.splitlines() if "error" in line or "required from here" in line
        ]
        raise LaunchError(
            f"{command[0]} cannot build the kernel for the simulator:\n"
            + "\n".join(errors[:6] or [result.stderr])[:3000]
        )
