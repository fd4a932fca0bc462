"""Generates Triton for GPUs. The printer needs no Triton installed; compiling and launching do."""
