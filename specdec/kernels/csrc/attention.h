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

// One head's keys and values, as FLOAT32 or FLOAT16. For `full_attention`, the keys are packed in
// panels, like weights. The last panel is only as wide as its keys, so that no padding is read.
typedef struct {
    void *keys, *values;
    int64_t length;
    Storage storage;
    // In bytes: how far on lie the keys and values that this thread reads next, to prefetch.
    int64_t ahead;
} KeyValues;

INLINE int64_t value_bytes(Storage storage) { return storage == FLOAT32 ? 4 : 2; }

INLINE Floats load_values(Storage storage, const char *at) {
    return storage == FLOAT32 ? *(const Floats *)at : load_halves(at);
}

INLINE void store_values(Storage storage, const float *from, int64_t size, char *to) {
    if (storage == FLOAT32) memcpy(to, from, size * sizeof(float));
    else store_halves(from, size, (uint16_t *)to);
}

// The floats of scratch that `full_attention` and `tree_attention` need for this many keys.
INLINE int64_t attention_scratch(int64_t keys) {
    return TILE_ROWS * (ROUND_UP(keys, PANEL) + PANEL);
}

// Swap rows and columns. Each round interleaves the first half of the rows with the second.
INLINE void transpose(Floats rows[LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats before[LANES];
        memcpy(before, rows, sizeof(before));
#pragma GCC unroll 16
        for (int row = 0; row < LANES; row++)
            rows[row] = interleaved(before[row / 2], before[(row + LANES) / 2], row % 2);
    }
}

// Up to LANES features of a panel's keys, from `first` on, as [features, PANEL] floats.
INLINE void key_columns(StridedView keys, int64_t first, int64_t count, Floats columns[LANES][2]) {
    for (int half = 0; half < 2; half++) {
        Floats rows[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            Floats own = {0};
            memcpy(&own, row_of(keys, MIN(half * LANES + i, keys.count - 1)) + first, 4 * count);
            rows[i] = own;
        }
        transpose(rows);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) columns[i][half] = rows[i];
    }
}

INLINE void pack_keys(Storage storage, StridedView from, int64_t width, char *packed) {
    int64_t size = value_bytes(storage);
    for (int64_t key = 0; key < from.count; key += PANEL) {
        StridedView keys = some_rows(from, key, PANEL);
        char *to = packed + size * key * width;
        for (int64_t first = 0; first < width; first += LANES) {
            Floats columns[LANES][2];
            if (first + LANES <= width) key_columns(keys, first, LANES, columns);
            else key_columns(keys, first, width - first, columns);
            // In a narrow panel, each step overwrites the spare lanes of the step before it.
            for (int64_t i = 0; i < MIN(width - first, LANES); i++, to += size * keys.count)
                store_values(storage, (float *)columns[i], PANEL, to);
        }
    }
}

INLINE void pack_as(Storage storage, KeyValues memory, StridedView from, int64_t gap,
                    int64_t width) {
    int64_t size = value_bytes(storage);
    pack_keys(storage, from, width, memory.keys);
    for (int64_t key = 0; key < from.count; key++)
        store_values(storage, row_of(from, key) + gap, width,
                     (char *)memory.values + size * key * width);
}

// Pack keys into whole panels, and copy their values. In `from`, each value is `gap` floats after
// its key.
static void pack_kv(KeyValues memory, StridedView from, int64_t gap, int64_t width) {
    if (memory.storage == FLOAT32) pack_as(FLOAT32, memory, from, gap, width);
    else pack_as(FLOAT16, memory, from, gap, width);
}

// The position bias of LANES adjacent keys, the first of which is at this offset from the query.
INLINE Floats biases_from(const Head *head, int64_t offset) {
    const float *by_offset = head->bias + head->reach;
    int64_t reach = head->reach, last = offset + LANES - 1;
    if (-reach <= offset && last <= reach) return *(const Floats *)(by_offset + offset);
    if (last <= -reach || reach <= offset) return broadcast(by_offset[offset < 0 ? -reach : reach]);
    Floats biases;
    for (int i = 0; i < LANES; i++) biases[i] = by_offset[MAX(MIN(offset + i, reach), -reach)];
    return biases;
}

// Scale the scores of the query at `position`, add the position bias, and fill the last vector
// with -infinity. Returns the highest score.
INLINE float finish_scores(const Head *head, float *scores, int64_t keys, int64_t position) {
    Floats tops = broadcast(-INFINITY), lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (int64_t key = 0; key < keys; key += LANES) {
        Floats own = *(Floats *)(scores + key) * head->scale;
        if (head->bias) own += biases_from(head, key - position);
        if (key + LANES > keys) own = where(lanes < (float)(keys - key), own, broadcast(-INFINITY));
        *(Floats *)(scores + key) = own, tops = greater(own, tops);
    }
    return max_of_lanes(tops);
}

INLINE void attention_weights(const Head *head, float *scores, int64_t keys, int64_t position) {
    float top = finish_scores(head, scores, keys, position);
    normalize_exponentials(scores, ROUND_UP(keys, LANES), top);
}

// Multiply the queries in a tile's inputs by packed keys: [rows, keys in whole panels].
INLINE void score_keys(Microkernel *microkernel, int rows, Tile tile, KeyValues memory,
                       float *scores) {
    int64_t size = value_bytes(memory.storage);
    tile.output_stride = ROUND_UP(memory.length, PANEL);
    for (int64_t key = 0; key < memory.length; key += PANEL) {
        tile.weights = (char *)memory.keys + size * key * tile.steps;
        tile.step_bytes = tile.fetch_step = size * MIN(memory.length - key, PANEL);
        tile.fetch = tile.weights + memory.ahead;
        tile.outputs = scores + key;
        microkernel(rows, &tile);
    }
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
    int64_t size = value_bytes(memory.storage);
    Microkernel *microkernel = size == 4 ? strided_float32_tile : strided_float16_tile;
    float *scores = scratch, *mixed = scratch + TILE_ROWS * padded;
    for (int64_t top = 0; top < queries.count; top += TILE_ROWS) {
        int rows = MIN(queries.count - top, TILE_ROWS);
        float *own = queries.first + top * queries.stride;
        score_keys(microkernel, rows, (Tile){(Word *)own, queries.stride, width}, memory, scores);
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
            by_values.fetch = by_values.weights + memory.ahead;
            microkernel(rows, &by_values);
            for (int row = 0; row < rows; row++)
                memcpy(own + row * queries.stride + i, mixed + row * PANEL,
                       4 * MIN(width - i, PANEL));
        }
        memory.ahead = 0;
    }
}

// Where a token's key lies in the cache: first the cached cells, then those on the token's path.
#define CELL(key) (((key) < cached ? (key) : cached + path[(key) - cached]) * width * size)

// Write the weighted sum of these many vectors of each value, whose sums stay in registers.
INLINE void mix_values(int vectors, Storage storage, const char *values, int64_t ahead,
                       const float *weights, int64_t keys, int64_t cached, const int64_t *path,
                       int64_t width, float *to) {
    int64_t size = value_bytes(storage);
    Floats sums[4] = {0};
    for (int64_t key = 0; key < keys; key++) {
        const char *value = values + CELL(key);
        if (ahead) prefetch(value + ahead, vectors * LANES * size);
        for (int i = 0; i < vectors; i++)
            sums[i] += weights[key] * load_values(storage, value + i * LANES * size);
    }
    memcpy(to, sums, vectors * sizeof(Floats));
}

INLINE float value_at(Storage storage, const char *values, int64_t index) {
    if (storage == FLOAT32) return ((const float *)values)[index];
    uint16_t halves[LANES] = {((const uint16_t *)values)[index]};
    return load_halves(halves)[0];
}

INLINE float key_score(Storage storage, const float *query, const char *key, int64_t width) {
    Floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES)
        sums += *(const Floats *)(query + i) * load_values(storage, key + i * value_bytes(storage));
    float sum = sum_of_lanes(sums);
    for (; i < width; i++) sum += query[i] * value_at(storage, key, i);
    return sum;
}

// The query's own key and value are `gap` and 2 * `gap` floats after it.
INLINE void attend_to_path(const Head *head, Storage storage, int64_t width, float *query,
                           int64_t gap, KeyValues cache, const int64_t *path, int64_t keys,
                           float *restrict weights) {
    char *all_keys = cache.keys, *values = cache.values;
    int64_t cached = cache.length, size = value_bytes(storage), i = 0;
    store_values(storage, query + gap, width, all_keys + CELL(keys - 1));
    store_values(storage, query + 2 * gap, width, values + CELL(keys - 1));
    for (int64_t key = 0; key < keys; key++) {
        if (cache.ahead) prefetch(all_keys + CELL(key) + cache.ahead, size * width);
        weights[key] = key_score(storage, query, all_keys + CELL(key), width);
    }
    attention_weights(head, weights, keys, keys - 1);
    for (; i + 4 * LANES <= width; i += 4 * LANES)
        mix_values(4, storage, values + i * size, cache.ahead, weights, keys, cached, path, width,
                   query + i);
    for (; i + LANES <= width; i += LANES)
        mix_values(1, storage, values + i * size, cache.ahead, weights, keys, cached, path, width,
                   query + i);
    for (; i < width; i++) {
        query[i] = 0;
        for (int64_t key = 0; key < keys; key++)
            query[i] += weights[key] * value_at(storage, values + CELL(key), i);
    }
}

// Add a block's keys and values to the cache, whose keys are not packed. Each token attends to the
// cached prefix and to its path: the block indices of its ancestors and itself, which are
// `paths[bounds[token]]` up to `paths[bounds[token + 1]]`.
static __attribute__((noinline)) void tree_attention(const Head *head, StridedView queries,
                                                     int64_t gap, const int64_t *paths,
                                                     const int64_t *bounds, KeyValues cache,
                                                     float *weights) {
    int64_t width = head->width, cached = cache.length;
    for (int64_t token = 0; token < queries.count; token++) {
        const int64_t *path = paths + bounds[token];
        int64_t keys = cached + bounds[token + 1] - bounds[token];
        float *query = row_of(queries, token);
        // Nearly every model's heads are this wide, and a constant lets the loops unroll.
        if (width != 64)
            attend_to_path(head, cache.storage, width, query, gap, cache, path, keys, weights);
        else if (cache.storage == FLOAT32)
            attend_to_path(head, FLOAT32, 64, query, gap, cache, path, keys, weights);
        else attend_to_path(head, FLOAT16, 64, query, gap, cache, path, keys, weights);
        cache.ahead = 0;
    }
}
