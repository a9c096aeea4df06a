#include "daemon/tasks/payload_sorter.h"

#include "daemon/segment/segments.h"
#include "daemon/tasks/spill.h"

#include <stdlib.h>

#define SHORTEST_PAGE (16 * KIB)
#define LONGEST_PAGE (4 * MIB)
#define MOST_LOAD (2 * GIB) /* A place in it fits 32 bits. */

/* Where some bytes belong in their load. They follow it in the temporary file. */
struct label {
    uint32_t place, length;
};

struct payload_sorter {
    struct payload_sorting sorting;
    uint64_t load_bytes;
    size_t groups;                /* Of neighbouring segments. */
    struct spill *wanted, *dealt; /* Requests by group, whose owner is their place; and loads. */
    uint64_t added, given;
    uint8_t *load;
};

static uint64_t load_bytes(const struct payload_sorting *sorting) {
    return min_u64(sorting->memory / 4 * 3, MOST_LOAD);
}

/* While bytes are dealt, the pages have half of the memory, and the requests most of the rest. */
static uint64_t page_bytes(const struct payload_sorting *sorting, uint64_t buckets) {
    uint64_t most =
        min_u64(min_u64(sorting->memory / 2 / buckets, sorting->memory / 16), LONGEST_PAGE);
    return max_u64(most / CHUNK_PAGE, 1) * CHUNK_PAGE;
}

static uint64_t count_loads(const struct payload_sorting *sorting) {
    return sorting->bytes / load_bytes(sorting) + 1;
}

bool payload_sorter_fits(const struct payload_sorting *sorting) {
    return page_bytes(sorting, count_loads(sorting)) >= SHORTEST_PAGE;
}

int payload_sorter_new(const struct payload_sorting *sorting, struct payload_sorter **out,
                       struct error *err) {
    struct payload_sorter *sorter = *out = calloc(1, sizeof *sorter);
    if (!sorter)
        return FAIL_MEMORY(err);
    sorter->sorting = *sorting;
    sorter->load_bytes = load_bytes(sorting);
    sorter->groups = min_u64(max_u64(sorting->segments, 1), sorting->memory / 2 / SHORTEST_PAGE);
    return spill_new(sorting->folder, sorter->groups, page_bytes(sorting, sorter->groups),
                     &sorter->wanted, err);
}

void payload_sorter_free(struct payload_sorter *sorter) {
    if (!sorter)
        return;
    spill_free(sorter->wanted);
    spill_free(sorter->dealt);
    free(sorter->load);
    free(sorter);
}

int payload_sorter_add(struct payload_sorter *sorter, struct extent extent, struct error *err) {
    TRY(extent_check(&extent, err));
    size_t group = min_u64(extent.segment * sorter->groups / max_u64(sorter->sorting.segments, 1),
                           sorter->groups - 1);
    while (extent.length) { /* No request lies in two loads. */
        struct read_request request = {extent, NULL, sorter->added};
        uint32_t length = request.extent.length = (uint32_t)min_u64(
            extent.length, sorter->load_bytes - sorter->added % sorter->load_bytes);
        TRY(spill_write(sorter->wanted, group, &request, sizeof request, err));
        sorter->added += length;
        extent.offset += length;
        extent.length -= length;
    }
    return CODE_OK;
}

static int deal_requests(struct payload_sorter *sorter, const struct read_request *requests,
                         size_t count, const uint8_t *bytes, struct error *err) {
    uint64_t total = 0;
    for (const struct read_request *each = requests; each < requests + count; each++) {
        struct label label = {(uint32_t)(each->owner % sorter->load_bytes), each->extent.length};
        size_t load = each->owner / sorter->load_bytes;
        TRY(spill_write(sorter->dealt, load, &label, sizeof label, err));
        TRY(spill_write(sorter->dealt, load,
                        bytes + (each->extent.offset - requests->extent.offset), label.length,
                        err));
        total += label.length;
    }
    return progress_add(sorter->sorting.progress, total / 2, err);
}

static int deal_sorted(struct payload_sorter *sorter, const struct read_request *requests,
                       size_t count, uint64_t *failed, struct error *err) {
    struct block_reader *reader = sorter->sorting.reader;
    for (size_t done = 0; done < count;) {
        struct read_group group = read_group_find(requests + done, count - done);
        const uint8_t *bytes;
        int code = block_reader_get(reader, &group.extent, &bytes, err);
        if (code == CODE_OK)
            TRY(deal_requests(sorter, requests + done, group.count, bytes, err));
        /* After a failure, go again one by one to find the request at fault. */
        for (size_t i = done; code != CODE_OK && i < done + group.count; i++) {
            *failed = requests[i].owner;
            TRY(block_reader_get(reader, &requests[i].extent, &bytes, err));
            *failed = UINT64_MAX;
            TRY(deal_requests(sorter, &requests[i], 1, bytes, err));
        }
        done += group.count;
    }
    return CODE_OK;
}

/* A group with more requests than fit is read more than once. */
static int deal_groups(struct payload_sorter *sorter, struct read_request *requests, size_t room,
                       uint64_t *failed, struct error *err) {
    for (size_t group = 0; group < sorter->groups; group++) {
        for (uint64_t left = spill_open(sorter->wanted, group) / sizeof *requests; left;) {
            size_t count = min_u64(left, room);
            TRY(spill_read(sorter->wanted, requests, count * sizeof *requests, err));
            qsort(requests, count, sizeof *requests, read_request_compare);
            TRY(deal_sorted(sorter, requests, count, failed, err));
            left -= count;
        }
    }
    return CODE_OK;
}

int payload_sorter_deal(struct payload_sorter *sorter, uint64_t *failed, struct error *err) {
    struct payload_sorting *sorting = &sorter->sorting;
    sorting->bytes = sorter->added;
    TRY(spill_end_writing(sorter->wanted, err));
    TRY(spill_new(sorting->folder, count_loads(sorting), page_bytes(sorting, count_loads(sorting)),
                  &sorter->dealt, err));
    size_t room = sorting->memory / 4 / sizeof(struct read_request);
    struct read_request *requests = malloc(room * sizeof *requests);
    int code = requests ? deal_groups(sorter, requests, room, failed, err) : FAIL_MEMORY(err);
    free(requests);
    TRY(code);
    TRY(spill_end_writing(sorter->dealt, err));
    return (sorter->load = malloc(sorter->load_bytes)) ? CODE_OK : FAIL_MEMORY(err);
}

static int read_load(struct payload_sorter *sorter, struct error *err) {
    for (uint64_t left = spill_open(sorter->dealt, sorter->given / sorter->load_bytes); left;) {
        struct label label;
        TRY(spill_read(sorter->dealt, &label, sizeof label, err));
        TRY(spill_read(sorter->dealt, sorter->load + label.place, label.length, err));
        left -= sizeof label + label.length;
    }
    return CODE_OK;
}

int payload_sorter_next(struct payload_sorter *sorter, const uint8_t **bytes, uint64_t *size,
                        struct error *err) {
    uint64_t place = sorter->given % sorter->load_bytes;
    if (place == 0)
        TRY(read_load(sorter, err));
    *bytes = sorter->load + place;
    *size = min_u64(*size, sorter->load_bytes - place);
    sorter->given += *size;
    return CODE_OK;
}
