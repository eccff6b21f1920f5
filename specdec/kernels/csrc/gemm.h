// GEMM on packed weights. Each output is summed in a fixed order, so the result for one row does
// not depend on the other rows in the batch.
#pragma once
#include <stdlib.h>

#include "barrier.h"
#include "int4.h"

typedef enum { FLOAT32, FLOAT16, INT8, INT4, FLOAT16_TO_EXPAND } Storage;

// A weight matrix, packed as [panels, steps, PANEL] so that a GEMM reads memory sequentially. As in
// BLIS, a panel holds the weights of PANEL adjacent outputs. A step is one input, or GROUP inputs
// in int8. int4.h describes the steps of 4-bit weights.
typedef struct {
    const char *packed;
    // [outputs] each. An output is its sum times its scale, plus its bias.
    const float *scales, *biases;
    int64_t storage, inputs, outputs;
} Matrix;

static const int64_t panel_step_bytes[] = {
    [FLOAT32] = 4 * PANEL, [FLOAT16] = 2 * PANEL, [INT8] = GROUP * PANEL, [INT4] = sizeof(Ints)};

// Inputs are staged (copied, and in int8 quantised) before a GEMM, as one Word for each step. In
// int8, the last two words of a row hold its scale and its sum.
enum { ROW_SCALE = -2, ROW_SUM = -1 };

// The microkernel's arguments: up to TILE_ROWS rows of inputs, times one panel.
typedef struct {
    const Word *inputs;
    int64_t input_stride, steps;
    const char *weights;
    int64_t step_bytes;
    // NULL means a scale of 1 and a bias of 0.
    const float *scales, *biases;
    float *outputs;
    int64_t output_stride;
    // The address to prefetch, and how many bytes it advances with each step.
    const char *fetch;
    int64_t fetch_step;
    // FLOAT16_TO_EXPAND also writes its weights here as float32, for later tiles to reuse.
    Floats *expanded;
} Tile;

// The prefetch distance for weights. The hardware's own prefetcher stops at page boundaries.
#define PREFETCH_BYTES 8192
// Inputs are taken in blocks of this size, which stay in the L2 cache from one panel to the next.
#define BLOCK_BYTES (256 * 1024)

#define EACH_ROW _Pragma("GCC unroll 12") for (int row = 0; row < rows; row++)

// Prefetch into L2, which can have more misses outstanding than L1.
INLINE void prefetch(const char *at, int bytes) {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(at + line, 0, 2);
}

// Point to the end of each row's inputs. The empty asm hides how the pointers are related, so the
// compiler keeps each in its own register.
INLINE void find_ends(int rows, const Tile *tile, const Word *ends[]) {
    EACH_ROW {
        ends[row] = tile->inputs + row * tile->input_stride + tile->steps;
        __asm__("" : "+r"(ends[row]));
    }
}

INLINE void sum_floats(int rows, Storage storage, const Tile *tile, Floats sums[][2]) {
    const char *weights = tile->weights, *fetch = tile->fetch;
    int64_t bytes = storage == FLOAT32 ? tile->step_bytes : 2 * PANEL,
            fetch_step = tile->fetch_step;
    Floats *expanded = tile->expanded;
    const Word *ends[TILE_ROWS];
    find_ends(rows, tile, ends);
    for (int64_t step = -tile->steps; step < 0; step++, weights += bytes, fetch += fetch_step) {
        prefetch(fetch, (storage == FLOAT32 ? 4 : 2) * PANEL);
        const Floats *whole = (const Floats *)weights;
        Floats low = storage == FLOAT32 ? whole[0] : load_halves(weights);
        Floats high = storage == FLOAT32 ? whole[1] : load_halves(weights + 2 * LANES);
        if (storage == FLOAT16_TO_EXPAND) *expanded++ = low, *expanded++ = high;
        EACH_ROW {
            float input = ends[row][step].real;
            sums[row][0] += input * low;
            sums[row][1] += input * high;
        }
    }
}

INLINE void sum_integers(int rows, const Tile *tile, Floats scaled[][2]) {
    Ints sums[TILE_ROWS][2] = {0};
    const char *weights = tile->weights, *fetch = tile->fetch;
    const Word *ends[TILE_ROWS];
    find_ends(rows, tile, ends);
    for (int64_t step = -tile->steps; step < 0; step++, weights += GROUP * PANEL) {
        prefetch(fetch += tile->fetch_step, GROUP * PANEL);
        Ints low = load_bytes(weights), high = load_bytes(weights + GROUP * LANES);
        EACH_ROW {
            int32_t inputs = ends[row][step].group;
            sums[row][0] = multiply_add(sums[row][0], low, inputs);
            sums[row][1] = multiply_add(sums[row][1], high, inputs);
        }
    }
    EACH_ROW {
        const Word *end = tile->inputs + (row + 1) * tile->input_stride;
        for (int half = 0; half < 2; half++) {
            Ints sum = sums[row][half] - WEIGHT_OFFSET * end[ROW_SUM].group;
            scaled[row][half] = __builtin_convertvector(sum, Floats) * end[ROW_SCALE].real;
        }
    }
}

INLINE void sum_int4(int rows, const Tile *tile, Floats sums[][2]) {
    const Ints *weights = (const Ints *)tile->weights;
    for (int64_t step = 0; step < tile->steps; step += INT4_STEPS) {
        prefetch(tile->fetch + step * tile->fetch_step, INT4_STEPS * tile->fetch_step);
        const Word *inputs = tile->inputs + step;
        for (int row = 0; row < rows; row++, inputs += tile->input_stride)
            add_int4_block(weights + step, inputs, sums[row]);
    }
}

INLINE void run_tile(int rows, Storage storage, const Tile *tile) {
    Floats sums[TILE_ROWS][2] = {0};
    if (storage == INT8) sum_integers(rows, tile, sums);
    else if (storage == INT4) sum_int4(rows, tile, sums);
    else sum_floats(rows, storage, tile, sums);
    EACH_ROW {
        Floats *outputs = (Floats *)(tile->outputs + row * tile->output_stride);
        for (int half = 0; half < 2; half++) {
            outputs[half] = sums[row][half];
            if (!tile->scales) continue;
            const Floats *scales = (const Floats *)tile->scales,
                         *biases = (const Floats *)tile->biases;
            outputs[half] = sums[row][half] * scales[half] + biases[half];
        }
    }
}

// Specialise the microkernel for each row count and storage type, so its sums stay in registers.
#define TILE_OF(n)                                                                              \
    if (n <= TILE_ROWS && rows == n) {                                                          \
        if (storage == FLOAT32) run_tile(MIN(n, TILE_ROWS), FLOAT32, tile);                     \
        if (storage == FLOAT16) run_tile(MIN(n, TILE_ROWS), FLOAT16, tile);                     \
        if (storage == FLOAT16_TO_EXPAND) run_tile(MIN(n, TILE_ROWS), FLOAT16_TO_EXPAND, tile); \
        if (storage == INT8) run_tile(MIN(n, TILE_ROWS), INT8, tile);                           \
        return;                                                                                 \
    }

static __attribute__((noinline)) void microkernel(int rows, Storage storage, const Tile *tile) {
    if (storage == INT4) {  // it updates its sums only once a block
        run_tile(rows, INT4, tile);
        return;
    }
    TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
    TILE_OF(7) TILE_OF(8) TILE_OF(9) TILE_OF(10) TILE_OF(11) TILE_OF(12)
}

INLINE int64_t steps_of(const Matrix *matrix) {
    if (matrix->storage == INT4) return int4_steps(matrix->inputs);
    return matrix->storage == INT8 ? ROUND_UP(matrix->inputs, GROUP) / GROUP : matrix->inputs;
}

// The stride in words. The spare cache line also keeps rows from competing for one cache set.
INLINE int64_t staged_stride(const Matrix *matrix) { return ROUND_UP(steps_of(matrix), 16) + 16; }

// Stage `values` as row `row` of the inputs. In int8, each row is quantised with its own scale.
static void stage(const Matrix *matrix, const float *values, Word *staged, int64_t row) {
    int64_t size = matrix->inputs, stride = staged_stride(matrix);
    Word *words = staged + row * stride;
    if (matrix->storage == INT4) {
        stage_for_int4(values, size, words);
        return;
    }
    if (matrix->storage != INT8) {
        memcpy(words, values, size * sizeof(float));
        return;
    }
    float top = 1e-30f;
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < size; i++) top = MAX(fabsf(values[i]), top);
    float scale = top / 127;
    int32_t sum = 0;
    Quantized *restrict quantized = (Quantized *)words;
    words[steps_of(matrix) - 1].group = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size; i++) {
        int32_t level = (int32_t)rintf(values[i] / scale);
        quantized[i] = level;
        sum += level;
    }
    // Rounding would hide a NaN, which must reach the scores to be reported.
    words[stride + ROW_SCALE].real = isnan(dot(values, values, size)) ? NAN : scale;
    words[stride + ROW_SUM].group = sum;
}

// Multiply some rows by one panel. The rows are split evenly among the tiles, because a tile with
// few rows has too few independent sums to hide the latency of a multiply-add.
static void gemm_panel(Storage storage, Tile tile, int64_t rows) {
    int64_t tiles = ROUND_UP(rows, TILE_ROWS) / TILE_ROWS,
            panel_bytes = tile.steps * tile.step_bytes;
    // Only the first tile reads this panel from memory, so the tiles share prefetching the next.
    tile.fetch = tile.weights + (tiles == 1 ? PREFETCH_BYTES : panel_bytes);
    tile.fetch_step = ROUND_UP(tile.step_bytes, tiles) / tiles;
    if (storage == FLOAT16 && tiles > 1 && tile.expanded) storage = FLOAT16_TO_EXPAND;
    for (; tiles; tiles--) {
        int height = rows / tiles;
        microkernel(height, storage, &tile);
        rows -= height;
        tile.inputs += height * tile.input_stride;
        tile.outputs += height * tile.output_stride;
        tile.fetch += tile.steps * tile.fetch_step;
        if (storage == FLOAT16_TO_EXPAND) {
            storage = FLOAT32;
            tile.weights = (const char *)tile.expanded;
            tile.step_bytes = 4 * PANEL;
        }
    }
}

static void *allocate(int64_t words) { return aligned_alloc(64, ROUND_UP(4 * words + 1, 64)); }

// Compute the panels from `first` up to `last`. A row of `outputs` must have room for whole panels.
static void gemm_panels(const Matrix *matrix, const Word *staged, int64_t rows, float *outputs,
                        int64_t output_stride, int64_t first, int64_t last) {
    Tile tile = {.input_stride = staged_stride(matrix), .steps = steps_of(matrix),
                 .step_bytes = panel_step_bytes[matrix->storage], .output_stride = output_stride};
    // Converting from float16 competes with the multiplies, so with many rows it is done only once.
    if (matrix->storage == FLOAT16 && rows > TILE_ROWS)
        tile.expanded = allocate(tile.steps * PANEL);
    int64_t block = MAX(BLOCK_BYTES / (4 * tile.input_stride) / TILE_ROWS, 8) * TILE_ROWS;
    for (int64_t top = 0; top < rows; top += block) {
        tile.inputs = staged + top * tile.input_stride;
        for (int64_t panel = first; panel < last; panel++) {
            tile.weights = matrix->packed + panel * tile.steps * tile.step_bytes;
            tile.scales = matrix->scales + panel * PANEL;
            tile.biases = matrix->biases + panel * PANEL;
            tile.outputs = outputs + top * output_stride + panel * PANEL;
            gemm_panel(matrix->storage, tile, MIN(block, rows - top));
        }
    }
    free(tile.expanded);
}

// Every thread calls this, and computes its own share of the panels.
static void gemm(const Matrix *matrix, const Word *staged, int64_t rows, float *outputs,
                 int64_t output_stride) {
    int64_t panels = ROUND_UP(matrix->outputs, PANEL) / PANEL;
    int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    gemm_panels(matrix, staged, rows, outputs, output_stride, panels * thread / threads,
                panels * (thread + 1) / threads);
}

// [rows, inputs] -> [rows, outputs rounded up to whole panels]. Like every entry point that
// allocates, it returns 0 if there is not enough memory.
EXPORT int64_t linear(const Matrix *matrix, const float *inputs, int64_t rows, float *outputs,
                      int64_t threads) {
    Word *staged = allocate(rows * staged_stride(matrix));
    if (!staged) return 0;
    Barrier barrier = {0};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for nowait
        for (int64_t row = 0; row < rows; row++)
            stage(matrix, inputs + row * matrix->inputs, staged, row);
        barrier_wait(&barrier);
        gemm(matrix, staged, rows, outputs, ROUND_UP(matrix->outputs, PANEL));
    }
    free(staged);
    return 1;
}

// The size of a matrix's weights in 4 bits.
EXPORT int64_t int4_bytes(const Matrix *matrix) {
    return ROUND_UP(matrix->outputs, PANEL) / PANEL * int4_steps(matrix->inputs) * sizeof(Ints);
}

// Round a FLOAT32 or FLOAT16 matrix's weights. Its scales and biases serve the result too.
EXPORT int64_t round_to_int4(const Matrix *matrix, Ints *rounded, int64_t threads) {
    int64_t inputs = matrix->inputs, bytes = panel_step_bytes[matrix->storage];
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < ROUND_UP(matrix->outputs, PANEL) / PANEL; panel++) {
        for (int64_t first = 0; first < inputs; first += INT4_BLOCK) {
            const char *weights = matrix->packed + (panel * inputs + first) * bytes;
            int count = MIN(inputs - first, INT4_BLOCK);
            Floats block[2 * INT4_BLOCK];
            for (int i = 0; i < 2 * count; i++, weights += bytes / 2)
                block[i] = matrix->storage == FLOAT16 ? load_halves(weights) : *(Floats *)weights;
            Ints *own = rounded + panel * int4_steps(inputs) + int4_steps(first);
            round_int4_block((const float *)block, count, own);
        }
    }
    return 1;
}
