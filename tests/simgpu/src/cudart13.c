/* What PyPI's PyTorch needs of CUDA 13's runtime, beyond cudart.c. The two are preloaded as one library.
 *
 * Any other call reaches NVIDIA's own runtime, which does not start on this driver, and so fails.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

Result cudaGetDeviceProperties_v2(char *out, int device);
Result cudaDeviceSynchronize(void);
Result cudaLaunchKernel(void);
Result cuStreamCreate(void **out);

/* The runs of fields that cudart.c fills in, with their offsets in CUDA 12's cudaDeviceProp and in CUDA 13's. */
static const struct { int from, to, size; } moved[] = {
    {0, 0, 348}, {360, 360, 8}, {388, 384, 4}, {584, 568, 4}, {612, 592, 8}, {624, 604, 4}, {640, 624, 12},
    {696, 672, 8}, {712, 688, 4},
};

EXPORT Result cudaGetDeviceProperties(char *out, int device) {
    char older[1032];
    TRY(cudaGetDeviceProperties_v2(older, device));
    memset(out, 0, 1008);
    for (size_t i = 0; i < sizeof moved / sizeof *moved; i++)
        memcpy(out + moved[i].to, older + moved[i].from, moved[i].size);
    return CU_OK;
}

static Result not_simulated(void) { return CU_NOT_SUPPORTED; }

EXPORT Result cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, long flags, int *found) {
    if (found) *found = 0;
    return GIVE(out, dlsym(RTLD_DEFAULT, name) ?: (void *)not_simulated);
}

/* Each of these needs a context, and cudaDeviceSynchronize makes one if there is none. */
#define WITH_CONTEXT(name, parameters, call) \
    EXPORT Result name parameters {          \
        TRY(cudaDeviceSynchronize());        \
        return call;                         \
    }
WITH_CONTEXT(cudaHostAlloc, (void **out, size_t size), GIVE(out, malloc(size)))
WITH_CONTEXT(cudaFreeHost, (void *address), (free(address), CU_OK))
WITH_CONTEXT(cudaStreamCreateWithPriority, (void **out), cuStreamCreate(out))
WITH_CONTEXT(cudaEventCreateWithFlags, (void **out), cuStreamCreate(out))
WITH_CONTEXT(cudaStreamIsCapturing, (void *stream, int *out), GIVE(out, 0))
WITH_CONTEXT(cudaStreamGetCaptureInfo, (void *stream, int *out), GIVE(out, 0))
WITH_CONTEXT(cudaDeviceCanAccessPeer, (int *out), GIVE(out, 0))
WITH_CONTEXT(cudaPointerGetAttributes, (int *kind), GIVE(kind, 0)) /* PyTorch asks only whether RAM is pinned */

#define SUCCEEDS(name) WITH_CONTEXT(name, (void), CU_OK)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

/* Calls that the CUDA compiler generates. */
EXPORT Result __cudaGetKernel(const void **out, const void *function) { return GIVE(out, function); }
EXPORT Result __cudaLaunchKernel(void) { return cudaLaunchKernel(); }
