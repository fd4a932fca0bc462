/* Runs a graph of batches on OpenMP's threads. native.py lays out the structures. */

#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "pacing.h"

typedef int64_t word;
typedef int Host(word batch, word task); /* returns 0 unless the task raised */

/* A number for each task: base + steps . index + table[table steps . index]. */
typedef struct {
    word slot, is_float, base;
    const word *table;
    word steps[]; /* then the table's steps */
} Column;

/* Work is counted in units: `programs` of them to a task. The fields ending in _at index Graph.words. */
typedef struct {
    const Kernel *kernel; /* null for host tasks */
    word tasks, programs, grain, serial, issued;
    word share_count, shares_at;   /* in Run.shares; 0 for a batch that is claimed from one end */
    word rank, shape_at;
    word slot_count, slots_at;     /* the kernel's slots, then the grid */
    word column_count, columns_at; /* for the slots that vary; then the worker's key and the stream's */
    word predecessors, successor_count, successors_at;
} Batch;

typedef struct {
    const Batch *batches;
    const word *words;
    word count, share_count, workers, streams, stream_divisor, window;
    word has_lanes, pinned, hashed; /* pinned: a lane belongs to one worker, and not to whichever is idle */
    char *arenas;
    word arena_bytes;
    Host *host;
    Together *together;
    RunPrograms *run_programs;
    LookUp *look_up;
} Graph;

typedef struct {
    word batch, task, worker, stream, start_ns, end_ns;
} Span;

typedef struct {
    _Atomic word waiting, claimed, done, queued; /* queued: the batch at this place in the queue, plus 1 */
} Progress;

typedef struct {
    _Alignas(64) _Atomic word claimed;
} Share;

typedef struct {
    _Alignas(64) atomic_flag taken;
    word batch, task;
} Lane;

typedef struct {
    _Alignas(64) Watch watch;
} OwnWatch;

typedef struct {
    const Graph *graph;
    OwnWatch *watches; /* one for each thread */
    Progress *progress;
    Share *shares;
    Lane *lanes;
    Span *spans;
    word span_capacity, threads;
    _Alignas(64) _Atomic word open_ends; /* unfinished batches that have no successor */
    _Atomic word failed;
    _Alignas(64) _Atomic word head;
    _Alignas(64) _Atomic word tail;
    _Alignas(64) _Atomic word finished_tasks; /* counted only under a window */
    _Atomic word span_count;
} Run;

#define LOAD(x) atomic_load_explicit(&(x), memory_order_acquire)
#define ADD(x, n) atomic_fetch_add_explicit(&(x), n, memory_order_acq_rel)
#define NONE (-1)
#define HOST_RAISED (-1)

/* Not macros, which would read a counter twice while other threads move it. */
static word min(word a, word b) { return a < b ? a : b; }
static word max(word a, word b) { return a > b ? a : b; }

static word now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void idle(unsigned rounds) {
    if (rounds > 30000) {
        nanosleep(&(struct timespec){0, 50000}, NULL);
    } else if (rounds > 1000) {
        sched_yield();
    } else {
#if defined(__x86_64__) || defined(__i386__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

/* Tasks. */

static void locate(const Graph *g, const Batch *b, word task, word *index) {
    const word *shape = g->words + b->shape_at;
    for (word k = b->rank - 1; k > 0; k--) {
        index[k] = task % shape[k];
        task /= shape[k];
    }
    index[0] = task;
}

static const Column *column(const Graph *g, const Batch *b, word k) {
    return (const Column *)(g->words + b->columns_at + k * (4 + 2 * b->rank));
}

static word evaluate(const Column *c, word rank, const word *index) {
    word value = c->base, entry = 0;
    for (word k = 0; k < rank; k++) {
        value += c->steps[k] * index[k];
        entry += c->steps[rank + k] * index[k];
    }
    return c->table ? value + c->table[entry] : value;
}

static void run_task(Run *r, word id, word task, word first, word last, char *arena, Watch *watch) {
    const Graph *g = r->graph;
    const Batch *b = &g->batches[id];
    if (!b->kernel) {
        if (g->host(id, task)) atomic_compare_exchange_strong(&r->failed, &(word){0}, HOST_RAISED);
        return;
    }
    const word *slots = g->words + b->slots_at;
    word index[b->rank + 1], own[b->column_count ? b->slot_count : 1];
    if (b->column_count) {
        slots = memcpy(own, slots, b->slot_count * sizeof(word));
        locate(g, b, task, index);
        for (word k = 0; k < b->column_count; k++) {
            const Column *c = column(g, b, k);
            own[c->slot] = evaluate(c, b->rank, index);
            if (c->is_float) memcpy(&own[c->slot], &(double){(double)own[c->slot]}, sizeof(double));
        }
    }
    const word *extents = slots + b->slot_count - 3;
    const int32_t grid[3] = {extents[0], extents[1], extents[2]};
    const word programs = extents[0] * extents[1] * extents[2];
    last = last == b->programs ? programs : min(last, programs); /* a grid may differ from task to task */
    if (first < last) g->run_programs(b->kernel, slots, grid, first, last, arena, watch);
}

static void run_units(Run *r, word id, word begin, word end, int thread, word worker, word stream) {
    const word programs = r->graph->batches[id].programs;
    char *arena = r->graph->arenas + thread * r->graph->arena_bytes;
    for (word task = begin ? begin / programs : 0; task * programs < end && !LOAD(r->failed); task++) {
        const word start = r->spans ? now_ns() : 0, offset = task * programs;
        run_task(r, id, task, max(begin - offset, 0), min(end - offset, programs), arena, &r->watches[thread].watch);
        if (r->spans) {
            const word at = ADD(r->span_count, 1);
            if (at < r->span_capacity) r->spans[at] = (Span){id, task, worker, stream, start, now_ns()};
        }
    }
}

/* Order. */

/* The first task, in issue order, that the window keeps out. */
static word window_end(Run *r) {
    const word size = r->graph->window;
    return (LOAD(r->finished_tasks) / size + 1) * size;
}

static void finish(Run *r, word id, word *kept);

/* One wait of a batch is over. A batch too small to share goes to `kept`, sparing a trip through the queue. */
static void release(Run *r, word id, word *kept) {
    const Batch *b = &r->graph->batches[id];
    if (b->predecessors > 1 && ADD(r->progress[id].waiting, -1) != 1) return;
    if (b->predecessors <= 1) atomic_store_explicit(&r->progress[id].waiting, 0, memory_order_release);
    if (!b->tasks) {
        finish(r, id, kept);
    } else if (kept && *kept == NONE && b->tasks * b->programs <= b->grain) {
        *kept = id;
    } else if (!r->lanes) {
        atomic_store_explicit(&r->progress[ADD(r->tail, 1)].queued, id + 1, memory_order_release);
    }
}

static void finish(Run *r, word id, word *kept) {
    const Batch *b = &r->graph->batches[id];
    for (word k = 0; k < b->successor_count; k++) release(r, r->graph->words[b->successors_at + k], kept);
    if (!b->successor_count) ADD(r->open_ends, -1);
}

/* Releases the batches that begin in the window that starts at this task. */
static void open_window(Run *r, word start) {
    const Graph *g = r->graph;
    word low = 0, high = g->count;
    while (low < high) {
        const word middle = (low + high) / 2;
        if (g->batches[middle].issued < start) low = middle + 1;
        else high = middle;
    }
    for (; low < g->count && g->batches[low].issued - start < g->window; low++) release(r, low, NULL);
}

static void complete(Run *r, word id, word units, word *kept) {
    const Graph *g = r->graph;
    const Batch *b = &g->batches[id];
    const word all = b->tasks * b->programs, before = units == all ? 0 : ADD(r->progress[id].done, units);
    if (before + units == all) finish(r, id, g->window ? NULL : kept);
    const word tasks = g->window ? (before + units) / b->programs - before / b->programs : 0;
    if (tasks) {
        const word finished = ADD(r->finished_tasks, tasks) + tasks;
        if (finished % g->window == 0) open_window(r, finished);
    }
}

/* Stealing: any thread takes a share of the oldest ready batch. */

/* Each thread starts on a share of its own, which keeps its data in its cache from one batch to the next,
 * and then helps with the others. A serial batch is shared out anew for each task. */
static word claim_from_shares(Run *r, word id, int thread, word *begin) {
    const Batch *b = &r->graph->batches[id];
    const word all = b->tasks * b->programs, size = b->serial ? b->programs : all, count = b->share_count;
    const word round = b->serial ? min(LOAD(r->progress[id].done) / size, b->tasks - 1) : 0;
    for (word turn = 0; turn < count; turn++) {
        const word k = (thread + turn) % count, length = size / count + (k < size % count);
        _Atomic word *claimed = &r->shares[b->shares_at + k].claimed;
        for (word taken = LOAD(*claimed), left; (left = (round + 1) * length - taken) > 0;) {
            const word units = left < 2 * b->grain ? left : (left + 1) / 2;
            if (!atomic_compare_exchange_weak(claimed, &taken, taken + units)) continue;
            *begin = round * size + k * (size / count) + min(k, size % count) + length - left;
            return units;
        }
    }
    return (round + 1) * size == all ? NONE : 0;
}

/* Returns how many units it took, from *begin on; 0 if none may start yet, and NONE if none is left. */
static word claim(Run *r, word id, int thread, word *begin) {
    const Batch *b = &r->graph->batches[id];
    if (b->share_count) return claim_from_shares(r, id, thread, begin);
    Progress *p = &r->progress[id];
    for (*begin = LOAD(p->claimed); *begin < b->tasks * b->programs;) {
        word end = b->tasks * b->programs;
        if (r->graph->window) end = min(window_end(r) - b->issued, b->tasks) * b->programs;
        if (b->serial) {
            const word done = LOAD(p->done);
            if (b->programs > 1) end = min(end, (done / b->programs + 1) * b->programs);
            else if (done != *begin) return 0;
        }
        word units = end - *begin;
        if (units <= 0) return 0;
        if (!b->serial || b->programs > 1) units = min(units, max(b->grain, units / (2 * r->threads)));
        if (atomic_compare_exchange_weak(&p->claimed, begin, *begin + units)) return units;
    }
    return NONE;
}

/* Runs a share, and then each small batch that this makes ready. */
static void run_and_follow(Run *r, word id, word begin, word units, int thread) {
    for (word kept = NONE;; id = kept, kept = NONE, begin = 0) {
        run_units(r, id, begin, begin + units, thread, thread, 0);
        if (!LOAD(r->failed)) complete(r, id, units, &kept);
        if (kept == NONE) return;
        units = r->graph->batches[kept].tasks * r->graph->batches[kept].programs;
    }
}

static int steal(Run *r, int thread) {
    for (word head = LOAD(r->head), at = head, id; at < r->graph->count; at++) {
        if ((id = LOAD(r->progress[at].queued) - 1) == NONE) break;
        word begin, units = claim(r, id, thread, &begin);
        if (units == NONE && at == head) atomic_store_explicit(&r->head, ++head, memory_order_release);
        if (units <= 0) continue;
        do {
            run_and_follow(r, id, begin, units, thread);
        } while (!LOAD(r->failed) && (units = claim(r, id, thread, &begin)) > 0);
        return 1;
    }
    return 0;
}

/* Lanes: one stream of one worker runs its tasks in issue order. Here a unit is a task. */

static word floor_mod(word x, word n) { return x % n + (x % n < 0 ? n : 0); }

static word scattered(word key) {
    const uint64_t golden = 0x9E3779B97F4A7C15u, mixed = (uint64_t)key * golden;
    return (mixed ^ mixed >> 32) * golden >> 33;
}

static int belongs(const Graph *g, const Batch *b, word task, word worker, word stream) {
    word index[b->rank + 1];
    locate(g, b, task, index);
    if (g->pinned) {
        const word key = evaluate(column(g, b, b->column_count), b->rank, index);
        if (floor_mod(g->hashed ? scattered(key) : key, g->workers) != worker) return 0;
    }
    const word key = evaluate(column(g, b, b->column_count + 1), b->rank, index);
    return g->streams == 1 || floor_mod(key / g->stream_divisor, g->streams) == stream;
}

static int advance(Run *r, Lane *lane, int thread, word worker, word stream) {
    const Graph *g = r->graph;
    int ran = 0;
    for (; lane->batch < g->count; lane->batch++, lane->task = 0) {
        const Batch *b = &g->batches[lane->batch];
        Progress *p = &r->progress[lane->batch];
        word unreported = 0;
        for (; lane->task < b->tasks; lane->task++) {
            if (!belongs(g, b, lane->task, worker, stream)) continue;
            if (LOAD(p->waiting) || (b->serial && LOAD(p->done) != lane->task)) return ran;
            if (g->window && b->issued + lane->task >= window_end(r)) return ran;
            run_units(r, lane->batch, lane->task, lane->task + 1, thread, worker, stream);
            if (LOAD(r->failed)) return 1;
            ran = 1;
            if (b->serial || g->window) complete(r, lane->batch, 1, NULL);
            else unreported++;
        }
        if (unreported) complete(r, lane->batch, unreported, NULL);
    }
    return ran;
}

static int serve_lanes(Run *r, int thread, int threads) {
    const Graph *g = r->graph;
    int ran = 0;
    /* OpenMP may give fewer threads than were asked for, and then a thread stands for several workers. */
    for (word worker = thread; worker < g->workers; worker += g->pinned ? threads : g->workers) {
        for (word stream = 0; stream < g->streams; stream++) {
            Lane *lane = &r->lanes[(g->pinned ? worker * g->streams : 0) + stream];
            if (atomic_flag_test_and_set(&lane->taken)) continue;
            ran |= advance(r, lane, thread, worker, stream);
            atomic_flag_clear(&lane->taken);
        }
    }
    return ran;
}

static void serve(void *run, int thread, int threads) {
    Run *r = run;
    for (unsigned rounds = 0; LOAD(r->open_ends) && !LOAD(r->failed);) {
        if (r->lanes ? serve_lanes(r, thread, threads) : steal(r, thread)) rounds = 0;
        else idle(++rounds);
        if (rounds > 1000) r->graph->look_up(&r->watches[thread].watch);
    }
}

static void *zeroed(size_t bytes) {
    void *memory = aligned_alloc(64, bytes / 64 * 64 + 64);
    return memory ? memset(memory, 0, bytes) : NULL;
}

static int run_on_threads(Run *r) {
    const Graph *g = r->graph;
    r->progress = zeroed(g->count * sizeof(Progress));
    r->shares = zeroed(g->share_count * sizeof(Share));
    r->lanes = g->has_lanes ? zeroed(g->streams * (g->pinned ? g->workers : 1) * sizeof(Lane)) : NULL;
    const int allocated = r->progress && r->shares && (r->lanes || !g->has_lanes);
    if (allocated) {
        word ends = 0;
        for (word id = 0; id < g->count; id++) {
            atomic_init(&r->progress[id].waiting, g->batches[id].predecessors);
            ends += !g->batches[id].successor_count;
        }
        r->open_ends = ends;
        for (word id = 0; id < g->count; id++)
            if (!g->batches[id].predecessors) release(r, id, NULL);
        g->together(serve, r, r->threads);
    }
    free(r->progress);
    free(r->shares);
    free(r->lanes);
    return allocated;
}

/* Returns how many spans it filled, or minus OUT_OF_MEMORY or INTERRUPTED. A host task that raises stops the run. */
word run_graph(const Graph *g, word threads, Span *spans, word span_capacity) {
    OwnWatch watches[threads];
    Run r = {.graph = g, .watches = watches, .spans = spans, .span_capacity = span_capacity, .threads = threads};
    for (word k = 0; k < threads; k++) watches[k].watch = (Watch){&r.failed, k == 0};
    if (threads == 1 && !g->has_lanes) {
        for (word id = 0; id < g->count; id++)
            run_units(&r, id, 0, g->batches[id].tasks * g->batches[id].programs, 0, 0, 0);
    } else if (!run_on_threads(&r)) {
        return -OUT_OF_MEMORY;
    }
    return r.failed == INTERRUPTED ? -INTERRUPTED : min(r.span_count, span_capacity);
}
