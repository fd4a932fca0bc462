// Launches one loaded kernel through the CUDA driver, on torch's current stream.
// Every outside function arrives as a pointer, so this builds without a CUDA toolkit.
#include <stdint.h>
#include <string.h>

typedef struct {
    int (*launch_kernel)(void *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                         unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream,
                         void **params, void **extra);
    int (*current_context)(void **context);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*current_stream)(int32_t device, void **stream);
    int (*launch_folded)(const int64_t *slots, const int32_t *grid);
    void *function;
    void *context;
    const char *is_fp32;  // for each slot: whether its double is passed as a float
    int32_t slot_count, param_count;  // Triton adds parameters of its own, which stay null
    int32_t device, threads, shared_bytes;
    int32_t max_grid[3];
} Kernel;

enum { NO_STREAM = -1 };

int run(const Kernel *kernel, const int64_t *slots, const int32_t grid[3]) {
    for (int axis = 0; axis < 3; axis++)
        if (grid[axis] > kernel->max_grid[axis]) return kernel->launch_folded(slots, grid);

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

    // A new thread has no context, and the arguments need not be on the current device.
    void *context = 0, *stream = 0;
    int status = kernel->current_context(&context);
    int switched = context != kernel->context;
    if (status || (switched && (status = kernel->push_context(kernel->context)))) return status;
    if (kernel->current_stream(kernel->device, &stream))
        status = NO_STREAM;
    else
        status = kernel->launch_kernel(kernel->function, grid[0], grid[1], grid[2], kernel->threads, 1, 1,
                                       kernel->shared_bytes, stream, params, 0);
    if (switched) kernel->pop_context(&context);
    return status;
}
