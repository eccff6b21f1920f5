// Verify, accept and commit in one call. It mirrors decoding/step.py and decoding/acceptance.py,
// and decoding/native.py calls it.
#pragma once
#include "model.h"

// What the verifier makes of one token of a block.
typedef struct {
    // Whether the token is acceptable after its parent, and its log-probability there.
    int64_t is_acceptable;
    float log_prob;
    // The same for the verifier's own next token.
    float next_log_prob;
    int64_t next;
} Verdict;

typedef struct {
    const Decoder *decoder;
    const Request *requests;
    const Block *blocks;
    int64_t count, most_passes;
    float *states;
    const Accepted *accepted;
    Layout layout;
    Work work;
    Logits logits;
    Verdict *verdicts;
    // For each thread: room to apply the logit rules and to draw, and for one row's history.
    float *scratch;
    int64_t scratch_each, *histories, longest;
    int is_over;
} Round;

// A call returns after about this many nanoseconds, so that other requests can join the batch.
#define LONGEST_CALL 10000000

static void lay_out(Round *round, int64_t pass) {
    clear_layout(&round->layout);
    for (int64_t index = 0; index < round->count; index++) {
        const Request *request = &round->requests[index];
        const Block *block = &round->blocks[index];
        const int64_t *added = round->accepted->tokens.data + index * round->accepted->room;
        add_block(&round->layout, request, request->history.length - 1 + pass);
        if (pass) add_token(&round->layout, added[pass - 1], -1);
        for (int64_t i = 0; !pass && i < block->tokens.length; i++)
            add_token(&round->layout, block->tokens.tokens[i], block->parents.data[i]);
    }
}

// The request's tokens, then those of this call's earlier passes, then the draft up to this row.
static Tokens history_at(const Round *round, int64_t row, int64_t pass) {
    const Layout *layout = &round->layout;
    int64_t index = layout->sequence_of[row], first = layout->sequences[index].first;
    int64_t *tokens = round->histories + team.thread * round->longest;
    Tokens known = round->requests[index].history, path = path_of(layout, row);
    memcpy(tokens, known.tokens, known.length * sizeof(int64_t));
    memcpy(tokens + known.length, round->accepted->tokens.data + index * round->accepted->room,
           8 * pass);
    int64_t length = known.length + pass;
    for (int64_t i = 1; i < path.length; i++)
        tokens[length++] = layout->tokens[first + path.tokens[i]];
    return (Tokens){tokens, length};
}

// Draw the token that follows the one at `node` of a block. `scratch` holds two `Weights`.
static int64_t sampled_token(const Sampler *sampler, const Block *block, int64_t node,
                             const float *stated, Scores scores, int64_t position, float *scratch) {
    Weights p = distribution(sampler, scores, scratch);
    // With lenience, a tree favours only the first child.
    int64_t favoured = NO_TOKEN;
    for (int64_t i = block->tokens.length - 1; block->acceptance->lenience != 1 && i; i--)
        if (block->parents.data[i] == node) favoured = block->tokens.tokens[i];
    if (!stated && favoured == NO_TOKEN) return verifiers_draw(sampler, p, position).winner;
    Weights q = drafted_from(stated, favoured, scores.size, scratch + weights_scratch(p.chunks));
    return rejection_test(sampler, p, q, block->acceptance->lenience, position, block->passes);
}

static int is_near_the_best(const Acceptance *rule, const Scores *scores, int64_t best,
                            int64_t token) {
    float score = scores->values[token], gap = scores->values[best] - score;
    return isfinite(gap) && gap <= (float)rule->tau && count_above(scores, score) < rule->beta;
}

// Choose the token that follows the one at `node` of a request's block, and judge the draft tokens
// that follow it.
static void judge(const Round *round, int64_t index, int64_t node, int64_t pass) {
    const Request *request = &round->requests[index];
    const Block *block = &round->blocks[index];
    const Acceptance *rule = block->acceptance;
    int64_t first = round->layout.sequences[index].first, row = first + node;
    float *scratch = round->scratch + team.thread * round->scratch_each;
    float temperature = rule->log_prob_temperature, log_sum = 0;
    // This comes before the rules, which change the logits.
    if (temperature != 1) log_sum = tempered_log_sum(scores_of(&round->logits, row), temperature);
    Tokens history = history_at(round, row, pass);
    RuledScores ruled = apply_rules(&round->logits, row, request->rules, history, 0, scratch);
    if (temperature == 1) log_sum = ruled.scores.log_sum;

    const FloatBuffer *stated = pass ? NULL : block->distributions.data;
    int64_t next =
        request->sampler
            ? sampled_token(request->sampler, block, node, stated ? stated[node].data : NULL,
                            ruled.scores, history.length, scratch + rules_scratch(&round->logits))
            : best_token(&ruled.scores);
    round->verdicts[row].next = next;
    round->verdicts[row].next_log_prob = logit_of(&ruled, next) / temperature - log_sum;
    for (int64_t child = node + 1; child < block->tokens.length; child++) {
        if (block->parents.data[child] != node) continue;
        int64_t token = block->tokens.tokens[child];
        Verdict *verdict = &round->verdicts[first + child];
        verdict->log_prob = logit_of(&ruled, token) / temperature - log_sum;
        verdict->is_acceptable = request->sampler || rule->beta == 1
                                     ? token == next
                                     : is_near_the_best(rule, &ruled.scores, next, token);
    }
}

// Nothing is judged below a token that is not acceptable.
static void judge_block(const Round *round, int64_t index, int64_t pass) {
    Verdict *verdicts = round->verdicts + round->layout.sequences[index].first;
    int64_t size = round->blocks[index].tokens.length;
    for (int64_t node = 0; node < size; node++) verdicts[node].is_acceptable = !node;
    for (int64_t node = 0; node < size; node++)
        if (verdicts[node].is_acceptable) judge(round, index, node, pass);
}

// Accept the first of the longest acceptable paths. Returns whether the output ends there.
static int accept_path(const Round *round, int64_t index, int64_t pass) {
    const Layout *layout = &round->layout;
    const Block *block = &round->blocks[index];
    const Accepted *accepted = round->accepted;
    const Rules *rules = round->requests[index].rules;
    int64_t first = layout->sequences[index].first;
    const Verdict *verdicts = round->verdicts + first;
    Tokens path = path_of(layout, first);
    for (int64_t i = 1; i < block->tokens.length; i++)
        if (verdicts[i].is_acceptable && path_of(layout, first + i).length > path.length)
            path = path_of(layout, first + i);
    int64_t at = index * accepted->room + pass, last = last_of(path);
    for (int64_t step = 0; step + 1 < path.length; step++, at++) {
        accepted->rows.data[at] = first + path.tokens[step];
        accepted->tokens.data[at] = block->tokens.tokens[path.tokens[step + 1]];
        accepted->log_probs.data[at] = verdicts[path.tokens[step + 1]].log_prob;
    }
    int has_ended = last && is_among(block->tokens.tokens[last], rules->eos);
    accepted->rows.data[at] = pass * layout->count + first + last;
    accepted->tokens.data[at] = has_ended ? NO_TOKEN : verdicts[last].next;
    accepted->log_probs.data[at] = verdicts[last].next_log_prob;
    accepted->counts.data[index] = pass + path.length;
    return is_among(verdicts[last].next, rules->eos) || isnan(verdicts[last].next_log_prob)
           || round->requests[index].history.length + pass >= rules->max_new_tokens;
}

// Close the gaps that a tree's accepted path leaves in the states and in the cache.
static void commit(const Round *round, int64_t index) {
    const Stack *stack = round->decoder->stack;
    const Sequence *seq = &round->layout.sequences[index];
    const int64_t *rows = round->accepted->rows.data + index * round->accepted->room;
    int64_t length = round->accepted->counts.data[index];
    Storage storage = round->layout.pass.target.data[seq->slot].keys_values.storage;
    int64_t bytes = stack->head_width * value_bytes(storage);
    if (rows[length - 1] - seq->first == length - 1) return;
    int64_t width = round->work.width;
    for (int64_t step = 1; !team.thread && step < length; step++)
        memmove(round->states + (seq->first + step) * width, round->states + rows[step] * width,
                width * sizeof(float));
    FOR_SHARE(task, stack->heads * stack->layers.length) {
        KeyValues cache = stored_kv(round->layout.pass.target, stack, task % stack->layers.length,
                                    seq->slot, task / stack->layers.length, 0);
        for (int64_t step = 1; step < length; step++) {
            int64_t from = seq->cached + rows[step] - seq->first, to = seq->cached + step;
            if (from == to) continue;
            memcpy((char *)cache.keys + to * bytes, (char *)cache.keys + from * bytes, bytes);
            memcpy((char *)cache.values + to * bytes, (char *)cache.values + from * bytes, bytes);
        }
    }
}

static void round_job(void *arguments) {
    Round *round = arguments;
    const Layout *layout = &round->layout;
    int64_t began = nanoseconds(CLOCK_MONOTONIC);
    if (!team.thread) lay_out(round, 0);
    barrier();
    for (int64_t pass = 0; !round->is_over; pass++) {
        float *states = round->states + pass * layout->count * round->work.width;
        compute_logits(&round->logits, decode(round->decoder, round->work, layout, states),
                       round->decoder->output_scale);
        FOR_SHARE(index, round->count) judge_block(round, index, pass);
        barrier();
        if (!team.thread) {
            int is_over = pass + 1 == round->most_passes;
            for (int64_t index = 0; index < round->count; index++)
                is_over |= accept_path(round, index, pass);
            round->is_over = is_over || nanoseconds(CLOCK_MONOTONIC) - began > LONGEST_CALL;
            if (!round->is_over) lay_out(round, pass + 1);
        }
        barrier();
    }
    for (int64_t index = 0; round->most_passes == 1 && index < round->count; index++)
        commit(round, index);
}

// `passes` is the most that the call runs.
static Outcome check_block(const Decoder *decoder, const Cache *cache, const Request *request,
                           const Block *block, int64_t passes) {
    int64_t size = block->tokens.length, known = request->history.length, depth = 0;
    const int64_t *parents = block->parents.data;
    REQUIRE(size > 0 && are_in_vocabulary(block->tokens, decoder->embedding.vocabulary));
    REQUIRE(block->parents.length >= size && parents[0] == -1);
    for (int64_t i = 1; i < size; i++) {
        REQUIRE(is_index(parents[i], i));
        int64_t ancestors = 0;
        for (int64_t node = i; node; node = parents[node]) ancestors++;
        depth = MAX(depth, ancestors);
    }
    REQUIRE(ABSENT_OR_HOLDS(block->distributions, size));
    for (int64_t i = 0; block->distributions.data && i < size; i++)
        REQUIRE(ABSENT_OR_HOLDS(block->distributions.data[i], decoder->embedding.vocabulary));
    REQUIRE(passes == 1 || size == 1);
    REQUIRE(has_positions(&decoder->embedding, known + depth));
    REQUIRE(has_positions(&decoder->embedding,
                          MIN(known + passes - 1, request->rules->max_new_tokens)));
    int64_t cells = known - 1 + MAX(size, passes);
    return check_slot(decoder->stack, cache, request->slot, cells, request->source_length);
}

static Outcome check_accepted(const Accepted *accepted, int64_t count) {
    REQUIRE(accepted->rows.length >= count * accepted->room);
    REQUIRE(accepted->tokens.length >= count * accepted->room);
    REQUIRE(accepted->log_probs.length >= count * accepted->room);
    REQUIRE(accepted->counts.length >= count);
    return SUCCESS;
}

Outcome verify(const Decoder *decoder, const Cache *cache, RequestList requests, BlockList blocks,
               int64_t most_passes, FloatBuffer states, const Accepted *accepted, int64_t threads) {
    int64_t count = requests.length, vocabulary = decoder->embedding.vocabulary;
    TRY(check_decoder(decoder));
    TRY(check_requests(requests, vocabulary));
    TRY(check_accepted(accepted, count));
    REQUIRE(blocks.length >= count && most_passes > 0);
    Round round = {decoder, requests.data, blocks.data, count, most_passes, states.data, accepted};
    int64_t tokens = 0, cells = 0;
    for (int64_t index = 0; index < count; index++) {
        const Request *request = &requests.data[index];
        TRY(check_block(decoder, cache, request, &blocks.data[index], most_passes));
        int64_t size = blocks.data[index].tokens.length;
        REQUIRE(accepted->room >= MAX(size, most_passes));
        int64_t keys = request->history.length + size + most_passes;
        tokens += size, cells += size * (size + 1) / 2;
        round.longest = MAX(round.longest, MAX(keys, request->source_length));
    }
    REQUIRE(states.length >= most_passes * tokens * decoder->embedding.width);

    Arena *arena = open_arena();
    round.work = take_work(arena, decoder->stack, tokens, round.longest, 0, threads);
    round.logits = take_logits(arena, &decoder->output, tokens);
    round.layout = take_layout(arena, cache, count, tokens, cells);
    round.verdicts = TAKE(arena, Verdict, tokens);
    round.scratch_each = rules_scratch(&round.logits) + 2 * weights_scratch(round.logits.chunks);
    round.scratch = TAKE(arena, float, threads * round.scratch_each);
    round.histories = TAKE(arena, int64_t, threads * round.longest);
    return run_on_team(arena, round_job, &round, threads);
}
