// The self drafter's greedy chains. self_drafter.py explains them.
#pragma once
#include "trees.h"

typedef struct {
    const Decoder *decoder;
    const Request *requests;
    int64_t count;
    const Drafts *drafts;
    const double *worth_going_on;
    double rounding_noise;
    Layout layout;
    Work work;
    Logits logits;
    float *states, *scratch;
    // For each row of the pass, its request. For each request and depth, the second-best token.
    int64_t *request_of;
    Node *runners_up;
    int64_t *histories, longest;
} SelfJob;

// Lay out the newest token of each chain that can grow. Those before it are in their cells already.
static void lay_out_chains(SelfJob *job) {
    clear_layout(&job->layout);
    for (int64_t index = 0; index < job->count; index++) {
        Tree tree = tree_of(job->drafts, job->requests, index);
        int64_t depth = *tree.size - 1;
        if (!is_frontier(tree, depth, depth)) continue;
        if (!(tree.nodes[depth].path_prob >= job->worth_going_on[index])) continue;
        job->request_of[job->layout.count] = index;
        add_block(&job->layout, tree.request, tree.request->history.length - 1 + depth);
        add_token(&job->layout, tree.nodes[depth].token, -1);
    }
}

static void extend_chain(const SelfJob *job, int64_t row) {
    int64_t index = job->request_of[row];
    Tree tree = tree_of(job->drafts, job->requests, index);
    int64_t depth = *tree.size - 1;
    Tokens history = history_of(tree, depth, job->histories + team.thread * job->longest);
    float *scratch = job->scratch + team.thread * rules_scratch(&job->logits), top, next;
    Scores scores = apply_rules(&job->logits, row, tree.request->rules, history, 0, scratch).scores;
    int64_t best = pop_best(&scores, &top), second = pop_best(&scores, &next);
    double odds = exp((next - top) / job->rounding_noise), so_far = tree.nodes[depth].path_prob;
    double upset = isnan(odds) ? 0 : odds / (1 + odds);
    tree.nodes[(*tree.size)++] = (Node){best, depth, so_far * (1 - upset), depth + 1};
    job->runners_up[index * job->drafts->room + depth] = (Node){second, depth, upset};
}

static void self_job(void *arguments) {
    SelfJob *job = arguments;
    FOR_SHARE(index, job->count) plant(tree_of(job->drafts, job->requests, index));
    while (1) {
        barrier();
        if (!team.thread) lay_out_chains(job);
        barrier();
        if (!job->layout.count) break;
        decode(job->decoder, job->work, &job->layout, job->states, &job->logits);
        FOR_SHARE(row, job->layout.count) extend_chain(job, row);
    }
    // The runners-up come after the whole chain, the likeliest first, while there is room.
    FOR_SHARE(index, job->count) {
        Tree tree = tree_of(job->drafts, job->requests, index);
        Node *others = job->runners_up + index * job->drafts->room;
        int64_t length = *tree.size - 1;
        for (int64_t i = 0; i < length; i++) others[i].path_prob *= tree.nodes[i].path_prob;
        while (length && *tree.size <= tree.request->draft_limit) {
            Node *best = others;
            for (int64_t i = 1; i < length; i++)
                if (others[i].path_prob > best->path_prob) best = others + i;
            if (!(best->path_prob > 0)) break;
            tree.nodes[(*tree.size)++] = *best;
            best->path_prob = 0;
        }
    }
}

Outcome draft_self(const Decoder *decoder, const Cache *cache, DoubleBuffer worth_going_on,
                   double rounding_noise, RequestList requests, const Drafts *drafts,
                   int64_t threads) {
    int64_t count = requests.length;
    TRY(check_decoder(decoder));
    TRY(check_drafts(requests, decoder->embedding.vocabulary, drafts));
    REQUIRE(worth_going_on.length >= count);
    for (const Request *request = requests.data; request < requests.data + count; request++) {
        int64_t cells = request->history.length - 1 + request->draft_limit;
        REQUIRE(has_positions(&decoder->embedding, cells));
        TRY(check_slot(decoder->stack, cache, request->slot, cells, request->source_length));
    }

    SelfJob job = {decoder, requests.data, count, drafts, worth_going_on.data, rounding_noise};
    job.longest = longest_of(requests.data, count);
    Arena *arena = open_arena();
    job.work = take_work(arena, decoder->stack, count, job.longest, 0, threads);
    job.logits = take_logits(arena, &decoder->output, count);
    job.layout = take_layout(arena, cache, count, count, count);
    job.states = TAKE(arena, float, count * job.work.width);
    job.scratch = TAKE(arena, float, threads * rules_scratch(&job.logits));
    job.request_of = TAKE(arena, int64_t, count);
    job.runners_up = TAKE(arena, Node, count * drafts->room);
    job.histories = TAKE(arena, int64_t, threads * job.longest);
    return run_on_team(arena, self_job, &job, threads);
}
