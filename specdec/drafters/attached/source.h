// The attached drafter's weights, and how it reads a source. This mirrors `read_sources` in
// model.py, and pointer_generator.py, which explain the terms. native.py calls it.
#pragma once
#include "drafters/trees.h"

enum { RECENT = 2, CHANNELS = 4, BEFORE = 3, WINDOW = 5, TYPICAL_SHORTLIST_SCORE = 4 };
enum { BIGRAM_GAIN = 8 };

static Outcome check_attached(const Attached *model) {
    int64_t features = model->embedding.width, width = model->width;
    int64_t frequent = model->vocabulary.outputs, hidden = model->feed_forward.in.outputs;
    TRY(check_embedding(&model->embedding));
    TRY(check_stack(model->stack, width));
    TRY(check_key_values(model->stack, model->key_values));
    REQUIRE(model->stack->heads * model->stack->head_width == width);
    REQUIRE(model->block_size > 0 && model->ranks > 1);
    REQUIRE(model->frequent.length >= frequent && model->frequent_biases.length >= frequent);
    REQUIRE(model->places.length >= model->block_size * width && model->rates.length >= width / 2);
    REQUIRE(!model->bigrams.data || model->bigram_count > 0);
    REQUIRE(ABSENT_OR_HOLDS(model->bigrams, model->bigram_count * width));
    const Standardizing *projections[] = {&model->encoder_input, &model->decoder_input,
                                          &model->token_input, &model->token_output};
    for (int i = 0; i < 4; i++) {
        const Standardizing *projection = projections[i];
        REQUIRE(projection->mean.length >= features && projection->deviation.length >= features);
        TRY(check_matrix(&projection->linear, features, width));
    }
    TRY(check_matrix(&model->shortlist, features, frequent));
    TRY(check_matrix(&model->gloss_input, width, width));
    TRY(check_matrix(&model->key, width, model->query.outputs));
    TRY(check_matrix(&model->recent_input, RECENT * width, width));
    TRY(check_matrix(&model->query, width, model->key.outputs));
    TRY(check_matrix(&model->coverage_weights, width, CHANNELS * WINDOW));
    TRY(check_matrix(&model->read, width, width));
    TRY(check_matrix(&model->rank_weights, width, 2 * model->ranks));
    TRY(check_matrix(&model->vocabulary, width, frequent));
    TRY(check_norm(&model->source_norm, width));
    TRY(check_norm(&model->pointer_norm, width));
    TRY(check_norm(&model->final_norm, width));
    return check_sublayer(&model->feed_forward, width, hidden, hidden);
}

// One source's copy candidates, `ranks` for each position, and its coverage.
typedef struct {
    // [length * ranks] each. A frequent token's column is its index among those. Any other token's
    // is the number of those, plus its first position in the source.
    int64_t *tokens, *columns;
    float *strengths, *scores;
    // For each position: its token's output embedding, and what the pointer attends to.
    float *vectors, *keys, *values;
    // [CHANNELS, length], up to the newest anchor.
    float *coverage;
    int64_t length;
} CopyCandidates;

int64_t memory_length(const Attached *model, int64_t length) {
    int64_t floats = 2 * model->ranks + 2 * model->width + model->key.outputs + CHANNELS;
    return length * 2 * model->ranks + (length * floats + 1) / 2;
}

static CopyCandidates candidates_in(const Attached *model, int64_t *memory, int64_t length) {
    int64_t count = length * model->ranks;
    float *strengths = (float *)(memory + 2 * count), *vectors = strengths + 2 * count;
    float *keys = vectors + length * model->width, *values = keys + length * model->key.outputs;
    return (CopyCandidates){memory,  memory + count, strengths, strengths + count,
                            vectors, keys,           values,    values + length * model->width,
                            length};
}

// Four buffers with a row for each token or node, which the projections go back and forth between.
typedef struct {
    StridedView states, in, out, more;
    Word *staged;
} Rows;

// The most inputs or outputs of any matrix, apart from those that give logits.
static int64_t widest_of(const Attached *model) {
    int64_t sizes[] = {model->embedding.width,          model->recent_input.inputs,
                       model->key_values.data->outputs, model->key.outputs,
                       model->coverage_weights.outputs, model->rank_weights.outputs,
                       model->feed_forward.in.outputs};
    int64_t widest = 0;
    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) widest = MAX(widest, sizes[i]);
    return widest;
}

static Rows take_rows(Arena *arena, const Attached *model, int64_t count) {
    int64_t widest = widest_of(model), stride = ROUND_UP(widest, PANEL) + PANEL;
    Rows rows = {.staged = take_staged(arena, count, widest)};
    StridedView *views[] = {&rows.states, &rows.in, &rows.out, &rows.more};
    for (int i = 0; i < 4; i++)
        *views[i] = (StridedView){TAKE(arena, float, count * stride), stride, count};
    return rows;
}

INLINE Rows first_rows(Rows rows, int64_t count) {
    rows.states.count = rows.in.count = rows.out.count = rows.more.count = count;
    return rows;
}

// The verifier's embedding of a token, layer-normalised.
static void token_vector(const Attached *model, int64_t token, float *to) {
    int64_t width = model->embedding.width;
    look_up(&model->embedding, token, to);
    float scale = center(to, to, width, 1, 1e-5f);
    for (int64_t i = 0; i < width; i++) to[i] *= scale;
}

static void standardize(const Standardizing *by, const float *from, float *to) {
    for (int64_t i = 0; i < by->linear.inputs; i++)
        to[i] = (from[i] - by->mean.data[i]) / by->deviation.data[i];
}

// What `by` projects for a token. NO_TOKEN gives zeros.
static void token_features(const Attached *model, const Standardizing *by, int64_t token,
                           float *to) {
    memset(to, 0, model->embedding.width * sizeof(float));
    if (token == NO_TOKEN) return;
    token_vector(model, token, to);
    standardize(by, to, to);
}

static void add_sinusoids(const Attached *model, int64_t position, float *to) {
    for (int64_t i = 0, waves = model->width / 2; i < waves; i++) {
        to[i] += sinf(position * model->rates.data[i]);
        to[waves + i] += cosf(position * model->rates.data[i]);
    }
}

static int64_t column_of(const Attached *model, const int64_t *source, int64_t token) {
    int64_t low = 0, size = model->vocabulary.outputs, first = 0;
    for (int64_t high = size - 1; low < high;) {
        if (model->frequent.data[(low + high) / 2] < token) low = (low + high) / 2 + 1;
        else high = (low + high) / 2;
    }
    if (model->frequent.data[low] == token) return low;
    while (source[first] != token) first++;
    return size + first;
}

typedef struct {
    const Attached *model;
    const Pass *pass;
    const int64_t *tokens;
    StridedView encoded;
    CopyCandidates source;
    Rows rows;
    Logits logits;
} SourceJob;

// Choose a position's candidates, and write the weighted mean of its shortlist's token vectors.
static void choose_candidates(const SourceJob *job, int64_t pos, float *translation) {
    const Attached *model = job->model;
    const CopyCandidates *source = &job->source;
    int64_t at = pos * model->ranks, width = model->embedding.width;
    source->tokens[at] = job->tokens[pos], source->strengths[at] = 1, source->scores[at] = 0;
    source->columns[at] = column_of(model, job->tokens, job->tokens[pos]);
    Scores scores = scores_of(&job->logits, pos);
    float shortlist[ROUND_UP(model->ranks, LANES)], vector[width];
    for (int64_t rank = 1; rank < model->ranks; rank++) {
        source->columns[at + rank] = pop_best(&scores, &shortlist[rank - 1]);
        source->tokens[at + rank] = model->frequent.data[source->columns[at + rank]];
        source->strengths[at + rank] = expf((shortlist[rank - 1] - shortlist[0]) / 2);
        source->scores[at + rank] = shortlist[rank - 1] - TYPICAL_SHORTLIST_SCORE;
    }
    softmax(shortlist, model->ranks - 1);
    memset(translation, 0, sizeof(vector));
    for (int64_t rank = 1; rank < model->ranks; rank++) {
        token_vector(model, source->tokens[at + rank], vector);
        add_scaled(translation, vector, shortlist[rank - 1], width);
    }
}

static void source_job(void *arguments) {
    SourceJob *job = arguments;
    const Attached *model = job->model;
    const CopyCandidates *source = &job->source;
    StridedView states = job->rows.states, in = job->rows.in, out = job->rows.out;
    StridedView more = job->rows.more;
    Word *staged = job->rows.staged;
    int64_t length = source->length, width = model->width, key_width = model->key.outputs;
    FOR_SHARE(pos, length)
        for (int64_t i = 0; i < job->encoded.stride; i++)
            row_of(in, pos)[i] = row_of(job->encoded, pos)[i] - model->encoder_input.mean.data[i];
    compute_logits(&job->logits, in, 1);
    FOR_SHARE(pos, length) {
        choose_candidates(job, pos, row_of(in, pos));
        standardize(&model->token_input, row_of(in, pos), row_of(in, pos));
    }
    project(&model->token_input.linear, in, staged, out);
    project(&model->gloss_input, out, staged, states);
    FOR_SHARE(pos, length)
        standardize(&model->encoder_input, row_of(job->encoded, pos), row_of(in, pos));
    project(&model->encoder_input.linear, in, staged, out);
    FOR_SHARE(pos, length)
        token_features(model, &model->token_input, job->tokens[pos], row_of(in, pos));
    project(&model->token_input.linear, in, staged, more);
    FOR_SHARE(pos, length) {
        float *state = row_of(states, pos);
        add_scaled(state, row_of(out, pos), 1, width);
        add_scaled(state, row_of(more, pos), 1, width);
        add_sinusoids(model, pos, state);
        normalize(&model->source_norm, state, state, width);
        token_features(model, &model->token_output, job->tokens[pos], row_of(in, pos));
    }
    project(&model->token_output.linear, in, staged, out);
    project(&model->key, states, staged, more);
    FOR_SHARE(pos, length) {
        for (int64_t i = 0; i < width; i++)
            source->vectors[pos * width + i] = row_of(out, pos)[i] * 2 / sqrtf(width);
        memcpy(source->keys + pos * key_width, row_of(more, pos), key_width * sizeof(float));
        memcpy(source->values + pos * width, row_of(states, pos), width * sizeof(float));
    }
    for (int64_t layer = 0; layer < model->stack->layers.length; layer++) {
        project(&model->key_values.data[layer], states, staged, out);
        store_sources(model->stack, job->pass, layer, out);
    }
}

Outcome read_source(const Attached *model, const Cache *cache, int64_t slot, Tokens tokens,
                    FloatBuffer encoded, IntBuffer memory, int64_t threads) {
    int64_t length = tokens.length, vocabulary = model->embedding.vocabulary;
    TRY(check_attached(model));
    // Every draft comes after this call, so this long list is checked only here.
    REQUIRE(are_indices(model->frequent.data, model->frequent.length, vocabulary));
    TRY(check_source(model->stack, cache, slot, length));
    REQUIRE(are_in_vocabulary(tokens, vocabulary));
    REQUIRE(encoded.length >= length * model->embedding.width);
    REQUIRE(memory.length >= memory_length(model, length));

    Pass pass = {&(Sequence){0, length, slot}, 1, .source = cache->source};
    Arena *arena = open_arena();
    SourceJob job = {model,
                     &pass,
                     tokens.tokens,
                     {encoded.data, model->embedding.width, length},
                     candidates_in(model, memory.data, length),
                     take_rows(arena, model, length)};
    job.logits = take_logits(arena, &model->shortlist, length);
    return run_on_team(arena, source_job, &job, threads);
}
