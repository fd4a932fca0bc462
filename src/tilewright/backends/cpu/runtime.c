// Runs a kernel's grid on OpenMP's threads, which torch uses too.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_max_threads(void) { return 1; }
static int omp_get_thread_num(void) { return 0; }
static int omp_in_parallel(void) { return 0; }
#endif

typedef struct {
    void (*body)(const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last, char *arena);
    int64_t arena_bytes;
    double cost;  // estimated nanoseconds for one program
} Kernel;

enum { OUT_OF_MEMORY = 1, MAX_THREADS = 256, PAGE = 4096 };
static const double WORTH_A_THREAD = 4000, WORTH_A_CLAIM = 5000;  // nanoseconds

static pthread_key_t arena_owner;  // frees a thread's arena when the thread ends
static __thread char *arena;
static __thread int64_t arena_bytes;

__attribute__((constructor)) static void create_key(void) { pthread_key_create(&arena_owner, free); }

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

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void note_wait(int64_t wait) {
    if (wait < LATE)
        strikes -= strikes > 0;
    else if (strikes < STRIKES_TOLERATED)
        strikes += STRIKE;
    else
        usual_wait = wait, crowded_until = nanoseconds() + CROWDED_FOR;
}

int thread_count(void) { return omp_get_max_threads(); }

int run(const Kernel *kernel, const int64_t *slots, const int32_t grid[3]) {
    int64_t programs = (int64_t)grid[0] * grid[1] * grid[2];
    if (!arena_of(kernel->arena_bytes)) return OUT_OF_MEMORY;
    double useful = programs * kernel->cost / WORTH_A_THREAD;
    int threads = programs < 2 || useful < 2 || omp_in_parallel() ? 1 : omp_get_max_threads();
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    int64_t started = threads > 1 ? nanoseconds() : 0, longest_wait = 0;
    if (threads == 1 || (started < crowded_until && programs * kernel->cost < usual_wait)) {
        kernel->body(slots, grid, 0, programs, arena);
        return 0;
    }

    // Each thread starts on a stretch of its own, which keeps its data in its cache from one launch
    // to the next, and then helps the others. The team keeps its size: libgomp ends the threads left out.
    int working = threads < programs ? threads : programs;
    if (useful < working) working = useful;
    Share shares[working];
    for (int k = 0; k < working; k++)
        shares[k] = (Share){(__int128)programs * k / working, (__int128)programs * (k + 1) / working};
    int64_t batch = 1 + WORTH_A_CLAIM / (kernel->cost + 1), most = 1 + programs / working / 8;
    if (batch > most) batch = most;

#pragma omp parallel num_threads(threads)
    {
        int64_t wait = nanoseconds() - started;
        if (wait >= LATE) __atomic_store_n(&longest_wait, wait, __ATOMIC_RELAXED);
        int me = omp_get_thread_num();
        char *scratch = me < working ? arena_of(kernel->arena_bytes) : 0;  // without one, the others do its share
        for (int k = 0; scratch && k < working; k++) {
            Share *share = &shares[(me + k) % working];
            for (int64_t first; (first = __atomic_fetch_add(&share->next, batch, __ATOMIC_RELAXED)) < share->end;)
                kernel->body(slots, grid, first, first + batch < share->end ? first + batch : share->end, scratch);
        }
    }
    note_wait(longest_wait);
    return 0;
}
