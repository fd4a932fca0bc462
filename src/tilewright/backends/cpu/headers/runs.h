// Each `run_` function shortens a run until something holds all along it. x gains `step` from lane to lane.

// x may move by `room`.
INLINE int64_t run_within(int64_t length, uint64_t room, int64_t step) {
    uint64_t size = step < 0 ? -(uint64_t)step : step, more = size > 1 ? room / size : room;
    return step && more < (uint64_t)length - 1 ? more + 1 : length;
}

INLINE int64_t run_without_wrap(int64_t length, int64_t x, int64_t step, int64_t highest) {
    return run_within(length, step > 0 ? (uint64_t)highest - x : (uint64_t)x + highest + 1, step);
}

INLINE int64_t run_of_shift(int64_t length, int64_t x, int64_t step, int64_t divisor) {
    return run_within(length, (step > 0 ? ~x : x) & (divisor - 1), step);
}

// `rest` is x % divisor, which has x's sign.
INLINE int64_t run_of_quotient(int64_t length, int64_t x, int64_t step, int64_t divisor, int64_t rest) {
    int64_t room = step > 0 ? (x < 0 ? 0 : divisor - 1) - rest : (x > 0 ? 0 : divisor - 1) + rest;
    return divisor > 0 ? run_within(length, room, step) : 1;
}

// A counter goes from period to period only while x is natural. Otherwise its run ends with the quotient's.
INLINE int64_t run_of_counter(int64_t length, int64_t x, int64_t divisor, int64_t rest) {
    return UNLIKELY(x < 0 || divisor <= 0) ? run_of_quotient(length, x, 1, divisor, rest) : length;
}
INLINE int64_t run_of_period(int64_t length, int64_t period, int64_t rest) {
    uint64_t left = (uint64_t)period - rest;
    return left - 1 < (uint64_t)length ? left : length;
}

// `x < y` stays true, or false.
INLINE int64_t run_of_order(int64_t length, int64_t x, int64_t step, int64_t y, int64_t other_step) {
    int64_t gain;
    if (__builtin_sub_overflow(step, other_step, &gain)) return 1;
    if (x < y) return gain > 0 ? run_within(length, (uint64_t)y - x - 1, gain) : length;
    return gain < 0 ? run_within(length, (uint64_t)x - y, gain) : length;
}

// `count` lanes that lie `step` bytes apart.
#define EVERY_OTHER(lane, unused) (2 * (lane) + (2 * (lane) >= W))
#define STRIDED(type, bits, from, step, count) ({ \
    const lane##bits *from_ = (const lane##bits *)(from); \
    vu##bits found_ = {0}; \
    if ((count) == W && (step) == bits / 4) \
        found_ = SHUFFLE(vi##bits, LOAD(vu##bits, from_), LOAD(vu##bits, from_ + W - 1), EACH_LANE(EVERY_OTHER, 0)); \
    else if ((step) == bits / 4) \
        found_ = SHUFFLE(vi##bits, load_where_##bits(from_, first_lanes(2 * (count) - 1), found_), \
                     load_where_##bits(from_ + W - 1, first_lanes(2 * (count) - W), found_), EACH_LANE(EVERY_OTHER, 0)); \
    else if ((step) == -bits / 8) \
        found_ = (count) == W ? LOAD(vu##bits, from_ - (W - 1)) : load_where_##bits(from_ - (W - 1), ~first_lanes(W - (count)), found_), \
        found_ = EXCHANGE(vi##bits, found_, W - 1); \
    else \
        strided_##bits(&found_, from_, step, count); \
    (type)found_; })
#define STRIDED_WHERE(type, bits, from, step, mask, other) ({ \
    const char *start_ = (const char *)(from); \
    lane##bits some_[W]; \
    vi32 some_active_ = (mask); \
    STORE(some_, other); \
    if ((uint64_t)(step) + 4096 < 8192) \
        gather_##bits(some_, start_, LANE_NUMBERS * (int32_t)((step) / (bits / 8)), some_active_, (vu##bits)(other), W, (step) == bits / 4); \
    else \
        EACH_ACTIVE(l, some_active_) some_[l] = *(const lane##bits *)(start_ + l * (int64_t)(step)); \
    LOAD(type, some_); })
#define STRIDED_BY_LANE(bits) \
    INLINE void strided_##bits(void *to, const void *from, int64_t step, int count) { \
        lane##bits lanes[W]; \
        UNROLLED for (int l = 0; l < W; l++) lanes[l] = l < count ? *(const lane##bits *)((const char *)from + l * step) : 0; \
        STORE(to, LOAD(vu##bits, lanes)); \
    }
STRIDED_BY_LANE(8) STRIDED_BY_LANE(16) STRIDED_BY_LANE(32) STRIDED_BY_LANE(64)

// Both ends are included. Doubles cannot overflow, and are exact up to 2**53.
typedef struct { double low, high; } Span;

INLINE Span just(double x) { return (Span){x, x}; }
INLINE Span span_of_both(Span a, Span b) { return (Span){a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high}; }
INLINE Span span_add(Span a, Span b) { return (Span){a.low + b.low, a.high + b.high}; }
INLINE Span span_sub(Span a, Span b) { return (Span){a.low - b.high, a.high - b.low}; }
INLINE Span span_mul(Span a, Span b) {
    Span by_low = span_of_both(just(a.low * b.low), just(a.high * b.low));
    return b.low == b.high ? by_low : span_of_both(by_low, span_of_both(just(a.low * b.high), just(a.high * b.high)));
}
INLINE Span span_quot(Span a, Span b) {
    if (b.low <= 0 || b.low != b.high) return (Span){-0x1p64, 0x1p64};
    return (Span){__builtin_trunc(a.low / b.low), __builtin_trunc(a.high / b.low)};
}
INLINE Span span_rem(Span a, Span b) { return b.low <= 0 ? (Span){-0x1p64, 0x1p64} : (Span){a.low < 0 ? 1 - b.high : 0, b.high - 1}; }

// `whole` is all that a value can be, and stands in for a span that has wrapped or is not exact.
INLINE Span span_within(Span a, Span whole) {
    return a.low >= (whole.low > -0x1p52 ? whole.low : -0x1p52) && a.high <= (whole.high < 0x1p52 ? whole.high : 0x1p52) ? a : whole;
}
INLINE int64_t as_address(double end) { return end < 0 ? 0 : end < 0x1p61 ? end : 0x1p61; }
