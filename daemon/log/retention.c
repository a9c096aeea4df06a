#include "daemon/log/retention.h"

#include "daemon/log/cursors.h"
#include "daemon/log/evicted_keys.h"
#include "daemon/log/seek_points.h"

#include "daemon/dataset/table.h"
#include "daemon/dataset/versions.h"
#include "daemon/index/totals.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What checksums, padding, trees and records may add on disk. */
#define BYTES_PER_SAMPLE 512
#define BYTES_PER_FLUSHED_FIELD (32 * KIB)
#define BYTES_PER_FLUSH (64 * KIB)

struct writing {
    const void *owner;
    uint32_t segment;
};

uint64_t retention_segment_bytes(uint64_t limit) {
    return limit ? min_u64(round_up(limit / LIMIT_PER_SEGMENT, 2 * MIB), SEGMENT_BYTES)
                 : SEGMENT_BYTES;
}

struct limiting {
    struct dataset *dataset;
    uint64_t limit;
};

static int limit_in(struct txn *txn, void *context, struct error *err) {
    const struct limiting *limiting = context;
    struct dataset *dataset = limiting->dataset;
    struct commit_log_head head;
    Record__Version *draft;
    TRY(commit_log_get_head(txn, &head, err));
    TRY(versions_get_draft(txn, &draft, err));
    bool used = draft->samples || draft->next_segment || dataset->next_segment || dataset->writers;
    record_free(draft);
    if (used && !head.size_limit)
        return FAIL(err, CODE_CONFLICT,
                    "dataset %s has samples or writers without a size limit, and one would drop "
                    "those; write under another name",
                    quote(dataset->name).text);
    head.size_limit = limiting->limit;
    head.complete = true;
    return commit_log_put_head(txn, dataset, &head, err);
}

int retention_set_limit(struct dataset *dataset, uint64_t limit, struct error *err) {
    struct retention *retention = &dataset->retention;
    pthread_mutex_lock(&dataset->write_lock);
    int code = dataset_check_not_frozen(dataset, err);
    if (code == CODE_OK && limit != retention->size_limit)
        code = index_write(dataset->index, limit_in, &(struct limiting){dataset, limit}, err);
    if (code == CODE_OK) {
        dataset->segment_bytes = retention_segment_bytes(limit);
        pthread_mutex_lock(&retention->lock);
        retention->size_limit = limit;
        retention->credit = 0;
        pthread_mutex_unlock(&retention->lock);
    }
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}

bool retention_begin_segment(struct dataset *dataset, const void *owner, uint32_t segment) {
    pthread_mutex_lock(&dataset->retention.lock);
    bool kept = buffer_append(&dataset->retention.writing, &(struct writing){owner, segment},
                              sizeof(struct writing));
    pthread_mutex_unlock(&dataset->retention.lock);
    return kept;
}

void retention_end_segments(struct dataset *dataset, const void *owner, const uint32_t *current) {
    struct retention *retention = &dataset->retention;
    pthread_mutex_lock(&retention->lock);
    struct writing *all = retention->writing.data;
    size_t kept = 0;
    bool reached = false;
    for (size_t i = 0; i < BUFFER_COUNT(retention->writing, struct writing); i++) {
        reached |= current && all[i].owner == owner && all[i].segment == *current;
        if (reached || all[i].owner != owner)
            all[kept++] = all[i];
    }
    retention->writing.size = kept * sizeof *all;
    pthread_mutex_unlock(&retention->lock);
}

void retention_pin(struct dataset *dataset) {
    pthread_mutex_lock(&dataset->retention.lock);
    dataset->retention.pins++;
    pthread_mutex_unlock(&dataset->retention.lock);
}

void retention_unpin(struct dataset *dataset) {
    pthread_mutex_lock(&dataset->retention.lock);
    dataset->retention.pins--;
    pthread_mutex_unlock(&dataset->retention.lock);
}

int retention_check_still(struct dataset *dataset, const char *what, struct error *err) {
    bool finished = true;
    if (dataset->retention.size_limit)
        TRY(commit_log_is_finished(dataset, &finished, err));
    return finished
               ? CODE_OK
               : FAIL(err, CODE_INVALID,
                      "dataset %s drops samples to keep to its size limit, so until its writer "
                      "finishes it cannot have %s; read it with rows(follow=True)",
                      quote(dataset->name).text, what);
}

/* ---- Dropping -------------------------------------------------------------------------------- */

/* The segment whose last commit is the oldest. One that a crash left unnamed has version 0. */
struct victim {
    struct dataset *dataset;
    struct txn *txn;
    struct error *err;
    bool found;
    uint32_t segment;
    uint64_t version;
    struct commit_log_head head;
};

static int consider(int folder, const char *file, void *context) {
    (void)folder;
    struct victim *victim = context;
    const struct buffer *writing = &victim->dataset->retention.writing;
    if (strncmp(file, SEGMENT_PREFIX, strlen(SEGMENT_PREFIX)) != 0)
        return CODE_OK;
    uint32_t segment = (uint32_t)strtoul(file + strlen(SEGMENT_PREFIX), NULL, 10);
    if (strcmp(file, segment_name(segment).text) != 0)
        return CODE_OK;
    for (size_t i = 0; i < BUFFER_COUNT(*writing, struct writing); i++)
        if (((const struct writing *)writing->data)[i].segment == segment)
            return CODE_OK;
    struct commit_log_name name = commit_log_numbered(LOG_SEGMENT, segment);
    Record__SegmentUse *use;
    TRY(txn_get(victim->txn, TABLE_LOG, commit_log_key(&name), &record__segment_use__descriptor,
                &use, victim->err));
    uint64_t version = use ? use->last_version : 0;
    record_free(use);
    if (!victim->found || version < victim->version) {
        victim->found = true;
        victim->segment = segment;
        victim->version = version;
    }
    return CODE_OK;
}

static int choose_victim(struct txn *txn, void *context, struct error *err) {
    struct victim *victim = context;
    victim->txn = txn;
    TRY(commit_log_get_head(txn, &victim->head, err));
    return files_each(victim->dataset->folder, consider, victim, err);
}

static int drop_sample(struct txn *txn, struct dataset *dataset, struct totals *totals,
                       struct key key, uint64_t version, struct error *err) {
    struct commit_log_name name = commit_log_numbered(LOG_ENTRY, version);
    Record__Sample *record;
    commit_log_name_add_key(&name, key);
    TRY(samples_get(txn, totals->schema, key, version, &record, err));
    if (!record)
        return FAIL(err, CODE_DAMAGED, "the commit log lists a sample that the index lacks");
    totals_count(totals, record, UINT64_MAX);
    totals->version.changes++;
    record_free(record);
    TRY(samples_delete(txn, totals->schema, key, version, err));
    TRY(evicted_keys_add(txn, dataset, key, err));
    return txn_delete(txn, TABLE_LOG, commit_log_key(&name), err);
}

static int drop_commits(struct txn *txn, const struct victim *victim, struct totals *totals,
                        struct commit_log_head *head, struct error *err) {
    struct commit_log_name first = commit_log_name(LOG_ENTRY);
    for (;; head->dropped_samples++) {
        struct raw_entry entry;
        Record__Listed *listed;
        TRY(txn_seek(txn, TABLE_LOG, commit_log_key(&first), &entry, err));
        if (!commit_log_is(entry, LOG_ENTRY) || commit_log_name_number(entry.key) > victim->version)
            break;
        TRY(entry_decode(entry, &record__listed__descriptor, &listed, err));
        int code = drop_sample(txn, victim->dataset, totals,
                               (struct key){listed->key.data, listed->key.len},
                               commit_log_name_number(entry.key), err);
        record_free(listed);
        TRY(code);
    }
    head->dropped_version = max_u64(head->dropped_version, victim->version);
    return versions_put_draft(txn, &totals->version, err);
}

/* Every flush commits, so the draft has no samples of its own that this would publish. */
static int drop_in(struct txn *txn, void *context, struct error *err) {
    struct victim *victim = context;
    struct commit_log_name use = commit_log_numbered(LOG_SEGMENT, victim->segment);
    struct commit_log_head head;
    struct totals totals;
    Record__Version *draft;
    uint64_t newest;
    TRY(commit_log_get_head(txn, &head, err));
    TRY(versions_get_draft(txn, &draft, err));
    totals_init(&totals, dataset_schema(victim->dataset), draft);
    int code = drop_commits(txn, victim, &totals, &head, err);
    record_free(draft);
    TRY(code);
    victim->head = head;
    TRY(versions_commit_alone(txn, &newest, err));
    TRY(seek_points_drop(txn, head.dropped_samples, err));
    TRY(txn_delete(txn, TABLE_LOG, commit_log_key(&use), err));
    return commit_log_put_head(txn, victim->dataset, &head, err);
}

/* The index forgets it first. Emptying it frees the disk even if an expired follower has it mapped.
 */
static int drop(struct victim *victim, struct error *err) {
    struct dataset *dataset = victim->dataset;
    struct path name = segment_name(victim->segment);
    TRY(index_write(dataset->index, drop_in, victim, err));
    dataset->retention.dropped_samples = victim->head.dropped_samples;
    tables_trim(dataset->folder, 0); /* They are all of versions that are gone. */
    int fd = openat(dataset->folder, name.text, O_WRONLY | O_TRUNC | O_CLOEXEC);
    if (fd >= 0)
        close(fd);
    return unlinkat(dataset->folder, name.text, 0) == 0
               ? CODE_OK
               : FAIL_ERRNO(err, "cannot delete %s", name.text);
}

static int make_room(struct dataset *dataset, uint64_t cost, bool settled, struct error *err) {
    struct retention *retention = &dataset->retention;
    uint64_t limit = retention->size_limit, usable = limit - limit / LIMIT_PER_SEGMENT;
    for (;;) {
        uint64_t promised = retention->unflushed;
        uint64_t used = files_disk_bytes(dataset->folder, "") + promised;
        retention->credit = usable - min_u64(used, usable);
        if (retention->credit >= cost)
            return CODE_OK;
        if (retention->pins)
            return CODE_NO_ROOM;
        uint64_t needed = cursors_oldest_needed(dataset);
        struct victim victim = {.dataset = dataset, .err = err};
        TRY(index_read(dataset->index, choose_victim, &victim, err));
        if (victim.found &&
            (victim.version < needed || victim.version <= victim.head.dropped_version)) {
            TRY(drop(&victim, err));
            continue;
        }
        if (!victim.found && !retention->writing.size && !promised)
            return FAIL(err, CODE_INVALID,
                        "the index of dataset %s takes %s of its size limit of %s, since it keeps "
                        "dropped keys; raise the limit, or use consecutive integers as keys",
                        quote(dataset->name).text, phrase_size(used).text, phrase_size(limit).text);
        if (victim.found && settled && !promised)
            cursors_tell_stuck(dataset, victim.version);
        return CODE_NO_ROOM;
    }
}

int retention_admit(struct dataset *dataset, const struct schema *schema, uint64_t bytes,
                    size_t samples, bool settled, uint64_t *promised, struct error *err) {
    struct retention *retention = &dataset->retention;
    uint64_t limit = retention->size_limit;
    if (!limit)
        return CODE_OK;
    uint64_t flush = BYTES_PER_FLUSH + schema->field_count * BYTES_PER_FLUSHED_FIELD;
    uint64_t cost = flush + bytes + bytes / 32 + samples * BYTES_PER_SAMPLE;
    if (cost > limit / LIMIT_PER_WRITE)
        return FAIL(err, CODE_INVALID,
                    "this write takes up to %s on disk, and may take an eighth of the size limit, "
                    "which is %s; write fewer samples at a time, or raise the limit to %s",
                    phrase_size(cost).text, phrase_size(limit).text,
                    phrase_size(round_up(cost * LIMIT_PER_WRITE, MIB)).text);
    cost -= *promised ? flush : 0;
    pthread_mutex_lock(&retention->lock);
    int code = retention->credit >= cost ? CODE_OK : make_room(dataset, cost, settled, err);
    if (code == CODE_OK) {
        retention->credit -= cost;
        retention->unflushed += cost;
        *promised += cost;
    }
    pthread_mutex_unlock(&retention->lock);
    return code;
}

void retention_settle(struct dataset *dataset, uint64_t promised) {
    dataset->retention.unflushed -= promised;
}
