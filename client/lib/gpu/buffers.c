#include "client/lib/gpu/buffers.h"

#include "proto/text.h"

#include <pthread.h>
#include <stdlib.h>

/* Past this many, a copy waits for the consumer instead of taking more memory. */
#define ENOUGH_BUFFERS 8

struct buffers {
    struct context context;
    bool ours;
    pthread_mutex_t lock; /* Guards the rest. */
    unsigned references, count;
    struct device_buffer *free;
};

static void put_last(struct buffers *pool, struct device_buffer *buffer) {
    struct device_buffer **at = &pool->free;
    while (*at)
        at = &(*at)->next;
    buffer->next = NULL;
    *at = buffer;
}

static void destroy(struct device_buffer *buffer) {
    if (buffer->released && buffer->pool->ours)
        cu.EventSynchronize(buffer->released);
    if (buffer->released)
        cu.EventDestroy(buffer->released);
    if (buffer->memory && buffer->pool->ours)
        cu.MemFree(buffer->memory);
    free(buffer);
}

/* Allocates the memory if it is ours. */
static int make(struct buffers *pool, void *memory, uint64_t size, struct device_buffer **out,
                struct error *err) {
    struct device_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return FAIL_MEMORY(err);
    *buffer = (struct device_buffer){.pool = pool, .memory = (CUdeviceptr)memory, .size = size};
    int code = CU(EventCreate, &buffer->released, CU_EVENT_DISABLE_TIMING);
    if (code == CODE_OK && pool->ours)
        code = CU(MemAlloc, &buffer->memory, size);
    if (code != CODE_OK) {
        destroy(buffer);
        return code;
    }
    pool->count++;
    *out = buffer;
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
        struct device_buffer *buffer = NULL;
        TRY(make(pool, options->buffers[i], options->buffer_bytes, &buffer, err));
        put_last(pool, buffer);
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
        struct device_buffer *buffer = pool->free;
        pool->free = buffer->next;
        destroy(buffer);
    }
    context_release(&pool->context);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

static int take_locked(struct buffers *pool, uint64_t size, CUstream writer,
                       struct device_buffer **out, struct error *err) {
    struct device_buffer **at = &pool->free;
    while (*at && (*at)->size < size)
        at = &(*at)->next;
    bool idle = false;
    if (*at)
        TRY(event_poll((*at)->released, &idle, err));
    if (pool->ours && !idle && (!*at || pool->count < ENOUGH_BUFFERS))
        return make(pool, NULL, size, out, err);
    if (!*at && pool->free)
        return FAIL(err, CODE_INVALID, "a batch may take %s, but each of your buffers has %s",
                    phrase_size(size).text, phrase_size(pool->free->size).text);
    if (!*at)
        return FAIL(err, CODE_BUSY, "all %u of your buffers hold batches; release one first",
                    pool->count);
    if (!idle)
        TRY(CU(StreamWaitEvent, writer, (*at)->released, 0));
    *out = *at;
    *at = (*at)->next;
    return CODE_OK;
}

int buffers_take(struct buffers *pool, uint64_t size, CUstream writer, struct device_buffer **out,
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
    struct device_buffer *buffer = context;
    struct buffers *pool = buffer->pool;
    if (context_enter(&pool->context, NULL) != CODE_OK)
        return; /* In a forked child, or after the driver has shut down. */
    cu.EventRecord(buffer->released, buffer->user);
    pthread_mutex_lock(&pool->lock);
    put_last(pool, buffer);
    pthread_mutex_unlock(&pool->lock);
    buffers_close(pool);
    context_leave();
}
