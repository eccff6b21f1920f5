// Pack weights for the GEMM, as floats, in int8 or in 4 bits.
#pragma once
#include "sparse.h"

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

static void quantizing_job(void *arguments) {
    const Packing *job = arguments;
    const Matrix *matrix = job->matrix;
    int64_t steps = steps_of(matrix), inputs = matrix->inputs, bytes = panel_bytes_of(matrix);
    // The rotation of the inputs multiplies their products by its size.
    float shrink = 1.0f / (matrix->follows_relu ? 1 : rotation_size(inputs));
    FOR_SHARE(panel, panel_count(matrix)) {
        int8_t (*packed)[PANEL][GROUP] = (void *)((char *)matrix->packed.data + panel * bytes);
        for (int64_t row = 0, output = panel * PANEL; row < PANEL; row++, output++) {
            Word words[steps];
            const Quantized *levels = (Quantized *)words;
            if (output < matrix->outputs)
                matrix->scales.data[output] =
                    quantize(matrix, job->weights + output * inputs, words).scale * shrink;
            else memset(words, 0, sizeof(words));
            for (int64_t step = 0; step < steps; step++)
                for (int part = 0; part < GROUP; part++)
                    packed[step][row][part] = levels[step * GROUP + part];
        }
    }
    if (!matrix->follows_relu) return;
    barrier();
    FOR_SHARE(band, panel_count(matrix) / BAND) {
        char *packed = (char *)matrix->packed.data + band * BAND * bytes;
        transpose_band(packed, bytes, packed);
    }
}

Outcome pack_int8(const Matrix *matrix, FloatBuffer weights, int64_t threads) {
    TRY(check_matrix(matrix, matrix->inputs, matrix->outputs));
    REQUIRE(matrix->packed.storage == INT8 && weights.length >= matrix->outputs * matrix->inputs);
    run_on_threads(quantizing_job, &(Packing){matrix, weights.data}, team_size(threads));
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
