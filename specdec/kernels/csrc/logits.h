// The output layer, fused with what argmax, top-k and log-sum-exp need of it.
//
// The vocabulary is cut into chunks. While a chunk's logits are in the CPU's cache, it gets its
// maximum and its sum of exponentials. After that, a row is seldom read again as a whole.
#pragma once
#include <float.h>

#include "gemm.h"

// [rows, chunks * CHUNK] logits, padded with -infinity, and [rows, chunks] maxima and sums.
typedef struct {
    const Matrix *output;
    int64_t chunks;
    float *values, *maxima, *sums;
    Word *staged;
} Logits;

// One row of those.
typedef struct {
    float *values, *maxima;
    int64_t chunks, size;
    float log_sum;
} Scores;

static Logits take_logits(Arena *arena, const Matrix *output, int64_t rows) {
    Logits logits = {output, ROUND_UP(output->outputs, CHUNK) / CHUNK};
    logits.values = TAKE(arena, float, rows * logits.chunks * CHUNK);
    logits.maxima = TAKE(arena, float, rows * logits.chunks);
    logits.sums = TAKE(arena, float, rows * logits.chunks);
    logits.staged = take_staged(arena, rows, output->inputs);
    return logits;
}

// Pad a chunk of a row's logits, and note its maximum and its sum.
INLINE void summarize_chunk(const Logits *logits, int64_t row, int64_t chunk) {
    int64_t at = row * logits->chunks + chunk;
    float *own = logits->values + at * CHUNK;
    for (int64_t i = logits->output->outputs - chunk * CHUNK; i < CHUNK; i++) own[i] = -INFINITY;
    float top = logits->maxima[at] = maximum(own, CHUNK);
    logits->sums[at] = sum_of_exponentials(own, CHUNK, MAX(top, -FLT_MAX), NULL);
}

// Every thread calls this, and reads the states that `FOR_SHARE` gives it.
static void compute_logits(const Logits *logits, StridedView states, float scale) {
    const Matrix *output = logits->output;
    int64_t stride = logits->chunks * CHUNK;
    FOR_SHARE(row, states.count) {
        float scaled[output->inputs];
        for (int64_t i = 0; i < output->inputs; i++) scaled[i] = row_of(states, row)[i] * scale;
        stage(output, scaled, logits->staged, row, states.count);
    }
    Gemm gemm = begin_gemm(output, logits->staged, states.count, logits->values, stride);
    Tasks tasks = deal(logits->chunks, 1);
    barrier();
    for (int64_t chunk; (chunk = next_task(&tasks)) >= 0;) {
        int64_t first = chunk * CHUNK, end = MIN((first + CHUNK) / PANEL, panel_count(output));
        for (int64_t block = 0; block < gemm.blocks; block++)
            for (int64_t panel = first / PANEL; panel < end; panel++) multiply(&gemm, block, panel);
        for (int64_t row = 0; row < states.count; row++) summarize_chunk(logits, row, chunk);
    }
    end_gemm(&gemm);
    barrier();
}

// The first chunk with the highest maximum.
static int64_t best_chunk(const Scores *scores) {
    int64_t best = 0;
    for (int64_t chunk = 1; chunk < scores->chunks; chunk++)
        if (scores->maxima[chunk] > scores->maxima[best]) best = chunk;
    return best;
}

static Scores scores_of(const Logits *logits, int64_t row) {
    int64_t chunks = logits->chunks;
    Scores scores = {logits->values + row * chunks * CHUNK, logits->maxima + row * chunks, chunks,
                     logits->output->outputs};
    float top = scores.maxima[best_chunk(&scores)], shares[ROUND_UP(chunks, LANES)];
    memset(shares, 0, sizeof(shares));
    memcpy(shares, scores.maxima, chunks * sizeof(float));
    sum_of_exponentials(shares, ROUND_UP(chunks, LANES), top, shares);
    scores.log_sum = top + logf(dot(shares, logits->sums + row * chunks, chunks));
    return scores;
}

// The log-sum-exp of the scores over a temperature.
static float tempered_log_sum(Scores scores, float temperature) {
    float top = scores.maxima[best_chunk(&scores)];
    Floats sums = {0};
    for (int64_t i = 0; i < scores.chunks * CHUNK; i += LANES)
        sums += exponentials((*(const Floats *)(scores.values + i) - top) / temperature);
    return top / temperature + logf(sum_of_lanes(sums));
}

// The lowest of the tokens with the highest score. It is 0 if no score is a number.
static int64_t best_token(const Scores *scores) {
    int64_t chunk = best_chunk(scores);
    for (int64_t token = chunk * CHUNK; token < MIN((chunk + 1) * CHUNK, scores->size); token++)
        if (scores->values[token] == scores->maxima[chunk]) return token;
    return 0;
}

static void set_score(Scores *scores, int64_t token, float score) {
    int64_t chunk = token / CHUNK, was_top = scores->values[token] == scores->maxima[chunk];
    scores->values[token] = score;
    if (was_top || score > scores->maxima[chunk])
        scores->maxima[chunk] = maximum(scores->values + chunk * CHUNK, CHUNK);
}

// Return the best token, give its score, and leave it out from now on.
static int64_t pop_best(Scores *scores, float *score) {
    int64_t token = best_token(scores);
    *score = scores->values[token];
    set_score(scores, token, -INFINITY);
    return token;
}

static int64_t count_above(const Scores *scores, float score) {
    int64_t count = 0;
    for (int64_t chunk = 0; chunk < scores->chunks; chunk++)
        if (scores->maxima[chunk] > score)
            for (int64_t i = 0; i < CHUNK; i++) count += scores->values[chunk * CHUNK + i] > score;
    return count;
}
