// A whole stack of Transformer layers in one call. It mirrors model/layers.py.
#pragma once
#include "int16_attention.h"

// One pass through a stack. `run_stack` in boundary.h describes `paths` and `positions`.
typedef struct {
    const Sequence *sequences;
    int64_t sequence_count;
    const int64_t *paths;
    const float *positions;
    StoreList target, source;
} Pass;

INLINE int64_t width_of(const Stack *stack) { return stack->layers.data->feed_forward.in.inputs; }
INLINE int reads_source(const Layer *layer) { return layer->cross_attention.in.inputs != 0; }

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
    const Layer *layer = stack->layers.data;
    Work work = {stack, width_of(stack), .longest = longest};
    int64_t widest = MAX(layer->self_attention.in.outputs, layer->feed_forward.in.outputs);
    work.stride = ROUND_UP(MAX(widest, work.width), PANEL) + PANEL;
    work.scratch_each = attention_scratch(longest);
    if (is_bidirectional) work.scratch_each += 2 * ROUND_UP(longest, PANEL) * stack->head_width;
    work.outputs = TAKE(arena, float, tokens * work.stride);
    work.staged = take_staged(arena, tokens, work.stride);
    work.scratch = TAKE(arena, float, threads * work.scratch_each);
    return work;
}

INLINE KeyValues stored_kv(StoreList slots, const Stack *stack, int64_t layer, int64_t slot,
                           int64_t head, int64_t length) {
    Store store = slots.data[slot];
    int64_t size = store.capacity * stack->head_width * value_bytes(store.keys_values.storage);
    char *keys = (char *)store.keys_values.data + (layer * 2 * stack->heads + head) * size;
    return (KeyValues){keys, keys + stack->heads * size, length, store.keys_values.storage};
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

static void gemm_staged(const Work *work, const Matrix *matrix, const Matrix *next) {
    gemm(matrix, work->staged, work->tokens, work->outputs, work->stride, next);
}

static void pack_and_attend(const Work *work, const Head *head, StridedView queries,
                            StridedView keys, int64_t gap) {
    float *values = work->scratch + attention_scratch(work->longest);
#ifdef HAS_INT16_PRODUCTS
    int is_int8 = work->stack->layers.data->feed_forward.in.packed.storage == INT8;
    if (is_int8 && keys.count >= FEWEST_INT16_KEYS && head->width % 2 == 0) {
        int16_attention(head, queries, keys, gap, work->scratch, values);
        return;
    }
#endif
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

// `next` is the task that this thread does next, or -1 if that is not known.
static void attend_one(const Work *work, int64_t layer, int to_source, int64_t task, int64_t next) {
    const Stack *stack = work->stack;
    const Pass *pass = work->pass;
    const Sequence *seq = &pass->sequences[task / stack->heads];
    int64_t index = task % stack->heads, width = stack->head_width, gap = stack->heads * width;
    StridedView queries = view_of(work, seq, index);
    Head head = {width, stack->attention_scale, NULL, stack->reach};
    if (stack->bias.data && !to_source) {
        int64_t table = stack->tables > 1 ? layer : 0;
        head.bias = stack->bias.data + (table * stack->heads + index) * (2 * stack->reach + 1);
    }
    if (pass->paths) {
        KeyValues memory = cached_kv(work, layer, to_source, task);
        if (next >= 0)
            memory.ahead =
                (char *)cached_kv(work, layer, to_source, next).keys - (char *)memory.keys;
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

// With this many tokens, an encoder's attention takes long enough for stealing to pay.
#define TOKENS_WORTH_STEALING 128

static void attend(const Work *work, int64_t layer, int to_source) {
    int64_t heads = work->stack->heads, count = work->pass->sequence_count * heads;
    if (!work->pass->paths && work->tokens >= TOKENS_WORTH_STEALING) {
        Tasks tasks = deal(count, 1);
        barrier();
        for (int64_t task; (task = next_task(&tasks)) >= 0;)
            attend_one(work, layer, to_source, task, -1);
    } else {
        // Each thread takes a run of neighbouring heads, and then skips the other threads' runs.
        int64_t run = MAX(heads / team.threads, 1);
        for (int64_t task = run * team.thread, next; task < count; task = next) {
            next = task + 1 + ((task + 1) % run ? 0 : run * (team.threads - 1));
            attend_one(work, layer, to_source, task, next < count ? next : -1);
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
        if (before && token + 1 < end) prefetch((char *)(output + work->stride), 4 * work->width);
        if (before) add_scaled(state, output, 1, work->width);
        if (before && !pre_norm) normalize(&before->norm, state, state, work->width);
        if (added) add_scaled(state, added + token * work->width, 1, work->width);
        if (next && pre_norm) normalize(&next->norm, state, output, work->width);
        if (next) stage(&next->in, pre_norm ? output : state, work->staged, token, work->tokens);
        if (!next && final_norm->weight.data) normalize(final_norm, state, state, work->width);
    }
    if (next) gemm_staged(work, &next->in, &next->out);
}

// Apply the activation, in a feed-forward network, and run the sublayer's output projection.
// `next` is NULL at the end of the stack.
static void end_sublayer(const Work *work, const Sublayer *sublayer, int is_feed_forward,
                         const Sublayer *next) {
    int64_t inner = sublayer->out.inputs;
    FOR_SHARE(token, work->tokens) {
        float *hidden = work->outputs + token * work->stride;
        if (token + 1 < end) prefetch((char *)(hidden + work->stride), 4 * inner);
        if (is_feed_forward) activate(work->stack->activation, hidden, inner);
        if (is_feed_forward && sublayer->in.outputs == 2 * inner)  // gated
            for (int64_t i = 0; i < inner; i++) hidden[i] *= hidden[inner + i];
        stage(&sublayer->out, hidden, work->staged, token, work->tokens);
    }
    gemm_staged(work, &sublayer->out, next ? &next->in : NULL);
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
    for (int64_t index = 0; index < work->stack->layers.length; index++) {
        const Layer *layer = &work->stack->layers.data[index];
        const Sublayer *second =
            reads_source(layer) ? &layer->cross_attention : &layer->feed_forward;
        int is_last = index + 1 == work->stack->layers.length;
        begin_sublayer(work, last, &layer->self_attention, index ? work->pass->positions : NULL);
        attend(work, index, 0);
        end_sublayer(work, last = &layer->self_attention, 0, second);
        if (reads_source(layer)) {
            begin_sublayer(work, last, &layer->cross_attention, NULL);
            attend(work, index, 1);
            end_sublayer(work, last = &layer->cross_attention, 0, &layer->feed_forward);
        }
        begin_sublayer(work, last, &layer->feed_forward, NULL);
        end_sublayer(work, last = &layer->feed_forward, 1,
                     is_last ? NULL : &layer[1].self_attention);
    }
    begin_sublayer(work, last, NULL, NULL);
}

static Work take_work_for(Arena *arena, const Stack *stack, const Pass *pass, int64_t threads) {
    int64_t longest = 0;
    for (int64_t index = 0; index < pass->sequence_count; index++) {
        const Sequence *seq = &pass->sequences[index];
        longest = MAX(longest, MAX(seq->count, seq->source_length));
        if (pass->paths) longest = MAX(longest, pass->target.data[seq->slot].capacity);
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

// `hidden` is the width after the first projection, and `inner` is the width before the second.
static Outcome check_sublayer(const Sublayer *sublayer, int64_t width, int64_t hidden,
                              int64_t inner) {
    TRY(check_norm(&sublayer->norm, width));
    TRY(check_matrix(&sublayer->in, width, hidden));
    return check_matrix(&sublayer->out, inner, width);
}

// All layers must have the shape of the first, as that sizes the buffers.
static Outcome check_stack(const Stack *stack, int64_t width) {
    REQUIRE(stack->layers.length > 0 && stack->heads > 0);
    const Layer *first = stack->layers.data;
    int64_t attended = stack->heads * stack->head_width;
    int64_t hidden = first->feed_forward.in.outputs, inner = first->feed_forward.out.inputs;
    REQUIRE(hidden == inner || hidden == 2 * inner);
    for (const Layer *layer = first; layer < first + stack->layers.length; layer++) {
        TRY(check_sublayer(&layer->self_attention, width, 3 * attended, attended));
        REQUIRE(reads_source(layer) == reads_source(first));
        if (reads_source(layer))
            TRY(check_sublayer(&layer->cross_attention, width, attended, attended));
        TRY(check_sublayer(&layer->feed_forward, width, hidden, inner));
    }
    if (stack->bias.data) {
        REQUIRE(stack->reach >= 0 && (stack->tables == 1 || stack->tables == stack->layers.length));
        REQUIRE(stack->bias.length >= stack->tables * stack->heads * (2 * stack->reach + 1));
    }
    return stack->final_norm.weight.data ? check_norm(&stack->final_norm, width) : SUCCESS;
}

// The matrices that project a source's states to each layer's keys and values.
static Outcome check_key_values(const Stack *stack, MatrixList key_values) {
    REQUIRE(key_values.length >= stack->layers.length);
    int64_t outputs = 2 * stack->heads * stack->head_width;
    for (int64_t layer = 0; layer < stack->layers.length; layer++)
        TRY(check_matrix(&key_values.data[layer], width_of(stack), outputs));
    return SUCCESS;
}

static Outcome check_store(const Stack *stack, StoreList slots, int64_t slot, int64_t cells) {
    REQUIRE(is_index(slot, slots.length));
    Store store = slots.data[slot];
    int64_t each_cell = stack->layers.length * 2 * stack->heads * stack->head_width;
    REQUIRE(store.keys_values.storage <= FLOAT16);
    REQUIRE(store.keys_values.bytes
            >= store.capacity * each_cell * value_bytes(store.keys_values.storage));
    REQUIRE(0 <= cells && cells <= store.capacity);
    return SUCCESS;
}

// A slot of a decoder's cache must have room for a packed source of this length.
static Outcome check_source(const Stack *stack, const Cache *cache, int64_t slot, int64_t length) {
    REQUIRE(length >= 0);
    return check_store(stack, cache->source, slot, source_capacity(length, stack->head_width));
}

// The same, and for this many target tokens.
static Outcome check_slot(const Stack *stack, const Cache *cache, int64_t slot, int64_t cells,
                          int64_t source_length) {
    TRY(check_store(stack, cache->target, slot, cells));
    return check_source(stack, cache, slot, source_length);
}

// A source for bidirectional attention, which is not packed.
static Outcome check_plain_source(const Stack *stack, StoreList source, int64_t slot,
                                  int64_t length) {
    TRY(check_store(stack, source, slot, length));
    REQUIRE(source.data[slot].keys_values.storage == FLOAT32);
    return SUCCESS;
}

// The sequences must lie end to end, and `states` must have a row for each of their tokens.
static Outcome check_sequences(SequenceList sequences, FloatBuffer states, int64_t width) {
    REQUIRE(sequences.length > 0);
    int64_t tokens = 0;
    for (const Sequence *seq = sequences.data; seq < sequences.data + sequences.length; seq++) {
        REQUIRE(seq->first == tokens && seq->count >= 0);
        tokens += seq->count;
    }
    REQUIRE(states.length >= tokens * width);
    return SUCCESS;
}

// `room` is the number of cells in the sequence's slot, past the cached ones.
static Outcome check_paths(IntBuffer paths, const Sequence *seq, int64_t room) {
    REQUIRE(paths.length > seq->first + seq->count);
    for (int64_t row = seq->first; row < seq->first + seq->count; row++) {
        int64_t start = paths.data[row], end = paths.data[row + 1];
        REQUIRE(is_index(start, end) && end <= paths.length);
        REQUIRE(end - start <= room && are_indices(paths.data + start, end - start, room));
    }
    return SUCCESS;
}

Outcome run_stack(const Stack *stack, const Cache *cache, SequenceList sequences, IntBuffer paths,
                  FloatBuffer positions, FloatBuffer states, int64_t threads) {
    REQUIRE(stack->layers.length > 0);
    TRY(check_stack(stack, width_of(stack)));
    TRY(check_sequences(sequences, states, width_of(stack)));
    Pass pass = {sequences.data, sequences.length, paths.data,
                 positions.data, cache->target,    cache->source};
    REQUIRE(ABSENT_OR_HOLDS(positions, token_count(&pass) * width_of(stack)));
    for (const Sequence *seq = sequences.data; seq < sequences.data + sequences.length; seq++) {
        if (paths.data) {
            TRY(check_slot(stack, cache, seq->slot, seq->cached, seq->source_length));
            TRY(check_paths(paths, seq, cache->target.data[seq->slot].capacity - seq->cached));
        } else if (reads_source(stack->layers.data)) {
            TRY(check_plain_source(stack, cache->source, seq->slot, seq->source_length));
        }
    }
    Arena *arena = open_arena();
    StackJob job = {take_work_for(arena, stack, &pass, threads), &pass, states.data};
    return run_on_team(arena, stack_job, &job, threads);
}
