// Runs a kernel's grid on OpenMP's threads, which torch uses too.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "pacing.h"

// threads.py fills this in. Without OpenMP, its functions are null.
struct {
    void (*parallel)(void (*member)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void), (*team_size)(void), (*in_parallel)(void), (*wanted_threads)(void);
    int (*take_gil)(void);
    void (*give_gil)(int);
    int (*run_signal_handlers)(void);
    void (*fetch_error)(void **, void **, void **), (*restore_error)(void *, void *, void *);
    int64_t most_threads;  // 0 for any number
} host;

enum { MAX_THREADS = 256, PAGE = 4096, BETWEEN_LOOKS = 100 /* milliseconds */ };
static const double WORTH_A_THREAD = 4000, WORTH_A_CLAIM = 5000;  // nanoseconds

static pthread_key_t arena_owner;  // frees a thread's arena when the thread ends
static __thread char *arena;
static __thread int64_t arena_bytes;

_Alignas(128) int32_t atomic_locks[17 * 32];  // see atomics.h

static void open_locks(void) { memset(atomic_locks, 0, sizeof atomic_locks); }

__attribute__((constructor)) static void start(void) {
    pthread_key_create(&arena_owner, free);
    pthread_atfork(NULL, NULL, open_locks);  // the threads that held them are gone
}

// Tiles live on the heap, since a large one would overflow a thread's stack.
static char *arena_of(int64_t bytes) {
    if (bytes > arena_bytes) {
        free(arena);
        arena = aligned_alloc(PAGE, (bytes + PAGE - 1) / PAGE * PAGE);
        arena_bytes = arena ? bytes : 0;
        pthread_setspecific(arena_owner, arena);
    }
    return arena;
}

typedef struct {
    int64_t next, end;
} __attribute__((aligned(64))) Share;

// Where other programs keep the cores busy, each thread of a team may wait a time slice for its turn.
// Once that has happened often, grids that are shorter than the wait stay on one thread for a while.
enum { LATE = 1000000, CROWDED_FOR = 200000000, STRIKE = 4, STRIKES_TOLERATED = 3 * STRIKE };
static __thread int64_t strikes, usual_wait, crowded_until;

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

static int64_t time_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static int64_t nanoseconds(void) { return time_on(CLOCK_MONOTONIC); }
static int64_t milliseconds_roughly(void) { return time_on(CLOCK_MONOTONIC_COARSE) / 1000000; }

static void note_wait(int64_t wait) {
    if (wait < LATE)
        strikes -= strikes > 0;
    else if (strikes < STRIKES_TOLERATED)
        strikes += STRIKE;
    else
        usual_wait = wait, crowded_until = nanoseconds() + CROWDED_FOR;
}

// Signals.

static __thread void *interruption[3];

void restore_interruption(void) { host.restore_error(interruption[0], interruption[1], interruption[2]); }

// Lets Python run its signal handlers, once a launch has lasted a while. They may launch kernels of their own.
void look_up(Watch *watch) {
    watch->tick = milliseconds_roughly(), watch->unwatched = 0;
    if (!watch->is_caller || watch->tick < watch->due || *watch->stop) return;
    if (watch->due) {
        char *in_use = arena;
        int64_t bytes = arena_bytes;
        arena = NULL, arena_bytes = 0;
        int gil = host.take_gil();
        if (host.run_signal_handlers()) {
            host.fetch_error(&interruption[0], &interruption[1], &interruption[2]);
            *watch->stop = INTERRUPTED;
        }
        host.give_gil(gil);
        free(arena);
        pthread_setspecific(arena_owner, arena = in_use), arena_bytes = bytes;
    }
    watch->due = watch->tick + BETWEEN_LOOKS;
}

static int64_t fastest_pace(const Kernel *kernel) {
    return kernel->group * (1 + (int64_t)(WORTH_A_CLAIM / (kernel->cost * kernel->group + 1)));
}

// Programs of unknown length start one at a time, and go in larger steps for as long as the clock hardly moves.
static int64_t pace_for(const Kernel *kernel, Watch *watch) {
    if (watch->kernel != kernel) {
        watch->kernel = kernel, watch->pace = kernel->has_known_cost ? fastest_pace(kernel) : kernel->group;
        if (!kernel->has_known_cost && !watch->tick) look_up(watch);
    }
    return watch->pace;
}

void run_programs(const Kernel *kernel, const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last,
                  char *scratch, Watch *watch) {
    for (int64_t count; first < last && !atomic_load_explicit(watch->stop, memory_order_relaxed); first += count) {
        count = pace_for(kernel, watch) * (kernel->has_known_cost ? 16 : 1);
        if (count > last - first) count = last - first;
        kernel->body(slots, grid, first, first + count, scratch);
        if (kernel->has_known_cost && (watch->unwatched += count * kernel->cost + 10) < 4 * WORTH_A_CLAIM) continue;
        int64_t before = watch->tick;
        look_up(watch);
        if (kernel->has_known_cost) continue;
        if (watch->tick != before) watch->pace = kernel->group;
        else if (2 * watch->pace <= fastest_pace(kernel)) watch->pace *= 2;
    }
}

// Threads.

int thread_count(void) {
    int wanted = host.parallel ? host.wanted_threads() : 1, most = host.most_threads ? host.most_threads : MAX_THREADS;
    return wanted < most ? wanted : most;
}

typedef struct {
    Work *work;
    void *data;
} Team;

static void join_team(void *team) { ((Team *)team)->work(((Team *)team)->data, host.thread_number(), host.team_size()); }

// The caller is thread 0. There may be fewer threads than were asked for.
void together(Work *work, void *data, int threads) {
    if (host.parallel) host.parallel(join_team, &(Team){work, data}, threads, 0);
    else work(data, 0, 1);
}

typedef struct {
    Kernel *kernel;
    const int64_t *slots;
    const int32_t *grid;
    Share *shares;
    int64_t working, largest_claim, started;
    _Atomic int64_t stop, longest_wait;
} Launch;

// Each thread starts on a stretch of its own, which keeps its data in its cache from one launch
// to the next, and then helps the others.
static void work_on_grid(void *data, int me, int threads) {
    Launch *launch = data;
    int64_t began = nanoseconds(), wait = began - launch->started, done = 0;
    if (wait >= LATE) launch->longest_wait = wait;
    char *scratch = me < launch->working ? arena_of(launch->kernel->arena_bytes) : 0;  // or the others do its share
    Watch watch = {&launch->stop, me == 0};
    for (int k = 0; scratch && k < launch->working; k++) {
        Share *share = &launch->shares[(me + k) % launch->working];
        while (!launch->stop) {
            int64_t count = pace_for(launch->kernel, &watch) < launch->largest_claim ? watch.pace : launch->largest_claim;
            int64_t first = __atomic_fetch_add(&share->next, count, __ATOMIC_RELAXED), left = share->end - first;
            if (left <= 0) break;
            run_programs(launch->kernel, launch->slots, launch->grid, first, first + (count < left ? count : left), scratch, &watch);
            done += count < left ? count : left;
        }
    }
    if (me == 0 && done && launch->kernel->took) launch->kernel->took = 1 + (nanoseconds() - began) / done;
}

// A loop that only a launch knows the length of may make a grid worth threads that did not seem so.
// Runs programs alone for as long as the rest is not, and says how many those were.
static int64_t try_alone(Launch *launch, int64_t programs) {
    Kernel *kernel = launch->kernel;
    Watch watch = {&launch->stop, 1};
    int64_t done = 0, began = nanoseconds(), took = kernel->took;
    while (done < programs && (programs - done) * took < 2 * WORTH_A_THREAD && !launch->stop) {
        int64_t count = took ? 3 * done + kernel->group * (1 + programs / 4 / kernel->group) : kernel->group;
        if (took && programs * took < WORTH_A_THREAD / 4) count = programs;  // not worth the clock's time
        if (count > programs - done) count = programs - done;
        run_programs(kernel, launch->slots, launch->grid, done, done + count, arena, &watch);
        done += count, took = 1 + (nanoseconds() - began) / done;
    }
    atomic_store_explicit(&kernel->took, took, memory_order_relaxed);
    return done;
}

int run(Kernel *kernel, const int64_t *slots, const int32_t grid[3]) {
    int64_t programs = (int64_t)grid[0] * grid[1] * grid[2], first = 0;
    if (!arena_of(kernel->arena_bytes)) return OUT_OF_MEMORY;
    Launch launch = {kernel, slots, grid};
    double cost = kernel->cost;
    if (!kernel->has_known_cost && programs > 1 && programs * cost < 2 * WORTH_A_THREAD && !kernel->contends) {
        first = try_alone(&launch, programs);
        programs -= first, cost = kernel->took;
    }
    double useful = programs * cost / WORTH_A_THREAD;
    int threads = programs < 2 || useful < 2 || kernel->contends ? 1 : thread_count();
    if (threads > 1 && host.in_parallel()) threads = 1;
    launch.started = threads > 1 ? nanoseconds() : 0;
    if (threads == 1 || (launch.started < crowded_until && programs * cost < usual_wait)) {
        run_programs(kernel, slots, grid, first, first + programs, arena, &(Watch){&launch.stop, 1});
        return launch.stop;
    }

    int working = threads < programs ? threads : programs;
    if (useful < working) working = useful;
    Share shares[working];
    int64_t unit = programs / working >= 4 * kernel->group ? kernel->group : 1;
    for (int k = 0; k < working; k++) {
        int64_t end = k + 1 < working ? (int64_t)((__int128)programs * (k + 1) / working) / unit * unit : programs;
        shares[k] = (Share){k ? shares[k - 1].end : first, first + end};
    }
    launch.shares = shares, launch.working = working;
    launch.largest_claim = (1 + programs / working / 8 / kernel->group) * kernel->group;
    together(work_on_grid, &launch, threads);  // the team keeps its size: libgomp ends the threads left out
    note_wait(launch.longest_wait);
    return launch.stop;
}
