// Conversions between vectors of numbers, and integer division. scalars.h explains the narrow floats' bits.

// The nearest bf16 is the upper half of each lane.
INLINE vu32 bf16_rounded(vfp32 x) {
    vu32 bits = (vu32)x;
    return (bits + 0x7fff + (bits >> 16 & 1)) | (vu32)(x != x);
}
INLINE vfp32 vector_from_bf16(vu16 x) { return (vfp32)((vu32)widen_u16(x) << 16); }
INLINE vfp32 low_bf16(vi32 words) { return (vfp32)((vu32)words << 16); }
INLINE vfp32 high_bf16(vi32 words) { return (vfp32)((vu32)words & 0xffff0000); }
INLINE vu16 vector_to_bf16(vfp32 x) { return upper_halves(bf16_rounded(x)); }
INLINE vfp32 vector_through_bf16(vfp32 x) { return (vfp32)(bf16_rounded(x) & 0xffff0000); }

// Codes from `special` up are infinite or NaN.
INLINE vfp32 widen_small(vi32 x, int width, int fraction, int bias, int special) {
    vi32 code = x & ((1 << (width - 1)) - 1), normal = (code << (23 - fraction)) + ((127 - bias) << 23);
    vfp32 subnormal = CONVERT(code, vfp32) * float_of_bits((uint32_t)(128 - bias - fraction) << 23);
    vu32 size = (vu32)choose(code < 1 << fraction, subnormal, (vfp32)normal) | ((vu32)(code >= special) & 0x7f800000);
    return (vfp32)(size | (vu32)(x ^ code) << (32 - width));
}

INLINE vu32 narrow_small(vfp32 x, int width, int fraction, int bias, int largest) {
    int dropped = 23 - fraction, anchor = (151 - bias - fraction) << 23;
    vi32 size = (vi32)x & 0x7fffffff, subnormal = (vi32)((vfp32)size + float_of_bits(anchor)) - anchor;
    vi32 normal = (size + ((1 << (dropped - 1)) - 1 - ((127 - bias) << 23)) + (size >> dropped & 1)) >> dropped;
    vi32 code = lesser_i32(SELECT(vi32, vi32, size < (128 - bias) << 23, subnormal, normal), integers(largest));
    return SELECT(vu32, vi32, x != x, integers((1 << (width - 1)) - 1), (vu32)code | (vu32)x >> 31 << (width - 1));
}

#ifndef HAS_FP16
INLINE vfp32 vector_from_fp16(vu16 x) { return widen_small(widen_u16(x), 16, 10, 15, 0x7c00); }
INLINE vu16 vector_to_fp16(vfp32 x) { return narrow_16(narrow_small(x, 16, 10, 15, 0x7c00)); }
#endif
INLINE vfp32 vector_from_fp8e5(vu8 x) { return vector_from_fp16(CONVERT(x, vu16) << 8); }
INLINE vfp32 vector_from_fp8e4nv(vu8 x) {  // as an fp16 it is 256 times too small, subnormal or not
    vi16 code = CONVERT((vi8)x, vi16) << 7 & (int16_t)0xbfff;
    return vector_from_fp16((vu16)(code | ((code & 0x3f80) == 0x3f80))) * 256.0f;
}
INLINE vu8 vector_to_fp8e5(vfp32 x) { return narrow_8(narrow_small(x, 8, 2, 15, 0x7b)); }
INLINE vu8 vector_to_fp8e4nv(vfp32 x) { return narrow_8(narrow_small(x, 8, 3, 7, 0x7e)); }

INLINE vi32 vector_to_i32(vfp32 x) {
    vi32 inside = CONVERT(greater_fp32(choose(x < 0x1p31f, x, floats(0)), floats(-0x1p31f)), vi32);
    return inside | ((x >= 0x1p31f) & 0x7fffffff);
}

// Division by one number, as a product with its rounded-up reciprocal: exact for dividends up to 2**31 in size.
typedef struct { uint32_t factor; int32_t shift, sign; } Reciprocal;

INLINE Reciprocal reciprocal_of(int32_t divisor) {
    uint32_t size = divisor < 0 ? -(uint32_t)divisor : divisor;
    int shift = size > 1 ? 31 - __builtin_clz(size - 1) : -1;
    return (Reciprocal){size > 1 ? ((1ULL << (32 + shift)) + size - 1) / size : size, shift, divisor >> 31};
}

INLINE vi32 quot_by(vi32 a, Reciprocal by) {
    vi32 negative = a >> 31, sign = negative ^ by.sign;
    vu32 size = (vu32)((a ^ negative) - negative);
    size = by.shift < 0 ? size & -by.factor : high_products(size, SPLAT(vu32, by.factor)) >> by.shift;
    return ((vi32)size ^ sign) - sign;
}

// A double holds the quotient of two 32-bit integers closely enough to truncate it exactly.
INLINE vi32 quot_i32(vi32 a, vi32 b) {
    vi32 special = (b == 0) | (b == -1), divisor = SELECT(vi32, vi32, special, integers(1), b);
    return SELECT(vi32, vi32, special, (vu32)a * (vu32)b, CONVERT(CONVERT(a, vfp64) / CONVERT(divisor, vfp64), vi32));
}
INLINE vi32 what_is_left(vi32 a, vi32 b, vi32 quotient) { return (vi32)((vu32)a - (vu32)quotient * (vu32)b) & (b != 0); }

#if IS_WIDE
#define FITS_31_BITS(x) ({ union { vu64 whole; half_vu64 half[2]; } t_ = {(vu64)(x)}; ALL((vi32)((t_.half[0] | t_.half[1]) >> 31) == 0); })
#else
#define FITS_31_BITS(x) (!ANY(CONVERT((vu64)(x) >> 32, vi32) != 0 | CONVERT(x, vi32) < 0))
#endif
