#include "daemon/remote/remote.h"

#include "proto/clock.h"
#include "proto/text.h"

#include <endian.h>
#include <stdlib.h>

#define CACHE_KEY ((struct key){(const uint8_t *)"cache", 5}) /* In TABLE_INFO, as parts are. */
#define SCAN_BYTES (2 * TRANSFER_MOST_BYTES)

struct part {
    size_t count;
    struct object objects[];
};

struct part_name {
    char prefix[4];
    uint32_t number;
};

static struct part_name part_name(uint32_t number) {
    return (struct part_name){{'p', 'a', 'r', 't'}, htobe32(number)};
}

int remote_put_part(struct txn *txn, uint32_t number, const Record__Part *part, struct error *err) {
    struct part_name name = part_name(number);
    return txn_put(txn, TABLE_INFO, (struct key){(uint8_t *)&name, sizeof name}, &part->base, err);
}

struct lookup {
    struct part_name name;
    Record__Part *record;
};

static int get_part(struct txn *txn, void *context, struct error *err) {
    struct lookup *lookup = context;
    return txn_get(txn, TABLE_INFO, (struct key){(uint8_t *)&lookup->name, sizeof lookup->name},
                   &record__part__descriptor, &lookup->record, err);
}

static int decode_part(const Record__Part *record, struct part **out, struct error *err) {
    size_t count = record ? record->n_sizes : 0;
    if (!count || record->n_block_bytes != count || record->objects.len != count * HASH_BYTES ||
        !record->extents)
        return FAIL(err, CODE_DAMAGED, "the index lacks a part of the location");
    struct part *part = *out = malloc(sizeof *part + count * sizeof(struct object));
    if (!part)
        return FAIL_MEMORY(err);
    part->count = count;
    for (uint64_t i = 0, address = 0; i < count; i++) {
        part->objects[i] =
            (struct object){hash_load(record->objects.data + i * HASH_BYTES, HASH_BYTES),
                            min_u64(record->sizes[i], PART_MOST_BYTES), record->block_bytes[i],
                            record->extents, address};
        address = part_next_address(address, part->objects[i].size);
    }
    return CODE_OK;
}

static struct part *known_part(struct remote *remote, uint32_t number) {
    struct part *_Atomic *group = remote->groups[number / PARTS_PER_GROUP];
    return group ? group[number % PARTS_PER_GROUP] : NULL;
}

static int load_part(struct remote *remote, uint32_t number, struct error *err) {
    struct lookup lookup = {part_name(number), NULL};
    struct part *part = NULL;
    TRY(index_read(remote->dataset->index, get_part, &lookup, err));
    int code = decode_part(lookup.record, &part, err);
    record_free(lookup.record);
    TRY(code);
    pthread_mutex_lock(&remote->lock);
    struct part *_Atomic *group = remote->groups[number / PARTS_PER_GROUP];
    if (!group)
        remote->groups[number / PARTS_PER_GROUP] = group = calloc(PARTS_PER_GROUP, sizeof *group);
    if (group && !group[number % PARTS_PER_GROUP])
        group[number % PARTS_PER_GROUP] = part;
    else
        free(part);
    pthread_mutex_unlock(&remote->lock);
    return group ? CODE_OK : FAIL_MEMORY(err);
}

/* Finds the object that has an extent, and the extent's logical offset in it. */
static int resolve(struct remote *remote, const struct extent *extent, const struct object **object,
                   uint64_t *offset, struct error *err) {
    uint64_t address = (uint64_t)extent->page * CHUNK_PAGE + extent->offset;
    if (extent->segment < MAX_SEGMENTS && !known_part(remote, extent->segment))
        TRY(load_part(remote, extent->segment, err));
    const struct part *part =
        extent->segment < MAX_SEGMENTS ? known_part(remote, extent->segment) : NULL;
    for (size_t i = part ? part->count : 0; i-- > 0;) {
        *object = &part->objects[i];
        *offset = address - (*object)->address;
        if (address >= (*object)->address && span_fits(*offset, extent->length, (*object)->size))
            return CODE_OK;
    }
    return FAIL(err, CODE_DAMAGED, "the index points outside the location's objects");
}

static int add_pieces(struct buffer *pieces, const struct object *object, uint64_t offset,
                      uint64_t size, uint8_t *to, struct error *err) {
    for (uint64_t done = 0; done < size;) {
        struct object_piece piece = {object, 0, min_u64(size - done, TRANSFER_MOST_BYTES),
                                     to + done};
        piece.position = object_position(object, offset + done, &piece.length);
        if (!buffer_append(pieces, &piece, sizeof piece))
            return FAIL_MEMORY(err);
        done += piece.length;
    }
    return CODE_OK;
}

/* `code` is that of listing the pieces. Frees them. */
static int get_pieces(struct remote *remote, struct block_reader *reader, struct buffer *pieces,
                      int code, struct error *err) {
    if (code == CODE_OK)
        code = transfer_run(&remote->fetcher, &remote->cache, reader, pieces->data,
                            BUFFER_COUNT(*pieces, struct object_piece), err);
    buffer_free(pieces);
    if (code != CODE_OK && code != CODE_INTERRUPTED) {
        ProtobufCBinaryData location = remote->dataset->record->location;
        error_prefix(err, "cannot read %s", quote_bytes(location.data, location.len).text);
    }
    return code;
}

static int read_all(struct block_source *source, struct block_reader *reader,
                    const struct read_request *requests, size_t count, struct error *err) {
    struct remote *remote = (struct remote *)source;
    struct buffer pieces = {0};
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < count; i++) {
        const struct object *object = NULL;
        uint64_t offset = 0;
        if ((code = resolve(remote, &requests[i].extent, &object, &offset, err)) == CODE_OK)
            code =
                add_pieces(&pieces, object, offset, requests[i].extent.length, requests[i].to, err);
    }
    return get_pieces(remote, reader, &pieces, code, err);
}

/* Single extents are read by scans, so it fetches much of the object that follows, and keeps it. */
static int read_extent(struct block_source *source, struct block_reader *reader,
                       const struct extent *extent, uint8_t *pages UNUSED, const uint8_t **bytes,
                       struct error *err) {
    struct remote *remote = (struct remote *)source;
    struct scanned_bytes *kept = &reader->scanned;
    const struct object *object = NULL;
    uint64_t offset = 0;
    TRY(resolve(remote, extent, &object, &offset, err));
    if (kept->object != object || offset < kept->offset ||
        !span_fits(offset - kept->offset, extent->length, kept->bytes.size)) {
        uint64_t start = object->size <= SCAN_BYTES ? 0 : offset;
        uint64_t size = min_u64(object->size - start, max_u64(SCAN_BYTES, extent->length));
        struct buffer pieces = {0};
        kept->bytes.size = 0;
        if (!buffer_reserve(&kept->bytes, size))
            return FAIL_MEMORY(err);
        TRY(get_pieces(remote, reader, &pieces,
                       add_pieces(&pieces, object, start, size, kept->bytes.data, err), err));
        kept->object = object;
        kept->offset = start;
        kept->bytes.size = size;
    }
    *bytes = (const uint8_t *)kept->bytes.data + (offset - kept->offset);
    return CODE_OK;
}

static int place(struct block_source *source, const struct extent *extent, struct stored_place *out,
                 struct error *err) {
    const struct object *object = NULL;
    uint64_t offset = 0;
    TRY(resolve((struct remote *)source, extent, &object, &offset, err));
    *out = (struct stored_place){.is_remote = true, .length = extent->length};
    out->offset = object_position(object, offset, &out->length);
    return CODE_OK;
}

static bool is_fetching(struct block_source *source) {
    return clock_now() - ((struct remote *)source)->fetcher.waited_at < SECOND;
}

static void prefetch(struct block_source *source UNUSED, struct block_reader *reader UNUSED,
                     const struct extent *extent UNUSED) {
}

int remote_open(struct dataset *dataset, struct txn *txn, struct error *err) {
    static const struct block_source_ops ops = {.read = read_extent,
                                                .prefetch = prefetch,
                                                .read_all = read_all,
                                                .place = place,
                                                .is_fetching = is_fetching};
    struct remote *remote = dataset->remote = calloc(1, sizeof *remote);
    if (!remote)
        return FAIL_MEMORY(err);
    remote->blocks = (struct block_source){.ops = &ops, .read_bytes = REMOTE_READ_BYTES};
    remote->dataset = dataset;
    remote->fetcher.socket = -1;
    remote->cache.folder = dataset->folder;
    pthread_mutex_init(&remote->fetcher.lock, NULL);
    pthread_mutex_init(&remote->lock, NULL);
    dataset->blocks = &remote->blocks;
    Record__LocalCache *cache;
    TRY(txn_get(txn, TABLE_INFO, CACHE_KEY, &record__local_cache__descriptor, &cache, err));
    local_cache_resize(&remote->cache, cache ? cache->size : 0);
    record_free(cache);
    return CODE_OK;
}

void remote_close(struct remote *remote) {
    if (!remote)
        return;
    for (size_t i = 0; i < COUNT_OF(remote->groups); i++) {
        for (size_t j = 0; remote->groups[i] && j < PARTS_PER_GROUP; j++)
            free(remote->groups[i][j]);
        free((void *)remote->groups[i]);
    }
    free(remote);
}

static int put_cache_size(struct txn *txn, void *record, struct error *err) {
    return txn_put(txn, TABLE_INFO, CACHE_KEY, record, err);
}

int remote_set_cache_size(struct remote *remote, uint64_t size, struct error *err) {
    Record__LocalCache record = RECORD__LOCAL_CACHE__INIT;
    record.size = size;
    if (size == remote->cache.size)
        return CODE_OK;
    TRY(index_write(remote->dataset->index, put_cache_size, &record, err));
    local_cache_resize(&remote->cache, size);
    return CODE_OK;
}

void remote_report(struct remote *remote, struct remote_report *report) {
    ProtobufCBinaryData location = remote->dataset->record->location;
    *report = (struct remote_report){.fetched_bytes = remote->fetcher.bytes,
                                     .requests = remote->fetcher.requests,
                                     .fetch_ns = remote->fetcher.busy_ns,
                                     .cache_bytes = remote->cache.used,
                                     .cache_size = remote->cache.size,
                                     .cache_read_bytes = remote->cache.read_bytes,
                                     .has_fetcher = fetcher_is_connected(&remote->fetcher)};
    text_escape(report->location, sizeof report->location, location.data, location.len);
}
