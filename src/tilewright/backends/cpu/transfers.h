// Moves lanes and rows between global memory and the arena. Sizes are in bytes.

// How many of `extent` lanes satisfy `low + lane < high`, or `<=` if inclusive.
INLINE int64_t lanes_below(int64_t low, int64_t high, int inclusive, int64_t extent) {
    uint64_t room = (uint64_t)high - (uint64_t)low;
    return high < low ? 0 : room < (uint64_t)extent ? (int64_t)room + inclusive : extent;
}

INLINE int is_one_run(const vi64 *at, const vi32 *active, int size) {
    if ((*at)[W - 1] - (*at)[0] != (W - 1) * size) return 0;
    int64_t broken = 0;
    for (int l = 0; l < W; l++) broken |= ((*at)[l] - (*at)[0] - l * size) | ~(*active)[l];
    return !broken;
}

// Inactive lanes of `to` keep what they hold, and their addresses are not touched.
INLINE void gather_lanes(void *to, const vi64 *at, const vi32 *active, int size, int64_t count) {
    if (count == W && is_one_run(at, active, size))
        __builtin_memcpy(to, (char *)(*at)[0], W * size);
    else
        for (int l = 0; l < count; l++)
            if ((*active)[l]) __builtin_memcpy((char *)to + l * size, (char *)(*at)[l], size);
}

INLINE void scatter_lanes(const void *from, const vi64 *at, const vi32 *active, int size, int64_t count) {
    if (count == W && is_one_run(at, active, size))
        __builtin_memcpy((char *)(*at)[0], from, W * size);
    else
        for (int l = 0; l < count; l++)
            if ((*active)[l]) __builtin_memcpy((char *)(*at)[l], (const char *)from + l * size, size);
}

// Copies the rows that are still read in place into `spare`, before a store changes them.
HELPER void snapshot(char **rows, int64_t count, char *spare, int64_t size) {
    for (int64_t row = 0; row < count; row++)
        if ((uintptr_t)rows[row] - (uintptr_t)spare >= (uintptr_t)(count * size))
            rows[row] = (char *)__builtin_memcpy(spare + row * size, rows[row], size);
}

// Brings scattered rows into the cache with many misses in flight. Prefetch instructions gain only a third as much.
INLINE void touch_rows(char **rows, int64_t count, int64_t size) {
    for (int64_t row = 0; row < count; row++)
        _Pragma("GCC unroll 16") for (int64_t at = 0; at < size; at += 64) (void)*(volatile char *)(rows[row] + at);
}

// One step of a transposition: swaps the blocks of `d` by `d` lanes that lie off the diagonal.
#define KEEP_LOW(lane, d) ((lane) & (d) ? W + (lane) - (d) : (lane))
#define KEEP_HIGH(lane, d) ((lane) & (d) ? W + (lane) : (lane) + (d))
#define SWAP_BLOCKS(v, d) \
    _Pragma("GCC unroll 16") for (int r = 0; r < W; r++) if (!(r & d)) { \
        vfp32 a = v[r], b = v[r | d]; \
        v[r] = SHUFFLE(vi32, a, b, EACH_LANE(KEEP_LOW, d)); \
        v[r | d] = SHUFFLE(vi32, a, b, EACH_LANE(KEEP_HIGH, d)); \
    }

// Transposes 4-byte elements. Both extents are multiples of W; strides count elements.
HELPER void transpose(float *to, int64_t to_stride, const float *from, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i += W)
        for (int64_t j = 0; j < columns; j += W) {
            vfp32 v[W];
            _Pragma("GCC unroll 16") for (int r = 0; r < W; r++) v[r] = LOAD(vfp32, from + (i + r) * columns + j);
#if W > 8
            SWAP_BLOCKS(v, 8)
#endif
#if W > 4
            SWAP_BLOCKS(v, 4)
#endif
            SWAP_BLOCKS(v, 2)
            SWAP_BLOCKS(v, 1)
            _Pragma("GCC unroll 16") for (int r = 0; r < W; r++) STORE(to + (j + r) * to_stride + i, v[r], W);
        }
}
