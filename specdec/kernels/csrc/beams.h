// Beam search's bookkeeping. It mirrors `TreeSearch` in decoding/beam_search.py.
#pragma once
#include "rules.h"

enum { NO_NODE = -1 };

INLINE BeamNode *node_of(const Search *search, int64_t index) { return &search->nodes.data[index]; }
INLINE int is_scored(const Search *search, int64_t node) {
    return node_of(search, node)->cell >= 0;
}
// How many of a node's best next tokens a step can use.
INLINE int64_t candidates_needed(const Search *search) {
    return search->size + search->rules->eos.length;
}

INLINE Candidate *candidates_of(const Search *search, int64_t node) {
    return search->candidates.data + node_of(search, node)->cell * candidates_needed(search);
}

// `room` is the most nodes that the call adds.
static Outcome check_search(const Search *search, int64_t vocabulary, int64_t room) {
    TRY(check_rules(search->rules, vocabulary));
    int64_t size = search->size, count = search->node_count;
    REQUIRE(size > 0 && search->beams.length >= 3 * size && search->finished.length >= size);
    REQUIRE(is_index(search->beam_count - 1, size) && is_index(search->finished_count, size + 1));
    REQUIRE(count > 0 && room >= 0 && search->nodes.length >= count + room);
    for (int64_t index = 0; index < count; index++) {
        const BeamNode *node = node_of(search, index);
        REQUIRE(index ? is_index(node->parent, index) : node->parent == NO_NODE);
        REQUIRE(node->length == (index ? node_of(search, node->parent)->length + 1 : 1));
        REQUIRE(is_index(node->token, vocabulary) && node->cell < search->cells);
        REQUIRE(node->cell < 0 || !index || is_scored(search, node->parent));
        REQUIRE(is_index(node->candidates, candidates_needed(search) + 1));
    }
    REQUIRE(search->candidates.length >= search->cells * candidates_needed(search));
    for (int64_t i = 0; i < search->beam_count; i++)
        REQUIRE(is_index(search->beams.data[i].node, count));
    for (int64_t i = 0; i < search->finished_count; i++)
        REQUIRE(is_index(search->finished.data[i].node, count));
    return SUCCESS;
}

// The node for this token after `parent`, which is added if it is new.
static int64_t child_of(Search *search, int64_t parent, int64_t token) {
    for (int64_t index = parent + 1; index < search->node_count; index++)
        if (node_of(search, index)->parent == parent && node_of(search, index)->token == token)
            return index;
    *node_of(search, search->node_count) =
        (BeamNode){token, parent, node_of(search, parent)->length + 1, .cell = -1};
    return search->node_count++;
}

// Take the best of the candidates that are not ranked yet. Of equals, the first beam's wins. An
// unscored beam has one candidate, with the usual score and no node. Returns whether there was any.
static int rank_next(const Search *search, Beam *beams, int64_t count, double usual_score,
                     Extension *best) {
    Beam *winner = NULL;
    for (Beam *beam = beams; beam < beams + count; beam++) {
        int has_scores = beam->node != NO_NODE && is_scored(search, beam->node);
        if (beam->ranked >= (has_scores ? node_of(search, beam->node)->candidates : 1)) continue;
        Extension own = {NO_NODE, NO_TOKEN, beam->score + usual_score};
        if (has_scores) {
            Candidate next = candidates_of(search, beam->node)[beam->ranked];
            own = (Extension){beam->node, next.token, beam->score + next.score, next.log_prob};
        }
        if (!winner || own.score > best->score) winner = beam, *best = own;
    }
    if (winner) winner->ranked++;
    return winner != NULL;
}

// The beams again, in the scratch of this number, with no candidate ranked.
static Beam *copy_beams(const Search *search, const Beam *beams, int64_t count, int64_t scratch) {
    Beam *copy = search->beams.data + scratch * search->size;
    for (int64_t i = 0; i < count; i++) copy[i] = (Beam){beams[i].node, beams[i].score};
    return copy;
}

INLINE int ends_output(const Search *search, Extension next) {
    return next.node != NO_NODE
           && (is_among(next.token, search->rules->eos)
               || node_of(search, next.node)->length >= search->rules->max_new_tokens);
}

static double penalized(const Search *search, double score, int64_t length) {
    if (!search->ranks_like_fairseq) length = MAX(length - search->rules->forced_prefix.length, 1);
    return score / pow(length, search->length_penalty);
}

static void add_finished(Search *search, Extension output) {
    Extension *finished = search->finished.data;
    int64_t at = search->finished_count, size = search->size;
    if (at == size && search->ranks_like_fairseq) return;
    output.score = penalized(search, output.score, node_of(search, output.node)->length);
    for (; at && finished[at - 1].score < output.score; at--)
        if (at < size) finished[at] = finished[at - 1];
    if (at < size) finished[at] = output;
    search->finished_count = MIN(search->finished_count + 1, size);
}

// Once there are as many finished outputs as beams.
static int should_stop(const Search *search, int64_t length) {
    if (search->stopping == STOPS_EARLY) return 1;
    if (search->stopping == STOPS_BY_BOUND && search->length_penalty > 0)
        length = search->rules->max_new_tokens;
    return penalized(search, search->beams.data->score, length)
           <= search->finished.data[search->size - 1].score;
}

static void take_step(Search *search) {
    int64_t count = search->beam_count, size = search->size;
    Beam *before = copy_beams(search, search->beams.data, count, 1);
    int64_t length = node_of(search, before->node)->length;
    // At the length limit, every candidate ends its output.
    int64_t most = length >= search->rules->max_new_tokens ? size : INT64_MAX;
    Extension next;
    search->beam_count = 0;
    for (int64_t rank = 0;
         rank < most && search->beam_count < size && rank_next(search, before, count, 0, &next);
         rank++) {
        if (!ends_output(search, next)) {
            int64_t node = child_of(search, next.node, next.token);
            node_of(search, node)->log_prob = next.log_prob;
            search->beams.data[search->beam_count++] = (Beam){node, next.score};
        } else if (rank < size) {
            add_finished(search, next);
        }
    }
    if (search->beam_count && search->finished_count == size && should_stop(search, length))
        search->beam_count = 0;
}

static int64_t unscored_beams(const Search *search) {
    int64_t count = 0;
    for (int64_t i = 0; i < search->beam_count; i++)
        count += !is_scored(search, search->beams.data[i].node);
    return count;
}

static int64_t common_ancestor(const Search *search, int64_t one, int64_t other) {
    while (one != other) {
        if (one > other) one = node_of(search, one)->parent;
        else other = node_of(search, other)->parent;
    }
    return one;
}

// Take every step for which all beams are scored. Only the last can add nodes, as they are
// unscored.
static void advance(Search *search) {
    for (; search->beam_count && !unscored_beams(search); search->steps++) take_step(search);
    search->unscored = unscored_beams(search);
    if (!search->beam_count) return;
    int64_t agreed = search->beams.data->node;
    for (int64_t i = 1; i < search->beam_count; i++)
        agreed = common_ancestor(search, agreed, search->beams.data[i].node);
    for (int64_t i = 0; i < search->finished_count; i++)
        agreed = common_ancestor(search, agreed, search->finished.data[i].node);
    search->agreed = agreed;
}

Outcome predict_beams(Search *search, int64_t steps, double usual_score, IntBuffer met,
                      int64_t *count, int64_t threads) {
    REQUIRE(steps >= 0 && met.length >= 2 * (steps + 1) * search->size);
    TRY(check_search(search, ANY_VOCABULARY, (steps + 1) * search->size));
    int64_t width = search->beam_count;
    Beam *beams = copy_beams(search, search->beams.data, width, 1), *grown = beams + search->size;
    *count = 0;
    for (int64_t step = 0; step <= steps; step++) {
        for (int64_t i = 0; i < width; i++)
            if (beams[i].node != NO_NODE && !is_scored(search, beams[i].node))
                met.data[2 * *count] = step, met.data[2 * (*count)++ + 1] = beams[i].node;
        int64_t going_on = 0;
        for (Extension next;
             going_on < search->size && rank_next(search, beams, width, usual_score, &next);) {
            if (ends_output(search, next)) continue;
            int64_t node = next.node == NO_NODE ? NO_NODE : child_of(search, next.node, next.token);
            grown[going_on++] = (Beam){node, next.score};
        }
        copy_beams(search, grown, width = going_on, 1);
    }
    return SUCCESS;
}

Outcome add_draft(Search *search, Tokens tokens, IntBuffer parents, IntBuffer nodes,
                  int64_t threads) {
    REQUIRE(tokens.length > 0 && parents.length >= tokens.length && nodes.length >= tokens.length);
    TRY(check_search(search, ANY_VOCABULARY, tokens.length - 1));
    REQUIRE(is_index(nodes.data[0], search->node_count));
    for (int64_t i = 1; i < tokens.length; i++) REQUIRE(is_index(parents.data[i], i));
    for (int64_t i = 1; i < tokens.length; i++)
        nodes.data[i] = child_of(search, nodes.data[parents.data[i]], tokens.tokens[i]);
    return SUCCESS;
}
