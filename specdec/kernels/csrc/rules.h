// A request and its logit rules. decoding/tensor_rules.py has those in PyTorch.
#pragma once
#include "sampling.h"

// The vocabulary of a drafter that only compares tokens, and indexes nothing by them.
#define ANY_VOCABULARY INT64_MAX

static Outcome check_rules(const Rules *rules, int64_t vocabulary) {
    Tokens lists[] = {rules->eos, rules->suppress, rules->begin_suppress, rules->forced_prefix,
                      rules->penalized};
    for (size_t i = 0; i < sizeof(lists) / sizeof(Tokens); i++)
        REQUIRE(are_in_vocabulary(lists[i], vocabulary));
    REQUIRE(rules->forced_first == NO_TOKEN || is_index(rules->forced_first, vocabulary));
    REQUIRE(rules->forced_last == NO_TOKEN || is_index(rules->forced_last, vocabulary));
    REQUIRE(rules->penalties.length >= rules->penalized.length);
    const int64_t *words = rules->bad_words.tokens;
    for (int64_t at = 0; at < rules->bad_words.length; at += 1 + words[at]) {
        REQUIRE(is_index(words[at], rules->bad_words.length - at));
        REQUIRE(are_indices(words + at + 1, words[at], vocabulary));
    }
    return SUCCESS;
}

static Outcome check_requests(RequestList requests, int64_t vocabulary) {
    REQUIRE(requests.length > 0);
    for (int64_t index = 0; index < requests.length; index++) {
        const Request *request = &requests.data[index];
        REQUIRE(request->history.length > 0 && are_in_vocabulary(request->history, vocabulary));
        TRY(check_rules(request->rules, vocabulary));
        if (request->sampler) TRY(check_sampler(request->sampler));
    }
    return SUCCESS;
}

INLINE int64_t last_of(Tokens list) { return list.tokens[list.length - 1]; }

INLINE int is_among(int64_t token, Tokens list) {
    for (int64_t i = 0; i < list.length; i++)
        if (list.tokens[i] == token) return 1;
    return 0;
}

INLINE int ends_with(Tokens history, const int64_t *stem, int64_t length) {
    if (length > history.length) return 0;
    for (int64_t i = 1; i <= length; i++)
        if (history.tokens[history.length - i] != stem[length - i]) return 0;
    return 1;
}

static int64_t forced_token(const Rules *rules, Tokens history) {
    if (history.length == rules->max_new_tokens && rules->forced_last != NO_TOKEN)
        return rules->forced_last;
    if (history.length <= rules->forced_prefix.length)
        return rules->forced_prefix.tokens[history.length - 1];
    return history.length == 1 ? rules->forced_first : NO_TOKEN;
}

// Call `ban(context, token)` for each token that must not come next.
INLINE void each_ban(const Rules *rules, Tokens history, void (*ban)(void *, int64_t),
                     void *context) {
    Tokens lists[3] = {rules->suppress};
    if (history.length <= rules->min_new_tokens) lists[1] = rules->eos;
    if (history.length == 1 + (rules->forced_first != NO_TOKEN)) lists[2] = rules->begin_suppress;
    for (int list = 0; list < 3; list++)
        for (int64_t i = 0; i < lists[list].length; i++) ban(context, lists[list].tokens[i]);
    int64_t stem = rules->no_repeat_ngram_size - 1;
    for (int64_t end = stem; stem >= 0 && end < history.length; end++)
        if (ends_with(history, history.tokens + end - stem, stem))
            ban(context, history.tokens[end]);
    const int64_t *words = rules->bad_words.tokens;
    for (int64_t at = 0; at < rules->bad_words.length; at += 1 + words[at])
        if (ends_with(history, words + at + 1, words[at] - 1)) ban(context, words[at + words[at]]);
}

static void strike_out(void *wanted, int64_t token) {
    if (*(int64_t *)wanted == token) *(int64_t *)wanted = NO_TOKEN;
}

static int is_banned(const Rules *rules, Tokens history, int64_t token) {
    each_ban(rules, history, strike_out, &token);
    return token == NO_TOKEN;
}

// A row's scores under the rules. Log-probabilities are reported without the rules, so a chunk is
// copied to `originals` before it first changes.
typedef struct {
    Scores scores;
    float *originals, *is_copied;
} RuledScores;

// The floats of a thread's scratch that `apply_rules` needs.
INLINE int64_t rules_scratch(const Logits *logits) { return logits->chunks * (CHUNK + 1); }

INLINE float logit_of(const RuledScores *row, int64_t token) {
    return (row->is_copied[token / CHUNK] ? row->originals : row->scores.values)[token];
}

static void keep_original(RuledScores *row, int64_t chunk) {
    if (!row->is_copied[chunk])
        memcpy(row->originals + chunk * CHUNK, row->scores.values + chunk * CHUNK, 4 * CHUNK);
    row->is_copied[chunk] = 1;
}

static void change_score(RuledScores *row, int64_t token, float score) {
    keep_original(row, token / CHUNK);
    set_score(&row->scores, token, score);
}

static void ban_token(void *row, int64_t token) { change_score(row, token, -INFINITY); }

// The rules act on the logits or, `for_beams`, on the log-probabilities. In both cases, the scores
// stay on the scale of the logits.
static RuledScores apply_rules(const Logits *logits, int64_t index, const Rules *rules,
                               Tokens history, int for_beams, float *scratch) {
    RuledScores row = {scores_of(logits, index), scratch, scratch + logits->chunks * CHUNK};
    memset(row.is_copied, 0, logits->chunks * sizeof(float));
    float *values = row.scores.values, zero = for_beams ? row.scores.log_sum : 0;
    int64_t forced = forced_token(rules, history);
    if (forced != NO_TOKEN) {
        for (int64_t chunk = 0; chunk < logits->chunks; chunk++) {
            keep_original(&row, chunk);
            for (int64_t i = 0; i < CHUNK; i++) values[chunk * CHUNK + i] = -INFINITY;
            row.scores.maxima[chunk] = -INFINITY;
        }
        change_score(&row, forced, zero);
        return row;
    }
    float penalty = rules->repetition_penalty;
    for (int64_t i = 0; penalty != 1 && i < history.length; i++) {
        int64_t token = history.tokens[i];
        keep_original(&row, token / CHUNK);
        float before = row.originals[token] - zero;
        change_score(&row, token, zero + (before < 0 ? before * penalty : before / penalty));
    }
    for (int64_t i = 0; i < rules->penalized.length; i++) {
        int64_t token = rules->penalized.tokens[i];
        change_score(&row, token, values[token] - (float)rules->penalties.data[i]);
    }
    each_ban(rules, history, ban_token, &row);
    return row;
}
