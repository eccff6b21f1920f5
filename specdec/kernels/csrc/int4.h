// Weights rounded to 4 bits, for drafting. A pass reads 5 bits a weight, with the scales.
//
// Inputs come in blocks of INT4_BLOCK. For each output, a block of weights is `minimum + scale *
// level`, with levels from 0 to 15. A block takes INT4_STEPS steps, of one vector of weights and
// one word of staged inputs each:
//
//   step     a lane of the weights                                   the word of the inputs
//   0 to 7   4 bytes: an output's levels in the low nibbles, and     4 inputs, as int8
//            those of the output LANES later in the high nibbles
//   8        the two outputs' scales, as bfloat16                    the inputs' scale
//   9        their minimums, as bfloat16                             the inputs' sum
//
// Inputs have a scale for each block too, so that one outlier spoils few of the others.
#pragma once
#include "rows.h"

enum { INT4_BLOCK = 32, INT4_SCALE = INT4_BLOCK / 4, INT4_OFFSET, INT4_STEPS };

INLINE int64_t int4_steps(int64_t inputs) {
    return ROUND_UP(inputs, INT4_BLOCK) / INT4_BLOCK * INT4_STEPS;
}

// One of the two bfloat16 values in each lane.
INLINE Floats bfloat16_at(Ints pairs, int half) { return (Floats)(pairs >> 16 * half << 16); }

static void stage_for_int4(const float *values, int64_t size, Word *words) {
    for (int64_t first = 0; first < size; first += INT4_BLOCK, words += INT4_STEPS) {
        float block[INT4_BLOCK] = {0};
        if (first + INT4_BLOCK <= size) memcpy(block, values + first, sizeof(block));
        else memcpy(block, values + first, (size - first) * sizeof(float));
        int8_t *restrict levels = (int8_t *)words;
        float top = largest_magnitude(block, INT4_BLOCK), inverse = 127 / top;
        int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < INT4_BLOCK; i++) {
            int32_t level = (int32_t)rintf(block[i] * inverse);
            levels[i] = level;
            sum += level;
        }
        words[INT4_SCALE].real = top / 127;
        words[INT4_OFFSET].real = top / 127 * sum;
    }
}

// Add one block of one row's inputs, times a panel's weights, to the row's sums.
INLINE void add_int4_block(const Ints *weights, const Word *inputs, Floats sums[2]) {
    for (int half = 0; half < 2; half++) {
        Ints levels = {0};
#pragma GCC unroll 8
        for (int step = 0; step < INT4_SCALE; step++) {
            Ints nibbles = weights[step] >> 4 * half & 0x0f0f0f0f;
            levels = multiply_add_nibbles(levels, nibbles, inputs[step].group);
        }
        Floats scales = bfloat16_at(weights[INT4_SCALE], half) * inputs[INT4_SCALE].real;
        sums[half] += __builtin_convertvector(total_of_nibbles(levels), Floats) * scales;
        sums[half] += bfloat16_at(weights[INT4_OFFSET], half) * inputs[INT4_OFFSET].real;
    }
}

// Round one block of a panel, given as [count, PANEL] floats, to the nearest levels.
static void round_int4_block(const float *values, int count, Ints *rounded) {
    memset(rounded, 0, INT4_STEPS * sizeof(Ints));
    for (int half = 0; half < 2; half++) {
        const float *own = values + half * LANES;
        Floats low = *(const Floats *)own, high = low;
        for (int i = 1; i < count; i++) {
            low = lesser(low, *(const Floats *)(own + i * PANEL));
            high = greater(high, *(const Floats *)(own + i * PANEL));
        }
        // The levels are chosen for the scales and minimums as they are stored.
        Floats parts[] = {[INT4_SCALE] = (high - low) / 15 + 1e-30f, [INT4_OFFSET] = low};
        for (int step = INT4_SCALE; step < INT4_STEPS; step++) {
            Ints bits = ((Ints)parts[step] + 0x8000) >> 16 & 0xffff;
            rounded[step] |= bits << 16 * half;
        }
        Floats inverse = 1 / bfloat16_at(rounded[INT4_SCALE], half), zeros = {0};
        low = bfloat16_at(rounded[INT4_OFFSET], half);
        for (int i = 0; i < count; i++) {
            Floats level = (*(const Floats *)(own + i * PANEL) - low) * inverse + 0.5f;
            level = lesser(greater(level, zeros), zeros + 15);
            rounded[i / 4] |= __builtin_convertvector(level, Ints) << (i % 4 * 8 + 4 * half);
        }
    }
}
