"""Runs a project's Triton tests and scripts without a GPU."""
