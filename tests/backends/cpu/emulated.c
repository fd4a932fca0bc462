// Runs a kernel built for another CPU. The launch comes on standard input, and the arrays go to standard output.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

void body(const int64_t *slots, const int32_t grid[3], int64_t first, int64_t last, char *arena);
int32_t *locks __attribute__((weak));

static int64_t next(void) {
    int64_t word;
    if (fread(&word, 8, 1, stdin) != 1) abort();
    return word;
}

int main(void) {
    int32_t grid[3];
    for (int axis = 0; axis < 3; axis++) grid[axis] = next();
    char *arena = aligned_alloc(4096, next() / 4096 * 4096 + 4096);
    int64_t count = next(), sizes[count + 1];
    char *arrays[count + 1];
    for (int k = 0; k < count; k++) {  // each keeps its place in a page, and has unmapped pages around it
        int64_t offset = next(), room = (offset + (sizes[k] = next()) + 4095) / 4096 * 4096;
        char *pages = (char *)mmap(0, room + 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
        mprotect(pages, room, PROT_READ | PROT_WRITE);
        if (fread(arrays[k] = pages + offset, 1, sizes[k], stdin) != sizes[k]) abort();
    }
    int64_t slot_count = next(), slots[slot_count + 1];
    for (int k = 0; k < slot_count; k++) {
        int64_t array = next();
        slots[k] = next() + (array < 0 ? 0 : (int64_t)arrays[array]);
    }
    locks = calloc(4096, 1);
    body(slots, grid, 0, (int64_t)grid[0] * grid[1] * grid[2], arena);
    for (int k = 0; k < count; k++) fwrite(arrays[k], 1, sizes[k], stdout);
    return 0;
}
