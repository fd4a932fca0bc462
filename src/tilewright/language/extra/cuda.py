"""NVIDIA's extras. Launches never overlap (`launch_pdl` is dropped), so there is nothing to wait for."""

from tilewright.language.extra import libdevice

__all__ = ["gdc_launch_dependents", "gdc_wait", "libdevice"]


def gdc_wait() -> None:
    """Does nothing: the launch before this one has ended."""
    pass


def gdc_launch_dependents() -> None:
    """Does nothing: the next launch starts when this one ends."""
    pass
