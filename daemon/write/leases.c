#include "daemon/write/leases.h"

#include "daemon/dataset/samples.h"
#include "daemon/log/evicted_keys.h"
#include "daemon/write/omissions.h"
#include "daemon/write/pending_keys.h"
#include "proto/clock.h"
#include "proto/frame.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

struct lease {
    struct key key; /* First, for key_order(). */
    uint64_t since;
    bool lapsed; /* Another writer has taken it over. */
    uint8_t key_bytes[];
};

static void unlist(struct dataset *dataset, struct lease *lease) {
    if (lease->lapsed)
        return;
    tdelete(lease, &dataset->leases, key_order);
    dataset->lease_count--;
    lease->lapsed = true;
}

static void keep_newest(struct dataset *dataset, struct buffer *held, size_t keep) {
    struct lease **leases = held->data;
    size_t count = BUFFER_COUNT(*held, struct lease *), ended = count - min_u64(keep, count);
    for (size_t i = 0; i < count; i++) {
        if (i >= ended) {
            leases[i - ended] = leases[i];
            continue;
        }
        unlist(dataset, leases[i]);
        free(leases[i]);
    }
    held->size -= ended * sizeof(struct lease *);
}

void leases_end(struct dataset *dataset, struct buffer *held) {
    pthread_mutex_lock(&dataset->write_lock);
    keep_newest(dataset, held, 0);
    pthread_mutex_unlock(&dataset->write_lock);
    buffer_free(held);
}

struct renewal {
    struct dataset *dataset;
    struct buffer *held, *states;
    const Wire__Lease *request;
    uint32_t granted;
};

static int grant(struct renewal *renewal, struct key key, struct error *err) {
    struct lease *lease = malloc(sizeof *lease + key.size);
    if (lease) {
        *lease = (struct lease){{lease->key_bytes, key.size}, clock_now(), false};
        memcpy(lease->key_bytes, key.bytes, key.size);
    }
    if (!lease || !buffer_reserve(renewal->held, sizeof(struct lease *)) ||
        !tsearch(lease, &renewal->dataset->leases, key_order)) {
        free(lease);
        return FAIL_MEMORY(err);
    }
    buffer_append(renewal->held, &lease, sizeof(struct lease *));
    renewal->dataset->lease_count++;
    renewal->granted++;
    return CODE_OK;
}

/* As with a sample, a key without a stamp takes any. */
static int is_omitted(struct txn *txn, const Wire__Lease *request, struct key key,
                      ProtobufCBinaryData stamp, bool *omitted, struct error *err) {
    Record__Omission *record = NULL;
    if (request->skips_unwanted || request->skips_failed)
        TRY(omissions_get(txn, request->key_kind, key, &record, err));
    Record__Sample stamped = RECORD__SAMPLE__INIT;
    if (record)
        stamped.stamp = record->stamp;
    *omitted = record && sample_is_fresh(&stamped, stamp) &&
               (record->message.len ? request->skips_failed : request->skips_unwanted);
    record_free(record);
    return CODE_OK;
}

static int judge(struct txn *txn, struct renewal *renewal, struct key key,
                 ProtobufCBinaryData stamp, uint8_t *state, struct error *err) {
    struct dataset *dataset = renewal->dataset;
    const Wire__Lease *request = renewal->request;
    Record__Sample *record;
    TRY(key_check(request->key_kind, key, err));
    TRY(samples_get(txn, dataset_schema(dataset), key,
                    request->version ? request->version : VERSION_DRAFT, &record, err));
    bool stored = sample_is_fresh(record, stamp);
    record_free(record);
    if (!stored)
        TRY(evicted_keys_has(txn, dataset, key, &stored, err));
    bool omitted = false;
    if (!stored)
        TRY(is_omitted(txn, request, key, stamp, &omitted, err));
    *state = stored    ? WIRE__LEASED__STATE__STORED
             : omitted ? WIRE__LEASED__STATE__OMITTED
                       : WIRE__LEASED__STATE__MISSING;
    if (stored || omitted || !request->wanted)
        return CODE_OK;

    struct lease **found = tfind(&key, &dataset->leases, key_order);
    uint64_t patience = request->patience_ms;
    bool taken = found ? !patience || (clock_now() - (*found)->since) / MILLISECOND < patience
                       : !patience && pending_keys_has(dataset, key);
    *state = taken ? WIRE__LEASED__STATE__TAKEN : WIRE__LEASED__STATE__GRANTED;
    if (taken)
        return CODE_OK;
    if (found)
        unlist(dataset, *found);
    return grant(renewal, key, err);
}

static int renew_in(struct txn *txn, void *context, struct error *err) {
    struct renewal *renewal = context;
    const Wire__Lease *request = renewal->request;
    struct key list = {request->keys.data, request->keys.len}, key;
    for (size_t i = 0; i < MAX_KEYS_PER_LEASE && key_list_pop(request->key_kind, &list, &key);
         i++) {
        ProtobufCBinaryData stamp = {0};
        uint8_t state;
        if (span_fits(i * HASH_BYTES, HASH_BYTES, request->stamps.len))
            stamp = wire_bytes(request->stamps.data + i * HASH_BYTES, HASH_BYTES);
        TRY(judge(txn, renewal, key, stamp, &state, err));
        if (!buffer_append(renewal->states, &state, 1))
            return FAIL_MEMORY(err);
        if (request->wanted && renewal->granted == request->wanted)
            break;
    }
    return CODE_OK;
}

int leases_renew(struct dataset *dataset, struct buffer *held, const Wire__Lease *request,
                 struct buffer *states, uint64_t *leases, struct error *err) {
    struct renewal renewal = {dataset, held, states, request, 0};
    if (request->keep > 2 * MAX_SAMPLES_PER_PUT)
        return FAIL(err, CODE_INVALID, "a writer takes at most %d keys at a time",
                    MAX_SAMPLES_PER_PUT);
    /* A flush drops its pending keys under this lock, and only once the index has their samples. */
    pthread_mutex_lock(&dataset->write_lock);
    keep_newest(dataset, held, request->keep);
    int code = request->keys.len
                   ? schema_check_key_kind(dataset_schema(dataset), request->key_kind, err)
                   : CODE_OK;
    if (code == CODE_OK)
        code = index_read(dataset->index, renew_in, &renewal, err);
    *leases = dataset->lease_count;
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}
