// Launches one loaded kernel through the CUDA driver, on torch's current stream.
// Every outside function arrives as a pointer, so this builds without a CUDA toolkit.
#include <stdint.h>
#include <string.h>

typedef struct { int32_t id, unused; int32_t value[16]; } Attribute;  // CUlaunchAttribute
typedef struct {  // CUlaunchConfig
    unsigned grid[3], threads[3], shared_bytes;
    void *stream;
    const Attribute *attributes;
    unsigned attribute_count;
} Config;
typedef struct { _Alignas(64) char opaque[128]; } TensorMap;

typedef struct Kernel {
    int (*launch_kernel)(const Config *, void *function, void **params, void **extra);
    int (*encode_map)(TensorMap *, int dtype, uint32_t rank, int64_t base, const int64_t *extents,
                      const int64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                      int swizzle, int promotion, int pads_with_nan);
    int (*current_context)(void **context);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*current_stream)(int32_t device, void **stream);
    int (*ask_python)(const int64_t *slots, const int32_t *grid, int is_declined);
    const struct Kernel *otherwise;  // takes the launches that this one declines, once Python has built it
    void *function;
    void *context;
    const char *is_fp32;  // for each slot: whether its double is passed as a float
    const int64_t *table;  // the requirements and then the maps, as driver.py writes them
    const Attribute *attributes;
    int32_t attribute_count, requirement_count, map_count;
    int32_t slot_count, param_count;  // Triton adds parameters of its own, which stay null
    int32_t device, threads, shared_bytes, cluster;
    int32_t resident;  // if not 0: at most this many programs run the grid, which they get as parameters
    int32_t max_grid[3];
} Kernel;

enum { NO_STREAM = -1, DECLINED = -3, MAX_RANK = 5, L2_128_BYTES = 2 };

// A Number of tensor_maps.py. It may wrap, which keeps its remainders by powers of two.
static int64_t next_number(const int64_t **table, const int64_t *slots) {
    const int64_t *word = *table;
    int64_t plus = *word++, modulus = *word++;
    uint64_t total = 0;
    for (int64_t terms = *word++; terms; terms--) {
        uint64_t product = *word++;
        for (int64_t factors = *word++; factors; factors--) product *= slots[*word++];
        total += product;
    }
    *table = word;
    return plus + (modulus ? total % modulus : total);
}

static int make_map(const Kernel *kernel, const int64_t **table, const int64_t *slots, TensorMap *map, int *rank) {
    const int64_t *head = *table;
    *rank = head[0];
    *table += 4 + *rank;
    int64_t base = next_number(table, slots), extents[MAX_RANK], strides[MAX_RANK];
    uint32_t box[MAX_RANK], steps[MAX_RANK];
    for (int axis = 0; axis < *rank; axis++)
        box[axis] = head[4 + axis], steps[axis] = 1, extents[axis] = next_number(table, slots);
    for (int axis = 1; axis < *rank; axis++) strides[axis - 1] = next_number(table, slots);
    return kernel->encode_map(map, head[1], *rank, base, extents, strides, box, steps, 0, head[2], L2_128_BYTES, head[3]);
}

static int launch(const Kernel *kernel, const int64_t *slots, const int32_t grid[3]) {
    static const int64_t null = 0;
    void *params[kernel->param_count + 1];
    float floats[kernel->slot_count + 1];
    for (int k = 0; k < kernel->param_count; k++) {
        // The driver reads a narrow integer from the slot's low bytes.
        params[k] = (void *)(k < kernel->slot_count ? &slots[k] : &null);
        if (k < kernel->slot_count && kernel->is_fp32[k]) {
            double wide;
            memcpy(&wide, &slots[k], sizeof wide);
            floats[k] = (float)wide;
            params[k] = &floats[k];
        }
    }

    Config config = {{grid[0] * kernel->cluster, grid[1], grid[2]}, {kernel->threads, 1, 1}, kernel->shared_bytes,
                     0, kernel->attributes, kernel->attribute_count};
    void **next = params + kernel->slot_count;
    if (kernel->resident) {
        int64_t programs = (int64_t)grid[0] * grid[1] * grid[2];
        if (programs > INT32_MAX - kernel->resident) return DECLINED;
        for (int axis = 0; axis < 3; axis++) *next++ = (void *)&grid[axis], config.grid[axis] = 1;
        config.grid[0] = programs < kernel->resident ? programs : kernel->resident;
    }

    const int64_t *table = kernel->table;
    for (int k = 0; k < kernel->requirement_count; k++, table += 2) {
        int64_t number = next_number(&table, slots);
        if (number < table[0] || number > table[1]) return DECLINED;
    }
    TensorMap maps[kernel->map_count + 1];
    for (int k = 0, rank; k < kernel->map_count; k++, next += 1 + 2 * rank) {  // its shape and strides are unused
        if (make_map(kernel, &table, slots, &maps[k], &rank)) return DECLINED;
        *next = &maps[k];
    }
    if (kernel->current_stream(kernel->device, &config.stream)) return NO_STREAM;
    return kernel->launch_kernel(&config, kernel->function, params, 0);
}

int run(const Kernel *kernel, const int64_t *slots, const int32_t grid[3]) {
    for (int axis = 0; axis < 3 && !kernel->resident; axis++)
        if (grid[axis] > kernel->max_grid[axis]) return kernel->ask_python(slots, grid, 0);

    // A new thread has no context, and the arguments need not be on the current device.
    void *context = 0;
    int status = kernel->current_context(&context);
    int switched = context != kernel->context;
    if (status || (switched && (status = kernel->push_context(kernel->context)))) return status;
    status = launch(kernel, slots, grid);
    if (switched) kernel->pop_context(&context);
    if (status != DECLINED) return status;
    return kernel->otherwise ? run(kernel->otherwise, slots, grid) : kernel->ask_python(slots, grid, 1);
}
