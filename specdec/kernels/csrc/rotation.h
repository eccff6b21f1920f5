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
#pragma GCC unroll 5
    for (; gap < block; gap *= 2) {
#pragma GCC unroll 16
        for (int64_t pair = 0; pair < count / 2; pair++) {
            Floats *low = vectors + pair + (pair & -gap), sum = low[0] + low[gap];
            low[gap] = low[0] - low[gap], low[0] = sum;
        }
    }
}

INLINE void rotate_block(const Floats *from, int count, Floats *to) {
    Floats vectors[LONGEST_ROTATION / LANES];
#pragma GCC unroll 32
    for (int i = 0; i < count; i++) {
        Floats own = lane_butterflies(lane_butterflies(from[i], 1), 2);
        if (LANES > 4) own = lane_butterflies(own, 4 % LANES);
        vectors[i] = LANES > 8 ? lane_butterflies(own, 8 % LANES) : own;
    }
    butterflies(vectors, count, 1, count);
#pragma GCC unroll 32
    for (int i = 0; i < count; i++) to[i] = vectors[i];
}

// Returns `to`, or `from` if a row of this size is left as it is.
static const float *rotated(const float *from, int64_t size, float *to) {
    int64_t block = rotation_size(size);
    if (block == 1) return from;
    for (int64_t i = 0; i < size; i += block) {
        const Floats *own = (const Floats *)(from + i);
        // A constant size keeps a block in registers.
        if (block == LONGEST_ROTATION)
            rotate_block(own, LONGEST_ROTATION / LANES, (Floats *)(to + i));
        else rotate_block(own, block / LANES, (Floats *)(to + i));
    }
    return to;
}
