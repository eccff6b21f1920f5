// The attached drafter's head. It mirrors `AttachedModel.head` and model/pointer.py.
#pragma once
#include "kernels/csrc/layers.h"

enum { NO_TOKEN = -1, RECENT = 2, TRACKS = 4, BEFORE = 3, NEARBY = 5 };

// What one source offers. The arrays are those of `Offers` and `Choices`.
typedef struct {
    const int64_t *tokens, *columns, *choices;
    const float *strengths, *scores, *vectors, *keys, *values;
    int64_t length, ranks;
} Offers;

typedef struct {
    // The verifier's table, in float32 or int8, and what standardises its rows.
    const void *embedding;
    const float *mean, *deviation;
    int64_t embedding_is_int8;
    Matrix token_input, recent_input, query, trail_weights, read, rank_weights, vocabulary;
    Norm pointer_norm, final_norm;
    Sublayer feed_forward;
} DraftHead;

// The end of a branch of a draft.
typedef struct {
    const Offers *offers;
    // The layers' output for its place.
    const float *ahead;
    // [TRACKS, length]: the trail so far, and where to put the one that follows `recent[0]`.
    // They are one if it has been followed already.
    float *old_trail, *trail;
    int64_t recent[RECENT];
} Tip;

// `to` may be `from`.
EXPORT int64_t follow(const Offers *offers, const float *from, int64_t token, float *to) {
    static const float fading[] = {0, 0.6f, 1};
    int64_t length = offers->length;
    float total = 0, *hits = to, *runs = to + (TRACKS - 1) * length;
    for (int64_t place = length - 1; place >= 0; place--) {
        const int64_t *offered = offers->tokens + place * offers->ranks;
        const float *strengths = offers->strengths + place * offers->ranks;
        float hit = 0, run = place ? from[(TRACKS - 1) * length + place - 1] : 0;
        for (int64_t rank = 0; rank < offers->ranks; rank++)
            if (offered[rank] == token) hit = MAX(hit, strengths[rank]);
        total += hits[place] = hit;
        runs[place] = offered[0] == token ? strengths[0] * (0.5f + 0.75f * run) : 0;
    }
    float share = 1 / sqrtf(MAX(total, 1));
    for (int64_t place = 0; place < length; place++) {
        hits[place] *= share;
        for (int track = 1; track < TRACKS - 1; track++)
            to[track * length + place] =
                MAX(from[track * length + place] * fading[track], hits[place]);
    }
    return 1;
}

// A few tips' rows in each of these buffers, `stride` floats apart.
typedef struct {
    int64_t count, stride;
    float *states, *in, *out, *more, *pointed;
    Word *staged;
} Desk;

#define EACH_TIP for (int64_t tip = 0, at = 0; tip < desk->count; tip++, at += desk->stride)

static void project(const Desk *desk, const Matrix *matrix, const float *from, float *to) {
    EACH_TIP stage(matrix, from + at, desk->staged, tip);
    int64_t panels = ROUND_UP(matrix->outputs, PANEL) / PANEL;
    multiply_panels(matrix, desk->staged, desk->count, to, desk->stride, 0, panels);
}

static void standardize(const DraftHead *head, int64_t token, float *to) {
    int64_t width = head->token_input.inputs;
    memset(to, 0, width * sizeof(float));
    if (token == NO_TOKEN) return;
    if (head->embedding_is_int8)
        for (int64_t i = 0; i < width; i++)
            to[i] = ((const int8_t *)head->embedding)[token * width + i];
    else memcpy(to, (const float *)head->embedding + token * width, width * sizeof(float));
    float scale = center(to, to, width, 1, 1e-5f);
    for (int64_t i = 0; i < width; i++)
        to[i] = (to[i] * scale - head->mean[i]) / head->deviation[i];
}

// Each position's log-probability, and what is read there, which takes the query's place.
static void point(const Tip *tip, float *query, int64_t key_width, float *trail_weights,
                  int64_t width, float *pointed) {
    const Offers *offers = tip->offers;
    int64_t length = offers->length;
    for (int64_t place = 0; place < length; place++)
        pointed[place] = dot(query, offers->keys + place * key_width, key_width) / sqrtf(key_width);
    for (int index = 0; index < TRACKS * NEARBY; index++) {
        int64_t shift = index % NEARBY - BEFORE, first = MAX(-shift, 0),
                last = MIN(length, length - shift);
        const float *track = tip->trail + index / NEARBY * length;
        add_scaled(pointed + first, track + first + shift, 3 * trail_weights[index], last - first);
    }
    float *shares = memcpy(trail_weights, pointed, length * sizeof(float)),
          total = softmax(shares, length);
    memset(query, 0, width * sizeof(float));
    for (int64_t place = 0; place < length; place++) {
        add_scaled(query, offers->values + place * width, shares[place], width);
        pointed[place] -= total;
    }
}

// `logits` holds the frequent tokens'. The result is each choice's probability.
static void share_out(const Offers *offers, const float *state, int64_t width, const float *pointed,
                      const float *by_rank, float *logits, int64_t frequent, float *spare) {
    int64_t ranks = offers->ranks, count = offers->length * ranks;
    for (int64_t offer = 0; offer < count; offer++) {
        float by_place = pointed[offer / ranks] + by_rank[offer % ranks];
        by_place += by_rank[ranks + offer % ranks] * offers->scores[offer];
        logits[frequent + offer] = by_place + dot(state, offers->vectors + offer * width, width);
    }
    softmax(logits, frequent + count);
    memcpy(spare, logits + frequent, count * sizeof(float));
    memset(logits + frequent, 0, offers->length * sizeof(float));
    for (int64_t offer = 0; offer < count; offer++) logits[offers->columns[offer]] += spare[offer];
}

static void keep_likeliest(const float *shares, const int64_t *choices, int64_t size,
                           int64_t wanted, int64_t *tokens, float *probabilities) {
    for (int64_t column = 0; column < size; column++) {
        if (!(shares[column] > probabilities[wanted - 1])) continue;
        int64_t rank = wanted - 1;
        for (; rank && shares[column] > probabilities[rank - 1]; rank--)
            probabilities[rank] = probabilities[rank - 1], tokens[rank] = tokens[rank - 1];
        probabilities[rank] = shares[column], tokens[rank] = choices[column];
    }
}

static void run_head(const DraftHead *head, const Desk *desk, const Tip *tips) {
    int64_t width = head->read.outputs;
    float *states = desk->states, *in = desk->in, *out = desk->out, *more = desk->more;
    for (int recent = 0; recent < RECENT; recent++) {
        EACH_TIP standardize(head, tips[tip].recent[recent], in + at);
        project(desk, &head->token_input, in, more + recent * width);
    }
    project(desk, &head->recent_input, more, states);
    EACH_TIP {
        const Tip *own = &tips[tip];
        if (own->trail != own->old_trail)
            follow(own->offers, own->old_trail, own->recent[0], own->trail);
        add_scaled(states + at, own->ahead, 1, width);
        normalize(&head->pointer_norm, states + at, out + at, width);
    }
    project(desk, &head->query, out, in);
    project(desk, &head->trail_weights, out, more);
    EACH_TIP point(&tips[tip], in + at, head->query.outputs, more + at, width, desk->pointed + at);
    project(desk, &head->read, in, out);
    EACH_TIP {
        add_scaled(states + at, out + at, 1, width);
        normalize(&head->feed_forward.norm, states + at, in + at, width);
    }
    project(desk, &head->feed_forward.in, in, more);
    EACH_TIP activate(RELU, more + at, head->feed_forward.in.outputs);
    project(desk, &head->feed_forward.out, more, out);
    EACH_TIP {
        add_scaled(states + at, out + at, 1, width);
        normalize(&head->final_norm, states + at, states + at, width);
    }
    project(desk, &head->rank_weights, states, in);
    project(desk, &head->vocabulary, states, out);
    EACH_TIP share_out(tips[tip].offers, states + at, width, desk->pointed + at, in + at, out + at,
                       head->vocabulary.outputs, more + at);
}

// Each tip's `wanted` likeliest next tokens and their probabilities, which start as zeros.
// `widest` is the most inputs or outputs of any of the head's matrices.
EXPORT int64_t guess(const DraftHead *head, int64_t widest, const Tip *tips, int64_t count,
                     int64_t wanted, int64_t *tokens, float *probabilities, int64_t threads) {
    int64_t most_offers = 0, frequent = head->vocabulary.outputs;
    for (const Tip *tip = tips; tip < tips + count; tip++)
        most_offers = MAX(most_offers, tip->offers->length * tip->offers->ranks);
    int64_t stride = ROUND_UP(widest + most_offers, 32) + 48, size = TILE_ROWS * stride;
    int64_t at_once = MIN(ROUND_UP(count, threads) / threads, TILE_ROWS);
    float *buffers = allocate(threads * 6 * size);
    if (!buffers) return 0;
#pragma omp parallel for num_threads(threads) if (count > 1)
    for (int64_t first = 0; first < count; first += at_once) {
        float *own = buffers + omp_get_thread_num() * 6 * size;
        Desk desk = {MIN(at_once, count - first), stride, own, own + size, own + 2 * size,
                     own + 3 * size, own + 4 * size, (Word *)own + 5 * size};
        run_head(head, &desk, tips + first);
        for (int64_t tip = first; tip < first + desk.count; tip++) {
            const Offers *offers = tips[tip].offers;
            keep_likeliest(desk.out + (tip - first) * stride, offers->choices,
                           frequent + offers->length, wanted, tokens + tip * wanted,
                           probabilities + tip * wanted);
        }
    }
    free(buffers);
    return 1;
}
