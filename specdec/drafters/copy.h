// The copy drafter in C. It mirrors copy.py, which explains the terms.
#pragma once
#include "trees.h"

// Write the alignment once `token` has been written. `to` may be the same array as `from`.
static void align(const CopyModel *model, const CopySource *source, const double *from,
                  int64_t token, double *to, double *restrict strayed) {
    int64_t length = source->tokens.length;
    double total = model->novelty, left = 0;
    for (int64_t pos = length - 1; pos >= 0; pos--) {
        double copied = pos && source->tokens.tokens[pos - 1] == token ? from[pos - 1] : 0;
        strayed[pos] = (1 - model->goes_on) * copied + model->novelty * from[pos];
        to[pos] = model->goes_on * copied;
        total += copied;
    }
    double before = 0, after = 0;
#pragma omp simd reduction(+ : left, before)
    for (int64_t pos = 0; pos < length; pos++) left += strayed[pos], before += to[pos];
    for (int64_t skip = 0; skip < model->skips.length; skip++) {
        double weight = model->stays_near * model->skips.data[skip];
        for (int64_t pos = skip; pos < length; pos++) to[pos] += weight * strayed[pos - skip];
    }
#pragma omp simd reduction(+ : after)
    for (int64_t pos = 0; pos < length; pos++) after += to[pos];
    left -= after - before;  // what did not stay near jumps
    for (int64_t pos = 0; pos < length; pos++)
        to[pos] = (to[pos] + left * source->jumps.data[pos]) / total;
}

static Guesses likeliest_copies(const CopyModel *model, const CopySource *source,
                                const double *alignment, const Rules *rules, Tokens history,
                                double *by_kind) {
    Guesses guesses = {0};
    memset(by_kind, 0, source->distinct.length * sizeof(double));
    for (int64_t pos = 0; pos < source->tokens.length; pos++)
        by_kind[source->kinds.data[pos]] += alignment[pos];
    for (int64_t kind = 0; kind < source->distinct.length; kind++)
        if (is_among_the_best(&guesses, model->most_children, by_kind[kind])
            && !is_banned(rules, history, source->distinct.tokens[kind]))
            offer(&guesses, model->most_children, source->distinct.tokens[kind], by_kind[kind]);
    return guesses;
}

typedef struct {
    const CopyModel *model;
    CopySource **sources;
    const Request *requests;
    int64_t count;
    const Drafts *drafts;
    // A source here may be a hint, so its length is not a request's `source_length`.
    int64_t longest_source, longest_history;
    // For each thread: [longest_source], [2, room, longest_source] and [longest_history].
    double *scratch, *alignments;
    int64_t *histories;
} CopyJob;

static void copy_job(void *arguments) {
    CopyJob *job = arguments;
    int64_t longest = job->longest_source, each = job->drafts->room * longest;
    double *spare = job->scratch + team.thread * longest;
    int64_t *tokens = job->histories + team.thread * job->longest_history;
    // The frontier's alignments, at even and at odd depths.
    double *alignments[2] = {job->alignments + 2 * team.thread * each,
                             job->alignments + (2 * team.thread + 1) * each};
    FOR_SHARE(request, job->count) {
        Tree tree = tree_of(job->drafts, job->requests, request);
        CopySource *source = job->sources[request];
        Tokens output = tree.request->history;
        int64_t unseen = MAX(source->seen, output.length - job->model->remembered);
        for (; unseen < output.length; unseen++)
            align(job->model, source, source->alignment.data, output.tokens[unseen],
                  source->alignment.data, spare);
        source->seen = output.length;
        plant(tree);
        for (int64_t depth = 0, expanded = 1; expanded; depth++) {
            expanded = 0;
            // Children land after their parent, so this meets each node once.
            for (int64_t index = 0; index < *tree.size; index++) {
                if (!is_frontier(tree, index, depth)) continue;
                Node *node = &tree.nodes[index];
                double *own = alignments[depth % 2] + (node->number = expanded++) * longest;
                if (depth) {
                    double *above = alignments[1 - depth % 2] + node->parent_number * longest;
                    align(job->model, source, above, node->token, own, spare);
                } else {
                    memcpy(own, source->alignment.data, source->tokens.length * sizeof(double));
                }
                Tokens history = history_of(tree, index, tokens);
                const Rules *rules = tree.request->rules;
                grow(tree, index, history,
                     likeliest_copies(job->model, source, own, rules, history, spare));
            }
        }
    }
}

static Outcome check_copy_source(const CopySource *source) {
    int64_t length = source->tokens.length;
    REQUIRE(source->jumps.length >= length && source->alignment.length >= length);
    REQUIRE(source->kinds.length >= length && source->distinct.length <= length);
    REQUIRE(are_indices(source->kinds.data, length, source->distinct.length));
    REQUIRE(source->seen >= 0);
    return SUCCESS;
}

Outcome draft_copies(const CopyModel *model, CopySourceList sources, RequestList requests,
                     const Drafts *drafts, int64_t threads) {
    int64_t count = requests.length;
    TRY(check_drafts(requests, ANY_VOCABULARY, drafts));
    REQUIRE(0 < model->most_children && model->most_children <= MOST_GUESSES);
    REQUIRE(sources.length >= count);
    CopyJob job = {model, sources.data, requests.data, count, drafts};
    for (int64_t index = 0; index < count; index++) {
        TRY(check_copy_source(sources.data[index]));
        job.longest_source = MAX(job.longest_source, sources.data[index]->tokens.length);
    }
    job.longest_history = longest_history(requests.data, count);
    if (count == 1) threads = 1;
    Arena *arena = open_arena();
    job.scratch = TAKE(arena, double, threads * job.longest_source);
    job.alignments = TAKE(arena, double, threads * 2 * drafts->room * job.longest_source);
    job.histories = TAKE(arena, int64_t, threads * job.longest_history);
    return run_on_team(arena, copy_job, &job, threads);
}
