/* A stand-in for NVIDIA's driver, or with -DLSHQQYTIGER or -DVOSEN for that fork of ZLUDA.
 *
 * STANDIN_CUDA_CARDS    NVIDIA's cards, such as "NVIDIA GeForce RTX 4090|8.9|24576|0". The forks list HIP's.
 * STANDIN_CUDA_VERSION  What cuDriverGetVersion gives.
 * STANDIN_CUDA_STATUS   What cuInit returns.
 */
#include "standin.h"

#if defined(LSHQQYTIGER)
#define VERSION "12020"
#define CAPABILITY(card) "8.8"
EXPORT void zluda_get_hip_object(void) {}
EXPORT int zluda_get_nightly_flag(void) { return 1; }
#elif defined(VOSEN)
#define VERSION "13000"
#define CAPABILITY(card) setting("ZLUDA_CC", "8.5")
#endif

#ifdef VERSION
#define SUFFIX " [ZLUDA]"
#define CARDS setting("STANDIN_HIP_CARDS", ""), getenv("HIP_VISIBLE_DEVICES")
#else
#define VERSION "13000"
#define CAPABILITY(card) (card).architecture
#define SUFFIX ""
#define CARDS setting("STANDIN_CUDA_CARDS", ""), getenv("CUDA_VISIBLE_DEVICES")
#endif

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { INTEGRATED = 18, MAJOR = 75, MINOR = 76 };

static struct card cards[MOST_CARDS];
static int count;

#define ENTER(device)                   \
    enter(__func__);                    \
    if (!count) return NOT_INITIALIZED; \
    if ((device) < 0 || (device) >= count) return INVALID_DEVICE

EXPORT int cuDriverGetVersion(int *version) {
    enter(__func__);
    *version = atoi(setting("STANDIN_CUDA_VERSION", VERSION));
    return 0;
}

EXPORT int cuInit(unsigned int flags) {
    enter(__func__);
    int status = flags ? INVALID_VALUE : atoi(setting("STANDIN_CUDA_STATUS", "0"));
    if (status) return status;
    count = read_cards(CARDS, cards);
    return count ? 0 : NO_DEVICE;
}

EXPORT int cuDeviceGetCount(int *answer) {
    ENTER(0);
    *answer = count;
    return 0;
}

EXPORT int cuDeviceGet(int *device, int ordinal) {
    ENTER(ordinal);
    *device = ordinal;
    return 0;
}

EXPORT int cuDeviceGetName(char *name, int length, int device) {
    ENTER(device);
    int fits = strlen(cards[device].name) + strlen(SUFFIX) < (size_t)length;
    snprintf(name, length, "%s%s", cards[device].name, fits ? SUFFIX : "");
    return 0;
}

EXPORT int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    ENTER(device);
    *bytes = (size_t)cards[device].mebibytes << 20;
    return 0;
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER(device);
    int major = 0, minor = 0;
    sscanf(CAPABILITY(cards[device]), "%d.%d", &major, &minor);
    if (attribute != MAJOR && attribute != MINOR && attribute != INTEGRATED) return INVALID_VALUE;
    *value = attribute == MAJOR ? major : attribute == MINOR ? minor : cards[device].integrated;
    return 0;
}
