/* The CUDA driver and NCCL, loaded on first use so that one binary runs with or without them. */
#pragma once

#include "client/lib/core/connection.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <nccl.h>

/* Each function, with the release that gave it the form that DRIVER_VERSION has. */
#define DRIVER_VERSION 11030
#define DRIVER_FUNCTIONS(X)           \
    X(CtxPopCurrent, 4000)            \
    X(CtxPushCurrent, 4000)           \
    X(CtxSetCurrent, 4000)            \
    X(DeviceGet, 2000)                \
    X(DevicePrimaryCtxRelease, 11000) \
    X(DevicePrimaryCtxRetain, 7000)   \
    X(EventCreate, 2000)              \
    X(EventDestroy, 4000)             \
    X(EventQuery, 2000)               \
    X(EventRecord, 2000)              \
    X(EventSynchronize, 2000)         \
    X(GetErrorString, 6000)           \
    X(Init, 2000)                     \
    X(MemAlloc, 3020)                 \
    X(MemFree, 3020)                  \
    X(MemFreeHost, 2000)              \
    X(MemHostAlloc, 2020)             \
    X(MemHostRegister, 6050)          \
    X(MemHostUnregister, 4000)        \
    X(MemcpyDtoHAsync, 3020)          \
    X(MemcpyHtoDAsync, 3020)          \
    X(StreamCreate, 2000)             \
    X(StreamDestroy, 4000)            \
    X(StreamSynchronize, 2000)        \
    X(StreamWaitEvent, 3020)

struct driver {
#define MEMBER(name, version) PFN_cu##name##_v##version name;
    DRIVER_FUNCTIONS(MEMBER)
#undef MEMBER
};

#define NCCL_FUNCTIONS(X) \
    X(Broadcast)          \
    X(CommCount)          \
    X(CommGetAsyncError)  \
    X(CommUserRank)       \
    X(GetErrorString)     \
    X(GetVersion)         \
    X(GroupEnd)           \
    X(GroupStart)

struct nccl {
#define MEMBER(name) __typeof__(&nccl##name) name;
    NCCL_FUNCTIONS(MEMBER)
#undef MEMBER
};

/* Each is filled once its loader has succeeded. */
extern struct driver cu;
extern struct nccl nccl;

int nccl_load(struct error *err);

/* Turns a result into an error that names the call. */
int driver_check(CUresult result, const char *call, struct error *err);
#define CU(name, ...) driver_check(cu.name(__VA_ARGS__), "cu" #name, err)

/* A device's primary context, which PyTorch and the CUDA runtime use too. All zeros is none. */
struct context {
    CUcontext handle;
    CUdevice device;
    unsigned generation;
};

int context_retain(struct context *context, int ordinal, struct error *err);
void context_release(struct context *context);
/* Makes it current on this thread until context_leave(). Fails in a forked child. */
int context_enter(const struct context *context, struct error *err);
void context_leave(void);
/* Makes it current again after a callback has run inside it. The caller's code may have selected
 * another device, and the default stream is that of whichever context is current. */
void context_restore(const struct context *context);

/* Sets `*done` without waiting. */
int event_poll(CUevent event, bool *done, struct error *err);
/* Sleeps briefly between two polls of a wait that began at `start`. CODE_TIMEOUT has no message. */
int pause_polling(uint64_t start, uint64_t deadline, const struct interrupt *interrupt,
                  struct error *err);

static inline void *device_pointer(CUdeviceptr address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr): the host never follows it. */
}
