// Attention with no mask and 16-bit products, which x86 multiplies twice as fast as floats. An int8
// model uses it for long sources, where attention is a fifth of the encoder's time. The rounding
// here is about a thirtieth of that in the model's GEMMs.
#pragma once
#include "attention.h"

#ifdef HAS_INT16_PRODUCTS
// With fewer keys, rounding them takes about as long as it saves.
#define FEWEST_INT16_KEYS 128
// The largest level of a value, and the sum of a query's weights. Their product fits in 30 bits.
#define VALUE_LEVELS 4095
#define WEIGHTS_SUM (1 << 18)

// `to` may be the same array as `from`.
INLINE void round_to_int16(const float *from, int64_t size, float scale, void *to) {
    typedef int16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES)
        *(Shorts *)((int16_t *)to + i) =
            __builtin_convertvector(nearest_ints(*(const Floats *)(from + i) * scale), Shorts);
    for (; i < size; i++) ((int16_t *)to)[i] = nearest_ints(broadcast(from[i] * scale))[0];
}

// It is NaN if any value is, and so passes that on to the results.
static float largest_in(StridedView rows, int64_t width) {
    float top = 0;
    for (int64_t row = 0; row < rows.count; row++) {
        // Rows lie pages apart, where the hardware does not prefetch.
        prefetch((char *)row_of(rows, row + TILE_ROWS), 4 * width);
        float own = largest_magnitude(row_of(rows, row), width);
        if (own > top || isnan(own)) top = own;
    }
    return top;
}

// Replace each x with e^(x - top), and return their sum. The error of 6e-5 is near that of 16 bits,
// and spares a third of the work of `exponentials`.
INLINE float rough_exponentials(float *row, int64_t size, float top) {
    Floats sums = {0};
    for (Floats *at = (Floats *)row; at < (Floats *)(row + size); at++) {
        Floats power = greater(broadcast(-60), (*at - top) * 1.44269504f);
        Ints whole = nearest_ints(power);
        Floats rest = power - __builtin_convertvector(whole, Floats);
        Floats series = 0.24022651f + rest * (0.05550411f + rest * 0.00961813f);
        series = 1 + rest * (0.69314718f + rest * series);
        sums += *at = series * (Floats)((whole + 127) << 23);
    }
    return sum_of_lanes(sums);
}

// [pairs of keys, width] words, each with a feature of two adjacent values.
static void pair_values(StridedView values, int64_t width, float scale, Word *restrict to) {
    for (int64_t key = 0; key < values.count; key += 2, to += width) {
        // A last value that has no partner is repeated, with a weight of 0.
        const float *even = row_of(values, key),
                    *odd = row_of(values, MIN(key + 1, values.count - 1));
#pragma omp simd
        for (int64_t i = 0; i < width; i++)
            to[i].group = ((int32_t)rintf(even[i] * scale) & 0xffff)
                          | (uint32_t)(int32_t)rintf(odd[i] * scale) << 16;
    }
}

// Each query is overwritten by its result, and each value is `gap` floats after its key. The head's
// width is even. `room` has as many floats as the keys and values take in whole panels.
static void int16_attention(const Head *head, StridedView queries, StridedView keys, int64_t gap,
                            float *scratch, float *room) {
    int64_t width = head->width, steps = width / 2, padded = ROUND_UP(keys.count, PANEL);
    StridedView values = {keys.first + gap, keys.stride, keys.count};
    // The largest level of a query or a key with which a score cannot overflow.
    float levels = floorf(sqrtf(INT32_MAX / width)) - 1;
    float key_step = largest_in(keys, width) / levels;
    float value_step = largest_in(values, width) / VALUE_LEVELS;
    float *paired = room, *packed = room + padded * steps;
    StridedView rounded = {packed + padded * steps, steps, keys.count};
    for (int64_t key = 0; key < keys.count; key++)
        round_to_int16(row_of(keys, key), width, 1 / key_step, row_of(rounded, key));
    pack_keys(FLOAT32, rounded, steps, (char *)packed);
    pair_values(values, width, 1 / value_step, (Word *)paired);

    float *scores = scratch, *mixed = scratch + TILE_ROWS * padded;
    for (int64_t top = 0; top < queries.count; top += TILE_ROWS) {
        int rows = MIN(queries.count - top, TILE_ROWS);
        Word inputs[TILE_ROWS][steps];
        float query_steps[TILE_ROWS], result_steps[TILE_ROWS];
        for (int row = 0; row < rows; row++) {
            const float *query = row_of(queries, top + row);
            prefetch((char *)row_of(queries, top + row + TILE_ROWS), 4 * width);
            query_steps[row] = largest_magnitude(query, width) / levels;
            round_to_int16(query, width, 1 / query_steps[row], inputs[row]);
        }
        score_keys(strided_int16_tile, rows, (Tile){inputs[0], steps, steps},
                   (KeyValues){packed, .length = keys.count}, scores);
        for (int row = 0; row < rows; row++) {
            Head own = *head;
            own.scale *= query_steps[row] * key_step;
            float *weights = scores + row * padded;
            int64_t size = ROUND_UP(keys.count, LANES);
            float best = finish_scores(&own, weights, keys.count, top + row);
            float sum = rough_exponentials(weights, size, best);
            float scale = MIN(INT16_MAX, WEIGHTS_SUM / sum);
            round_to_int16(weights, size, scale, weights);
            result_steps[row] = value_step / (scale * sum);
        }
        Tile by_values = {(Word *)scores,          padded,           (keys.count + 1) / 2,
                          .step_bytes = 4 * width, .outputs = mixed, .output_stride = PANEL};
        for (int64_t i = 0; i < width; i += PANEL) {
            by_values.fetch = by_values.weights = (char *)(paired + i);
            strided_int16_tile(rows, &by_values);
            for (int row = 0; row < rows; row++)
                for (int64_t lane = 0; lane < MIN(width - i, PANEL); lane++)
                    row_of(queries, top + row)[i + lane] =
                        mixed[row * PANEL + lane] * result_steps[row];
        }
    }
}
#endif
