// The log-probabilities of given tokens. decoding/rescoring.py calls it.
#pragma once
#include "model.h"

// Each block of this many rows reads the output layer, and its logits stay in the CPU's cache.
#define RESCORED_AT_ONCE 96

typedef struct {
    const Decoder *decoder;
    StridedView states;
    const int64_t *tokens;
    float *log_probs;
    Logits logits;
} RescoringJob;

static void rescoring_job(void *arguments) {
    const RescoringJob *job = arguments;
    for (int64_t first = 0; first < job->states.count; first += RESCORED_AT_ONCE) {
        StridedView own = some_rows(job->states, first, RESCORED_AT_ONCE);
        compute_logits(&job->logits, own, job->decoder->output_scale);
        FOR_SHARE(row, own.count) {
            Scores scores = scores_of(&job->logits, row);
            job->log_probs[first + row] = scores.values[job->tokens[first + row]] - scores.log_sum;
        }
    }
}

Outcome score_tokens(const Decoder *decoder, FloatBuffer states, Tokens tokens,
                     FloatBuffer log_probs, int64_t threads) {
    int64_t width = decoder->embedding.width;
    TRY(check_decoder(decoder));
    REQUIRE(are_in_vocabulary(tokens, decoder->embedding.vocabulary));
    REQUIRE(states.length >= tokens.length * width && log_probs.length >= tokens.length);
    Arena *arena = open_arena();
    RescoringJob job = {decoder,
                        {states.data, width, tokens.length},
                        tokens.tokens,
                        log_probs.data,
                        take_logits(arena, &decoder->output, MIN(tokens.length, RESCORED_AT_ONCE))};
    return run_on_team(arena, rescoring_job, &job, threads);
}
