// The encoder-decoder: embeddings around the stacks. It mirrors model/transformer.py.
#pragma once
#include "layers.h"
#include "rules.h"

static Outcome check_embedding(const Embedding *embedding) {
    int64_t width = embedding->width, values = embedding->vocabulary * width;
    Stored table = embedding->table;
    REQUIRE(width > 0 && table.storage <= INT8);
    REQUIRE(table.bytes >= values * (table.storage == INT8 ? 1 : value_bytes(table.storage)));
    REQUIRE(table.storage == FLOAT32 || embedding->row_scales.length >= embedding->vocabulary);
    REQUIRE(ABSENT_OR_HOLDS(embedding->positions, embedding->max_positions * width));
    return embedding->norm.weight.data ? check_norm(&embedding->norm, width) : SUCCESS;
}

// Whether a sequence of this length can be embedded.
static int has_positions(const Embedding *embedding, int64_t length) {
    return !embedding->positions.data || length <= embedding->max_positions;
}

static Outcome check_decoder(const Decoder *decoder) {
    const Embedding *embedding = &decoder->embedding;
    TRY(check_embedding(embedding));
    TRY(check_stack(decoder->stack, embedding->width));
    return check_matrix(&decoder->output, embedding->width, embedding->vocabulary);
}

// A token's row of the table.
static void look_up(const Embedding *embedding, int64_t token, float *restrict to) {
    int64_t width = embedding->width;
    if (embedding->table.storage == FLOAT32) {
        memcpy(to, (const float *)embedding->table.data + token * width, width * sizeof(float));
        return;
    }
    float scale = embedding->row_scales.data[token];
    if (embedding->table.storage == FLOAT16) {
        const uint16_t *halves = (const uint16_t *)embedding->table.data + token * width;
        for (int64_t i = 0; i < width; i++) to[i] = float_of(halves[i]) * scale;
        return;
    }
    const int8_t *restrict levels = (const int8_t *)embedding->table.data + token * width;
    for (int64_t i = 0; i < width; i++) to[i] = levels[i] * scale;
}

static void embed(const Embedding *embedding, int64_t token, int64_t position, float *to) {
    int64_t width = embedding->width;
    look_up(embedding, token, to);
    for (int64_t i = 0; i < width; i++) to[i] *= (float)embedding->scale;
    if (embedding->positions.data && token != embedding->unpositioned_token)
        add_scaled(to, embedding->positions.data + position * width, 1, width);
    if (embedding->norm.weight.data) normalize(&embedding->norm, to, to, width);
}

// A decoder pass, which one thread lays out a block at a time.
typedef struct {
    Pass pass;
    Sequence *sequences;
    // [tokens] each.
    int64_t *tokens, *positions, *sequence_of;
    // As in `Pass`: an offset for each token, and then from `first_path` on, the paths.
    int64_t *paths, first_path, count;
} Layout;

// `cells` is the most that the lengths of all tokens' paths add up to.
static Layout take_layout(Arena *arena, const Cache *cache, int64_t sequences, int64_t tokens,
                          int64_t cells) {
    Layout layout = {{.target = cache->target, .source = cache->source},
                     TAKE(arena, Sequence, sequences),
                     TAKE(arena, int64_t, tokens),
                     TAKE(arena, int64_t, tokens),
                     TAKE(arena, int64_t, tokens),
                     TAKE(arena, int64_t, tokens + 1 + cells),
                     tokens + 1};
    layout.pass.sequences = layout.sequences, layout.pass.paths = layout.paths;
    return layout;
}

static void clear_layout(Layout *layout) {
    layout->pass.sequence_count = layout->count = 0;
    layout->paths[0] = layout->first_path;
}

static void add_block(Layout *layout, const Request *request, int64_t cached) {
    layout->sequences[layout->pass.sequence_count++] =
        (Sequence){layout->count, 0, request->slot, cached, request->source_length};
}

// The cells of a token's ancestors and its own, which are indices in its block.
INLINE Tokens path_of(const Layout *layout, int64_t row) {
    const int64_t *bounds = layout->paths + row;
    return (Tokens){layout->paths + bounds[0], bounds[1] - bounds[0]};
}

// Add a token to the latest block. Returns its path of this length, for the caller to fill.
static int64_t *add_row(Layout *layout, int64_t token, int64_t length) {
    int64_t row = layout->count++;
    Sequence *block =
        &layout->sequences[layout->sequence_of[row] = layout->pass.sequence_count - 1];
    block->count++;
    layout->paths[row + 1] = layout->paths[row] + length;
    layout->tokens[row] = token, layout->positions[row] = block->cached + length - 1;
    return layout->paths + layout->paths[row];
}

// The same for a token under the one at index `parent`. A root's parent is -1.
static void add_token(Layout *layout, int64_t token, int64_t parent) {
    const Sequence *block = &layout->sequences[layout->pass.sequence_count - 1];
    Tokens above = parent < 0 ? (Tokens){0} : path_of(layout, block->first + parent);
    int64_t *path = add_row(layout, token, above.length + 1);
    for (int64_t i = 0; i < above.length; i++) path[i] = above.tokens[i];
    path[above.length] = block->count - 1;
}

// Every thread calls this. The results go to [tokens, width] `states`, as from `run_layers`.
static StridedView decode(const Decoder *decoder, Work work, const Layout *layout, float *states) {
    int64_t width = decoder->embedding.width;
    FOR_SHARE(row, layout->count)
        embed(&decoder->embedding, layout->tokens[row], layout->positions[row],
              states + row * width);
    run_layers(work, &layout->pass, states);
    return (StridedView){states, width, layout->count};
}

typedef struct {
    const Encoder *encoder;
    // The decoder's.
    const Stack *stack;
    const Matrix *key_values;
    const Pass *pass;
    const int64_t *tokens;
    StridedView states, keys_values;
    Word *staged;
    Work work;
} EncoderJob;

static void encoder_job(void *arguments) {
    EncoderJob *job = arguments;
    const Pass *pass = job->pass;
    if (job->encoder) {
        const Embedding *embedding = &job->encoder->embedding;
        FOR_SHARE(index, pass->sequence_count) {
            const Sequence *seq = &pass->sequences[index];
            for (int64_t row = seq->first, position = 0; row < seq->first + seq->count; row++) {
                embed(embedding, job->tokens[row], position, row_of(job->states, row));
                position += job->tokens[row] != embedding->unpositioned_token;
            }
        }
        barrier();
        run_layers(job->work, pass, job->states.first);
    }
    for (int64_t layer = 0; layer < job->stack->layers.length; layer++) {
        project(&job->key_values[layer], job->states, job->staged, job->keys_values);
        store_sources(job->stack, pass, layer, job->keys_values);
    }
}

static Outcome check_encoder(const Encoder *encoder, int64_t width, SequenceList sequences,
                             Tokens tokens) {
    const Embedding *embedding = &encoder->embedding;
    TRY(check_embedding(embedding));
    TRY(check_stack(encoder->stack, width));
    REQUIRE(embedding->width == width && !reads_source(encoder->stack->layers.data));
    for (const Sequence *seq = sequences.data; seq < sequences.data + sequences.length; seq++)
        REQUIRE(seq->first + seq->count <= tokens.length && has_positions(embedding, seq->count));
    REQUIRE(are_in_vocabulary(tokens, embedding->vocabulary));
    return SUCCESS;
}

Outcome encode(const Encoder *encoder, const Stack *stack, MatrixList key_values,
               const Cache *cache, SequenceList sequences, Tokens tokens, FloatBuffer states,
               int64_t threads) {
    REQUIRE(stack->layers.length > 0);
    int64_t width = width_of(stack);
    TRY(check_stack(stack, width));
    TRY(check_key_values(stack, key_values));
    TRY(check_sequences(sequences, states, width));
    for (const Sequence *seq = sequences.data; seq < sequences.data + sequences.length; seq++)
        TRY(check_source(stack, cache, seq->slot, seq->count));
    if (encoder) TRY(check_encoder(encoder, width, sequences, tokens));

    Pass pass = {sequences.data, sequences.length, .source = cache->source};
    int64_t count = token_count(&pass), stride = (panel_count(key_values.data) + 1) * PANEL;
    EncoderJob job = {encoder, stack,         key_values.data,
                      &pass,   tokens.tokens, {states.data, width, count}};
    Arena *arena = open_arena();
    if (encoder) job.work = take_work_for(arena, encoder->stack, &pass, threads);
    job.keys_values = (StridedView){TAKE(arena, float, count * stride), stride, count};
    job.staged = take_staged(arena, count, width);
    return run_on_team(arena, encoder_job, &job, threads);
}
