"""Paged attention: a plan made on the device, and the kernels that follow it."""
