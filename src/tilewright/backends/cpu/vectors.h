// Vectors of W lanes, whatever the element's width. A mask has all 32 bits of a lane set or clear.
// The x86 forms are inline assembly because <immintrin.h> alone takes longer to compile than a kernel.
#define VECTOR(name, element, lanes) typedef element name __attribute__((vector_size(lanes * sizeof(element))))
VECTOR(vi8, int8_t, W); VECTOR(vi16, int16_t, W); VECTOR(vi32, int32_t, W); VECTOR(vi64, int64_t, W);
VECTOR(vu8, uint8_t, W); VECTOR(vu16, uint16_t, W); VECTOR(vu32, uint32_t, W); VECTOR(vu64, uint64_t, W);
VECTOR(vfp32, float, W); VECTOR(vfp64, double, W);
VECTOR(half_vi64, int64_t, W / 2); VECTOR(half_vu64, uint64_t, W / 2); VECTOR(half_vfp64, double, W / 2);

#if W == 16
#define EACH_LANE(f, d) f(0, d), f(1, d), f(2, d), f(3, d), f(4, d), f(5, d), f(6, d), f(7, d), \
                        f(8, d), f(9, d), f(10, d), f(11, d), f(12, d), f(13, d), f(14, d), f(15, d)
#elif W == 8
#define EACH_LANE(f, d) f(0, d), f(1, d), f(2, d), f(3, d), f(4, d), f(5, d), f(6, d), f(7, d)
#else
#define EACH_LANE(f, d) f(0, d), f(1, d), f(2, d), f(3, d)
#endif
#define FLIP_BIT(lane, bit) ((lane) ^ (bit))
#define SAME(lane, x) (x)

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(indices, a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif

#define LANE_NUMBERS ((vi32){EACH_LANE(FLIP_BIT, 0)})
#define SPLAT(type, x) ((type){EACH_LANE(SAME, x)})
#define CONVERT(x, type) __builtin_convertvector(x, type)
#define EXCHANGE(bits, x, distance) SHUFFLE(bits, x, x, EACH_LANE(FLIP_BIT, distance))
#define SELECT(type, bits, mask, a, b) \
    ({ bits m_ = CONVERT(mask, bits); (type)((m_ & (bits)(a)) | (~m_ & (bits)(b))); })
#define LOAD(type, from) ({ type v_; __builtin_memcpy(&v_, from, sizeof v_); v_; })
#define LOAD_PART(type, from, count) ({ type v_ = {0}; __builtin_memcpy(&v_, from, (count) * sizeof v_[0]); v_; })
#define STORE(to, x, count) ({ __typeof__(x) s_ = (x); __builtin_memcpy(to, &s_, (count) * sizeof s_[0]); })
#define LANEWISE(type, count, scalar) ({ type r_ = {0}; for (int l = 0; l < (count); l++) r_[l] = (scalar); r_; })

// GCC compares a vector that is wider than a register lane by lane.
#define COMPARE_HALVES(type, a, op, b) ({ \
    union { type whole; half_##type half[2]; } a_ = {a}, b_ = {b}; \
    union { half_vi64 half[2]; vi64 whole; } c_ = {{a_.half[0] op b_.half[0], a_.half[1] op b_.half[1]}}; \
    CONVERT(c_.whole, vi32); })

INLINE vfp32 choose(vi32 mask, vfp32 a, vfp32 b) { return SELECT(vfp32, vi32, mask, a, b); }
INLINE vfp32 floats(float x) { return SPLAT(vfp32, x); }

#if defined(USE_AVX512) || defined(USE_AVX2)
#define UNARY(type, instruction, x) ({ type r_; __asm__(instruction " %1, %0" : "=v"(r_) : "v"(x)); r_; })
#define BINARY(type, instruction, a, b) \
    ({ type r_; __asm__(instruction " %2, %1, %0" : "=v"(r_) : "v"(a), "v"(b)); r_; })
#ifdef USE_AVX512
#define ROUND(mode, x) UNARY(vfp32, "vrndscaleps $" #mode ",", x)
INLINE vu16 low_halves(vu32 x) { return UNARY(vu16, "vpmovdw", x); }
#else
#define ROUND(mode, x) UNARY(vfp32, "vroundps $" #mode ",", x)
INLINE vu16 low_halves(vu32 x) {
    vu16 upper = UNARY(vu16, "vextracti128 $1,", x), packed;
    __asm__("vpackusdw %2, %x1, %0" : "=x"(packed) : "x"(x), "x"(upper));
    return packed;
}
#endif
INLINE vu32 zero_extend(vu16 x) { vu32 r; __asm__("vpmovzxwd %1, %0" : "=v"(r) : "vm"(x)); return r; }
// GCC spills a product's accumulators around the assembly form, and clang's builtins differ.
INLINE vfp32 multiply_add(vfp32 a, vfp32 b, vfp32 c) {
#if defined(__clang__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#elif defined(USE_AVX512)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, (uint16_t)-1, 4);  // every lane, in the current rounding mode
#else
    return __builtin_ia32_vfmaddps256(a, b, c);
#endif
}
// Each gives `b` where either is NaN.
INLINE vfp32 greater(vfp32 a, vfp32 b) { return BINARY(vfp32, "vmaxps", a, b); }
INLINE vfp32 lesser(vfp32 a, vfp32 b) { return BINARY(vfp32, "vminps", a, b); }
INLINE vfp32 vector_fma(vfp32 a, vfp32 b, vfp32 c) { return multiply_add(a, b, c); }
INLINE vfp32 vector_sqrt(vfp32 x) { return UNARY(vfp32, "vsqrtps", x); }
INLINE vfp32 vector_rint(vfp32 x) { return ROUND(8, x); }
INLINE vfp32 vector_floor(vfp32 x) { return ROUND(9, x); }
INLINE vfp32 vector_ceil(vfp32 x) { return ROUND(10, x); }
INLINE vfp32 vector_trunc(vfp32 x) { return ROUND(11, x); }
INLINE vfp32 vector_from_fp16(vu16 x) { return UNARY(vfp32, "vcvtph2ps", x); }
INLINE vu16 vector_to_fp16(vfp32 x) { return UNARY(vu16, "vcvtps2ph $0,", x); }
#else
INLINE vu16 low_halves(vu32 x) { return CONVERT(x, vu16); }
INLINE vu32 zero_extend(vu16 x) { return CONVERT(x, vu32); }
INLINE vfp32 multiply_add(vfp32 a, vfp32 b, vfp32 c) { return a * b + c; }
INLINE vfp32 greater(vfp32 a, vfp32 b) { return choose(a > b, a, b); }
INLINE vfp32 lesser(vfp32 a, vfp32 b) { return choose(a < b, a, b); }
INLINE vfp32 vector_fma(vfp32 a, vfp32 b, vfp32 c) { return LANEWISE(vfp32, W, __builtin_fmaf(a[l], b[l], c[l])); }
INLINE vfp32 vector_sqrt(vfp32 x) { return LANEWISE(vfp32, W, __builtin_sqrtf(x[l])); }
INLINE vfp32 vector_rint(vfp32 x) { return LANEWISE(vfp32, W, __builtin_rintf(x[l])); }
INLINE vfp32 vector_floor(vfp32 x) { return LANEWISE(vfp32, W, __builtin_floorf(x[l])); }
INLINE vfp32 vector_ceil(vfp32 x) { return LANEWISE(vfp32, W, __builtin_ceilf(x[l])); }
INLINE vfp32 vector_trunc(vfp32 x) { return LANEWISE(vfp32, W, __builtin_truncf(x[l])); }
INLINE vfp32 vector_from_fp16(vu16 x) { return LANEWISE(vfp32, W, from_fp16(x[l])); }
INLINE vu16 vector_to_fp16(vfp32 x) { return LANEWISE(vu16, W, to_fp16(x[l])); }
#endif

// The nearest bf16 is the upper half of each lane.
INLINE vu32 bf16_rounded(vfp32 x) {
    vu32 bits = (vu32)x;
    return (bits + 0x7fff + (bits >> 16 & 1)) | (vu32)(x != x);
}
INLINE vfp32 vector_from_bf16(vu16 x) { return (vfp32)(zero_extend(x) << 16); }
INLINE vu16 vector_to_bf16(vfp32 x) { return low_halves(bf16_rounded(x) >> 16); }
INLINE vfp32 vector_through_bf16(vfp32 x) { return (vfp32)(bf16_rounded(x) & 0xffff0000); }

INLINE vi32 vector_to_i32(vfp32 x) {
    vi32 inside = CONVERT(greater(choose(x < 0x1p31f, x, floats(0)), floats(-0x1p31f)), vi32);
    return inside | ((x >= 0x1p31f) & 0x7fffffff);
}

// A double holds the quotient of two 32-bit integers closely enough to truncate it exactly.
INLINE vi32 vector_quot(vi32 a, vi32 b) {
    vi32 special = (b == 0) | (b == -1), divisor = SELECT(vi32, vi32, special, SPLAT(vi32, 1), b);
    return SELECT(vi32, vi32, special, (vu32)a * (vu32)b, CONVERT(CONVERT(a, vfp64) / CONVERT(divisor, vfp64), vi32));
}
INLINE vi32 vector_rem(vi32 a, vi32 b) { return (vi32)((vu32)a - (vu32)vector_quot(a, b) * (vu32)b) & (b != 0); }
