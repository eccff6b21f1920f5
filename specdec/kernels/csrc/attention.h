// Attention for one head of one sequence.
#pragma once
#include "gemm.h"

// Below this many floats, waking a second thread takes longer than the copy.
#define MIN_PARALLEL_COPY 32768

typedef struct {
    int64_t width;
    float scale;
    // The relative position bias, [2 * reach + 1], or NULL. It is indexed by the key's position
    // minus the query's, clamped to `reach` in each direction.
    const float *bias;
    int64_t reach;
} Head;

// One head's keys and values. For `full_attention`, the keys are packed in panels, like weights.
typedef struct {
    float *keys, *values;
    int64_t length;
} KeyValues;

// One head's columns of a wider buffer: `count` rows, `stride` floats apart.
typedef struct {
    float *first;
    int64_t stride, count;
} StridedView;

// The floats of scratch that `full_attention` and `tree_attention` need for this many keys.
INLINE int64_t attention_scratch(int64_t keys) {
    return TILE_ROWS * (ROUND_UP(keys, PANEL) + PANEL);
}

// Pack keys into whole panels, and copy their values. In `from`, each value is `gap` floats after
// its key.
static void pack_kv(KeyValues memory, StridedView from, int64_t gap, int64_t width) {
    for (int64_t key = 0; key < ROUND_UP(from.count, PANEL); key++) {
        float *column = memory.keys + key / PANEL * PANEL * width + key % PANEL;
        const float *own = from.first + MIN(key, from.count - 1) * from.stride;
        for (int64_t i = 0; i < width; i++) column[i * PANEL] = own[i];
        if (key < from.count) memcpy(memory.values + key * width, own + gap, width * sizeof(float));
    }
}

typedef struct {
    int64_t first, length, slot;
} Source;

// Store the concatenated sources' keys and values, [tokens, 2, heads, width], in one layer's cache,
// [slots, 2, heads, capacity, width].
EXPORT int64_t store_sources(float *memory, const Source *sources, int64_t count, float *store,
                             int64_t heads, int64_t capacity, int64_t width, int64_t threads) {
    int64_t gap = heads * width;
#pragma omp parallel for num_threads(threads) if (count * capacity * gap > MIN_PARALLEL_COPY)
    for (int64_t task = 0; task < count * heads; task++) {
        const Source *source = &sources[task / heads];
        float *keys = store + (source->slot * 2 * heads + task % heads) * capacity * width;
        float *own = memory + source->first * 2 * gap + task % heads * width;
        StridedView from = {own, 2 * gap, source->length};
        pack_kv((KeyValues){keys, keys + capacity * gap, source->length}, from, gap, width);
    }
    return 1;
}

// Scale the scores of the query at `position`, add the position bias, and take the softmax.
static void attention_weights(const Head *head, float *scores, int64_t keys, int64_t position) {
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

// Attention with no mask. Each query is overwritten by its result. It reads up to PANEL floats past
// the end of the values, and ignores them.
static void full_attention(const Head *head, StridedView queries, KeyValues memory,
                           float *scratch) {
    int64_t padded = ROUND_UP(memory.length, PANEL), width = head->width;
    float *scores = scratch, *mixed = scratch + TILE_ROWS * padded;
    for (int64_t top = 0; top < queries.count; top += TILE_ROWS) {
        int rows = MIN(queries.count - top, TILE_ROWS);
        float *own = queries.first + top * queries.stride;
        Tile by_keys = {(Word *)own, queries.stride, width, .step_bytes = 4 * PANEL,
                        .fetch_step = 4 * PANEL, .output_stride = padded};
        for (int64_t key = 0; key < padded; key += PANEL) {
            by_keys.weights = (char *)(memory.keys + key * width);
            by_keys.fetch = by_keys.weights + PREFETCH_BYTES;
            by_keys.outputs = scores + key;
            microkernel(rows, FLOAT32, &by_keys);
        }
        for (int row = 0; row < rows; row++)
            attention_weights(head, scores + row * padded, memory.length, top + row);
        Tile by_values = {(Word *)scores, padded, memory.length, .step_bytes = 4 * width,
                          .fetch_step = 4 * width, .outputs = mixed, .output_stride = PANEL};
        for (int64_t i = 0; i < width; i += PANEL) {
            by_values.weights = (char *)(memory.values + i);
            by_values.fetch = by_values.weights + 2 * PREFETCH_BYTES;
            microkernel(rows, FLOAT32, &by_values);
            for (int row = 0; row < rows; row++)
                memcpy(own + row * queries.stride + i, mixed + row * PANEL,
                       4 * MIN(width - i, PANEL));
        }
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
#define CELL(key) (((key) < cached ? (key) : cached + path[(key) - cached]) * width)
        float *query = queries.first + token * queries.stride;
        memcpy(cache.keys + CELL(keys - 1), query + gap, width * sizeof(float));
        memcpy(cache.values + CELL(keys - 1), query + 2 * gap, width * sizeof(float));
        for (int64_t key = 0; key < keys; key++)
            weights[key] = dot(query, cache.keys + CELL(key), width);
        attention_weights(head, weights, keys, keys - 1);
        memset(query, 0, width * sizeof(float));
        for (int64_t key = 0; key < keys; key++)
            add_scaled(query, cache.values + CELL(key), weights[key], width);
    }
}
