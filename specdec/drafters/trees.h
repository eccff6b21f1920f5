// Grow a draft: the tree of the likeliest continuations. See tensor_tree.py for PyTorch.
#pragma once
#include "kernels/csrc/model.h"

static Outcome check_drafts(RequestList requests, int64_t vocabulary, const Drafts *drafts) {
    TRY(check_requests(requests, vocabulary));
    for (int64_t index = 0; index < requests.length; index++) {
        int64_t draft_limit = requests.data[index].draft_limit;
        REQUIRE(0 < draft_limit && draft_limit < drafts->room);
    }
    REQUIRE(drafts->nodes.length >= requests.length * drafts->room);
    REQUIRE(drafts->sizes.length >= requests.length);
    return SUCCESS;
}

// The likeliest nodes come first. No node is likelier than its parent, so they form a tree.
typedef struct {
    const Request *request;
    Node *nodes;
    int64_t *size;
} Tree;

INLINE Tree tree_of(const Drafts *drafts, const Request *requests, int64_t index) {
    return (Tree){&requests[index], drafts->nodes.data + index * drafts->room,
                  &drafts->sizes.data[index]};
}

static void plant(Tree tree) {
    tree.nodes[0] = (Node){last_of(tree.request->history), -1, 1, 0, -1, -1};
    *tree.size = 1;
}

// Whether the node's children could still be among the likeliest.
INLINE int is_frontier(Tree tree, int64_t index, int64_t depth) {
    const Node *node = &tree.nodes[index];
    return node->depth == depth && index < tree.request->draft_limit
           && !(depth && is_among(node->token, tree.request->rules->eos));
}

// The request's tokens, then the drafted ones up to this node, which are written to `tokens`.
static Tokens history_of(Tree tree, int64_t index, int64_t *tokens) {
    Tokens known = tree.request->history;
    Tokens history = {tokens, known.length + tree.nodes[index].depth};
    memcpy(tokens, known.tokens, known.length * sizeof(int64_t));
    for (; index; index = tree.nodes[index].parent)
        tokens[known.length - 1 + tree.nodes[index].depth] = tree.nodes[index].token;
    return history;
}

// Add a node after those that are at least as likely. The least likely one may drop out.
static void add_node(Tree tree, int64_t parent, int64_t token, double probability) {
    Node *nodes = tree.nodes;
    Node node = {token,
                 parent,
                 nodes[parent].path_prob * probability,
                 nodes[parent].depth + 1,
                 -1,
                 nodes[parent].number};
    int64_t at = *tree.size, limit = tree.request->draft_limit;
    while (nodes[at - 1].path_prob < node.path_prob) at--;
    if (!(probability > 0) || node.path_prob < tree.request->draft_threshold || at > limit) return;
    *tree.size = MIN(*tree.size + 1, limit + 1);
    for (int64_t i = *tree.size - 1; i > at; i--) {
        nodes[i] = nodes[i - 1];
        nodes[i].parent += nodes[i].parent >= at;
    }
    nodes[at] = node;
}

// A node's likeliest next tokens, the best first.
typedef struct {
    int64_t count, tokens[MOST_GUESSES];
    double probabilities[MOST_GUESSES];
} Guesses;

INLINE int is_among_the_best(const Guesses *guesses, int64_t most, double probability) {
    return probability > (guesses->count < most ? 0 : guesses->probabilities[most - 1]);
}

// Keep it if it is among the `most` best.
INLINE void offer(Guesses *guesses, int64_t most, int64_t token, double probability) {
    if (!is_among_the_best(guesses, most, probability)) return;
    int64_t rank = (guesses->count = MIN(guesses->count + 1, most)) - 1;
    for (; rank && probability > guesses->probabilities[rank - 1]; rank--) {
        guesses->probabilities[rank] = guesses->probabilities[rank - 1];
        guesses->tokens[rank] = guesses->tokens[rank - 1];
    }
    guesses->probabilities[rank] = probability, guesses->tokens[rank] = token;
}

// The index of the node that has this number, or -1 if likelier ones have pushed it out.
static int64_t find_node(Tree tree, int64_t depth, int64_t number) {
    for (int64_t index = 0; index < *tree.size; index++)
        if (tree.nodes[index].depth == depth && tree.nodes[index].number == number) return index;
    return -1;
}

// Add the guesses under a node, as the logit rules leave them.
static void grow(Tree tree, int64_t index, Tokens history, Guesses guesses) {
    const Rules *rules = tree.request->rules;
    int64_t forced = forced_token(rules, history);
    if (forced != NO_TOKEN) {
        add_node(tree, index, forced, 1);
        return;
    }
    double left = 1;
    for (int64_t i = 0; i < guesses.count; i++)
        if (is_banned(rules, history, guesses.tokens[i]))
            left -= guesses.probabilities[i], guesses.probabilities[i] = 0;
    for (int64_t i = 0; i < guesses.count; i++)
        add_node(tree, index, guesses.tokens[i],
                 MIN(guesses.probabilities[i] / MAX(left, 1e-6), 1));
}

// The most tokens that `history_of` can write for any of these requests.
static int64_t longest_history(const Request *requests, int64_t count) {
    int64_t longest = 0;
    for (const Request *request = requests; request < requests + count; request++)
        longest = MAX(longest, request->history.length + request->draft_limit);
    return longest;
}

// The most tokens that any of these requests' histories or sources can have.
static int64_t longest_of(const Request *requests, int64_t count) {
    int64_t longest = longest_history(requests, count);
    for (const Request *request = requests; request < requests + count; request++)
        longest = MAX(longest, request->source_length);
    return longest;
}
