// From scores to a distribution, draws from it, and the rejection test. This mirrors
// decoding/sampler.py, and `Sampling` in decoding/acceptance.py. A draw's bucket is a chunk.
#pragma once
#include "logits.h"
#include "random.h"

// A token that is this many nats below the best, after the temperature, is never drawn.
#define NEGLIGIBLE 60

typedef enum { DRAFTING, VERIFYING } Purpose;

static Outcome check_sampler(const Sampler *sampler) {
    REQUIRE(sampler->temperature > 0 && sampler->top_k >= 0 && sampler->top_p >= 0);
    return SUCCESS;
}

// Only a stream for drafting depends on `passes`.
static Stream stream_at(const Sampler *sampler, Purpose purpose, int64_t position, int64_t passes) {
    uint32_t words[KEY_WORDS + 3];
    int count = KEY_WORDS;
    memcpy(words, sampler->key, sizeof(sampler->key));
    while (count > 1 && !words[count - 1]) count--;  // NumPy drops a number's leading zeros
    words[count++] = purpose, words[count++] = position;
    if (purpose == DRAFTING) words[count++] = passes;
    return seeded_stream(words, count);
}

// A distribution that need not sum to 1, with each chunk's sum and maximum. The values of a chunk
// whose sum is 0 may be stale.
typedef struct {
    float *values, *sums, *maxima;
    int64_t chunks;
} Weights;

// The floats of scratch that one `Weights` takes.
INLINE int64_t weights_scratch(int64_t chunks) { return chunks * (CHUNK + 2); }

INLINE Weights weights_in(float *scratch, int64_t chunks) {
    return (Weights){scratch, scratch + chunks * CHUNK, scratch + chunks * (CHUNK + 1), chunks};
}

INLINE Floats *chunk_of(float *values, int64_t chunk) { return (Floats *)(values + chunk * CHUNK); }
#define EACH_VECTOR(i) for (int i = 0; i < CHUNK / LANES; i++)

INLINE float weight_of(Weights weights, int64_t token) {
    return weights.sums[token / CHUNK] > 0 ? weights.values[token] : 0;
}

static float total_of(Weights weights) {
    double total = 0;
    for (int64_t chunk = 0; chunk < weights.chunks; chunk++) total += weights.sums[chunk];
    return total;
}

// The highest cutoff such that the values at or above it have the `wanted` count or, `by_sum`, the
// wanted sum. It is `low` if they fall short even there. This bisects and does not sort, and most
// of its steps read only a few chunks.
static float cutoff_for(Scores row, int by_sum, float wanted, float low) {
    for (float high = row.maxima[best_chunk(&row)]; low < high;) {
        float middle = low / 2 + high / 2 > low ? low / 2 + high / 2 : high;
        Floats least_above = broadcast(high), most_below = broadcast(-INFINITY);
        double measure = 0;
        for (int64_t chunk = 0; chunk < row.chunks; chunk++) {
            if (row.maxima[chunk] < middle) {
                most_below = greater(broadcast(row.maxima[chunk]), most_below);
                continue;
            }
            Floats sums = {0};
            EACH_VECTOR(i) {
                Floats values = chunk_of(row.values, chunk)[i];
                Ints is_above = values >= middle;
                sums += where(is_above, by_sum ? values : broadcast(1), broadcast(0));
                least_above = lesser(where(is_above, values, least_above), least_above);
                most_below = greater(where(is_above, most_below, values), most_below);
            }
            measure += sum_of_lanes(sums);
        }
        if ((float)measure >= wanted) low = -max_of_lanes(-least_above);
        else high = max_of_lanes(most_below);
    }
    return low;
}

// Take the weights below `least` to 0, and sum what is left.
static void drop_below(Weights weights, float least) {
    for (int64_t chunk = 0; chunk < weights.chunks; chunk++) {
        Floats sums = {0}, *values = chunk_of(weights.values, chunk);
        if (weights.maxima[chunk] >= least)
            EACH_VECTOR(i) sums += values[i] = where(values[i] >= least, values[i], broadcast(0));
        weights.sums[chunk] = sum_of_lanes(sums);
    }
}

// Temperature, top-k, then top-p. Tokens that tie with the last one kept are kept too.
static Weights distribution(const Sampler *sampler, Scores scores, float *scratch) {
    Weights weights = weights_in(scratch, scores.chunks);
    float temperature = sampler->temperature, top = scores.maxima[best_chunk(&scores)];
    float least = MAX(top - NEGLIGIBLE * temperature, -FLT_MAX), inverse = 1 / temperature;
    if (sampler->top_k) least = cutoff_for(scores, 0, sampler->top_k, least);
    for (int64_t chunk = 0; chunk < scores.chunks; chunk++) {
        Floats sums = {0}, tops = {0};
        if (scores.maxima[chunk] >= least)
            EACH_VECTOR(i) {
                Floats own = chunk_of(scores.values, chunk)[i];
                own = where(own >= least, exponentials((own - top) * inverse), broadcast(0));
                chunk_of(weights.values, chunk)[i] = own;
                sums += own, tops = greater(own, tops);
            }
        weights.sums[chunk] = sum_of_lanes(sums), weights.maxima[chunk] = max_of_lanes(tops);
    }
    if (sampler->top_p < 1) {
        Scores row = {weights.values, weights.maxima, weights.chunks};
        drop_below(weights, cutoff_for(row, 1, sampler->top_p * total_of(weights), FLT_MIN));
    }
    return weights;
}

// The winner of a race, its nearest rival, and the rival's result over the winner's.
typedef struct {
    int64_t winner, rival;
    float closeness;
} Race;

// The largest weight times its luck wins. If no weight is above 0, index 0 does.
static Race race(const float *weights, const float *luck, int64_t count) {
    Race race = {0};
    float best = 0, second = 0;
    for (int64_t i = 0; i < count; i++) {
        float result = weights[i] * luck[i];
        if (!(result > second)) continue;
        if (result > best) second = best, race.rival = race.winner, best = result, race.winner = i;
        else second = result, race.rival = i;
    }
    race.closeness = second > 0 ? second / best : 0;
    return race;
}

// The luck of each place in a chunk, and then of each chunk: [CHUNK + chunks].
static void draw_luck(Stream *stream, int64_t chunks, float *luck) {
    for (int64_t i = 0; i < CHUNK + chunks; i++) luck[i] = 1 / next_exponential(stream);
}

// A race among the chunks, and then one among the tokens of the winner. The rival is from the
// closer of the two races.
static Race draw(Weights weights, Stream *stream) {
    float luck[CHUNK + weights.chunks];
    draw_luck(stream, weights.chunks, luck);
    Race chunks = race(weights.sums, luck + CHUNK, weights.chunks);
    if (!(weights.sums[chunks.winner] > 0)) return chunks;
    Race tokens = race(weights.values + chunks.winner * CHUNK, luck, CHUNK);
    tokens.winner += chunks.winner * CHUNK, tokens.rival += chunks.winner * CHUNK;
    if (chunks.closeness <= tokens.closeness) return tokens;
    int64_t first = chunks.rival * CHUNK;
    return (Race){tokens.winner, first + race(weights.values + first, luck, CHUNK).winner,
                  chunks.closeness};
}

// A drafter's distribution: the [size] `stated` one, or if that is NULL, all on one token.
static Weights drafted_from(const float *stated, int64_t token, int64_t size, float *scratch) {
    Weights q = weights_in(scratch, ROUND_UP(size, CHUNK) / CHUNK);
    memset(q.values, 0, q.chunks * CHUNK * sizeof(float));
    if (stated) memcpy(q.values, stated, size * sizeof(float));
    else q.values[token] = 1;
    for (int64_t chunk = 0; chunk < q.chunks; chunk++) {
        Floats sums = {0}, *values = chunk_of(q.values, chunk);
        EACH_VECTOR(i) sums += values[i] = greater(broadcast(0), values[i]);
        q.sums[chunk] = sum_of_lanes(sums);
    }
    return q;
}

// max(0, p - scale * q) in place of q, or p where rounding leaves nothing of that.
static Weights residual(Weights p, Weights q, float scale) {
    for (int64_t chunk = 0; chunk < p.chunks; chunk++) {
        Floats sums = {0}, *own = chunk_of(p.values, chunk), *left = chunk_of(q.values, chunk);
        if (p.sums[chunk] > 0)
            EACH_VECTOR(i) sums += left[i] = greater(own[i] - scale * left[i], broadcast(0));
        q.sums[chunk] = sum_of_lanes(sums);
    }
    return total_of(q) > 0 ? q : p;
}

// The verifier's draw at a position, if no rejection test comes first.
static Race verifiers_draw(const Sampler *sampler, Weights weights, int64_t position) {
    Stream stream = stream_at(sampler, VERIFYING, position, 0);
    next_uniform(&stream);  // the first number is for the rejection test
    return draw(weights, &stream);
}

// Repeat the drafter's draw from q. That token stays with probability min(1, p / (lenience * q)),
// or else one is drawn from the residual.
static int64_t rejection_test(const Sampler *sampler, Weights p, Weights q, float lenience,
                              int64_t position, int64_t passes) {
    float q_total = total_of(q), scale = lenience * total_of(p) / q_total;
    if (!(q_total > 0 && isfinite(q_total))) return verifiers_draw(sampler, p, position).winner;
    Stream drafting = stream_at(sampler, DRAFTING, position, passes);
    Stream verifying = stream_at(sampler, VERIFYING, position, 0);
    int64_t token = draw(q, &drafting).winner;
    if (next_uniform(&verifying) * scale * q.values[token] < weight_of(p, token)) return token;
    return draw(residual(p, q, scale), &verifying).winner;
}
