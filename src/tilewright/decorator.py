"""`tw.jit`, for both styles of Python kernel and for Triton's."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from tilewright.frontend import device_function_of
from tilewright.runtime.adoption import kernel_of
from tilewright.runtime.kernel import Kernel


class _Options(TypedDict, total=False):
    do_not_specialize: Collection[str | int] | None
    do_not_specialize_on_alignment: Collection[str | int] | None
    debug: bool | None
    noinline: bool | None
    launch_metadata: Any
    repr: Any


@overload
def jit(fn: object, **options: Unpack[_Options]) -> Kernel: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[object], Kernel]: ...
def jit(
    fn: Any = None,
    *,
    do_not_specialize: Collection[str | int] | None = None,
    do_not_specialize_on_alignment: Collection[str | int] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
    launch_metadata: Any = None,
    repr: Any = None,
) -> Any:
    """Makes a kernel of a Python function, or of a `@triton.jit` one with its autotune and heuristics.

    `debug` and those after it are accepted for Triton's sake, and have no effect.
    """
    if fn is None:
        return functools.partial(
            jit,
            do_not_specialize=do_not_specialize,
            do_not_specialize_on_alignment=do_not_specialize_on_alignment,
        )
    if device_function_of(fn) is None and _takes_tiles(fn):
        from tilewright.builder.tile_style import TileKernel  # slow to import, and most programs need none

        return TileKernel.of(fn)
    return kernel_of(fn, do_not_specialize or (), do_not_specialize_on_alignment or ())


if TYPE_CHECKING:  # a type cannot depend on annotations, so each name gets that of the style it is known for
    from tilewright.builder.tile_style import TileKernel

    def jit_kernel(fn: object) -> TileKernel:
        """Another name for `jit`, usual on functions whose parameters are tiles."""

else:
    jit_kernel = jit


def _takes_tiles(fn: Any) -> bool:
    annotations = getattr(fn, "__annotations__", {}).values()
    return any(re.search(r"\b(In|Out|InOut|Tile)[\[(]", str(annotation)) for annotation in annotations)
