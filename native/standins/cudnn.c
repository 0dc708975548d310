/* A stand-in for ZLUDA's cuDNN: lshqqytiger's 3.9.2, or with -DVOSEN that fork's, which has no backend API.
 *
 * STANDIN_CUDNN_TYPES  The backend descriptor types that it knows. It aborts on the rest, in ZLUDA's words.
 */
#define NOT_SUPPORTED 3000
#include "descriptors.h"

#ifdef VOSEN
enum { IS_VOSEN = 1, VERSION = 91301 };
#else
enum { IS_VOSEN = 0, VERSION = 90100 };
#endif

EXPORT size_t cudnnGetVersion(void) {
    enter(__func__);
    return VERSION;
}

EXPORT const char *cudnnGetErrorString(int status) {
    return status ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_SUCCESS";
}

EXPORT int cudnnBackendCreateDescriptor(int type, void **descriptor) {
    char number[16];
    sprintf(number, "%d", type);
    if (IS_VOSEN) return NOT_SUPPORTED;
    if (listed(setting("STANDIN_CUDNN_TYPES", "0,1,2,3,4,5,7,10,13,15,16,17,18,19,21,22"), number))
        return create(__func__, descriptor);
    fprintf(stderr,
            "thread '<unnamed>' panicked at zluda_dnn\\src\\lib.rs:1365:14:\n"
            "[ZLUDA] Unknown descriptor type: %d\n"
            "note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace\n"
            "panic in a function that cannot unwind\n"
            "thread caused non-unwinding panic. aborting.\n",
            type);
    panic();
}

EXPORT int cudnnBackendDestroyDescriptor(void *descriptor) {
    free(descriptor);
    return 0;
}

PAIR(cudnnCreate, cudnnDestroy)
DESCRIPTOR(cudnn, Tensor)
DESCRIPTOR(cudnn, Filter)
DESCRIPTOR(cudnn, Convolution)
DESCRIPTOR(cudnn, Pooling)
DESCRIPTOR(cudnn, Activation)
DESCRIPTOR(cudnn, LRN)
DESCRIPTOR(cudnn, Dropout)
DESCRIPTOR(cudnn, RNN)
DESCRIPTOR(cudnn, RNNData)
DESCRIPTOR(cudnn, SpatialTransformer)
DESCRIPTOR(cudnn, CTCLoss)
