#include "client/lib/gpu/uploads.h"

#include "client/lib/stream/slot.h"
#include "proto/bounds.h"

static struct upload *upload_at(struct uploads *uploads, uint64_t number) {
    return &uploads->places[number % RING_MAX_SLOTS];
}

int uploads_open(struct uploads *uploads, const struct context *context,
                 const latentd_cuda_options *options, struct error *err) {
    *uploads =
        (struct uploads){.options = *options, .context = context, .side = options->copy_stream};
    if (!uploads->side)
        TRY(CU(StreamCreate, &uploads->side, CU_STREAM_NON_BLOCKING));
    for (size_t i = 0; i < RING_MAX_SLOTS; i++)
        TRY(CU(EventCreate, &uploads->places[i].copied, CU_EVENT_DISABLE_TIMING));
    return options->allocate ? CODE_OK : buffers_open(options, &uploads->buffers, err);
}

static void discard(const struct uploads *uploads, latentd_batch *batch) {
    if (uploads->options.allocate && uploads->options.discard) {
        uploads->options.discard(uploads->options.context, batch);
        context_restore(uploads->context);
    }
    latentd_batch_release(batch);
}

void uploads_drop_queued(struct uploads *uploads) {
    for (; uploads->handed < uploads->begun; uploads_pop(uploads))
        discard(uploads, upload_at(uploads, uploads->handed)->batch);
}

int uploads_reclaim(struct uploads *uploads, struct error *err) {
    for (; uploads->freed < uploads->begun; uploads->freed++) {
        const struct upload *upload = upload_at(uploads, uploads->freed);
        bool copied;
        TRY(event_poll(upload->copied, &copied, err));
        if (!copied)
            break;
        ring_give_back(uploads->ring, upload->slot);
    }
    return CODE_OK;
}

/* The order matters: the copies end, then the pages are unlocked, and only then unmapped. */
static void leave_ring(struct uploads *uploads) {
    if (!uploads->ring)
        return;
    uploads_drop_queued(uploads);
    for (; uploads->freed < uploads->begun; uploads->freed++) {
        cu.EventSynchronize(upload_at(uploads, uploads->freed)->copied);
        ring_give_back(uploads->ring, upload_at(uploads, uploads->freed)->slot);
    }
    if (uploads->pinned)
        cu.MemHostUnregister(ring_slots(uploads->ring, NULL));
    ring_release(uploads->ring);
    uploads->ring = NULL;
}

void uploads_use_ring(struct uploads *uploads, struct ring *ring, struct error *why) {
    leave_ring(uploads);
    size_t size;
    void *slots = ring_slots(ring, &size);
    uploads->ring = ring_retain(ring);
    uploads->pinned = driver_check(cu.MemHostRegister(slots, size, CU_MEMHOSTREGISTER_PORTABLE),
                                   "cuMemHostRegister", why) == CODE_OK;
}

void uploads_close(struct uploads *uploads) {
    leave_ring(uploads);
    buffers_close(uploads->buffers);
    for (size_t i = 0; i < RING_MAX_SLOTS && uploads->places[i].copied; i++)
        cu.EventDestroy(uploads->places[i].copied);
    if (uploads->side && !uploads->options.copy_stream)
        cu.StreamDestroy(uploads->side);
    *uploads = (struct uploads){0};
}

static void *allocate(const struct uploads *uploads, const latentd_batch *batch,
                      const latentd_tensor *tensor) {
    void *memory = uploads->options.allocate(uploads->options.context, batch, tensor);
    context_restore(uploads->context);
    return memory;
}

/* Starts each tensor's copy, and points the tensor to where it is going. */
static int start_copies(const struct uploads *uploads, const struct upload *upload,
                        struct error *err) {
    struct slot_view *view = (struct slot_view *)upload->batch;
    uint64_t used = 0;
    for (size_t i = 0; i < view->format->count; i++) {
        const struct slot_entry *entry = &view->format->entries[i];
        latentd_tensor *tensor = &view->tensors[i];
        if (entry->for_device && entry->same_as < i)
            tensor->data = view->tensors[entry->same_as].data;
        if (!entry->for_device || entry->same_as < i)
            continue;
        const void *source = tensor->data;
        uint64_t size = tensor_size(tensor);
        if (upload->buffer && !span_fits(used, size, upload->buffer->size))
            return FAIL(err, CODE_PROTOCOL, "the batch is larger than the daemon said it could be");
        tensor->data = upload->buffer ? device_pointer(upload->buffer->memory + used)
                                      : allocate(uploads, upload->batch, tensor);
        if (!tensor->data)
            return FAIL(err, CODE_NO_MEMORY, "the allocator has no device memory for a batch");
        used += round_up(size, SLOT_ALIGNMENT);
        if (source && size)
            TRY(CU(MemcpyHtoDAsync, (CUdeviceptr)tensor->data, source, size, uploads->side));
    }
    return CU(EventRecord, upload->copied, uploads->side);
}

int uploads_begin(struct uploads *uploads, unsigned slot, struct position position,
                  struct error *err) {
    struct upload *upload = upload_at(uploads, uploads->begun);
    *upload = (struct upload){.copied = upload->copied, .slot = slot};
    TRY(ring_read(uploads->ring, slot, position, SLOT_COPY_LABELS, &upload->batch, err));
    int code = uploads->buffers ? buffers_take(uploads->buffers, ring_batch_bytes(uploads->ring),
                                               uploads->side, &upload->buffer, err)
                                : CODE_OK;
    if (upload->buffer)
        batch_on_release(upload->batch, buffer_return, upload->buffer);
    if (code == CODE_OK && (code = start_copies(uploads, upload, err)) != CODE_OK)
        cu.StreamSynchronize(uploads->side); /* Some copies may be reading the slot. */
    if (code != CODE_OK) {
        discard(uploads, upload->batch);
        return code;
    }
    ring_hold(uploads->ring, slot);
    uploads->begun++;
    return CODE_OK;
}

int uploads_order(struct uploads *uploads, CUstream consumer, latentd_batch **batch,
                  struct error *err) {
    const struct upload *upload = upload_at(uploads, uploads->handed);
    TRY(CU(StreamWaitEvent, consumer, upload->copied, 0));
    if (upload->buffer)
        upload->buffer->user = consumer;
    *batch = upload->batch;
    return CODE_OK;
}

void uploads_pop(struct uploads *uploads) {
    upload_at(uploads, uploads->handed++)->batch = NULL;
}
