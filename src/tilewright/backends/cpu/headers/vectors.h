// Vectors of W lanes, whatever the element's width. A mask has all 32 bits of a lane set or clear.
// W lanes of 32 bits fill a register; or, where IS_WIDE is 0, W lanes of 64 bits do.
#define IS_WIDE (8 * W > REGISTER_BYTES)
#define VECTOR(name, element, lanes) typedef element name __attribute__((vector_size(lanes * sizeof(element))))
VECTOR(vi8, int8_t, W); VECTOR(vi16, int16_t, W); VECTOR(vi32, int32_t, W); VECTOR(vi64, int64_t, W);
VECTOR(vu8, uint8_t, W); VECTOR(vu16, uint16_t, W); VECTOR(vu32, uint32_t, W); VECTOR(vu64, uint64_t, W);
VECTOR(vfp32, float, W); VECTOR(vfp64, double, W);
VECTOR(whole_register, int32_t, REGISTER_BYTES / 4);
VECTOR(half_vi64, int64_t, W / 2); VECTOR(half_vu64, uint64_t, W / 2); VECTOR(half_vfp64, double, W / 2);

#define EACH_OF_2(f, d, at) f(at, d), f(at + 1, d)
#define EACH_OF_4(f, d, at) EACH_OF_2(f, d, at), EACH_OF_2(f, d, at + 2)
#define EACH_OF_8(f, d, at) EACH_OF_4(f, d, at), EACH_OF_4(f, d, at + 4)
#define EACH_OF_16(f, d, at) EACH_OF_8(f, d, at), EACH_OF_8(f, d, at + 8)
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define JOIN_EXPANDED(a, b) a##b
#define EACH_LANE(f, d) JOIN(EACH_OF_, W)(f, d, 0)
#define FLIP_BIT(lane, bit) ((lane) ^ (bit))
#define SAME(lane, x) (x)
#define UNROLLED _Pragma("GCC unroll 32")
#define OUTLINED static __attribute__((noinline, unused))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(indices, a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif

#define LANE_NUMBERS ((vi32){EACH_LANE(FLIP_BIT, 0)})
#define EVERY_LANE ((1u << W) - 1)
#define SPLAT(type, x) ((type){EACH_LANE(SAME, x)})
#define CONVERT(x, type) __builtin_convertvector(x, type)
#define EXCHANGE(bits, x, distance) SHUFFLE(bits, x, x, EACH_LANE(FLIP_BIT, distance))
#define SELECT(type, bits, mask, a, b) \
    ({ bits m_ = (bits)MASK_AS_##bits(mask); (type)((m_ & (bits)(a)) | (~m_ & (bits)(b))); })
#define MASK_AS_vi8(mask) narrow_8((vu32)(mask))
#define MASK_AS_vi16(mask) narrow_16((vu32)(mask))
#define MASK_AS_vi32(mask) (mask)
#define MASK_AS_vi64(mask) CONVERT(mask, vi64)
// GCC turns a register's memcpy into a move of one long integer. Where that is a constant that ends in zeros,
// such as {1, 1, 1, 1, 1, 1, 0, 0}, GCC 12.2 then broadcasts its first lanes. So these move as vectors.
#define COPY_VECTOR(type, to, from) ({ \
    typedef type loose_ __attribute__((aligned(1), may_alias)); \
    if (sizeof(type) > 16 && sizeof(type) <= REGISTER_BYTES) *(loose_ *)(to) = *(const loose_ *)(from); \
    else __builtin_memcpy(to, from, sizeof(type)); })
#define LOAD(type, from) ({ type v_; const void *from_here_ = (from); COPY_VECTOR(type, &v_, from_here_); v_; })
#define STORE(to, x) ({ __typeof__(x) s_ = (x); void *to_here_ = (to); COPY_VECTOR(__typeof__(s_), to_here_, &s_); })
#define STORE_FIRST(count, to, x) \
    ({ __typeof__(x) f_ = (x); VECTOR(first_, __typeof__(f_[0]), count); STORE(to, LOAD(first_, &f_)); })
#define LANEWISE(type, count, scalar) ({ type r_ = {0}; for (int l = 0; l < (count); l++) r_[l] = (scalar); r_; })
#define EACH_BIT(k, bits) for (uint64_t left_ = (bits), k; left_ && (k = __builtin_ctzll(left_), 1); left_ &= left_ - 1)
#define EACH_ACTIVE(l, mask) EACH_BIT(l, lane_bits(mask))
#define ANY(mask) (lane_bits(mask) != 0)
#define ALL(mask) (lane_bits(mask) == EVERY_LANE)

#if IS_WIDE  // GCC compares a vector that is wider than a register lane by lane
#define COMPARE_64(type, a, op, b) ({ \
    union { type whole; half_##type half[2]; } a_ = {a}, b_ = {b}; \
    vi32 low_ = (vi32)(a_.half[0] op b_.half[0]), high_ = (vi32)(a_.half[1] op b_.half[1]); \
    SHUFFLE(vi32, low_, high_, EACH_LANE(TIMES, 2)); })
#define TIMES(lane, factor) ((lane) * (factor))
#else
#define COMPARE_64(type, a, op, b) CONVERT((a) op (b), vi32)
#endif

INLINE vfp32 choose(vi32 mask, vfp32 a, vfp32 b) { return SELECT(vfp32, vi32, mask, a, b); }
INLINE vfp32 floats(float x) { return SPLAT(vfp32, x); }
INLINE vi32 integers(int32_t x) { return SPLAT(vi32, x); }
INLINE vi32 first_lanes(int32_t count) { return LANE_NUMBERS < count; }
