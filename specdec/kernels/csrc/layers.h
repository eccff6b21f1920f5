// A whole stack of Transformer layers in one call. It mirrors model/layers.py.
#pragma once
#include "attention.h"

// One of self-attention, cross-attention and the feed-forward network.
typedef struct {
    Norm norm;
    Matrix in, out;
} Sublayer;

typedef struct {
    Sublayer self_attention, cross_attention, feed_forward;
} Layer;

typedef struct {
    const Layer *layers;
    int64_t depth, heads, head_width, pre_norm, activation;
    double attention_scale;
    // [heads, 2 * reach + 1], or NULL.
    const float *bias;
    int64_t reach;
    Norm final_norm;
} Stack;

// [layers, slots, 2, heads, capacity, head_width], as in model/cache.py.
typedef struct {
    float *data;
    int64_t slots, capacity;
} Store;

// The tokens of a pass lie end to end, and each row has some of them.
typedef struct {
    int64_t first, count, slot, cached, source_length;
} Row;

typedef struct {
    const Row *rows;
    int64_t row_count;
    // Where in this array each token's path starts and the last one ends; then the paths. With
    // NULL, a row's tokens all see each other, nothing is cached, and source keys are plain rows.
    const int64_t *paths;
    // [tokens, width] to add before each layer after the first, or NULL.
    const float *again;
    Store target, source;
} Pass;

typedef struct {
    const Stack *stack;
    const Pass *pass;
    int64_t tokens, width, stride, longest;
    float *states, *products, *scratch;
    Word *staged;
    Team *team;
} Work;

INLINE Memory memory_in(Store store, const Stack *stack, int64_t layer, int64_t slot, int64_t head,
                        int64_t length) {
    int64_t size = store.capacity * stack->head_width;
    float *keys = store.data + ((layer * store.slots + slot) * 2 * stack->heads + head) * size;
    return (Memory){keys, keys + stack->heads * size, length};
}

INLINE Strip strip_of(const Work *work, const Row *row, int64_t head) {
    float *first = work->products + row->first * work->stride + head * work->stack->head_width;
    return (Strip){first, work->stride, row->count};
}

// The functions that take a `Work` are called by all threads, each with its own scratch.

static void multiply_staged(const Work *work, const Matrix *matrix) {
    wait_for(work->team);
    multiply(matrix, work->staged, work->tokens, work->products, work->stride);
    wait_for(work->team);
}

static void attend_to_rows(const Work *work, const Head *head, Strip queries, Strip keys,
                           int64_t gap) {
    float *values = work->scratch + attention_scratch(work->longest);
    Memory memory = {values + keys.count * head->width, values, keys.count};
    remember(memory, keys, gap, head->width);
    attend_to_all(head, queries, memory, work->scratch);
}

static void attend(const Work *work, int64_t layer, int to_source) {
    const Stack *stack = work->stack;
    const Pass *pass = work->pass;
    int64_t width = stack->head_width, gap = stack->heads * width;
    // Neighbouring heads go to one thread, so that it prefetches what it will read itself.
    int64_t heads_each = MAX(stack->heads / omp_get_num_threads(), 1);
#pragma omp for schedule(static, heads_each) nowait
    for (int64_t task = 0; task < pass->row_count * stack->heads; task++) {
        const Row *row = &pass->rows[task / stack->heads];
        int64_t index = task % stack->heads;
        Strip queries = strip_of(work, row, index);
        Head head = {width, stack->attention_scale, NULL, stack->reach};
        if (stack->bias && !to_source) head.bias = stack->bias + index * (2 * stack->reach + 1);
        if (pass->paths && to_source) {
            Memory source =
                memory_in(pass->source, stack, layer, row->slot, index, row->source_length);
            attend_to_all(&head, queries, source, work->scratch);
        } else if (pass->paths) {
            Memory cache = memory_in(pass->target, stack, layer, row->slot, index, row->cached);
            attend_along_paths(&head, queries, gap, pass->paths, pass->paths + row->first, cache,
                               work->scratch);
        } else if (to_source) {
            Memory source =
                memory_in(pass->source, stack, layer, row->slot, index, row->source_length);
            Strip keys = {source.keys, width, source.length};
            attend_to_rows(work, &head, queries, keys, source.values - source.keys);
        } else {
            attend_to_rows(work, &head, queries,
                           (Strip){queries.first + gap, queries.stride, row->count}, gap);
        }
    }
    wait_for(work->team);
}

// Add what the sublayer before has made, if any, and feed the next, if any.
static void between(const Work *work, const Sublayer *before, const Sublayer *next,
                    const float *added) {
    int pre_norm = work->stack->pre_norm;
    const Norm *final_norm = &work->stack->final_norm;
#pragma omp for nowait
    for (int64_t token = 0; token < work->tokens; token++) {
        float *state = work->states + token * work->width;
        float *product = work->products + token * work->stride;
        if (before) add_scaled(state, product, 1, work->width);
        if (before && !pre_norm) normalize(&before->norm, state, state, work->width);
        if (added) add_scaled(state, added + token * work->width, 1, work->width);
        if (next && pre_norm) normalize(&next->norm, state, product, work->width);
        if (next) stage(&next->in, pre_norm ? product : state, work->staged, token);
        if (!next && final_norm->weight) normalize(final_norm, state, state, work->width);
    }
    if (next) multiply_staged(work, &next->in);
}

static void finish(const Work *work, const Sublayer *sublayer, int is_feed_forward) {
    int64_t inner = sublayer->out.inputs;
#pragma omp for nowait
    for (int64_t token = 0; token < work->tokens; token++) {
        float *row = work->products + token * work->stride;
        if (is_feed_forward) activate(work->stack->activation, row, inner);
        if (is_feed_forward && sublayer->in.outputs == 2 * inner)  // gated
            for (int64_t i = 0; i < inner; i++) row[i] *= row[inner + i];
        stage(&sublayer->out, row, work->staged, token);
    }
    multiply_staged(work, &sublayer->out);
}

static void run_layers(const Work *work) {
    const Sublayer *last = NULL;
    for (int64_t index = 0; index < work->stack->depth; index++) {
        const Layer *layer = &work->stack->layers[index];
        between(work, last, &layer->self_attention, index ? work->pass->again : NULL);
        attend(work, index, 0);
        finish(work, last = &layer->self_attention, 0);
        if (work->pass->source.data) {
            between(work, last, &layer->cross_attention, NULL);
            attend(work, index, 1);
            finish(work, last = &layer->cross_attention, 0);
        }
        between(work, last, &layer->feed_forward, NULL);
        finish(work, last = &layer->feed_forward, 1);
    }
    between(work, last, NULL, NULL);
}

// [tokens, width] states go through all layers, in place.
EXPORT int64_t run_stack(const Stack *stack, const Pass *pass, float *states, int64_t threads) {
    const Layer *layer = stack->layers;
    Team team = {0};
    Work work = {stack, pass, .width = layer->feed_forward.in.inputs, .states = states,
                 .team = &team};
    for (const Row *row = pass->rows; row < pass->rows + pass->row_count; row++) {
        work.tokens += row->count;
        work.longest = MAX(work.longest, MAX(row->count, row->source_length));
    }
    work.longest = MAX(work.longest, pass->target.capacity);
    int64_t widest = MAX(layer->self_attention.in.outputs, layer->feed_forward.in.outputs);
    work.stride = ROUND_UP(MAX(widest, work.width), PANEL) + PANEL;
    int64_t shared = work.tokens * work.stride, own = attention_scratch(work.longest);
    if (!pass->paths) own += 2 * ROUND_UP(work.longest, PANEL) * stack->head_width;
    // Staged rows are no longer than those of the products, but for their padding.
    if (!(work.products = allocate(2 * shared + 16 * work.tokens + threads * own))) return 0;
    work.staged = (Word *)work.products + shared;
#pragma omp parallel num_threads(threads) firstprivate(work)
    {
        work.scratch = work.products + 2 * shared + 16 * work.tokens + omp_get_thread_num() * own;
        run_layers(&work);
    }
    free(work.products);
    return 1;
}
