#include "daemon/select/mixture.h"

#include "daemon/base/task.h"
#include "daemon/catalog/store.h"
#include "daemon/dataset/versions.h"
#include "daemon/segment/block_reader.h"
#include "proto/dtype.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A mock takes no memory alone, but here each of its samples and MiB is listed. */
#define MAX_MOCK_PIECES ((uint64_t)1 << 24)

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct mixture *registry;

static const struct field *field_named(const struct schema *schema, const char *name) {
    size_t index;
    return schema_find(schema, name, strlen(name), &index, NULL) == CODE_OK ? &schema->fields[index]
                                                                            : NULL;
}

static bool is_stored_alike(const struct field *a, const struct field *b) {
    return a->dtype == b->dtype && a->rank == b->rank &&
           encoding_bits(a->encoding) == encoding_bits(b->encoding) &&
           (!a->encoding || memcmp(a->encoding->row_dims, b->encoding->row_dims,
                                   sizeof a->encoding->row_dims) == 0);
}

static bool is_shared(const struct mixture *mixture, const struct field *field) {
    for (size_t i = 0; i < mixture->count; i++) {
        const struct field *other =
            field_named(dataset_schema(mixture->parts[i].dataset), field->name);
        if (!other || !is_stored_alike(other, field))
            return false;
    }
    return true;
}

static void list_unshared(struct mixture *mixture) {
    for (size_t i = 0; i < mixture->count; i++) {
        const struct schema *schema = dataset_schema(mixture->parts[i].dataset);
        for (const struct field *field = schema->fields;
             field < schema->fields + schema->field_count; field++) {
            char item[240];
            char encoded[64] = "";
            if (field->encoding)
                snprintf(encoded, sizeof encoded, ", rows of %.30s as %s",
                         phrase_shape(field->encoding->row_dims, field->rank - 1).text,
                         encoding_name(field->encoding->head.bits));
            snprintf(item, sizeof item, "%.60s of %.60s (%s, %u axes%s)", quote(field->name).text,
                     quote(mixture->parts[i].dataset->name).text, dtype_name(field->dtype),
                     field->rank, encoded);
            if (!is_shared(mixture, field))
                phrase_list_add(&mixture->unshared, item);
        }
    }
}

/* Beside string keys, integers become their decimal text. */
static int make_schema(struct mixture *mixture, struct error *err) {
    const struct schema *first = dataset_schema(mixture->parts[0].dataset);
    uint32_t key_kind = KEY_INTEGER;
    size_t count = 0;
    for (size_t i = 0; i < mixture->count; i++)
        if (dataset_schema(mixture->parts[i].dataset)->key_kind == KEY_STRING)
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

static int list_encodings(struct mixture *mixture, struct error *err) {
    const struct schema *schema = mixture->schema;
    const struct encoding **next = mixture->encodings =
        calloc(mixture->count * schema->field_count + 1, sizeof(struct encoding *));
    if (!next)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < mixture->count; i++) {
        mixture->ranges[i].encodings = next;
        for (size_t field = 0; field < schema->field_count; field++, next++)
            if (schema->fields[field].encoding)
                *next = field_named(mixture->parts[i].snapshot->schema, schema->fields[field].name)
                            ->encoding;
    }
    return CODE_OK;
}

/* ---- The block source ------------------------------------------------------------------------ */

static uint32_t segments_of(const struct mixture_part *part) {
    return (uint32_t)max_u64(part->snapshot->version->next_segment, 1);
}

/* Turns a mixture's extent into its part's, and gives that one's source. */
static struct block_source *resolve(const struct block_source *source, struct extent *extent) {
    const struct mixture *mixture = (const struct mixture *)source;
    const struct mixture_part *owner = &mixture->parts[mixture->owners[extent->segment]];
    extent->segment -= owner->first_segment;
    return owner->snapshot->origin.blocks;
}

static int read_extent(struct block_source *source, struct block_reader *reader,
                       const struct extent *extent, uint8_t *pages, const uint8_t **bytes,
                       struct error *err) {
    struct extent own = *extent;
    source = resolve(source, &own);
    return source->ops->read(source, reader, &own, pages, bytes, err);
}

static void prefetch(struct block_source *source, struct block_reader *reader,
                     const struct extent *extent) {
    struct extent own = *extent;
    source = resolve(source, &own);
    source->ops->prefetch(source, reader, &own);
}

static int map_extent(struct block_source *source, const struct extent *extent,
                      _Atomic int *patience, struct error *err) {
    struct extent own = *extent;
    source = resolve(source, &own);
    return source->ops->map(source, &own, patience, err);
}

static void locate(struct block_source *source, const struct extent *extents, size_t count,
                   const uint8_t **addresses) {
    for (size_t i = 0; i < count; i++) {
        struct extent own = extents[i];
        struct block_source *owner = resolve(source, &own);
        addresses[i] = block_source_address(owner, &own);
    }
}

static int read_all(struct block_source *source, struct block_reader *reader,
                    const struct read_request *requests, size_t count, struct error *err) {
    const struct mixture *mixture = (const struct mixture *)source;
    struct read_request *own = malloc((count + 1) * sizeof *own);
    int code = own ? CODE_OK : FAIL_MEMORY(err);
    for (size_t part = 0; code == CODE_OK && part < mixture->count; part++) {
        const struct read_request *failed;
        size_t taken = 0;
        for (size_t i = 0; i < count; i++) {
            if (mixture->owners[requests[i].extent.segment] != part)
                continue;
            own[taken] = requests[i];
            reader->source = resolve(source, &own[taken++].extent);
        }
        code = taken ? block_reader_run(reader, own, taken, NULL, 0, &failed, err) : CODE_OK;
    }
    reader->source = source;
    free(own);
    return code;
}

static int place(struct block_source *source, const struct extent *extent, struct stored_place *out,
                 struct error *err) {
    struct extent own = *extent;
    source = resolve(source, &own);
    *out = (struct stored_place){0};
    return source->read_bytes ? source->ops->place(source, &own, out, err) : CODE_OK;
}

static bool is_fetching(struct block_source *source) {
    const struct mixture *mixture = (const struct mixture *)source;
    bool any = false;
    for (size_t i = 0; i < mixture->count; i++) {
        struct block_source *each = mixture->parts[i].snapshot->origin.blocks;
        any |= each->read_bytes && each->ops->is_fetching(each);
    }
    return any;
}

static void begin_maps(struct block_source *source) {
    const struct mixture *mixture = (const struct mixture *)source;
    for (size_t i = 0; i < mixture->count; i++) {
        struct block_source *each = mixture->parts[i].snapshot->origin.blocks;
        each->ops->begin_maps(each);
    }
}

static void end_maps(struct block_source *source, uint64_t worth_keeping) {
    const struct mixture *mixture = (const struct mixture *)source;
    for (size_t i = 0; i < mixture->count; i++) {
        struct block_source *each = mixture->parts[i].snapshot->origin.blocks;
        each->ops->end_maps(each, worth_keeping);
    }
}

static int number_segments(struct mixture *mixture, uint32_t *count, struct error *err) {
    static_assert(MAX_MIXED <= UINT8_MAX + 1, "a byte names a segment's owner");
    uint64_t samples = 0;
    for (size_t i = 0; i < mixture->count; i++) {
        struct mixture_part *each = &mixture->parts[i];
        const Record__Version *version = each->snapshot->version;
        if (segments_of(each) > MAX_SEGMENTS - *count)
            return FAIL(err, CODE_INVALID, "a mixture has at most %u segments", MAX_SEGMENTS);
        if (each->snapshot->uniform &&
            version->samples + version_bytes(version) / CHUNK_BYTES > MAX_MOCK_PIECES)
            return FAIL(err, CODE_INVALID,
                        "in a mixture, a mock's samples and MiB add up to at most %" PRIu64
                        "; make %s smaller",
                        MAX_MOCK_PIECES, quote(each->dataset->name).text);
        mixture->ranges[i] = (struct weighted_range){each->dataset->name, samples, version->samples,
                                                     each->weight, NULL};
        each->first_segment = *count;
        mixture->blocks.read_bytes =
            max_u64(mixture->blocks.read_bytes, each->snapshot->origin.blocks->read_bytes);
        samples += version->samples;
        *count += segments_of(each);
    }
    if (!(mixture->owners = malloc(*count + 1)))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < mixture->count; i++)
        memset(mixture->owners + mixture->parts[i].first_segment, (int)i,
               segments_of(&mixture->parts[i]));
    return CODE_OK;
}

/* ---- The snapshot ---------------------------------------------------------------------------- */

/* One part's samples, made into records with the mixture's fields and segments. */
struct copy {
    const struct mixture *mixture;
    const struct mixture_part *part;
    const struct snapshot *snapshot;
    size_t fields[MAX_FIELDS];
    struct buffer dims, extents;
};

static int copy_field(struct copy *copy, size_t field, uint64_t sample, struct error *err) {
    const struct field *stored = &copy->snapshot->schema->fields[field];
    const uint64_t *shape = snapshot_shape(copy->snapshot, field, sample);
    uint64_t bytes = field_shape_bytes(stored, shape);
    bool kept = !stored->rank || buffer_append(&copy->dims, shape, stored->rank * sizeof *shape);
    for (uint64_t done = 0; kept && done < bytes;) {
        struct extent extent = column_extent(
            &copy->snapshot->columns[field], sample, done,
            min_u64(bytes - done, copy->snapshot->uniform ? CHUNK_BYTES : LONGEST_EXTENT));
        if (extent.segment >= segments_of(copy->part))
            return FAIL(err, CODE_DAMAGED, "the index of dataset %s points outside its segments",
                        quote(copy->part->dataset->name).text);
        extent.segment += copy->part->first_segment;
        done += extent.length;
        kept = buffer_append(&copy->extents, &extent, sizeof extent);
    }
    return kept ? CODE_OK : FAIL_MEMORY(err);
}

static int copy_samples(struct copy *copy, sample_visitor *visit, void *context,
                        struct error *err) {
    const struct snapshot *snapshot = copy->snapshot;
    const struct schema *schema = copy->mixture->schema;
    for (size_t i = 0; i < schema->field_count; i++)
        TRY(schema_find(snapshot->schema, schema->fields[i].name, strlen(schema->fields[i].name),
                        &copy->fields[i], err));
    for (uint64_t sample = 0; sample < snapshot->samples; sample++) {
        copy->dims.size = copy->extents.size = 0;
        for (size_t i = 0; i < schema->field_count; i++)
            TRY(copy_field(copy, copy->fields[i], sample, err));
        Record__Sample record = RECORD__SAMPLE__INIT;
        record.n_dims = BUFFER_COUNT(copy->dims, uint64_t);
        record.dims = copy->dims.data;
        record.n_extents = BUFFER_COUNT(copy->extents, uint32_t);
        record.extents = copy->extents.data;
        record.n_kept = snapshot_kept(snapshot, sample, &record.kept);
        struct key key = SNAPSHOT_KEY(snapshot, sample);
        char digits[24];
        if (snapshot->schema->key_kind != schema->key_kind)
            key =
                (struct key){(uint8_t *)digits, (size_t)snprintf(digits, sizeof digits, "%" PRId64,
                                                                 key_decode_integer(key.bytes))};
        TRY(visit(key, &record, context, err));
    }
    return CODE_OK;
}

static int scan(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                struct error *err) {
    struct copy copy = {.mixture = snapshot->origin.context};
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < copy.mixture->count; i++) {
        copy.part = &copy.mixture->parts[i];
        copy.snapshot = copy.part->snapshot;
        code = copy_samples(&copy, visit, context, err);
    }
    buffer_free(&copy.dims);
    buffer_free(&copy.extents);
    return code;
}

void mixture_count_streams(const struct mixture *mixture, int change) {
    for (size_t i = 1; mixture && i < mixture->count; i++)
        if (mixture->parts[i].dataset != mixture->parts[0].dataset)
            mixture->parts[i].dataset->streams += (unsigned)change;
}

static int scan_records(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                        struct error *err) {
    static const Record__Sample none = RECORD__SAMPLE__INIT;
    const struct mixture *mixture = snapshot->origin.context;
    for (size_t i = 0; i < mixture->count; i++) {
        const struct snapshot *each = mixture->parts[i].snapshot;
        if (each->origin.scan_records)
            TRY(each->origin.scan_records(each, visit, context, err));
        for (uint64_t sample = 0; !each->origin.scan_records && sample < each->samples; sample++)
            TRY(visit((struct key){0}, &none, context, err));
    }
    return CODE_OK;
}

/* The store clears such folders away after a crash. Without one, tables live in memory. */
static void make_table_folder(struct mixture *mixture) {
    mixture->parent = files_open_folder(mixture->parts[0].dataset->folder, "..");
    snprintf(mixture->tables_name.text, sizeof mixture->tables_name.text, ".transit-mixture-%.32s",
             phrase_hex(hash_bytes(&mixture, sizeof(struct mixture *)).bytes, HASH_BYTES).text);
    if (mkdirat(mixture->parent, mixture->tables_name.text, 0700) == 0)
        mixture->tables.folder = files_open_folder(mixture->parent, mixture->tables_name.text);
}

static struct hash digest_of(const struct mixture_part *parts, size_t count) {
    struct hash digest = {{0}};
    for (size_t i = 0; i < count; i++) {
        const struct mixture_part *each = &parts[i];
        struct {
            struct hash before, digest;
            uint64_t weight;
        } link = {digest, each->snapshot->digest, each->weight};
        digest = hash_bytes(&link, sizeof link);
    }
    return digest;
}

static int make(struct mixture *mixture, struct error *err) {
    static const struct block_source_ops ops = {read_extent, prefetch,   map_extent,
                                                locate,      begin_maps, end_maps,
                                                read_all,    place,      is_fetching};
    Record__Version version = RECORD__VERSION__INIT;
    struct hash digest = digest_of(mixture->parts, mixture->count);
    schema_free(mixture->schema); /* Another stream may have tried and failed. */
    free(mixture->encodings);
    mixture->encodings = NULL;
    free(mixture->owners);
    mixture->schema = NULL;
    mixture->owners = NULL;
    mixture->name = mixture->unshared = (struct phrase){""};
    for (size_t i = 0; i < mixture->count; i++)
        phrase_list_add(&mixture->name, mixture->parts[i].dataset->name);
    TRY(make_schema(mixture, err));
    TRY(number_segments(mixture, &version.next_segment, err));
    TRY(list_encodings(mixture, err));
    if (mixture->parent < 0)
        make_table_folder(mixture);
    mixture->blocks.ops = &ops;
    mixture->tables.name = mixture->name.text;
    version.number = 1;
    version.digest = wire_bytes(&digest, sizeof digest);
    struct snapshot_origin origin = {mixture->name.text, mixture->schema, &mixture->blocks,
                                     &mixture->tables,   scan_records,    mixture,
                                     mixture->ranges,    mixture->count,  NULL};
    struct snapshot *snapshot;
    int code = snapshot_new(&origin, &version, &snapshot, err);
    if (code == CODE_OK && (code = snapshot_list(snapshot, scan, err)) == CODE_OK)
        mixture->snapshot = snapshot;
    else
        snapshot_release(snapshot);
    return code;
}

static void release_parts(struct mixture_part *parts, size_t count) {
    for (size_t i = 0; i < count; i++) {
        snapshot_release(parts[i].snapshot);
        store_release(parts[i].dataset);
    }
}

/* Takes over the parts if it makes a new one. */
static struct mixture *find_or_add(const struct mixture_part *parts, size_t count, bool *added) {
    struct mixture *fresh = calloc(1, sizeof *fresh + count * sizeof *parts), *mixture;
    if (!fresh)
        return NULL;
    *fresh = (struct mixture){.parent = -1, .tables.folder = -1, .count = count};
    memcpy(fresh->parts, parts, count * sizeof *parts);
    fresh->recipe = digest_of(parts, count);
    for (size_t i = 0; i < count; i++) {
        const uint64_t place[] = {i, (uintptr_t)parts[i].dataset,
                                  parts[i].snapshot->version->number};
        fresh->recipe = hash_add(fresh->recipe, hash_bytes(place, sizeof place));
    }
    pthread_mutex_lock(&registry_lock);
    for (mixture = registry; mixture && !hash_equal(mixture->recipe, fresh->recipe);)
        mixture = mixture->next;
    if ((*added = !mixture)) {
        fresh->next = registry;
        registry = mixture = fresh;
    }
    mixture->references++;
    pthread_mutex_unlock(&registry_lock);
    if (!*added)
        free(fresh);
    return mixture;
}

int mixture_acquire(struct mixture_part *parts, size_t count, struct mixture **out,
                    struct error *err) {
    bool added = false;
    struct mixture *mixture = find_or_add(parts, count, &added);
    if (!added)
        release_parts(parts, count);
    if (!mixture)
        return FAIL_MEMORY(err);
    struct task task = {.owner = mixture, .what = "listing the samples of a mixture"};
    int code = task_begin(&task, err);
    if (code == CODE_OK) {
        code = mixture->snapshot ? CODE_OK : make(mixture, err);
        task_end(&task);
    }
    if (code == CODE_OK)
        *out = mixture;
    else
        mixture_release(mixture);
    return code;
}

void mixture_release(struct mixture *mixture) {
    if (!mixture)
        return;
    pthread_mutex_lock(&registry_lock);
    bool last = --mixture->references == 0;
    struct mixture **link = &registry;
    while (*link != mixture)
        link = &(*link)->next;
    *link = last ? mixture->next : mixture;
    pthread_mutex_unlock(&registry_lock);
    if (!last)
        return;
    snapshot_release(mixture->snapshot);
    if (mixture->tables.folder >= 0)
        close(mixture->tables.folder);
    if (mixture->parent >= 0) {
        files_remove_folder(mixture->parent, mixture->tables_name.text, NULL);
        close(mixture->parent);
    }
    release_parts(mixture->parts, mixture->count);
    free(mixture->owners);
    free(mixture->encodings);
    schema_free(mixture->schema);
    free(mixture);
}
