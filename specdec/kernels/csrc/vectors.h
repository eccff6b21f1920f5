// Vector types, and the few operations that depend on the instruction set. x86.h and neon.h each
// define these, and no other file but amx.h has intrinsics:
//
//   load_bytes, multiply_add  In each 32-bit lane, add the dot product of GROUP int8 weights and
//                             GROUP inputs of the type `Quantized`. Loading adds WEIGHT_OFFSET to
//                             each weight, and `sum_staged` subtracts its effect.
//   multiply_add_nibbles      The same for four 4-bit weights and int8 inputs. After at most eight
//                             calls, `total_of_nibbles` gives each lane's sum.
//   multiply_add_pairs        The same for two int16 weights and inputs. It exists only where it
//                             beats floats, as HAS_INT16_PRODUCTS says.
//   add_products              sums += *input * {low, high}, rounded once.
//   lesser, greater           Each gives its second argument where either is NaN.
//   interleaved               The lanes of two vectors in turns, from the low or high half of each.
//   nonzero_lanes             A bit for each lane, which is set unless all its bits are clear.
//   broadcast, nearest_ints, sum_of_lanes, max_of_lanes, load_halves, write_halves, half_of,
//   float_of
//   converts_beside_products  Whether `load_halves` runs on other units than `add_products`.
//   prefetch_to_write         Fetch a cache line, and take it from the other cores.
//   spin                      Tell the CPU that this thread is waiting in a loop.
//   has_instructions          Whether this CPU runs the build.
#pragma once
#include <string.h>

#include "checks.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

// The accumulators of a GEMM tile, TILE_ROWS by two vectors, fill most of the registers.
#if defined(__aarch64__)
#define LANES 4
#define TILE_ROWS 12
#elif defined(WITH_AVX512)
#define LANES 16
#define TILE_ROWS 12
#else
#define LANES 8
#define TILE_ROWS 6
#endif
#define PANEL (2 * LANES)

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef __aarch64__
#include "neon.h"
#else
#include "x86.h"
#endif

// Prefetch into L2, which can have more misses outstanding than L1.
INLINE void prefetch(const char *at, int bytes) {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(at + line, 0, 2);
}

// The nearest float16 values, or the largest one where that would overflow.
INLINE void store_halves(const float *from, int64_t size, uint16_t *to) {
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) {
        Floats own = *(const Floats *)(from + i);
        write_halves(greater(broadcast(-65504), lesser(broadcast(65504), own)), to + i);
    }
    for (; i < size; i++) to[i] = half_of(MAX(-65504, MIN(65504, from[i])));
}

int64_t panel_width(void) { return PANEL; }
int64_t group_size(void) { return GROUP; }
int64_t runs_here(void) { return has_instructions(); }
