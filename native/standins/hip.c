/* A stand-in for the HIP runtime. Build it with -DHIP_MAJOR=5, 6 or 7.
 * With -DREAL_HEADER it fills the hipDeviceProp_t of AMD's own header instead of the layouts below.
 *
 * STANDIN_HIP_CARDS  Such as "AMD Radeon RX 7900 XTX|gfx1100|24576|0;AMD Radeon Graphics|gfx1036|512|1".
 */
#include "standin.h"

#ifdef REAL_HEADER
#include <hip/hip_runtime_api.h>
#else
typedef int hipError_t;
#endif

struct layout {
    size_t size, memory, integrated, architecture;
};

#define NO_DEVICE 100
#define INVALID_DEVICE 101

static struct card cards[MOST_CARDS];
static int count;

EXPORT hipError_t hipInit(unsigned int flags) {
    (void)flags;
    enter(__func__);
    const char *visible = setting("HIP_VISIBLE_DEVICES", getenv("CUDA_VISIBLE_DEVICES"));
    count = read_cards(setting("STANDIN_HIP_CARDS", ""), visible, cards);
#ifndef _WIN32
    int major, minor, stepping;
    if (sscanf(setting("HSA_OVERRIDE_GFX_VERSION", ""), "%d.%d.%d", &major, &minor, &stepping) == 3)
        for (int index = 0; index < count; index++)
            sprintf(cards[index].architecture, "gfx%d%x%x", major, minor, stepping);
#endif
    return count ? 0 : NO_DEVICE;
}

EXPORT hipError_t hipRuntimeGetVersion(int *version) {
    enter(__func__);
    *version = HIP_MAJOR == 5 ? 50731921 : HIP_MAJOR == 6 ? 60241134 : 70253211;
    return 0;
}

EXPORT hipError_t hipGetDeviceCount(int *answer) {
    enter(__func__);
    *answer = count;
    return count ? 0 : NO_DEVICE;
}

EXPORT hipError_t hipDeviceGetPCIBusId(char *address, int length, int device) {
    enter(__func__);
    if (device < 0 || device >= count) return INVALID_DEVICE;
    snprintf(address, length, "0000:%02X:00.0", 10 + device);
    return 0;
}

static int describe(char *properties, int device, struct layout layout) {
    if (device < 0 || device >= count) return INVALID_DEVICE;
    size_t bytes = (size_t)cards[device].mebibytes << 20;
    memset(properties, 0x55, layout.size); /* So that a wrong offset reads nonsense. */
    strcpy(properties, cards[device].name);
    memcpy(properties + layout.memory, &bytes, sizeof bytes);
    memcpy(properties + layout.integrated, &cards[device].integrated, sizeof(int));
    strcpy(properties + layout.architecture, cards[device].architecture);
    return 0;
}

#ifdef REAL_HEADER
#define AT(field) offsetof(hipDeviceProp_t, field)
/* From HIP 6 on, the header renames this function to hipGetDevicePropertiesR0600. */
EXPORT hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    struct layout real = {sizeof *properties, AT(totalGlobalMem), AT(integrated), AT(gcnArchName)};
    return describe((char *)properties, device, real);
}
#else
EXPORT int hipGetDeviceProperties(void *properties, int device) {
    enter(__func__);
    return describe(properties, device, (struct layout){792, 256, 652, 396});
}

#if HIP_MAJOR >= 6
EXPORT int hipGetDevicePropertiesR0600(void *properties, int device) {
    enter(__func__);
    return describe(properties, device, (struct layout){1472, 288, 396, 1160});
}
#endif
#endif
