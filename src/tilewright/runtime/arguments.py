"""Checks a launch's grid and arguments, and sorts the arguments into the classes that variants differ by."""

from __future__ import annotations

import itertools
import numbers
import operator
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.backends.base import Argument, Grid
from tilewright.buffers import Buffer, describe, is_array
from tilewright.callsite import calling_line
from tilewright.errors import BindingError, BuildError, LaunchError
from tilewright.frontend import Parameter, adopt
from tilewright.frontend.structures import mapped
from tilewright.ir import ElementType, PointerType, ScalarType, types
from tilewright.language import constexpr
from tilewright.language.blocks import BlockPointer, TensorDescriptor
from tilewright.language.extra import cann
from tilewright.runtime.context import usual_device
from tilewright.runtime.pointers import describe_pointer, is_pointer

# Each reaches its own target and is ignored by the others.
OPTIONS = frozenset(
    {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug", "sanitize_overflow"}
    | {"launch_pdl", "launch_cooperative_grid", "ptx_options", "ptx_version", "enable_reflect_ftz"}
    | {"max_num_imprecise_acc_default", "extern_libs", "specialize", "grf_mode"}
    | {"waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint", "fit", "multibuffer"}
)
OPTIONS |= cann.LAUNCH_OPTIONS


@dataclass(frozen=True)
class Policy:
    """How a kernel wants its arguments classified."""

    constexprs: frozenset[str]
    declared: Mapping[str, ElementType]
    unspecialized: frozenset[str] = frozenset()  # any value gives the same variant
    unaligned: frozenset[str] = frozenset()  # only 1 is special


@dataclass
class Specialization:
    """What a variant is compiled for, with the run-time arguments that it was read from."""

    signature: dict[str, ElementType] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    aligned: set[str] = field(default_factory=set)
    wide: bool = False
    arguments: list[Argument] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # of each among what was given, with tuples flattened

    @property
    def key(self) -> tuple[Any, ...]:
        constants = tuple((name, constant_key(value)) for name, value in self.constants.items())
        return tuple(self.signature.items()), constants, frozenset(self.aligned), self.wide

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {name: a for name, a in zip(self.signature, self.arguments) if isinstance(a, Buffer)}

    @property
    def device(self) -> str | None:
        return one_device((name, buffer.device) for name, buffer in self.buffers.items())

    def add(self, name: str, argument: Argument, dtype: ElementType, by_alignment: bool = True) -> None:
        """Takes the next run-time argument, and notes its class."""
        self.signature[name] = dtype
        self.arguments.append(argument)
        self.wide |= isinstance(argument, Buffer) and argument.is_wide
        number = argument.address if isinstance(argument, Buffer) else argument
        if by_alignment and type(number) is int and number % 16 == 0:
            self.aligned.add(name)


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - OPTIONS):
        problem = f"unknown option '{unknown[0]}'; the options are {', '.join(sorted(OPTIONS - cann.LAUNCH_OPTIONS))}"
        raise BuildError(problem, calling_line())


def one_device(arrays: Iterable[tuple[str, str]]) -> str | None:
    """The device that all these arrays are on, given the name and the device of each."""
    names: dict[str, str] = {}
    for name, device in arrays:
        names.setdefault(device, name)
    if len(names) > 1:
        places = ", ".join(f"{name} is on {device}" for device, name in sorted(names.items()))
        raise BindingError(f"the arrays must be on one device, but {places}")
    return next(iter(names), None)


def check_writable(kernel: str, name: str, buffer: Buffer) -> None:
    if buffer.readonly:
        raise BindingError(f"{kernel} writes through '{name}', but that array is read-only")


def describe_argument(name: str, array: Any) -> Buffer:
    try:
        return describe_pointer(array) if is_pointer(array) else describe(array)
    except LaunchError as error:
        raise BindingError(f"argument '{name}': {error.message}") from None


def scalar_as(dtype: ElementType, value: Any) -> int | float | None:
    """The argument for a parameter of this type; None if the value does not fit it."""
    if dtype.is_floating():
        return float(value) if isinstance(value, numbers.Real) else None
    if isinstance(dtype, ScalarType) and isinstance(value, numbers.Integral | np.bool_):
        if dtype.lowest <= int(value) <= dtype.highest:
            return bool(value) if dtype.is_bool() else int(value)
    return None


def constant_key(value: Any) -> Any:
    """Tells 1, 1.0 and True apart, as well as 0.0 and -0.0, and lets NaN equal itself."""
    if isinstance(value, tuple):
        return type(value), tuple(map(constant_key, value))
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return repr(value) if isinstance(value, float) else (type(value), value)


def specialize(values: Mapping[str, Any], policy: Policy) -> Specialization:
    result, places = Specialization(), itertools.count()

    def classify(name: str, value: Any, owner: str) -> Any:
        """The constant that the kernel sees, or a Parameter."""
        if type(value).__name__ == "constexpr":
            return adopt(value)
        if is_host_descriptor(value):
            value = _descriptor_fields(value)
        elif is_pointer(value):
            value = describe_argument(name, value)
        if isinstance(value, tuple):
            names = (f"{name}_{position}" for position in range(len(value)))
            return mapped(lambda item: classify(_unused(next(names), values), item, owner), value)
        place, kind = next(places), type(value).__name__
        if not is_array(value) and not isinstance(value := adopt(value), int | float):
            if value is None or isinstance(value, str | ScalarType) or hasattr(value, "tree"):
                return value
            raise LaunchError(f"argument '{name}' must be an array, a number or None, not a {kind}")
        special = owner not in policy.unspecialized
        if special and type(value) is int and value == 1 and name not in policy.declared:
            return 1
        argument, dtype = _typed(name, value, policy.declared.get(name))
        result.add(name, argument, dtype, special and owner not in policy.unaligned)
        result.places.append(place)
        return Parameter(name)

    for name, value in values.items():
        if name in policy.constexprs and is_array(value):
            raise LaunchError(f"argument '{name}' is a tl.constexpr, so it cannot be an array")
        seen = adopt(value) if name in policy.constexprs else classify(name, value, name)
        if not isinstance(seen, Parameter):
            result.constants[name] = seen
    return result


def placeholders(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a warm-up, with an empty tensor for each torch dtype, and for Triton's mock of one."""
    torch = sys.modules.get("torch")
    given = [x.dtype if type(x).__name__ == "MockTensor" else x for x in (*args, *kwargs.values())]
    if torch is None or not any(isinstance(x, torch.dtype) for x in given):
        return args, kwargs
    device = next((describe(x).device for x in given if is_array(x)), None) or usual_device()
    made = [torch.empty(0, dtype=x, device=device) if isinstance(x, torch.dtype) else x for x in given]
    return tuple(made[: len(args)]), dict(zip(kwargs, made[len(args) :]))


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def is_host_descriptor(value: Any) -> bool:
    return type(value).__name__ == "TensorDescriptor" and hasattr(value, "base")


def _descriptor_fields(host: Any) -> TensorDescriptor:
    origin, block = constexpr((0,) * len(host.shape)), constexpr(tuple(host.block_shape))
    fields: Any = (host.base, tuple(host.shape), tuple(host.strides), origin, block, constexpr(()))
    return TensorDescriptor(BlockPointer(*fields), getattr(host, "padding", "zero"))


def _typed(name: str, value: Any, declared: Any) -> tuple[Argument, ElementType]:
    if is_array(value):
        buffer = describe_argument(name, value)
        if declared not in (None, PointerType(buffer.dtype)):
            raise LaunchError(f"argument '{name}' must be {declared}, not an array of {buffer.dtype}")
        return buffer, PointerType(buffer.dtype)
    if declared is None and not isinstance(value, int):
        return float(value), types.fp32
    usual = (types.i1,) if isinstance(value, bool) else (types.i32, types.i64, types.u64)
    for dtype in (declared,) if declared else usual:
        if (number := scalar_as(dtype, value)) is not None:
            return number, dtype
    raise LaunchError(
        f"argument '{name}' must be {declared or 'an integer of at most 64 bits'}, not {value!r}"
    )


def resolve_grid(grid: Any, values: Mapping[str, Any]) -> Grid:
    """`grid` is up to three extents, or a function of the arguments by name that returns them."""
    given = grid(dict(values)) if callable(grid) else grid
    try:
        extents = [operator.index(extent) for extent in given]
    except TypeError:
        extents = []
    if not 1 <= len(extents) <= 3 or not all(0 <= extent <= types.i32.highest for extent in extents):
        raise LaunchError(f"the grid must be a tuple of 1 to 3 integers from 0 to 2**31 - 1, not {given!r}")
    x, y, z = [*extents, 1, 1][:3]
    if x * y * z > types.i64.highest:
        raise LaunchError(f"the grid {given!r} has 2**63 programs or more")
    return x, y, z
