// Scalar conversions for generated C and C++. A narrow float is held as its raw bits.
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline, artificial, unused))
#define HELPER static inline __attribute__((unused))

INLINE uint32_t bits_of_float(float x) { uint32_t b; __builtin_memcpy(&b, &x, 4); return b; }
INLINE uint64_t bits_of_double(double x) { uint64_t b; __builtin_memcpy(&b, &x, 8); return b; }
INLINE float float_of_bits(uint32_t b) { float x; __builtin_memcpy(&x, &b, 4); return x; }
INLINE double double_of_bits(uint64_t b) { double x; __builtin_memcpy(&x, &b, 8); return x; }

HELPER uint64_t high_product(uint64_t a, uint64_t b) {
    uint64_t low = (a & 0xffffffff) * (b & 0xffffffff), left = (a >> 32) * (b & 0xffffffff);
    uint64_t middle = (a & 0xffffffff) * (b >> 32) + (low >> 32) + (left & 0xffffffff);
    return (a >> 32) * (b >> 32) + (left >> 32) + (middle >> 32);
}

// The magnitude of a small float with `fraction` mantissa bits, for codes that are neither inf nor NaN.
INLINE float widen_magnitude(uint32_t code, int fraction, int bias) {
    if (code >> fraction) return float_of_bits((code << (23 - fraction)) + ((uint32_t)(127 - bias) << 23));
    return (float)code * float_of_bits((uint32_t)(128 - bias - fraction) << 23);
}

// Rounds to nearest even. The result exceeds the largest code where the magnitude overflows.
INLINE uint32_t narrow_magnitude(uint32_t bits, int fraction, int bias) {
    if (bits < (uint32_t)(128 - bias) << 23) {  // adding a power of two lines the subnormal's bits up
        uint32_t anchor = (uint32_t)(151 - bias - fraction) << 23;
        return bits_of_float(float_of_bits(bits) + float_of_bits(anchor)) - anchor;
    }
    int dropped = 23 - fraction;
    return (bits - ((uint32_t)(127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

INLINE float with_sign(float magnitude, uint32_t negative) {
    return float_of_bits(bits_of_float(magnitude) | negative << 31);
}

INLINE float from_bf16(uint16_t x) { return float_of_bits((uint32_t)x << 16); }

HELPER float from_fp16(uint16_t x) {
    uint32_t code = x & 0x7fff;
    return with_sign(code >= 0x7c00 ? float_of_bits(0x7f800000 | code << 13) : widen_magnitude(code, 10, 15), x >> 15);
}

HELPER float from_fp8e5(uint8_t x) { return from_fp16((uint16_t)(x << 8)); }

HELPER float from_fp8e4nv(uint8_t x) {
    return with_sign((x & 0x7f) == 0x7f ? __builtin_nanf("") : widen_magnitude(x & 0x7f, 3, 7), x >> 7);
}

INLINE uint16_t to_bf16(float x) {
    uint32_t bits = bits_of_float(x);
    return (uint16_t)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE uint32_t narrow(float x, int width, int fraction, int bias, uint32_t largest) {
    uint32_t bits = bits_of_float(x), code = narrow_magnitude(bits & 0x7fffffff, fraction, bias);
    if (x != x) return (1u << (width - 1)) - 1;
    return (bits >> 31) << (width - 1) | (code < largest ? code : largest);
}

// fp16 overflows to infinity; the 8-bit types saturate.
HELPER uint16_t to_fp16(float x) { return (uint16_t)narrow(x, 16, 10, 15, 0x7c00); }
HELPER uint8_t to_fp8e5(float x) { return (uint8_t)narrow(x, 8, 2, 15, 0x7b); }
HELPER uint8_t to_fp8e4nv(float x) { return (uint8_t)narrow(x, 8, 3, 7, 0x7e); }
