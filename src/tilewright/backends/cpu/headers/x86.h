// What AVX2 and AVX-512 have instructions for; generic.h says what each function does.
// They are inline assembly because <immintrin.h> alone takes longer to compile than a kernel.
#define UNARY(type, instruction, x) ({ type r_; __asm__(instruction " %1, %0" : "=v"(r_) : "v"(x)); r_; })
#define BINARY(type, instruction, a, b) \
    ({ type r_; __asm__(instruction " %2, %1, %0" : "=v"(r_) : "v"(a), "v"(b)); r_; })
#define ACCUMULATE(instruction, a, b, c) ({ __asm__(instruction " %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); c; })
#define BYTES(at, count) (*(char (*)[count])(at))

// A vector of under 16 bytes travels in the low end of a register.
VECTOR(xmm, int64_t, 2);
#define AS_XMM(x) ({ int64_t b_ = 0; __typeof__(x) n_ = (x); __builtin_memcpy(&b_, &n_, sizeof n_); (xmm){b_, 0}; })
#define LOW_END(type, x) ({ __typeof__(x) w_ = (x); LOAD(type, &w_); })
#if W == 16
#define HELD_8(x) ((xmm)(x))
#else
#define HELD_8 AS_XMM
#endif
#if W == 4
typedef xmm held_16;
#define HELD_16 AS_XMM
#else
typedef vu16 held_16;
#define HELD_16(x) ((vu16)(x))
#endif
#define HELD_32(x) (x)

INLINE vi32 widen_i8(vi8 x) { return UNARY(vi32, "vpmovsxbd", HELD_8(x)); }
INLINE vi32 widen_u8(vu8 x) { return UNARY(vi32, "vpmovzxbd", HELD_8(x)); }
#if W >= 8 && !defined(__clang__)  // the load then joins the instruction; clang would always go through memory
#define WIDENED(type, instruction, x) ({ type r_; __asm__(instruction " %1, %0" : "=v"(r_) : "vm"(x)); r_; })
#else
#define WIDENED(type, instruction, x) UNARY(type, instruction, HELD_16(x))
#endif
INLINE vi32 widen_i16(vi16 x) { return WIDENED(vi32, "vpmovsxwd", x); }
INLINE vi32 widen_u16(vu16 x) { return WIDENED(vi32, "vpmovzxwd", x); }
INLINE vfp32 vector_from_fp16(vu16 x) { return WIDENED(vfp32, "vcvtph2ps", x); }
INLINE vu16 vector_to_fp16(vfp32 x) { return LOW_END(vu16, UNARY(held_16, "vcvtps2ph $0,", x)); }
#define HAS_FP16

#ifdef USE_AVX512
#define ROUND "vrndscale"
INLINE uint16_t mask_register(vi32 mask) { uint16_t k; __asm__("vpmovd2m %1, %0" : "=k"(k) : "v"(mask)); return k; }
INLINE uint32_t lane_bits(vi32 mask) { return mask_register(mask); }
INLINE vu16 narrow_16(vu32 x) { return UNARY(vu16, "vpmovdw", x); }
INLINE vu16 upper_halves(vu32 x) { return narrow_16(x >> 16); }
INLINE vu8 narrow_8(vu32 x) { return LOW_END(vu8, UNARY(xmm, "vpmovdb", x)); }

#define MASKED_LOAD(bits, from, k, into) \
    __asm__("vmovdqu" #bits " %1, %0%{%2%}" : "+v"(into) : "m"(BYTES(from, sizeof into)), "Yk"(k))
#define MASKED_STORE(bits, to, k, x) \
    __asm__("vmovdqu" #bits " %1, %0%{%2%}" : "+m"(BYTES(to, sizeof(x))) : "v"(x), "Yk"(k))
#define MASKED_MOVES(bits) \
    INLINE vu##bits load_where_##bits(const void *from, vi32 mask, vu##bits other) { \
        __auto_type held = HELD_##bits(other); \
        MASKED_LOAD(bits, from, mask_register(mask), held); \
        return LOW_END(vu##bits, held); \
    } \
    INLINE void store_where_##bits(void *to, vi32 mask, vu##bits x) { MASKED_STORE(bits, to, mask_register(mask), HELD_##bits(x)); }
MASKED_MOVES(8) MASKED_MOVES(16) MASKED_MOVES(32)

INLINE vu32 gather_where(const void *base, vi32 index, vi32 mask, vu32 other) {
    uint16_t k = mask_register(mask);
    __asm__("vpgatherdd (%2,%3,4), %0%{%1%}" : "+&v"(other), "+Yk"(k) : "r"(base), "v"(index) : "memory");
    return other;
}
#else
#define ROUND "vround"
INLINE uint32_t lane_bits(vi32 mask) { uint32_t bits; __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(mask)); return bits; }
INLINE xmm packed_halves(vu32 x) {
    xmm packed;
#if W == 8
    __asm__("vpackusdw %2, %x1, %0" : "=x"(packed) : "x"(x), "x"(UNARY(xmm, "vextracti128 $1,", x)));
#else
    packed = BINARY(xmm, "vpackusdw", x, x);
#endif
    return packed;
}
INLINE vu16 narrow_16(vu32 x) { return LOW_END(vu16, packed_halves(x & 0xffff)); }
INLINE vu16 upper_halves(vu32 x) { return LOW_END(vu16, packed_halves(x >> 16)); }
INLINE vu8 narrow_8(vu32 x) { xmm halves = packed_halves(x & 0xff); return LOW_END(vu8, BINARY(xmm, "vpackuswb", halves, halves)); }

INLINE vu32 load_where_32(const void *from, vi32 mask, vu32 other) {
    vu32 x;
    __asm__("vpmaskmovd %1, %2, %0" : "=x"(x) : "m"(BYTES(from, sizeof x)), "x"(mask));
    return x | (other & ~(vu32)mask);
}
INLINE void store_where_32(void *to, vi32 mask, vu32 x) {
    __asm__("vpmaskmovd %1, %2, %0" : "+m"(BYTES(to, sizeof x)) : "x"(x), "x"(mask));
}
INLINE vu32 gather_where(const void *base, vi32 index, vi32 mask, vu32 other) {
    __asm__("vpgatherdd %1, (%2,%3,4), %0" : "+&x"(other), "+&x"(mask) : "r"(base), "x"(index) : "memory");
    return other;
}
#endif

// Reads that may pass an array's ends, which is harmless within a page that the array touches.
INLINE int in_one_page(const void *at, int bytes) { return ((uintptr_t)at & 4095) <= 4096 - bytes; }
#define PEEK(instruction, from, bytes) \
    ({ vu32 r_; __asm__ volatile(instruction " %1, %0" : "=v"(r_) : "m"(BYTES(from, bytes))); r_; })
INLINE vu32 peek_8(const void *from) { return PEEK("vpmovzxbd", from, W); }
INLINE vu32 peek_16(const void *from) { return PEEK("vpmovzxwd", from, 2 * W); }
INLINE vu32 peek_32(const void *from) { return PEEK("vmovups", from, 4 * W); }

// Picks among the 2 * W lanes of `a` and `b`.
INLINE vu32 permute(vu32 a, vu32 b, vi32 index) {
#ifdef USE_AVX512
    return ACCUMULATE("vpermt2d", index, b, a);
#elif W == 8
    return SELECT(vu32, vi32, index < W, BINARY(vu32, "vpermd", index, a), BINARY(vu32, "vpermd", index, b));
#else
    return SELECT(vu32, vi32, index < W, BINARY(vu32, "vpermilps", a, index), BINARY(vu32, "vpermilps", b, index));
#endif
}

#define BY_TURNS(lane, unused) ((lane) + (lane) % 2 * W)
INLINE vu32 high_products(vu32 a, vu32 b) {
    vu32 even = BINARY(vu32, "vpmuludq", a, b), odd = BINARY(vu32, "vpmuludq", (half_vu64)a >> 32, (half_vu64)b >> 32);
    return SHUFFLE(vi32, (vu32)((half_vu64)even >> 32), odd, EACH_LANE(BY_TURNS, 0));
}

// GCC spills a product's accumulators around the assembly forms, and clang's builtins differ.
#if defined(__clang__) || !IS_WIDE
INLINE vfp32 multiply_add_fp32(vfp32 a, vfp32 b, vfp32 c) { return ACCUMULATE("vfmadd231ps", a, b, c); }
#elif defined(USE_AVX512)  // every lane, in the current rounding mode
INLINE vfp32 multiply_add_fp32(vfp32 a, vfp32 b, vfp32 c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, (uint16_t)-1, 4); }
#else
INLINE vfp32 multiply_add_fp32(vfp32 a, vfp32 b, vfp32 c) { return __builtin_ia32_vfmaddps256(a, b, c); }
#endif

#define REAL_INSTRUCTIONS(name, suffix) \
    INLINE v##name fma_##name(v##name a, v##name b, v##name c) { return multiply_add_##name(a, b, c); } \
    INLINE v##name greater_##name(v##name a, v##name b) { return BINARY(v##name, "vmax" suffix, a, b); } \
    INLINE v##name lesser_##name(v##name a, v##name b) { return BINARY(v##name, "vmin" suffix, a, b); } \
    INLINE v##name sqrt_##name(v##name x) { return UNARY(v##name, "vsqrt" suffix, x); } \
    INLINE v##name rint_##name(v##name x) { return UNARY(v##name, ROUND suffix " $8,", x); } \
    INLINE v##name floor_##name(v##name x) { return UNARY(v##name, ROUND suffix " $9,", x); } \
    INLINE v##name ceil_##name(v##name x) { return UNARY(v##name, ROUND suffix " $10,", x); } \
    INLINE v##name trunc_##name(v##name x) { return UNARY(v##name, ROUND suffix " $11,", x); }
REAL_INSTRUCTIONS(fp32, "ps")
#if !IS_WIDE
INLINE vfp64 multiply_add_fp64(vfp64 a, vfp64 b, vfp64 c) { return ACCUMULATE("vfmadd231pd", a, b, c); }
REAL_INSTRUCTIONS(fp64, "pd")
#endif

#define INTEGER_EXTREMES(name, suffix) \
    INLINE v##name greater_##name(v##name a, v##name b) { return BINARY(v##name, "vpmax" suffix, a, b); } \
    INLINE v##name lesser_##name(v##name a, v##name b) { return BINARY(v##name, "vpmin" suffix, a, b); }
INTEGER_EXTREMES(i32, "sd") INTEGER_EXTREMES(u32, "ud")

// Steps of a product. Each lane of `a` and `b` holds two or four neighbours along the shared axis.
// The sum is assembly too, or GCC would put off the additions and spill the products.
#define ADDED(instruction, c, x) ({ __asm__(instruction " %1, %0, %0" : "+v"(c) : "v"(x)); c; })
INLINE vi32 dot_i16(vi32 a, vi32 b, vi32 c) { return ADDED("vpaddd", c, BINARY(vi32, "vpmaddwd", a, b)); }
VECTOR(vhalves, int16_t, 2 * W);
INLINE vi32 even_bytes(vi32 x) { return (vi32)((vhalves)x << 8 >> 8); }
INLINE vi32 odd_bytes(vi32 x) { return (vi32)((vhalves)x >> 8); }
INLINE vi32 dot_bytes(vi32 a, vi32 b, vi32 c) {
    return dot_i16(odd_bytes(a), odd_bytes(b), dot_i16(even_bytes(a), even_bytes(b), c));
}
// These are 256 times too large, which saves two shifts of three.
INLINE vi32 even_bytes_raised(vi32 x) { return (vi32)((vhalves)x << 8); }
INLINE vi32 odd_bytes_raised(vi32 x) { return x & (int32_t)0xff00ff00; }
INLINE vi32 lowered_sums(vi32 x) { return x >> 8; }
// The bytes of `b` are under 128 here, so a sum of two products cannot saturate.
INLINE vi32 sum_of_halves(vi32 x) { return BINARY(vi32, "vpmaddwd", x, SPLAT(vi32, 0x10001)); }
INLINE vi32 dot_i8_u7(vi32 a, vi32 b, vi32 c) { return c + sum_of_halves(BINARY(vi32, "vpmaddubsw", b, a)); }
INLINE vi32 dot_i8_u7_in_halves(vi32 a, vi32 b, vi32 c) { return ADDED("vpaddw", c, BINARY(vi32, "vpmaddubsw", b, a)); }
#define dot_i8_u7_vnni(a, b, c) dot_u8_i8(b, a, c)
#ifdef USE_AVX512
INLINE vi32 dot_u8_i8(vi32 a, vi32 b, vi32 c) { return ACCUMULATE("vpdpbusd", a, b, c); }
INLINE vfp32 dot_bf16(vi32 a, vi32 b, vfp32 c) { return ACCUMULATE("vdpbf16ps", a, b, c); }
#else
INLINE vi32 dot_u8_i8(vi32 a, vi32 b, vi32 c) { return ACCUMULATE("%{vex%} vpdpbusd", a, b, c); }
#endif
