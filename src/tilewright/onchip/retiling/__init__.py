"""Turns the oversized axes of a kernel into loops."""

from tilewright.onchip.retiling.search import Fitted, fit

__all__ = ["Fitted", "fit"]
