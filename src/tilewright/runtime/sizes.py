"""Arithmetic for grids and block sizes."""


def cdiv(x: int, y: int) -> int:
    """x / y, rounded up."""
    return (x + (y - 1)) // y


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least n; as in Triton, 0 for 0."""
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0
