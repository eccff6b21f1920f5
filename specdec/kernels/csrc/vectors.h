// Vector types and intrinsics: everything that depends on the instruction set.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>
#ifdef WITH_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

// The accumulators of a GEMM tile, TILE_ROWS by two vectors, fill most of the registers.
#ifdef WITH_AVX512
#define LANES 16
#define TILE_ROWS 12
#define INTRINSIC(name) _mm512_##name
typedef __m512i Register;
#else
#define LANES 8
#define TILE_ROWS 6
#define INTRINSIC(name) _mm256_##name
typedef __m256i Register;
#endif
#define PANEL (2 * LANES)

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// In each 32-bit lane, `multiply_add` adds the dot product of GROUP weights and GROUP inputs.
#if defined(WITH_VNNI)
#define GROUP 4
typedef int8_t Quantized;
// VNNI needs unsigned weights, so loading adds this offset and `sum_staged` subtracts its effect.
#define WEIGHT_OFFSET 128
INLINE Ints load_bytes(const void *at) { return *(const Ints *)at ^ (int32_t)0x80808080; }
INLINE Ints multiply_add(Ints sums, Ints weights, int32_t inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(inputs));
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
INLINE Ints multiply_add(Ints sums, Ints weights, int32_t inputs) {
    return sums + (Ints)_mm512_madd_epi16((__m512i)weights, _mm512_set1_epi32(inputs));
}
#else
INLINE Ints load_bytes(const void *at) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(at)); }
INLINE Ints multiply_add(Ints sums, Ints weights, int32_t inputs) {
    return sums + (Ints)_mm256_madd_epi16((__m256i)weights, _mm256_set1_epi32(inputs));
}
#endif
#endif

// In each lane, `multiply_add_nibbles` adds the dot product of four 4-bit weights and int8 inputs.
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

// Prefetch into L2, which can have more misses outstanding than L1.
INLINE void prefetch(const char *at, int bytes) {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(at + line, 0, 2);
}

// Each gives `b` where either is NaN.
INLINE Floats lesser(Floats a, Floats b) { return INTRINSIC(min_ps)(a, b); }
INLINE Floats greater(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE Floats broadcast(float value) { return INTRINSIC(set1_ps)(value); }

// sums += *input * {low, high}. With `reads_twice`, AVX-512 broadcasts the input within each of the
// two instructions, which compilers will not do.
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
INLINE float sum_of_lanes(Floats lanes) { return _mm512_reduce_add_ps(lanes); }
INLINE float max_of_lanes(Floats lanes) { return _mm512_reduce_max_ps(lanes); }
#else
INLINE Floats load_halves(const void *at) { return (Floats)_mm256_cvtph_ps(_mm_loadu_si128(at)); }
#define REDUCE(lanes, combine)                                                             \
    __m128 four = combine(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1)); \
    __m128 two = combine(four, _mm_movehl_ps(four, four));                                 \
    return _mm_cvtss_f32(combine(two, _mm_movehdup_ps(two)))
INLINE float sum_of_lanes(Floats lanes) { REDUCE(lanes, _mm_add_ps); }
INLINE float max_of_lanes(Floats lanes) { REDUCE(lanes, _mm_max_ps); }
#endif

// The nearest float16 values, or the largest one where that would overflow.
INLINE void store_halves(const float *from, int64_t size, uint16_t *to) {
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) {
        Floats own = greater(broadcast(-65504), lesser(broadcast(65504), *(Floats *)(from + i)));
        __auto_type halves = INTRINSIC(cvtps_ph)(own, 0);
        memcpy(to + i, &halves, sizeof(halves));
    }
    for (; i < size; i++) to[i] = _cvtss_sh(MAX(-65504, MIN(65504, from[i])), 0);
}

EXPORT int64_t panel_width(void) { return PANEL; }
EXPORT int64_t group_size(void) { return GROUP; }

#ifdef WITH_AMX
// Linux gives a process these registers only on request: ARCH_REQ_XCOMP_PERM for XTILEDATA.
static int may_use_amx(void) { return !syscall(SYS_arch_prctl, 0x1023, 18); }
#endif

EXPORT int64_t runs_here(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")
#ifdef WITH_AVX512
           && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")
           && __builtin_cpu_supports("avx512vl")
#endif
#ifdef WITH_VNNI
           && __builtin_cpu_supports("avx512vnni")
#endif
#ifdef WITH_AMX
           && __builtin_cpu_supports("amx-int8") && may_use_amx()
#endif
        ;
}
