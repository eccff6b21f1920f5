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

static void multiply(Gemm *gemm, int64_t block, int64_t panel) {
    Tile *tile = &gemm->tile;
    Storage storage = tile->expanded ? FLOAT16_TO_EXPAND : gemm->matrix->packed.storage;
    tile->weights = (char *)gemm->matrix->packed.data + panel * gemm->panel_bytes;
    tile->scales = gemm->matrix->scales.data + panel * PANEL;
    tile->biases = gemm->matrix->biases.data + panel * PANEL;
    int reads_panel_once = gemm->tiles <= (gemm->uses_amx ? 2 : 1);
    tile->fetch = tile->weights + (reads_panel_once ? PREFETCH_BYTES : gemm->panel_bytes);
    int64_t t = block * gemm->block_tiles, end = MIN(t + gemm->block_tiles, gemm->tiles);
#ifdef WITH_AMX
    if (gemm->uses_amx) {
        tile->inputs = gemm->staged, tile->outputs = gemm->outputs + panel * PANEL;
        multiply_with_amx(tile, gemm->rows, t, end);
        return;
    }
#endif
    for (int64_t row = t ? gemm->rows * t / gemm->tiles : 0; t < end; t++) {
        int64_t next = t + 1 < gemm->tiles ? gemm->rows * (t + 1) / gemm->tiles : gemm->rows;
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

// A task that reads fewer bytes than this is over before a stolen one could start.
#define WORTH_STEALING 16384

static void multiply_all(Gemm *gemm) {
    int64_t panels = panel_count(gemm->matrix);
    Tasks tasks = deal(gemm->blocks * panels, gemm->tiles * gemm->panel_bytes >= WORTH_STEALING);
    if (gemm->blocks == 1)
        prefetch((char *)gemm->matrix->packed.data + tasks.next * gemm->panel_bytes,
                 MIN(gemm->panel_bytes, PREFETCH_BYTES));
    barrier();
    for (int64_t task; (task = next_task(&tasks)) >= 0;) {
        int64_t block = gemm->blocks > 1 ? task / panels : 0;
        multiply(gemm, block, task - block * panels);
    }
}

// A block with too few zeros takes the dense microkernel.
static void skip_zeros(Gemm *gemm) {
    int64_t panels = panel_count(gemm->matrix),
            groups = ROUND_UP(panels, SPARSE_PANELS) / SPARSE_PANELS;
    // A listed step takes about four times as long as a dense one. AMX is faster still, so beside
    // it skipping pays only while most weights stay unread.
    int64_t steps = gemm->tile.steps, height = MIN(gemm->block_tiles * TILE_ROWS, gemm->rows);
    int64_t most = gemm->uses_amx ? steps / 2 : height * steps / 4, listed = -1, is_sparse = 0;
    Nonzeros list = new_nonzeros(gemm->matrix, gemm->staged, gemm->rows, height, most);
    barrier();
    FOR_SHARE(task, gemm->blocks * groups) {
        int64_t block = task / groups, tile = block * gemm->block_tiles;
        int64_t panel = task % groups * SPARSE_PANELS, last = MIN(panel + SPARSE_PANELS, panels);
        if (block != listed && list.runs && tile < gemm->tiles)
            is_sparse = list_nonzeros(&list, tile, MIN(tile + gemm->block_tiles, gemm->tiles));
        listed = block;
        if (is_sparse && tile < gemm->tiles)
            multiply_sparse(&list, panel, last, gemm->outputs, gemm->tile.output_stride);
        else
            for (; panel < last; panel++) multiply(gemm, block, panel);
    }
    free(list.runs);
}

// Every thread calls this once it has staged its rows.
static void gemm(const Matrix *matrix, const Word *staged, int64_t rows, float *outputs,
                 int64_t output_stride) {
    Gemm own = begin_gemm(matrix, staged, rows, outputs, output_stride);
    if (matrix->follows_relu) skip_zeros(&own);
    else multiply_all(&own);
    end_gemm(&own);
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
    gemm(matrix, staged, from.count, to.first, to.stride);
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

typedef struct {
    const Matrix *matrix;
    const float *weights;
    float scale;
    atomic_int is_exact;
} Packing;

static void packing_job(void *arguments) {
    Packing *job = arguments;
    const Matrix *matrix = job->matrix;
    const float *weights = job->weights, scale = job->scale;
    int64_t inputs = matrix->inputs, bytes = panel_step_bytes[matrix->packed.storage];
    FOR_SHARE(panel, panel_count(matrix)) {
        int64_t height = MIN(matrix->outputs - panel * PANEL, PANEL);
        for (int64_t first = 0; first < inputs && job->is_exact; first += LINE) {
            float steps[LINE][PANEL] = {0}, *flat = steps[0];
            int64_t count = MIN(inputs - first, LINE);
            for (int64_t row = 0; row < height; row++)
                for (int64_t i = 0; i < count; i++)
                    steps[i][row] = weights[(panel * PANEL + row) * inputs + first + i];
            char *packed = (char *)matrix->packed.data + (panel * inputs + first) * bytes;
            if (matrix->packed.storage == FLOAT32) {
                memcpy(packed, steps, count * bytes);
                continue;
            }
            Ints differs = {0};
            for (int64_t i = 0; i < count * PANEL; i += LANES) {
                Floats own = *(Floats *)(flat + i), scaled = own * scale;
                store_halves((float *)&scaled, LANES, (uint16_t *)packed + i);
                differs |= load_halves((uint16_t *)packed + i) * (1 / scale) != own;
            }
            if (sum_of_lanes(__builtin_convertvector(differs, Floats))) job->is_exact = 0;
        }
    }
}

Outcome pack_floats(const Matrix *matrix, FloatBuffer weights, double scale, int64_t *is_exact,
                    int64_t threads) {
    TRY(check_matrix(matrix, matrix->inputs, matrix->outputs));
    REQUIRE(matrix->packed.storage <= FLOAT16);
    REQUIRE(weights.length >= matrix->outputs * matrix->inputs);
    Packing job = {matrix, weights.data, scale, 1};
    run_on_threads(packing_job, &job, team_size(threads));
    *is_exact = job.is_exact;
    return SUCCESS;
}

// This many inputs are whole blocks, for a rotation and for 4-bit weights.
enum { UNPACKED = LONGEST_ROTATION };

// A panel's weights as floats, without the outputs' scales: those of up to UNPACKED inputs from
// `first` on. Returns how many inputs that is.
static int64_t unpack(const Matrix *matrix, int64_t panel, int64_t first, Floats weights[][2]) {
    Storage storage = matrix->packed.storage;
    int64_t count = MIN(matrix->inputs - first, UNPACKED), bytes = panel_step_bytes[storage];
    int64_t step = panel * steps_of(matrix) + (storage == INT8 ? first / GROUP : first);
    const char *packed = (char *)matrix->packed.data + step * bytes;
    if (storage != INT8) {
        for (int64_t i = 0; i < 2 * count; i++, packed += bytes / 2)
            weights[i / 2][i % 2] = storage == FLOAT16 ? load_halves(packed) : *(Floats *)packed;
        return count;
    }
    for (int64_t i = 0; i < count; i += GROUP, packed += bytes)
        for (int output = 0; output < PANEL; output++)
            for (int part = 0; part < GROUP; part++)
                ((float *)weights[i + part])[output] = ((int8_t *)packed)[output * GROUP + part];
    // Weights were divided by the size of their rotation, so a second rotation undoes the first.
    butterflies(weights[0], 2 * count, 2, 2 * rotation_size(matrix->inputs));
    return count;
}

int64_t int4_bytes(const Matrix *matrix) {
    return panel_count(matrix) * int4_steps(matrix->inputs) * sizeof(Ints);
}

typedef struct {
    const Matrix *matrix;
    Ints *rounded;
} Rounding;

static void rounding_job(void *arguments) {
    const Rounding *job = arguments;
    const Matrix *matrix = job->matrix;
    FOR_SHARE(panel, panel_count(matrix)) {
        Ints *rounded = job->rounded + panel * int4_steps(matrix->inputs);
        for (int64_t first = 0; first < matrix->inputs; first += UNPACKED) {
            Floats weights[UNPACKED][2];
            int64_t count = unpack(matrix, panel, first, weights);
            for (int64_t i = 0; i < count; i += INT4_BLOCK, rounded += INT4_STEPS)
                round_int4_block((float *)weights[i], MIN(count - i, INT4_BLOCK), rounded);
        }
    }
}

Outcome round_to_int4(const Matrix *matrix, const Matrix *rounded, int64_t threads) {
    TRY(check_matrix(matrix, matrix->inputs, matrix->outputs));
    TRY(check_matrix(rounded, matrix->inputs, matrix->outputs));
    REQUIRE(matrix->packed.storage <= INT8 && rounded->packed.storage == INT4);
    run_on_threads(rounding_job, &(Rounding){matrix, rounded->packed.data}, team_size(threads));
    return SUCCESS;
}
