// Run one function on several threads: OpenMP's, which PyTorch has too, or else POSIX threads.
#pragma once
#ifdef _OPENMP
#include <omp.h>
#else
#include <pthread.h>
#endif
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vectors.h"

// It has a cache line to itself.
typedef struct {
    _Alignas(64) atomic_int_fast64_t value;
} Counter;

static _Thread_local struct {
    int64_t thread, threads;
    // The arrivals at the barrier, and for each thread the next task of its share.
    Counter *arrivals, *next_tasks;
    atomic_int *lacks_memory;
    // Weights that this thread reads soon. It prefetches them while it waits at a barrier.
    const char *wanted, *wanted_end;
} team;

// This thread's share of the indices below `count`. Thread 0 gets the first.
#define SHARE_START(count, thread) (((count) * (thread) + team.threads - 1) / team.threads)
#define FOR_SHARE(index, count)                             \
    for (int64_t index = SHARE_START(count, team.thread),   \
                 end = SHARE_START(count, team.thread + 1); \
         index < end; index++)

#define SPINS_BEFORE_YIELDING 256
#define BYTES_BETWEEN_LOOKS 512

// OpenMP's own barrier sleeps when a process has more OpenMP threads than cores, as it does when
// one thread loads a model and another decodes. A pass has hundreds of barriers, so this one spins.
static void barrier(void) {
    if (team.threads == 1) return;
    int64_t all_arrived = ROUND_UP(atomic_fetch_add(&team.arrivals->value, 1) + 1, team.threads);
    for (int64_t spins = 0; atomic_load(&team.arrivals->value) < all_arrived;) {
        if (team.wanted < team.wanted_end)
            prefetch(team.wanted, BYTES_BETWEEN_LOOKS), team.wanted += BYTES_BETWEEN_LOOKS;
        else if (spins++ < SPINS_BEFORE_YIELDING) spin();
        else sched_yield();
    }
}

static int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

// What the threads of one call share.
typedef struct {
    Counter arrivals, *next_tasks;
    void (*job)(void *);
    void *arguments;
    _Atomic int64_t started, threads, cpu_time;
    atomic_int lacks_memory;
} Call;

static void take_part(Call *call, int64_t thread, int64_t threads) {
    int64_t began = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    team.thread = thread, team.threads = threads;
    team.arrivals = &call->arrivals, team.next_tasks = call->next_tasks;
    team.lacks_memory = &call->lacks_memory;
    call->job(call->arguments);
    team.wanted = team.wanted_end = NULL;
    barrier();
    call->cpu_time += nanoseconds(CLOCK_THREAD_CPUTIME_ID) - began;
}

#ifdef _OPENMP
static void run_call(Call *call, int64_t threads) {
#pragma omp parallel num_threads(threads)
    take_part(call, omp_get_thread_num(), omp_get_num_threads());
}
#else
static void *helper(void *shared) {
    Call *call = shared;
    while (!call->threads) sched_yield();  // until it is known how many could be started
    take_part(call, ++call->started, call->threads);
    return NULL;
}

// A call is a whole pass, so starting its threads is a small part of it.
static void run_call(Call *call, int64_t threads) {
    pthread_t helpers[threads];
    int64_t count = 0;
    while (count < threads - 1 && !pthread_create(&helpers[count], NULL, helper, call)) count++;
    call->threads = count + 1;
    take_part(call, 0, count + 1);
    while (count) pthread_join(helpers[--count], NULL);
}
#endif

typedef struct {
    int64_t cpu_time, lacks_memory;
} Run;

// Run `job(arguments)` on at most this many threads.
static Run run_on_threads(void (*job)(void *), void *arguments, int64_t threads) {
    Counter next_tasks[threads];
    Call call = {.next_tasks = next_tasks, .job = job, .arguments = arguments};
    run_call(&call, threads);
    return (Run){call.cpu_time, call.lacks_memory};
}
