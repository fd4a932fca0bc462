"""Sends the launches of `@triton.jit` kernels through tilewright."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilewright.backends import get_target
from tilewright.backends.base import LaunchRecord
from tilewright.errors import BindingError, CompileError, Error, LaunchError
from tilewright.frontend import KernelSource, device_function_of
from tilewright.runtime import context
from tilewright.runtime.adoption import bare_kernel
from tilewright.runtime.arguments import placeholders
from tilewright.runtime.kernel import CompiledKernel, Kernel, Launchable
from tilewright.runtime.triton_compiler import TritonLaunch, triton_target
from tilewright.runtime.triton_errors import as_tritons
from tilewright.runtime.triton_wrappers import own_options, tuner_overrides

Observer = Callable[[CompiledKernel, LaunchRecord, bool], None]  # the last tells a warm-up

_lock = threading.Lock()
_patches = contextlib.ExitStack()
_depth = _edits = 0
_observers: list[Observer] = []


@contextlib.contextmanager
def intercept_triton(record: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Holds for the whole process. `record` names a JSON file for `tilewright check --launches`."""
    if record is not None and not os.access(Path(record).absolute().parent, os.W_OK):
        raise LaunchError(f"cannot record launches in {record}: its folder is missing or read-only")
    launches: dict[CompiledKernel, dict[str, Any]] = {}

    def note(compiled: CompiledKernel, launch: LaunchRecord, is_warmup: bool) -> None:
        if compiled not in launches:
            launches[compiled] = describe_launch(compiled) | {"grid": list(launch.grid)}

    try:
        with intercepting(None if record is None else note):
            yield
    finally:
        if record is not None:
            _write_whole(Path(record), json.dumps(list(launches.values()), indent=1))


@contextlib.contextmanager
def intercepting(observer: Observer | None) -> Iterator[None]:
    global _depth
    watching = [observer] if observer else []
    with _lock:
        if _depth == 0:
            _install()
        _depth += 1
        _observers.extend(watching)
    try:
        yield
    finally:
        with _lock:
            for each in watching:
                _observers.remove(each)
            _depth -= 1
            if _depth == 0:
                _patches.close()


def describe_launch(compiled: CompiledKernel) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        if isinstance(value, KernelSource):
            return value.name
        return value if value is None or isinstance(value, int | float | str) else str(value)

    options = {name: plain(value) for name, value in compiled.options.items()}
    return {
        "kernel": compiled.name,
        "file": compiled.kernel.source.file,
        "signature": {name: str(dtype) for name, dtype in compiled.signature.items()},
        "constexprs": {name: plain(value) for name, value in compiled.constants.items()},
    } | ({"options": options} if options else {})


def _write_whole(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.absolute().parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)


def _install() -> None:
    """Triton's wrappers stay as they are. Only the step that compiles and launches is replaced."""
    try:
        import triton
    except ImportError:
        raise LaunchError("intercept_triton needs Triton: pip install triton") from None
    from triton.runtime.interpreter import InterpretedFunction

    for kind in (triton.JITFunction, InterpretedFunction):
        _patch(kind, "run", _unless_generated(_run, kind.run, lambda jitted: jitted))
    _patch(triton.JITFunction, "_unsafe_update_src", _noting_edits(triton.JITFunction._unsafe_update_src))
    ahead = triton.compiler.CompiledKernel
    _patch(ahead, "__getitem__", _unless_generated(_compiled_ahead, ahead.__getitem__, _function_of))
    for name, value in tuner_overrides(
        triton.runtime.Autotuner, lambda tuner: _is_users(tuner.base_fn)
    ).items():
        _patch(triton.runtime.Autotuner, name, value)
    _patch(CompiledKernel, "__getitem__", _as_a_handle)


def _patch(kind: type, name: str, replacement: Any) -> None:
    if name in vars(kind):
        _patches.callback(setattr, kind, name, vars(kind)[name])
    else:
        _patches.callback(delattr, kind, name)
    setattr(kind, name, replacement)


def _is_users(function: Any) -> bool:
    """Our GPU back end hands its own kernels to Triton."""
    return function is not None and function.__module__ != "tilewright_generated"


def _function_of(binary: Any) -> Any:
    return getattr(binary.src, "fn", None)


def _unless_generated(
    ours: Callable[..., Any], theirs: Callable[..., Any], jitted_of: Callable[[Any], Any]
) -> Any:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (ours if _is_users(getattr(jitted_of(self), "fn", None)) else theirs)(self, *args, **kwargs)

    return method


def _kernel_of(jitted: Any) -> Kernel:
    """Kept until the function's text is edited, or that of another, which may be its helper."""
    version, (made_for, kernel) = (
        (getattr(jitted, "src", None), _edits),
        vars(jitted).get("_tilewright", (None, None)),
    )
    if made_for != version:
        source = device_function_of(jitted)
        assert source is not None
        jitted._tilewright = version, (kernel := bare_kernel(jitted, source))
    return kernel


def _noting_edits(update: Callable[[Any, str], None]) -> Callable[[Any, str], None]:
    def noted(jitted: Any, text: str) -> None:
        global _edits
        update(jitted, text)
        _edits += _is_users(jitted.fn)

    return noted


def _run(jitted: Any, /, *args: Any, grid: Any, warmup: bool = False, **given: Any) -> Any:
    for hook in jitted.pre_run_hooks:
        hook(*args, **given)
    kernel, run = _kernel_of(jitted), context.trial.get()
    try:
        kwargs = own_options(jitted, kernel, given)
        if warmup:
            (args, kwargs), grid = placeholders(args, kwargs), (1,) if grid is None else grid
        if not (run or warmup or _observers or _launch_hooks()) or context.recorder.get():
            return _with_origin(None if run else kernel[grid](*args, **kwargs), jitted, args, given)
        compiled, record = kernel.prepare(grid, args, {"fit": False} | kwargs if run else kwargs)
        _with_origin(compiled, jitted, args, given)
        if run:
            return None if warmup else run(compiled, record)
        for observe in list(_observers):
            observe(compiled, record, warmup)
        if warmup:
            return compiled
        with _between_hooks(jitted, compiled, record, kernel.named(args, kwargs)):
            return kernel[record.grid](*args, **kwargs)
    except (CompileError, LaunchError) as error:
        blended = as_tritons(error, functools.partial(_refusal, jitted, args, given, error))
    raise blended


def _launch_hooks() -> list[Any]:
    """Triton's hooks before and after a launch, or nothing if neither is in use."""
    knobs = sys.modules["triton"].knobs.runtime
    hooks = [knobs.launch_enter_hook, knobs.launch_exit_hook]
    return hooks if any(getattr(hook, "calls", hook) for hook in hooks) else []


@contextlib.contextmanager
def _between_hooks(
    jitted: Any, compiled: CompiledKernel, record: LaunchRecord, arguments: dict[str, Any]
) -> Iterator[None]:
    from triton.compiler import LazyDict

    # On a GPU, Triton calls them itself, for the kernel that we hand it.
    is_ours = get_target(compiled.target).device == "cpu"
    before, after = (is_ours and _launch_hooks()) or (None, None)
    metadata = LazyDict({"name": compiled.name, "function": None, "stream": 0})
    if (before or after) and getattr(jitted, "launch_metadata", None):
        metadata.add(jitted.launch_metadata, (record.grid, compiled.metadata, arguments))
    if before:
        before(metadata)
    yield
    if after:
        after(metadata)


def _with_origin(compiled: Any, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(compiled, CompiledKernel) and compiled.origin is None:
        compiled.origin = TritonLaunch(jitted, args, kwargs)
    return compiled


def _refusal(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ours: Error) -> Exception | None:
    if not hasattr(jitted, "params") or isinstance(ours, BindingError):
        return None
    return TritonLaunch(jitted, args, kwargs).refusal(triton_target("cuda"), isinstance(ours, CompileError))


def _as_a_handle(compiled: CompiledKernel, grid: Any) -> Callable[..., Any]:
    """Triton's handles take a stream, and run one binary whatever their arguments are."""
    launcher = Launchable.__getitem__(compiled, grid)

    def launch(*args: Any, **kwargs: Any) -> Any:
        if "stream" not in compiled.kernel.arg_names:
            kwargs.pop("stream", None)
        launched = launcher(*args, **kwargs)
        if isinstance(launched, CompiledKernel):
            launched.origin = launched.origin or compiled.origin
        return launched

    return launch if compiled.origin else launcher


def _compiled_ahead(binary: Any, grid: Any) -> Callable[..., Any]:
    """What `triton.compile` made is launched with the constants and the options that it was made for."""
    jitted, metadata = binary.src.fn, binary.metadata._asdict()
    constants = {
        jitted.arg_names[path[0]]: value for path, value in binary.src.constants.items() if len(path) == 1
    }
    options = {name: metadata[name] for name in ("num_warps", "num_stages", "num_ctas", "enable_fp_fusion")}

    def launch(*args: Any, stream: Any = None) -> Any:
        names = [
            name for name in jitted.arg_names if len(args) == len(jitted.arg_names) or name not in constants
        ]
        return _run(jitted, grid=grid, **options | dict(zip(names, args)) | constants)

    return launch
