// The operations of vectors.h in AVX2 and AVX-512, with or without VNNI.
#pragma once
#include <cpuid.h>
#include <immintrin.h>
#ifdef WITH_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#ifdef WITH_AVX512
#define INTRINSIC(name) _mm512_##name
#define DOT_PRODUCT(name) _mm512_##name##_epi32
typedef __m512i Register;
#else
#define INTRINSIC(name) _mm256_##name
#define DOT_PRODUCT(name) _mm256_##name##_avx_epi32
typedef __m256i Register;
#endif

#define HAS_INT16_PRODUCTS
INLINE Ints multiply_add_pairs(Ints sums, Ints weights, int32_t inputs) {
#ifdef WITH_VNNI
    return (Ints)DOT_PRODUCT(dpwssd)((Register)sums, (Register)weights,
                                     INTRINSIC(set1_epi32)(inputs));
#else
    return sums + (Ints)INTRINSIC(madd_epi16)((Register)weights, INTRINSIC(set1_epi32)(inputs));
#endif
}

#if defined(WITH_VNNI)
#define GROUP 4
typedef int8_t Quantized;
// VNNI needs unsigned weights.
#define WEIGHT_OFFSET 128
INLINE Ints load_bytes(const void *at) { return *(const Ints *)at ^ (int32_t)0x80808080; }
INLINE Ints multiply_add(Ints sums, Ints weights, int32_t inputs) {
    return (Ints)DOT_PRODUCT(dpbusd)((Register)sums, (Register)weights,
                                     INTRINSIC(set1_epi32)(inputs));
}
#else
// Without VNNI, the 8-bit multiply-add saturates. The 16-bit one is exact and just as fast.
#define GROUP 2
typedef int16_t Quantized;
#define WEIGHT_OFFSET 0
#ifdef WITH_AVX512
INLINE Ints load_bytes(const void *at) {
    return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(at));
}
#else
INLINE Ints load_bytes(const void *at) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(at)); }
#endif
INLINE Ints multiply_add(Ints sums, Ints weights, int32_t inputs) {
    return multiply_add_pairs(sums, weights, inputs);
}
#endif

// Without VNNI, a lane holds two 16-bit sums, which eight calls cannot overflow.
#if defined(WITH_VNNI)
INLINE Ints multiply_add_nibbles(Ints sums, Ints weights, int32_t inputs) {
    return multiply_add(sums, weights, inputs);
}
INLINE Ints total_of_nibbles(Ints sums) { return sums; }
#else
INLINE Ints multiply_add_nibbles(Ints sums, Ints weights, int32_t inputs) {
    Register products = INTRINSIC(maddubs_epi16)((Register)weights, INTRINSIC(set1_epi32)(inputs));
    return (Ints)INTRINSIC(add_epi16)((Register)sums, products);
}
INLINE Ints total_of_nibbles(Ints sums) {
    return (Ints)INTRINSIC(madd_epi16)((Register)sums, INTRINSIC(set1_epi16)(1));
}
#endif

INLINE Floats lesser(Floats a, Floats b) { return INTRINSIC(min_ps)(a, b); }
INLINE Floats greater(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE Floats broadcast(float value) { return INTRINSIC(set1_ps)(value); }
INLINE Ints nearest_ints(Floats values) { return (Ints)INTRINSIC(cvtps_epi32)(values); }

// With `reads_twice`, AVX-512 broadcasts the input within each of the two instructions, which
// compilers will not do.
INLINE void add_products(Floats sums[2], Floats low, Floats high, const float *input,
                         int reads_twice) {
#ifdef WITH_AVX512
    if (reads_twice) {
        __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums[0]) : "v"(low), "m"(*input));
        __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums[1]) : "v"(high), "m"(*input));
        return;
    }
#endif
    sums[0] = INTRINSIC(fmadd_ps)(broadcast(*input), low, sums[0]);
    sums[1] = INTRINSIC(fmadd_ps)(broadcast(*input), high, sums[1]);
}

#ifdef WITH_AVX512
INLINE Floats load_halves(const void *at) {
    return (Floats)_mm512_cvtph_ps(_mm256_loadu_si256(at));
}
INLINE Floats interleaved(Floats a, Floats b, int half) {
    Ints lanes = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return _mm512_permutex2var_ps(a, (__m512i)(lanes + 8 * half), b);
}
INLINE uint32_t nonzero_lanes(Ints lanes) {
    return _mm512_test_epi32_mask((Register)lanes, (Register)lanes);
}
INLINE float sum_of_lanes(Floats lanes) { return _mm512_reduce_add_ps(lanes); }
INLINE float max_of_lanes(Floats lanes) { return _mm512_reduce_max_ps(lanes); }
#else
INLINE Floats load_halves(const void *at) { return (Floats)_mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE Floats interleaved(Floats a, Floats b, int half) {
    __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return half ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
}
INLINE uint32_t nonzero_lanes(Ints lanes) { return _mm256_movemask_ps((__m256)(lanes != 0)); }
#define REDUCE(lanes, combine)                                                             \
    __m128 four = combine(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1)); \
    __m128 two = combine(four, _mm_movehl_ps(four, four));                                 \
    return _mm_cvtss_f32(combine(two, _mm_movehdup_ps(two)))
INLINE float sum_of_lanes(Floats lanes) { REDUCE(lanes, _mm_add_ps); }
INLINE float max_of_lanes(Floats lanes) { REDUCE(lanes, _mm_max_ps); }
#endif

INLINE void write_halves(Floats values, uint16_t *to) {
    __auto_type halves = INTRINSIC(cvtps_ph)(values, 0);
    memcpy(to, &halves, sizeof(halves));
}
INLINE uint16_t half_of(float value) { return _cvtss_sh(value, 0); }
INLINE float float_of(uint16_t half) { return _cvtsh_ss(half); }

INLINE int converts_beside_products(void) { return __builtin_cpu_is("amd"); }

// Compilers emit this only with a flag, but every CPU with AVX2 accepts it.
INLINE void prefetch_to_write(const float *at) { __asm__("prefetchw %0" : : "m"(*at)); }

INLINE void spin(void) { _mm_pause(); }

// Older compilers do not know these two features by name.
INLINE int has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

#ifdef WITH_AMX
// Linux gives a process these registers only on request: ARCH_REQ_XCOMP_PERM for XTILEDATA.
static int may_use_amx(void) {
    unsigned a, b, c, d;
    int has_int8_tiles = __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 25 & 1;
    return has_int8_tiles && !syscall(SYS_arch_prctl, 0x1023, 18);
}
#endif

static int has_instructions(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")
#ifdef WITH_AVX512
           && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")
           && __builtin_cpu_supports("avx512vl")
#endif
#if defined(WITH_VNNI) && defined(WITH_AVX512)
           && __builtin_cpu_supports("avx512vnni")
#elif defined(WITH_VNNI)
           && has_avx_vnni()
#endif
#ifdef WITH_AMX
           && may_use_amx()
#endif
        ;
}
