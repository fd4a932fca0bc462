"""Where the meaning of Triton's language depends on its release. Our own stays as it is."""

from __future__ import annotations

import enum

from tilewright.language.context import setting


class Change(enum.Enum):
    """The first release that has each change, and what it is. `docs/language.md` has examples."""

    TRITONS_OWN_TYPES = (3, 6), "topk widens, join keeps its first sign, and a descriptor's shape is int32"
    RETURNED_CONSTANTS = (3, 7), "a constant that a helper returns stays a constant"
    SQUEEZE = (3, 7), "squeeze unsqueeze"
    NEGATED_ZERO = (3, 8), "-x flips the sign of a zero"
    ACCUMULATOR_DTYPE = (3, 8), "dot gives its accumulator's dtype by default"
    BARE_ANNOTATIONS = (3, 8), "`x: tl.constexpr` makes the next assignment to x a constant"
    EXPECT_ZERO = (3, 8), "expect_zero"
    WEAK_LITERALS = (3, 9), "a literal takes the tile's dtype in comparisons and in functions, as in `+`"
    NEGATIVE_ZERO = (3, 9), "the literal -0.0 keeps its sign"
    NARROW_BFLOAT16 = (3, 9), "maximum, minimum, clamp, argmax's value, cumsum and cumprod keep bfloat16"
    WIDE_CUMPROD = (3, 9), "cumprod widens narrow integers, as cumsum does"
    WIDE_FLOAT8_DIVISION = (3, 9), "8-bit floats divide in float32"
    WIDE_FDIV = (3, 9), "fdiv of 16-bit floats gives float32, as ours always does"
    SOFTMAX_AXIS = (3, 9), "softmax is right along every axis, as ours always is"
    ATOMIC_ACCESSES = (3, 9), "atomic_load atomic_store atomic_poll"

    @property
    def applies(self) -> bool:
        """To the function that is being compiled."""
        release = setting().triton
        return release is not None and release >= self.value[0]

    @property
    def is_awaited(self) -> bool:
        """The function follows a Triton from before the change. Our own language is ahead of it in these."""
        return setting().triton is not None and not self.applies


# The release that first has each of the functions that Triton 3.6 lacks.
FIRST_RELEASE = {
    name: change.value[0]
    for change in (Change.SQUEEZE, Change.EXPECT_ZERO, Change.ATOMIC_ACCESSES)
    for name in change.value[1].split()
}
