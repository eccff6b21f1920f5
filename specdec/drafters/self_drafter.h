// The self drafter's chains. self_drafter.py explains them.
#pragma once
#include "shortlist.h"
#include "trees.h"

typedef struct {
    const SelfModel *model;
    const Chain *chains;
    const Request *requests;
    int64_t count;
    const Drafts *drafts;
    Layout layout;
    Work work;
    Shortlist shortlist;
    float *states, *scratch;
    int64_t scratch_each;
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
        if (!(tree.nodes[depth].path_prob >= job->chains[index].worth_going_on)) continue;
        const Sampler *sampler = tree.request->sampler;
        job->shortlist.margins[job->layout.count] =
            sampler ? job->model->sampled_margin * sampler->temperature : 0;
        job->request_of[job->layout.count] = index;
        add_block(&job->layout, tree.request, tree.request->history.length - 1 + depth);
        add_token(&job->layout, tree.nodes[depth].token, -1);
    }
}

// The next token, with the probabilities that the verifier takes it, or its rival in its place.
typedef struct {
    int64_t token, rival;
    double probability, upset;
} Choice;

// `lead` is in nats. It is not a number if no token has a score.
static Choice close_choice(const SelfModel *model, int64_t token, int64_t rival, double lead) {
    double odds = exp(-lead / model->rounding_noise), upset = isnan(odds) ? 0 : odds / (1 + odds);
    return (Choice){token, rival, 1 - upset, upset};
}

static Choice greedy_choice(const SelfModel *model, Scores scores) {
    float top, next;
    int64_t best = pop_best(&scores, &top), second = pop_best(&scores, &next);
    return close_choice(model, best, second, top - next);
}

// With the verifier's own random numbers, the draft cannot change the sample.
static Choice anticipated_choice(const SelfModel *model, const Sampler *sampler, Weights weights,
                                 int64_t position) {
    Race race = verifiers_draw(sampler, weights, position);
    return close_choice(model, race.winner, race.rival,
                        -log(race.closeness) * sampler->temperature);
}

static Choice stated_choice(const SelfModel *model, const Sampler *sampler, const Chain *chain,
                            Weights weights, int64_t position, int64_t depth) {
    int64_t size = model->decoder.embedding.vocabulary;
    for (int64_t token = 0; token < size; token++)
        chain->distributions.data[depth * size + token] = weight_of(weights, token);
    Stream stream = stream_at(sampler, DRAFTING, position, chain->passes);
    return (Choice){draw(weights, &stream).winner, NO_TOKEN, model->sampled_acceptance, 0};
}

static void extend_chain(const SelfJob *job, int64_t row) {
    int64_t index = job->request_of[row];
    Tree tree = tree_of(job->drafts, job->requests, index);
    const Logits *logits = &job->shortlist.logits;
    const Sampler *sampler = tree.request->sampler;
    const Chain *chain = &job->chains[index];
    int64_t depth = *tree.size - 1;
    Tokens history = history_of(tree, depth, job->histories + team.thread * job->longest);
    float *scratch = job->scratch + team.thread * job->scratch_each;
    Scores scores = apply_rules(logits, row, tree.request->rules, history, 0, scratch).scores;
    Choice choice;
    if (sampler) {
        Weights weights = distribution(sampler, scores, scratch + rules_scratch(logits));
        choice = chain->distributions.data
                     ? stated_choice(job->model, sampler, chain, weights, history.length, depth)
                     : anticipated_choice(job->model, sampler, weights, history.length);
    } else {
        choice = greedy_choice(job->model, scores);
    }
    double path_prob = tree.nodes[depth].path_prob * choice.probability;
    tree.nodes[(*tree.size)++] = (Node){choice.token, depth, path_prob, depth + 1};
    job->runners_up[index * job->drafts->room + depth] = (Node){choice.rival, depth, choice.upset};
}

static void self_job(void *arguments) {
    SelfJob *job = arguments;
    const Decoder *decoder = &job->model->decoder;
    FOR_SHARE(index, job->count) plant(tree_of(job->drafts, job->requests, index));
    while (1) {
        barrier();
        if (!team.thread) lay_out_chains(job);
        barrier();
        if (!job->layout.count) break;
        shortlisted_logits(&job->shortlist, decode(decoder, job->work, &job->layout, job->states),
                           decoder->output_scale);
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

Outcome draft_self(const SelfModel *model, const Cache *cache, ChainList chains,
                   RequestList requests, const Drafts *drafts, int64_t threads) {
    const Decoder *decoder = &model->decoder;
    int64_t count = requests.length, vocabulary = decoder->embedding.vocabulary;
    TRY(check_decoder(decoder));
    TRY(check_screen(&model->screen, &decoder->output));
    TRY(check_drafts(requests, vocabulary, drafts));
    REQUIRE(chains.length >= count);
    for (int64_t index = 0; index < count; index++) {
        const Request *request = &requests.data[index];
        int64_t cells = request->history.length - 1 + request->draft_limit;
        REQUIRE(has_positions(&decoder->embedding, cells));
        TRY(check_slot(decoder->stack, cache, request->slot, cells, request->source_length));
        REQUIRE(
            ABSENT_OR_HOLDS(chains.data[index].distributions, request->draft_limit * vocabulary));
    }

    SelfJob job = {model, chains.data, requests.data, count, drafts};
    job.longest = longest_of(requests.data, count);
    Arena *arena = open_arena();
    job.work = take_work(arena, decoder->stack, count, job.longest, 0, threads);
    job.shortlist = take_shortlist(arena, &model->screen, &decoder->output, count);
    job.layout = take_layout(arena, cache, count, count, count);
    job.states = TAKE(arena, float, count * job.work.width);
    const Logits *logits = &job.shortlist.logits;
    job.scratch_each = rules_scratch(logits) + weights_scratch(logits->chunks);
    job.scratch = TAKE(arena, float, threads * job.scratch_each);
    job.request_of = TAKE(arena, int64_t, count);
    job.runners_up = TAKE(arena, Node, count * drafts->room);
    job.histories = TAKE(arena, int64_t, threads * job.longest);
    return run_on_team(arena, self_job, &job, threads);
}
