// Runs of lanes over which a value keeps one step. Each `while_` cuts *count to the lanes for which it holds.

INLINE uint64_t magnitude(int64_t x) { return x < 0 ? -(uint64_t)x : x; }

INLINE void while_within(uint64_t room, uint64_t pace, int64_t *count) {
    if ((unsigned __int128)pace * (*count - 1) > room) *count = (pace == 1 ? room : room / pace) + 1;
}

INLINE void while_unwrapped(int64_t at, int64_t step, int bits, int64_t *count) {
    uint64_t highest = (uint64_t)INT64_MAX >> (64 - bits);
    while_within(step < 0 ? highest + 1 + at : highest - at, magnitude(step), count);
}

// While `a < b` is as it was in the first lane.
INLINE void while_ordered(int64_t a, int64_t step_a, int64_t b, int64_t step_b, int64_t *count) {
    if (a < b && step_a > step_b) while_within((uint64_t)b - a - 1, (uint64_t)step_a - step_b, count);
    if (a >= b && step_a < step_b) while_within((uint64_t)a - b, (uint64_t)step_b - step_a, count);
}

// `period` is lowered to about how long such runs are.
INLINE void while_in_period(uint64_t place, int onwards, uint64_t size, int64_t step, uint64_t *period, int64_t *count) {
    uint64_t pace = magnitude(step);
    if (!pace) return;
    while_within(onwards ? size - 1 - place : place, pace, count);
    uint64_t lanes = pace == 1 ? size : size / pace;
    if (lanes < *period) *period = lanes;
}

INLINE void while_same_quotient(int64_t at, int64_t step, int64_t divisor, uint64_t *period, int64_t *count) {
    uint64_t size = divisor ? magnitude(divisor) : 1;
    while_in_period(magnitude(at) % size, (at < 0) == (step < 0), size, step, period, count);
}

INLINE void while_same_floor(int64_t at, int64_t step, int64_t divisor, uint64_t *period, int64_t *count) {
    while_in_period(at & (divisor - 1), step > 0, divisor, step, period, count);
}

#define EVEN_THEN_ODD(lane, unused) (2 * (lane) + (2 * (lane) >= W))

// Copies `count` elements whose addresses rise by these steps. Neither side is touched beyond them.
#define COPY_VECTORS(bits, vector) { \
        for (int64_t j = 0; j < count - W; j += W) STORE((lane##bits *)to + j, vector); \
        int64_t j = count - W; \
        STORE((lane##bits *)to + j, vector); \
    }
#define COPY_RUN(bits) \
    OUTLINED void copy_uneven_##bits(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count) { \
        const lane##bits *source = (const lane##bits *)from; \
        int64_t size = bits / 8, is_long = count >= W && to_step == size; \
        if (count < W && to_step == size && from_step == size) \
            store_where_##bits(to, first_lanes(count), load_where_##bits(from, first_lanes(count), (vu##bits){0})); \
        else if (is_long && !from_step) { \
            vu##bits all = SPLAT(vu##bits, *source); \
            COPY_VECTORS(bits, all) \
        } else if (is_long && from_step == 2 * size) \
            COPY_VECTORS(bits, SHUFFLE(vi##bits, LOAD(vu##bits, source + 2 * j), LOAD(vu##bits, source + 2 * j + W - 1), EACH_LANE(EVEN_THEN_ODD, 0))) \
        else if (is_long && from_step == -size) \
            COPY_VECTORS(bits, EXCHANGE(vi##bits, LOAD(vu##bits, source - j - (W - 1)), W - 1)) \
        else \
            _Pragma("GCC unroll 4") for (; count--; to += to_step, from += from_step) *(lane##bits *)to = *(lane##bits *)from; \
    } \
    INLINE void copy_run_##bits(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count) { \
        if (count >= W && to_step == bits / 8 && from_step == bits / 8) \
            COPY_VECTORS(bits, LOAD(vu##bits, (lane##bits *)from + j)) \
        else if (count == 1) \
            *(lane##bits *)to = *(lane##bits *)from; \
        else \
            copy_uneven_##bits(to, to_step, from, from_step, count); \
    }
COPY_RUN(8) COPY_RUN(16) COPY_RUN(32) COPY_RUN(64)
