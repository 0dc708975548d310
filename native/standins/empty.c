/* A library that matters only for its file name, and for the -DMAKER="..." text inside it. */
#include "standin.h"

EXPORT const char *maker(void) { return MAKER; }
