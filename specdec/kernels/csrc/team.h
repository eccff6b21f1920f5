// The threads and the memory of one call from Python.
//
// An entry point checks its arguments, opens an arena, takes its buffers from it, and calls
// `run_on_team`. Every thread then runs the same function, and does its own share of each loop.
#pragma once
#include <stdlib.h>

#include "threads.h"

// A buffer has spare room, which would hide an overflow from AddressSanitizer unless it is marked.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(first, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(first, bytes)
#endif

#define MOST_BUFFERS 40
// Larger buffers are freed after the call. A full batch's drafts need up to about this for
// their logits.
#define LARGEST_KEPT_BUFFER (40 << 20)

// Buffers that outlive the call: fresh pages would take longer to fault in than a small pass takes.
typedef struct {
    void *buffers[MOST_BUFFERS];
    int64_t sizes[MOST_BUFFERS], taken, has_failed;
} Arena;

static _Atomic(Arena *) idle_arena;

// NULL if there is no memory, which `take` and `run_on_team` pass on.
static Arena *open_arena(void) {
    Arena *arena = atomic_exchange(&idle_arena, NULL);
    return arena ? arena : calloc(1, sizeof(Arena));
}

static void *take(Arena *arena, int64_t bytes) {
    if (!arena) return NULL;
    int64_t index = arena->taken++, size = ROUND_UP(bytes + bytes / 8 + 1, 64);
    if (arena->sizes[index] <= bytes) {
        free(arena->buffers[index]);
        arena->buffers[index] = aligned_alloc(64, size);
        arena->sizes[index] = arena->buffers[index] ? size : 0;
        arena->has_failed |= !arena->buffers[index];
    }
    if (!arena->buffers[index]) return NULL;
    ASAN_POISON_MEMORY_REGION(arena->buffers[index], arena->sizes[index]);
    ASAN_UNPOISON_MEMORY_REGION(arena->buffers[index], bytes);
    return arena->buffers[index];
}

#define TAKE(arena, type, count) ((type *)take(arena, (count) * (int64_t)sizeof(type)))

static void free_buffers_over(Arena *arena, int64_t size) {
    for (int index = 0; index < MOST_BUFFERS; index++) {
        if (arena->sizes[index] <= size) continue;
        free(arena->buffers[index]);
        arena->buffers[index] = NULL, arena->sizes[index] = 0;
    }
}

static void close_arena(Arena *arena) {
    free_buffers_over(arena, LARGEST_KEPT_BUFFER);
    arena->taken = arena->has_failed = 0;
    if (!(arena = atomic_exchange(&idle_arena, arena))) return;
    // Another thread's call had left its arena there, and only one is kept.
    free_buffers_over(arena, 0);
    free(arena);
}

// Memory for one thread, which frees it. After NULL the thread must still come to every barrier,
// and the call ends as OUT_OF_MEMORY.
static void *borrow(int64_t bytes) {
    void *memory = aligned_alloc(64, ROUND_UP(bytes, 64));
    if (!memory) *team.lacks_memory = 1;
    return memory;
}

// Tasks that a thread takes from its own share, and then from the others'. Cores differ in speed
// from moment to moment, and with fixed shares the faster would wait for the slower.
typedef struct {
    // The tasks that only this thread may take.
    int64_t next, private_end;
    // Whose share it takes from after those, how many shares are left, and where that share ends.
    int64_t count, owner, owners_left, end;
} Tasks;

// Every thread calls this, and then `barrier`. Stealing is only worth it for long tasks.
static Tasks deal(int64_t count, int may_steal) {
    int64_t first = SHARE_START(count, team.thread), end = SHARE_START(count, team.thread + 1);
    if (!may_steal || team.threads == 1) return (Tasks){first, end};
    // An atomic update waits for the results of the task before it to reach the cache. So only the
    // last quarter of a share can be stolen.
    int64_t private_end = end - (end - first + 3) / 4;
    atomic_store_explicit(&team.next_tasks[team.thread].value, private_end, memory_order_relaxed);
    return (Tasks){first, private_end, count, team.thread, team.threads, end};
}

// -1 once all are taken.
INLINE int64_t next_task(Tasks *tasks) {
    if (tasks->next < tasks->private_end) return tasks->next++;
    for (; tasks->owners_left; tasks->owners_left--) {
        int64_t task = atomic_fetch_add(&team.next_tasks[tasks->owner].value, 1);
        if (task < tasks->end) return task;
        tasks->owner = (tasks->owner + 1) % team.threads;
        tasks->end = SHARE_START(tasks->count, tasks->owner + 1);
    }
    return -1;
}

// A thread that loses its core holds up the others at every barrier. So when the threads get fewer
// cores than they ask for, calls use only as many as they got, and try again after a pause.
static struct {
    atomic_flag is_locked;
    // In nanoseconds, over the latest calls: their wall time, that times their threads, and the CPU
    // time that the threads got.
    int64_t wall, asked, got;
    int64_t pause;
    _Atomic int64_t limit, limited_until;
} cores;

// The first pause is short, as a virtual machine often loses a core for just a moment.
#define CORES_WINDOW ((int64_t)100000000)
#define LONGEST_CORES_PAUSE (64 * CORES_WINDOW)

static void note_core_time(int64_t wall, int64_t threads, int64_t got) {
    if (atomic_flag_test_and_set(&cores.is_locked)) return;
    cores.wall += wall, cores.asked += threads * wall, cores.got += got;
    if (cores.wall > CORES_WINDOW) {
        if (cores.asked - cores.got > cores.wall / 2) {
            cores.pause = MIN(MAX(4 * cores.pause, CORES_WINDOW / 4), LONGEST_CORES_PAUSE);
            cores.limit = MAX((cores.got + cores.wall / 4) / cores.wall, 1);
            cores.limited_until = nanoseconds(CLOCK_MONOTONIC) + cores.pause;
        } else if (threads > cores.limit) {
            cores.pause = 0;
        }
        cores.wall = cores.asked = cores.got = 0;
    }
    atomic_flag_clear(&cores.is_locked);
}

int64_t team_size(int64_t threads) {
    return nanoseconds(CLOCK_MONOTONIC) < cores.limited_until ? MIN(threads, cores.limit) : threads;
}

// Run `job(arguments)` on at most this many threads, and close the arena.
static Outcome run_on_team(Arena *arena, void (*job)(void *), void *arguments, int64_t threads) {
    if (!arena) return (Outcome){OUT_OF_MEMORY};
    int64_t has_memory = !arena->has_failed;
    if (has_memory) {
        int64_t began = nanoseconds(CLOCK_MONOTONIC);
        Run run = run_on_threads(job, arguments, team_size(threads));
        has_memory = !run.lacks_memory;
        if (team.threads > 1)
            note_core_time(nanoseconds(CLOCK_MONOTONIC) - began, team.threads, run.cpu_time);
    }
    close_arena(arena);
    return (Outcome){has_memory ? DONE : OUT_OF_MEMORY};
}
