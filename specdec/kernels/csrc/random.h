// The random streams of decoding/sampler.py, which are those of NumPy's `default_rng`. Starting one
// in NumPy takes longer than a whole draw takes here.
#pragma once
#include <math.h>

#include "vectors.h"

// PCG64 (O'Neill 2014): a 128-bit linear congruential generator, whose output is permuted.
typedef struct {
    __uint128_t state, increment;
} Stream;

INLINE __uint128_t wide(uint64_t high, uint64_t low) { return (__uint128_t)high << 64 | low; }

INLINE uint64_t next_bits(Stream *stream) {
    stream->state *= wide(0x2360ed051fc65da4, 0x4385df649fccf645);
    stream->state += stream->increment;
    uint64_t folded = stream->state >> 64 ^ stream->state, turn = stream->state >> 122;
    return folded >> turn | folded << (-turn & 63);
}

INLINE double next_uniform(Stream *stream) { return (next_bits(stream) >> 11) * 0x1p-53; }

// A multiplicative hash whose key changes with every word.
typedef struct {
    uint32_t key, growth;
} Hasher;

INLINE uint32_t hashed(Hasher *hasher, uint32_t word) {
    word ^= hasher->key;
    word *= hasher->key *= hasher->growth;
    return word ^ word >> 16;
}

INLINE void stir_in(uint32_t *pooled, uint32_t word) {
    uint32_t mixed = 0xca01f9dd * *pooled - 0x4973f715 * word;
    *pooled = mixed ^ mixed >> 16;
}

// `SeedSequence` hashes the seed's words into a pool, and the pool into the generator's state.
static Stream seeded_stream(const uint32_t *words, int count) {
    enum { POOL = 4 };
    uint32_t pool[POOL];
    Hasher in = {0x43b0d7e5, 0x931e8875}, out = {0x8b51f9dd, 0x58f38ded};
    for (int i = 0; i < POOL; i++) pool[i] = hashed(&in, i < count ? words[i] : 0);
    for (int from = 0; from < MAX(count, POOL); from++)
        for (int to = 0; to < POOL; to++)
            if (to != from) stir_in(&pool[to], hashed(&in, from < POOL ? pool[from] : words[from]));
    uint64_t parts[4] = {0};
    for (int i = 0; i < 8; i++)
        parts[i / 2] |= (uint64_t)hashed(&out, pool[i % POOL]) << i % 2 * 32;
    Stream stream = {.increment = wide(parts[2], parts[3]) << 1 | 1};
    stream.state = stream.increment + wide(parts[0], parts[1]);
    next_bits(&stream);
    return stream;
}

// The ziggurat of Marsaglia and Tsang (2000) covers e^-x with layers of equal area. Layer 0 is the
// base, with the tail, and the others count from the top.
enum { LAYERS = 256 };
#define TAIL_START 7.69711747013104972

// A layer's points that lie left of `inner` are all under the curve.
static struct {
    double width, inner, bottom;
} ziggurat[LAYERS];

__attribute__((constructor)) static void build_ziggurat(void) {
    double width = TAIL_START, area = (TAIL_START + 1) * exp(-TAIL_START);
    ziggurat[0].width = TAIL_START + 1, ziggurat[0].inner = TAIL_START;
    for (int layer = LAYERS - 1; layer; layer--) {
        ziggurat[layer].width = width, ziggurat[layer].bottom = exp(-width);
        ziggurat[layer].inner = width = layer > 1 ? -log(exp(-width) + area / width) : 0;
    }
}

static double next_exponential(Stream *stream) {
    while (1) {
        uint64_t bits = next_bits(stream), layer = bits >> 3 & (LAYERS - 1);
        double x = (bits >> 11) * 0x1p-53 * ziggurat[layer].width;
        if (x < ziggurat[layer].inner) return x;
        if (!layer) return TAIL_START - log1p(-next_uniform(stream));
        double bottom = ziggurat[layer].bottom, top = layer > 1 ? ziggurat[layer - 1].bottom : 1;
        if (bottom + (top - bottom) * next_uniform(stream) < exp(-x)) return x;
    }
}
