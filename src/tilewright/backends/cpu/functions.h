// Transcendental functions of fp32 vectors, within about 3 units in the last place.
INLINE vfp32 vector_abs(vfp32 x) { return (vfp32)((vi32)x & 0x7fffffff); }
INLINE vfp32 vector_copysign(vfp32 x, vfp32 y) { return (vfp32)((vu32)vector_abs(x) | ((vu32)y & 0x80000000)); }
INLINE vfp32 vector_max(vfp32 a, vfp32 b) { return choose(b != b, a, greater(a, b)); }
INLINE vfp32 vector_min(vfp32 a, vfp32 b) { return choose(b != b, a, lesser(a, b)); }
INLINE vfp32 vector_max_nan(vfp32 a, vfp32 b) { return choose(a != a, a, greater(a, b)); }
INLINE vfp32 vector_min_nan(vfp32 a, vfp32 b) { return choose(a != a, a, lesser(a, b)); }
INLINE vfp32 vector_rsqrt(vfp32 x) { return 1.0f / vector_sqrt(x); }

// Adding this rounds to an integer n, and leaves the exponent field of 2**(n - 1) in the low bits.
#define ROUNDER (0x1.8p23f + 126)

// 2**n * e**r for |r| <= ln(2) / 2. Below 2**-125.5 it is 0, as subnormals are slow on many CPUs.
INLINE vfp32 scaled_exp(vfp32 rounded, vfp32 r) {
    // Pairs of terms side by side: a loop of these is bound by their latency.
    vfp32 square = r * r, high = multiply_add(r, floats(0.0165806133f), floats(0.0837959498f));
    high = multiply_add(high, square, multiply_add(r, floats(0.333352745f), floats(0.999983013f)));
    return multiply_add(high, square, multiply_add(r, floats(1.9999994f), floats(2))) * (vfp32)((vu32)rounded << 23);
}

INLINE vfp32 vector_exp(vfp32 x) {
    x = lesser(floats(89), greater(floats(-87.5f), x));
    vfp32 rounded = multiply_add(x, floats(1.44269504f), floats(ROUNDER)), n = rounded - ROUNDER;
#ifdef USE_PORTABLE  // without a fused product, ln(2) must come in two parts
    return scaled_exp(rounded, x - n * 0.693359375f + n * 2.12194440e-4f);
#else
    return scaled_exp(rounded, multiply_add(n, floats(-0.693147181f), x));
#endif
}

// Exact for every integer, subnormal results included: kernels build scales with it.
INLINE vfp32 vector_exp2(vfp32 x) {
    vi32 subnormal = (x < -125.0f) & (x > -151.0f);
    x = lesser(floats(128), greater(floats(-126), x + choose(subnormal, floats(32), floats(0))));
    vfp32 rounded = x + ROUNDER;
    return scaled_exp(rounded, (x - (rounded - ROUNDER)) * 0.693147181f) * choose(subnormal, floats(0x1p-32f), floats(1));
}

// Writes x as 2**n * m with m near 1, and gives n * of_two + ln(m) * of_e.
INLINE vfp32 logarithm(vfp32 x, float of_two, float of_e) {
    vi32 subnormal = x < 0x1p-126f;
    vu32 bits = (vu32)(x * choose(subnormal, floats(0x1p23f), floats(1)));
    vi32 n = (vi32)(bits - 0x3f3504f3) >> 23;
    vfp32 m = (vfp32)(bits - ((vu32)n << 23)), s = (m - 1.0f) / (m + 1.0f), z = s * s;
    vfp32 series = multiply_add(z, floats(2.0f / 9), floats(2.0f / 7));
    series = multiply_add(multiply_add(series, z, floats(2.0f / 5)), z, floats(2.0f / 3));
    vfp32 result = multiply_add(multiply_add(series * z, s, s + s), floats(of_e), CONVERT(n - (subnormal & 23), vfp32) * of_two);
    result = choose(x == 0.0f, floats(-__builtin_inff()), choose(x < __builtin_inff(), result, x));
    return (vfp32)((vi32)result | (x < 0.0f));
}
INLINE vfp32 vector_log(vfp32 x) { return logarithm(x, 0.693147181f, 1); }
INLINE vfp32 vector_log2(vfp32 x) { return logarithm(x, 1, 1.44269504f); }

INLINE vfp32 vector_tanh(vfp32 x) {
    vfp32 size = vector_abs(x), z = x * x, series = multiply_add(z, floats(-1382.0f / 155925), floats(62.0f / 2835));
    series = multiply_add(multiply_add(multiply_add(series, z, floats(-17.0f / 315)), z, floats(2.0f / 15)), z, floats(-1.0f / 3));
    vfp32 far = 1.0f - 2.0f / (vector_exp(lesser(floats(20), size + size)) + 1.0f);
    return vector_copysign(choose(size < 0.4f, multiply_add(series * z, size, size), far), x);
}
