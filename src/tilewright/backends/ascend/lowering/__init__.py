"""Lowers legal IR to steps on storages."""

from tilewright.backends.ascend.lowering.driver import lower

__all__ = ["lower"]
