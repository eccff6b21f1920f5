// A spinning barrier for the threads of one call.
#pragma once
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "vectors.h"

// OpenMP's own barrier sleeps when a process has more OpenMP threads than cores, as it does when
// one thread loads a model and another decodes. A pass has hundreds of barriers, so that is slow.
typedef struct {
    _Alignas(64) atomic_int_fast64_t arrivals;
} Barrier;

#define SPINS_BEFORE_YIELDING 256

static void barrier_wait(Barrier *barrier) {
    int64_t threads = omp_get_num_threads();
    int64_t all_arrived = ROUND_UP(atomic_fetch_add(&barrier->arrivals, 1) + 1, threads);
    for (int64_t spins = 0; atomic_load(&barrier->arrivals) < all_arrived; spins++) {
        if (spins < SPINS_BEFORE_YIELDING) _mm_pause();
        else sched_yield();
    }
}
