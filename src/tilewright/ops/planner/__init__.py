"""Shares out attention work evenly among compute units, on the device."""
