// The GEMM after a ReLU, which skips the inputs that are zero: in T5, 95 to 97% of them. Adding
// zero changes no sum, so the results equal the dense microkernels' to the bit.
//
// Steps are taken in spans, whose weights stay in the L1 cache while each row adds its products.
// Between spans, a row's sums wait in the outputs.
#pragma once
#include "microkernel.h"

// A task takes this many panels, and a span has this many bytes of their weights.
enum { SPARSE_PANELS = 4, SPAN_BYTES = 32768, MASK_STEPS = 64, STEPS_AHEAD = 192 };

typedef struct {
    // Where the step's weights are in a panel.
    int32_t offset;
    Word input;
} Entry;

// The nonzero inputs of some of a GEMM's tiles.
typedef struct {
    const Matrix *matrix;
    const Word *staged;
    int64_t rows, most;
    // For each span and each row, a run: an entry whose offset is a count, then that many entries.
    Entry *runs;
    // The offsets of the steps that any of the rows needs, to prefetch.
    int32_t *needed;
    int64_t first_tile, end_tile, needed_count;
} Nonzeros;

INLINE int64_t span_steps(const Matrix *matrix) {
    return SPAN_BYTES / SPARSE_PANELS / panel_step_bytes[matrix->packed.storage];
}

INLINE int64_t span_count(const Matrix *matrix) {
    return (steps_of(matrix) + span_steps(matrix) - 1) / span_steps(matrix);
}

// For up to `most` nonzeros in `height` of the staged rows. The caller frees `runs`, which is NULL
// if there is no memory.
static Nonzeros new_nonzeros(const Matrix *matrix, const Word *staged, int64_t rows, int64_t height,
                             int64_t most) {
    int64_t room = most + span_steps(matrix) + height * span_count(matrix);
    Entry *runs = malloc(room * sizeof(Entry) + steps_of(matrix) * sizeof(int32_t));
    return (Nonzeros){matrix, staged, rows, most, runs, runs ? (int32_t *)(runs + room) : NULL};
}

INLINE int64_t first_row(const Nonzeros *list, int64_t tile) {
    return list->rows * tile / tile_count(list->rows);
}

INLINE const Word *word_at(const Word *row, unsigned step) {
    return row + step / LINE * TILE_LINE + step % LINE;
}

// A bit for each of `count` steps of a staged row, which is set unless the step is zero.
INLINE uint64_t nonzero_steps(const Word *row, int64_t first, int count) {
    uint64_t bits = 0;
    for (int i = 0; i < count; i += LANES)
        bits |= (uint64_t)nonzero_lanes(*(const Ints *)word_at(word_at(row, first), i)) << i;
    return bits & UINT64_MAX >> (MASK_STEPS - count);
}

// List a staged row's steps from `first` up to `end`, and add them to the masks of `needed` steps.
INLINE Entry *list_run(const Word *row, int64_t first, int64_t end, int64_t step_bytes, Entry *run,
                       uint64_t *needed) {
    Entry *to = run + 1;
    for (; first < end; first += MASK_STEPS) {
        uint64_t bits = first + MASK_STEPS <= end ? nonzero_steps(row, first, MASK_STEPS)
                                                  : nonzero_steps(row, first, end - first);
        for (needed[first / MASK_STEPS] |= bits; bits; bits &= bits - 1) {
            unsigned step = first + __builtin_ctzll(bits);
            *to++ = (Entry){step * step_bytes, *word_at(row, step)};
        }
    }
    run->offset = to - run - 1;
    return to;
}

// Returns whether they are few enough.
static __attribute__((noinline)) int list_nonzeros(Nonzeros *list, int64_t first_tile,
                                                   int64_t end_tile) {
    int64_t steps = steps_of(list->matrix), span = span_steps(list->matrix), count = 0;
    int64_t bytes = panel_step_bytes[list->matrix->packed.storage];
    int64_t masks = ROUND_UP(steps, MASK_STEPS) / MASK_STEPS;
    uint64_t needed[masks];
    memset(needed, 0, sizeof(needed));
    Entry *to = list->runs;
    for (int64_t first = 0; first < steps; first += span) {
        for (int64_t t = first_tile; t < end_tile; t++) {
            const Word *tile = list->staged + t * tile_words(steps);
            int64_t height = first_row(list, t + 1) - first_row(list, t);
            for (const Word *row = tile; row < tile + height * LINE; row += LINE) {
                for (int64_t step = first + span; step < MIN(first + 2 * span, steps); step += LINE)
                    prefetch((const char *)word_at(row, step), 4 * LINE);
                Entry *run = to;
                to = list_run(row, first, MIN(first + span, steps), bytes, run, needed);
                if ((count += run->offset) > list->most) return 0;
            }
        }
    }
    list->first_tile = first_tile, list->end_tile = end_tile, list->needed_count = 0;
    for (int64_t mask = 0; mask < masks; mask++)
        for (uint64_t bits = needed[mask]; bits; bits &= bits - 1)
            list->needed[list->needed_count++] =
                (mask * MASK_STEPS + __builtin_ctzll(bits)) * bytes;
    return 1;
}

#define EACH_PANEL _Pragma("GCC unroll 4") for (int index = 0; index < panels; index++)

// Add one row's entries for one span to its sums. Returns the next run.
INLINE const Entry *add_run(int panels, Storage storage, const Entry *run, const char *weights,
                            int64_t panel_bytes, Floats kept[][2]) {
    Sums sums[SPARSE_PANELS];
    EACH_PANEL {
        for (int half = 0; half < 2; half++)
            sums[index].wholes[0][half] = (Ints)(sums[index].reals[0][half] = kept[index][half]);
    }
    const Entry *end = run + 1 + run->offset;
    for (const Entry *entry = run + 1; entry < end; entry++)
        EACH_PANEL multiply_step(1, storage, &entry->input, 1,
                                 weights + index * panel_bytes + entry->offset, &sums[index]);
    EACH_PANEL {
        for (int half = 0; half < 2; half++)
            kept[index][half] =
                storage == INT8 ? (Floats)sums[index].wholes[0][half] : sums[index].reals[0][half];
    }
    return end;
}

INLINE void add_spans(int panels, Storage storage, const Nonzeros *list, int64_t panel,
                      float *outputs, int64_t stride) {
    int64_t step_bytes = panel_step_bytes[storage], spans = span_count(list->matrix);
    int64_t panel_bytes = steps_of(list->matrix) * step_bytes, needed = list->needed_count;
    int64_t top = first_row(list, list->first_tile), height = first_row(list, list->end_tile) - top;
    const char *weights = (char *)list->matrix->packed.data + panel * panel_bytes;
    // Prefetching keeps an even pace, and runs on into the next task's panels.
    int64_t ahead = MIN(STEPS_AHEAD, needed), runs = spans * height, fetched = ahead, due = 0;
    const Entry *run = list->runs;
    for (int64_t span = 0; span < spans; span++) {
        for (int64_t row = top; row < top + height; row++) {
            for (due += needed; due >= runs; due -= runs, fetched++) {
                int64_t offset = fetched < needed
                                     ? list->needed[fetched]
                                     : list->needed[fetched - needed] + panels * panel_bytes;
                EACH_PANEL prefetch(weights + index * panel_bytes + offset, step_bytes);
            }
            float *kept = outputs + row * stride + panel * PANEL;
            run = add_run(panels, storage, run, weights, panel_bytes, (void *)kept);
        }
    }
}

INLINE void sum_sparse(Storage storage, const Nonzeros *list, int64_t first, int64_t end,
                       float *outputs, int64_t stride) {
    if (end - first == SPARSE_PANELS)
        add_spans(SPARSE_PANELS, storage, list, first, outputs, stride);
    else
        for (; first < end; first++) add_spans(1, storage, list, first, outputs, stride);
}

// The listed rows, times the panels from `first` up to `end`.
static void multiply_sparse(const Nonzeros *list, int64_t first, int64_t end, float *outputs,
                            int64_t stride) {
    const Matrix *matrix = list->matrix;
    Storage storage = matrix->packed.storage;
    int64_t end_row = first_row(list, list->end_tile), steps = steps_of(matrix);
    for (int64_t row = first_row(list, list->first_tile); row < end_row; row++)
        memset(outputs + row * stride + first * PANEL, 0, 4 * (end - first) * PANEL);
    if (storage == INT8) sum_sparse(INT8, list, first, end, outputs, stride);
    else if (storage == FLOAT16) sum_sparse(FLOAT16, list, first, end, outputs, stride);
    else sum_sparse(FLOAT32, list, first, end, outputs, stride);

    const Floats *scales = (Floats *)matrix->scales.data, *biases = (Floats *)matrix->biases.data;
    for (int64_t t = list->first_tile; t < list->end_tile; t++) {
        Tile tile = {list->staged + t * tile_words(steps), .steps = steps};
        int64_t top = first_row(list, t), height = first_row(list, t + 1) - top;
        for (int64_t row = 0; row < height; row++) {
            Floats *sums = (Floats *)(outputs + (top + row) * stride);
            for (int64_t i = 2 * first; i < 2 * end; i++) {
                Floats sum = storage == INT8 ? unquantized((Ints)sums[i], &tile, row) : sums[i];
                sums[i] = sum * scales[i] + biases[i];
            }
        }
    }
}
