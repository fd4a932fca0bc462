"""Launches kernels: reads arguments, picks or compiles a variant and runs it."""
