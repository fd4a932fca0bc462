// The gamma and Bessel functions, which few kernels need. It is read after functions.h, once for each REAL.
#define N(name) JOIN(name##_, REAL)
#define V JOIN(v, REAL)
#define I JOIN(vi, REAL_BITS)
#define U JOIN(vu, REAL_BITS)
#define K(x) N(all)(x)
#if REAL_BITS == 32
#define S float
#define BY_WIDTH(single, twice) single
#define LGAMMA_NEAR_2 0.42278433, 0.32246703, -0.06735326, 0.02058124, -0.0073664216, 0.0028819656, -0.0013125624, \
    0.0005631592
#define J0_NEAR 0.045829665, 0.9303012, -0.64846927, -0.80808824, 1.0383794, -0.5074713, 0.14598905, -0.028465195, \
    0.004057638, -0.00045105792, 3.891361e-05
#define J1_NEAR -0.058143824, 0.08105866, 0.15151647, -0.25959486, 0.15858524, -0.054745913, 0.012452697, -0.0020287763, \
    0.0002541919, -2.4346124e-05
#define Y0_NEAR -0.38225067, -0.82843584, 1.6470965, 0.14412516, -1.0775477, 0.6721835, -0.21895786, 0.04635231, \
    -0.0070248516, 0.0008208713, -7.368394e-05
#define Y1_NEAR 0.070759855, -0.24337743, 0.02336757, 0.23507205, -0.19639839, 0.078548156, -0.019628773, 0.003421832, \
    -0.00044378103, 4.533194e-05, -3.6372915e-06
#define COSINES_0 1.0, -0.0010985748, 2.7079548e-05, -1.6520737e-06
#define SINES_0 -0.12499984, 0.0011415688, -4.7406247e-05
#define COSINES_1 1.0, 0.0018309883, -3.4859262e-05, 1.9740214e-06
#define SINES_1 0.37499982, -0.0015988695, 5.8434467e-05
#define STIRLING 0.083333336, -4.340154e-05, 1.9043816e-07
#else
#define S double
#define BY_WIDTH(single, twice) twice
#define LGAMMA_NEAR_2 0.42278433509846713, 0.3224670334241132, -0.06735230105319563, 0.02058080842778338, \
    -0.007385551028935545, 0.002890510330865901, -0.0011927539009983087, 0.0005096695196526673, -0.00022315497746292723, \
    9.945761692157133e-05, -4.4923727564247656e-05, 2.050601970174762e-05, -9.45628851510172e-06, 4.3828545383846665e-06, \
    -1.9743106888421067e-06, 9.242852225162277e-07, -5.811277768921246e-07, 2.7475390051909663e-07
#define J0_NEAR 0.045829664859813754, 0.9303012472958572, -0.6484692830871821, -0.8080888076696872, 1.0383794611436883, \
    -0.507468045847101, 0.14598884856785535, -0.028472718610877044, 0.00405807898810883, -0.0004435459224433769, \
    3.8473200057927604e-05, -2.717749207626176e-06, 1.595584886623164e-07, -7.91533375368561e-09, 3.3794624520643e-10, \
    -1.2430166156640003e-11
#define J1_NEAR -0.05814382795599107, 0.08105866038589796, 0.15151665143806636, -0.2595948652859303, \
    0.15858376432721838, -0.05474581821284725, 0.012456814392263375, -0.0020290394945704573, 0.00024949458135972767, \
    -2.404574866003479e-05, 1.8684526037182737e-06, -1.196708182234105e-07, 6.43119017895857e-09, -2.943016833829492e-10, \
    1.1658971884036515e-11, -4.0037632815796753e-13
#define Y0_NEAR -0.38225065445942497, -0.8284358903604587, 1.6470964788745432, 0.14412632369302453, -1.077547733821527, \
    0.6721770783431702, -0.21895747096229637, 0.046367047681363883, -0.007025741054992014, 0.000806158605989114, \
    -7.279542368640505e-05, 5.321318774428052e-06, -3.218450385303195e-07, 1.6390898995460987e-08, -7.165821502826742e-10, \
    2.6920542955933077e-11
#define Y1_NEAR 0.07075985882118005, -0.24337743079193114, 0.02336757172099348, 0.23507209206669755, \
    -0.19639839859930203, 0.07854786922242538, -0.01962875683311711, 0.0034224907399185273, -0.00044381734344201836, \
    4.4674330127252e-05, -3.6010000225850992e-06, 2.3804930317310604e-07, -1.3153147370992129e-08, 6.169694909376002e-10, \
    -2.4995314348224963e-11, 8.758166378734063e-13
#define COSINES_0 1.0, -0.0010986328124932216, 2.738088336416646e-05, -2.1839132224663715e-06, 3.619758767812361e-07, \
    -1.020564570797483e-07, 4.2546291790572966e-08, -2.220099170349574e-08, 1.1738404575384732e-08, -5.095567444423025e-09, \
    1.4750393967466458e-09, -2.0391504603291065e-10
#define SINES_0 -0.1249999999999998, 0.00114440917963086, -5.5446286721922284e-05, 6.590703805725098e-06, \
    -1.4526426169610195e-06, 5.100309763429601e-07, -2.5138935008632303e-07, 1.4720055161325787e-07, -8.34850383197435e-08, \
    3.773489343283679e-08, -1.1184786504599909e-08, 1.568888565760958e-09
#define COSINES_1 1.0, 0.0018310546874928113, -3.5203992971025806e-05, 2.5809891297171923e-06, -4.102441117732622e-07, \
    1.1281774072269541e-07, -4.6292540376970764e-08, 2.3923017346240325e-08, -1.2580302532198723e-08, 5.444932988370198e-09, \
    -1.5735706702738963e-09, 2.1732281186744534e-10
#define SINES_1 0.3749999999999998, -0.0016021728515025649, 6.776768422389128e-05, -7.604663376505256e-06, \
    1.6235747565820837e-06, -5.587360808416015e-07, 2.718348629873536e-07, -1.5791505604237622e-07, 8.916395714788661e-08, \
    -4.020335738019531e-08, 1.1899879663888225e-08, -1.667789879556041e-09
#define STIRLING 0.0833333333333333, -4.3402777775097564e-05, 1.9376236937227177e-07, -2.2705177123270845e-09, \
    4.9905982685514306e-11, -1.5391041017691718e-12
#endif

#define PI (2 * HALF_PI)
BY_LIBRARY(lgamma, x[l]) BY_LIBRARY(tgamma, x[l])

INLINE V N(nextafter)(V x, V y) {
    V moved = (V)((I)x + (((I)(x < y) ^ (I)(x > 0)) | 1));
    return PICK((I)(x != x) | (I)(y != y), x + y, PICK(x == y, y, PICK(x == 0, N(copysign)((V)((U){0} + 1), y), moved)));
}

// Below 8, gamma(x) is gamma(2 + t) times a factor, or over it below 1.5. This gives the logarithm of the first.
INLINE V N(lgamma_near_2)(V x, V *factor) {
    V n = N(floor)(x + (S)0.5), t = x - n;
    *factor = PICK(n < 1, MAD(x, x, x), PICK(n < 2, x, K(1)));
    UNROLLED for (int k = 2; k < 8; k++) *factor *= PICK(n > (S)k, t + (S)k, K(1));
    return t * POLYNOMIAL(t, LGAMMA_NEAR_2);
}
INLINE V N(stirling)(V x) { return POLYNOMIAL(64 / (x * x), STIRLING) / x; }
INLINE V N(sin_pi)(V x) {
    V sine, cosine, n = N(rint)(x + x);
    N(quarter_turns)(MAD(n, K(-0.5), x) * (S)PI, &sine, &cosine);
    return N(turned)((U)(n + WHOLE), sine, cosine);
}

// A negative x is reflected. Next to the zeros that it has there, the two terms cancel.
INLINE V N(lgamma)(V x) {
    V size = N(abs)(x), factor, near = N(lgamma_near_2)(size, &factor), ln = N(log)(PICK(size < 8, factor, size));
    V far = MAD(size - (S)0.5, ln - 1, N(stirling)(size) + (S)0.4189385332046727);
    V result = PICK(size < 8, near + PICK(size + (S)0.5 < 2, -ln, ln), far);
    I rare = (I)(size == (S)INF);
    if (ANY(CONVERT((I)(x < 0), vi32))) {
        V reflected = -N(log)(N(abs)(size * N(sin_pi)(size)) * (S)(1 / PI)) - result;
        rare |= (I)(x < 0) & ((I)(N(abs)(reflected) < MAD(N(abs)(result), K(0.3), K(0.3))) | (I)(size < (S)0x1p-40) | (I)(size > (S)0x1p20));
        result = PICK(x < 0, reflected, result);
    }
    return N(unless_lgamma)(rare, result, x, x);
}

INLINE V N(tgamma)(V x) {
    V size = N(abs)(x), factor, near = N(lgamma_near_2)(size, &factor);
    V power = N(exp_of_sum)(PICK(size < 8, near, -size), K(0)), root = N(pow)(size, MAD(size, K(0.5), K(-0.25)));
    V far = root * power * (1 + N(small_expm1)(N(stirling)(size))) * (S)2.5066282746310002 * root;
    V result = PICK(size < 8, PICK(size + (S)0.5 < 2, power / factor, power * factor), far);
    I rare = (I)(size > BY_WIDTH(33, 168)) | ((I)(x <= 0) & ((I)(N(rint)(x) == x) | (I)(size < (S)0x1p-40)));
    return N(unless_tgamma)(rare, PICK(x < 0, -(S)PI / (size * N(sin_pi)(size) * result), result), x, x);
}

// Past 8, each Bessel function is a wave whose phase lags x by an odd number of eighths of a turn.
INLINE V N(wave)(V x, int order, int is_y) {
    V v = 64 / (x * x), p = order ? POLYNOMIAL(v, COSINES_1) : POLYNOMIAL(v, COSINES_0);
    V q = (order ? POLYNOMIAL(v, SINES_1) : POLYNOMIAL(v, SINES_0)) / x, sine = N(sin)(x), cosine = N(cos)(x);
    V lagging[] = {cosine - sine, cosine + sine, sine - cosine, -sine - cosine};
    V sum = MAD(p, lagging[1 + order + is_y], q * lagging[order + is_y]);
    return PICK(x == (S)INF, K(0), sum * (S)0.5641895835477563 / N(sqrt)(x));
}
#define NEAR(x, ...) POLYNOMIAL(MAD((x) * (x), K(1. / 32), K(-1)), __VA_ARGS__)
#define NEAR_OR_FAR(size, near, order, is_y) (ANY(CONVERT((I)(size > 8), vi32)) ? PICK(size > 8, N(wave)(size, order, is_y), near) : near)
INLINE V N(j0)(V x) {
    V size = N(abs)(x), near = NEAR(x, J0_NEAR);
    return NEAR_OR_FAR(size, near, 0, 0);
}
INLINE V N(j1)(V x) {
    V size = N(abs)(x), near = size * NEAR(x, J1_NEAR);
    return (V)((U)NEAR_OR_FAR(size, near, 1, 0) ^ ((U)x & SIGN));
}
INLINE V N(y0)(V x) {
    V near = MAD(N(log)(x) * (S)(2 / PI), NEAR(x, J0_NEAR), NEAR(x, Y0_NEAR));
    return NEAR_OR_FAR(x, near, 0, 1);
}
INLINE V N(y1)(V x) {
    V near = x * MAD(N(log)(x) * (S)(2 / PI), NEAR(x, J1_NEAR), NEAR(x, Y1_NEAR)) - (S)(2 / PI) / x;
    near = PICK(x == 0, K(-INF), near);
    return NEAR_OR_FAR(x, near, 1, 1);
}

#undef N
#undef V
#undef S
#undef I
#undef U
#undef K
#undef BY_WIDTH
#undef REAL
#undef REAL_BITS
#undef LGAMMA_NEAR_2
#undef J0_NEAR
#undef J1_NEAR
#undef Y0_NEAR
#undef Y1_NEAR
#undef COSINES_0
#undef SINES_0
#undef COSINES_1
#undef SINES_1
#undef STIRLING
