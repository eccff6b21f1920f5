// A pass of beam search: score the nodes, and advance the searches. decoding/beam_native.py calls
// it.
#pragma once
#include "beams.h"
#include "model.h"

typedef struct {
    const Decoder *decoder;
    Search **searches;
    int64_t count;
    float *states;
    Layout layout;
    Work work;
    Logits logits;
    // For each row of the pass, its node.
    int64_t *nodes;
    // For each thread: room to apply the logit rules, and for one node's tokens.
    float *scratch;
    int64_t *histories, longest;
    // For each cell of one slot.
    char *is_taken;
} BeamJob;

// What a pass reads is at these indices: first the beams, and then the guesses. A beam that has its
// scores gives NO_NODE.
INLINE int64_t asked_count(const Search *search) {
    return search->beam_count + search->guesses.length;
}

INLINE int64_t asked_node(const Search *search, int64_t index) {
    if (index >= search->beam_count) return search->guesses.data[index - search->beam_count];
    int64_t node = search->beams.data[index].node;
    return is_scored(search, node) ? NO_NODE : node;
}

// A cell may be read again if its node is a beam, or lies below or above one.
static void mark_taken_cells(const Search *search, char *is_taken, int64_t cells) {
    BeamNode *nodes = search->nodes.data;
    for (int64_t index = 0; index < search->node_count; index++) nodes[index].mark = 0;
    for (int64_t i = 0; i < search->beam_count; i++) nodes[search->beams.data[i].node].mark = 1;
    for (int64_t index = 1; index < search->node_count; index++)
        nodes[index].mark |= nodes[nodes[index].parent].mark;
    memset(is_taken, 0, cells);
    for (int64_t index = search->node_count - 1; index >= 0; index--) {
        if (nodes[index].mark && index) nodes[nodes[index].parent].mark = 1;
        if (nodes[index].mark && nodes[index].cell >= 0) is_taken[nodes[index].cell] = 1;
    }
}

// Give the first free cells to a search's nodes, each of which attends to the cells on its path.
static void lay_out_nodes(BeamJob *job, Search *search) {
    Layout *layout = &job->layout;
    mark_taken_cells(search, job->is_taken, search->cells + asked_count(search));
    add_block(layout, &(Request){.slot = search->slot, .source_length = search->source_length}, 0);
    for (int64_t i = 0, cell = 0, index; i < asked_count(search); i++) {
        if ((index = asked_node(search, i)) == NO_NODE) continue;
        while (job->is_taken[cell]) cell++;
        BeamNode *node = node_of(search, index);
        node->cell = cell++, node->pass_number = search->passes, node->row = layout->count;
        search->cells = MAX(search->cells, cell);
        job->nodes[node->row] = index;
        int64_t *path = add_row(layout, node->token, node->length);
        for (; index != NO_NODE; index = node->parent)
            node = node_of(search, index), path[node->length - 1] = node->cell;
    }
    search->passes++, search->steps = 0;
}

// Fill in the candidates of the pass's `row`, whose logits are at `index`.
static void find_candidates(const BeamJob *job, int64_t row, int64_t index) {
    Search *search = job->searches[job->layout.sequence_of[row]];
    const Rules *rules = search->rules;
    BeamNode *node = node_of(search, job->nodes[row]);
    int64_t *tokens = job->histories + team.thread * job->longest;
    for (int64_t at = job->nodes[row]; at != NO_NODE; at = node_of(search, at)->parent)
        tokens[node_of(search, at)->length - 1] = node_of(search, at)->token;
    Tokens history = {tokens, node->length};
    float *scratch = job->scratch + team.thread * rules_scratch(&job->logits);
    RuledScores ruled = apply_rules(&job->logits, index, rules, history, 1, scratch);
    float log_sum = ruled.scores.log_sum;
    int counts_forced = search->ranks_like_fairseq && forced_token(rules, history) != NO_TOKEN;
    if (isnan(logit_of(&ruled, best_token(&ruled.scores)) - log_sum))
        __atomic_store_n(&search->has_overflowed, 1, __ATOMIC_RELAXED);
    for (node->candidates = 0; node->candidates < candidates_needed(search); node->candidates++) {
        int64_t token = best_token(&ruled.scores);
        Candidate own = {token, ruled.scores.values[token] - log_sum,
                         logit_of(&ruled, token) - log_sum};
        if (!(own.score > -INFINITY)) break;
        if (counts_forced) own.score = own.log_prob;
        for (int64_t i = 0; counts_forced && i < rules->penalized.length; i++)
            if (rules->penalized.tokens[i] == token) own.score -= rules->penalties.data[i];
        candidates_of(search, job->nodes[row])[node->candidates] = own;
        ban_token(&ruled, token);
    }
}

static void beam_job(void *arguments) {
    BeamJob *job = arguments;
    if (!team.thread) {
        clear_layout(&job->layout);
        for (int64_t index = 0; index < job->count; index++)
            lay_out_nodes(job, job->searches[index]);
    }
    barrier();
    StridedView states = decode(job->decoder, job->work, &job->layout, job->states);
    for (int64_t first = 0; first < states.count; first += NODES_AT_ONCE) {
        StridedView own = some_rows(states, first, NODES_AT_ONCE);
        barrier();
        compute_logits(&job->logits, own, job->decoder->output_scale);
        FOR_SHARE(index, own.count) find_candidates(job, first + index, index);
    }
    barrier();
    FOR_SHARE(index, job->count)
        if (!job->searches[index]->has_overflowed) advance(job->searches[index]);
}

// Each node that the pass reads must be unscored, and come once, after its parent.
static Outcome check_asked(const Decoder *decoder, const Cache *cache, const Search *search) {
    TRY(check_search(search, decoder->embedding.vocabulary, search->size));
    REQUIRE(are_indices(search->guesses.data, search->guesses.length, search->node_count));
    BeamNode *nodes = search->nodes.data;
    for (int64_t index = 0; index < search->node_count; index++)
        nodes[index].mark = is_scored(search, index);
    int64_t cells = search->cells;
    for (int64_t i = 0, index; i < asked_count(search); i++) {
        if ((index = asked_node(search, i)) == NO_NODE) continue;
        REQUIRE(!nodes[index].mark && (!index || nodes[nodes[index].parent].mark));
        REQUIRE(has_positions(&decoder->embedding, nodes[index].length));
        nodes[index].mark = 1, cells++;
    }
    REQUIRE(cells > search->cells
            && search->candidates.length >= cells * candidates_needed(search));
    return check_slot(decoder->stack, cache, search->slot, cells, search->source_length);
}

Outcome advance_searches(const Decoder *decoder, const Cache *cache, SearchList searches,
                         FloatBuffer states, int64_t threads) {
    TRY(check_decoder(decoder));
    REQUIRE(searches.length > 0);
    BeamJob job = {decoder, searches.data, searches.length, states.data};
    int64_t rows = 0, path_cells = 0, most_cells = 0;
    for (Search **each = searches.data; each < searches.data + searches.length; each++) {
        const Search *search = *each;
        TRY(check_asked(decoder, cache, search));
        for (int64_t i = 0, index; i < asked_count(search); i++) {
            if ((index = asked_node(search, i)) == NO_NODE) continue;
            int64_t length = node_of(search, index)->length;
            rows++, path_cells += length;
            job.longest = MAX(job.longest, MAX(length, search->source_length));
        }
        most_cells = MAX(most_cells, search->cells + asked_count(search));
    }
    REQUIRE(states.length >= rows * decoder->embedding.width);

    Arena *arena = open_arena();
    job.work = take_work(arena, decoder->stack, rows, job.longest, 0, threads);
    job.logits = take_logits(arena, &decoder->output, MIN(rows, NODES_AT_ONCE));
    job.layout = take_layout(arena, cache, job.count, rows, path_cells);
    job.nodes = TAKE(arena, int64_t, rows);
    job.scratch = TAKE(arena, float, threads * rules_scratch(&job.logits));
    job.histories = TAKE(arena, int64_t, threads * job.longest);
    job.is_taken = TAKE(arena, char, most_cells);
    return run_on_team(arena, beam_job, &job, threads);
}
