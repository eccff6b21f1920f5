// The layout of a GEMM's weights and inputs, and the microkernels, which multiply one tile of
// inputs by one panel of weights.
#pragma once
#include "int4.h"
#include "rotation.h"
#include "team.h"

static const int64_t panel_step_bytes[] = {
    [FLOAT32] = 4 * PANEL, [FLOAT16] = 2 * PANEL,           [INT8] = GROUP * PANEL,
    [INT4] = sizeof(Ints), [FLOAT16_TO_EXPAND] = 2 * PANEL, [INT16] = 4 * PANEL,
};

// Inputs are staged (copied, and in int8 quantised) before a GEMM, as one Word for each step. Each
// tile's rows lie together, as [lines, TILE_ROWS, LINE] words, so one register addresses them all.
// In int8, one more line holds each row's scale and sum. For 4-bit weights, rows are [steps] words.
enum { LINE = 16, TILE_LINE = TILE_ROWS * LINE, ROW_SCALE = 0, ROW_SUM };

// The microkernel's arguments: up to TILE_ROWS rows of inputs, times one panel.
typedef struct {
    // They are staged, or else their rows are `input_stride` words apart.
    const Word *inputs;
    int64_t input_stride, steps;
    const char *weights;
    // The distance between two steps of the weights. With staged inputs, the storage implies it.
    int64_t step_bytes;
    const float *scales, *biases;
    float *outputs;
    int64_t output_stride;
    // The address to prefetch, and how many bytes it advances with each step.
    const char *fetch;
    int64_t fetch_step;
    // FLOAT16_TO_EXPAND also writes its weights here as float32, for later tiles to reuse.
    Floats *expanded;
} Tile;

#define EACH_ROW _Pragma("GCC unroll 12") for (int row = 0; row < rows; row++)

// The microkernel's sums, and where it has got to.
typedef struct {
    Floats reals[TILE_ROWS][2];
    Ints wholes[TILE_ROWS][2];
    const char *weights, *fetch;
    Floats *expanded;
} Sums;

// Add the products of one step. Its inputs are `stride` words apart.
INLINE void multiply_step(int rows, Storage storage, const Word *inputs, int64_t stride,
                          const char *weights, Sums *sums) {
    if (storage == INT8) {
        Ints low = load_bytes(weights), high = load_bytes(weights + GROUP * LANES);
        EACH_ROW {
            int32_t group = inputs[row * stride].group;
            sums->wholes[row][0] = multiply_add(sums->wholes[row][0], low, group);
            sums->wholes[row][1] = multiply_add(sums->wholes[row][1], high, group);
        }
        return;
    }
#ifdef HAS_INT16_PRODUCTS
    if (storage == INT16) {
        Ints low = ((const Ints *)weights)[0], high = ((const Ints *)weights)[1];
        EACH_ROW {
            int32_t pair = inputs[row * stride].group;
            sums->wholes[row][0] = multiply_add_pairs(sums->wholes[row][0], low, pair);
            sums->wholes[row][1] = multiply_add_pairs(sums->wholes[row][1], high, pair);
        }
        return;
    }
#endif
    const Floats *whole = (const Floats *)weights;
    Floats low = storage == FLOAT32 ? whole[0] : load_halves(weights);
    Floats high = storage == FLOAT32 ? whole[1] : load_halves(weights + 2 * LANES);
    if (storage == FLOAT16_TO_EXPAND) *sums->expanded++ = low, *sums->expanded++ = high;
    EACH_ROW {
        // A broadcast inside each multiply-add saves an instruction but costs a load, so only two
        // rows in three do that.
        int reads_twice = stride == LINE && row % 3 != 2;
        add_products(sums->reals[row], low, high, &inputs[row * stride].real, reads_twice);
    }
}

// The same for the next of a panel's steps.
INLINE void add_step(int rows, Storage storage, const Word *inputs, int64_t stride,
                     int64_t step_bytes, int64_t fetch_step, Sums *sums) {
    const char *weights = sums->weights;
    prefetch(sums->fetch, panel_step_bytes[storage]);
    sums->weights += step_bytes, sums->fetch += fetch_step;
    multiply_step(rows, storage, inputs, stride, weights, sums);
}

// The int8 sums of one of a tile's rows, times that row's scale.
INLINE Floats unquantized(Ints sums, const Tile *tile, int row) {
    const Word *last = tile->inputs + ROUND_UP(tile->steps, LINE) * TILE_ROWS + row * LINE;
    sums -= WEIGHT_OFFSET * last[ROW_SUM].group;
    return __builtin_convertvector(sums, Floats) * last[ROW_SCALE].real;
}

INLINE void sum_staged(int rows, Storage storage, const Tile *tile, Sums *sums) {
    int64_t bytes = panel_step_bytes[storage];
    int64_t left = tile->steps, fetch_step = tile->fetch_step;
    const Word *inputs = tile->inputs;
    for (; left >= LINE; left -= LINE, inputs += TILE_LINE - LINE) {
#pragma GCC unroll 1
        for (const Word *end = inputs + LINE; inputs < end;) {
            add_step(rows, storage, inputs++, LINE, bytes, fetch_step, sums);
            // Two steps at a time, but for 16-bit products, which have no registers to spare.
            if (storage != INT8 || GROUP == 4)
                add_step(rows, storage, inputs++, LINE, bytes, fetch_step, sums);
        }
    }
#pragma GCC unroll 1
    for (; left; left--) add_step(rows, storage, inputs++, LINE, bytes, fetch_step, sums);
    if (storage != INT8) return;
    EACH_ROW {
        for (int half = 0; half < 2; half++)
            sums->reals[row][half] = unquantized(sums->wholes[row][half], tile, row);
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

INLINE void run_tile(int rows, Storage storage, int is_staged, const Tile *tile) {
    Sums sums;
    sums.weights = tile->weights, sums.fetch = tile->fetch, sums.expanded = tile->expanded;
    EACH_ROW {
        sums.reals[row][0] = sums.reals[row][1] = (Floats){0};
        sums.wholes[row][0] = sums.wholes[row][1] = (Ints){0};
    }
    if (storage == INT4) sum_int4(rows, tile, sums.reals);
    else if (is_staged) sum_staged(rows, storage, tile, &sums);
    else
        for (const Word *at = tile->inputs, *end = at + tile->steps; at < end; at++)
            add_step(rows, storage, at, tile->input_stride, tile->step_bytes, tile->fetch_step,
                     &sums);
    const Floats *scales = (const Floats *)tile->scales, *biases = (const Floats *)tile->biases;
    float *outputs = tile->outputs;
    int64_t stride = tile->output_stride;
    EACH_ROW {
        for (int half = 0; half < 2; half++) {
            Floats sum = sums.reals[row][half];
            if (storage == INT16) sum = __builtin_convertvector(sums.wholes[row][half], Floats);
            if (is_staged) sum = sum * scales[half] + biases[half];
            ((Floats *)(outputs + row * stride))[half] = sum;
        }
    }
}

// Specialise a microkernel for each row count, so that its sums stay in registers.
#define TILE_OF(n, storage, is_staged) \
    if (n <= TILE_ROWS && rows == n) run_tile(MIN(n, TILE_ROWS), storage, is_staged, tile);
// clang-format off
#define MICROKERNEL(name, ...)                                                           \
    static __attribute__((noinline)) void name(int rows, const Tile *tile) {             \
        TILE_OF(1, __VA_ARGS__) TILE_OF(2, __VA_ARGS__) TILE_OF(3, __VA_ARGS__)          \
        TILE_OF(4, __VA_ARGS__) TILE_OF(5, __VA_ARGS__) TILE_OF(6, __VA_ARGS__)          \
        TILE_OF(7, __VA_ARGS__) TILE_OF(8, __VA_ARGS__) TILE_OF(9, __VA_ARGS__)          \
        TILE_OF(10, __VA_ARGS__) TILE_OF(11, __VA_ARGS__) TILE_OF(12, __VA_ARGS__)       \
    }
// clang-format on

MICROKERNEL(float32_tile, FLOAT32, 1)
MICROKERNEL(float16_tile, FLOAT16, 1)
MICROKERNEL(int8_tile, INT8, 1)
MICROKERNEL(expanding_tile, FLOAT16_TO_EXPAND, 1)
// Attention's inputs are not staged, and it has no scales or biases.
MICROKERNEL(strided_float32_tile, FLOAT32, 0)
MICROKERNEL(strided_float16_tile, FLOAT16, 0)
#ifdef HAS_INT16_PRODUCTS
MICROKERNEL(strided_int16_tile, INT16, 0)
#endif

// It updates its sums only once a block, so they need not be in registers.
static void int4_tile(int rows, const Tile *tile) {
    if (rows == 1) run_tile(1, INT4, 1, tile);
    else run_tile(rows, INT4, 1, tile);
}

typedef void Microkernel(int rows, const Tile *tile);
static Microkernel *const microkernels[] = {float32_tile, float16_tile, int8_tile, int4_tile,
                                            expanding_tile};

INLINE int64_t steps_of(const Matrix *matrix) {
    if (matrix->packed.storage == INT4) return int4_steps(matrix->inputs);
    return matrix->packed.storage == INT8 ? ROUND_UP(matrix->inputs, GROUP) / GROUP
                                          : matrix->inputs;
}

INLINE int64_t panel_count(const Matrix *matrix) { return (matrix->outputs + PANEL - 1) / PANEL; }

INLINE int64_t panel_bytes_of(const Matrix *matrix) {
    return steps_of(matrix) * panel_step_bytes[matrix->packed.storage];
}

static Outcome check_matrix(const Matrix *matrix, int64_t inputs, int64_t outputs) {
    REQUIRE(inputs > 0 && matrix->inputs == inputs && outputs > 0 && matrix->outputs == outputs);
    REQUIRE(matrix->packed.storage <= (matrix->follows_relu ? INT8 : INT4));
    int64_t panels = panel_count(matrix);
    REQUIRE(matrix->packed.bytes >= panels * panel_bytes_of(matrix));
    REQUIRE(matrix->scales.length >= panels * PANEL && matrix->biases.length >= panels * PANEL);
    return SUCCESS;
}

// Rows are split evenly among the tiles, because a tile with few rows has too few independent sums
// to hide the latency of a multiply-add.
INLINE int64_t tile_count(int64_t rows) { return (rows + TILE_ROWS - 1) / TILE_ROWS; }
INLINE int64_t first_row(int64_t rows, int64_t tile) {
    return rows <= TILE_ROWS ? rows * tile : rows * tile / tile_count(rows);
}
INLINE int64_t tile_words(int64_t steps) { return (ROUND_UP(steps, LINE) + LINE) * TILE_ROWS; }

// Room to stage these rows for any matrix with at most this many inputs.
static Word *take_staged(Arena *arena, int64_t rows, int64_t inputs) {
    return TAKE(arena, Word, tile_count(rows) * tile_words(inputs));
}

typedef struct {
    float scale;
    int32_t sum;
} Quantization;

// Round a row of a matrix's inputs or weights to int8, as a word for each step.
INLINE Quantization quantize(const Matrix *matrix, const float *values, Word *levels) {
    int64_t size = matrix->inputs;
    float room[size];
    // A rotation would leave no zeros to skip.
    if (!matrix->follows_relu) values = rotated(values, size, room);
    float scale = largest_magnitude(values, size) / 127;
    int32_t sum = 0;
    Quantized *restrict quantized = (Quantized *)levels;
    levels[steps_of(matrix) - 1].group = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size; i++) {
        int32_t level = (int32_t)rintf(values[i] / scale);
        quantized[i] = level;
        sum += level;
    }
    return (Quantization){scale, sum};
}

// Stage `values` as one of `rows` rows of inputs. In int8, each row has its own scale.
static void stage(const Matrix *matrix, const float *values, Word *staged, int64_t row,
                  int64_t rows) {
    int64_t size = matrix->inputs, steps = steps_of(matrix), tiles = tile_count(rows);
    int64_t tile = ((row + 1) * tiles - 1) / rows;
    staged += tile * tile_words(steps), row -= first_row(rows, tile);
    if (matrix->packed.storage == INT4) {
        stage_for_int4(values, size, staged + row * steps);
        return;
    }
    const Word *words = (const Word *)values;
    Word levels[matrix->packed.storage == INT8 ? steps : 1];
    staged += row * LINE;
    if (matrix->packed.storage == INT8) {
        Quantization own = quantize(matrix, values, levels);
        Word *last = staged + ROUND_UP(steps, LINE) * TILE_ROWS;
        // Rounding hides a NaN, so the scale carries it on to the scores, to be reported.
        last[ROW_SCALE].real = own.scale;
        last[ROW_SUM].group = own.sum;
        words = levels;
    }
    int64_t step = 0;
    for (; step + LINE <= steps; step += LINE)
        memcpy(staged + step * TILE_ROWS, words + step, 4 * LINE);
    if (step < steps) memcpy(staged + step * TILE_ROWS, words + step, 4 * (steps - step));
}
