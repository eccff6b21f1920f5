// The self drafter's output layer. A screen, which keeps only the sign of each weight, finds the
// groups of adjacent tokens that hold the likeliest ones. The verifier's own output layer then
// scores those groups, and every other token is left out.
//
// Signs alone would be swamped by the states' few large features, whose weights are small. So each
// input's weights are first standardised over the vocabulary, and then rotated.
#pragma once
#include "kernels/csrc/logits.h"
#include "kernels/csrc/packing.h"

// A group is a whole number of panels in every build.
enum { GROUP_TOKENS = 32, GROUP_PANELS = GROUP_TOKENS / PANEL };
// The weights are standardised by a sample of about this many tokens.
#define SAMPLED_TOKENS 4096

INLINE int64_t group_count(const Matrix *output) {
    return ROUND_UP(output->outputs, GROUP_TOKENS) / GROUP_TOKENS;
}

// Signs lie as [vocabulary / LANES, blocks] vectors, with a lane for each token. The blocks of
// inputs are those of int4.h, and the sign for a block's input 4 * i + j is bit i of byte j.
INLINE int64_t sign_blocks(const Matrix *output) { return int4_steps(output->inputs) / INT4_STEPS; }

int64_t signs_length(const Matrix *output) {
    return panel_count(output) * PANEL * sign_blocks(output) / 2;
}

static Outcome check_screen(const Screen *screen, const Matrix *output) {
    REQUIRE(screen->signs.length >= signs_length(output));
    REQUIRE(screen->scales.length >= panel_count(output) * PANEL);
    REQUIRE(screen->spreads.length >= output->inputs);
    REQUIRE(screen->most_groups > 0);
    return SUCCESS;
}

typedef struct {
    const Matrix *output;
    const Screen *screen;
    float *means;
} Screening;

// Each input's mean weight, and its spread around that. The means add the same to every logit.
static void measure_inputs(const Screening *job) {
    const Matrix *output = job->output;
    // The last panel may have padding, so the sample leaves it out if it can.
    int64_t panels = MAX(panel_count(output) - 1, 1), every = 1 + output->outputs / SAMPLED_TOKENS;
    FOR_SHARE(part, ROUND_UP(output->inputs, UNPACKED) / UNPACKED) {
        Floats weights[UNPACKED][2], sums[UNPACKED] = {0}, squares[UNPACKED] = {0};
        int64_t first = part * UNPACKED, count = 0, tokens = 0;
        for (int64_t panel = 0; panel < panels; panel += every, tokens += PANEL) {
            const Floats *scales = (const Floats *)(output->scales.data + panel * PANEL);
            count = unpack(output, panel, first, weights);
            for (int64_t i = 0; i < 2 * count; i++) {
                Floats weight = weights[i / 2][i % 2] * scales[i % 2];
                sums[i / 2] += weight, squares[i / 2] += weight * weight;
            }
        }
        for (int64_t i = 0; i < count; i++) {
            float mean = job->means[first + i] = sum_of_lanes(sums[i]) / tokens;
            float variance = sum_of_lanes(squares[i]) / tokens - mean * mean;
            job->screen->spreads.data[first + i] = sqrtf(MAX(variance, 1e-20f));
        }
    }
}

static void take_signs(const Screening *job, int64_t panel) {
    const Matrix *output = job->output;
    const Floats *scales = (const Floats *)(output->scales.data + panel * PANEL);
    int64_t blocks = sign_blocks(output);
    Ints *signs = (Ints *)job->screen->signs.data + 2 * panel * blocks;
    memset(signs, 0, 2 * blocks * sizeof(Ints));
    Floats weights[UNPACKED][2], squares[2] = {0}, sizes[2] = {0};
    for (int64_t first = 0; first < output->inputs; first += UNPACKED) {
        int64_t count = unpack(output, panel, first, weights);
        for (int64_t i = 0; i < count; i++) {
            float mean = job->means[first + i], inverse = 1 / job->screen->spreads.data[first + i];
            for (int half = 0; half < 2; half++)
                weights[i][half] = (weights[i][half] * scales[half] - mean) * inverse;
        }
        butterflies(weights[0], 2 * count, 2, 2 * rotation_size(output->inputs));
        for (int64_t i = 0, at = first; i < count; i++, at++) {
            int32_t bit = 1u << (at % 4 * 8 + at % INT4_BLOCK / 4);
            for (int half = 0; half < 2; half++) {
                Floats weight = weights[i][half];
                signs[half * blocks + at / INT4_BLOCK] |= (weight > 0) & bit;
                squares[half] += weight * weight, sizes[half] += greater(weight, -weight);
            }
        }
    }
    // This scale is right for the states that matter, which point along the token's weights.
    for (int half = 0; half < 2; half++)
        ((Floats *)(job->screen->scales.data + panel * PANEL))[half] =
            squares[half] / (sizes[half] * (float)rotation_size(output->inputs) + 1e-30f);
}

static void screening_job(void *arguments) {
    const Screening *job = arguments;
    measure_inputs(job);
    barrier();
    FOR_SHARE(panel, panel_count(job->output)) take_signs(job, panel);
}

Outcome build_screen(const Matrix *output, const Screen *screen, int64_t threads) {
    TRY(check_matrix(output, output->inputs, output->outputs));
    REQUIRE(output->packed.storage <= INT8);
    TRY(check_screen(screen, output));
    Arena *arena = open_arena();
    Screening job = {output, screen, TAKE(arena, float, output->inputs)};
    return run_on_team(arena, screening_job, &job, threads);
}

// The buffers of `shortlisted_logits`. A row's shortlist does not depend on the other rows.
typedef struct {
    const Screen *screen;
    Logits logits;
    // The most groups on a shortlist, and how many chunks all the groups fill.
    int64_t room, chunks;
    // Each row's state, staged for the output layer and for the screen.
    Word *staged, *screened;
    // [rows, chunks * CHUNK]: the highest estimate in each group.
    float *estimates;
    // [rows, room], and [rows].
    int64_t *groups, *lengths;
    // [rows], for the caller to fill: groups within this many nats of the best are wanted too.
    float *margins;
} Shortlist;

static Shortlist take_shortlist(Arena *arena, const Screen *screen, const Matrix *output,
                                int64_t rows) {
    Shortlist list = {screen, take_logits(arena, output, rows),
                      MIN(screen->most_groups, group_count(output)),
                      ROUND_UP(group_count(output), CHUNK) / CHUNK};
    list.staged = TAKE(arena, Word, rows * tile_words(output->inputs));
    list.screened = TAKE(arena, Word, rows * int4_steps(output->inputs));
    list.estimates = TAKE(arena, float, rows * list.chunks * CHUNK);
    list.groups = TAKE(arena, int64_t, rows * list.room);
    list.lengths = TAKE(arena, int64_t, rows);
    list.margins = TAKE(arena, float, rows);
    return list;
}

static void stage_state(const Shortlist *list, int64_t row, const float *state, float scale) {
    const Matrix *output = list->logits.output;
    int64_t size = output->inputs;
    float scaled[size], room[size];
    for (int64_t i = 0; i < size; i++) scaled[i] = state[i] * scale;
    stage(output, scaled, list->staged + row * tile_words(size), 0, 1);
    for (int64_t i = 0; i < size; i++) scaled[i] *= list->screen->spreads.data[i];
    stage_for_int4(rotated(scaled, size, room), size, list->screened + row * int4_steps(size));
}

// The estimated logits of LANES tokens, from `first` on.
INLINE Floats estimated_logits(const Shortlist *list, const Word *inputs, int64_t first) {
    const Matrix *output = list->logits.output;
    int64_t blocks = sign_blocks(output);
    const Ints *signs = (const Ints *)list->screen->signs.data + first / LANES * blocks;
    Floats sums = {0};
    for (int64_t block = 0; block < blocks; block++, signs++, inputs += INT4_STEPS) {
        prefetch((const char *)signs + PREFETCH_BYTES, sizeof(Ints));
        Ints levels = {0};
#pragma GCC unroll 8
        for (int bit = 0; bit < 8; bit++)
            levels = multiply_add_nibbles(levels, *signs >> bit & 0x01010101, inputs[bit].group);
        // Twice the sum of the inputs whose weights are positive, less the sum of all.
        Floats positive = __builtin_convertvector(total_of_nibbles(levels), Floats);
        sums += positive * (2 * inputs[INT4_SCALE].real) - inputs[INT4_OFFSET].real;
    }
    return sums * *(const Floats *)(list->screen->scales.data + first)
           + *(const Floats *)(output->biases.data + first);
}

static void estimate_group(const Shortlist *list, int64_t row, int64_t group) {
    const Matrix *output = list->logits.output;
    const Word *inputs = list->screened + row * int4_steps(output->inputs);
    int64_t end = MIN((group + 1) * GROUP_TOKENS, output->outputs);
    Floats tops = broadcast(-INFINITY);
    for (int64_t first = group * GROUP_TOKENS; first < end; first += LANES)
        tops = greater(estimated_logits(list, inputs, first), tops);
    list->estimates[row * list->chunks * CHUNK + group] = max_of_lanes(tops);
}

static void choose_groups(const Shortlist *list, int64_t row) {
    float maxima[list->chunks], estimate;
    Scores groups = {list->estimates + row * list->chunks * CHUNK, maxima, list->chunks,
                     group_count(list->logits.output)};
    for (int64_t i = groups.size; i < groups.chunks * CHUNK; i++) groups.values[i] = -INFINITY;
    for (int64_t chunk = 0; chunk < groups.chunks; chunk++)
        maxima[chunk] = maximum(groups.values + chunk * CHUNK, CHUNK);
    float least = maxima[best_chunk(&groups)] - list->margins[row];
    int64_t length = 0;
    for (; length < list->room; length++) {
        list->groups[row * list->room + length] = pop_best(&groups, &estimate);
        if (length >= list->screen->fewest_groups && !(estimate > least)) break;
    }
    list->lengths[row] = length;
    int64_t size = list->logits.chunks * CHUNK;
    for (int64_t i = 0; i < size; i++) list->logits.values[row * size + i] = -INFINITY;
}

static void score_group(const Shortlist *list, int64_t row, int64_t group) {
    const Matrix *output = list->logits.output;
    Gemm gemm = begin_gemm(output, list->staged + row * tile_words(output->inputs), 1,
                           list->logits.values + row * list->logits.chunks * CHUNK, 0);
    int64_t end = MIN((group + 1) * GROUP_PANELS, panel_count(output));
    for (int64_t panel = group * GROUP_PANELS; panel < end; panel++) multiply(&gemm, 0, panel);
    end_gemm(&gemm);
}

// Like `compute_logits`, but tokens that are off a row's shortlist get -infinity. On return, a
// thread may read only the rows that `FOR_SHARE` gives it.
static void shortlisted_logits(const Shortlist *list, StridedView states, float scale) {
    FOR_SHARE(row, states.count) stage_state(list, row, row_of(states, row), scale);
    barrier();
    FOR_SHARE(group, group_count(list->logits.output))
        for (int64_t row = 0; row < states.count; row++) estimate_group(list, row, group);
    barrier();
    FOR_SHARE(row, states.count) choose_groups(list, row);
    barrier();
    for (int64_t row = 0; row < states.count; row++)
        FOR_SHARE(i, list->lengths[row]) score_group(list, row, list->groups[row * list->room + i]);
    barrier();
    FOR_SHARE(row, states.count)
        for (int64_t chunk = 0; chunk < list->logits.chunks; chunk++)
            summarize_chunk(&list->logits, row, chunk);
}
