#include "daemon/write/chunker.h"

#include "daemon/log/retention.h"
#include "daemon/segment/appender.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define ALL_OPEN_CHUNKS_BYTES (32 * MIB)
#define SMALLEST_SEGMENT_LEFT (64 * MIB)

struct open_chunk {
    struct buffer bytes;
    uint32_t number; /* Its index in `places`, once it has an extent. */
};

struct chunker {
    struct dataset *dataset;
    struct appender *appender;

    size_t chunk_bytes;
    /* A chunk's place is known only once it is full. Until chunker_finish(), an extent's page is
     * the chunk's index in `places`. */
    struct buffer extents, places;

    size_t field;
    uint64_t field_left, row_bytes, extent_left;

    size_t field_count;
    struct open_chunk chunks[];
};

/* Under a size limit the numbers wrap around, past those that are still in use. */
static int start_segment(struct dataset *dataset, const void *owner, struct appender **out,
                         struct error *err) {
    bool limited = dataset->retention.size_limit;
    for (uint32_t tries = 0; limited && tries < MAX_SEGMENTS; tries++, dataset->next_segment++) {
        dataset->next_segment %= MAX_SEGMENTS;
        if (faccessat(dataset->folder, segment_name(dataset->next_segment).text, F_OK, 0) != 0)
            break;
    }
    if (dataset->next_segment >= MAX_SEGMENTS)
        return FAIL(err, CODE_INVALID, "the dataset has %u segments, the limit; start another",
                    MAX_SEGMENTS);
    if (limited && !retention_begin_segment(dataset, owner, dataset->next_segment))
        return FAIL_MEMORY(err);
    return appender_create(dataset->folder, dataset->next_segment++, dataset->seed,
                           dataset->segment_bytes, out, err);
}

/* Takes a spare appender, or starts a segment. */
static int take_appender(struct dataset *dataset, const void *owner, struct appender **out,
                         struct error *err) {
    struct buffer *spares = &dataset->spare_appenders;
    int code = CODE_OK;
    pthread_mutex_lock(&dataset->write_lock);
    for (*out = NULL; spares->size && !*out;) {
        spares->size -= sizeof(struct appender *);
        struct appender *spare =
            ((struct appender **)spares->data)[BUFFER_COUNT(*spares, struct appender *)];
        if (appender_is_in_place(spare))
            *out = spare;
        else
            appender_close(spare);
    }
    if (!*out)
        code = start_segment(dataset, owner, out, err);
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}

/* It must be synced. */
static void return_appender(struct dataset *dataset, struct appender *appender) {
    enum { MAX_SPARES = 8 };
    pthread_mutex_lock(&dataset->write_lock);
    bool kept = appender_has_room(appender) && !dataset->retention.size_limit &&
                BUFFER_COUNT(dataset->spare_appenders, struct appender *) < MAX_SPARES &&
                buffer_append(&dataset->spare_appenders, &appender, sizeof(struct appender *));
    pthread_mutex_unlock(&dataset->write_lock);
    if (!kept)
        appender_close(appender);
}

int chunker_new(struct dataset *dataset, struct chunker **out, struct error *err) {
    size_t fields = dataset_schema(dataset)->field_count;
    struct chunker *chunker = calloc(1, sizeof *chunker + fields * sizeof *chunker->chunks);
    if (!chunker)
        return FAIL_MEMORY(err);
    chunker->dataset = dataset;
    chunker->field_count = fields;
    chunker->chunk_bytes = CHUNK_BYTES;
    while (chunker->chunk_bytes * fields > ALL_OPEN_CHUNKS_BYTES &&
           chunker->chunk_bytes > 128 * KIB)
        chunker->chunk_bytes /= 2;
    *out = chunker;
    return CODE_OK;
}

void chunker_free(struct chunker *chunker, bool synced) {
    if (!chunker)
        return;
    if (chunker->appender && synced)
        return_appender(chunker->dataset, chunker->appender);
    else
        appender_close(chunker->appender);
    retention_end_segments(chunker->dataset, chunker, NULL);
    for (size_t i = 0; i < chunker->field_count; i++)
        buffer_free(&chunker->chunks[i].bytes);
    buffer_free(&chunker->extents);
    buffer_free(&chunker->places);
    free(chunker);
}

/* A write takes its file's lock, and so waits for every direct read of it. That cuts a writer to a
 * third of its rate, so it leaves a segment that is read so, unless that is small. */
static bool can_go_on(const struct chunker *chunker) {
    const struct appender *appender = chunker->appender;
    return appender && appender_has_room(appender) &&
           (appender_segment(appender) >= chunker->dataset->files.source.read_directly ||
            appender_size(appender) < SMALLEST_SEGMENT_LEFT);
}

static int store_chunk(struct chunker *chunker, struct open_chunk *chunk, struct error *err) {
    if (chunk->bytes.size == 0)
        return CODE_OK;

    while (!can_go_on(chunker)) {
        if (chunker->appender)
            TRY(appender_sync(chunker->appender, err));
        appender_close(chunker->appender);
        chunker->appender = NULL;
        TRY(take_appender(chunker->dataset, chunker, &chunker->appender, err));
    }
    struct extent *place = (struct extent *)chunker->places.data + chunk->number;
    TRY(appender_append(chunker->appender, chunk->bytes.data, chunk->bytes.size, place, err));
    chunk->bytes.size = 0;
    return CODE_OK;
}

void chunker_begin_field(struct chunker *chunker, size_t field, uint64_t bytes,
                         uint64_t row_bytes) {
    chunker->field = field;
    chunker->field_left = bytes;
    chunker->row_bytes = row_bytes <= chunker->chunk_bytes ? row_bytes : 1;
}

static int begin_extent(struct chunker *chunker, struct open_chunk *chunk, struct error *err) {
    if (chunker->chunk_bytes - chunk->bytes.size < chunker->row_bytes)
        TRY(store_chunk(chunker, chunk, err));
    struct extent extent = {0};
    if (chunk->bytes.size == 0) {
        chunk->number = (uint32_t)BUFFER_COUNT(chunker->places, struct extent);
        if (!buffer_append(&chunker->places, &extent, sizeof extent))
            return FAIL_MEMORY(err);
    }
    uint64_t room = chunker->chunk_bytes - chunk->bytes.size;
    chunker->extent_left = min_u64(chunker->field_left, room - room % chunker->row_bytes);
    chunker->field_left -= chunker->extent_left;
    extent.page = chunk->number;
    extent.offset = (uint32_t)chunk->bytes.size;
    extent.length = (uint32_t)chunker->extent_left;
    return buffer_append(&chunker->extents, &extent, sizeof extent) ? CODE_OK : FAIL_MEMORY(err);
}

int chunker_write(struct chunker *chunker, const void *bytes, size_t size, struct error *err) {
    struct open_chunk *chunk = &chunker->chunks[chunker->field];
    for (const uint8_t *next = bytes; size;) {
        if (chunker->extent_left == 0)
            TRY(begin_extent(chunker, chunk, err));
        size_t taken = min_u64(size, chunker->extent_left);
        if (!buffer_append(&chunk->bytes, next, taken))
            return FAIL_MEMORY(err);
        chunker->extent_left -= taken;
        next += taken;
        size -= taken;
    }
    return CODE_OK;
}

size_t chunker_extent_count(const struct chunker *chunker) {
    return BUFFER_COUNT(chunker->extents, struct extent);
}

int chunker_finish(struct chunker *chunker, struct written *written, struct error *err) {
    for (size_t i = 0; i < chunker->field_count; i++)
        TRY(store_chunk(chunker, &chunker->chunks[i], err));
    if (chunker_extent_count(chunker) == 0)
        return CODE_OK;
    if (!appender_is_in_place(chunker->appender))
        return FAIL(err, CODE_IO, "%s was moved or cut while it was written; write again",
                    segment_name(appender_segment(chunker->appender)).text);
    int fd = appender_reopen(chunker->appender);
    if (fd < 0)
        return FAIL_ERRNO(err, "cannot open a segment to sync it");
    struct extent *extents = chunker->extents.data;
    for (size_t i = 0; i < chunker_extent_count(chunker); i++) {
        const struct extent *place = (struct extent *)chunker->places.data + extents[i].page;
        extents[i].segment = place->segment;
        extents[i].page = place->page;
    }
    *written =
        (struct written){chunker->extents, true, fd, chunker, appender_segment(chunker->appender)};
    chunker->extents = (struct buffer){0};
    chunker->places.size = 0;
    return CODE_OK;
}

int written_sync(const struct written *written, const struct dataset *dataset, struct error *err) {
    if (written->unsynced && fdatasync(written->fd) != 0)
        return FAIL_WRITE(err, dataset->folder, errno, "a segment");
    return CODE_OK;
}

void written_free(struct written *written) {
    if (written->unsynced)
        close(written->fd);
    buffer_free(&written->extents);
    *written = (struct written){0};
}
