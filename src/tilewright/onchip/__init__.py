"""On-chip memory, for any `ChipTarget`: lowering to buffers, the memory plan and re-tiling."""
