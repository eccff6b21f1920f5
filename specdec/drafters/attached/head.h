// The attached drafter's head in C. It mirrors `AttachedModel.head` and pointer_generator.py, which
// explain the terms. head.py has the bindings.
#pragma once
#include "kernels/csrc/layers.h"

enum { NO_TOKEN = -1, RECENT = 2, CHANNELS = 4, BEFORE = 3, WINDOW = 5 };

// One source's arrays from `CopyCandidates` and `ExtendedVocabulary` (`columns` and `extended`).
// Each of its `length` positions has `ranks` candidates.
typedef struct {
    const int64_t *tokens, *columns, *extended;
    const float *strengths, *scores, *vectors, *keys, *values;
    int64_t length, ranks;
} CopyCandidates;

typedef struct {
    // The verifier's embedding table, in float32 or int8, and the statistics that standardise it.
    const void *embedding;
    const float *mean, *deviation;
    int64_t embedding_is_int8;
    Matrix token_input, recent_input, query, coverage_weights, read, rank_weights, vocabulary;
    Norm pointer_norm, final_norm;
    Sublayer feed_forward;
} DraftHead;

// A node of the draft tree whose next tokens are wanted.
typedef struct {
    const CopyCandidates *source;
    // The backbone's output for this node's depth.
    const float *hidden;
    // [CHANNELS, length] each: the parent's coverage, and where to write it once updated with
    // `recent[0]`. For a root they are the same pointer, as its coverage is already up to date.
    float *old_coverage, *coverage;
    int64_t recent[RECENT];
} FrontierNode;

// Update the coverage with one more output token. `to` may be the same array as `from`.
EXPORT int64_t update_coverage(const CopyCandidates *source, const float *from, int64_t token,
                               float *to) {
    static const float decay[] = {0, 0.6f, 1};
    int64_t length = source->length;
    float total = 0, *hits = to, *runs = to + (CHANNELS - 1) * length;
    for (int64_t pos = length - 1; pos >= 0; pos--) {
        const int64_t *tokens = source->tokens + pos * source->ranks;
        const float *strengths = source->strengths + pos * source->ranks;
        float hit = 0, run = pos ? from[(CHANNELS - 1) * length + pos - 1] : 0;
        for (int64_t rank = 0; rank < source->ranks; rank++)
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
    return 1;
}

// One thread's buffers. Each holds a row for each of `count` nodes, `stride` floats apart.
typedef struct {
    int64_t count, stride;
    float *states, *in, *out, *more, *log_probs;
    Word *staged;
} Scratch;

#define EACH_NODE for (int64_t n = 0, at = 0; n < scratch->count; n++, at += scratch->stride)

static void project(const Scratch *scratch, const Matrix *matrix, const float *from, float *to) {
    EACH_NODE stage(matrix, from + at, scratch->staged, n);
    int64_t panels = ROUND_UP(matrix->outputs, PANEL) / PANEL;
    gemm_panels(matrix, scratch->staged, scratch->count, to, scratch->stride, 0, panels);
}

// Look up a token's embedding, layer-normalise it and standardise it. NO_TOKEN gives zeros.
static void standardize(const DraftHead *head, int64_t token, float *to) {
    int64_t width = head->token_input.inputs;
    memset(to, 0, width * sizeof(float));
    if (token == NO_TOKEN) return;
    if (head->embedding_is_int8)
        for (int64_t i = 0; i < width; i++)
            to[i] = ((const int8_t *)head->embedding)[token * width + i];
    else memcpy(to, (const float *)head->embedding + token * width, width * sizeof(float));
    float scale = center(to, to, width, 1, 1e-5f);
    for (int64_t i = 0; i < width; i++)
        to[i] = (to[i] * scale - head->mean[i]) / head->deviation[i];
}

// Write each source position's log-probability to `log_probs`, and overwrite `query` with the
// context vector. `coverage_weights` is then reused as scratch.
static void pointer_attention(const FrontierNode *node, float *query, int64_t key_width,
                              float *coverage_weights, int64_t width, float *log_probs) {
    const CopyCandidates *source = node->source;
    int64_t length = source->length;
    for (int64_t pos = 0; pos < length; pos++)
        log_probs[pos] = dot(query, source->keys + pos * key_width, key_width) / sqrtf(key_width);
    for (int index = 0; index < CHANNELS * WINDOW; index++) {
        int64_t shift = index % WINDOW - BEFORE, first = MAX(-shift, 0),
                last = MIN(length, length - shift);
        const float *channel = node->coverage + index / WINDOW * length;
        add_scaled(log_probs + first, channel + first + shift, 3 * coverage_weights[index],
                   last - first);
    }
    float *probs = memcpy(coverage_weights, log_probs, length * sizeof(float)),
          total = softmax(probs, length);
    memset(query, 0, width * sizeof(float));
    for (int64_t pos = 0; pos < length; pos++) {
        add_scaled(query, source->values + pos * width, probs[pos], width);
        log_probs[pos] -= total;
    }
}

// On entry, `logits` holds the logits of the frequent tokens. On return, it holds the probability
// of each token of the extended vocabulary.
static void extended_softmax(const CopyCandidates *source, const float *state, int64_t width,
                             const float *log_probs, const float *by_rank, float *logits,
                             int64_t frequent, float *spare) {
    int64_t ranks = source->ranks, count = source->length * ranks;
    for (int64_t index = 0; index < count; index++) {
        float logit = log_probs[index / ranks] + by_rank[index % ranks];
        logit += by_rank[ranks + index % ranks] * source->scores[index];
        logits[frequent + index] = logit + dot(state, source->vectors + index * width, width);
    }
    softmax(logits, frequent + count);
    memcpy(spare, logits + frequent, count * sizeof(float));
    memset(logits + frequent, 0, source->length * sizeof(float));
    for (int64_t index = 0; index < count; index++) logits[source->columns[index]] += spare[index];
}

static void top_k(const float *probs, const int64_t *extended, int64_t size, int64_t k,
                  int64_t *tokens, float *probabilities) {
    for (int64_t column = 0; column < size; column++) {
        if (!(probs[column] > probabilities[k - 1])) continue;
        int64_t rank = k - 1;
        for (; rank && probs[column] > probabilities[rank - 1]; rank--)
            probabilities[rank] = probabilities[rank - 1], tokens[rank] = tokens[rank - 1];
        probabilities[rank] = probs[column], tokens[rank] = extended[column];
    }
}

static void run_head(const DraftHead *head, const Scratch *scratch, const FrontierNode *nodes) {
    int64_t width = head->read.outputs;
    float *states = scratch->states, *in = scratch->in, *out = scratch->out, *more = scratch->more;
    for (int recent = 0; recent < RECENT; recent++) {
        EACH_NODE standardize(head, nodes[n].recent[recent], in + at);
        project(scratch, &head->token_input, in, more + recent * width);
    }
    project(scratch, &head->recent_input, more, states);
    EACH_NODE {
        const FrontierNode *node = &nodes[n];
        if (node->coverage != node->old_coverage)
            update_coverage(node->source, node->old_coverage, node->recent[0], node->coverage);
        add_scaled(states + at, node->hidden, 1, width);
        normalize(&head->pointer_norm, states + at, out + at, width);
    }
    project(scratch, &head->query, out, in);
    project(scratch, &head->coverage_weights, out, more);
    EACH_NODE pointer_attention(&nodes[n], in + at, head->query.outputs, more + at, width,
                                scratch->log_probs + at);
    project(scratch, &head->read, in, out);
    EACH_NODE {
        add_scaled(states + at, out + at, 1, width);
        normalize(&head->feed_forward.norm, states + at, in + at, width);
    }
    project(scratch, &head->feed_forward.in, in, more);
    EACH_NODE activate(RELU, more + at, head->feed_forward.in.outputs);
    project(scratch, &head->feed_forward.out, more, out);
    EACH_NODE {
        add_scaled(states + at, out + at, 1, width);
        normalize(&head->final_norm, states + at, states + at, width);
    }
    project(scratch, &head->rank_weights, states, in);
    project(scratch, &head->vocabulary, states, out);
    EACH_NODE extended_softmax(nodes[n].source, states + at, width, scratch->log_probs + at,
                               in + at, out + at, head->vocabulary.outputs, more + at);
}

// Find each node's `k` likeliest next tokens, and their probabilities, which must start as zeros.
// `widest` is the largest number of inputs or outputs of any of the head's matrices.
EXPORT int64_t expand_frontier(const DraftHead *head, int64_t widest, const FrontierNode *nodes,
                               int64_t count, int64_t k, int64_t *tokens, float *probabilities,
                               int64_t threads) {
    int64_t most_candidates = 0, frequent = head->vocabulary.outputs;
    for (const FrontierNode *node = nodes; node < nodes + count; node++)
        most_candidates = MAX(most_candidates, node->source->length * node->source->ranks);
    int64_t stride = ROUND_UP(widest + most_candidates, 32) + 48, size = TILE_ROWS * stride;
    int64_t at_once = MIN(ROUND_UP(count, threads) / threads, TILE_ROWS);
    float *buffers = allocate(threads * 6 * size);
    if (!buffers) return 0;
#pragma omp parallel for num_threads(threads) if (count > 1)
    for (int64_t first = 0; first < count; first += at_once) {
        float *own = buffers + omp_get_thread_num() * 6 * size;
        Scratch scratch = {MIN(at_once, count - first), stride, own, own + size, own + 2 * size,
                           own + 3 * size, own + 4 * size, (Word *)own + 5 * size};
        run_head(head, &scratch, nodes + first);
        for (int64_t n = first; n < first + scratch.count; n++) {
            const CopyCandidates *source = nodes[n].source;
            top_k(scratch.out + (n - first) * stride, source->extended, frequent + source->length,
                  k, tokens + n * k, probabilities + n * k);
        }
    }
    free(buffers);
    return 1;
}
