// The attached drafter's whole draft: its backbone, then its head at each depth of the tree. This
// mirrors drafter.py, `AttachedModel.head` and pointer_generator.py, which explain the terms.
#pragma once
#include "source.h"

// A node whose next tokens are wanted.
typedef struct {
    int64_t request, recent[RECENT];
    // Its parent's coverage. For a root, that is its own.
    const float *old_coverage;
    Guesses guesses;
} Expansion;

typedef struct {
    const Attached *model;
    const Anchors *anchors;
    const Request *requests;
    int64_t count;
    const Drafts *drafts;
    int64_t depths, longest;
    CopyCandidates *sources;
    Layout layout;
    Work work;
    Rows rows;
    Logits logits;
    // The backbone's states, [tokens, width].
    float *hidden;
    Expansion *frontier;
    int64_t frontier_size;
    // For each node of the frontier: [CHANNELS, longest] at even and at odd depths, and [longest].
    float *coverage[2], *log_probs;
    // For each thread: room for one node's probabilities, or for its history.
    float *scratch;
    int64_t scratch_each;
} AttachedJob;

// Update the coverage with one more output token. `to` may be the same array as `from`.
static void update_coverage(const CopyCandidates *source, int64_t ranks, const float *from,
                            int64_t token, float *to) {
    static const float decay[] = {0, 0.6f, 1};
    int64_t length = source->length;
    float total = 0, *hits = to, *runs = to + (CHANNELS - 1) * length;
    for (int64_t pos = length - 1; pos >= 0; pos--) {
        const int64_t *tokens = source->tokens + pos * ranks;
        const float *strengths = source->strengths + pos * ranks;
        float hit = 0, run = pos ? from[(CHANNELS - 1) * length + pos - 1] : 0;
        for (int64_t rank = 0; rank < ranks; rank++)
            if (tokens[rank] == token) hit = MAX(hit, strengths[rank]);
        total += hits[pos] = hit;
        runs[pos] = tokens[0] == token ? strengths[0] * (0.5f + 0.75f * run) : 0;
    }
    float scale = 1 / sqrtf(MAX(total, 1));
    for (int64_t pos = 0; pos < length; pos++) {
        hits[pos] *= scale;
        for (int channel = 1; channel < CHANNELS - 1; channel++)
            to[channel * length + pos] =
                MAX(from[channel * length + pos] * decay[channel], hits[pos]);
    }
}

// Each request is one causal chain: its new anchors, with the newest repeated for each depth.
static void lay_out_anchors(AttachedJob *job) {
    clear_layout(&job->layout);
    for (int64_t index = 0; index < job->count; index++) {
        const Request *request = &job->requests[index];
        int64_t cached = job->anchors[index].cached, newest = request->history.length - 1;
        CopyCandidates *source = &job->sources[index];
        *source =
            candidates_in(job->model, job->anchors[index].memory.data, request->source_length);
        int64_t covered = job->anchors[index].covered;
        float *coverage = source->coverage;
        if (!covered) memset(coverage, 0, CHANNELS * source->length * sizeof(float));
        for (int64_t at = MAX(covered, 1); at <= newest; at++)
            update_coverage(source, job->model->ranks, coverage, request->history.tokens[at],
                            coverage);
        add_block(&job->layout, request, cached);
        for (int64_t position = cached; position < newest + job->depths; position++) {
            int64_t anchor = MIN(position, newest);
            int64_t token = anchor ? request->history.tokens[anchor] : NO_TOKEN;
            add_token(&job->layout, token, position - cached - 1);
        }
        plant(tree_of(job->drafts, job->requests, index));
    }
}

static void run_backbone(const AttachedJob *job) {
    const Attached *model = job->model;
    const Layout *layout = &job->layout;
    Rows rows = first_rows(job->rows, layout->count);
    int64_t width = model->width, features = model->embedding.width;
    FOR_SHARE(row, layout->count) {
        int64_t index = layout->sequence_of[row], first = MAX(job->anchors[index].cached, 1);
        int64_t anchor = MIN(layout->positions[row], job->requests[index].history.length - 1);
        float *in = memset(row_of(rows.in, row), 0, features * sizeof(float));
        if (anchor)
            standardize(&model->decoder_input,
                        job->anchors[index].states.data + (anchor - first) * features, in);
        token_features(model, &model->token_input, layout->tokens[row], row_of(rows.more, row));
    }
    project(&model->decoder_input.linear, rows.in, rows.staged, rows.states);
    project(&model->token_input.linear, rows.more, rows.staged, rows.out);
    FOR_SHARE(row, layout->count) {
        int64_t newest = job->requests[layout->sequence_of[row]].history.length - 1;
        float *state = memcpy(job->hidden + row * width, row_of(rows.states, row), 4 * width);
        add_scaled(state, row_of(rows.out, row), 1, width);
        add_scaled(state, model->places.data + MAX(layout->positions[row] - newest, 0) * width, 1,
                   width);
        add_sinusoids(model, layout->positions[row], state);
    }
    run_layers(job->work, &layout->pass, job->hidden);
}

INLINE float *coverage_of(const AttachedJob *job, int64_t depth, int64_t number) {
    return job->coverage[depth % 2] + number * CHANNELS * job->longest;
}

static void list_frontier(AttachedJob *job, int64_t depth) {
    job->frontier_size = 0;
    for (int64_t request = 0; request < job->count; request++) {
        Tree tree = tree_of(job->drafts, job->requests, request);
        for (int64_t index = 0; index < *tree.size; index++) {
            if (!is_frontier(tree, index, depth)) continue;
            Node *node = &tree.nodes[index];
            Expansion *own = &job->frontier[node->number = job->frontier_size++];
            own->request = request;
            own->old_coverage = depth ? coverage_of(job, depth - 1, node->parent_number)
                                      : job->sources[request].coverage;
            Tokens history = history_of(tree, index, (int64_t *)job->scratch);
            for (int64_t back = 0; back < RECENT; back++) {
                int64_t position = history.length - 1 - back;
                own->recent[back] = position > 0 ? history.tokens[position] : NO_TOKEN;
            }
        }
    }
}

// Write each source position's log-probability, and overwrite `query` with the context vector.
static void pointer_attention(const Attached *model, const CopyCandidates *source,
                              const float *coverage, const float *coverage_weights, float *query,
                              float *log_probs, float *probs) {
    int64_t length = source->length, width = model->width, key_width = model->key.outputs;
    for (int64_t pos = 0; pos < length; pos++)
        log_probs[pos] = dot(query, source->keys + pos * key_width, key_width) / sqrtf(key_width);
    for (int index = 0; index < CHANNELS * WINDOW; index++) {
        int64_t shift = index % WINDOW - BEFORE, first = MAX(-shift, 0),
                last = MIN(length, length - shift);
        add_scaled(log_probs + first, coverage + index / WINDOW * length + first + shift,
                   3 * coverage_weights[index], last - first);
    }
    float total = softmax(memcpy(probs, log_probs, length * sizeof(float)), length);
    memset(query, 0, width * sizeof(float));
    for (int64_t pos = 0; pos < length; pos++) {
        add_scaled(query, source->values + pos * width, probs[pos], width);
        log_probs[pos] -= total;
    }
}

// The likeliest tokens, summed over all ways to draft each. `by_rank` is from `rank_weights`.
static Guesses likeliest_tokens(const Attached *model, const CopyCandidates *source, Scores scores,
                                const float *state, const float *log_probs, const float *by_rank,
                                float *scratch) {
    int64_t ranks = model->ranks, count = source->length * ranks,
            frequent = model->vocabulary.outputs;
    float *probs = scratch, *by_column = scratch + ROUND_UP(count + 1, LANES);
    for (int64_t pos = 0, at = 0; pos < source->length; pos++) {
        for (int64_t rank = 0; rank < ranks; rank++, at++) {
            // A shortlist's tokens are frequent ones, so the vocabulary's GEMM has their products.
            int64_t column = source->columns[at];
            probs[at] = rank ? scores.values[column] - model->frequent_biases.data[column]
                             : dot(state, source->vectors + pos * model->width, model->width);
            probs[at] +=
                log_probs[pos] + by_rank[rank] + by_rank[ranks + rank] * source->scores[at];
            by_column[column] = 0;
        }
    }
    probs[count] = scores.log_sum;
    float total = softmax(probs, count + 1), score;
    for (int64_t at = 0; at < count; at++) by_column[source->columns[at]] += probs[at];
    Guesses guesses = {0};
    for (int64_t at = 0; at < count; at++) {
        int64_t column = source->columns[at];
        if (!by_column[column]) continue;  // an earlier candidate was the same token
        float generated = column < frequent ? expf(scores.values[column] - total) : 0;
        offer(&guesses, MOST_GUESSES, source->tokens[at], by_column[column] + generated);
        by_column[column] = 0;
    }
    while (1) {
        int64_t token = model->frequent.data[pop_best(&scores, &score)];
        if (!is_among_the_best(&guesses, MOST_GUESSES, expf(score - total))) return guesses;
        if (!is_among(token, (Tokens){guesses.tokens, guesses.count}))
            offer(&guesses, MOST_GUESSES, token, expf(score - total));
    }
}

static void add_bigram(const Attached *model, const int64_t recent[RECENT], float *state) {
    int64_t hash = ((recent[0] + 1) * 1103515245 + (recent[1] + 1) * 742938285) % INT32_MAX;
    add_scaled(state, model->bigrams.data + hash % model->bigram_count * model->width, BIGRAM_GAIN,
               model->width);
}

static void run_head(const AttachedJob *job, int64_t depth) {
    const Attached *model = job->model;
    int64_t width = model->width, count = job->frontier_size;
    Rows rows = first_rows(job->rows, count), both = first_rows(job->rows, RECENT * count);
    float *scratch = job->scratch + team.thread * job->scratch_each;
    FOR_SHARE(row, RECENT * count) {
        int64_t token = job->frontier[row / RECENT].recent[row % RECENT];
        token_features(model, &model->token_input, token, row_of(both.in, row));
    }
    project(&model->token_input.linear, both.in, rows.staged, both.out);
    FOR_SHARE(node, count)
        for (int64_t back = 0; back < RECENT; back++)
            memcpy(row_of(rows.more, node) + back * width, row_of(both.out, RECENT * node + back),
                   width * sizeof(float));
    project(&model->recent_input, rows.more, rows.staged, rows.states);
    FOR_SHARE(node, count) {
        const Sequence *seq = &job->layout.sequences[job->frontier[node].request];
        float *state = row_of(rows.states, node);
        add_scaled(state, job->hidden + (seq->first + seq->count - job->depths + depth) * width, 1,
                   width);
        if (model->bigrams.data) add_bigram(model, job->frontier[node].recent, state);
        normalize(&model->pointer_norm, state, row_of(rows.out, node), width);
    }
    project(&model->query, rows.out, rows.staged, rows.in);
    project(&model->coverage_weights, rows.out, rows.staged, rows.more);
    FOR_SHARE(node, count) {
        const Expansion *own = &job->frontier[node];
        const CopyCandidates *source = &job->sources[own->request];
        float *coverage = coverage_of(job, depth, node);
        if (depth)
            update_coverage(source, model->ranks, own->old_coverage, own->recent[0], coverage);
        else memcpy(coverage, own->old_coverage, CHANNELS * source->length * sizeof(float));
        pointer_attention(model, source, coverage, row_of(rows.more, node), row_of(rows.in, node),
                          job->log_probs + node * job->longest, scratch);
    }
    project(&model->read, rows.in, rows.staged, rows.out);
    FOR_SHARE(node, count) {
        add_scaled(row_of(rows.states, node), row_of(rows.out, node), 1, width);
        normalize(&model->feed_forward.norm, row_of(rows.states, node), row_of(rows.in, node),
                  width);
    }
    project(&model->feed_forward.in, rows.in, rows.staged, rows.more);
    FOR_SHARE(node, count) activate(RELU, row_of(rows.more, node), model->feed_forward.in.outputs);
    project(&model->feed_forward.out, rows.more, rows.staged, rows.out);
    FOR_SHARE(node, count) {
        float *state = row_of(rows.states, node);
        add_scaled(state, row_of(rows.out, node), 1, width);
        normalize(&model->final_norm, state, state, width);
    }
    project(&model->rank_weights, rows.states, rows.staged, rows.in);
    compute_logits(&job->logits, rows.states, 1);
    FOR_SHARE(node, count) {
        Expansion *own = &job->frontier[node];
        own->guesses =
            likeliest_tokens(model, &job->sources[own->request], scores_of(&job->logits, node),
                             row_of(rows.states, node), job->log_probs + node * job->longest,
                             row_of(rows.in, node), scratch);
    }
}

static void grow_trees(const AttachedJob *job, int64_t depth) {
    for (int64_t node = 0; node < job->frontier_size; node++) {
        Tree tree = tree_of(job->drafts, job->requests, job->frontier[node].request);
        int64_t index = find_node(tree, depth, node), *tokens = (int64_t *)job->scratch;
        if (index >= 0)
            grow(tree, index, history_of(tree, index, tokens), job->frontier[node].guesses);
    }
}

static void attached_job(void *arguments) {
    AttachedJob *job = arguments;
    if (!team.thread) lay_out_anchors(job);
    barrier();
    run_backbone(job);
    for (int64_t depth = 0; depth < job->depths; depth++) {
        if (!team.thread) list_frontier(job, depth);
        barrier();
        if (!job->frontier_size) break;
        run_head(job, depth);
        barrier();
        if (!team.thread) grow_trees(job, depth);
    }
}

static Outcome check_anchors(const Attached *model, const Anchors *anchors,
                             const Request *request) {
    REQUIRE(anchors->memory.length >= memory_length(model, request->source_length));
    REQUIRE(is_index(anchors->cached, request->history.length));
    int64_t new_states = request->history.length - MAX(anchors->cached, 1);
    REQUIRE(anchors->states.length >= new_states * model->embedding.width);
    return SUCCESS;
}

Outcome draft_attached(const Attached *model, const Cache *cache, AnchorsList anchors,
                       RequestList requests, const Drafts *drafts, int64_t threads) {
    int64_t count = requests.length, depths = MIN(model->block_size, drafts->room - 1);
    TRY(check_attached(model));
    TRY(check_drafts(requests, model->embedding.vocabulary, drafts));
    REQUIRE(anchors.length >= count);
    int64_t tokens = 0, cells = 0, nodes = count * (drafts->room - 1);
    for (int64_t index = 0; index < count; index++) {
        const Request *request = &requests.data[index];
        int64_t end = request->history.length - 1 + depths, size = end - anchors.data[index].cached;
        TRY(check_slot(model->stack, cache, request->slot, end, request->source_length));
        TRY(check_anchors(model, &anchors.data[index], request));
        tokens += size, cells += size * (size + 1) / 2;
    }

    AttachedJob job = {model, anchors.data, requests.data, count, drafts, depths};
    job.longest = longest_of(requests.data, count) + depths;
    job.scratch_each =
        ROUND_UP(job.longest * (model->ranks + 2) + model->vocabulary.outputs + 2 * LANES, 16);
    Arena *arena = open_arena();
    job.work = take_work(arena, model->stack, tokens, job.longest, 0, threads);
    job.logits = take_logits(arena, &model->vocabulary, nodes);
    job.layout = take_layout(arena, cache, count, tokens, cells);
    job.rows = take_rows(arena, model, MAX(tokens, RECENT * nodes));
    job.sources = TAKE(arena, CopyCandidates, count);
    job.hidden = TAKE(arena, float, tokens * model->width);
    job.frontier = TAKE(arena, Expansion, nodes);
    for (int i = 0; i < 2; i++) job.coverage[i] = TAKE(arena, float, nodes * CHANNELS * job.longest);
    job.log_probs = TAKE(arena, float, nodes * job.longest);
    job.scratch = TAKE(arena, float, threads * job.scratch_each);
    return run_on_team(arena, attached_job, &job, threads);
}
