/* Descriptor functions that only allocate.
 *
 * STANDIN_UNSUPPORTED  The names of functions that return NOT_SUPPORTED.
 */
#include "standin.h"

static int create(const char *function, void **descriptor) {
    enter(function);
    if (listed(setting("STANDIN_UNSUPPORTED", ""), function)) return NOT_SUPPORTED;
    *descriptor = malloc(1);
    return 0;
}

#define PAIR(creator, destroyer)                                                 \
    EXPORT int creator(void **created) { return create(__func__, created); }     \
    EXPORT int destroyer(void *created) { return enter(__func__), free(created), 0; }

#define DESCRIPTOR(library, kind) PAIR(library##Create##kind##Descriptor, library##Destroy##kind##Descriptor)
