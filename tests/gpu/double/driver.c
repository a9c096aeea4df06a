#include "client/lib/gpu/driver.h"
#include "proto/clock.h"
#include "proto/hash.h"
#include "tests/gpu/double/double.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST 256
#define DEVICES 2

struct CUctx_st {
    long retains;
};

struct mark {
    CUstream stream;
    uint64_t count; /* It is reached once the stream has run this much work. */
};

struct work {
    struct work *next;
    struct mark after;
    void *to;
    const void *from;
    size_t size;
    bool watched; /* The source is pinned memory, which must not change until it has been read. */
    uint64_t checksum, due;
    bool (*run)(void *context);
    void *context;
};

struct CUstream_st {
    struct work *first, *last;
    uint64_t queued, done;
    bool live;
    CUcontext context;
};

struct CUevent_st {
    CUcontext context;
    struct mark mark;
};

enum kind { UNUSED, DEVICE, PINNED, REGISTERED };

struct region {
    enum kind kind;
    char *start;
    size_t size;
};

struct double_controls double_controls = {.copy_delay_ms = 2};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[DEVICES];
/* The first are the devices' defaults. None is used twice. */
static struct CUstream_st streams[MOST] = {{.context = &contexts[0]}, {.context = &contexts[1]}};
static size_t stream_count = DEVICES;
static struct region regions[MOST];
static long events;
static _Thread_local CUcontext stack[MOST];
static _Thread_local int depth;

void double_fail(const char *message) {
    fprintf(stderr, "double: %s\n", message);
    _exit(70);
}

static void require(bool condition, const char *message) {
    if (!condition)
        double_fail(message);
}

static void enter(void) {
    require(depth > 0, "a call without a current context");
    pthread_mutex_lock(&lock);
}

static CUresult leave(CUresult result) {
    pthread_mutex_unlock(&lock);
    return result;
}

static CUcontext current(void) {
    return depth > 0 ? stack[depth - 1] : NULL;
}

static CUstream named(CUstream stream) {
    require(!stream || stream->live, "a stream was used after it was destroyed");
    return stream ? stream : &streams[current() - contexts];
}

static struct region *region_of(const void *address) {
    for (size_t i = 0; i < MOST; i++)
        if (regions[i].kind && (size_t)((const char *)address - regions[i].start) < regions[i].size)
            return &regions[i];
    return NULL;
}

static void add_region(enum kind kind, void *start, size_t size) {
    size_t i = 0;
    while (i < MOST && regions[i].kind)
        i++;
    require(start && i < MOST, "too much memory");
    regions[i] = (struct region){kind, start, size};
}

static void end_region(enum kind kind, const void *start) {
    struct region *region = region_of(start);
    require(region && region->kind == kind && region->start == start, "memory was freed twice");
    for (size_t i = 0; i < stream_count; i++)
        for (const struct work *work = streams[i].first; work; work = work->next)
            require(!work->size ||
                        (region_of(work->to) != region && region_of(work->from) != region),
                    "memory was freed or unlocked before its copy had run");
    region->kind = UNUSED;
}

/* NOLINTNEXTLINE(misc-no-recursion): a wait runs what it waits for. */
static bool reach(struct mark mark, bool forced) {
    for (CUstream stream = mark.stream; stream && stream->done < mark.count; stream->done++) {
        struct work *work = stream->first;
        if (stream == double_controls.held || (!forced && clock_now() < work->due) ||
            !reach(work->after, forced) || (work->run && !work->run(work->context)))
            return false;
        require(!work->watched || hash_checksum(work->from, work->size, 0) == work->checksum,
                "a slot was reused before its copy had run");
        if (work->size)
            memcpy(work->to, work->from, work->size);
        stream->first = work->next;
        free(work);
    }
    return true;
}

static CUresult await(struct mark mark) {
    require(reach(mark, true), "the host waited for work that cannot end");
    return leave(CUDA_SUCCESS);
}

static void enqueue(CUstream stream, struct work work) {
    struct work *kept = malloc(sizeof *kept);
    require(kept, "out of memory");
    *kept = work;
    *(stream->first ? &stream->last->next : &stream->first) = kept;
    stream->last = kept;
    stream->queued++;
}

void double_enqueue(CUstream stream, bool (*run)(void *context), void *context) {
    enter();
    enqueue(named(stream), (struct work){.run = run, .context = context});
    leave(CUDA_SUCCESS);
}

static bool free_staging(void *staging) {
    free(staging);
    return true;
}

static CUresult MemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    enter();
    const struct region *target = region_of(device_pointer(to));
    require(!target || target == region_of(device_pointer(to + size - 1)),
            "a copy overruns its buffer");
    bool pinned = region_of(from) != NULL;
    void *staging = pinned ? NULL : malloc(size);
    require(pinned || staging, "out of memory");
    double_controls.pinned_copies += pinned;
    double_controls.pageable_copies += !pinned;
    enqueue(named(stream),
            (struct work){.to = device_pointer(to),
                          .from = staging ? memcpy(staging, from, size) : from,
                          .size = size,
                          .watched = pinned,
                          .checksum = hash_checksum(from, size, 0),
                          .due = clock_now() + double_controls.copy_delay_ms * MILLISECOND});
    if (staging)
        enqueue(named(stream), (struct work){.run = free_staging, .context = staging});
    return leave(CUDA_SUCCESS);
}

static CUresult MemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    enter();
    enqueue(named(stream), (struct work){.to = to, .from = device_pointer(from), .size = size});
    return leave(CUDA_SUCCESS);
}

static CUresult MemAlloc(CUdeviceptr *memory, size_t size) {
    enter();
    void *start = malloc(size);
    add_region(DEVICE, start, size);
    *memory = (CUdeviceptr)memset(start, 0xdb, size);
    double_controls.allocations++;
    return leave(CUDA_SUCCESS);
}

static CUresult MemHostAlloc(void **memory, size_t size, unsigned flags) {
    (void)flags;
    enter();
    add_region(PINNED, *memory = malloc(size), size);
    return leave(CUDA_SUCCESS);
}

static CUresult release(enum kind kind, void *memory) {
    enter();
    end_region(kind, memory);
    if (kind != REGISTERED)
        free(memory);
    return leave(CUDA_SUCCESS);
}

static CUresult MemFree(CUdeviceptr memory) {
    return release(DEVICE, device_pointer(memory));
}

static CUresult MemFreeHost(void *memory) {
    return release(PINNED, memory);
}

static CUresult MemHostRegister(void *memory, size_t size, unsigned flags) {
    enter();
    require(flags == CU_MEMHOSTREGISTER_PORTABLE && !region_of(memory), "a wrong registration");
    if (double_controls.refuses_to_pin)
        return leave(CUDA_ERROR_OPERATING_SYSTEM);
    add_region(REGISTERED, memory, size);
    double_controls.registrations++;
    return leave(CUDA_SUCCESS);
}

static CUresult MemHostUnregister(void *memory) {
    (void)*(volatile char *)memory; /* It must still be mapped. */
    return release(REGISTERED, memory);
}

static CUresult StreamCreate(CUstream *stream, unsigned flags) {
    enter();
    require(flags == CU_STREAM_NON_BLOCKING, "a stream that waits for the default one");
    require(stream_count < MOST, "too many streams");
    *stream = &streams[stream_count++];
    (*stream)->live = true;
    (*stream)->context = current();
    return leave(CUDA_SUCCESS);
}

static CUresult StreamSynchronize(CUstream stream) {
    enter();
    return await((struct mark){named(stream), named(stream)->queued});
}

static CUresult StreamDestroy(CUstream stream) {
    enter();
    reach((struct mark){named(stream), stream->queued}, true);
    stream->live = false;
    return leave(CUDA_SUCCESS);
}

static CUresult StreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    (void)flags;
    enter();
    enqueue(named(stream), (struct work){.after = event->mark});
    return leave(CUDA_SUCCESS);
}

static CUresult EventCreate(CUevent *event, unsigned flags) {
    (void)flags;
    enter();
    require((*event = calloc(1, sizeof **event)), "out of memory");
    (*event)->context = current();
    events++;
    return leave(CUDA_SUCCESS);
}

static CUresult EventDestroy(CUevent event) {
    enter();
    free(event);
    events--;
    return leave(CUDA_SUCCESS);
}

static CUresult EventRecord(CUevent event, CUstream stream) {
    enter();
    require(event->context == named(stream)->context, "an event on the stream of another device");
    event->mark = (struct mark){named(stream), named(stream)->queued};
    return leave(CUDA_SUCCESS);
}

static CUresult EventQuery(CUevent event) {
    enter();
    return leave(reach(event->mark, false) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
}

static CUresult EventSynchronize(CUevent event) {
    enter();
    return await(event->mark);
}

static CUresult CtxPushCurrent(CUcontext context) {
    require(context == &contexts[0] || context == &contexts[1], "an unknown context");
    require(depth < MOST, "too many contexts were pushed");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult CtxPopCurrent(CUcontext *context) {
    require(depth > 0, "no context to pop");
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

/* It replaces the top of the stack, as cudaSetDevice() does. */
static CUresult CtxSetCurrent(CUcontext context) {
    depth -= depth > 0;
    return context ? CtxPushCurrent(context) : CUDA_SUCCESS;
}

static CUresult CtxGetDevice(CUdevice *device) {
    *device = current() ? (CUdevice)(current() - contexts) : 0;
    return current() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult DevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    pthread_mutex_lock(&lock);
    *flags = 0;
    *active = contexts[device].retains > 0;
    return leave(CUDA_SUCCESS);
}

static CUresult DevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    pthread_mutex_lock(&lock);
    *context = &contexts[device];
    contexts[device].retains++;
    return leave(CUDA_SUCCESS);
}

static CUresult DevicePrimaryCtxRelease(CUdevice device) {
    pthread_mutex_lock(&lock);
    require(contexts[device].retains-- > 0, "a context was released twice");
    return leave(CUDA_SUCCESS);
}

static CUresult DeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult GetErrorString(CUresult result, const char **text) {
    (void)result;
    *text = "the double was told to refuse";
    return CUDA_SUCCESS;
}

static CUresult Init(unsigned flags) {
    (void)flags;
    return CUDA_SUCCESS;
}

__attribute__((destructor)) void double_require_no_leaks(void) {
    bool leaked = events || contexts[0].retains || contexts[1].retains || depth;
    for (size_t i = 0; i < MOST; i++)
        leaked |= regions[i].kind || streams[i].live;
    require(!leaked, "a leak of memory, a lock on pages, a stream, an event or a context");
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags);
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
#define OFFER(which, since)                            \
    if (strcmp(name, "cu" #which) == 0) {              \
        PFN_cu##which##_v##since typed = which;        \
        *function = version >= (since) ? typed : NULL; \
        return CUDA_SUCCESS;                           \
    }
    require(flags == CU_GET_PROC_ADDRESS_LEGACY_STREAM, "another default stream than PyTorch's");
    DRIVER_FUNCTIONS(OFFER)
    OFFER(CtxGetDevice, 2000)
    OFFER(DevicePrimaryCtxGetState, 7000)
    return CUDA_ERROR_NOT_FOUND;
}
