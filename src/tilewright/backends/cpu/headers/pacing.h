// What runtime.c shares with the workloads' scheduler.
#include <stdint.h>

typedef struct {
    void (*body)(const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last, char *arena);
    double cost;  // estimated nanoseconds for one program
    int64_t arena_bytes;
    int64_t group;           // programs that are best run in one call
    int64_t has_known_cost;  // no loop runs a number of times that only a launch knows
    int64_t contends;        // its atomics make threads wait for each other
    _Atomic int64_t took;    // without a known cost: the nanoseconds of one program, when they were last timed
} Kernel;

// One thread's part in noticing Ctrl-C. It starts with zeros after `is_caller`.
typedef struct {
    _Atomic int64_t *stop;  // shared by the team; set to INTERRUPTED when a signal's handler raises
    int is_caller;          // only the thread that came from Python can run the handlers
    const Kernel *kernel;
    int64_t pace;  // how many of that kernel's programs to run before looking up again
    int64_t tick, due;
    double unwatched;  // estimated nanoseconds since the last look
} Watch;

enum { OUT_OF_MEMORY = 1, INTERRUPTED = 2 };

typedef void Work(void *data, int thread, int threads);
typedef void Together(Work *work, void *data, int threads);
typedef void LookUp(Watch *watch);
typedef void RunPrograms(const Kernel *kernel, const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last,
                         char *arena, Watch *watch);
