// A whole stack of Transformer layers in one call. It mirrors model/layers.py.
#pragma once
#include "attention.h"

// Self-attention, cross-attention or the feed-forward network, with its two projections.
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
    // The relative position bias, [tables, heads, 2 * reach + 1], or NULL. There is one table for
    // all layers, or one for each.
    const float *bias;
    int64_t tables, reach;
    Norm final_norm;
} Stack;

// A KV cache: [layers, slots, 2, heads, capacity, head_width], as in model/cache.py.
typedef struct {
    char *data;
    int64_t slots, capacity, storage;
} Store;

// The tokens of a pass are concatenated. This is one sequence's share, such as a request's block.
typedef struct {
    int64_t first, count, slot, cached, source_length;
} Sequence;

typedef struct {
    const Sequence *sequences;
    int64_t sequence_count;
    // The tree attention mask: [tokens + 1] offsets into this same array, then each token's path.
    // NULL means bidirectional attention, in which nothing is cached and source keys are not
    // packed.
    const int64_t *paths;
    // Position embeddings, [tokens, width], to add before each layer after the first, or NULL.
    const float *positions;
    Store target, source;
} Pass;

// The buffers for a stack's passes. `outputs` holds the latest GEMM's results, `stride` floats a
// token, and `scratch` has `scratch_each` floats for each thread.
typedef struct {
    const Stack *stack;
    int64_t width, stride, longest, scratch_each;
    float *outputs, *scratch;
    Word *staged;
    // `run_layers` fills in these, in each thread's own copy.
    const Pass *pass;
    float *states;
    int64_t tokens;
} Work;

// For passes of at most this many tokens, none of which attends to more than `longest` keys.
static Work take_work(Arena *arena, const Stack *stack, int64_t tokens, int64_t longest,
                      int is_bidirectional, int64_t threads) {
    const Layer *layer = stack->layers;
    Work work = {stack, layer->feed_forward.in.inputs, .longest = longest};
    int64_t widest = MAX(layer->self_attention.in.outputs, layer->feed_forward.in.outputs);
    work.stride = ROUND_UP(MAX(widest, work.width), PANEL) + PANEL;
    work.scratch_each = attention_scratch(longest);
    if (is_bidirectional) work.scratch_each += 2 * ROUND_UP(longest, PANEL) * stack->head_width;
    work.outputs = TAKE(arena, float, tokens * work.stride);
    work.staged = take_staged(arena, tokens, work.stride);
    work.scratch = TAKE(arena, float, threads * work.scratch_each);
    return work;
}

INLINE KeyValues stored_kv(Store store, const Stack *stack, int64_t layer, int64_t slot,
                           int64_t head, int64_t length) {
    int64_t size = store.capacity * stack->head_width * (store.storage == FLOAT32 ? 4 : 2);
    char *keys = store.data + ((layer * store.slots + slot) * 2 * stack->heads + head) * size;
    return (KeyValues){keys, keys + stack->heads * size, length, store.storage};
}

// Store cross-attention's keys and values for one layer, from [tokens, 2, heads, head_width].
static void store_sources(const Stack *stack, const Pass *pass, int64_t layer, StridedView from) {
    FOR_SHARE(task, stack->heads * pass->sequence_count) {
        const Sequence *seq = &pass->sequences[task % pass->sequence_count];
        int64_t head = task / pass->sequence_count, width = stack->head_width;
        StridedView own = {row_of(from, seq->first) + head * width, from.stride, seq->count};
        KeyValues memory = stored_kv(pass->source, stack, layer, seq->slot, head, seq->count);
        pack_kv(memory, own, stack->heads * width, width);
    }
    barrier();
}

INLINE StridedView view_of(const Work *work, const Sequence *seq, int64_t head) {
    float *first = work->outputs + seq->first * work->stride + head * work->stack->head_width;
    return (StridedView){first, work->stride, seq->count};
}

// Every thread calls the functions that take a `Work`.

static void gemm_staged(const Work *work, const Matrix *matrix) {
    gemm(matrix, work->staged, work->tokens, work->outputs, work->stride);
}

static void pack_and_attend(const Work *work, const Head *head, StridedView queries,
                            StridedView keys, int64_t gap) {
    float *values = work->scratch + attention_scratch(work->longest);
    KeyValues memory = {values + keys.count * head->width, values, keys.count, FLOAT32};
    pack_kv(memory, keys, gap, head->width);
    full_attention(head, queries, memory, work->scratch);
}

// A task is one head of one sequence. This is what it attends to in a KV cache.
INLINE KeyValues cached_kv(const Work *work, int64_t layer, int to_source, int64_t task) {
    const Pass *pass = work->pass;
    const Sequence *seq = &pass->sequences[task / work->stack->heads];
    return stored_kv(to_source ? pass->source : pass->target, work->stack, layer, seq->slot,
                     task % work->stack->heads, to_source ? seq->source_length : seq->cached);
}

static void attend(const Work *work, int64_t layer, int to_source) {
    const Stack *stack = work->stack;
    const Pass *pass = work->pass;
    int64_t width = stack->head_width, gap = stack->heads * width;
    int64_t offsets = 2 * stack->reach + 1;
    const float *bias = to_source ? NULL : stack->bias;
    if (bias && stack->tables > 1) bias += layer * stack->heads * offsets;
    // Each thread takes a run of neighbouring heads, and then skips the other threads' runs.
    int64_t run = MAX(stack->heads / team.threads, 1), tasks = pass->sequence_count * stack->heads;
    for (int64_t task = run * team.thread, next; task < tasks; task = next) {
        next = task + 1 + ((task + 1) % run ? 0 : run * (team.threads - 1));
        const Sequence *seq = &pass->sequences[task / stack->heads];
        int64_t index = task % stack->heads;
        StridedView queries = view_of(work, seq, index);
        Head head = {width, stack->attention_scale, NULL, stack->reach};
        if (bias) head.bias = bias + index * offsets;
        if (pass->paths) {
            KeyValues memory = cached_kv(work, layer, to_source, task);
            if (next < tasks) memory.next_keys = cached_kv(work, layer, to_source, next).keys;
            const int64_t *bounds = pass->paths + seq->first;
            if (to_source) full_attention(&head, queries, memory, work->scratch);
            else tree_attention(&head, queries, gap, pass->paths, bounds, memory, work->scratch);
        } else if (to_source) {
            KeyValues source = cached_kv(work, layer, to_source, task);
            StridedView keys = {source.keys, width, source.length};
            pack_and_attend(work, &head, queries, keys, (float *)source.values - keys.first);
        } else {
            pack_and_attend(work, &head, queries,
                            (StridedView){queries.first + gap, queries.stride, seq->count}, gap);
        }
    }
    barrier();
}

// Add the output of the sublayer `before` to the residual stream, normalise, and run the input
// projection of `next`. Either may be NULL, at the ends of the stack.
static void begin_sublayer(const Work *work, const Sublayer *before, const Sublayer *next,
                           const float *added) {
    int pre_norm = work->stack->pre_norm;
    const Norm *final_norm = &work->stack->final_norm;
    FOR_SHARE(token, work->tokens) {
        float *state = work->states + token * work->width;
        float *output = work->outputs + token * work->stride;
        if (before) add_scaled(state, output, 1, work->width);
        if (before && !pre_norm) normalize(&before->norm, state, state, work->width);
        if (added) add_scaled(state, added + token * work->width, 1, work->width);
        if (next && pre_norm) normalize(&next->norm, state, output, work->width);
        if (next) stage(&next->in, pre_norm ? output : state, work->staged, token, work->tokens);
        if (!next && final_norm->weight) normalize(final_norm, state, state, work->width);
    }
    if (next) gemm_staged(work, &next->in);
}

// Apply the activation, in a feed-forward network, and run the sublayer's output projection.
static void end_sublayer(const Work *work, const Sublayer *sublayer, int is_feed_forward) {
    int64_t inner = sublayer->out.inputs;
    FOR_SHARE(token, work->tokens) {
        float *hidden = work->outputs + token * work->stride;
        if (is_feed_forward) activate(work->stack->activation, hidden, inner);
        if (is_feed_forward && sublayer->in.outputs == 2 * inner)  // gated
            for (int64_t i = 0; i < inner; i++) hidden[i] *= hidden[inner + i];
        stage(&sublayer->out, hidden, work->staged, token, work->tokens);
    }
    gemm_staged(work, &sublayer->out);
}

INLINE int64_t token_count(const Pass *pass) {
    const Sequence *last = &pass->sequences[pass->sequence_count - 1];
    return last->first + last->count;
}

// Run [tokens, width] states through all layers, in place. On entry and on return, a thread needs
// no barrier for the rows that `FOR_SHARE` gives it, and needs one for the others.
static void run_layers(Work own, const Pass *pass, float *states) {
    own.pass = pass, own.states = states, own.tokens = token_count(pass);
    own.scratch += team.thread * own.scratch_each;
    const Work *work = &own;
    const Sublayer *last = NULL;
    for (int64_t index = 0; index < work->stack->depth; index++) {
        const Layer *layer = &work->stack->layers[index];
        begin_sublayer(work, last, &layer->self_attention, index ? work->pass->positions : NULL);
        attend(work, index, 0);
        end_sublayer(work, last = &layer->self_attention, 0);
        if (layer->cross_attention.in.packed) {
            begin_sublayer(work, last, &layer->cross_attention, NULL);
            attend(work, index, 1);
            end_sublayer(work, last = &layer->cross_attention, 0);
        }
        begin_sublayer(work, last, &layer->feed_forward, NULL);
        end_sublayer(work, last = &layer->feed_forward, 1);
    }
    begin_sublayer(work, last, NULL, NULL);
}

static Work take_work_for(Arena *arena, const Stack *stack, const Pass *pass, int64_t threads) {
    int64_t longest = pass->target.capacity;
    for (int64_t index = 0; index < pass->sequence_count; index++) {
        const Sequence *seq = &pass->sequences[index];
        longest = MAX(longest, MAX(seq->count, seq->source_length));
    }
    return take_work(arena, stack, token_count(pass), longest, !pass->paths, threads);
}

typedef struct {
    Work work;
    const Pass *pass;
    float *states;
} StackJob;

static void stack_job(void *arguments) {
    StackJob *job = arguments;
    run_layers(job->work, job->pass, job->states);
}

EXPORT int64_t run_stack(const Stack *stack, const Pass *pass, float *states, int64_t threads) {
    Arena *arena = open_arena();
    StackJob job = {take_work_for(arena, stack, pass, threads), pass, states};
    return run_on_team(arena, stack_job, &job, threads);
}
