"""AMD AIE: an object-FIFO design in MLIR with C++ core kernels, checked on a host model."""
