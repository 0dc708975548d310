/* A GPU that executes nothing, for the HSA_MODEL_LIB hook of AMD's runtime.
 * With a topology in HSA_MODEL_TOPOLOGY, it is enough for the real HIP to list a card.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

enum { FUNCTIONS = 12 };

static void *do_nothing(void) {
    static char handle;
    return &handle;
}

static const struct {
    uint32_t major, minor;
    void *(*functions[FUNCTIONS])(void);
} model = {0, 99, {[0 ... FUNCTIONS - 1] = do_nothing}};

const void *get_hsakmt_model_functions(void) { return &model; }

static void *end_at_once(void *unused) { return unused; }

/* Needs this file to be preloaded too. The runtime's threads would poll the idle GPU, at a core each. */
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*work)(void *), void *argument) {
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    Dl_info owner;
    if (dladdr(work, &owner) && strstr(owner.dli_fname, "libhsa-runtime64")) work = end_at_once;
    return create(thread, attributes, work, argument);
}
