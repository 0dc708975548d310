/* A stand-in for MIOpen 3.5.1. */
#define NOT_SUPPORTED 6 /* miopenStatusNotImplemented */
#include "descriptors.h"

EXPORT int miopenGetVersion(size_t *major, size_t *minor, size_t *patch) {
    enter(__func__);
    *major = 3, *minor = 5, *patch = 1;
    return 0;
}

PAIR(miopenCreate, miopenDestroy)
DESCRIPTOR(miopen, Tensor)
DESCRIPTOR(miopen, Convolution)
DESCRIPTOR(miopen, Pooling)
DESCRIPTOR(miopen, Activation)
DESCRIPTOR(miopen, LRN)
DESCRIPTOR(miopen, Dropout)
DESCRIPTOR(miopen, RNN)
DESCRIPTOR(miopen, CTCLoss)
