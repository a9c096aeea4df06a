#include "client/lib/gpu/broadcast.h"

#include "client/lib/core/public.h"
#include "proto/clock.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_TIMEOUT (600 * SECOND)

struct tag {
    uint64_t epoch, step;
};

struct transfer {
    CUevent over;
    struct tag expected;
    uint64_t since;
};

struct broadcast {
    ncclComm_t communicator;
    int root;
    bool sends;
    uint64_t timeout;
    struct error failure;

    uint64_t begun, checked; /* Transfer n has place n % BROADCASTS_IN_FLIGHT in these three. */
    struct transfer transfers[BROADCASTS_IN_FLIGHT];
    struct tag *host_tags;
    CUdeviceptr device_tags;
};

static int nccl_check(ncclResult_t result, struct error *err) {
    if (result == ncclSuccess || result == ncclInProgress)
        return CODE_OK;
    return FAIL(err, CODE_IO, "NCCL failed: %s; abort the communicator",
                nccl.GetErrorString(result));
}

int broadcast_open(const latentd_cuda_options *options, bool sends, struct broadcast **out,
                   struct error *err) {
    TRY(nccl_load(err));
    int rank = 0, size = 0;
    TRY(nccl_check(nccl.CommUserRank(options->communicator, &rank), err));
    TRY(nccl_check(nccl.CommCount(options->communicator, &size), err));
    if (options->root < 0 || options->root >= size || sends != (rank == options->root))
        return FAIL(
            err, CODE_INVALID,
            "this is rank %d of %d and its stream %s, but the root is %d; the root's stream "
            "must send, and all others receive",
            rank, size, sends ? "sends" : "receives", options->root);
    struct broadcast *broadcast = *out = calloc(1, sizeof *broadcast);
    if (!broadcast)
        return FAIL_MEMORY(err);
    broadcast->communicator = options->communicator;
    broadcast->root = options->root;
    broadcast->sends = sends;
    broadcast->timeout =
        options->peer_timeout_ms ? options->peer_timeout_ms * MILLISECOND : DEFAULT_TIMEOUT;
    for (size_t i = 0; i < BROADCASTS_IN_FLIGHT; i++)
        TRY(CU(EventCreate, &broadcast->transfers[i].over, CU_EVENT_DISABLE_TIMING));
    TRY(CU(MemHostAlloc, (void **)&broadcast->host_tags, sizeof(struct tag[BROADCASTS_IN_FLIGHT]),
           0));
    return CU(MemAlloc, &broadcast->device_tags, sizeof(struct tag[BROADCASTS_IN_FLIGHT]));
}

void broadcast_close(struct broadcast *broadcast) {
    if (!broadcast)
        return;
    for (size_t i = 0; i < BROADCASTS_IN_FLIGHT && broadcast->transfers[i].over; i++) {
        cu.EventSynchronize(broadcast->transfers[i].over);
        cu.EventDestroy(broadcast->transfers[i].over);
    }
    if (broadcast->host_tags)
        cu.MemFreeHost(broadcast->host_tags);
    if (broadcast->device_tags)
        cu.MemFree(broadcast->device_tags);
    free(broadcast);
}

bool broadcast_has_failed(const struct broadcast *broadcast) {
    return broadcast && broadcast->failure.code != CODE_OK;
}

/* Passes on what a step wrote into `failure`. An interruption may be tried again. */
static int outcome(struct broadcast *broadcast, int code, struct error *err) {
    if (code != CODE_OK && err)
        *err = broadcast->failure;
    broadcast->failure.code = code == CODE_INTERRUPTED ? CODE_OK : code;
    return code;
}

static int timed_out(const struct broadcast *broadcast, struct tag tag, struct error *err) {
    return FAIL(err, CODE_TIMEOUT,
                "the broadcast of step %" PRIu64 " of epoch %" PRIu64
                " has not ended after %g s, so "
                "a replica has died or stalled; abort the communicator, then close the stream",
                tag.step, tag.epoch, (double)broadcast->timeout / (double)SECOND);
}

static int check_pending(struct broadcast *broadcast, struct error *err) {
    ncclResult_t state = ncclSuccess;
    TRY(nccl_check(nccl.CommGetAsyncError(broadcast->communicator, &state), err));
    TRY(nccl_check(state, err));
    for (; broadcast->checked < broadcast->begun; broadcast->checked++) {
        const struct transfer *transfer =
            &broadcast->transfers[broadcast->checked % BROADCASTS_IN_FLIGHT];
        bool over;
        TRY(event_poll(transfer->over, &over, err));
        if (!over)
            return clock_now() - transfer->since < broadcast->timeout
                       ? CODE_OK
                       : timed_out(broadcast, transfer->expected, err);
        struct tag got = broadcast->host_tags[broadcast->checked % BROADCASTS_IN_FLIGHT];
        if (got.epoch != transfer->expected.epoch || got.step != transfer->expected.step)
            return FAIL(err, CODE_CONFLICT,
                        "at step %" PRIu64 " of epoch %" PRIu64
                        " this replica was sent step %" PRIu64 " of epoch %" PRIu64
                        "; all replicas must seek and load states alike",
                        transfer->expected.step, transfer->expected.epoch, got.step, got.epoch);
    }
    return CODE_OK;
}

static int await_broadcasts(struct broadcast *broadcast, unsigned most,
                            const struct interrupt *interrupt, struct error *err) {
    for (uint64_t start = clock_now();;) {
        TRY(check_pending(broadcast, err));
        if (broadcast->begun - broadcast->checked <= most)
            return CODE_OK;
        TRY(pause_polling(start, NO_DEADLINE, interrupt, err));
    }
}

int broadcast_wait(struct broadcast *broadcast, unsigned most, const struct interrupt *interrupt,
                   struct error *err) {
    int code = broadcast->failure.code;
    return outcome(broadcast,
                   code ? code : await_broadcasts(broadcast, most, interrupt, &broadcast->failure),
                   err);
}

static ncclResult_t send_in_place(const struct broadcast *broadcast, void *memory, size_t size,
                                  CUstream stream) {
    return size ? nccl.Broadcast(memory, memory, size, ncclUint8, broadcast->root,
                                 broadcast->communicator, stream)
                : ncclSuccess;
}

static int issue(struct broadcast *broadcast, const latentd_batch *batch, CUstream stream,
                 struct error *err) {
    size_t place = broadcast->begun % BROADCASTS_IN_FLIGHT;
    struct transfer *transfer = &broadcast->transfers[place];
    struct tag *host = &broadcast->host_tags[place];
    CUdeviceptr tag = broadcast->device_tags + place * sizeof *host;
    transfer->expected = *host = (struct tag){batch->epoch, batch->step};
    transfer->since = clock_now();
    if (broadcast->sends)
        TRY(CU(MemcpyHtoDAsync, tag, host, sizeof *host, stream));

    TRY(nccl_check(nccl.GroupStart(), err));
    int code = nccl_check(send_in_place(broadcast, device_pointer(tag), sizeof *host, stream), err);
    for (size_t i = 0; code == CODE_OK && i < batch->field_count; i++)
        code = nccl_check(
            send_in_place(broadcast, batch->fields[i].data, tensor_size(&batch->fields[i]), stream),
            err);
    ncclResult_t state = nccl.GroupEnd();
    TRY(code);
    /* A communicator that does not block has queued nothing until it stops saying this. */
    while (state == ncclInProgress) {
        if (pause_polling(transfer->since, transfer->since + broadcast->timeout, NULL, err) !=
            CODE_OK)
            return timed_out(broadcast, transfer->expected, err);
        TRY(nccl_check(nccl.CommGetAsyncError(broadcast->communicator, &state), err));
    }
    TRY(nccl_check(state, err));

    if (!broadcast->sends)
        TRY(CU(MemcpyDtoHAsync, host, tag, sizeof *host, stream));
    TRY(CU(EventRecord, transfer->over, stream));
    broadcast->begun++;
    return CODE_OK;
}

int broadcast_batch(struct broadcast *broadcast, const latentd_batch *batch, CUstream stream,
                    struct error *err) {
    return outcome(broadcast, issue(broadcast, batch, stream, &broadcast->failure), err);
}
