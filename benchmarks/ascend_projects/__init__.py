"""Measures the Ascend targets by the kernels that other projects ship."""
