// GEMM on packed weights. Each output is summed in a fixed order, so the result for one row does
// not depend on the other rows in the batch.
#pragma once
#include "sparse.h"
#ifdef WITH_AMX
#include "amx.h"
#endif

// The prefetch distance for weights. The hardware's own prefetcher stops at page boundaries.
#define PREFETCH_BYTES 8192
// Inputs are taken in blocks of this size, which stay in the L2 cache from one panel to the next.
#define BLOCK_BYTES (256 * 1024)

// One thread's part in a GEMM. Tiles go in blocks, and a task is one block times one panel.
typedef struct {
    const Matrix *matrix;
    const Word *staged;
    float *outputs;
    int64_t rows, tiles, block_tiles, blocks, panel_bytes, uses_amx;
    Tile tile;
} Gemm;

// A row of `outputs` must have room for whole panels.
static Gemm begin_gemm(const Matrix *matrix, const Word *staged, int64_t rows, float *outputs,
                       int64_t output_stride) {
    int64_t steps = steps_of(matrix), tiles = tile_count(rows), blocks = 1;
    int64_t step_bytes = panel_step_bytes[matrix->packed.storage];
    if (tiles > 8) blocks = 1 + (tiles - 1) / MAX(BLOCK_BYTES / (4 * tile_words(steps)), 8);
    int64_t block_tiles = MAX(blocks > 1 ? (tiles + blocks - 1) / blocks : tiles, 1);
    Gemm gemm = {matrix, staged, outputs, rows, tiles, block_tiles, blocks, steps * step_bytes};
    gemm.tile = (Tile){.input_stride = steps, .steps = steps, .output_stride = output_stride};
    // Only the first tile reads a panel from memory, so they share prefetching the next.
    gemm.tile.fetch_step = tiles > 1 ? (step_bytes + block_tiles - 1) / block_tiles : step_bytes;
    // Where converting from float16 holds up the multiplies, many rows share one conversion.
    if (matrix->packed.storage == FLOAT16 && tiles > 2 && !converts_beside_products())
        gemm.tile.expanded = aligned_alloc(64, ROUND_UP(4 * steps * PANEL, 64));
#ifdef WITH_AMX
    gemm.uses_amx =
        matrix->packed.storage == INT8 && rows >= AMX_FEWEST_ROWS && steps % AMX_STEPS == 0;
    if (gemm.uses_amx) begin_amx();
#endif
    return gemm;
}

static void end_gemm(Gemm *gemm) {
    free(gemm->tile.expanded);
#ifdef WITH_AMX
    if (gemm->uses_amx) end_amx();
#endif
}

INLINE const char *weights_of(const Gemm *gemm, int64_t panel) {
    return (char *)gemm->matrix->packed.data + panel * gemm->panel_bytes;
}

// It prefetches from `fetch` on.
static void multiply_weights(Gemm *gemm, int64_t block, int64_t panel, const char *weights,
                             const char *fetch) {
    Tile *tile = &gemm->tile;
    Storage storage = tile->expanded ? FLOAT16_TO_EXPAND : gemm->matrix->packed.storage;
    tile->weights = weights, tile->fetch = fetch;
    tile->scales = gemm->matrix->scales.data + panel * PANEL;
    tile->biases = gemm->matrix->biases.data + panel * PANEL;
    int64_t t = block * gemm->block_tiles, end = MIN(t + gemm->block_tiles, gemm->tiles);
#ifdef WITH_AMX
    if (gemm->uses_amx) {
        tile->inputs = gemm->staged, tile->outputs = gemm->outputs + panel * PANEL;
        multiply_with_amx(tile, gemm->rows, t, end);
        return;
    }
#endif
    for (int64_t row = first_row(gemm->rows, t); t < end; t++) {
        int64_t next = first_row(gemm->rows, t + 1);
        tile->inputs = gemm->staged + t * tile_words(tile->steps);
        tile->outputs = gemm->outputs + row * tile->output_stride + panel * PANEL;
        // Another thread has often read these lines last, and a store would have to wait for them.
        for (int64_t i = 0; team.threads > 1 && i < next - row; i++)
            for (int column = 0; column < PANEL; column += LINE)
                prefetch_to_write(tile->outputs + i * tile->output_stride + column);
        microkernels[storage](next - row, tile);
        tile->fetch += tile->steps * tile->fetch_step, row = next;
        if (tile->expanded) storage = FLOAT32, tile->weights = (const char *)tile->expanded;
    }
}

INLINE void multiply(Gemm *gemm, int64_t block, int64_t panel) {
    const char *weights = weights_of(gemm, panel);
    int reads_panel_once = gemm->tiles <= (gemm->uses_amx ? 2 : 1);
    multiply_weights(gemm, block, panel, weights,
                     weights + (reads_panel_once ? PREFETCH_BYTES : gemm->panel_bytes));
}

// A task that reads fewer bytes than this is over before a stolen one could start.
#define WORTH_STEALING 16384

static void multiply_all(Gemm *gemm) {
    int64_t panels = panel_count(gemm->matrix);
    Tasks tasks = deal(gemm->blocks * panels, gemm->tiles * gemm->panel_bytes >= WORTH_STEALING);
    if (gemm->blocks == 1)
        prefetch(weights_of(gemm, tasks.next), MIN(gemm->panel_bytes, PREFETCH_BYTES));
    barrier();
    for (int64_t task; (task = next_task(&tasks)) >= 0;) {
        int64_t block = gemm->blocks > 1 ? task / panels : 0;
        multiply(gemm, block, task - block * panels);
    }
}

// The most nonzero inputs in a block of this height at which skipping the others pays.
INLINE int64_t most_nonzeros(const Gemm *gemm, int64_t height) {
    int64_t steps = gemm->tile.steps;
    if (gemm->matrix->packed.storage != INT8) return height * steps / 4;
    // Transposing a band back takes about as long as three rows, and AMX is four times as fast.
    return (3 + (gemm->uses_amx ? height / 4 : height)) * steps / 2;
}

// For a block with too few zeros, and for the panels after the last whole band.
static void multiply_band(Gemm *gemm, int64_t block, int64_t first, int64_t count, char *room) {
    int is_transposed = count == BAND && gemm->matrix->packed.storage == INT8;
    if (is_transposed) transpose_band(weights_of(gemm, first), gemm->panel_bytes, room);
    for (int64_t panel = first; panel < first + count; panel++, room += gemm->panel_bytes) {
        if (is_transposed)
            multiply_weights(gemm, block, panel, room, weights_of(gemm, panel + BAND));
        else multiply(gemm, block, panel);
    }
}

static void skip_zeros(Gemm *gemm) {
    int64_t panels = panel_count(gemm->matrix), bands = ROUND_UP(panels, BAND) / BAND;
    int64_t height = MIN(gemm->block_tiles * TILE_ROWS, gemm->rows), listed = -1, is_sparse = 0;
    Nonzeros list = {gemm->matrix, gemm->staged, gemm->rows, most_nonzeros(gemm, height)};
    int64_t band_bytes = ROUND_UP(BAND * gemm->panel_bytes, 64);
    char *room = borrow(band_bytes + nonzeros_bytes(&list, height));
    barrier();
    if (!room) return;
    list.needed = (int32_t *)(room + band_bytes);
    FOR_SHARE(task, gemm->blocks * bands) {
        int64_t block = task / bands, tile = MIN(block * gemm->block_tiles, gemm->tiles);
        int64_t first = task % bands * BAND, count = MIN(panels - first, BAND);
        if (block != listed)
            is_sparse = list_nonzeros(&list, tile, MIN(tile + gemm->block_tiles, gemm->tiles));
        listed = block;
        if (is_sparse && count == BAND)
            multiply_sparse(&list, first, gemm->outputs, gemm->tile.output_stride);
        else multiply_band(gemm, block, first, count, room);
    }
    free(room);
}

// The start of this thread's share. After a ReLU, it is not yet known which weights are read.
static void want_weights(const Matrix *matrix) {
    team.wanted = team.wanted_end = NULL;
    if (!matrix || matrix->follows_relu) return;
    int64_t bytes = panel_bytes_of(matrix), panels = panel_count(matrix);
    team.wanted = (char *)matrix->packed.data + SHARE_START(panels, team.thread) * bytes;
    team.wanted_end = team.wanted + MIN(panels / team.threads * bytes, BLOCK_BYTES);
}

// Every thread calls this once it has staged its rows. `next` is the next GEMM's matrix, or NULL.
static void gemm(const Matrix *matrix, const Word *staged, int64_t rows, float *outputs,
                 int64_t output_stride, const Matrix *next) {
    Gemm own = begin_gemm(matrix, staged, rows, outputs, output_stride);
    if (matrix->follows_relu) skip_zeros(&own);
    else multiply_all(&own);
    end_gemm(&own);
    want_weights(next);
    barrier();
}

// Rows of floats, `stride` apart, or some columns of them.
typedef struct {
    float *first;
    int64_t stride, count;
} StridedView;

INLINE float *row_of(StridedView rows, int64_t index) { return rows.first + index * rows.stride; }

// Up to `most` rows, from `first` on.
INLINE StridedView some_rows(StridedView rows, int64_t first, int64_t most) {
    return (StridedView){row_of(rows, first), rows.stride, MIN(rows.count - first, most)};
}

// Stage and multiply, on all threads. A thread stages the rows that `FOR_SHARE` gives it.
static void project(const Matrix *matrix, StridedView from, Word *staged, StridedView to) {
    FOR_SHARE(row, from.count) stage(matrix, row_of(from, row), staged, row, from.count);
    gemm(matrix, staged, from.count, to.first, to.stride, NULL);
}

typedef struct {
    const Matrix *matrix;
    StridedView from, to;
    Word *staged;
} Projection;

static void linear_job(void *arguments) {
    Projection *job = arguments;
    project(job->matrix, job->from, job->staged, job->to);
}

Outcome linear(const Matrix *matrix, FloatBuffer inputs, int64_t rows, FloatBuffer outputs,
               int64_t threads) {
    TRY(check_matrix(matrix, matrix->inputs, matrix->outputs));
    REQUIRE(rows >= 0 && inputs.length >= rows * matrix->inputs);
    REQUIRE(outputs.length >= rows * panel_count(matrix) * PANEL);
    Arena *arena = open_arena();
    Projection job = {matrix,
                      {inputs.data, matrix->inputs, rows},
                      {outputs.data, panel_count(matrix) * PANEL},
                      take_staged(arena, rows, matrix->inputs)};
    return run_on_team(arena, linear_job, &job, threads);
}
