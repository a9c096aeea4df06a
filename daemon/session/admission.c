/* Measuring a dataset looks at each of its files, so that is done after a flush and before a
 * refusal, and in between the puts are added up. The measure misses the chunks that other writers
 * still have open, and the index that a put will need. */
#include "daemon/session/admission.h"

#include "daemon/dataset/table.h"

#include "proto/dtype.h"

#include <sys/statvfs.h>

#define LARGEST_RESERVE (64 * MIB)

/* The put is not checked yet. One that makes no sense counts as little, and is refused later. */
static uint64_t bytes_of(const Wire__Put *put) {
    uint64_t total = 0;
    if (put->n_entries > MAX_SAMPLES_PER_PUT || put->n_fields > MAX_FIELDS)
        return 0;
    for (size_t i = 0; i < put->n_entries; i++) {
        const Wire__Put__Entry *entry = put->entries[i];
        uint64_t sample = 0;
        for (size_t j = 0, first = 0; j < put->n_fields; first += put->fields[j++]->rank) {
            const Wire__Field *field = put->fields[j];
            uint64_t bytes;
            if (!span_fits(first, field->rank, entry->n_dims) ||
                !tensor_bytes(field->dtype, field->rank ? entry->dims + first : NULL, field->rank,
                              &bytes))
                return 0;
            if (bytes && field->rank && encoding_has_bits(field->bits)) {
                uint64_t rows = entry->dims[first];
                bytes = rows * encoded_bytes(field->bits, bytes / dtype_size(field->dtype) / rows);
            }
            if ((sample += bytes) > MAX_SAMPLE_BYTES)
                return 0;
        }
        /* A page in 256 holds checksums. */
        total += sample + sample / 256 + entry->key.len + entry->meta.len;
    }
    return total;
}

/* The reserve is for open chunks and indexes: of this writer's flush, and of other datasets. */
static int check_disk(const struct dataset *dataset, uint64_t bytes, struct error *err) {
    struct statvfs disk;
    if (fstatvfs(dataset->folder, &disk) != 0 || disk.f_blocks == 0)
        return CODE_OK;
    uint64_t left = disk.f_bavail * disk.f_frsize;
    uint64_t reserve = min_u64(disk.f_blocks * disk.f_frsize / 8, LARGEST_RESERVE);
    if (left >= reserve && bytes <= left - reserve)
        return CODE_OK;
    return FAIL(err, CODE_IO,
                "cannot write %s: the store's disk is full, with %s free, of which %s is kept for "
                "commits; free some space, and write it again",
                phrase_size(bytes).text, phrase_size(left).text, phrase_size(reserve).text);
}

/* The payload that the dataset's writers have been admitted, and have not yet sent. */
static uint64_t bytes_to_come(const struct session *session) {
    uint64_t total = 0;
    pthread_mutex_lock(&session->service->lock);
    for (const struct session *other = session->service->sessions; other; other = other->next) {
        uint64_t promised = other->bytes_promised;
        if (other->role.dataset == session->role.dataset)
            total += promised - min_u64(promised, other->bytes_written);
    }
    pthread_mutex_unlock(&session->service->lock);
    return total;
}

/* Takes `measured` as the estimate unless it is 0. Gives the quota that is in the way, or 0. */
static uint64_t admit(struct policy *policy, uint64_t measured, uint64_t bytes) {
    pthread_mutex_lock(&policy->lock);
    uint64_t quota = policy->rules.quota_bytes, used = measured ? measured : policy->disk_estimate;
    bool fits = !quota || (used && span_fits(used, bytes, quota));
    policy->disk_estimate = quota && fits ? used + bytes : used;
    pthread_mutex_unlock(&policy->lock);
    return fits ? 0 : quota;
}

static uint64_t measure(const struct session *session) {
    uint64_t to_come = bytes_to_come(session);
    return max_u64(to_come + files_disk_bytes(session->role.dataset->folder, ""), 1);
}

static int check_quota(struct session *session, uint64_t bytes, struct error *err) {
    struct dataset *dataset = session->role.dataset;
    if (!admit(dataset->policy, 0, bytes))
        return CODE_OK;
    /* What this writer has open has to be on disk to be measured. */
    struct writer_state state;
    if (session->has_unflushed)
        TRY(writer_flush(session->writer, &(Wire__Flush)WIRE__FLUSH__INIT, &state, err));
    session->has_unflushed = false;
    uint64_t used = measure(session), quota = admit(dataset->policy, used, bytes);
    if (quota) { /* Readers' tables can be built again. */
        tables_trim(dataset->folder, 0);
        used = measure(session);
        quota = admit(dataset->policy, used, bytes);
    }
    if (!quota)
        return CODE_OK;
    return FAIL(err, CODE_QUOTA,
                "cannot write %s: dataset %s takes %s of its disk quota of %s; raise that with "
                "`latentctl quota`, or remove samples and run `latentctl compact "
                "--drop-old-versions`",
                phrase_size(bytes).text, quote(dataset->name).text, phrase_size(used).text,
                phrase_size(quota).text);
}

int admission_check(struct session *session, const Wire__Put *put, struct error *err) {
    if (!session->writer || put->mode == WIRE__PUT__MODE__REMOVE)
        return CODE_OK;
    uint64_t bytes = bytes_of(put);
    TRY(check_disk(session->role.dataset, bytes, err));
    TRY(check_quota(session, bytes, err));
    session->bytes_promised = session->bytes_written + bytes;
    session->has_unflushed = true;
    return CODE_OK;
}

void admission_settle(struct session *session, bool flushed) {
    struct policy *policy = session->role.dataset->policy;
    if (writer_expects(session->writer, 1, NULL) != CODE_OK)
        session->bytes_promised = 0;
    if (!flushed)
        return;
    session->has_unflushed = false;
    pthread_mutex_lock(&policy->lock);
    bool has_quota = policy->rules.quota_bytes != 0;
    pthread_mutex_unlock(&policy->lock);
    if (has_quota)
        admit(policy, measure(session), 0);
}
