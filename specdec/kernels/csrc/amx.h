// The int8 microkernel for AMX, whose registers are whole tiles. Its sums are the same
// integers as VNNI's, so a row's result does not depend on which of the two computes it.
#pragma once
#include "microkernel.h"

// One instruction takes this many steps.
#define AMX_STEPS 16
// With fewer rows, VNNI keeps up with memory too, and starts sooner.
#define AMX_FEWEST_ROWS 4

// Registers 0 to 3 hold sums, 4 and 5 hold inputs, and 6 and 7 hold the halves of a panel.
static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} amx_shapes = {.palette = 1,
                .row_bytes = {[0 ... 7] = 64},
                .rows = {[0 ... 5] = TILE_ROWS, [6 ... 7] = AMX_STEPS}};

// PyTorch sets its own shapes on the same threads, so each GEMM sets these again.
INLINE void begin_amx(void) { _tile_loadconfig(&amx_shapes); }
INLINE void end_amx(void) { _tile_release(); }

// A streaming load leaves the L1 cache to the other operand.
#define LOAD_TILE(number, streams, from, stride)           \
    if (streams) _tile_stream_loadd(number, from, stride); \
    else _tile_loadd(number, from, stride)

// Multiply a staged tile, and a second one unless that is NULL, by a panel. With each AMX_STEPS
// steps, it prefetches the next `fetch_bytes` from `fetch`.
INLINE void sum_with_amx(const char *first, const char *second, const Tile *tile, int keeps_inputs,
                         const char *fetch, int64_t fetch_bytes, Ints sums[2][TILE_ROWS][2]) {
    // The intrinsics do not tell the compiler that they read memory.
    __asm__ volatile("" ::: "memory");
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t step = 0; step < tile->steps; step += AMX_STEPS, fetch += fetch_bytes) {
        const char *weights = tile->weights + step * GROUP * PANEL;
        LOAD_TILE(4, !keeps_inputs, first + step * GROUP * TILE_ROWS, 64);
        LOAD_TILE(6, keeps_inputs, weights, GROUP * PANEL);
        _tile_dpbssd(0, 4, 6);
        LOAD_TILE(7, keeps_inputs, weights + 64, GROUP * PANEL);
        _tile_dpbssd(1, 4, 7);
        if (second) {
            LOAD_TILE(5, !keeps_inputs, second + step * GROUP * TILE_ROWS, 64);
            _tile_dpbssd(2, 5, 6);
            _tile_dpbssd(3, 5, 7);
        }
        prefetch(fetch, fetch_bytes);
    }
    _tile_stored(0, &sums[0][0][0], sizeof(sums[0][0]));
    _tile_stored(1, &sums[0][0][1], sizeof(sums[0][0]));
    if (!second) return;
    _tile_stored(2, &sums[1][0][0], sizeof(sums[0][0]));
    _tile_stored(3, &sums[1][0][1], sizeof(sums[0][0]));
}

// Multiply tiles `t` up to `end` by the panel, two at a time. The `tile`'s inputs and outputs are
// those of the first of all `rows`.
static void multiply_with_amx(const Tile *tile, int64_t rows, int64_t t, int64_t end) {
    const Floats *scales = (const Floats *)tile->scales, *biases = (const Floats *)tile->biases;
    int64_t words = tile_words(tile->steps), tiles = tile_count(rows);
    for (const char *fetch = tile->fetch; t < end; t += 2) {
        _Alignas(64) Ints sums[2][TILE_ROWS][2];
        const Word *staged = tile->inputs + t * words;
        int64_t count = MIN(end - t, 2), fetch_step = count * tile->fetch_step;
        // Many rows of outputs do not fit in the cache, and the sums are ready too soon to wait.
        int64_t last = first_row(rows, t + count);
        for (int64_t row = first_row(rows, t); row < last; row++)
            prefetch((char *)(tile->outputs + row * tile->output_stride), 4 * PANEL);
        // A few tiles stay in the L1 cache from panel to panel. Among more, the panel stays.
        sum_with_amx((char *)staged, count == 2 ? (char *)(staged + words) : NULL, tile, tiles <= 4,
                     fetch, AMX_STEPS * fetch_step, sums);
        fetch += tile->steps * fetch_step;
        for (int64_t i = 0; i < count; i++, staged += words) {
            int64_t first = first_row(rows, t + i), height = first_row(rows, t + i + 1) - first;
            for (int64_t row = 0; row < height; row++) {
                float scale = staged[words - TILE_LINE + row * LINE + ROW_SCALE].real;
                Floats *own = (Floats *)(tile->outputs + (first + row) * tile->output_stride);
                for (int half = 0; half < 2; half++) {
                    Floats sum = __builtin_convertvector(sums[i][row][half], Floats) * scale;
                    own[half] = sum * scales[half] + biases[half];
                }
            }
        }
    }
}
