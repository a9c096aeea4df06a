/* One communicator of two ranks, which a single thread drives in turn. It never blocks: a group is
 * queued only at the second poll after its end. */
#include "tests/gpu/double/double.h"

#include <nccl.h>
#include <stdlib.h>
#include <string.h>

#define MOST_IN_GROUP 16

struct transfer {
    struct transfer *next;
    ncclComm_t communicator;
    CUstream stream;
    bool sends;
    void *memory;
    size_t size;
};

struct ncclComm {
    int rank;
    bool aborted;
    unsigned polls_left;
};

/* nccl.h declares these without their parameters. */
ncclResult_t ncclGroupStart(void); /* NOLINT(readability-redundant-declaration) */
ncclResult_t ncclGroupEnd(void);   /* NOLINT(readability-redundant-declaration) */

static struct ncclComm ranks[2];
static struct transfer *group[MOST_IN_GROUP], *mail;
static size_t group_size;

ncclResult_t ncclCommInitAll(ncclComm_t *communicators, int count, const int *devices) {
    (void)devices;
    for (int i = 0; i < count; i++) {
        ranks[i] = (struct ncclComm){.rank = i};
        communicators[i] = &ranks[i];
    }
    return ncclSuccess;
}

static void drop_letter(void) {
    struct transfer *letter = mail;
    mail = letter->next;
    free(letter->memory);
    free(letter);
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    communicator->aborted = true;
    while (mail)
        drop_letter();
    return ncclSuccess;
}

static bool run(void *context) {
    struct transfer *transfer = context, **link = &mail;
    if (transfer->sends && !transfer->communicator->aborted) {
        void *copy = malloc(transfer->size);
        if (!copy)
            double_fail("out of memory");
        transfer->memory = memcpy(copy, transfer->memory, transfer->size);
        while (*link)
            link = &(*link)->next;
        *link = transfer;
        return true;
    }
    if (!transfer->communicator->aborted) {
        if (!mail)
            return false;
        if (mail->size != transfer->size)
            double_fail("the ranks broadcast different sizes");
        memcpy(transfer->memory, mail->memory, mail->size);
        drop_letter();
    }
    free(transfer);
    return true;
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
    struct transfer *transfer = malloc(sizeof *transfer);
    if (!transfer || from != to || type != ncclUint8 || group_size == MOST_IN_GROUP)
        double_fail("a broadcast that is not of bytes in place");
    *transfer =
        (struct transfer){NULL, communicator, stream, communicator->rank == root, to, count};
    group[group_size++] = transfer;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    if (group_size)
        double_fail("a call while the last group was in progress");
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    group[0]->communicator->polls_left = 2;
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *state) {
    if (communicator->polls_left && --communicator->polls_left == 0) {
        for (size_t i = 0; i < group_size; i++)
            double_enqueue(group[i]->stream, run, group[i]);
        group_size = 0;
    }
    *state = double_controls.loses_peer ? ncclRemoteError
             : communicator->polls_left ? ncclInProgress
                                        : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int *rank) {
    *rank = communicator->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int *count) {
    (void)communicator;
    *count = 2;
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    (void)result;
    return "the peer has gone";
}
