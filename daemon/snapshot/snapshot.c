#include "daemon/snapshot/snapshot.h"

#include "daemon/base/task.h"
#include "daemon/dataset/reader.h"
#include "daemon/index/totals.h"
#include "proto/dtype.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SNAPSHOT_LAYOUT 1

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
static size_t lay_out(struct snapshot *snapshot, const struct counts *counts) {
    const struct schema *schema = snapshot->schema;
    const size_t word = sizeof(uint64_t);
    uint8_t *base = snapshot->table.data;
    size_t used = round_up(counts_size(schema), 64);
    snapshot->samples = counts->samples - snapshot->variant_count;
    snapshot->key_starts = take(base, &used, counts->samples + 1, word);
    snapshot->keys = take(base, &used, counts->key_bytes, 1);
    snapshot->kept_starts = take(base, &used, counts->samples + 1, word);
    snapshot->kept = take(base, &used, counts->kept, word);
    for (size_t i = 0; i < schema->field_count; i++) {
        struct column *column = &snapshot->columns[i];
        column->kept_starts = snapshot->kept_starts;
        column->kept = snapshot->kept;
        column->dim_stride = schema->fields[i].rank;
        column->dims = take(base, &used, counts->samples * schema->fields[i].rank, word);
        column->piece_starts = take(base, &used, counts->samples + 1, word);
        column->pieces = take(base, &used, counts->pieces[i], sizeof(struct piece));
    }
    return used;
}

/* The index is read twice: once to count, and once, with `writing` set, to fill the table. */
struct build {
    struct snapshot *snapshot;
    struct counts *counts;
    struct hash digest;
    bool writing;
    uint64_t expected; /* Samples, or 0 while that is not known. */
};

static int add_sample(struct key key, const Record__Sample *record, void *context,
                      struct error *err) {
    struct build *build = context;
    struct snapshot *snapshot = build->snapshot;
    struct counts *counts = build->counts;
    const struct schema *schema = snapshot->schema;
    const struct extent *extent = sample_extents(record);
    uint64_t sample = counts->samples++;

    for (size_t i = 0; i < schema->field_count; i++) {
        const struct field *field = &schema->fields[i];
        struct column *column = &snapshot->columns[i];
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
        memcpy(snapshot->keys + counts->key_bytes, key.bytes, key.size);
        for (size_t i = 0; i < record->n_kept; i++)
            snapshot->kept[counts->kept + i] = record->kept[i];
    }
    counts->key_bytes += key.size + (schema->key_kind == KEY_STRING);
    counts->kept += record->n_kept;
    if (build->writing) {
        snapshot->key_starts[sample + 1] = counts->key_bytes;
        snapshot->kept_starts[sample + 1] = counts->kept;
    }
    build->digest = hash_add(build->digest, hash_load(record->hash.data, record->hash.len));
    return task_advance(sample + build->writing * build->expected, 2 * build->expected, err);
}

struct hash snapshot_recipe(const struct snapshot *snapshot, const char *kind, const void *details,
                            size_t size) {
    struct {
        uint64_t layout, version, schema;
        struct hash digest, kind, details;
    } inputs = {SNAPSHOT_LAYOUT,
                snapshot->version->number,
                schema_checksum(snapshot->schema) + snapshot->origin.salt,
                snapshot->digest,
                hash_bytes(kind, strlen(kind)),
                hash_bytes(details, size)};
    return hash_bytes(&inputs, sizeof inputs);
}

int snapshot_new(const struct snapshot_origin *origin, const Record__Version *version,
                 struct snapshot **out, struct error *err) {
    struct snapshot *snapshot = *out =
        calloc(1, sizeof *snapshot + origin->schema->field_count * sizeof(struct column));
    if (!snapshot)
        return FAIL_MEMORY(err);
    snapshot->references = 1;
    snapshot->origin = *origin;
    snapshot->schema = origin->schema;
    snapshot->digest = hash_load(version->digest.data, version->digest.len);
    snapshot->samples = version->samples;
    snapshot->version = frame_copy_message(&version->base);
    return snapshot->version ? CODE_OK : FAIL_MEMORY(err);
}

static int count_and_fill(struct snapshot *snapshot, sample_scan *scan, struct counts *counts,
                          bool has_totals, struct error *err) {
    struct build build = {.snapshot = snapshot, .counts = counts, .expected = snapshot->samples};
    TRY(scan(snapshot, add_sample, &build, err));
    if (has_totals &&
        (counts->samples != snapshot->samples || !hash_equal(build.digest, snapshot->digest)))
        return FAIL(err, CODE_DAMAGED,
                    "the index lists %" PRIu64 " samples, which do not add up to the digest of the "
                    "%" PRIu64 " that were committed",
                    counts->samples, snapshot->samples);
    TRY(table_create(&snapshot->table, snapshot->origin.tables, lay_out(snapshot, counts), err));
    lay_out(snapshot, counts);
    build = (struct build){.snapshot = snapshot,
                           .counts = snapshot->table.data,
                           .writing = true,
                           .expected = counts->samples};
    return scan(snapshot, add_sample, &build, err);
}

static int build_table(struct snapshot *snapshot, sample_scan *scan, bool has_totals,
                       struct error *err) {
    struct counts *counts = calloc(1, counts_size(snapshot->schema));
    int code = counts ? count_and_fill(snapshot, scan, counts, has_totals, err) : FAIL_MEMORY(err);
    free(counts);
    return code;
}

static int build_stored(void *context, struct error *err) {
    struct snapshot *snapshot = context;
    return build_table(snapshot, snapshot->origin.scan_records, true, err);
}

int snapshot_load(struct snapshot *snapshot, struct error *err) {
    struct hash recipe =
        snapshot_recipe(snapshot, "samples", &snapshot->schema->field_count, sizeof(size_t));
    TRY(table_open_or_build(&snapshot->table, snapshot->origin.tables, recipe, build_stored,
                            snapshot, err));
    lay_out(snapshot, snapshot->table.data);
    return CODE_OK;
}

void snapshot_count_field(const struct snapshot *snapshot, size_t field, uint64_t *rows,
                          uint64_t *bytes) {
    const struct field *stored = &snapshot->schema->fields[field];
    *rows = *bytes = 0;
    for (uint64_t sample = 0; sample < snapshot->samples; sample++) {
        const uint64_t *shape = snapshot_shape(snapshot, field, sample);
        *rows += tensor_rows(shape, stored->rank);
        *bytes += field_shape_bytes(stored, shape);
    }
}

int snapshot_list(struct snapshot *snapshot, sample_scan *scan, struct error *err) {
    TRY(build_table(snapshot, scan, false, err));
    struct totals totals;
    totals_init(&totals, snapshot->schema, snapshot->version);
    totals.version.samples = snapshot->samples;
    for (size_t i = 0; i < snapshot->schema->field_count; i++)
        snapshot_count_field(snapshot, i, &totals.rows[i], &totals.bytes[i]);
    Record__Version *counted = frame_copy_message(&totals.version.base);
    if (!counted)
        return FAIL_MEMORY(err);
    frame_free_message(snapshot->version);
    snapshot->version = counted;
    return CODE_OK;
}

void snapshot_release(struct snapshot *snapshot) {
    if (!snapshot || --snapshot->references)
        return;
    table_close(&snapshot->table);
    frame_free_message(snapshot->version);
    free(snapshot);
}

struct key snapshot_key(const struct snapshot *snapshot, uint64_t sample, struct key_space *space) {
    if (snapshot->uniform) {
        key_encode_integer((int64_t)sample, space->bytes);
        return (struct key){space->bytes, sizeof space->bytes};
    }
    sample = snapshot->key_map ? snapshot->key_map[sample] : sample;
    uint64_t start = snapshot->key_starts[sample], end = snapshot->key_starts[sample + 1];
    return (struct key){snapshot->keys + start,
                        end - start - (snapshot->schema->key_kind == KEY_STRING)};
}

struct phrase snapshot_phrase(const struct snapshot *snapshot, uint64_t sample) {
    return key_phrase(snapshot->schema->key_kind, SNAPSHOT_KEY(snapshot, sample));
}

bool snapshot_find(const struct snapshot *snapshot, struct key key, uint64_t *sample) {
    for (uint64_t low = 0, high = snapshot->samples; low < high;) {
        *sample = low + (high - low) / 2;
        int order = key_compare(SNAPSHOT_KEY(snapshot, *sample), key);
        if (order == 0)
            return true;
        if (order < 0)
            low = *sample + 1;
        else
            high = *sample;
    }
    return false;
}

/* Also turns a sample or variant into that of the range's own snapshot. */
static const struct weighted_range *range_of(const struct snapshot *snapshot, uint64_t *sample) {
    const struct weighted_range *range = snapshot->origin.ranges;
    bool is_variant = *sample >= snapshot->samples;
    for (size_t count = snapshot->origin.range_count, half; (half = count / 2); count -= half)
        range += (is_variant ? range[half].first_variant : range[half].first) <= *sample ? half : 0;
    *sample = is_variant ? *sample - range->first_variant + range->count : *sample - range->first;
    return range;
}

const struct encoding *snapshot_encoding(const struct snapshot *snapshot, size_t field,
                                         uint64_t sample) {
    const struct encoding *encoding = snapshot->schema->fields[field].encoding;
    if (!encoding || !snapshot->origin.range_count)
        return encoding;
    const struct weighted_range *range = range_of(snapshot, &sample);
    return range->snapshot->schema->fields[range->fields[field]].encoding;
}

size_t snapshot_kept(const struct snapshot *snapshot, size_t field, uint64_t sample,
                     uint64_t **kept) {
    const struct column *column = &snapshot->columns[field];
    if (snapshot->origin.range_count) {
        const struct weighted_range *range = range_of(snapshot, &sample);
        column = &range->snapshot->columns[range->fields[field]];
    }
    *kept = NULL;
    if (!column->kept_starts || !column->dim_stride || column_lacks(column, sample))
        return 0;
    const uint64_t *starts = column->kept_starts + column_entry(column, sample);
    *kept = column->kept + starts[0];
    return starts[1] - starts[0];
}

bool snapshot_masks_agree(const struct snapshot *snapshot, size_t a, size_t b, uint64_t sample) {
    uint64_t *ours, *theirs;
    size_t words = snapshot_kept(snapshot, a, sample, &ours);
    return words == snapshot_kept(snapshot, b, sample, &theirs) &&
           (!words || ours == theirs || memcmp(ours, theirs, words * sizeof *ours) == 0);
}

struct variants snapshot_variants(const struct snapshot *snapshot, uint64_t sample) {
    static const uint32_t certain = 1;
    const struct variants alone = {sample, 1, &certain};
    uint64_t first = snapshot->samples;
    if (snapshot->variant_count && snapshot->origin.range_count) {
        const struct weighted_range *range = range_of(snapshot, &sample);
        first = range->first_variant;
        snapshot = range->snapshot;
    }
    const uint32_t *starts = snapshot->variant_starts;
    if (!starts || starts[sample] == starts[sample + 1])
        return alone;
    return (struct variants){first + starts[sample], starts[sample + 1] - starts[sample],
                             snapshot->odds + starts[sample]};
}

uint64_t variants_sum(struct variants variants) {
    uint64_t sum = 0;
    for (uint64_t i = 0; i < variants.count; i++)
        sum += variants.odds[i];
    return sum;
}

int snapshot_append_field(const struct snapshot *snapshot, size_t field, uint64_t sample,
                          struct buffer *dims, struct buffer *extents, struct error *err) {
    const struct field *stored = &snapshot->schema->fields[field];
    const uint64_t *shape = snapshot_shape(snapshot, field, sample);
    uint64_t bytes = field_shape_bytes(stored, shape);
    bool kept = !stored->rank || buffer_append(dims, shape, stored->rank * sizeof *shape);
    for (uint64_t done = 0; kept && done < bytes;) {
        struct extent extent =
            column_extent(&snapshot->columns[field], sample, done,
                          min_u64(bytes - done, snapshot->uniform ? CHUNK_BYTES : LONGEST_EXTENT));
        done += extent.length;
        kept = buffer_append(extents, &extent, sizeof extent);
    }
    return kept ? CODE_OK : FAIL_MEMORY(err);
}

int snapshot_blame(const struct snapshot *snapshot, uint64_t sample, int code, struct error *err) {
    if (code != CODE_DAMAGED)
        return code;
    return reader_blame(snapshot->origin.name, snapshot->schema, SNAPSHOT_KEY(snapshot, sample),
                        code, err);
}
