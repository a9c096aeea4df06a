/* Verifies every stored sample, of old versions and unpublished ones too, and then that the newest
 * version's samples add up to its digest. Each record has its own short transaction, so that hours
 * of checking hold up no writer. */
#include "daemon/dataset/reader.h"
#include "daemon/dataset/versions.h"
#include "daemon/reports/report.h"
#include "daemon/tasks/repair.h"

#include <string.h>

#define DAMAGE_LISTED 10000

struct audit {
    struct dataset *dataset;
    uint64_t newest;
    json_t *damaged;
    uint64_t samples, bytes, damaged_count, replaced_damaged;
    uint64_t unreadable; /* Of the damaged ones, those that no checksum has shown to be bad. */
    bool drops_unreadable;
    struct hash digest;
    struct block_reader reader;
    struct bookmark committed; /* The last record that the newest version has. */
    struct repair *repair;     /* NULL if it only checks. */
};

/* True if the newest version, or one to come, has this record. A key's come newest first. */
static bool is_current(struct audit *audit, const struct bookmark *bookmark) {
    if (bookmark_same_key(bookmark, &audit->committed))
        return false;
    if (bookmark_version(bookmark) <= audit->newest)
        audit->committed = *bookmark;
    return true;
}

static int note_damage(struct audit *audit, const struct bookmark *bookmark,
                       const Record__Sample *record, const struct error *problem,
                       struct error *err) {
    const struct schema *schema = dataset_schema(audit->dataset);
    struct key key = bookmark_key(bookmark, schema, record);
    if (audit->damaged_count++ >= DAMAGE_LISTED)
        return CODE_OK;
    json_t *entry = json_pack("{so sI so}", "key", report_key(schema->key_kind, key), "version",
                              report_count(bookmark_version(bookmark)), "error",
                              report_text(problem->message, strlen(problem->message)));
    return json_array_append_new(audit->damaged, entry) == 0 ? CODE_OK : FAIL_MEMORY(err);
}

static int check_next(struct audit *audit, struct bookmark *bookmark, struct error *err) {
    const struct schema *schema = dataset_schema(audit->dataset);
    struct bookmark before = *bookmark;
    struct error problem = {0};
    audit->reader.unreadable = false;
    Record__Sample *record;
    int code = samples_next(audit->dataset, bookmark, &record, &problem);
    if (code == CODE_OK && !record->removed) {
        audit->samples++;
        for (size_t i = 0; i < sample_extent_count(record); i++)
            audit->bytes += sample_extents(record)[i].length;
        code = reader_verify(audit->dataset, &audit->reader, bookmark_key(bookmark, schema, record),
                             record, &problem);
    }
    bool moved =
        before.size != bookmark->size || memcmp(before.name, bookmark->name, before.size) != 0;
    bool intact = code == CODE_OK;
    if (intact || (code == CODE_DAMAGED && moved)) {
        bool current = is_current(audit, bookmark);
        audit->replaced_damaged += !intact && !current;
        audit->unreadable += audit->reader.unreadable && current;
        bool stays = intact || (audit->reader.unreadable && !audit->drops_unreadable);
        code = !intact && current ? note_damage(audit, bookmark, record, &problem, err) : CODE_OK;
        if (code == CODE_OK && audit->repair)
            code = repair_note(audit->repair, bookmark, record, stays, err);
    } else {
        *err = problem;
    }
    record_free(record);
    return code;
}

static int add_hash(struct key key, const Record__Sample *record, void *context,
                    struct error *err) {
    (void)key, (void)err;
    struct audit *audit = context;
    audit->digest = hash_add(audit->digest, hash_load(record->hash.data, record->hash.len));
    return CODE_OK;
}

static int run_audit(struct audit *audit, const Record__Version *newest,
                     const _Atomic bool *cancelled, json_t **out, struct error *err) {
    struct bookmark bookmark = {0};
    int code = CODE_OK;
    while (code == CODE_OK)
        code = *cancelled ? FAIL(err, CODE_INTERRUPTED, "the check was stopped")
                          : check_next(audit, &bookmark, err);
    if (code != CODE_END)
        return code;
    bool has_digest = newest && !audit->dataset->mock;
    code = has_digest ? samples_each(audit->dataset, newest, add_hash, audit, err) : CODE_OK;
    if (code != CODE_OK && code != CODE_DAMAGED)
        return code;
    bool adds_up = !has_digest ||
                   (code == CODE_OK &&
                    hash_equal(audit->digest, hash_load(newest->digest.data, newest->digest.len)));
    uint64_t left = audit->repair && audit->drops_unreadable ? 0 : audit->unreadable;
    bool ok = adds_up && audit->damaged_count == left;
    bool repaired = audit->repair && (!ok || repair_is_needed(audit->repair));
    if (repaired)
        TRY(repair_commit(audit->repair, &audit->newest, err));
    *out = json_pack("{ss sb sb sI sI sI sI sI sb sI sI sO}", "name", audit->dataset->name, "ok",
                     (ok || repaired) && !left, "repaired", repaired, "unreadable_count",
                     report_count(audit->unreadable), "dropped_count",
                     report_count(repaired ? audit->damaged_count - left : 0), "version",
                     report_count(audit->newest), "samples", report_count(audit->samples), "bytes",
                     report_count(audit->bytes), "digest_ok", adds_up, "damaged_count",
                     report_count(audit->damaged_count), "damaged_in_old_versions",
                     report_count(audit->replaced_damaged), "damaged", audit->damaged);
    return *out ? CODE_OK : FAIL_MEMORY(err);
}

static int audit_all(struct dataset *dataset, struct repair *repair, bool drops_unreadable,
                     const _Atomic bool *cancelled, json_t **out, struct error *err) {
    Record__Version *newest;
    int code = versions_find(dataset, 0, NULL, &newest, err);
    if (code != CODE_OK && code != CODE_NOT_FOUND)
        return code;
    struct audit audit = {.dataset = dataset,
                          .newest = newest ? newest->number : 0,
                          .damaged = json_array(),
                          .drops_unreadable = drops_unreadable,
                          .repair = repair};
    block_reader_open(&audit.reader, dataset->blocks, true);
    code = audit.damaged ? run_audit(&audit, newest, cancelled, out, err) : FAIL_MEMORY(err);
    block_reader_close(&audit.reader);
    json_decref(audit.damaged);
    record_free(newest);
    return code;
}

int report_verify(struct dataset *dataset, bool repairs, bool drops_unreadable,
                  const _Atomic bool *cancelled, json_t **out, struct error *err) {
    TRY(dataset_check_stored(dataset, "verified", err));
    if (!repairs || dataset->mock)
        return audit_all(dataset, NULL, false, cancelled, out, err);
    struct repair repair;
    TRY(repair_begin(&repair, dataset, err));
    int code = audit_all(dataset, &repair, drops_unreadable, cancelled, out, err);
    repair_end(&repair);
    return code;
}
