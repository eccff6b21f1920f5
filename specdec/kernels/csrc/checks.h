// How an entry point checks its arguments. Each struct's checks lie beside the code that reads it.
#pragma once
#include "boundary.h"

#define SUCCESS ((Outcome){DONE})

// Each of these two leaves the function that it is in if the check fails.
#define REQUIRE(condition)                                       \
    do {                                                         \
        if (!(condition)) return (Outcome){REFUSED, #condition}; \
    } while (0)
#define TRY(check)                                  \
    do {                                            \
        Outcome outcome = check;                    \
        if (outcome.status != DONE) return outcome; \
    } while (0)

#define ABSENT_OR_HOLDS(buffer, count) (!(buffer).data || (buffer).length >= (count))

static int is_index(int64_t index, int64_t size) { return 0 <= index && index < size; }

static int are_indices(const int64_t *indices, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++)
        if (!is_index(indices[i], size)) return 0;
    return 1;
}

static int are_in_vocabulary(Tokens list, int64_t vocabulary) {
    return are_indices(list.tokens, list.length, vocabulary);
}
