"""Lowers legal IR to steps on storages."""

from tilewright.onchip.lowering.driver import lower

__all__ = ["lower"]
