#include "daemon/remote/transfer.h"

#include "proto/clock.h"
#include "proto/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define REQUESTS_AT_ONCE 16
#define PAGES_AT_ONCE 8        /* They stay in the processor's cache from the socket to the copy. */
#define LARGEST_GAP (64 * KIB) /* Fetching this much for nothing costs less than a request. */
#define FETCHER_PATIENCE (30 * SECOND)

/* Pages [first, end) of an object, and the pieces in them. */
struct range {
    const struct object *object;
    const struct object_piece *pieces;
    size_t count;
    uint64_t first, end;
    uint64_t first_fetched, end_fetched; /* The others come from the local cache's `file`. */
    int file;
    struct fetch fetch;
};

struct transfer {
    struct fetcher *fetcher;
    struct local_cache *cache;
    struct block_reader *reader;
};

static int compare_pieces(const void *first, const void *second) {
    const struct object_piece *a = first, *b = second;
    if (a->object != b->object)
        return (uintptr_t)a->object < (uintptr_t)b->object ? -1 : 1;
    return (a->position > b->position) - (a->position < b->position);
}

static struct range find_range(const struct object_piece *pieces, size_t count) {
    uint64_t start = pieces->position, end = start + pieces->length;
    size_t taken = 1;
    for (; taken < count; taken++) {
        const struct object_piece *next = &pieces[taken];
        if (next->object != pieces->object || next->position > end + LARGEST_GAP ||
            next->position + next->length > start + TRANSFER_MOST_BYTES)
            break;
        end = max_u64(end, next->position + next->length);
    }
    return (struct range){.object = pieces->object,
                          .pieces = pieces,
                          .count = taken,
                          .first = start / OBJECT_PAGE,
                          .end = divide_up(end, OBJECT_PAGE),
                          .file = -1,
                          .fetch.socket = -1};
}

static uint64_t bytes_between(const struct range *range, uint64_t first, uint64_t end) {
    return object_page_offset(range->object, end) - object_page_offset(range->object, first);
}

/* Each epoch cuts the objects at other places, so the cache often has a range's start or end. */
static void look_in_cache(const struct transfer *transfer, struct range *range) {
    struct byte_span missing;
    range->file =
        local_cache_find(transfer->cache, range->object, bytes_between(range, 0, range->first),
                         bytes_between(range, range->first, range->end), &missing);
    range->first_fetched = missing.start / STORED_PAGE;
    range->end_fetched =
        missing.start < missing.end ? divide_up(missing.end, STORED_PAGE) : range->first_fetched;
}

static int request(const struct transfer *transfer, struct range *range, struct error *err) {
    uint64_t length = bytes_between(range, range->first_fetched, range->end_fetched);
    if (length == 0 || range->fetch.socket >= 0)
        return CODE_OK;
    range->fetch = (struct fetch){transfer->fetcher, transfer->reader->cancelled, -1, false, 0};
    return fetch_begin(&range->fetch, range->object, bytes_between(range, 0, range->first_fetched),
                       length, clock_now() + FETCHER_PATIENCE, err);
}

static void end_range(struct range *range) {
    if (range->file >= 0)
        close(range->file);
    range->file = -1;
    fetch_end(&range->fetch);
}

/* `*done` counts the first pieces that are whole. */
static void copy_out(const struct range *range, uint64_t start, const uint8_t *bytes, size_t size,
                     size_t *done) {
    for (size_t i = *done; i < range->count && range->pieces[i].position < start + size; i++) {
        const struct object_piece *piece = &range->pieces[i];
        uint64_t from = max_u64(piece->position, start), end = piece->position + piece->length;
        if (from < end)
            memcpy(piece->to + (from - piece->position), bytes + (from - start),
                   min_u64(end, start + size) - from);
        *done += i == *done && end <= start + size;
    }
}

/* Unless `copy` is -1, the pages that were fetched are written to it once they are verified. */
static int take_pages(const struct transfer *transfer, struct range *range, int copy,
                      struct error *err) {
    const struct object *object = range->object;
    uint8_t *buffer = transfer->reader->spare;
    size_t done = 0;
    for (uint64_t page = range->first; page < range->end;) {
        bool is_fetched = page >= range->first_fetched && page < range->end_fetched;
        uint64_t end =
            min_u64(page + PAGES_AT_ONCE, is_fetched                    ? range->end_fetched
                                          : page < range->first_fetched ? range->first_fetched
                                                                        : range->end);
        uint64_t offset = object_page_offset(object, page);
        size_t size = object_page_offset(object, end) - offset;
        if (is_fetched)
            TRY(fetch_read(&range->fetch, buffer, size, err));
        else if (pread(range->file, buffer, size, (off_t)offset) != (ssize_t)size)
            return CODE_DAMAGED;
        for (const uint8_t *bytes = buffer; page < end; page++, bytes += STORED_PAGE) {
            size_t length = min_u64(OBJECT_PAGE, object->size - page * OBJECT_PAGE);
            if (!object_page_is_intact(object, page, bytes, length))
                return FAIL(err, CODE_DAMAGED,
                            "object data/%.32s fails its checksum at byte %" PRIu64,
                            phrase_hex(object->id.bytes, HASH_BYTES).text, page * STORED_PAGE);
            copy_out(range, page * OBJECT_PAGE, bytes, length, &done);
        }
        if (is_fetched && copy >= 0 && pwrite(copy, buffer, size, (off_t)offset) != (ssize_t)size)
            copy = -1;
    }
    return CODE_OK;
}

/* A copy that is damaged is fetched and written again, and a fetch that is, once more. */
static int finish_range(const struct transfer *transfer, struct range *range, struct error *err) {
    uint64_t length = bytes_between(range, range->first, range->end), deadline = 0;
    uint64_t fetched = bytes_between(range, range->first_fetched, range->end_fetched);
    transfer->reader->bytes_read += length;
    bool was_damaged = false;
    int copy = fetched ? local_cache_admit(transfer->cache, range->object, fetched) : -1, code;
    for (;;) {
        if ((code = request(transfer, range, err)) == CODE_OK)
            code = take_pages(transfer, range, copy, err);
        fetch_end(&range->fetch);
        if (code == CODE_DAMAGED && fetched < length) {
            range->first_fetched = range->first;
            range->end_fetched = range->end;
            /* Only what is paid for may be written. */
            copy = fetched ? copy : local_cache_admit(transfer->cache, range->object, 0);
            fetched = length;
            continue;
        }
        if (code == CODE_UNAVAILABLE && !deadline)
            deadline = clock_now() + FETCHER_PATIENCE;
        if (code == CODE_UNAVAILABLE && clock_now() > deadline)
            code = FAIL(err, CODE_IO, "the process that fetches its data keeps stopping");
        if (code != CODE_UNAVAILABLE && (code != CODE_DAMAGED || was_damaged))
            break;
        was_damaged |= code == CODE_DAMAGED;
    }
    transfer->cache->read_bytes += length - fetched;
    if (copy >= 0)
        close(copy);
    return code;
}

int transfer_run(struct fetcher *fetcher, struct local_cache *cache, struct block_reader *reader,
                 struct object_piece *pieces, size_t count, struct error *err) {
    static_assert(PAGES_AT_ONCE * STORED_PAGE <= CHUNK_BYTES, "they fit the spare buffer");
    struct transfer transfer = {fetcher, cache, reader};
    struct range ranges[REQUESTS_AT_ONCE];
    size_t next = 0, begun = 0, finished = 0;
    int code = block_reader_need_spare(reader, err);
    if (count)
        qsort(pieces, count, sizeof *pieces, compare_pieces);
    while (code == CODE_OK && (next < count || finished < begun)) {
        if (next < count && begun - finished < REQUESTS_AT_ONCE) {
            struct range *range = &ranges[begun++ % REQUESTS_AT_ONCE];
            *range = find_range(pieces + next, count - next);
            next += range->count;
            look_in_cache(&transfer, range);
            code = request(&transfer, range, err);
        } else {
            code = finish_range(&transfer, &ranges[finished % REQUESTS_AT_ONCE], err);
            end_range(&ranges[finished++ % REQUESTS_AT_ONCE]);
        }
    }
    while (finished < begun)
        end_range(&ranges[finished++ % REQUESTS_AT_ONCE]);
    return code;
}
