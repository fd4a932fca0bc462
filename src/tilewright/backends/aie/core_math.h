// Float functions for a core, which has no maths library. Each is within a few units in the last place.
#define CORE_NAN float_of_bits(0x7fc00000)
#define CORE_INFINITY float_of_bits(0x7f800000)

HELPER float core_floor(float x) {
    if (!(x > -8388608.0f && x < 8388608.0f)) return x;
    float whole = (float)(int32_t)x;
    return whole > x ? whole - 1 : whole;
}

HELPER float core_ceil(float x) { return -core_floor(-x); }

// 2**n * e**r, for |r| <= ln(2) / 2. Two factors reach the subnormals and the infinity.
HELPER float core_scaled_exp(int32_t n, float r) {
    float series = 1;
    for (int k = 7; k > 0; k--) series = 1 + series * r * (1.0f / k);
    return series * float_of_bits((uint32_t)(127 + n / 2) << 23) * float_of_bits((uint32_t)(127 + n - n / 2) << 23);
}

HELPER float core_exp(float x) {
    if (!(x > -110 && x < 90)) return x < 0 ? 0 : x * CORE_INFINITY;
    float n = core_floor(x * 1.44269504f + 0.5f);
    return core_scaled_exp((int32_t)n, x - n * 0.693359375f + n * 2.12194440e-4f);
}

HELPER float core_exp2(float x) {
    if (!(x > -160 && x < 130)) return x < 0 ? 0 : x * CORE_INFINITY;
    float n = core_floor(x + 0.5f);
    return core_scaled_exp((int32_t)n, (x - n) * 0.693147181f);
}

// Writes x as 2**n * m with m near 1, and gives n * of_two + ln(m) * of_e.
HELPER float core_logarithm(float x, float of_two, float of_e) {
    if (!(x > 0 && x < CORE_INFINITY)) return x == 0 ? -CORE_INFINITY : x < 0 ? CORE_NAN : x;
    int32_t lifted = x < 1e-30f ? 32 : 0;
    uint32_t bits = bits_of_float(lifted ? x * 4294967296.0f : x);
    int32_t n = (int32_t)(bits - 0x3f3504f3) >> 23;
    float m = float_of_bits(bits - ((uint32_t)n << 23)), s = (m - 1) / (m + 1), series = 0;
    for (int k = 9; k > 0; k -= 2) series = series * s * s + 2.0f / k;
    return (float)(n - lifted) * of_two + series * s * of_e;
}

HELPER float core_log(float x) { return core_logarithm(x, 0.693147181f, 1); }
HELPER float core_log2(float x) { return core_logarithm(x, 1, 1.44269504f); }

// Correctly rounded, as `sqrt_rn` asks: the root of the significand is found a bit at a time.
HELPER float core_sqrt(float x) {
    if (!(x > 0 && x < CORE_INFINITY)) return x < 0 ? CORE_NAN : x;
    bool tiny = x < 1e-30f;
    uint32_t bits = bits_of_float(tiny ? x * 4294967296.0f : x), exponent = (bits >> 23) + 127, root = 0;
    uint64_t square = (uint64_t)((bits & 0x7fffff) | 0x800000) << (23 + exponent % 2);
    for (uint32_t bit = 1 << 23; bit; bit >>= 1)
        if ((uint64_t)(root | bit) * (root | bit) <= square) root |= bit;
    root += square - (uint64_t)root * root > root;
    return float_of_bits(((exponent / 2 - 1 - 16 * tiny) << 23) + root);
}

HELPER float core_rsqrt(float x) { return 1 / core_sqrt(x); }

HELPER float core_tanh(float x) {
    float z = x * x;
    if (z < 0.25f) return x / (1 + z / (3 + z / (5 + z / (7 + z / 9))));  // its continued fraction
    return 1 - 2 / (core_exp(2 * x) + 1);
}
