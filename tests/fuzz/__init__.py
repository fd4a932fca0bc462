"""A differential fuzzer: random kernels, run on several back ends and compared with the interpreter."""
