"""The counterpart of `triton.language.extra`."""

from tilewright.language.extra import cann, cuda, libdevice

__all__ = ["cann", "cuda", "libdevice"]
