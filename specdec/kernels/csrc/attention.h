// Attention for one head of one sequence.
#pragma once
#include "gemm.h"

typedef struct {
    int64_t width;
    float scale;
    // The relative position bias, [2 * reach + 1], or NULL. It is indexed by the key's position
    // minus the query's, clamped to `reach` in each direction.
    const float *bias;
    int64_t reach;
} Head;

// One head's keys and values. For `full_attention`, the keys are packed in panels, like weights,
// and both may be stored as FLOAT16.
typedef struct {
    void *keys, *values;
    int64_t length;
    Storage storage;
    // The keys that this thread reads next, to prefetch, or NULL.
    const char *next_keys;
} KeyValues;

// The floats of scratch that `full_attention` and `tree_attention` need for this many keys.
INLINE int64_t attention_scratch(int64_t keys) {
    return TILE_ROWS * (ROUND_UP(keys, PANEL) + PANEL);
}

INLINE void pack_as(Storage storage, KeyValues memory, StridedView from, int64_t gap,
                    int64_t width) {
    for (int64_t key = 0; key < ROUND_UP(from.count, PANEL); key++) {
        int64_t column = key / PANEL * PANEL * width + key % PANEL;
        const float *own = row_of(from, MIN(key, from.count - 1));
        if (storage == FLOAT32) {
            for (int64_t i = 0; i < width; i++) ((float *)memory.keys)[column + i * PANEL] = own[i];
            if (key < from.count)
                memcpy((float *)memory.values + key * width, own + gap, 4 * width);
            continue;
        }
        uint16_t halves[width];
        store_halves(own, width, halves);
        for (int64_t i = 0; i < width; i++)
            ((uint16_t *)memory.keys)[column + i * PANEL] = halves[i];
        if (key < from.count)
            store_halves(own + gap, width, (uint16_t *)memory.values + key * width);
    }
}

// Pack keys into whole panels, and copy their values. In `from`, each value is `gap` floats after
// its key.
static void pack_kv(KeyValues memory, StridedView from, int64_t gap, int64_t width) {
    if (memory.storage == FLOAT32) pack_as(FLOAT32, memory, from, gap, width);
    else pack_as(FLOAT16, memory, from, gap, width);
}

// Scale the scores of the query at `position`, add the position bias, and take the softmax.
static void attention_weights(const Head *head, float *scores, int64_t keys, int64_t position) {
    if (head->scale != 1)
        for (int64_t key = 0; key < keys; key++) scores[key] *= head->scale;
    if (head->bias) {
        const float *by_offset = head->bias + head->reach;
        int64_t near = MIN(MAX(position - head->reach, 0), keys);
        int64_t far = MIN(position + head->reach, keys);
        for (int64_t key = 0; key < near; key++) scores[key] += by_offset[-head->reach];
        for (int64_t key = near; key < far; key++) scores[key] += by_offset[key - position];
        for (int64_t key = far; key < keys; key++) scores[key] += by_offset[head->reach];
    }
    softmax(scores, keys);
}

// `full_attention` reads keys and values in whole panels.
int64_t source_capacity(int64_t length, int64_t head_width) {
    return ROUND_UP(length, PANEL) + (head_width % PANEL ? PANEL : 0);
}

// Attention with no mask. Each query is overwritten by its result. It reads up to PANEL floats past
// the end of the values, and ignores them.
static void full_attention(const Head *head, StridedView queries, KeyValues memory,
                           float *scratch) {
    int64_t padded = ROUND_UP(memory.length, PANEL), width = head->width;
    int64_t size = memory.storage == FLOAT32 ? 4 : 2;
    Microkernel *microkernel = size == 4 ? strided_float32_tile : strided_float16_tile;
    float *scores = scratch, *mixed = scratch + TILE_ROWS * padded;
    for (int64_t top = 0; top < queries.count; top += TILE_ROWS) {
        int rows = MIN(queries.count - top, TILE_ROWS);
        float *own = queries.first + top * queries.stride;
        Tile by_keys = {(Word *)own,
                        queries.stride,
                        width,
                        .step_bytes = size * PANEL,
                        .fetch_step = size * PANEL,
                        .output_stride = padded};
        for (int64_t key = 0; key < padded; key += PANEL) {
            by_keys.weights = (char *)memory.keys + size * key * width;
            by_keys.fetch = (char *)memory.values + size * key * width;
            by_keys.outputs = scores + key;
            microkernel(rows, &by_keys);
        }
        for (int row = 0; row < rows; row++)
            attention_weights(head, scores + row * padded, memory.length, top + row);
        Tile by_values = {(Word *)scores,
                          padded,
                          memory.length,
                          .step_bytes = size * width,
                          .fetch_step = size * width,
                          .outputs = mixed,
                          .output_stride = PANEL};
        for (int64_t i = 0; i < width; i += PANEL) {
            by_values.weights = (char *)memory.values + size * i;
            by_values.fetch = memory.next_keys ? memory.next_keys + size * i : by_values.weights;
            microkernel(rows, &by_values);
            for (int row = 0; row < rows; row++)
                memcpy(own + row * queries.stride + i, mixed + row * PANEL,
                       4 * MIN(width - i, PANEL));
        }
    }
}

// The cache cell of a token's key: first the cached ones, then those on the token's path.
#define CELL(key) (((key) < cached ? (key) : cached + path[(key) - cached]) * width)

// Write the weighted sum of these many vectors of each value, whose sums stay in registers.
INLINE void mix_values(int vectors, const float *values, const float *weights, int64_t keys,
                       int64_t cached, const int64_t *path, int64_t width, float *to) {
    Floats sums[4] = {0};
    for (int64_t key = 0; key < keys; key++)
        for (int i = 0; i < vectors; i++)
            sums[i] += weights[key] * ((const Floats *)(values + CELL(key)))[i];
    memcpy(to, sums, vectors * sizeof(Floats));
}

INLINE void attend_to_path(const Head *head, int64_t width, float *query, KeyValues cache,
                           const int64_t *path, int64_t keys, float *weights) {
    const float *all_keys = cache.keys, *values = cache.values;
    int64_t cached = cache.length, i = 0;
    for (int64_t key = 0; key < keys; key++) {
        prefetch((const char *)(values + CELL(key)), 4 * width);
        if (cache.next_keys) prefetch(cache.next_keys + 4 * CELL(key), 4 * width);
        weights[key] = dot(query, all_keys + CELL(key), width);
    }
    attention_weights(head, weights, keys, keys - 1);
    for (; i + 4 * LANES <= width; i += 4 * LANES)
        mix_values(4, values + i, weights, keys, cached, path, width, query + i);
    for (; i + LANES <= width; i += LANES)
        mix_values(1, values + i, weights, keys, cached, path, width, query + i);
    for (; i < width; i++) {
        query[i] = 0;
        for (int64_t key = 0; key < keys; key++) query[i] += weights[key] * values[CELL(key) + i];
    }
}

// Add a block's keys and values to the cache, whose keys are not packed. Each token attends to the
// cached prefix and to its path: the block indices of its ancestors and itself, which are
// `paths[bounds[token]]` up to `paths[bounds[token + 1]]`. A query's key and value are `gap` and 2
// * `gap` floats after it.
static void tree_attention(const Head *head, StridedView queries, int64_t gap, const int64_t *paths,
                           const int64_t *bounds, KeyValues cache, float *weights) {
    int64_t width = head->width, cached = cache.length;
    for (int64_t token = 0; token < queries.count; token++) {
        const int64_t *path = paths + bounds[token];
        int64_t keys = cached + bounds[token + 1] - bounds[token];
        float *query = row_of(queries, token);
        memcpy((float *)cache.keys + CELL(keys - 1), query + gap, width * sizeof(float));
        memcpy((float *)cache.values + CELL(keys - 1), query + 2 * gap, width * sizeof(float));
        // Nearly every model's heads are this wide, and a constant lets the loops unroll.
        if (width == 64) attend_to_path(head, 64, query, cache, path, keys, weights);
        else attend_to_path(head, width, query, cache, path, keys, weights);
        cache.next_keys = NULL;
    }
}
