// Mathematical functions of vectors of REAL, which is fp32 or fp64: this header may be read once for each.
// The polynomials interpolate at Chebyshev's nodes. docs/targets.md states the errors.
#define N(name) JOIN(name##_, REAL)
#define V JOIN(v, REAL)
#if REAL_BITS == 32
#define S float
#define I vi32
#define U vu32
#define BY_WIDTH(single, twice) single
#define EXP_TAIL 0.5, 0.16666667, 0.041666467, 0.0083333105, 0.0013933647, 0.00019890988
#define LOG_TAIL 0.6666667, 0.40000123, 0.28550816, 0.23330574
#define SIN_TAIL -0.16666667, 0.008333331, -0.0001983979, 2.7213694e-06
#define COS_TAIL -0.5, 0.041666646, -0.0013887264, 2.4424018e-05
#define ATAN_TAIL -0.3333333, 0.1999974, -0.14278568, 0.110337645, -0.0865688, 0.06250169, -0.03587154, 0.013507771, -0.0023869972
#define ASIN_TAIL 0.16666673, 0.07498855, 0.04500138, 0.026554542, 0.038085025
#define ERFC_FLAT 1.232995, -0.13962108, 0.015387137, 0.06809569, -0.10113658, 0.093733944, -0.06587418, 0.0372299, \
    -0.017114382, 0.004806003, -1.2681212e-05
#else
#define S double
#define I vi64
#define U vu64
#define BY_WIDTH(single, twice) twice
#define EXP_TAIL 0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.001388888888888375, 0.00019841269874815834, \
    2.480158732554432e-05, 2.7557255406285044e-06, 2.7557273647451087e-07, 2.5105214474751413e-08, 2.091468516141809e-09
#define LOG_TAIL 0.6666666666666666, 0.4000000000000088, 0.28571428570803253, 0.22222222391794727, 0.18181795631498243, \
    0.15386240172447838, 0.13268760562036716, 0.13086757666952167
#define SIN_TAIL -0.16666666666666666, 0.00833333333333333, -0.00019841269841261482, 2.7557319216716224e-06, \
    -2.5052105374112217e-08, 1.6058403318303739e-10, -7.579557331172997e-13
#define COS_TAIL -0.5, 0.04166666666666661, -0.001388888888887469, 2.4801587289238642e-05, -2.7557314108552585e-07, \
    2.0875668834409177e-09, -1.1355872615330218e-11
#define ATAN_TAIL -0.3333333333333333, 0.19999999999999554, -0.14285714285648404, 0.11111111107234799, -0.09090908969557403, \
    0.07692305354678655, -0.06666636435777692, 0.05882074956371294, -0.05261265735709454, 0.04752086773576656, \
    -0.0430811965533047, 0.0387264021404263, -0.03375013200161969, 0.02756794229734462, -0.020238706986393445, \
    0.012756172907694234, -0.006575683344151654, 0.0026229778919060662, -0.0007518472526973742, 0.00013687248531481052, \
    -1.1832505417555524e-05
#define ASIN_TAIL 0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247, 0.02237217294214989, \
    0.017352392720869973, 0.013971212973552935, 0.0114791774151849, 0.010322814350185814, 0.005457506718640216, \
    0.0174008794426944, -0.01485188707124778, 0.02875785136742195
#define ERFC_FLAT 1.2329951186255526, -0.13962111684056253, 0.015379652102619558, 0.06809705425469323, \
    -0.10103906603629459, 0.09373283499833023, -0.0663303658124095, 0.03716751553777026, -0.01619773405599449, \
    0.005031969975753176, -0.0007577732973669146, -0.00019925668432389153, 0.00015062169704678355, -2.439924428312988e-05, \
    -1.1222046316669005e-05, 5.709784760966506e-06, 2.937785494344378e-07, -8.25469974487116e-07, 7.471952780500978e-08, \
    1.1005996198640056e-07, -1.7999475459031474e-08, -1.4091982822555762e-08, 1.8684873854735368e-09, 1.2637828580421436e-09
#endif

#define FRACTION BY_WIDTH(23, 52)
#define BIAS BY_WIDTH(127, 1023)
#define SIGN ((U)K(-0.0))
#define INF __builtin_inf()
#define WHOLE BY_WIDTH(0x1.8p23f, 0x1.8p52)  // adding it rounds to an integer, which is left in the low bits
#define LN2 0.6931471805599453
#define LN2_REST BY_WIDTH(-1.9046542e-09, 2.3190468138462996e-17)
#define HALF_PI 1.5707963267948966
#define HALF_PI_REST BY_WIDTH(-4.371139e-08, 6.123233995736766e-17)
#define K(x) N(all)(x)
#define PICK(mask, a, b) N(pick)((I)(mask), a, b)
#define MAD N(multiply_add)
#define FMA N(fma)
#define CLAMP(x, low, high) N(lesser)(K(high), N(greater)(K(low), x))
#define POLYNOMIAL(x, ...) N(horner)(x, (const S[]){__VA_ARGS__}, sizeof((S[]){__VA_ARGS__}) / sizeof(S))

INLINE V N(all)(S x) { return SPLAT(V, x); }
INLINE V N(pick)(I mask, V a, V b) { return (V)((mask & (I)a) | (~mask & (I)b)); }
INLINE V N(horner)(V x, const S *coefficients, int count) {
    V total = K(coefficients[count - 1]);
    UNROLLED for (int k = count - 2; k >= 0; k--) total = MAD(total, x, K(coefficients[k]));
    return total;
}

INLINE V N(abs)(V x) { return (V)((U)x & ~SIGN); }
INLINE V N(copysign)(V x, V y) { return (V)(((U)x & ~SIGN) | ((U)y & SIGN)); }
INLINE V N(max)(V a, V b) { return PICK(b != b, a, N(greater)(a, b)); }
INLINE V N(min)(V a, V b) { return PICK(b != b, a, N(lesser)(a, b)); }
INLINE V N(max_nan)(V a, V b) { return PICK(a != a, a, N(greater)(a, b)); }
INLINE V N(min_nan)(V a, V b) { return PICK(a != a, a, N(lesser)(a, b)); }
INLINE V N(rsqrt)(V x) { return 1 / N(sqrt)(x); }
INLINE V N(round)(V x) { return N(trunc)(x + N(copysign)(K(BY_WIDTH(0.49999997f, 0.49999999999999994)), x)); }

// The lanes that a formula does not cover are the C library's.
#define BY_LIBRARY(function, ...) \
    OUTLINED V N(library_##function)(V result, vi32 lanes, V x, V y) { \
        EACH_ACTIVE(l, lanes) result[l] = BY_WIDTH(__builtin_##function##f, __builtin_##function)(__VA_ARGS__); \
        return result; \
    } \
    INLINE V N(unless_##function)(I rare, V result, V x, V y) { \
        return UNLIKELY(ANY(CONVERT(rare, vi32))) ? N(library_##function)(result, CONVERT(rare, vi32), x, y) : result; \
    }
BY_LIBRARY(sin, x[l]) BY_LIBRARY(cos, x[l]) BY_LIBRARY(tan, x[l]) BY_LIBRARY(fmod, x[l], y[l])

INLINE V N(rem)(V x, V y) {
    V a = N(abs)(x), b = N(abs)(y), times = N(trunc)(a / b), left = FMA(-times, b, a);
    I usual = (I)(times < BY_WIDTH(0x1p22f, 0x1p51)) & (I)(b < (S)INF);
    return N(unless_fmod)(~usual, N(copysign)(PICK(left < 0, left + b, left), x), x, y);
}

// Exponentials: x is n * ln(2) + r. `rounded` is n + WHOLE.

INLINE V N(two_to)(V rounded, int offset) { return (V)(((U)rounded + (BIAS + offset)) << FRACTION); }
INLINE V N(small_expm1)(V r) { return MAD(POLYNOMIAL(r, EXP_TAIL), r * r, r); }
INLINE V N(past_power)(V x, V n) {  // the first part of ln(2) is short, so its product is exact
    return MAD(n, K(BY_WIDTH(2.12194440e-4, -1.9082149292705877e-10)), MAD(n, K(BY_WIDTH(-0.693359375, -0.6931471803691238)), x));
}
INLINE V N(power_times_exp)(V rounded, V r) {  // in two steps, to reach the subnormals
    V n = rounded - WHOLE, half = MAD(n, K(0.5), K(WHOLE));
    return (1 + N(small_expm1)(r)) * N(two_to)(half, 0) * N(two_to)(rounded - (half - WHOLE), 0);
}
INLINE V N(exp_of_sum)(V x, V rest) {
    x = CLAMP(x, BY_WIDTH(-105, -746), BY_WIDTH(89, 710));
    V rounded = MAD(x, K(1 / LN2), K(WHOLE));
    return N(power_times_exp)(rounded, N(past_power)(x, rounded - WHOLE) + rest);
}

#if REAL_BITS == 32
#define ROUNDER (0x1.8p23f + 126)  // leaves the exponent field of 2**(n - 1) in the low bits

// 2**n * e**r for |r| <= ln(2) / 2. Below 2**-125.5 it is 0, as subnormals are slow on many CPUs.
INLINE V scaled_exp(V rounded, V r) {
    // Pairs of terms side by side: a loop of these is bound by their latency.
    V square = r * r, high = MAD(MAD(r, K(0.0165806133f), K(0.0837959498f)), square, MAD(r, K(0.333352745f), K(0.999983013f)));
    return MAD(high, square, MAD(r, K(1.9999994f), K(2))) * (V)((U)rounded << 23);
}

INLINE V exp_fp32(V x) {
    x = CLAMP(x, -87.5f, 89);
    V rounded = MAD(x, K(1 / LN2), K(ROUNDER)), n = rounded - ROUNDER;
#ifdef USE_PORTABLE  // without a fused product, ln(2) must come in two parts
    return scaled_exp(rounded, past_power_fp32(x, n));
#else
    return scaled_exp(rounded, MAD(n, K(-LN2), x));
#endif
}

// Exact for every integer, subnormal results included: kernels build scales with it.
INLINE V exp2_fp32(V x) {
    I subnormal = (x < -125.0f) & (x > -151.0f);
    x = CLAMP(x + PICK(subnormal, K(32), K(0)), -126, 128);
    V rounded = x + ROUNDER;
    return scaled_exp(rounded, (x - (rounded - ROUNDER)) * (S)LN2) * PICK(subnormal, K(0x1p-32f), K(1));
}

INLINE V erf_fp32(V x) {  // a rational function that is best in the largest relative error
    V near = CLAMP(x, -3.92f, 3.92f), z = near * near;
    V above = POLYNOMIAL(z, 1.1283791, 0.19041052, 0.05274918, 0.0037657698, 0.0002848824, 2.0500056e-06);
    V ratio = near * above / POLYNOMIAL(z, 1.0, 0.50207967, 0.114110716, 0.014969525, 0.0011625657, 3.8090853e-05);
    return CLAMP(PICK(z > 15.3f, near, ratio), -1, 1);
}
#else
INLINE V exp_fp64(V x) { return exp_of_sum_fp64(x, K(-0.0)); }

INLINE V exp2_fp64(V x) {
    x = CLAMP(x, -1076, 1024);
    V rounded = x + WHOLE;
    return power_times_exp_fp64(rounded, (x - (rounded - WHOLE)) * LN2);
}

INLINE V erf_fp64(V x) {
    V size = lesser_fp64(K(6), abs_fp64(x)), z = size * size;
    V near = POLYNOMIAL(z, 1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
        0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
        1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777681e-08, -7.795898827002135e-10);
    V far = POLYNOMIAL((size - 2) / (size + 2), 0.2553956763105057, -0.4271858474139585, 0.24165819424248763,
        -0.07897858101571269, 0.0037328924016564484, 0.006997461739200575, -0.0008471431229415333,
        -0.0009819771114740715, 4.355265359817883e-05, 0.00017436477257256738, 2.7560352756678313e-05,
        -2.7640727821912852e-05, -1.4166339069117116e-05, 1.8594273874294005e-06, 4.14630218326851e-06,
        -2.2281295763725325e-07);
    return copysign_fp64(PICK(size < 1, size * near, MAD(-far, exp_fp64(-z), K(1))), x);
}
#endif

// A quarter of e**x - 1, which is still finite where sinh and cosh overflow.
INLINE V N(quarter_expm1)(V x) {
    V rounded = MAD(x, K(1 / LN2), K(WHOLE)), power = N(two_to)(rounded, -2);
    return MAD(power, N(small_expm1)(N(past_power)(x, rounded - WHOLE)), power - (S)0.25);
}
#define UNLESS_TINY(x, result) PICK(N(abs)(x) < (S)0x1p-60, x, result)
#define PAST_COSH BY_WIDTH(89.5, 710.6)
INLINE V N(expm1)(V x) { return UNLESS_TINY(x, 4 * N(quarter_expm1)(CLAMP(x, -40, PAST_COSH))); }
INLINE V N(sinh)(V x) {
    V quarter = N(quarter_expm1)(N(lesser)(K(PAST_COSH), N(abs)(x))), half = quarter + quarter;
    return UNLESS_TINY(x, N(copysign)(half + quarter / (half + (S)0.5), x));
}
INLINE V N(cosh)(V x) {
    V half = MAD(N(quarter_expm1)(N(lesser)(K(PAST_COSH), N(abs)(x))), K(2), K(0.5));
    return half + (S)0.25 / half;
}
INLINE V N(tanh)(V x) {
    V quarter = N(quarter_expm1)(N(lesser)(K(40), N(abs)(x + x)));
    return UNLESS_TINY(x, N(copysign)(quarter / (quarter + (S)0.5), x));
}

// Logarithms: x is 2**n * m with m near 1, and ln(m) is 2 * atanh(s) for s = (m - 1) / (m + 1).

INLINE V N(mantissa)(V x, V *n) {
    I subnormal = (I)(x < BY_WIDTH(0x1p-126f, 0x1p-1022));
    U bits = (U)(x * PICK(subnormal, K(1ULL << FRACTION), K(1))), field = (bits + ((U)K(1) - (U)K(0.7071067811865476))) >> FRACTION;
    *n = (V)(field + (U)K(WHOLE)) - PICK(subnormal, K(WHOLE + BIAS + FRACTION), K(WHOLE + BIAS));
    return (V)(bits + (U)K(1) - (field << FRACTION));
}
INLINE V N(log_or_edge)(V x, V usual) { return (V)((I)PICK(x == 0, K(-INF), PICK(x < (S)INF, usual, x)) | (I)(x < 0)); }
INLINE V N(logarithm)(V x, S of_two, S of_two_rest, S of_e) {
    V n, m = N(mantissa)(x, &n), s = (m - 1) / (m + 1), z = s * s, ln = MAD(POLYNOMIAL(z, LOG_TAIL) * z, s, s + s);
    return N(log_or_edge)(x, of_two_rest ? FMA(n, K(of_two), MAD(ln, K(of_e), n * of_two_rest)) : MAD(ln, K(of_e), n * of_two));
}
INLINE V N(log)(V x) { return N(logarithm)(x, LN2, 0, 1); }
INLINE V N(log2)(V x) { return N(logarithm)(x, 1, 0, 1 / LN2); }
INLINE V N(log10)(V x) { return N(logarithm)(x, 0.3010299956639812, BY_WIDTH(-1.4320989e-08, -2.8037281277851704e-18), 0.4342944819032518); }
INLINE V N(log1p)(V x) {
    V sum = 1 + x;
    return UNLESS_TINY(x, N(log)(sum) + PICK((I)(sum > 0) & (I)(sum < (S)0x1p60), (x - (sum - 1)) / sum, K(0)));
}

// Past this size, 1 is lost beside a square.
#define IS_HUGE(x) ((x) > (S)0x1p30)
INLINE V N(asinh)(V x) {
    V size = N(abs)(x), rise = PICK(IS_HUGE(size), size - 1, size + x * x / (1 + N(sqrt)(MAD(x, x, K(1)))));
    return N(copysign)(N(log1p)(rise) + PICK(IS_HUGE(size), K(LN2), K(0)), x);
}
INLINE V N(acosh)(V x) {
    V over = x - 1, rise = PICK(IS_HUGE(x), over, over + N(sqrt)(over * (x + 1)));
    return (V)((I)(N(log1p)(rise) + PICK(IS_HUGE(x), K(LN2), K(0))) | (I)(x < 1));
}
INLINE V N(atanh)(V x) { return N(copysign)((S)0.5 * N(log1p)(2 * N(abs)(x) / (1 - N(abs)(x))), x); }

INLINE V N(hypot)(V x, V y) {
    V larger = N(max)(N(abs)(x), N(abs)(y)), step = K(BY_WIDTH(0x1p80f, 0x1p600));
    V scale = PICK(larger > BY_WIDTH(0x1p50f, 0x1p400), 1 / step, PICK(larger < BY_WIDTH(0x1p-50f, 0x1p-400), step * BY_WIDTH(0x1p20f, 1), K(1)));
    x *= scale, y *= scale;
    return PICK(larger == (S)INF, larger, N(sqrt)(MAD(x, x, y * y)) / scale);
}

// erfc(x) * e**(x * x) * (1 + 2 * x) is nearly flat.
INLINE V N(erfc)(V x) {
    V size = N(lesser)(K(28), N(abs)(x)), square = size * size;
    V flat = POLYNOMIAL((size - 4) / (size + 4), ERFC_FLAT);
    V tail = N(exp_of_sum)(-square, FMA(-size, size, square)) * (flat / MAD(size, K(2), K(1)));
    return PICK(x < 0, 2 - tail, tail);
}

// The logarithm is carried as a sum of two numbers, since the exponent multiplies its error.
INLINE V N(pow)(V x, V y) {
    V size = N(abs)(x), n, m = N(mantissa)(size, &n), below = m + 1, inverse = 1 / below, s = (m - 1) * inverse, z = s * s;
    V s_rest = (FMA(-s, below, m - 1) - s * (m - (below - 1))) * inverse;
    V whole = n * (S)LN2, first = whole + (s + s), tail = MAD(POLYNOMIAL(z, LOG_TAIL) * z, s, MAD(s_rest + s_rest, z, s_rest + s_rest));
    V rest = (((s + s) - (first - whole)) + MAD(n, K(LN2_REST), FMA(n, K(LN2), -whole))) + tail, ln = first + rest;
    V power = y * N(log_or_edge)(size, ln), power_rest = MAD(y, rest - (ln - first), FMA(y, ln, -power));
    V result = N(exp_of_sum)(power, PICK(N(abs)(power) < BY_WIDTH(104, 746), power_rest, K(0)));
    I is_whole = (I)(N(trunc)(y) == y), is_odd = is_whole & (I)(N(trunc)(y * (S)0.5) != y * (S)0.5);
    result = (V)((U)result | ((U)x & SIGN & (U)is_odd) | (U)((I)(x < 0) & (I)(size < (S)INF) & ~is_whole));
    return PICK((I)(y == 0) | (I)(x == 1) | ((I)(size == 1) & (I)(N(abs)(y) == (S)INF)), K(1), PICK(y == 2, x * x, result));
}

// Circular functions: x is n quarter turns and r.

INLINE U N(quarter_turns)(V x, V *sine, V *cosine) {
    V rounded = MAD(x, K(1 / HALF_PI), K(WHOLE)), n = WHOLE - rounded;
    V r = FMA(n, K(BY_WIDTH(-1.7151245e-15, -1.4973849048591698e-33)), FMA(n, K(HALF_PI_REST), FMA(n, K(HALF_PI), x))), z = r * r;
    *sine = UNLESS_TINY(x, MAD(POLYNOMIAL(z, SIN_TAIL) * z, r, r));
    *cosine = MAD(POLYNOMIAL(z, COS_TAIL), z, K(1));
    return (U)rounded;
}
#define IS_FAR(x) ((I)(N(abs)(x) > BY_WIDTH(0x1p20f, 0x1p40)))
INLINE V N(turned)(U turns, V sine, V cosine) { return (V)((U)PICK((turns & 1) == 0, sine, cosine) ^ (turns >> 1 << (REAL_BITS - 1))); }
INLINE V N(sin)(V x) {
    V sine, cosine;
    U turns = N(quarter_turns)(x, &sine, &cosine);
    return N(unless_sin)(IS_FAR(x), N(turned)(turns, sine, cosine), x, x);
}
INLINE V N(cos)(V x) {
    V sine, cosine;
    U turns = N(quarter_turns)(x, &sine, &cosine);
    return N(unless_cos)(IS_FAR(x), N(turned)(turns + 1, sine, cosine), x, x);
}
INLINE V N(tan)(V x) {
    V sine, cosine;
    I is_even = (I)((N(quarter_turns)(x, &sine, &cosine) & 1) == 0);
    return N(unless_tan)(IS_FAR(x), PICK(is_even, sine, -cosine) / PICK(is_even, cosine, sine), x, x);
}

INLINE V N(turns_less)(S quarters, V angle) { return (quarters * (S)HALF_PI_REST - angle) + quarters * (S)HALF_PI; }
INLINE V N(atan2)(V y, V x) {
    V rise = N(abs)(y), run = N(abs)(x);
    I is_steep = (I)(rise > run);
    V slope = PICK(rise == run, PICK(rise == 0, K(0), K(1)), PICK(is_steep, run, rise) / PICK(is_steep, rise, run)), z = slope * slope;
    V angle = MAD(POLYNOMIAL(z, ATAN_TAIL) * z, slope, slope);
    angle = PICK(is_steep, N(turns_less)(1, angle), angle);
    return N(copysign)(PICK((I)x < 0, N(turns_less)(2, angle), angle), y);
}
INLINE V N(atan)(V x) { return N(atan2)(x, K(1)); }

// asin(|x|) up to a half; beyond that, half of acos(|x|).
INLINE V N(arc)(V size) {
    V z = PICK(size > (S)0.5, (1 - size) * (S)0.5, size * size), s = PICK(size > (S)0.5, N(sqrt)(z), size);
    return MAD(POLYNOMIAL(z, ASIN_TAIL) * z, s, s);
}
INLINE V N(asin)(V x) {
    V arc = N(arc)(N(abs)(x));
    return N(copysign)(PICK(N(abs)(x) > (S)0.5, N(turns_less)(1, arc + arc), arc), x);
}
INLINE V N(acos)(V x) {
    V arc = N(arc)(N(abs)(x)), far = PICK(x < 0, N(turns_less)(2, arc + arc), arc + arc);
    return PICK(N(abs)(x) > (S)0.5, far, N(turns_less)(1, N(copysign)(arc, x)));
}

#undef N
#undef V
#undef S
#undef I
#undef U
#undef K
#undef BY_WIDTH
#undef EXP_TAIL
#undef LOG_TAIL
#undef SIN_TAIL
#undef COS_TAIL
#undef ATAN_TAIL
#undef ASIN_TAIL
#undef ERFC_FLAT
#undef REAL
#undef REAL_BITS
