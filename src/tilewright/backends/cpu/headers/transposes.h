// Transposition. A register takes 16 bytes from each of several rows, so that no shuffle has to cross those parts.
typedef int64_t part __attribute__((vector_size(16)));
typedef int64_t parts __attribute__((vector_size(REGISTER_BYTES)));

#if REGISTER_BYTES > 16
#define ZIP(type, half, bits, n, a, b) BINARY(type, "vpunpck" #half UNITS_##bits, a, b)
#define UNITS_8 "bw"
#define UNITS_16 "wd"
#define UNITS_32 "dq"
#define UNITS_64 "qdq"
#define INSERT(instruction, into, from) __asm__(instruction ", %1, %0, %0" : "+v"(into) : "m"(BYTES(from, 16)))
#define FIRST_PART(from) ({ parts p_; __asm__("vmovups %1, %x0" : "=v"(p_) : "m"(BYTES(from, 16))); p_; })
#if REGISTER_BYTES == 64
#define FETCH_parts(r, n) ({ parts x_ = FIRST_PART(AT(r)); INSERT("vinserti32x4 $1", x_, AT(r + n)); \
    INSERT("vinserti32x4 $2", x_, AT(r + 2 * n)); INSERT("vinserti32x4 $3", x_, AT(r + 3 * n)); x_; })
#else
#define FETCH_parts(r, n) ({ parts x_ = FIRST_PART(AT(r)); INSERT("vinserti128 $1", x_, AT(r + n)); x_; })
#endif
#else
#define ZIPPED_l(lane, n) ((lane) / 2 + (lane) % 2 * n)
#define ZIPPED_h(lane, n) (ZIPPED_l(lane, n) + n / 2)
#define ZIP(type, half, bits, n, a, b) \
    ({ VECTOR(lanes_, int##bits##_t, n); (type)SHUFFLE(lanes_, (lanes_)a, (lanes_)b, EACH_OF_##n(ZIPPED_##half, n, 0)); })
#define FETCH_parts FETCH_part
#endif
#define FETCH_part(r, n) LOAD(part, AT(r))
#define AT(r) (ROW(i + r) + j * size)

#define TRANSPOSE_BLOCKS(type, bits, n) \
    for (; i + sizeof(type) / size <= rows; i += sizeof(type) / size) { \
        int64_t j = 0; \
        for (; j + n <= columns; j += n) { \
            type v[n], zipped[n]; \
            UNROLLED for (int r = 0; r < n; r++) v[r] = FETCH_##type(r, n); \
            UNROLLED for (int round = 0; round < __builtin_ctz(n); round++) { \
                UNROLLED for (int r = 0; r < n / 2; r++) { \
                    zipped[2 * r] = ZIP(type, l, bits, n, v[r], v[r + n / 2]); \
                    zipped[2 * r + 1] = ZIP(type, h, bits, n, v[r], v[r + n / 2]); \
                } \
                UNROLLED for (int r = 0; r < n; r++) v[r] = zipped[r]; \
            } \
            UNROLLED for (int r = 0; r < n; r++) STORE(to + (j + r) * to_stride + i, v[r]); \
        } \
        for (; j < columns; j++) \
            for (int r = 0; r < sizeof(type) / size; r++) to[j * to_stride + i + r] = *(lane##bits *)AT(r); \
    }

#define TRANSPOSE(name, bits, n, source) \
    OUTLINED void name##_##bits(void *destination, int64_t to_stride, source, int64_t stride, int64_t rows, int64_t columns) { \
        lane##bits *to = destination; \
        const int64_t size = bits / 8; \
        int64_t i = 0; \
        TRANSPOSE_BLOCKS(parts, bits, n) \
        TRANSPOSE_BLOCKS(part, bits, n) \
        for (; i < rows; i++) \
            for (int64_t j = 0; j < columns; j++) to[j * to_stride + i] = *(lane##bits *)AT(0); \
    }
#define TRANSPOSES(name, source) \
    TRANSPOSE(name, 8, 16, source) TRANSPOSE(name, 16, 8, source) TRANSPOSE(name, 32, 4, source) TRANSPOSE(name, 64, 2, source)

// The rows are `stride` elements apart, or `stride` entries of a table.
#define ROW(r) ((const char *)from + (r) * stride * size)
TRANSPOSES(transpose, const void *from)
#undef ROW
#define ROW(r) table[(r) * stride]
TRANSPOSES(transpose_rows, char *const *table)
