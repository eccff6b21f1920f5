// Attention for one head of one row.
#pragma once
#include "products.h"

// Fewer floats than this are copied sooner than a second thread wakes.
#define SHARED_COPY 32768

typedef struct {
    int64_t width;
    float scale;
    // [2 * reach + 1], by a key's position less the query's; or NULL.
    const float *bias;
    int64_t reach;
} Head;

// A head's keys and values. Where all are visible, the keys lie in panels, like weights.
typedef struct {
    float *keys, *values;
    int64_t length;
} Memory;

// Rows of one head's part of a wider buffer.
typedef struct {
    float *first;
    int64_t stride, count;
} Strip;

// How much `attend_to_all` and `attend_along_paths` need for this many keys.
INLINE int64_t attention_scratch(int64_t keys) {
    return TILE_ROWS * (ROUND_UP(keys, PANEL) + PANEL);
}

// `keys` holds whole panels. The values lie `gap` floats after their keys.
static void remember(Memory memory, Strip from, int64_t gap, int64_t width) {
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

// Sources' [tokens, 2, heads, width], end to end, go to a layer's [slots, 2, heads, room, width].
EXPORT int64_t store_sources(float *memory, const Source *sources, int64_t count, float *store,
                             int64_t heads, int64_t room, int64_t width, int64_t threads) {
    int64_t gap = heads * width;
#pragma omp parallel for num_threads(threads) if (count * room * gap > SHARED_COPY)
    for (int64_t task = 0; task < count * heads; task++) {
        const Source *source = &sources[task / heads];
        float *keys = store + (source->slot * 2 * heads + task % heads) * room * width;
        float *own = memory + source->first * 2 * gap + task % heads * width;
        Strip from = {own, 2 * gap, source->length};
        remember((Memory){keys, keys + room * gap, source->length}, from, gap, width);
    }
    return 1;
}

static void to_weights(const Head *head, float *scores, int64_t keys, int64_t position) {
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

// Each query is replaced by its result. Up to PANEL floats past the values are read, and unused.
static void attend_to_all(const Head *head, Strip queries, Memory memory, float *scratch) {
    int64_t padded = ROUND_UP(memory.length, PANEL), width = head->width;
    float *scores = scratch, *mixed = scratch + TILE_ROWS * padded;
    for (int64_t top = 0; top < queries.count; top += TILE_ROWS) {
        int rows = MIN(queries.count - top, TILE_ROWS);
        float *own = queries.first + top * queries.stride;
        Tile by_keys = {(Word *)own, queries.stride, width, .bytes_a_step = 4 * PANEL,
                        .ahead_step = 4 * PANEL, .output_stride = padded};
        for (int64_t key = 0; key < padded; key += PANEL) {
            by_keys.weights = (char *)(memory.keys + key * width);
            by_keys.ahead = by_keys.weights + PREFETCH_BYTES;
            by_keys.outputs = scores + key;
            multiply_tile(rows, FLOAT32, &by_keys);
        }
        for (int row = 0; row < rows; row++)
            to_weights(head, scores + row * padded, memory.length, top + row);
        Tile by_values = {(Word *)scores, padded, memory.length, .bytes_a_step = 4 * width,
                          .ahead_step = 4 * width, .outputs = mixed, .output_stride = PANEL};
        for (int64_t i = 0; i < width; i += PANEL) {
            by_values.weights = (char *)(memory.values + i);
            by_values.ahead = by_values.weights + 2 * PREFETCH_BYTES;
            multiply_tile(rows, FLOAT32, &by_values);
            for (int row = 0; row < rows; row++)
                memcpy(own + row * queries.stride + i, mixed + row * PANEL,
                       4 * MIN(width - i, PANEL));
        }
    }
}

// A block's tokens join the cache, whose keys are plain rows, and each attends to what was cached
// and to the cells on its path, which lie from `paths[bounds[token]]` to the next token's.
// A query's key and value lie `gap` and twice `gap` floats after it.
static void attend_along_paths(const Head *head, Strip queries, int64_t gap, const int64_t *paths,
                               const int64_t *bounds, Memory cache, float *weights) {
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
        to_weights(head, weights, keys, keys - 1);
        memset(query, 0, width * sizeof(float));
        for (int64_t key = 0; key < keys; key++)
            add_scaled(query, cache.values + CELL(key), weights[key], width);
    }
}
