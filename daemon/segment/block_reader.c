#include "daemon/segment/block_reader.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GROUPS_PREFETCHED 64

void block_reader_open(struct block_reader *reader, struct block_source *source, bool bypass) {
    block_reader_close_file(reader);
    reader->source = source;
    reader->bypass = bypass;
    reader->bytes_read = 0;
    reader->last = (struct extent){0};
    reader->scanned.object = NULL;
}

void block_reader_close_file(struct block_reader *reader) {
    if (reader->file.source)
        close(reader->file.fd);
    reader->file.source = NULL;
}

void block_reader_close(struct block_reader *reader) {
    block_reader_close_file(reader);
    free(reader->spare);
    reader->spare = NULL;
    buffer_free(&reader->scanned.bytes);
}

int block_reader_need_spare(struct block_reader *reader, struct error *err) {
    if (!reader->spare && !(reader->spare = aligned_alloc(CHUNK_PAGE, CHUNK_BYTES)))
        return FAIL_MEMORY(err);
    return CODE_OK;
}

static bool same_chunk(const struct extent *a, const struct extent *b) {
    return a->segment == b->segment && a->page == b->page;
}

static int read_into(struct block_reader *reader, const struct extent *extent, uint8_t *frame,
                     const uint8_t **bytes, struct error *err) {
    if (!frame)
        TRY(block_reader_need_spare(reader, err));
    reader->prefetched &= same_chunk(&reader->last, extent);
    reader->last = *extent;
    return reader->source->ops->read(reader->source, reader, extent, frame ? frame : reader->spare,
                                     bytes, err);
}

int block_reader_get(struct block_reader *reader, const struct extent *extent,
                     const uint8_t **bytes, struct error *err) {
    const struct extent *last = &reader->last;
    if (last->length && same_chunk(last, extent) && last->offset + last->length == extent->offset &&
        extent->offset < CHUNK_BYTES && !reader->prefetched &&
        !block_reader_goes_direct(reader, extent->length)) {
        struct extent rest = *extent;
        rest.length = (uint32_t)(CHUNK_BYTES - extent->offset);
        reader->source->ops->prefetch(reader->source, reader, &rest);
        reader->prefetched = true;
    }
    return read_into(reader, extent, NULL, bytes, err);
}

struct read_group read_group_find(const struct read_request *requests, size_t count) {
    struct read_group group = {requests->extent, 1, true};
    for (; group.count < count; group.count++) {
        const struct read_request *next = &requests[group.count];
        uint64_t end = (uint64_t)group.extent.offset + group.extent.length;
        if (!same_chunk(&group.extent, &next->extent) || next->extent.offset < end ||
            next->extent.offset - end >= CHUNK_PAGE ||
            !span_fits(next->extent.offset, next->extent.length, CHUNK_BYTES))
            break;
        group.seamless &=
            next->extent.offset == end && next->to == requests->to + group.extent.length;
        group.extent.length = next->extent.offset + next->extent.length - group.extent.offset;
    }
    return group;
}

void read_group_place(struct read_group group, const struct read_request *requests,
                      const uint8_t *bytes) {
    for (size_t i = 0; i < group.count && bytes != requests->to; i++)
        memcpy(requests[i].to, bytes + (requests[i].extent.offset - group.extent.offset),
               requests[i].extent.length);
}

/* `frame` may be NULL. */
static int run_group(struct block_reader *reader, const struct read_request *requests,
                     struct read_group group, uint8_t *frame, struct error *err) {
    const uint8_t *bytes;
    TRY(read_into(reader, &group.extent, frame, &bytes, err));
    read_group_place(group, requests, bytes);
    return CODE_OK;
}

/* Scattered reads would else wait for the disk one by one. Gives the requests that it covered. */
static size_t prefetch_groups(struct block_reader *reader, const struct read_request *requests,
                              size_t count) {
    size_t done = 0;
    for (unsigned i = 0; i < GROUPS_PREFETCHED && done < count; i++) {
        struct read_group group = read_group_find(requests + done, count - done);
        if (!block_reader_goes_direct(reader, extent_pages_size(&group.extent)))
            reader->source->ops->prefetch(reader->source, reader, &group.extent);
        done += group.count;
    }
    return done;
}

int block_reader_run(struct block_reader *reader, const struct read_request *requests, size_t count,
                     uint8_t *frame, uint64_t room, const struct read_request **failed,
                     struct error *err) {
    if (reader->source->read_bytes)
        return reader->source->ops->read_all(reader->source, reader, requests, count, err);
    for (size_t done = 0, groups = 0, prefetched = 0; done < count; groups++) {
        if (groups >= 2 && done >= prefetched)
            prefetched = done + prefetch_groups(reader, requests + done, count - done);
        struct read_group group = read_group_find(requests + done, count - done);
        bool in_place = done == 0 && frame && group.seamless &&
                        requests->to == frame + group.extent.offset % CHUNK_PAGE &&
                        extent_pages_size(&group.extent) <= room;
        int code = run_group(reader, requests + done, group, in_place ? frame : NULL, err);
        /* After a failure, go again one by one to find the request at fault. */
        for (size_t i = 0; code != CODE_OK && i < group.count; i++) {
            *failed = &requests[done + i];
            TRY(run_group(reader, *failed, read_group_find(*failed, 1), NULL, err));
        }
        done += group.count;
    }
    return CODE_OK;
}

int read_request_compare(const void *a, const void *b) {
    const struct extent *x = &((const struct read_request *)a)->extent,
                        *y = &((const struct read_request *)b)->extent;
    if (x->segment != y->segment)
        return x->segment < y->segment ? -1 : 1;
    return (extent_file_offset(x) > extent_file_offset(y)) -
           (extent_file_offset(x) < extent_file_offset(y));
}
