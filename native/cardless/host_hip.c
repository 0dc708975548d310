/* The part of HIP that needs a working GPU, preloaded in front of the real HIP, MIOpen and rocBLAS.
 * Memory is the host's, and a launch does nothing. The real HIP still describes the card.
 */
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#define SUCCEEDS(function, ...) \
    hipError_t function(__VA_ARGS__) { return hipSuccess; }

/* Streams, events, modules and kernels are never looked into, so they can all be one object. */
#define CREATES(function, type, ...)                  \
    hipError_t function(type *made, ##__VA_ARGS__) { \
        *made = (type)&nothing;                       \
        return hipSuccess;                            \
    }
static char nothing;

hipError_t hipMalloc(void **memory, size_t bytes) {
    return posix_memalign(memory, 256, bytes) ? hipErrorOutOfMemory : hipSuccess;
}
hipError_t hipHostMalloc(void **memory, size_t bytes, unsigned flags) { return hipMalloc(memory, bytes); }
hipError_t hipMallocAsync(void **memory, size_t bytes, hipStream_t stream) { return hipMalloc(memory, bytes); }
hipError_t hipFree(void *memory) { return free(memory), hipSuccess; }
hipError_t hipFreeAsync(void *memory, hipStream_t stream) { return hipFree(memory); }
hipError_t hipMemPtrGetInfo(void *memory, size_t *bytes) { return *bytes = 0, hipSuccess; }
hipError_t hipMemGetInfo(size_t *available, size_t *total) { return *available = *total = 1ull << 34, hipSuccess; }

hipError_t hipMemcpy(void *to, const void *from, size_t bytes, hipMemcpyKind kind) {
    return memmove(to, from, bytes), hipSuccess;
}
hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    return hipMemcpy(to, from, bytes, kind);
}
hipError_t hipMemcpyWithStream(void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    return hipMemcpy(to, from, bytes, kind);
}
hipError_t hipMemsetAsync(void *to, int value, size_t bytes, hipStream_t stream) {
    return memset(to, value, bytes), hipSuccess;
}

CREATES(hipStreamCreateWithFlags, hipStream_t, unsigned flags)
SUCCEEDS(hipStreamDestroy, hipStream_t stream)
SUCCEEDS(hipStreamQuery, hipStream_t stream)
SUCCEEDS(hipStreamSynchronize, hipStream_t stream)
SUCCEEDS(hipStreamWaitEvent, hipStream_t stream, hipEvent_t event, unsigned flags)
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
    return *status = hipStreamCaptureStatusNone, hipSuccess;
}

CREATES(hipEventCreate, hipEvent_t)
CREATES(hipEventCreateWithFlags, hipEvent_t, unsigned flags)
SUCCEEDS(hipEventDestroy, hipEvent_t event)
SUCCEEDS(hipEventRecord, hipEvent_t event, hipStream_t stream)
SUCCEEDS(hipEventSynchronize, hipEvent_t event)
/* Every kernel takes as long as any other, so MIOpen's choice does not depend on the machine's load. */
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
    return *milliseconds = 1, hipSuccess;
}

CREATES(hipModuleLoad, hipModule_t, const char *path)
CREATES(hipModuleLoadData, hipModule_t, const void *image)
CREATES(hipModuleGetFunction, hipFunction_t, hipModule_t module, const char *name)
SUCCEEDS(hipModuleUnload, hipModule_t module)
SUCCEEDS(hipLaunchKernel, const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, hipStream_t stream)
SUCCEEDS(hipExtModuleLaunchKernel, hipFunction_t kernel, unsigned x, unsigned y, unsigned z, unsigned local_x,
         unsigned local_y, unsigned local_z, size_t shared, hipStream_t stream, void **arguments, void **extra,
         hipEvent_t start, hipEvent_t stop, unsigned flags)
