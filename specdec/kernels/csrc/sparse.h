// The GEMM after a ReLU, which skips the inputs that are zero: in T5, 95 to 97% of them. Adding
// zero changes no sum, so the results equal the dense microkernels' to the bit.
//
// A task is a band of panels. Steps are taken in spans, whose weights stay in the L1 cache while
// each row adds its products. Between spans, a row's sums wait in the outputs.
//
// An int8 step has GROUP inputs, which are seldom all zero. So a band is stored transposed: the
// bytes of a lane belong to one input and GROUP panels, and each input is skipped alone.
#pragma once
#include "microkernel.h"

// A band has this many panels, and a span has this many bytes of their weights.
enum { BAND = 4, SPAN_BYTES = 32768, MASK_STEPS = 64, INPUTS_AHEAD = 192 };
enum { QUANTIZED_BITS = 32 / GROUP };

// Among each GROUP panels, swap byte i of panel j's lanes with byte j of panel i's. Doing this
// twice changes nothing, and `to` may be `from`.
static void transpose_band(const char *from, int64_t panel_bytes, char *to) {
    for (int64_t at = 0; at < panel_bytes; at += sizeof(Ints)) {
        Ints panels[BAND];
        for (int i = 0; i < BAND; i++) panels[i] = *(const Ints *)(from + i * panel_bytes + at);
#pragma GCC unroll 2
        for (int gap = 1; gap < GROUP; gap *= 2) {
#pragma GCC unroll 4
            for (int i = 0; i < BAND; i++) {
                if (i & gap) continue;
                Ints differs =
                    (panels[i] >> 8 * gap ^ panels[i + gap]) & (gap == 1 ? 0xFF00FF : 0xFFFF);
                panels[i] ^= differs << 8 * gap, panels[i + gap] ^= differs;
            }
        }
        for (int i = 0; i < BAND; i++) *(Ints *)(to + i * panel_bytes + at) = panels[i];
    }
}

typedef struct {
    // Where the input's weights are in a band.
    int32_t offset;
    // In int8, it is in the lowest bits.
    Word input;
} Entry;

// The nonzero inputs of some of a GEMM's tiles.
typedef struct {
    const Matrix *matrix;
    const Word *staged;
    int64_t rows, most;
    // The offsets that any of the rows needs, to prefetch. The runs lie after their room: for each
    // span and each row, an entry whose offset is a count, and then that many entries.
    int32_t *needed;
    int64_t first_tile, end_tile, needed_count;
    // How many of those are prefetched, counted from the start of the next band.
    int64_t fetched;
} Nonzeros;

// The inputs in a step.
INLINE int parts_of(Storage storage) { return storage == INT8 ? GROUP : 1; }

INLINE int64_t span_steps(Storage storage) {
    return SPAN_BYTES / BAND * parts_of(storage) / panel_step_bytes[storage];
}

INLINE int64_t span_count(const Matrix *matrix) {
    int64_t span = span_steps(matrix->packed.storage);
    return (steps_of(matrix) + span - 1) / span * parts_of(matrix->packed.storage);
}

INLINE Entry *runs_of(const Nonzeros *list) {
    return (Entry *)(list->needed + ROUND_UP(list->matrix->inputs, GROUP));
}

// The room that `needed` must have, for blocks of this height.
static int64_t nonzeros_bytes(const Nonzeros *list, int64_t height) {
    const Matrix *matrix = list->matrix;
    int64_t entries = list->most + span_steps(matrix->packed.storage) + height * span_count(matrix);
    return ROUND_UP(matrix->inputs, GROUP) * sizeof(int32_t) + entries * sizeof(Entry);
}

INLINE const Word *word_at(const Word *row, unsigned step) {
    return row + step / LINE * TILE_LINE + step % LINE;
}

// One of the inputs in each step: where its bits are in a word, and its weights in a band.
typedef struct {
    uint32_t mask, shift;
    int64_t offset, step_bytes;
} Part;

// A bit for each of `count` steps of a staged row, which is set unless the input is zero.
INLINE uint64_t nonzero_steps(const Word *row, Part part, int64_t first, int count) {
    uint64_t bits = 0;
    for (int i = 0; i < count; i += LANES) {
        Ints words = *(const Ints *)word_at(word_at(row, first), i);
        bits |= (uint64_t)nonzero_lanes(words & (int32_t)part.mask) << i;
    }
    return bits & UINT64_MAX >> (MASK_STEPS - count);
}

// List a staged row's steps from `first` up to `end`, and add them to the masks of `needed` steps.
INLINE Entry *list_run(const Word *row, Part part, int64_t first, int64_t end, Entry *run,
                       uint64_t *needed) {
    Entry *to = run + 1;
    for (; first < end; first += MASK_STEPS) {
        uint64_t bits = first + MASK_STEPS <= end ? nonzero_steps(row, part, first, MASK_STEPS)
                                                  : nonzero_steps(row, part, first, end - first);
        for (needed[first / MASK_STEPS] |= bits; bits; bits &= bits - 1) {
            unsigned step = first + __builtin_ctzll(bits);
            Word input = {.group = (word_at(row, step)->group & part.mask) >> part.shift};
            *to++ = (Entry){part.offset + step * part.step_bytes, input};
        }
    }
    run->offset = to - run - 1;
    return to;
}

// Add one part's runs and needed offsets to the list. Returns where the runs end, or NULL if that
// is past `limit`.
INLINE Entry *list_part(Nonzeros *list, Part part, Entry *to, const Entry *limit) {
    int64_t steps = steps_of(list->matrix), span = span_steps(list->matrix->packed.storage);
    int64_t masks = ROUND_UP(steps, MASK_STEPS) / MASK_STEPS;
    uint64_t needed[masks];
    memset(needed, 0, sizeof(needed));
    for (int64_t first = 0; first < steps; first += span) {
        int64_t end = MIN(first + span, steps), fetched = part.shift ? 0 : MIN(end + span, steps);
        for (int64_t t = list->first_tile; t < list->end_tile; t++) {
            const Word *tile = list->staged + t * tile_words(steps);
            int64_t height = first_row(list->rows, t + 1) - first_row(list->rows, t);
            for (const Word *row = tile; row < tile + height * LINE; row += LINE) {
                for (int64_t step = end; step < fetched; step += LINE)
                    prefetch((const char *)word_at(row, step), 4 * LINE);
                if (to > limit) return NULL;
                to = list_run(row, part, first, end, to, needed);
            }
        }
    }
    for (int64_t mask = 0; mask < masks; mask++)
        for (uint64_t bits = needed[mask]; bits; bits &= bits - 1)
            list->needed[list->needed_count++] =
                part.offset + (mask * MASK_STEPS + __builtin_ctzll(bits)) * part.step_bytes;
    return to;
}

INLINE int64_t height_of(const Nonzeros *list) {
    return first_row(list->rows, list->end_tile) - first_row(list->rows, list->first_tile);
}

// Returns whether they are few enough.
static __attribute__((noinline)) int list_nonzeros(Nonzeros *list, int64_t first_tile,
                                                   int64_t end_tile) {
    list->first_tile = first_tile, list->end_tile = end_tile,
    list->needed_count = list->fetched = 0;
    Storage storage = list->matrix->packed.storage;
    int64_t bytes = panel_step_bytes[storage], bits = 32 / parts_of(storage);
    Entry *to = runs_of(list);
    const Entry *limit = to + list->most + height_of(list) * span_count(list->matrix) - 1;
    for (int index = 0; to && index < parts_of(storage); index++) {
        Part part = {UINT32_MAX >> (32 - bits) << index * bits, index * bits,
                     index * panel_bytes_of(list->matrix), bytes};
        to = list_part(list, part, to, limit);
    }
    return to && first_tile < end_tile;
}

#define EACH_PANEL _Pragma("GCC unroll 4") for (int index = 0; index < BAND; index++)

// Add one row's entries for one span to its sums. Returns the next run.
INLINE const Entry *add_run(Storage storage, const Entry *run, const char *weights,
                            int64_t panel_bytes, Floats kept[BAND][2]) {
    Sums sums[BAND];
    EACH_PANEL {
        for (int half = 0; half < 2; half++)
            sums[index].wholes[0][half] = (Ints)(sums[index].reals[0][half] = kept[index][half]);
    }
    const Entry *end = run + 1 + run->offset;
    for (const Entry *entry = run + 1; entry < end; entry++) {
        EACH_PANEL {
            // The input meets this panel's byte of each lane, and zeros meet the others.
            int part = index % parts_of(storage);
            Word input = {.group = (uint32_t)entry->input.group << part * QUANTIZED_BITS};
            multiply_step(1, storage, part ? &input : &entry->input, 1,
                          weights + (index - part) * panel_bytes + entry->offset, &sums[index]);
        }
    }
    EACH_PANEL {
        for (int half = 0; half < 2; half++)
            kept[index][half] =
                storage == INT8 ? (Floats)sums[index].wholes[0][half] : sums[index].reals[0][half];
    }
    return end;
}

INLINE void add_spans(Storage storage, Nonzeros *list, int64_t panel, float *outputs,
                      int64_t stride) {
    int64_t step_bytes = panel_step_bytes[storage], spans = span_count(list->matrix);
    int64_t panel_bytes = panel_bytes_of(list->matrix), needed = list->needed_count;
    int64_t top = first_row(list->rows, list->first_tile), height = height_of(list);
    const char *weights = (char *)list->matrix->packed.data + panel * panel_bytes;
    // Prefetching keeps an even pace, and runs on into the next band.
    int64_t ahead = MIN(INPUTS_AHEAD, needed), fetched = list->fetched, runs = spans * height;
    int64_t due = (ahead - fetched) * runs;
    list->fetched = ahead;
    const Entry *run = runs_of(list);
    for (int64_t span = 0; span < spans; span++) {
        for (int64_t row = top; row < top + height; row++) {
            for (due += needed; due >= runs; due -= runs, fetched++) {
                int64_t offset = fetched < needed
                                     ? list->needed[fetched]
                                     : list->needed[fetched - needed] + BAND * panel_bytes;
                for (int index = 0; index < BAND; index += parts_of(storage))
                    prefetch(weights + index * panel_bytes + offset, step_bytes);
            }
            float *kept = outputs + row * stride + panel * PANEL;
            run = add_run(storage, run, weights, panel_bytes, (void *)kept);
        }
    }
}

// The listed rows, times the band that begins at this panel.
static void multiply_sparse(Nonzeros *list, int64_t panel, float *outputs, int64_t stride) {
    const Matrix *matrix = list->matrix;
    Storage storage = matrix->packed.storage;
    int64_t rows = list->rows, end_row = first_row(rows, list->end_tile), steps = steps_of(matrix);
    for (int64_t row = first_row(rows, list->first_tile); row < end_row; row++)
        memset(outputs + row * stride + panel * PANEL, 0, 4 * BAND * PANEL);
    if (storage == INT8) add_spans(INT8, list, panel, outputs, stride);
    else if (storage == FLOAT16) add_spans(FLOAT16, list, panel, outputs, stride);
    else add_spans(FLOAT32, list, panel, outputs, stride);

    const Floats *scales = (Floats *)matrix->scales.data, *biases = (Floats *)matrix->biases.data;
    for (int64_t t = list->first_tile; t < list->end_tile; t++) {
        Tile tile = {list->staged + t * tile_words(steps), .steps = steps};
        int64_t top = first_row(rows, t), height = first_row(rows, t + 1) - top;
        for (int64_t row = 0; row < height; row++) {
            Floats *sums = (Floats *)(outputs + (top + row) * stride);
            for (int64_t i = 2 * panel; i < 2 * (panel + BAND); i++) {
                Floats sum = storage == INT8 ? unquantized((Ints)sums[i], &tile, row) : sums[i];
                sums[i] = sum * scales[i] + biases[i];
            }
        }
    }
}
