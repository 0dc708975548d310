/* Hides libraries from the loader, as if their files were missing. Load it with LD_AUDIT.
 *
 * HIDE_LIBRARY  Every library whose file name starts with this is hidden.
 */
#define _GNU_SOURCE
#include <link.h>
#include <stdlib.h>
#include <string.h>

unsigned int la_version(unsigned int version) { return version < LAV_CURRENT ? version : LAV_CURRENT; }

char *la_objsearch(const char *path, uintptr_t *cookie, unsigned int step) {
    (void)cookie, (void)step;
    const char *hidden = getenv("HIDE_LIBRARY"), *slash = strrchr(path, '/');
    if (hidden && *hidden && !strncmp(slash ? slash + 1 : path, hidden, strlen(hidden))) return NULL;
    return (char *)path;
}
