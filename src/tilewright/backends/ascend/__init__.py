"""Ascend NPUs, through generated PTO-ISA C++."""
