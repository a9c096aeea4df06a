#include "client/lib/gpu/driver.h"

#include "client/lib/gpu/probe.h"
#include "latentd.h"
#include "proto/clock.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#define OLDEST_NCCL NCCL_VERSION(2, 14, 0) /* The first with communicators that do not block. */

struct driver cu;
struct nccl nccl;

static struct error driver_failure;
static unsigned driver_generation;

const char *latentd_cuda_lacks(void) {
    return NULL;
}

int driver_check(CUresult result, const char *call, struct error *err) {
    const char *text = NULL;
    if (result == CUDA_SUCCESS)
        return CODE_OK;
    if (cu.GetErrorString)
        cu.GetErrorString(result, &text);
    return FAIL(err, result == CUDA_ERROR_OUT_OF_MEMORY ? CODE_NO_MEMORY : CODE_IO,
                "%s failed with CUDA error %d: %s", call, (int)result,
                text ? text : "no reason is known");
}

static int open_driver(struct error *err) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return FAIL(err, CODE_INVALID, "%s", dlerror());
    /* The names in cuda.h are macros for the newest forms. This asks for those of one release. */
    PFN_cuGetProcAddress_v11030 find = dlsym(library, "cuGetProcAddress");
    if (!find)
        return FAIL(err, CODE_INVALID, "the driver is older than CUDA 11.3");
#define WANTED(name, version) {"cu" #name, (void **)&cu.name},
    const struct {
        const char *name;
        void **function;
    } wanted[] = {DRIVER_FUNCTIONS(WANTED)};
#undef WANTED
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++) {
        TRY(driver_check(find(wanted[i].name, wanted[i].function, DRIVER_VERSION,
                              CU_GET_PROC_ADDRESS_LEGACY_STREAM),
                         "cuGetProcAddress", err));
        if (!*wanted[i].function)
            return FAIL(err, CODE_INVALID, "the driver lacks %s", wanted[i].name);
    }
    return CU(Init, 0);
}

static void load_driver_once(void) {
    driver_generation = process_generation();
    if (open_driver(&driver_failure) == CODE_OK)
        return;
    struct error cause = driver_failure;
    error_set(&driver_failure, CODE_INVALID,
              "CUDA cannot be used here (%s); it needs an NVIDIA GPU and its driver, so check "
              "`nvidia-smi`, or take batches on the host",
              cause.message);
}

static int forked(struct error *err) {
    return FAIL(err, CODE_FORKED,
                "CUDA cannot be used in a forked child of a process that has used it; take these "
                "batches in the parent, or spawn the child");
}

static int driver_load(struct error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_driver_once);
    if (driver_failure.code != CODE_OK && err)
        *err = driver_failure;
    TRY(driver_failure.code);
    return driver_generation == process_generation() ? CODE_OK : forked(err);
}

int gpu_probe(int *count, struct error *err) {
    TRY(open_driver(err));
    CUdevice device;
    for (*count = 0; cu.DeviceGet(&device, *count) == CUDA_SUCCESS;)
        ++*count;
    return CODE_OK;
}

/* The caller made its communicator with the copy that is loaded, which may be PyTorch's own. */
static int open_nccl(struct error *err) {
    void *library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    int version = 0;
    if (!library)
        return FAIL(err, CODE_INVALID,
                    "libnccl.so.2 is not loaded; make the communicator with the shared library");
#define FIND(name)                                   \
    if (!(nccl.name = dlsym(library, "nccl" #name))) \
        return FAIL(err, CODE_INVALID, "NCCL lacks nccl" #name "; upgrade it");
    NCCL_FUNCTIONS(FIND)
#undef FIND
    if (nccl.GetVersion(&version) != ncclSuccess || version < OLDEST_NCCL)
        return FAIL(err, CODE_INVALID, "NCCL has the version %d; upgrade it to %d", version,
                    OLDEST_NCCL);
    return CODE_OK;
}

int nccl_load(struct error *err) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool loaded;
    pthread_mutex_lock(&lock);
    int code = loaded ? CODE_OK : open_nccl(err);
    loaded = code == CODE_OK;
    pthread_mutex_unlock(&lock);
    return code;
}

int context_retain(struct context *context, int ordinal, struct error *err) {
    TRY(driver_load(err));
    if (cu.DeviceGet(&context->device, ordinal) != CUDA_SUCCESS)
        return FAIL(err, CODE_INVALID, "there is no CUDA device %d; check CUDA_VISIBLE_DEVICES",
                    ordinal);
    context->generation = process_generation();
    CUcontext handle;
    TRY(CU(DevicePrimaryCtxRetain, &handle, context->device));
    context->handle = handle;
    return CODE_OK;
}

void context_release(struct context *context) {
    if (context->handle && context->generation == process_generation())
        cu.DevicePrimaryCtxRelease(context->device);
    context->handle = NULL;
}

int context_enter(const struct context *context, struct error *err) {
    return context->generation == process_generation() ? CU(CtxPushCurrent, context->handle)
                                                       : forked(err);
}

void context_leave(void) {
    cu.CtxPopCurrent(&(CUcontext){NULL});
}

void context_restore(const struct context *context) {
    cu.CtxSetCurrent(context->handle);
}

int event_poll(CUevent event, bool *done, struct error *err) {
    CUresult result = cu.EventQuery(event);
    *done = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? CODE_OK : driver_check(result, "cuEventQuery", err);
}

int pause_polling(uint64_t start, uint64_t deadline, const struct interrupt *interrupt,
                  struct error *err) {
    uint64_t now = clock_now();
    if (now >= deadline)
        return CODE_TIMEOUT;
    if (now - start < 20 * MILLISECOND) {
        usleep(20);
        return CODE_OK;
    }
    int code = wait_for(-1, 0, now + MILLISECOND, interrupt, err);
    return code == CODE_TIMEOUT ? CODE_OK : code;
}
