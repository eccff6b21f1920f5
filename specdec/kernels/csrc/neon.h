// The operations of vectors.h in 64-bit Arm's NEON, with the dot-product instructions.
#pragma once
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#define GROUP 4
typedef int8_t Quantized;
#define WEIGHT_OFFSET 0

INLINE Ints load_bytes(const void *at) { return *(const Ints *)at; }
INLINE Ints multiply_add(Ints sums, Ints weights, int32_t inputs) {
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(inputs));
}
INLINE Ints multiply_add_nibbles(Ints sums, Ints weights, int32_t inputs) {
    return multiply_add(sums, weights, inputs);
}
INLINE Ints total_of_nibbles(Ints sums) { return sums; }

// NEON's own minimum and maximum treat a NaN the same on either side.
INLINE Floats lesser(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE Floats greater(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE Floats broadcast(float value) { return vdupq_n_f32(value); }
INLINE Ints nearest_ints(Floats values) { return vcvtnq_s32_f32(values); }

INLINE void add_products(Floats sums[2], Floats low, Floats high, const float *input,
                         int reads_twice) {
    sums[0] = vfmaq_n_f32(sums[0], low, *input);
    sums[1] = vfmaq_n_f32(sums[1], high, *input);
}

INLINE Floats interleaved(Floats a, Floats b, int half) {
    return half ? vzip2q_f32(a, b) : vzip1q_f32(a, b);
}
INLINE uint32_t nonzero_lanes(Ints lanes) {
    return vaddvq_s32((int32x4_t)((lanes != 0) & (Ints){1, 2, 4, 8}));
}
INLINE float sum_of_lanes(Floats lanes) { return vaddvq_f32(lanes); }
INLINE float max_of_lanes(Floats lanes) { return vmaxvq_f32(lanes); }

INLINE Floats load_halves(const void *at) { return vcvt_f32_f16((float16x4_t)vld1_u16(at)); }
INLINE void write_halves(Floats values, uint16_t *to) {
    vst1_u16(to, (uint16x4_t)vcvt_f16_f32(values));
}
INLINE uint16_t half_of(float value) {
    return vget_lane_u16((uint16x4_t)vcvt_f16_f32(broadcast(value)), 0);
}
INLINE float float_of(uint16_t half) { return vcvt_f32_f16((float16x4_t)vdup_n_u16(half))[0]; }

INLINE int converts_beside_products(void) { return 0; }

INLINE void prefetch_to_write(const float *at) { __builtin_prefetch(at, 1); }

INLINE void spin(void) { __asm__ volatile("yield"); }

static int has_instructions(void) {
#ifdef __linux__
    return !!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#else
    return 1;  // every Mac with an Arm CPU has them
#endif
}
