// The independent drafter's one pass. It mirrors `SpecDrafter.decode` in model.py.
#pragma once
#include "drafters/trees.h"

typedef struct {
    const Independent *model;
    // Its `source` has a slot for each request.
    Pass pass;
    // For each request, [2, source length, width]: the soft copy's keys and values.
    const FloatBuffer *copied;
    const Request *requests;
    const Drafts *drafts;
    // For each request: whether its draft is a tree, and not a chain.
    const int64_t *branches;
    int64_t *histories, longest;
    Sequence *sequences;
    Work work;
    Logits logits;
    // [tokens, width] each, and [requests * block size, width].
    float *states, *positions, *masks;
} IndependentJob;

static void add_soft_copy(const IndependentJob *job, int64_t index, int64_t position, float *to) {
    int64_t width = job->model->decoder.embedding.width;
    int64_t length = job->pass.source.data[index].capacity;
    const float *query = job->model->copy_queries.data + position * width;
    const float *keys = job->copied[index].data, *values = keys + length * width;
    float *weights = job->work.scratch + team.thread * job->work.scratch_each;
    for (int64_t pos = 0; pos < length; pos++) weights[pos] = dot(query, keys + pos * width, width);
    softmax(weights, length);
    for (int64_t pos = 0; pos < length; pos++)
        add_scaled(to, values + pos * width, weights[pos], width);
}

static void add_embedding(const Embedding *embedding, int64_t token, float *to) {
    float vector[embedding->width];
    look_up(embedding, token, vector);
    add_scaled(to, vector, embedding->scale, embedding->width);
}

// The input at one position of a request, without the position's embedding.
static void embed_input(const IndependentJob *job, int64_t index, int64_t position, float *to) {
    const Independent *model = job->model;
    const Embedding *embedding = &model->decoder.embedding;
    Tokens history = job->requests[index].history;
    int64_t width = embedding->width, known = history.length - 1, before = MIN(position, known);
    memset(to, 0, width * sizeof(float));
    if (position < known && !model->start.data) {
        add_embedding(embedding, history.tokens[position + 1], to);
        return;
    }
    if (position >= known && model->copy_queries.data) add_soft_copy(job, index, position, to);
    if (model->distances.data) {
        add_scaled(to, model->distances.data + (position - before) * width, embedding->scale, width);
        if (before) add_embedding(embedding, history.tokens[before], to);
        else if (model->start.data) add_scaled(to, model->start.data, embedding->scale, width);
    } else if (!model->copy_queries.data) {
        add_embedding(embedding, model->mask_token, to);
    }
}

// Row `first` of the logits is that of the first mask.
static void grow_chain(const IndependentJob *job, Tree tree, int64_t first, int64_t masks) {
    for (int64_t depth = 0; depth < masks; depth++) {
        Scores scores = scores_of(&job->logits, first + depth);
        int64_t best = best_token(&scores);
        double path_prob = tree.nodes[depth].path_prob * exp(scores.values[best] - scores.log_sum);
        tree.nodes[(*tree.size)++] = (Node){best, depth, path_prob};
    }
}

// No mask sees the token before it, so its guesses often repeat that, which text seldom does.
static Guesses without_repeat(Guesses guesses, int64_t token) {
    double left = 1;
    for (int64_t i = 0; i < guesses.count; i++)
        if (guesses.tokens[i] == token) left -= guesses.probabilities[i], guesses.probabilities[i] = 0;
    for (int64_t i = 0; i < guesses.count; i++) guesses.probabilities[i] /= MAX(left, 1e-6);
    return guesses;
}

// Children come after their parent, so one sweep expands the nodes from the likeliest down.
static void grow_tree(const IndependentJob *job, Tree tree, int64_t first, int64_t masks) {
    Guesses guesses[masks];
    for (int64_t depth = 0; depth < masks; depth++) {
        Scores scores = scores_of(&job->logits, first + depth);
        guesses[depth].count = 0;
        for (int64_t rank = 0; rank < MOST_GUESSES; rank++) {
            float score;
            int64_t token = pop_best(&scores, &score);
            offer(&guesses[depth], MOST_GUESSES, token, exp(score - scores.log_sum));
        }
    }
    int64_t *history = job->histories + team.thread * job->longest;
    for (int64_t index = 0; index < *tree.size; index++) {
        int64_t depth = tree.nodes[index].depth;
        if (depth < masks && is_frontier(tree, index, depth))
            grow(tree, index, history_of(tree, index, history),
                 without_repeat(guesses[depth], depth ? tree.nodes[index].token : NO_TOKEN));
    }
}

static void independent_job(void *arguments) {
    IndependentJob *job = arguments;
    const Embedding *embedding = &job->model->decoder.embedding;
    int64_t width = embedding->width, count = job->pass.sequence_count;
    int64_t block_size = job->model->block_size;
    for (int64_t index = 0, first = 0; index < count && !team.thread; index++) {
        int64_t known = job->requests[index].history.length - 1;
        int64_t size = MIN(known + block_size, embedding->max_positions);
        job->sequences[index] =
            (Sequence){first, size, index, 0, job->pass.source.data[index].capacity};
        first += size;
    }
    barrier();
    for (int64_t index = 0; index < count; index++) {
        FOR_SHARE(position, job->sequences[index].count) {
            int64_t at = (job->sequences[index].first + position) * width;
            float *state = job->states + at;
            embed_input(job, index, position, state);
            memcpy(job->positions + at, embedding->positions.data + position * width, 4 * width);
            add_scaled(state, job->positions + at, 1, width);
            if (embedding->norm.weight.data) normalize(&embedding->norm, state, state, width);
        }
    }
    barrier();
    run_layers(job->work, &job->pass, job->states);
    barrier();

    int64_t each = MIN(job->drafts->room - 1, block_size);
    FOR_SHARE(row, count * each) {
        const Sequence *seq = &job->sequences[row / each];
        int64_t position = job->requests[row / each].history.length - 1 + row % each;
        const float *state = job->states + (seq->first + MIN(position, seq->count - 1)) * width;
        memcpy(job->masks + row * width, state, 4 * width);
    }
    compute_logits(&job->logits, (StridedView){job->masks, width, count * each},
                   job->model->decoder.output_scale);
    FOR_SHARE(index, count) {
        Tree tree = tree_of(job->drafts, job->requests, index);
        int64_t masks = job->sequences[index].count - (tree.request->history.length - 1);
        plant(tree);
        masks = MIN(masks, tree.request->draft_limit);
        (job->branches[index] ? grow_tree : grow_chain)(job, tree, index * each, masks);
    }
}

static Outcome check_independent(const Independent *model) {
    const Embedding *embedding = &model->decoder.embedding;
    TRY(check_decoder(&model->decoder));
    REQUIRE(embedding->positions.data && model->block_size > 0);
    REQUIRE(ABSENT_OR_HOLDS(model->distances, model->block_size * embedding->width));
    REQUIRE(ABSENT_OR_HOLDS(model->copy_queries, embedding->max_positions * embedding->width));
    REQUIRE(ABSENT_OR_HOLDS(model->start, embedding->width));
    REQUIRE(is_index(model->mask_token, embedding->vocabulary));
    return SUCCESS;
}

Outcome draft_independent(const Independent *model, StoreList attended, FloatBufferList copied,
                          IntBuffer branches, RequestList requests, const Drafts *drafts,
                          int64_t threads) {
    const Embedding *embedding = &model->decoder.embedding;
    int64_t count = requests.length, tokens = 0, width = embedding->width;
    TRY(check_independent(model));
    TRY(check_drafts(requests, ANY_VOCABULARY, drafts));
    REQUIRE(attended.length >= count && copied.length >= count && branches.length >= count);
    IndependentJob job = {model,       {.sequence_count = count, .source = attended},
                          copied.data, requests.data,
                          drafts,      branches.data};
    for (int64_t index = 0; index < count; index++) {
        Tokens history = requests.data[index].history;
        REQUIRE(has_positions(embedding, history.length));
        // The start token is never embedded.
        REQUIRE(are_indices(history.tokens + 1, history.length - 1, embedding->vocabulary));
        // The drafter encodes the source itself, so the length may differ from the verifier's.
        int64_t source_length = attended.data[index].capacity;
        TRY(check_plain_source(model->decoder.stack, attended, index, source_length));
        REQUIRE(copied.data[index].length >= 2 * source_length * width);
        int64_t size = history.length + model->block_size;
        tokens += size, job.longest = MAX(job.longest, MAX(size, source_length));
    }

    Arena *arena = open_arena();
    job.work = take_work(arena, model->decoder.stack, tokens, job.longest, 1, threads);
    job.histories = TAKE(arena, int64_t, threads * job.longest);
    job.logits = take_logits(arena, &model->decoder.output, count * model->block_size);
    job.pass.sequences = job.sequences = TAKE(arena, Sequence, count);
    job.positions = TAKE(arena, float, tokens * width);
    job.pass.positions = model->start.data ? NULL : job.positions;
    job.states = TAKE(arena, float, tokens * width);
    job.masks = TAKE(arena, float, count * model->block_size * width);
    return run_on_team(arena, independent_job, &job, threads);
}
