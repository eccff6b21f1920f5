// How the threads of one call wait for each other.
#pragma once
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "vectors.h"

// OpenMP's own barrier sleeps once a process has more team members than cores, as it does when one
// thread loads a model and another decodes. A pass has hundreds of barriers, too many to sleep at.
typedef struct {
    _Alignas(64) atomic_int_fast64_t arrivals;
} Team;

#define SPINS_BEFORE_YIELDING 256

static void wait_for(Team *team) {
    int64_t threads = omp_get_num_threads();
    int64_t all_here = ROUND_UP(atomic_fetch_add(&team->arrivals, 1) + 1, threads);
    for (int64_t spins = 0; atomic_load(&team->arrivals) < all_here; spins++) {
        if (spins < SPINS_BEFORE_YIELDING) _mm_pause();
        else sched_yield();
    }
}
