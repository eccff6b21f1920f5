// Everything that Python and the C code share. The compiler checks the C code against this file,
// and cffi makes the bindings from it. cffi has no preprocessor, so use no macros here.
#pragma once
#include <stdint.h>
#pragma GCC visibility push(default)

typedef enum {
    NO_TOKEN = -1,
    // A row of logits is padded to a multiple of this.
    CHUNK = 256,
    // The most children of a node in a draft.
    MOST_GUESSES = 6,
    // The sizes of the blocks that are rotated before they are rounded to int8.
    SHORTEST_ROTATION = 16,
    LONGEST_ROTATION = 128,
    // The 32-bit words of a sampler's key.
    KEY_WORDS = 4,
    // Beam search has the logits of at most this many nodes in memory at once.
    NODES_AT_ONCE = 256,
} Constant;

typedef enum { RELU, GELU, TANH_GELU, SILU } Activation;

// Only the GEMM itself uses FLOAT16_TO_EXPAND and INT16.
typedef enum { FLOAT32, FLOAT16, INT8, INT4, FLOAT16_TO_EXPAND, INT16 } Storage;

// An entry point checks its arguments before it writes anything. If it refuses them,
// `failed_check` is the text of the condition that does not hold.
typedef enum { DONE, OUT_OF_MEMORY, REFUSED } Status;
typedef struct {
    Status status;
    const char *failed_check;
} Outcome;

// ---- Buffers. Each is a pointer and a number of elements. An optional one is NULL when absent.

// clang-format off
typedef struct { const int64_t *tokens; int64_t length; } Tokens;
typedef struct { int64_t *data; int64_t length; } IntBuffer;
typedef struct { float *data; int64_t length; } FloatBuffer;
typedef struct { double *data; int64_t length; } DoubleBuffer;
// A buffer whose type is chosen at run time.
typedef struct { void *data; int64_t bytes; Storage storage; } Stored;

typedef struct { const FloatBuffer *data; int64_t length; } FloatBufferList;
typedef struct { const struct Matrix *data; int64_t length; } MatrixList;
typedef struct { const struct Store *data; int64_t length; } StoreList;
typedef struct { const struct Layer *data; int64_t length; } LayerList;
typedef struct { const struct Sequence *data; int64_t length; } SequenceList;
typedef struct { const struct Request *data; int64_t length; } RequestList;
typedef struct { const struct Block *data; int64_t length; } BlockList;
typedef struct { const struct Chain *data; int64_t length; } ChainList;
typedef struct { struct Candidate *data; int64_t length; } CandidateList;
typedef struct { struct BeamNode *data; int64_t length; } BeamNodeList;
typedef struct { struct Beam *data; int64_t length; } BeamList;
typedef struct { struct Extension *data; int64_t length; } ExtensionList;
typedef struct { struct Search **data; int64_t length; } SearchList;
typedef struct { struct Node *data; int64_t length; } NodeList;
typedef struct { struct CopySource **data; int64_t length; } CopySourceList;
typedef struct { const struct Anchors *data; int64_t length; } AnchorsList;
// clang-format on

// ---- The build: vectors.h and team.h.

// Whether this CPU has the build's instructions.
int64_t runs_here(void);
// The outputs in a panel of weights, and the inputs in a step of int8 weights.
int64_t panel_width(void);
int64_t group_size(void);
// How many of these threads a call would use now.
int64_t team_size(int64_t threads);

// ---- GEMM: gemm.h and packing.h.

// A weight matrix, packed as [panels, steps, PANEL] so that a GEMM reads memory sequentially. As in
// BLIS, a panel holds the weights of PANEL adjacent outputs. A step is one input, or GROUP inputs
// in int8. int4.h describes the steps of 4-bit weights.
typedef struct Matrix {
    Stored packed;
    // [outputs in whole panels] each. An output is its sum times its scale, plus its bias.
    FloatBuffer scales, biases;
    int64_t inputs, outputs;
    // Whether most inputs are likely to be zero: see sparse.h. Then int8 weights are not rotated,
    // and their bands are transposed.
    int64_t follows_relu;
} Matrix;

// [rows, inputs] -> [rows, outputs in whole panels].
Outcome linear(const Matrix *matrix, FloatBuffer inputs, int64_t rows, FloatBuffer outputs,
               int64_t threads);
// Fill a FLOAT32 or FLOAT16 matrix with [outputs, inputs] weights times `scale`. If the packed
// weights are not exact, they are incomplete too.
Outcome pack_floats(const Matrix *matrix, FloatBuffer weights, double scale, int64_t *is_exact,
                    int64_t threads);
// Fill an INT8 matrix, and its scales, with [outputs, inputs] weights.
Outcome pack_int8(const Matrix *matrix, FloatBuffer weights, int64_t threads);
// The size of a matrix's weights in 4 bits.
int64_t int4_bytes(const Matrix *matrix);
// Fill an INT4 matrix with the weights of any other kind of matrix that follows no ReLU.
Outcome round_to_int4(const Matrix *matrix, const Matrix *rounded, int64_t threads);

// ---- A stack of layers: layers.h.

// With no weight, there is no normalisation. With no bias, it is RMSNorm rather than LayerNorm.
typedef struct {
    FloatBuffer weight, bias;
    double epsilon;
} Norm;

// Self-attention, cross-attention or the feed-forward network, with its two projections.
typedef struct {
    Norm norm;
    Matrix in, out;
} Sublayer;

// In an encoder, `cross_attention` is all zeros.
typedef struct Layer {
    Sublayer self_attention, cross_attention, feed_forward;
} Layer;

typedef struct {
    LayerList layers;
    int64_t heads, head_width, pre_norm;
    Activation activation;
    double attention_scale;
    // Optional: the relative position bias, [tables, heads, 2 * reach + 1]. There is one table for
    // all layers, or one for each.
    FloatBuffer bias;
    int64_t tables, reach;
    Norm final_norm;
} Stack;

// One slot's [layers, 2, heads, capacity, head_width], as in model/native_cache.py.
typedef struct Store {
    Stored keys_values;
    int64_t capacity;
} Store;

typedef struct {
    StoreList target, source;
} Cache;

// The tokens of a pass are concatenated. This is one sequence's share, such as a request's block.
typedef struct Sequence {
    int64_t first, count, slot, cached, source_length;
} Sequence;

// The capacity that a decoder's cache needs for a source of this length.
int64_t source_capacity(int64_t length, int64_t head_width);

// Run [tokens, width] states through all layers, in place.
//
// `paths` is the tree attention mask: [tokens + 1] offsets into this same array, then each token's
// path. Without it, attention is bidirectional, nothing is cached, and source keys are not packed.
// Optional [tokens, width] `positions` are added before each layer after the first.
Outcome run_stack(const Stack *stack, const Cache *cache, SequenceList sequences, IntBuffer paths,
                  FloatBuffer positions, FloatBuffer states, int64_t threads);

// ---- The encoder-decoder: model.h.

typedef struct {
    // [vocabulary, width]: FLOAT32, or else FLOAT16 or INT8 with [vocabulary] `row_scales`.
    Stored table;
    // `positions` is optional: [max_positions, width].
    FloatBuffer row_scales, positions;
    int64_t vocabulary, width, max_positions, unpositioned_token;
    double scale;
    Norm norm;
} Embedding;

typedef struct {
    Embedding embedding;
    const Stack *stack;
} Encoder;

typedef struct {
    Embedding embedding;
    const Stack *stack;
    Matrix output;
    double output_scale;
} Decoder;

// Encode the concatenated sources into [tokens, width] `states`. With no `encoder`, the states are
// given. `key_values` has a matrix for each layer of the decoder's `stack`, which projects the
// states to the keys and values that go into the cache.
Outcome encode(const Encoder *encoder, const Stack *stack, MatrixList key_values,
               const Cache *cache, SequenceList sequences, Tokens tokens, FloatBuffer states,
               int64_t threads);

// ---- Requests and their logit rules: rules.h.

typedef struct {
    int64_t max_new_tokens, min_new_tokens, forced_first, forced_last, no_repeat_ngram_size;
    double repetition_penalty;
    // Each of `bad_words` is its length, then its tokens.
    Tokens eos, suppress, begin_suppress, forced_prefix, bad_words, penalized;
    // In nats, for each of `penalized`.
    DoubleBuffer penalties;
} Rules;

// One request's randomness, as in decoding/sampler.py: sampling.h.
typedef struct {
    // The least significant word comes first.
    uint32_t key[KEY_WORDS];
    double temperature, top_p;
    // 0 for no limit.
    int64_t top_k;
} Sampler;

typedef struct Request {
    const Rules *rules;
    // NULL unless the request is sampled.
    const Sampler *sampler;
    // The start token, then the output so far. The cache holds all but the last.
    Tokens history;
    int64_t slot, source_length, draft_limit;
    double draft_threshold;
} Request;

// ---- Verifying: round.h.

typedef struct {
    // Without a sampler, a draft token must be among the top `beta`, and within `tau` nats of the
    // best. So 1 is strict acceptance.
    int64_t beta;
    double tau;
    // With a sampler, this is the rejection test's.
    double lenience;
    // Log-probabilities are reported for the logits over this.
    double log_prob_temperature;
} Acceptance;

// A request's block of this round.
typedef struct Block {
    Tokens tokens;
    IntBuffer parents;
    const Acceptance *acceptance;
    // Optional: for each token, the optional [vocabulary] distribution that the drafter drew the
    // next token from. Those draws were seeded with the request's number of `passes`.
    FloatBufferList distributions;
    int64_t passes;
} Block;

// A request's results have an entry for each token of its accepted path, in each of the passes.
typedef struct {
    // [requests, room] each: the accepted token's row of the pass, the token after it, and that
    // token's log-probability. NO_TOKEN follows an EOS.
    IntBuffer rows, tokens;
    FloatBuffer log_probs;
    // [requests]: how many entries each request has.
    IntBuffer counts;
    int64_t room;
} Accepted;

// Verify, accept and commit. `most_passes` above 1 is for blocks with no draft: the call goes on
// until an output ends. `states` is [most_passes * tokens, width].
Outcome verify(const Decoder *decoder, const Cache *cache, RequestList requests, BlockList blocks,
               int64_t most_passes, FloatBuffer states, const Accepted *accepted, int64_t threads);

// ---- Rescoring: rescoring.h.

// Each token's log-probability after its row of [tokens, width] states, with no logit rules.
Outcome score_tokens(const Decoder *decoder, FloatBuffer states, Tokens tokens,
                     FloatBuffer log_probs, int64_t threads);

// ---- Beam search: beams.h and beam_pass.h. decoding/beam_search.py explains the terms.

// A token that may follow a node, with its score after the logit rules and before them.
typedef struct Candidate {
    int64_t token;
    double score, log_prob;
} Candidate;

// A prefix of an output. A node comes after its parent, and the root's parent is -1.
typedef struct BeamNode {
    int64_t token, parent, length;
    // Its token's, once the search has reached the node.
    double log_prob;
    // Once a pass has read it: its cache cell, its number of candidates, which of the search's
    // passes that was, and its row in that pass. Until then the cell is -1.
    int64_t cell, candidates, pass_number, row;
    // Scratch.
    int64_t mark;
} BeamNode;

typedef struct Beam {
    int64_t node;
    double score;
    // Scratch: how many of the node's candidates a step has ranked.
    int64_t ranked;
} Beam;

// A node and a token after it, with their total score.
typedef struct Extension {
    int64_t node, token;
    double score, log_prob;
} Extension;

typedef enum { STOPS_BY_ESTIMATE, STOPS_EARLY, STOPS_BY_BOUND } Stopping;

// One request's beams. The entry points update it.
typedef struct Search {
    const Rules *rules;
    int64_t slot, source_length, size, ranks_like_fairseq;
    double length_penalty;
    Stopping stopping;

    // Past `node_count`, `nodes` has room for those that a call adds.
    BeamNodeList nodes;
    // [3, size]: the beams, and scratch. [size]: the finished outputs. In both, the best come
    // first.
    BeamList beams;
    ExtensionList finished;
    int64_t node_count, beam_count, finished_count, passes;
    // [cells, size + EOS tokens]: the best next tokens of the node in each cell.
    CandidateList candidates;
    // The unscored nodes that the next pass reads beside the beams, each after its parent.
    IntBuffer guesses;

    // After a pass: the cells that were ever used, the steps that it allowed, the beams that lack
    // scores, and the longest node that every possible output begins with.
    int64_t cells, steps, unscored, agreed, has_overflowed;
} Search;

// One pass over each search's unscored beams and guesses, and then every step that has its scores.
// `states` is [those nodes, width]. A search needs room for `size` more nodes.
Outcome advance_searches(const Decoder *decoder, const Cache *cache, SearchList searches,
                         FloatBuffer states, int64_t threads);
// Run a search ahead on the scores that it has. `met` is [(steps + 1) * size, 2], and gets a step
// and a node for each of `count` unscored nodes. The search needs room for as many nodes.
Outcome predict_beams(Search *search, int64_t steps, double usual_score, IntBuffer met,
                      int64_t *count, int64_t threads);
// `nodes` is [tokens]. Its first element is a node, and each later one is filled with the node for
// that token of a draft, which is added if it is new.
Outcome add_draft(Search *search, Tokens tokens, IntBuffer parents, IntBuffer nodes,
                  int64_t threads);

// ---- Drafts: drafters/trees.h. Every request that is given to a drafter has a draft limit above
// 0.

typedef struct Node {
    int64_t token, parent;
    double path_prob;
    int64_t depth;
    // Its number among the nodes that were expanded at its depth, and its parent's. Nodes move
    // in the array, so a drafter indexes its own data by this number.
    int64_t number, parent_number;
} Node;

typedef struct {
    // [requests, room]. A request's first node is its root.
    NodeList nodes;
    // [requests]: how many nodes each request has.
    IntBuffer sizes;
    int64_t room;
} Drafts;

// ---- The copy drafter: drafters/copy.h. copy.py explains the terms.

typedef struct {
    double goes_on, stays_near, novelty;
    int64_t most_children, remembered;
    DoubleBuffer skips;
} CopyModel;

// Each draft updates `alignment` and `seen`.
typedef struct CopySource {
    Tokens tokens, distinct;
    // [tokens] each. A token's kind is its index in `distinct`.
    IntBuffer kinds;
    DoubleBuffer jumps, alignment;
    int64_t seen;
} CopySource;

Outcome draft_copies(const CopyModel *model, CopySourceList sources, RequestList requests,
                     const Drafts *drafts, int64_t threads);

// ---- The self drafter: drafters/shortlist.h and self_drafter.h.

// Estimates an output layer's logits from the signs of its weights.
typedef struct {
    IntBuffer signs;
    // [outputs in whole panels], and [inputs].
    FloatBuffer scales, spreads;
    // How many groups of tokens are on a shortlist.
    int64_t fewest_groups, most_groups;
} Screen;

// The length of the `signs` for this output layer.
int64_t signs_length(const Matrix *output);
// Fill a screen's buffers.
Outcome build_screen(const Matrix *output, const Screen *screen, int64_t threads);

typedef struct {
    // Its stack is the rounded one, and its output layer is the verifier's.
    Decoder decoder;
    Screen screen;
    // self_drafter.py explains these.
    double rounding_noise, sampled_acceptance, sampled_margin;
} SelfModel;

// How to draft for one request.
typedef struct Chain {
    // The path probability below which the chain stops.
    double worth_going_on;
    // Optional, for a sampled request: [draft limit, vocabulary]. Then tokens are drawn for the
    // rejection test, as in a `Block`, and this gets the distributions that they came from.
    FloatBuffer distributions;
    int64_t passes;
} Chain;

// `cache` is the verifier's.
Outcome draft_self(const SelfModel *model, const Cache *cache, ChainList chains,
                   RequestList requests, const Drafts *drafts, int64_t threads);

// ---- The independent drafter: drafters/independent/drafter.h.

typedef struct {
    Decoder decoder;
    // Optional: [block_size, width], and the soft copy's queries, [max_positions, width].
    FloatBuffer distances, copy_queries;
    int64_t mask_token, block_size;
    // Optional: [width], the first position's anchor. With it, every position reads its anchor.
    FloatBuffer start;
} Independent;

// For each request, `attended` has a source that fills its capacity, and `copied` has the soft
// copy's keys and values, [2, capacity, width]. `branches` says whether each draft is a tree or a
// chain. Each request must have room for a mask.
Outcome draft_independent(const Independent *model, StoreList attended, FloatBufferList copied,
                          IntBuffer branches, RequestList requests, const Drafts *drafts,
                          int64_t threads);

// ---- The attached drafter: drafters/attached/source.h and drafter.h.

// Standardises each of the verifier's features, and projects them.
typedef struct {
    FloatBuffer mean, deviation;
    Matrix linear;
} Standardizing;

typedef struct {
    // The verifier's.
    Embedding embedding;
    const Stack *stack;
    MatrixList key_values;
    // The frequent tokens' ids in ascending order, their biases, and the embeddings of the depths.
    IntBuffer frequent;
    FloatBuffer frequent_biases, places;
    // [width / 2]: the rates of the position signal's sines and cosines.
    FloatBuffer rates;
    // Optional: [bigram_count, width].
    FloatBuffer bigrams;
    int64_t bigram_count, block_size, ranks, width;
    Standardizing encoder_input, decoder_input, token_input, token_output;
    Matrix shortlist, gloss_input, key, recent_input, query, coverage_weights, read, rank_weights,
        vocabulary;
    Norm source_norm, pointer_norm, final_norm;
    Sublayer feed_forward;
} Attached;

// What the drafter has of a request. An anchor is an output token with the verifier's state that
// chose it. The start token has no state.
typedef struct Anchors {
    // As `read_source` filled it for this request's source. Only its length is checked.
    IntBuffer memory;
    // How many anchors are in the cache, and the states of the rest: [new anchors, verifier width].
    int64_t cached;
    FloatBuffer states;
    // How many tokens the coverage has taken in. With 0, it starts anew.
    int64_t covered;
} Anchors;

// The length of the `memory` that a source of this length needs.
int64_t memory_length(const Attached *model, int64_t length);
// Store a source's keys and values in a slot of the drafter's cache, and its copy candidates in
// `memory`. `encoded` has the verifier's encoder states, [tokens, verifier width].
Outcome read_source(const Attached *model, const Cache *cache, int64_t slot, Tokens tokens,
                    FloatBuffer encoded, IntBuffer memory, int64_t threads);
// Each request's new anchors are added to its slot of the drafter's cache.
Outcome draft_attached(const Attached *model, const Cache *cache, AnchorsList anchors,
                       RequestList requests, const Drafts *drafts, int64_t threads);

#pragma GCC visibility pop
