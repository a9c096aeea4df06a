#include "daemon/dataset/versions.h"
#include "daemon/log/commit_log.h"
#include "daemon/log/cursors.h"
#include "daemon/reports/report.h"
#include "daemon/snapshot/mock.h"
#include "daemon/tasks/fragmentation.h"
#include "daemon/write/omissions.h"
#include "proto/dtype.h"
#include "proto/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define VERSIONS_SHOWN 1000
#define FAILURES_SHOWN 100
#define SHAPES_SEEN 10000 /* A scan of all samples could take minutes. */

json_t *report_text(const void *bytes, size_t size) {
    if (text_is_utf8(bytes, size))
        return json_stringn(size ? bytes : "", size);
    char *escaped = malloc(4 * size + 5);
    if (!escaped)
        return NULL;
    text_escape(escaped, 4 * size + 5, bytes, size);
    json_t *text = json_string(escaped);
    free(escaped);
    return text;
}

json_t *report_key(uint32_t kind, struct key key) {
    if (kind == KEY_INTEGER && key.size == INTEGER_KEY_BYTES)
        return json_integer(key_decode_integer(key.bytes));
    return report_text(key.bytes, key.size);
}

static json_t *version_json(struct version_summary version) {
    return json_pack("{sI sI sI sI ss sI}", "version", report_count(version.number), "samples",
                     report_count(version.samples), "rows", report_count(version.rows), "bytes",
                     report_count(version.bytes), "digest",
                     phrase_hex(version.digest.bytes, HASH_BYTES).text, "committed_at",
                     (json_int_t)version.committed_at);
}

static json_t *encoding_json(const struct field *field, const Record__Version *version,
                             uint64_t rows) {
    const struct encoding *encoding = field->encoding;
    const double *losses = field->first_loss + 2 <= version->n_losses
                               ? version->losses + field->first_loss
                               : (const double[]){0, 0};
    double unexplained = losses[1] > 0 ? fmax(losses[0], 0) / losses[1] : NAN;
    return json_pack("{ss sI so}", "encoding", encoding_name(encoding->head.bits), "decoded_bytes",
                     report_count(rows * encoding->width * dtype_size(field->dtype)),
                     "unexplained_variance",
                     isfinite(unexplained) ? json_real(unexplained) : json_null());
}

static json_t *fields_json(const struct schema *schema, const Record__Version *version) {
    json_t *fields = json_array();
    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        uint64_t rows = i < version->n_rows ? version->rows[i] : 0;
        json_t *entry =
            json_pack("{ss ss si sI sI}", "name", field->name, "dtype", dtype_name(field->dtype),
                      "rank", (int)field->rank, "rows", report_count(rows), "bytes",
                      report_count(version_field_bytes(version, i)));
        if (json_array_append_new(fields, entry) != 0 ||
            (field->encoding &&
             json_object_update_new(entry, encoding_json(field, version, rows)) != 0)) {
            json_decref(fields);
            return NULL;
        }
    }
    return fields;
}

const char *report_right_name(enum right right) {
    return right == RIGHT_WRITE ? "write" : right == RIGHT_READ ? "read" : "none";
}

json_t *report_policy(const struct summary *summary) {
    const struct rules *rules = &summary->rules;
    json_t *shared = json_array();
    for (size_t i = 0; i < rules->grant_count; i++) {
        const struct grant *grant = &rules->grants[i];
        const char *right = report_right_name(grant->right);
        json_t *entry =
            grant->kind == GRANT_EVERYONE
                ? json_pack("{ss sn ss}", "kind", "everyone", "id", "right", right)
                : json_pack("{ss sI ss}", "kind", grant->kind == GRANT_USER ? "user" : "group",
                            "id", (json_int_t)grant->id, "right", right);
        if (json_array_append_new(shared, entry) != 0) {
            json_decref(shared);
            return NULL;
        }
    }
    return json_pack("{ss sI so so sI}", "name", summary->name, "owner", (json_int_t)summary->owner,
                     "shared", shared, "quota_bytes",
                     rules->quota_bytes ? json_integer(report_count(rules->quota_bytes))
                                        : json_null(),
                     "disk_bytes", report_count(summary->disk_bytes));
}

static json_t *remote_json(const struct remote_report *remote) {
    return json_pack("{ss sI sI sf sI sI sI sb}", "location", remote->location, "fetched_bytes",
                     report_count(remote->fetched_bytes), "requests",
                     report_count(remote->requests), "fetch_seconds",
                     (double)remote->fetch_ns / 1e9, "cache_bytes",
                     report_count(remote->cache_bytes), "cache_size",
                     report_count(remote->cache_size), "cache_read_bytes",
                     report_count(remote->cache_read_bytes), "has_fetcher", remote->has_fetcher);
}

static json_t *summary_json(const struct summary *summary) {
    json_t *object = report_policy(summary);
    int failed = json_object_update_new(
        object, json_pack("{sb si si sI}", "mock", summary->is_mock, "writers",
                          (int)summary->writers, "streams", (int)summary->streams, "uncommitted",
                          report_count(summary->uncommitted)));
    failed |= json_object_update_new(object, version_json(summary->newest));
    if (*summary->remote.location)
        failed |= json_object_set_new(object, "remote", remote_json(&summary->remote));
    if (failed)
        json_decref(object);
    return failed ? NULL : object;
}

struct history {
    struct dataset *dataset;
    json_t *object;
    size_t seen;
};

/* Sees the draft first, and then the newest version, whose totals stand for the dataset. */
static int add_version(const Record__Version *version, void *context, struct error *err) {
    static const Record__Version none = RECORD__VERSION__INIT;
    struct history *history = context;
    size_t index = history->seen++;
    const Record__Version *shown = index == 0 ? &none : version;
    int failed = 0;
    if (index <= 1) {
        failed |= json_object_update_new(history->object, version_json(version_summary_of(shown)));
        failed |= json_object_set_new(history->object, "fields",
                                      fields_json(dataset_schema(history->dataset), shown));
    }
    if (index >= 1)
        failed |= json_array_append_new(json_object_get(history->object, "versions"),
                                        version_json(version_summary_of(version)));
    if (failed)
        return FAIL_MEMORY(err);
    return index < VERSIONS_SHOWN ? CODE_OK : CODE_END;
}

static int add_following(struct dataset *dataset, json_t *details, struct error *err) {
    struct buffer found = {0};
    bool finished;
    TRY(commit_log_is_finished(dataset, &finished, err));
    json_t *cursors = json_array();
    int failed = !cursors_report(dataset, &found);
    for (size_t i = 0; i < BUFFER_COUNT(found, struct cursor_report); i++) {
        const struct cursor_report *cursor = (struct cursor_report *)found.data + i;
        failed |= json_array_append_new(
            cursors,
            json_pack("{ss sI sI sf}", "name", cursor->name, "uid", report_count(cursor->uid),
                      "holds_from_version", report_count(cursor->version), "expires_in_seconds",
                      cursor->expires_in_seconds));
    }
    buffer_free(&found);
    uint64_t limit = dataset->retention.size_limit;
    failed |= json_object_update_new(
        details,
        json_pack("{sb so sI so}", "finished", finished, "size_limit_bytes",
                  limit ? json_integer(report_count(limit)) : json_null(), "dropped_samples",
                  report_count(dataset->retention.dropped_samples), "cursors", cursors));
    return failed ? FAIL_MEMORY(err) : CODE_OK;
}

struct omissions {
    json_t *failed;
    uint64_t failed_count, unwanted_count;
};

static int add_omission(UNUSED struct hash place, const Record__Omission *record, void *context,
                        struct error *err) {
    struct omissions *seen = context;
    seen->unwanted_count += !record->message.len;
    if (!record->message.len || seen->failed_count++ >= FAILURES_SHOWN)
        return CODE_OK;
    json_t *entry =
        json_pack("{so so}", "key",
                  report_key(record->key_kind, (struct key){record->key.data, record->key.len}),
                  "error", report_text(record->message.data, record->message.len));
    return json_array_append_new(seen->failed, entry) == 0 ? CODE_OK : FAIL_MEMORY(err);
}

static int add_omissions(struct dataset *dataset, json_t *details, struct error *err) {
    struct omissions seen = {json_array(), 0, 0};
    int code = omissions_each(dataset, (struct hash){0}, add_omission, &seen, err);
    int failed = json_object_update_new(
        details, json_pack("{so sI sI}", "failed", seen.failed, "failed_count",
                           report_count(seen.failed_count), "left_out_count",
                           report_count(seen.unwanted_count)));
    return code == CODE_OK && failed ? FAIL_MEMORY(err) : code;
}

struct shapes {
    uint64_t samples;
    uint64_t least[MAX_FIELDS * MAX_AXES], most[MAX_FIELDS * MAX_AXES];
};

static int add_shape(UNUSED struct key key, const Record__Sample *record, void *context,
                     UNUSED struct error *err) {
    struct shapes *shapes = context;
    for (size_t i = 0; i < record->n_dims; i++) {
        shapes->least[i] =
            shapes->samples ? min_u64(shapes->least[i], record->dims[i]) : record->dims[i];
        shapes->most[i] = max_u64(shapes->most[i], record->dims[i]);
    }
    return ++shapes->samples < SHAPES_SEEN ? CODE_OK : CODE_END;
}

/* Damage is for `verify` to report, and leaves the shapes of the samples before it. */
static int see_shapes(struct dataset *dataset, struct shapes *shapes, struct error *err) {
    Record__Version *version;
    struct error ignored;
    int code = versions_find(dataset, 0, NULL, &version, &ignored);
    if (code == CODE_OK && dataset->mock) {
        const Wire__Mock *mock = dataset->mock->message;
        for (size_t i = 0, dim = 0; i < mock->n_parts; i++)
            for (size_t axis = 0; axis < mock->parts[i]->n_dims; axis++, dim++)
                shapes->least[dim] = shapes->most[dim] = mock->parts[i]->dims[axis];
        shapes->samples = version->samples;
    } else if (code == CODE_OK) {
        code = samples_each(dataset, version, add_shape, shapes, &ignored);
    }
    record_free(version);
    return code == CODE_NO_MEMORY ? FAIL_MEMORY(err) : CODE_OK;
}

static json_t *dims_json(const uint64_t *dims, const struct field *field) {
    json_t *list = json_array();
    for (size_t axis = 0; axis < field->rank; axis++)
        list = json_appended(list, json_integer(report_count(dims[field->first_dim + axis])));
    return list;
}

static int add_shapes(struct dataset *dataset, json_t *details, struct error *err) {
    const json_t *fields = json_object_get(details, "fields");
    struct shapes *shapes = calloc(1, sizeof *shapes);
    int code = shapes ? see_shapes(dataset, shapes, err) : FAIL_MEMORY(err), failed = 0;
    for (size_t i = 0; code == CODE_OK && shapes->samples && i < json_array_size(fields); i++) {
        const struct field *field = &dataset_schema(dataset)->fields[i];
        failed |= json_object_update_new(json_array_get(fields, i),
                                         json_pack("{so so}", "min_shape",
                                                   dims_json(shapes->least, field), "max_shape",
                                                   dims_json(shapes->most, field)));
    }
    if (code == CODE_OK)
        failed |= json_object_set_new(details, "shapes_seen",
                                      json_integer(report_count(shapes->samples)));
    free(shapes);
    return failed ? FAIL_MEMORY(err) : code;
}

int report_show(struct dataset *dataset, json_t **out, struct error *err) {
    ProtobufCBinaryData text = dataset->record->fingerprint;
    uint32_t kind = dataset_schema(dataset)->key_kind;
    struct fragmentation layout;
    struct summary summary;
    TRY(summary_make(dataset, &summary, err));
    TRY(fragmentation_estimate(dataset, &layout, err));
    json_t *details = json_pack(
        "{ss? so s[] sI sb sb}", "key_kind", kind ? key_kind_name(kind) : NULL, "fingerprint",
        text.len ? json_loadb((const char *)text.data, text.len, 0, NULL) : json_null(), "versions",
        "unused_bytes", report_count(layout.unused_bytes), "scattered", layout.scattered,
        "compact_would_help",
        (layout.wasteful || layout.scattered) && !dataset->retention.size_limit);
    *out = summary_json(&summary);
    if (json_object_update_new(*out, details) != 0)
        return FAIL_MEMORY(err);
    TRY(add_following(dataset, *out, err));
    TRY(add_omissions(dataset, *out, err));
    TRY(versions_each(dataset, add_version, &(struct history){dataset, *out, 0}, err));
    return add_shapes(dataset, *out, err);
}

/* A dataset that cannot be opened is listed with the reason, and hides none of the others. Its
 * owner is unknown, so it is listed only for those who may see all. */
static int list_one(const struct session *asker, const char *name, json_t *list,
                    struct error *err) {
    struct summary summary;
    struct error problem;
    int code = store_peek(asker->service->store, name, &summary, &problem);
    bool shown = code == CODE_OK
                     ? rules_right(&summary.rules, summary.owner, &asker->identity) >= RIGHT_READ
                     : code != CODE_NOT_FOUND && asker->identity.is_admin;
    if (!shown)
        return CODE_OK;
    json_t *entry = code == CODE_OK
                        ? summary_json(&summary)
                        : json_pack("{ss so}", "name", name, "error",
                                    report_text(problem.message, strlen(problem.message)));
    return json_array_append_new(list, entry) == 0 ? CODE_OK : FAIL_MEMORY(err);
}

int report_list(const struct session *asker, json_t **out, struct error *err) {
    struct buffer names = {0};
    *out = json_array();
    int code = *out ? store_list(asker->service->store, &names, err) : FAIL_MEMORY(err);
    for (size_t i = 0; code == CODE_OK && i < BUFFER_COUNT(names, struct dataset_name); i++)
        code = list_one(asker, ((struct dataset_name *)names.data)[i].text, *out, err);
    buffer_free(&names);
    return code;
}
