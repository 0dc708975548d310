/* Breaks torch's own CUDA kernels, the way that ZLUDA and ROCm builds do. Load it with LD_PRELOAD.
 *
 * BAD_KERNEL  Parts of kernel names, separated by commas.
 * BAD_HOW     skip   The kernel does not run, and nothing says so.
 *             error  The launch fails with "invalid device function". This is the default.
 *             abort  The process dies.
 *             large  Of a grid of over 2048 blocks, only the first half runs.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_DEVICE_FUNCTION = 98, LARGE_GRID = 2048 };
enum { SKIP, ERROR, ABORT, LARGE, WAYS };

typedef struct {
    unsigned x, y, z;
} Dim3;
typedef int Launch(const void *kernel, Dim3 grid, Dim3 block, void **arguments, size_t shared, void *stream);
typedef int NameOf(const char **name, const void *kernel);

static const char *bad_kernels;
static int how = ERROR;
static __thread int last_error;

__attribute__((constructor)) static void read_variables(void) {
    static const char *const ways[WAYS] = {"skip", "error", "abort", "large"};
    const char *named = getenv("BAD_HOW");
    bad_kernels = getenv("BAD_KERNEL");
    if (!named) return;
    for (how = 0; how < WAYS; how++)
        if (!strcmp(named, ways[how])) return;
    fprintf(stderr, "BAD_HOW=%s: use skip, error, abort or large\n", named);
    exit(2);
}

/* torch loads its libraries locally, where RTLD_NEXT does not look. */
static void *real(const char *name) {
    static const char *const libraries[] = {"libcudart.so.13", "libcudart.so.12", "libcuda.so.1"};
    for (size_t index = 0; index < sizeof libraries / sizeof *libraries; index++) {
        void *library = dlopen(libraries[index], RTLD_NOW | RTLD_NOLOAD);
        void *function = library ? dlsym(library, name) : NULL;
        if (function) return function;
    }
    fprintf(stderr, "kernel_interposer: no loaded CUDA library has %s\n", name);
    exit(2);
}

static int is_bad(NameOf *name_of, const void *kernel) {
    const char *name = NULL;
    if (!bad_kernels || name_of(&name, kernel) || !name) return 0;
    for (const char *part = bad_kernels; *part;) {
        size_t length = strcspn(part, ",");
        if (length && memmem(name, strlen(name), part, length)) return 1;
        part += length + (part[length] == ',');
    }
    return 0;
}

#define INTERPOSE(launch, name_function)                                                                 \
    int launch(const void *kernel, Dim3 grid, Dim3 block, void **arguments, size_t shared, void *stream) { \
        static Launch *next;                                                                             \
        static NameOf *name_of;                                                                          \
        if (!name_of) name_of = real(name_function);                                                     \
        if (!next) next = real(#launch);                                                                 \
        if (is_bad(name_of, kernel)) {                                                                   \
            if (how == ABORT) abort();                                                                   \
            if (how == SKIP) return 0;                                                                   \
            if (how == ERROR) return last_error = INVALID_DEVICE_FUNCTION;                               \
            if (grid.x > LARGE_GRID) grid.x /= 2;                                                        \
        }                                                                                                \
        return next(kernel, grid, block, arguments, shared, stream);                                     \
    }

INTERPOSE(cudaLaunchKernel, "cudaFuncGetName")
/* What the <<<...>>> of CUDA 13 calls, with the driver's handle in place of the function's address. */
INTERPOSE(__cudaLaunchKernel, "cuKernelGetName")

int cudaGetLastError(void) {
    static int (*next)(void);
    if (!next) next = real("cudaGetLastError");
    int injected = last_error, genuine = next();
    last_error = 0;
    return injected ? injected : genuine;
}
