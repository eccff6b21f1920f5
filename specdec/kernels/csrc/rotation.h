// The Walsh-Hadamard transform of a row of inputs, before it is rounded to int8. It mirrors
// `rotated` in linear.py, which says why.
#pragma once
#include "vectors.h"

// Each pair of lanes that are `gap` apart becomes its sum and its difference.
INLINE Floats lane_butterflies(Floats values, int gap) {
    Floats partners, signs;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++)
        partners[lane] = values[lane ^ gap], signs[lane] = lane & gap ? -1 : 1;
    return partners + signs * values;
}

// The size of the blocks that a row of this size is rotated in. It is 1 for no rotation.
INLINE int64_t rotation_size(int64_t size) {
    int64_t block = MIN(size & -size, LONGEST_ROTATION);
    return block < SHORTEST_ROTATION ? 1 : block;
}

// The same for pairs of vectors, at each gap from `gap` up to half of `block`.
INLINE void butterflies(Floats *vectors, int64_t count, int64_t gap, int64_t block) {
    for (; gap < block; gap *= 2) {
        for (Floats *low = vectors; low < vectors + count; low += gap) {
            for (Floats *end = low + gap; low < end; low++) {
                Floats sum = low[0] + low[gap];
                low[gap] = low[0] - low[gap], low[0] = sum;
            }
        }
    }
}

// Returns `to`, or `from` if a row of this size is left as it is.
static const float *rotated(const float *from, int64_t size, float *to) {
    if (rotation_size(size) == 1) return from;
    Floats *vectors = (Floats *)to;
    for (int64_t i = 0; i < size / LANES; i++) {
        Floats own = lane_butterflies(lane_butterflies(((const Floats *)from)[i], 1), 2);
        if (LANES > 4) own = lane_butterflies(own, 4 % LANES);
        vectors[i] = LANES > 8 ? lane_butterflies(own, 8 % LANES) : own;
    }
    butterflies(vectors, size / LANES, 1, rotation_size(size) / LANES);
    return to;
}
