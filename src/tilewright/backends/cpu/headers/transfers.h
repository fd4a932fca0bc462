// Moves lanes and rows between global memory and the arena. No masked-off lane is written, or can fault.

// How many of `extent` lanes satisfy `low + lane < high`, or `<=` if inclusive.
INLINE int64_t lanes_below(int64_t low, int64_t high, int inclusive, int64_t extent) {
    uint64_t room = (uint64_t)high - (uint64_t)low;
    return high < low ? 0 : room < (uint64_t)extent ? (int64_t)room + inclusive : extent;
}

INLINE int64_t lanes_at_most(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t lanes_at_least(int64_t a, int64_t b) { return a > b ? a : b; }

// `lanes_below` from each side's first and last lane, but at least `fewest`; and all lanes if a side wraps around.
INLINE int64_t lanes_needed(int64_t fewest, int64_t low, int64_t last_low, int64_t high, int64_t last_high, int inclusive, int64_t extent) {
    int is_even = low <= last_low && last_high <= high && (last_low - low) + (high - last_high) == extent - 1;
    int64_t count = is_even ? lanes_below(low, high, inclusive, extent) : extent;
    return count > fewest ? count : fewest;
}

#ifdef USE_AVX512
#define MASKS_ARE_FREE 1
#else
#define MASKS_ARE_FREE 0
#endif

#define AS_IT_IS(x) (x)
#define narrow_32 AS_IT_IS
#define MOVES_BY_LANE(bits, quick_load) \
    INLINE vu##bits load_where_##bits(const void *from, vi32 mask, vu##bits other) { \
        if (ALL(mask)) return LOAD(vu##bits, from); \
        quick_load \
        EACH_ACTIVE(l, mask) other[l] = ((const uint##bits##_t *)from)[l]; \
        return other; \
    } \
    INLINE void store_where_##bits(void *to, vi32 mask, vu##bits x) { \
        if (ALL(mask)) STORE(to, x); \
        else EACH_ACTIVE(l, mask) ((uint##bits##_t *)to)[l] = x[l]; \
    }
#define WITHIN_A_PAGE(bits) \
    if (ANY(mask) && in_one_page(from, sizeof other)) return SELECT(vu##bits, vi##bits, mask, narrow_##bits(peek_##bits(from)), other);
#ifdef USE_AVX2
MOVES_BY_LANE(8, WITHIN_A_PAGE(8)) MOVES_BY_LANE(16, WITHIN_A_PAGE(16))
#elif !defined(USE_AVX512)
MOVES_BY_LANE(8, ) MOVES_BY_LANE(16, ) MOVES_BY_LANE(32, )
#endif

// 4 or 8 lanes, and then zeros.
INLINE vu32 load_first(const void *from, int count) {
#if REGISTER_BYTES > 16
    vu32 x;
    if (count == 4) __asm__("vmovups %1, %x0" : "=v"(x) : "m"(BYTES(from, 16)));
    else __asm__("vmovups %1, %t0" : "=v"(x) : "m"(BYTES(from, 32)));
    return x;
#else
    return load_where_32(from, first_lanes(count), (vu32){0});
#endif
}

// Lanes of 64 bits move as pairs. These are macros because a function cannot pass so wide a vector in registers.
#define HALVED(lane, first) ((first) + (lane) / 2)
#define PAIRS(mask, half) SHUFFLE(vi32, mask, mask, EACH_LANE(HALVED, half * W / 2))
#define load_where_64(from, mask, other) ({ \
    union { vu64 whole; vu32 half[2]; } x_ = {other}; const char *at_ = (const char *)(from); vi32 k_ = (mask); \
    x_.half[0] = load_where_32(at_, PAIRS(k_, 0), x_.half[0]); \
    x_.half[1] = load_where_32(at_ + 4 * W, PAIRS(k_, 1), x_.half[1]); \
    x_.whole; })
#define store_where_64(to, mask, x) ({ \
    union { vu64 whole; vu32 half[2]; } y_ = {x}; char *to_ = (char *)(to); vi32 j_ = (mask); \
    store_where_32(to_, PAIRS(j_, 0), y_.half[0]), store_where_32(to_ + 4 * W, PAIRS(j_, 1), y_.half[1]); })

INLINE int32_t least_lane(vi32 x) {
#if W > 8
    x = lesser_i32(x, EXCHANGE(vi32, x, 8));
#endif
#if W > 4
    x = lesser_i32(x, EXCHANGE(vi32, x, 4));
#endif
#if W > 2
    x = lesser_i32(x, EXCHANGE(vi32, x, 2));
#endif
    return lesser_i32(x, EXCHANGE(vi32, x, 1))[0];
}

enum { TABLE = 2 };  // for `is_near`: the indices are likely to be under 2 * W

// Where the lanes lie within two vectors of each other, two loads and a permutation fetch them.
#if defined(USE_AVX2) || defined(USE_AVX512)
#define FROM_A_WINDOW(bits) \
    if (is_near) { \
        int32_t least = least_lane(SELECT(vi32, vi32, mask, index, integers(INT32_MAX))); \
        if (!ANY(mask & ((vu32)(index - least) >= 2 * W)) && in_one_page(base + least, 2 * sizeof other)) { \
            vu32 picked = permute(peek_##bits(base + least), peek_##bits(base + least + W), index - least); \
            return PUT(bits, SELECT(vu##bits, vi##bits, mask, narrow_##bits(picked), other)); \
        } \
    }
// A table of a few entries, such as one for each of three channels, needs no search for its window.
#define FROM_A_TABLE(bits) \
    if (is_near == TABLE && !ANY((index & -2 * W) != 0) && in_one_page(base, 2 * sizeof other)) \
        return PUT(bits, SELECT(vu##bits, vi##bits, mask, narrow_##bits(permute(peek_##bits(base), peek_##bits(base + W), index)), other));
#define SOME_OF_32 if (!ALL(mask)) return PUT(32, gather_where(base, index, mask, other));
#else
#define FROM_A_WINDOW(bits)
#define FROM_A_TABLE(bits)
#define SOME_OF_32
#endif

// From memory, an index costs one load; GCC would extract each from the register.
#define SPILLED(name, x) __typeof__((x)[0]) name[W]; STORE(name, x); __asm__("" : "+m"(name))
#define PUT(bits, x) (void)(count == W ? (void)STORE(to, x) : (void)store_where_##bits(to, first_lanes(count), x))
#define IS_ONE_RUN(index, mask) (!ANY(mask & (index - index[0] != LANE_NUMBERS)))
#define FOR_ACTIVE(l, mask, ...) \
    if (ALL(mask)) { UNROLLED for (int l = 0; l < W; l++) { __VA_ARGS__; } } else EACH_ACTIVE(l, mask) { __VA_ARGS__; }

INLINE int are_neighbours(const int64_t *at, int size) {
    if (at[W - 1] - at[0] != (W - 1) * size) return 0;
    vu64 rest = LOAD(vu64, at) - at[0] - CONVERT(LANE_NUMBERS * size, vu64);
    return !ANY(CONVERT(rest | rest >> 32, vi32) != 0);
}

// `gather` fills `count` lanes of `to`; the mask has none beyond those. Whole vectors are faster fetched by
// scalar loads than by the gather instructions of AMD's CPUs, or of Intel's with current microcode.
#define TRANSFERS(bits, first_shortcut, shortcuts) \
    typedef uint##bits##_t lane##bits; \
    INLINE void gather_##bits(void *to, const void *start, vi32 index, vi32 mask, vu##bits other, int count, int is_near) { \
        const lane##bits *base = start; \
        if (!ANY(mask)) return PUT(bits, other); \
        first_shortcut \
        if (IS_ONE_RUN(index, mask)) \
            return PUT(bits, ALL(mask) ? LOAD(vu##bits, base + index[0]) : load_where_##bits(base + index[0], mask, other)); \
        shortcuts \
        SPILLED(at, index); \
        if (!ALL(mask)) PUT(bits, other); \
        FOR_ACTIVE(l, mask, ((volatile lane##bits *)to)[l] = base[at[l]]); \
    } \
    INLINE void scatter_##bits(void *start, vi32 index, vi32 mask, vu##bits x) { \
        lane##bits *base = start; \
        if (!ANY(mask)) return; \
        if (IS_ONE_RUN(index, mask)) return (void)store_where_##bits(base + index[0], mask, x); \
        SPILLED(at, index); SPILLED(data, x); \
        FOR_ACTIVE(l, mask, base[at[l]] = data[l]); \
    } \
    /* The same for addresses that may have no common base within 2**31 elements. */ \
    INLINE void gather_far_##bits(void *to, const int64_t *at, vi32 mask, vu##bits other, int count, int is_near) { \
        vu64 ahead = LOAD(vu64, at) - at[0] + (1 << 30); \
        if (is_near && FITS_31_BITS(ahead)) \
            return gather_##bits(to, (void *)at[0], (CONVERT(ahead, vi32) - (1 << 30)) >> __builtin_ctz(bits / 8), mask, other, count, 1); \
        if (ALL(mask) && are_neighbours(at, bits / 8)) return (void)STORE(to, LOAD(vu##bits, (void *)at[0])); \
        if (!ALL(mask)) PUT(bits, other); \
        FOR_ACTIVE(l, mask, ((volatile lane##bits *)to)[l] = *(lane##bits *)at[l]); \
    } \
    INLINE void scatter_far_##bits(const int64_t *at, vi32 mask, vu##bits x) { \
        if (ALL(mask) && are_neighbours(at, bits / 8)) return (void)STORE((void *)at[0], x); \
        SPILLED(data, x); \
        FOR_ACTIVE(l, mask, *(lane##bits *)at[l] = data[l]); \
    } \
    /* Copies the lanes from `first` to `end` of a row, and gives the others `other`. */ \
    INLINE void pad_vector_##bits(lane##bits *to, const lane##bits *from, int32_t first, int32_t end, int count, vu##bits other) { \
        if (!MASKS_ARE_FREE && first <= 0 && end >= W) PUT(bits, LOAD(vu##bits, from)); \
        else if (UNLIKELY(first >= W || end <= 0)) PUT(bits, other); \
        else PUT(bits, load_where_##bits(from, (LANE_NUMBERS >= first) & first_lanes(end), other)); \
    } \
    INLINE void pad_short_##bits(void *copy, const void *row, int64_t first, int64_t end, int64_t extent, lane##bits other) { \
        if (bits == 8 && __builtin_constant_p(end - first) && !first && end == extent) /* a product reads whole registers */ \
            __builtin_memcpy(copy, row, extent); \
        else UNROLLED for (int64_t j = 0; j < extent; j += W) \
            pad_vector_##bits((lane##bits *)copy + j, (lane##bits *)row + j, first - j, end - j, extent - j < W ? extent - j : W, SPLAT(vu##bits, other)); \
    } \
    OUTLINED void pad_##bits(void *copy, const void *row, int64_t first, int64_t end, int64_t extent, lane##bits other) { \
        lane##bits *to = copy; \
        const lane##bits *from = row; \
        vu##bits filler = SPLAT(vu##bits, other); \
        int64_t j = 0; \
        if (MASKS_ARE_FREE && first <= 0) { \
            for (; j + W <= end; j += W) STORE(to + j, LOAD(vu##bits, from + j)); \
            if (j + W <= extent) STORE(to + j, load_where_##bits(from + j, first_lanes(end - j), filler)), j += W; \
            for (; j + W <= extent; j += W) STORE(to + j, filler); \
        } \
        while (j < extent) { \
            for (; j + W <= first; j += W) STORE(to + j, filler); \
            if (j >= first) _Pragma("GCC unroll 4") for (; j + W <= end; j += W) STORE(to + j, LOAD(vu##bits, from + j)); \
            if (j >= end) for (; j + W <= extent; j += W) STORE(to + j, filler); \
            if (j < extent) pad_vector_##bits(to + j, from + j, first - j, end - j, extent - j < W ? extent - j : W, filler); \
            j += W; \
        } \
    }
TRANSFERS(8, FROM_A_TABLE(8), FROM_A_WINDOW(8)) TRANSFERS(16, FROM_A_TABLE(16), FROM_A_WINDOW(16))
TRANSFERS(32, FROM_A_TABLE(32), FROM_A_WINDOW(32) SOME_OF_32) TRANSFERS(64, , )

// Outlined, so that no constant is moved as one long integer: see COPY_VECTOR.
OUTLINED void copy_bytes(void *to, const void *from, int64_t size) { __builtin_memcpy(to, from, size); }

// Copies the rows that are still read in place into `spare`, before a store changes them.
// A row takes `size` bytes, which begin `back` bytes before its first lane. The first `used` are read in place.
OUTLINED void snapshot(char **rows, int64_t count, char *spare, int64_t size, int64_t used, int64_t back) {
    for (int64_t row = 0; row < count; row++)
        if ((uintptr_t)rows[row] - (uintptr_t)spare >= (uintptr_t)(count * size))
            rows[row] = (char *)__builtin_memcpy(spare + row * size, rows[row] - back, used) + back;
}

// Whether any of the rows, which take `size` bytes each, reaches into a range of addresses.
INLINE int rows_overlap(char **rows, int64_t count, int64_t back, int64_t size, int64_t low, int64_t high) {
    half_vi64 signs = {0};
    int64_t sign = 0, row = 0, before = low + back - size, past = high + back;
    for (; row + W / 2 <= count; row += W / 2) signs |= (before - LOAD(half_vi64, rows + row)) & (LOAD(half_vi64, rows + row) - past);
    for (; row < count; row++) sign |= (before - (int64_t)rows[row]) & ((int64_t)rows[row] - past);
    return sign < 0 || (count >= W / 2 && ANY((vi32)(signs < 0)));
}

// How many rows come before those that only repeat them, or 0 if that is over `most`. Each row is like one of those.
INLINE int distinct_rows(char **rows, int count, int most, uint8_t *like) {
    int distinct = 1, period = 0;
    while (distinct <= most && rows[distinct] != rows[0] && rows[distinct] != rows[distinct - 1]) distinct++;
    if (distinct > most) return 0;
    if (rows[distinct] == rows[0]) period = distinct;
    for (int row = 0, same = 0; row < count; row++, same = same + 1 == period ? 0 : same + (same + 1 < distinct)) {
        if (rows[row] != rows[same]) return 0;
        like[row] = same;
    }
    return distinct;
}

#define PREFETCH_ROW(row, size, for_writing, nearness) \
    _Pragma("GCC unroll 16") for (int64_t at_ = 0; at_ < (size); at_ += 64) __builtin_prefetch((row) + at_, for_writing, nearness)

INLINE void prefetch_rows(char **rows, int64_t first, int64_t end, int64_t ahead, int64_t size) {
    for (int64_t row = first; row < end; row++) PREFETCH_ROW(rows[row] + ahead, size, 0, 2);
}

// How far on the next so many rows lie, if these seem to be one stretch; or else 0. Rows with gaps gain nothing from
// the guess, and asking for memory that was never written walks the page tables each time.
INLINE int64_t likely_motion(char **rows, int64_t count, int64_t size) {
    return rows[count - 1] - rows[0] == (count - 1) * size ? count * size : 0;
}

// Brings scattered rows into the cache with many misses in flight. Prefetch instructions gain only a third as much.
INLINE void touch_rows(char **rows, int64_t count, int64_t size) {
    for (int64_t row = 0; row < count; row++)
        _Pragma("GCC unroll 16") for (int64_t at = 0; at < size; at += 64) (void)*(volatile char *)(rows[row] + at);
}

// The order of a grid's axes. See traversal.py.
typedef struct { int fast, middle, slow; } Axes;

INLINE int bits_in(int64_t x) { return 64 - __builtin_clzll((x < 0 ? -(uint64_t)x : x) | 1); }
INLINE Axes by_rising_jumps(const int32_t grid[3], int x, int y, int z) {
    x = grid[0] > 1 ? x : INT32_MAX, y = grid[1] > 1 ? y : INT32_MAX, z = grid[2] > 1 ? z : INT32_MAX;
    int fast = z < x && z < y ? 2 : y < x, slow = x > y && x > z ? 0 : 1 + (y <= z);
    return (Axes){fast, 3 - fast - slow, slow};
}
