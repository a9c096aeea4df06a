#include "client/lib/gpu/buffers.h"

#include "proto/text.h"

#include <pthread.h>
#include <stdlib.h>

/* Past this many, a copy waits for the consumer instead of taking more memory. */
#define PLENTY 8

struct buffers {
    struct context context;
    bool ours;
    pthread_mutex_t lock; /* Guards the rest. */
    unsigned references, count;
    struct buffer_lease *free;
};

static void put_last(struct buffers *pool, struct buffer_lease *lease) {
    struct buffer_lease **link = &pool->free;
    while (*link)
        link = &(*link)->next;
    lease->next = NULL;
    *link = lease;
}

static void destroy(struct buffer_lease *lease) {
    if (lease->released && lease->pool->ours)
        cu.EventSynchronize(lease->released);
    if (lease->released)
        cu.EventDestroy(lease->released);
    if (lease->memory && lease->pool->ours)
        cu.MemFree(lease->memory);
    free(lease);
}

/* Allocates the memory if it is ours. */
static int make(struct buffers *pool, void *memory, uint64_t size, struct buffer_lease **out,
                struct error *err) {
    struct buffer_lease *lease = malloc(sizeof *lease);
    if (!lease)
        return FAIL_MEMORY(err);
    *lease = (struct buffer_lease){.pool = pool, .memory = (CUdeviceptr)memory, .size = size};
    int code = CU(EventCreate, &lease->released, CU_EVENT_DISABLE_TIMING);
    if (code == CODE_OK && pool->ours)
        code = CU(MemAlloc, &lease->memory, size);
    if (code != CODE_OK) {
        destroy(lease);
        return code;
    }
    pool->count++;
    *out = lease;
    return CODE_OK;
}

int buffers_open(const latentd_cuda_options *options, struct buffers **out, struct error *err) {
    struct buffers *pool = *out = malloc(sizeof *pool);
    if (!pool)
        return FAIL_MEMORY(err);
    *pool = (struct buffers){
        .ours = options->buffer_count == 0, .lock = PTHREAD_MUTEX_INITIALIZER, .references = 1};
    TRY(context_retain(&pool->context, options->device, err));
    for (size_t i = 0; i < options->buffer_count; i++) {
        struct buffer_lease *lease = NULL;
        TRY(make(pool, options->buffers[i], options->buffer_bytes, &lease, err));
        put_last(pool, lease);
    }
    return CODE_OK;
}

void buffers_close(struct buffers *pool) {
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    bool last = --pool->references == 0;
    pthread_mutex_unlock(&pool->lock);
    if (!last)
        return;
    while (pool->free) {
        struct buffer_lease *lease = pool->free;
        pool->free = lease->next;
        destroy(lease);
    }
    context_release(&pool->context);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

static int take_locked(struct buffers *pool, uint64_t size, CUstream writer,
                       struct buffer_lease **out, struct error *err) {
    struct buffer_lease **link = &pool->free;
    while (*link && (*link)->size < size)
        link = &(*link)->next;
    bool idle = false;
    if (*link)
        TRY(event_poll((*link)->released, &idle, err));
    if (pool->ours && !idle && (!*link || pool->count < PLENTY))
        return make(pool, NULL, size, out, err);
    if (!*link && pool->free)
        return FAIL(err, CODE_INVALID, "a batch may take %s, but each of your buffers has %s",
                    phrase_size(size).text, phrase_size(pool->free->size).text);
    if (!*link)
        return FAIL(err, CODE_BUSY, "all %u of your buffers hold batches; release one first",
                    pool->count);
    if (!idle)
        TRY(CU(StreamWaitEvent, writer, (*link)->released, 0));
    *out = *link;
    *link = (*link)->next;
    return CODE_OK;
}

int buffers_take(struct buffers *pool, uint64_t size, CUstream writer, struct buffer_lease **out,
                 struct error *err) {
    pthread_mutex_lock(&pool->lock);
    int code = take_locked(pool, size, writer, out, err);
    pool->references += code == CODE_OK;
    pthread_mutex_unlock(&pool->lock);
    if (code == CODE_OK)
        (*out)->user = writer;
    return code;
}

void buffer_return(void *context) {
    struct buffer_lease *lease = context;
    struct buffers *pool = lease->pool;
    if (context_enter(&pool->context, NULL) != CODE_OK)
        return; /* In a forked child, or after the driver has shut down. */
    cu.EventRecord(lease->released, lease->user);
    pthread_mutex_lock(&pool->lock);
    put_last(pool, lease);
    pthread_mutex_unlock(&pool->lock);
    buffers_close(pool);
    context_leave();
}
