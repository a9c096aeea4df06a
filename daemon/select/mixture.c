#include "daemon/select/mixture.h"

#include "daemon/dataset/versions.h"
#include "daemon/snapshot/metas.h"
#include "proto/dtype.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A mock takes no memory alone, but here each of its samples and MiB is listed. */
#define MAX_MOCK_PIECES ((uint64_t)1 << 24)

struct mixture {
    struct composite composite;
    uint32_t repeats;
    struct phrase name, unshared;
    struct schema *schema;
    size_t *fields; /* Of all its ranges. */
    int parent;
    struct table_folder tables;
    struct path tables_name;
    struct weighted_range ranges[MAX_MIXED];
    struct part parts[];
};

static const struct field *field_named(const struct schema *schema, const char *name) {
    size_t index;
    return schema_find(schema, name, strlen(name), &index, NULL) == CODE_OK ? &schema->fields[index]
                                                                            : NULL;
}

static bool is_stored_alike(const struct field *a, const struct field *b) {
    return a->dtype == b->dtype && a->rank == b->rank &&
           encoding_bits(a->encoding) == encoding_bits(b->encoding) &&
           (!a->encoding || !b->encoding ||
            memcmp(a->encoding->row_dims, b->encoding->row_dims, sizeof a->encoding->row_dims) ==
                0);
}

static bool is_shared(const struct mixture *mixture, const struct field *field) {
    for (size_t i = 0; i < mixture->composite.count; i++) {
        const struct field *other = field_named(mixture->parts[i].snapshot->schema, field->name);
        if (!other || !is_stored_alike(other, field))
            return false;
    }
    return true;
}

static void list_unshared(struct mixture *mixture) {
    for (size_t i = 0; i < mixture->composite.count; i++) {
        const struct schema *schema = mixture->parts[i].snapshot->schema;
        for (const struct field *field = schema->fields;
             field < schema->fields + schema->field_count; field++) {
            char item[240];
            char encoded[64] = "";
            if (field->encoding)
                snprintf(encoded, sizeof encoded, ", rows of %.30s as %s",
                         phrase_shape(field->encoding->row_dims, field->rank - 1).text,
                         encoding_name(field->encoding->head.bits));
            snprintf(item, sizeof item, "%.60s of %.60s (%s, %u axes%s)", quote(field->name).text,
                     quote(mixture->parts[i].snapshot->origin.name).text, dtype_name(field->dtype),
                     field->rank, encoded);
            if (!is_shared(mixture, field))
                phrase_list_add(&mixture->unshared, item);
        }
    }
}

/* Beside string keys, integers become their decimal text. */
static int make_schema(struct mixture *mixture, struct error *err) {
    const struct schema *first = mixture->parts[0].snapshot->schema;
    uint32_t key_kind = KEY_INTEGER;
    size_t count = 0;
    for (size_t i = 0; i < mixture->composite.count; i++)
        if (mixture->parts[i].snapshot->schema->key_kind == KEY_STRING)
            key_kind = KEY_STRING;
    for (size_t i = 0; i < first->field_count; i++)
        count += is_shared(mixture, &first->fields[i]);
    list_unshared(mixture);
    if (count == 0)
        return FAIL(err, CODE_INVALID,
                    "the datasets of a mixture need a field with the same name, dtype, rank and "
                    "encoding, and "
                    "these have %s",
                    mixture->unshared.text);
    if (!(mixture->schema = schema_new(key_kind, count)))
        return FAIL_MEMORY(err);
    for (const struct field *field = first->fields; field < first->fields + first->field_count;
         field++)
        if (is_shared(mixture, field))
            TRY(schema_add_like(mixture->schema, field, err));
    return CODE_OK;
}

static int list_ranges(struct mixture *mixture, uint64_t *variants, struct error *err) {
    const struct schema *schema = mixture->schema;
    size_t count = mixture->composite.count;
    size_t *fields = mixture->fields = calloc(count * schema->field_count + 1, sizeof *fields);
    if (!fields)
        return FAIL_MEMORY(err);
    uint64_t samples = 0;
    for (size_t i = 0; i < count; i++) {
        const struct snapshot *each = mixture->parts[i].snapshot;
        if (each->uniform &&
            each->samples + version_bytes(each->version) / CHUNK_BYTES > MAX_MOCK_PIECES)
            return FAIL(err, CODE_INVALID,
                        "in a mixture, a mock's samples and MiB add up to at most %" PRIu64
                        "; make %s smaller",
                        MAX_MOCK_PIECES, quote(each->origin.name).text);
        mixture->ranges[i] = (struct weighted_range){
            each->origin.name, samples, each->samples, mixture->parts[i].weight,
            *variants,         each,    fields};
        samples += each->samples;
        *variants += each->variant_count;
        for (const struct field *field = schema->fields;
             field < schema->fields + schema->field_count; field++)
            TRY(schema_find(each->schema, field->name, strlen(field->name), fields++, err));
    }
    for (size_t i = 0; i < count; i++)
        mixture->ranges[i].first_variant += samples;
    if (*variants && samples + *variants >= NO_SAMPLE)
        return FAIL(err, CODE_INVALID, "a mixture has fewer than 2^32 samples and drawn partners");
    return CODE_OK;
}

/* A visit of all parts' samples, and then of all their variants. */
struct walk {
    const struct mixture *mixture;
    sample_visitor *visit;
    void *context;
    struct buffer dims, extents;
};

typedef int range_walker(struct walk *walk, size_t part, uint64_t first, uint64_t end,
                         struct error *err);

static int walk_all(const struct snapshot *snapshot, range_walker *walker, sample_visitor *visit,
                    void *context, struct error *err) {
    struct walk walk = {snapshot->origin.context, visit, context, {0}, {0}};
    size_t count = walk.mixture->composite.count;
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && count && i < 2 * count; i++) {
        const struct snapshot *each = walk.mixture->parts[i % count].snapshot;
        uint64_t first = i < count ? 0 : each->samples;
        uint64_t end = each->samples + (i < count ? 0 : each->variant_count);
        code = first < end ? walker(&walk, i % count, first, end, err) : CODE_OK;
    }
    buffer_free(&walk.dims);
    buffer_free(&walk.extents);
    return code;
}

static int renumber_segments(const struct part *part, struct buffer *list, struct error *err) {
    struct extent *extents = list->data;
    for (size_t i = 0; i < BUFFER_COUNT(*list, struct extent); i++) {
        if (extents[i].segment >= max_u64(part->snapshot->version->next_segment, 1))
            return FAIL(err, CODE_DAMAGED, "the index of dataset %s points outside its segments",
                        quote(part->dataset->name).text);
        extents[i].segment += part->first_segment;
    }
    return CODE_OK;
}

/* As records with the mixture's fields and segments. */
static int walk_samples(struct walk *walk, size_t part, uint64_t first, uint64_t end,
                        struct error *err) {
    const struct weighted_range *range = &walk->mixture->ranges[part];
    const struct schema *schema = walk->mixture->schema;
    for (uint64_t sample = first; sample < end; sample++) {
        walk->dims.size = walk->extents.size = 0;
        for (size_t i = 0; i < schema->field_count; i++)
            TRY(snapshot_append_field(range->snapshot, range->fields[i], sample, &walk->dims,
                                      &walk->extents, err));
        TRY(renumber_segments(&walk->mixture->parts[part], &walk->extents, err));
        Record__Sample record = RECORD__SAMPLE__INIT;
        record.n_dims = BUFFER_COUNT(walk->dims, uint64_t);
        record.dims = walk->dims.data;
        record.n_extents = BUFFER_COUNT(walk->extents, uint32_t);
        record.extents = walk->extents.data;
        struct key key = SNAPSHOT_KEY(range->snapshot, sample);
        char digits[24];
        if (range->snapshot->schema->key_kind != schema->key_kind)
            key =
                (struct key){(uint8_t *)digits, (size_t)snprintf(digits, sizeof digits, "%" PRId64,
                                                                 key_decode_integer(key.bytes))};
        TRY(walk->visit(key, &record, walk->context, err));
    }
    return CODE_OK;
}

static int walk_metas(struct walk *walk, size_t part, uint64_t first, uint64_t end,
                      struct error *err) {
    struct metas metas;
    int code = metas_open(&metas, walk->mixture->parts[part].snapshot, err);
    for (uint64_t sample = first; code == CODE_OK && sample < end; sample++) {
        Record__Sample record = RECORD__SAMPLE__INIT;
        struct key text = metas_text(&metas, sample);
        record.meta = wire_bytes(text.bytes, text.size);
        code = walk->visit((struct key){0}, &record, walk->context, err);
    }
    table_close(&metas.table);
    return code;
}

static int scan_samples(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                        struct error *err) {
    return walk_all(snapshot, walk_samples, visit, context, err);
}

static int scan_metas(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                      struct error *err) {
    return walk_all(snapshot, walk_metas, visit, context, err);
}

/* The store clears such folders away after a crash. Without one, tables live in memory. */
static void make_table_folder(struct mixture *mixture) {
    mixture->parent = files_open_folder(mixture->parts[0].dataset->folder, "..");
    snprintf(mixture->tables_name.text, sizeof mixture->tables_name.text, ".transit-mixture-%.32s",
             phrase_hex(hash_bytes(&mixture, sizeof(struct mixture *)).bytes, HASH_BYTES).text);
    if (mkdirat(mixture->parent, mixture->tables_name.text, 0700) == 0)
        mixture->tables.folder = files_open_folder(mixture->parent, mixture->tables_name.text);
}

static void mark_columns(const struct mixture *mixture, struct snapshot *snapshot) {
    for (size_t i = 0; i < mixture->composite.count; i++) {
        const struct weighted_range *range = &mixture->ranges[i];
        for (size_t field = 0; field < snapshot->schema->field_count; field++) {
            const struct column *column = &range->snapshot->columns[range->fields[field]];
            snapshot->columns[field].is_drawn |= column->is_drawn;
            snapshot->columns[field].is_remote |= column->is_remote;
        }
    }
}

static int make(struct composite *composite, struct error *err) {
    struct mixture *mixture = (struct mixture *)composite;
    uint64_t variants = 0;
    for (size_t i = 0; i < composite->count; i++)
        phrase_list_add(&mixture->name, mixture->parts[i].snapshot->origin.name);
    TRY(make_schema(mixture, err));
    TRY(list_ranges(mixture, &variants, err));
    make_table_folder(mixture);
    mixture->tables.name = mixture->name.text;
    Record__Version version = RECORD__VERSION__INIT;
    version.number = 1;
    version.next_segment = composite->segments;
    version.digest = wire_bytes(&composite->digest, sizeof composite->digest);
    struct snapshot_origin origin = {.name = mixture->name.text,
                                     .schema = mixture->schema,
                                     .blocks = &composite->blocks,
                                     .tables = &mixture->tables,
                                     .scan_records = scan_metas,
                                     .context = mixture,
                                     .ranges = mixture->ranges,
                                     .range_count = composite->count,
                                     .repeats = mixture->repeats};
    TRY(snapshot_new(&origin, &version, &composite->snapshot, err));
    composite->snapshot->variant_count = variants;
    mark_columns(mixture, composite->snapshot);
    return snapshot_list(composite->snapshot, scan_samples, err);
}

static void destroy(struct composite *composite) {
    struct mixture *mixture = (struct mixture *)composite;
    if (mixture->tables.folder >= 0)
        close(mixture->tables.folder);
    if (mixture->parent >= 0) {
        files_remove_folder(mixture->parent, mixture->tables_name.text, NULL);
        close(mixture->parent);
    }
    free(mixture->fields);
    schema_free(mixture->schema);
}

static struct hash digest_of(const struct part *parts, size_t count, uint32_t repeats) {
    struct hash digest = {{0}};
    if (repeats > 1)
        digest = hash_bytes(&repeats, sizeof repeats);
    for (size_t i = 0; i < count; i++) {
        struct {
            struct hash before, digest;
            uint64_t weight;
        } link = {digest, parts[i].snapshot->digest, parts[i].weight};
        digest = hash_bytes(&link, sizeof link);
    }
    return digest;
}

int mixture_acquire(struct part *parts, size_t count, uint32_t repeats, struct composite **out,
                    struct error *err) {
    static const struct composite_kind kind = {"listing the samples of a mixture", make, destroy,
                                               false};
    struct mixture *fresh = calloc(1, sizeof *fresh + count * sizeof *parts);
    if (!fresh) {
        for (size_t i = 0; i < count; i++)
            part_release(&parts[i]);
        return FAIL_MEMORY(err);
    }
    fresh->composite =
        (struct composite){.kind = &kind,
                           .parts = memcpy(fresh->parts, parts, count * sizeof *parts),
                           .count = count,
                           .digest = digest_of(parts, count, repeats)};
    fresh->repeats = repeats;
    fresh->parent = fresh->tables.folder = -1;
    return composite_acquire(&fresh->composite, out, err);
}

const char *mixture_unshared(const struct composite *mixture) {
    return ((const struct mixture *)mixture)->unshared.text;
}
