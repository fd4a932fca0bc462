/* GCC's parallel regions on plain threads. ThreadSanitizer cannot see libgomp's own synchronisation, and would
 * take each fork and join for a race. */

#include <pthread.h>
#include <stdlib.h>

enum { CORES = 3 };

typedef struct {
    void (*body)(void *);
    void *data;
    int number, team;
} Member;

static __thread Member self = {.team = 1};

int omp_get_thread_num(void) { return self.number; }
int omp_get_num_threads(void) { return self.team; }
int omp_get_max_threads(void) { return CORES; }
int omp_in_parallel(void) { return self.team > 1; }

static void *serve(void *member) {
    const Member outer = self;
    self = *(Member *)member;
    self.body(self.data);
    self = outer;
    return NULL;
}

void GOMP_parallel(void (*body)(void *), void *data, unsigned wanted, unsigned flags) {
    const int team = wanted ? wanted : CORES;
    pthread_t threads[team];
    Member members[team];
    for (int k = team - 1; k >= 0; k--) {
        members[k] = (Member){body, data, k, team};
        if (!k) serve(&members[0]);
        else if (pthread_create(&threads[k], NULL, serve, &members[k])) abort();
    }
    for (int k = 1; k < team; k++) pthread_join(threads[k], NULL);
}
