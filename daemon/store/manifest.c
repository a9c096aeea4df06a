#include "daemon/store/manifest.h"

#include "daemon/store/mock.h"
#include "daemon/store/task.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MANIFEST_LAYOUT 1

/* The table starts with these, and they give the place of everything else. */
struct counts {
    uint64_t samples, key_bytes, kept;
    uint64_t pieces[];
};

static size_t counts_size(const struct schema *schema) {
    return sizeof(struct counts) + schema->field_count * sizeof(uint64_t);
}

static void *take(uint8_t *base, size_t *used, uint64_t count, size_t size) {
    void *start = base ? base + *used : NULL;
    *used += round_up(count * size, 64);
    return start;
}

/* Points the arrays into the table, if there is one yet, and returns its size. */
static size_t lay_out(struct manifest *manifest, const struct counts *counts) {
    const struct schema *schema = manifest->schema;
    const size_t word = sizeof(uint64_t);
    uint8_t *base = manifest->table.data;
    size_t used = round_up(counts_size(schema), 64);
    manifest->samples = counts->samples;
    manifest->key_starts = take(base, &used, counts->samples + 1, word);
    manifest->keys = take(base, &used, counts->key_bytes, 1);
    manifest->kept_starts = take(base, &used, counts->samples + 1, word);
    manifest->kept = take(base, &used, counts->kept, word);
    for (size_t i = 0; i < schema->field_count; i++) {
        struct column *column = &manifest->columns[i];
        column->dim_stride = schema->fields[i].rank;
        column->dims = take(base, &used, counts->samples * schema->fields[i].rank, word);
        column->piece_starts = take(base, &used, counts->samples + 1, word);
        column->pieces = take(base, &used, counts->pieces[i], sizeof(struct piece));
    }
    return used;
}

/* The index is read twice: once to count, and once, with `writing` set, to fill the table. */
struct build {
    struct manifest *manifest;
    struct counts *counts;
    struct hash digest;
    bool writing;
    uint64_t expected; /* Samples, or 0 while that is not known. */
};

static int add_sample(struct key key, const Record__Sample *record, void *context,
                      struct error *err) {
    struct build *build = context;
    struct manifest *manifest = build->manifest;
    struct counts *counts = build->counts;
    const struct schema *schema = manifest->schema;
    const struct extent *extent = sample_extents(record);
    uint64_t sample = counts->samples++;

    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        struct column *column = &manifest->columns[i];
        uint64_t bytes = field_bytes(field, record->dims);
        for (uint64_t start = 0; start < bytes; start += extent++->length, counts->pieces[i]++)
            if (build->writing)
                column->pieces[counts->pieces[i]] = (struct piece){start, *extent};
        if (!build->writing)
            continue;
        column->piece_starts[sample + 1] = counts->pieces[i];
        for (size_t axis = 0; axis < field->rank; axis++)
            column->dims[sample * field->rank + axis] = record->dims[field->first_dim + axis];
    }
    if (build->writing) {
        memcpy(manifest->keys + counts->key_bytes, key.bytes, key.size);
        for (size_t i = 0; i < record->n_kept; i++)
            manifest->kept[counts->kept + i] = record->kept[i];
    }
    counts->key_bytes += key.size + (schema->key_kind == KEY_STRING);
    counts->kept += record->n_kept;
    if (build->writing) {
        manifest->key_starts[sample + 1] = counts->key_bytes;
        manifest->kept_starts[sample + 1] = counts->kept;
    }
    build->digest = hash_add(build->digest, hash_load(record->hash.data, record->hash.len));
    return task_advance(sample + build->writing * build->expected, 2 * build->expected, err);
}

struct listing {
    sample_scan *scan;
    void *source;
    const Record__Version *version; /* If not NULL, what the samples must add up to. */
};

static int count_and_fill(struct manifest *manifest, struct dataset *dataset,
                          const struct listing *listing, struct counts *counts, struct error *err) {
    const Record__Version *version = listing->version;
    struct build build = {
        .manifest = manifest, .counts = counts, .expected = version ? version->samples : 0};
    TRY(listing->scan(listing->source, add_sample, &build, err));
    if (version &&
        (counts->samples != version->samples || !hash_equal(build.digest, manifest->digest)))
        return FAIL(err, CODE_DAMAGED,
                    "the index lists %" PRIu64 " samples, which do not add up to the digest of the "
                    "%" PRIu64 " that were committed",
                    counts->samples, version->samples);
    TRY(table_create(&manifest->table, dataset, lay_out(manifest, counts), err));
    lay_out(manifest, counts);
    build = (struct build){.manifest = manifest,
                           .counts = manifest->table.data,
                           .writing = true,
                           .expected = counts->samples};
    return listing->scan(listing->source, add_sample, &build, err);
}

static int build_table(struct manifest *manifest, struct dataset *dataset,
                       const struct listing *listing, struct error *err) {
    struct counts *counts = calloc(1, counts_size(manifest->schema));
    int code = counts ? count_and_fill(manifest, dataset, listing, counts, err) : FAIL_MEMORY(err);
    free(counts);
    return code;
}

struct stored {
    struct manifest *manifest;
    struct dataset *dataset;
    const Record__Version *version;
};

static int scan_stored(void *source, sample_visitor *visit, void *context, struct error *err) {
    const struct stored *stored = source;
    return samples_each(stored->dataset, stored->version, visit, context, err);
}

static int build_stored(void *context, struct error *err) {
    struct stored *stored = context;
    return build_table(stored->manifest, stored->dataset,
                       &(struct listing){scan_stored, stored, stored->version}, err);
}

static int load_mock(struct manifest *manifest, struct dataset *dataset, struct error *err) {
    const struct mock *mock = dataset->mock;
    manifest->uniform = true;
    manifest->samples = mock->message->samples;
    for (size_t i = 0; i < manifest->schema->field_count; i++)
        manifest->columns[i] =
            (struct column){.dims = mock->message->parts[i]->dims, .cycle = mock->cycles[i]};
    pthread_mutex_lock(&dataset->table_lock);
    int code = mock_make_values(dataset, err);
    pthread_mutex_unlock(&dataset->table_lock);
    return code;
}

struct hash manifest_recipe(const struct manifest *manifest, const char *kind, const void *details,
                            size_t size) {
    struct {
        uint64_t layout, version, schema;
        struct hash digest, kind, details;
    } inputs = {MANIFEST_LAYOUT,
                manifest->version,
                schema_checksum(manifest->schema),
                manifest->digest,
                hash_bytes(kind, strlen(kind)),
                hash_bytes(details, size)};
    return hash_bytes(&inputs, sizeof inputs);
}

static int load(struct manifest *manifest, struct dataset *dataset, const Record__Version *version,
                struct error *err) {
    if (dataset->mock)
        return load_mock(manifest, dataset, err);
    struct hash recipe =
        manifest_recipe(manifest, "samples", &manifest->schema->field_count, sizeof(size_t));
    int code = table_open_or_build(&manifest->table, dataset, recipe, build_stored,
                                   &(struct stored){manifest, dataset, version}, err);
    if (code == CODE_OK)
        lay_out(manifest, manifest->table.data);
    else
        error_prefix(err, "cannot read dataset %s", quote(dataset->name).text);
    return code;
}

static struct manifest *manifest_new(const struct schema *schema, uint64_t version,
                                     struct hash digest) {
    struct manifest *manifest =
        calloc(1, sizeof *manifest + schema->field_count * sizeof(struct column));
    if (manifest) {
        manifest->references = 1;
        manifest->version = version;
        manifest->digest = digest;
        manifest->schema = schema;
    }
    return manifest;
}

int manifest_make(struct dataset *dataset, struct hash digest, sample_scan *scan, void *source,
                  struct error *err) {
    if (!(dataset->manifest = manifest_new(dataset_schema(dataset), 1, digest)))
        return FAIL_MEMORY(err);
    return build_table(dataset->manifest, dataset, &(struct listing){scan, source, NULL}, err);
}

/* A reference to the last one used, if that is of this version. */
static struct manifest *take_last(struct dataset *dataset, uint64_t version, struct hash digest) {
    pthread_mutex_lock(&dataset->table_lock);
    struct manifest *last = dataset->manifest;
    bool fits = last && last->version == version && hash_equal(last->digest, digest) &&
                last->schema == dataset_schema(dataset);
    if (fits)
        last->references++;
    pthread_mutex_unlock(&dataset->table_lock);
    return fits ? last : NULL;
}

static void set_last(struct dataset *dataset, struct manifest *manifest) {
    manifest->references++;
    pthread_mutex_lock(&dataset->table_lock);
    struct manifest *last = dataset->manifest;
    dataset->manifest = manifest;
    pthread_mutex_unlock(&dataset->table_lock);
    manifest_release(last);
}

/* Those who waited for the task share its manifest, which matters
 * where the disk has no room to keep the table. */
static int share_or_load(struct dataset *dataset, const Record__Version *version,
                         struct hash digest, struct manifest **out, struct error *err) {
    if ((*out = take_last(dataset, version->number, digest)))
        return CODE_OK;
    struct manifest *manifest = manifest_new(dataset_schema(dataset), version->number, digest);
    if (!manifest)
        return FAIL_MEMORY(err);
    manifest->is_view = version->picked.len > 0;
    int code = load(manifest, dataset, version, err);
    if (code != CODE_OK) {
        table_close(&manifest->table);
        free(manifest);
        return code;
    }
    set_last(dataset, manifest);
    *out = manifest;
    return CODE_OK;
}

int manifest_acquire(struct dataset *dataset, const Record__Version *version, struct manifest **out,
                     struct error *err) {
    struct hash digest = hash_load(version->digest.data, version->digest.len);
    struct manifest *manifest = take_last(dataset, version->number, digest);
    int code = CODE_OK;
    if (!manifest) {
        struct task task = {.owner = dataset,
                            .recipe = digest,
                            .what = "listing the samples",
                            .dataset = dataset->name};
        TRY(task_begin(&task, err));
        code = share_or_load(dataset, version, digest, &manifest, err);
        task_end(&task);
    }
    /* A table that was kept has not been compared with these totals, which size what comes next. */
    if (code == CODE_OK && (manifest->samples != version->samples ||
                            (version->samples && min_u64(version->n_rows, version->n_bytes) <
                                                     manifest->schema->field_count)))
        code = FAIL(err, CODE_DAMAGED, "the totals of dataset %s do not fit its samples",
                    quote(dataset->name).text);
    if (code == CODE_OK)
        *out = manifest;
    else
        manifest_release(manifest);
    return code;
}

void manifest_release(struct manifest *manifest) {
    if (!manifest || --manifest->references)
        return;
    table_close(&manifest->table);
    free(manifest);
}

struct key manifest_key(const struct manifest *manifest, uint64_t sample, struct key_space *space) {
    if (manifest->uniform) {
        key_encode_integer((int64_t)sample, space->bytes);
        return (struct key){space->bytes, sizeof space->bytes};
    }
    uint64_t start = manifest->key_starts[sample], end = manifest->key_starts[sample + 1];
    return (struct key){manifest->keys + start,
                        end - start - (manifest->schema->key_kind == KEY_STRING)};
}

struct phrase manifest_phrase(const struct manifest *manifest, uint64_t sample) {
    return key_phrase(manifest->schema->key_kind, MANIFEST_KEY(manifest, sample));
}

bool manifest_find(const struct manifest *manifest, struct key key, uint64_t *sample) {
    for (uint64_t low = 0, high = manifest->samples; low < high;) {
        *sample = low + (high - low) / 2;
        int order = key_compare(MANIFEST_KEY(manifest, *sample), key);
        if (order == 0)
            return true;
        if (order < 0)
            low = *sample + 1;
        else
            high = *sample;
    }
    return false;
}
