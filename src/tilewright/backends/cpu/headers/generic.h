// What the other headers build on, for NEON and for any other CPU. x86.h has the same functions.
INLINE vi32 dot_bytes(vi32 a, vi32 b, vi32 c) {
    for (int shift = 0; shift < 32; shift += 8) c += (a << shift >> 24) * (b << shift >> 24);
    return c;
}

#ifdef USE_NEON
#define UNARY(type, instruction, x) ({ type r_; __asm__(instruction : "=w"(r_) : "w"(x)); r_; })
#define BINARY(type, instruction, a, b) ({ type r_; __asm__(instruction : "=w"(r_) : "w"(a), "w"(b)); r_; })
#define ACCUMULATE(instruction, a, b, c) ({ __asm__(instruction : "+w"(c) : "w"(a), "w"(b)); c; })
#define REAL_UNARY(name, function, instruction, form) \
    INLINE v##name function##_##name(v##name x) { return UNARY(v##name, instruction " %0." form ", %1." form, x); }
#define REAL_INSTRUCTIONS(name, form) \
    INLINE v##name fma_##name(v##name a, v##name b, v##name c) { return ACCUMULATE("fmla %0." form ", %1." form ", %2." form, a, b, c); } \
    INLINE v##name multiply_add_##name(v##name a, v##name b, v##name c) { return fma_##name(a, b, c); } \
    REAL_UNARY(name, sqrt, "fsqrt", form) REAL_UNARY(name, rint, "frintn", form) REAL_UNARY(name, floor, "frintm", form) \
    REAL_UNARY(name, ceil, "frintp", form) REAL_UNARY(name, trunc, "frintz", form)
#if IS_WIDE
REAL_INSTRUCTIONS(fp32, "4s")
INLINE vi32 dot_i8(vi32 a, vi32 b, vi32 c) { return ACCUMULATE("sdot %0.4s, %1.16b, %2.16b", a, b, c); }
#else
REAL_INSTRUCTIONS(fp32, "2s") REAL_INSTRUCTIONS(fp64, "2d")
INLINE vi32 dot_i8(vi32 a, vi32 b, vi32 c) { return ACCUMULATE("sdot %0.2s, %1.8b, %2.8b", a, b, c); }
#endif
#else
// `fma` rounds once. `multiply_add` is whichever is faster, and so may round twice.
#define REAL_UNARY(name, function, suffix) \
    INLINE v##name function##_##name(v##name x) { return LANEWISE(v##name, W, __builtin_##function##suffix(x[l])); }
#define REAL_INSTRUCTIONS(name, suffix) \
    INLINE v##name multiply_add_##name(v##name a, v##name b, v##name c) { return a * b + c; } \
    REAL_UNARY(name, sqrt, suffix) REAL_UNARY(name, rint, suffix) REAL_UNARY(name, floor, suffix) \
    REAL_UNARY(name, ceil, suffix) REAL_UNARY(name, trunc, suffix)
REAL_INSTRUCTIONS(fp32, f)
INLINE vfp32 fma_fp32(vfp32 a, vfp32 b, vfp32 c) { return CONVERT(CONVERT(a, vfp64) * CONVERT(b, vfp64) + CONVERT(c, vfp64), vfp32); }
#if !IS_WIDE
REAL_INSTRUCTIONS(fp64, )
INLINE vfp64 fma_fp64(vfp64 a, vfp64 b, vfp64 c) { return LANEWISE(vfp64, W, __builtin_fma(a[l], b[l], c[l])); }
#endif
#endif

// Each gives `b` where either is NaN.
#define EXTREMES(name, bits) \
    INLINE v##name greater_##name(v##name a, v##name b) { bits m = (bits)(a > b); return (v##name)((m & (bits)a) | (~m & (bits)b)); } \
    INLINE v##name lesser_##name(v##name a, v##name b) { bits m = (bits)(a < b); return (v##name)((m & (bits)a) | (~m & (bits)b)); }
EXTREMES(fp32, vi32) EXTREMES(i32, vi32) EXTREMES(u32, vi32)
#if !IS_WIDE
EXTREMES(fp64, vi64)
#endif

INLINE vi32 widen_i16(vi16 x) { return CONVERT(x, vi32); }
INLINE vi32 widen_u16(vu16 x) { return CONVERT(x, vi32); }
INLINE vi32 widen_i8(vi8 x) { return widen_i16(CONVERT(x, vi16)); }
INLINE vi32 widen_u8(vu8 x) { return widen_u16(CONVERT(x, vu16)); }
INLINE vu16 narrow_16(vu32 x) { return CONVERT(x, vu16); }
INLINE vu16 upper_halves(vu32 x) { return narrow_16(x >> 16); }
INLINE vu8 narrow_8(vu32 x) { return CONVERT(narrow_16(x), vu8); }

#if defined(USE_NEON) && IS_WIDE
INLINE uint32_t lane_bits(vi32 mask) { return UNARY(vu32, "addv %s0, %1.4s", (mask & (vi32){1, 2, 4, 8}))[0]; }
INLINE vu32 high_products(vu32 a, vu32 b) {
    vu32 low = BINARY(vu32, "umull %0.2d, %1.2s, %2.2s", a, b), high = BINARY(vu32, "umull2 %0.2d, %1.4s, %2.4s", a, b);
    return SHUFFLE(vi32, low, high, 1, 3, 5, 7);
}
INLINE vfp32 vector_from_fp16(vu16 x) { return UNARY(vfp32, "fcvtl %0.4s, %1.4h", x); }
INLINE vu16 vector_to_fp16(vfp32 x) { return UNARY(vu16, "fcvtn %0.4h, %1.4s", x); }
#define HAS_FP16
#else
// Bit l is set if lane l is.
INLINE uint32_t lane_bits(vi32 mask) {
    uint32_t bits = 0;
    UNROLLED for (int l = 0; l < W; l++) bits |= mask[l] & 1 << l;
    return bits;
}
INLINE vu32 high_products(vu32 a, vu32 b) { return LANEWISE(vu32, W, (uint64_t)a[l] * b[l] >> 32); }
#endif
