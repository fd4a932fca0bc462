// Bitonic networks on signed keys of KEY_BITS, largest first: this header may be read once for each width.
// A row is a power of two of whole registers.
#define N(name) JOIN(name##_, KEY_BITS)
#define KEY JOIN(JOIN(int, KEY_BITS), _t)
#define KEYS N(keys)
#define EACH_KEY(f, d) JOIN(EACH_OF_, LANES)(f, d, 0)
#define PARTNERS(x, distance) SHUFFLE(KEYS, x, x, EACH_KEY(FLIP_BIT, (distance) % LANES))
#define OF_SECOND_IF_SET(lane, bit) ((lane) + ((lane) & (bit) ? LANES : 0))
#if KEY_BITS == 32
#define ABOVE(a, b) ((a) > (b))
#else
#define ABOVE(a, b) COMPARE_64(vi64, a, >, b)
#endif
VECTOR(KEYS, KEY, LANES);

INLINE void N(order)(KEYS *high, KEYS *low) {
    KEYS a = *high, b = *low;
#if defined(USE_AVX512) && KEY_BITS == 64
    *high = BINARY(KEYS, "vpmaxsq", a, b), *low = BINARY(KEYS, "vpminsq", a, b);
#elif REGISTER_BYTES > 16 && KEY_BITS == 32
    *high = BINARY(KEYS, "vpmaxsd", a, b), *low = BINARY(KEYS, "vpminsd", a, b);
#else
    KEYS difference = (a ^ b) & (a < b);
    *high = a ^ difference, *low = b ^ difference;
#endif
}

// Orders each lane with the one whose number differs in the bits `flipped`, of which `bit` is the highest.
#define STAGE(x, flipped, bit) if (bit < LANES) { \
        KEYS low_ = PARTNERS(x, flipped); \
        N(order)(&x, &low_); \
        x = SHUFFLE(KEYS, x, low_, EACH_KEY(OF_SECOND_IF_SET, bit)); \
    }

INLINE KEYS N(merge_lanes)(KEYS x) {
    STAGE(x, 8, 8) STAGE(x, 4, 4) STAGE(x, 2, 2) STAGE(x, 1, 1)
    return x;
}

INLINE KEYS N(sort_lanes)(KEYS x) {
    STAGE(x, 1, 1)
    if (LANES > 2) { STAGE(x, 3, 2) STAGE(x, 1, 1) }
    if (LANES > 4) { STAGE(x, 7, 4) STAGE(x, 2, 2) STAGE(x, 1, 1) }
    if (LANES > 8) { STAGE(x, 15, 8) STAGE(x, 4, 4) STAGE(x, 2, 2) STAGE(x, 1, 1) }
    return x;
}

// Sorts keys that first rise and then fall, or the reverse.
INLINE void N(merge)(KEYS *row, int64_t count) {
    for (int64_t gap = count / 2; gap; gap /= 2)
        for (int64_t pair = 0; pair < count / 2; pair++) {
            KEYS *first = row + pair + (pair & -gap);
            N(order)(first, first + gap);
        }
    for (int64_t k = 0; k < count; k++) row[k] = N(merge_lanes)(row[k]);
}

OUTLINED void N(sort)(KEYS *row, int64_t count) {
    for (int64_t k = 0; k < count; k++) row[k] = N(sort_lanes)(row[k]);
    for (int64_t half = 1; half < count; half *= 2)
        for (KEYS *block = row; block < row + count; block += 2 * half) {
            for (int64_t k = 0; k < half; k++) {
                KEYS *mirror = block + 2 * half - 1 - k, low = PARTNERS(*mirror, LANES - 1);
                N(order)(block + k, &low);
                *mirror = PARTNERS(low, LANES - 1);
            }
            N(merge)(block, half), N(merge)(block + half, half);
        }
}

// Leaves the `wanted` largest keys, sorted, in the first `kept` registers of the row, a power of two.
// `kept` more registers past the row's end are scratch.
OUTLINED void N(select)(KEYS *row, int64_t count, int64_t kept, int64_t wanted) {
    if (count >= 8 * kept) {
        // The greatest keys of `kept * LANES` groups show a bar that `wanted` keys reach. Few others will.
        KEYS *greatest = row + count;
        for (int64_t k = 0; k < kept; k++) {
            KEYS high = row[k];
            for (int64_t j = k + kept; j < count; j += kept) {
                KEYS low = row[j];
                N(order)(&high, &low);
            }
            greatest[k] = high;
        }
        N(sort)(greatest, kept);
        KEY *keys = (KEY *)row, bar = ((KEY *)greatest)[wanted - 1];
        int64_t found = 0;
        for (int64_t j = 0; j < count * LANES; j += W) {
            vi32 is_above = ABOVE(LOAD(JOIN(vi, KEY_BITS), keys + j), SPLAT(JOIN(vi, KEY_BITS), bar));
            EACH_ACTIVE(l, is_above) keys[found++] = keys[j + l];
        }
        count = found > kept * LANES ? (found + kept * LANES - 1) / (kept * LANES) * kept : kept;
        while (found < count * LANES) keys[found++] = bar;
    }
    N(sort)(row, kept);
    for (KEYS *block = row + kept; block < row + count; block += kept) {
        N(sort)(block, kept);
        for (int64_t k = 0; k < kept; k++) {
            KEYS low = PARTNERS(block[kept - 1 - k], LANES - 1);
            N(order)(row + k, &low);
        }
        N(merge)(row, kept);
    }
}

#undef N
#undef KEY_BITS
#undef LANES
#undef ABOVE
