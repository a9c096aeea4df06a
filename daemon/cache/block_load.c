#include "daemon/cache/block_load.h"

#include "daemon/cache/arena.h"

uint64_t block_load_room(uint64_t size, uint64_t skew) {
    return size < ARENA_ALIGNED_FROM ? size : size + skew;
}

void block_load_begin(struct block_load *load, uint8_t *frame, uint64_t room) {
    load->requests.size = 0;
    load->bytes = load->frame = frame;
    load->room = room;
    load->size = 0;
}

void block_load_destroy(struct block_load *load) {
    block_reader_close(&load->reader);
    buffer_free(&load->requests);
}

int block_load_add(struct block_load *load, const struct column *column, uint64_t sample,
                   uint64_t offset, uint64_t size, struct error *err) {
    for (uint64_t done = 0; done < size;) {
        struct extent extent = column_extent(column, sample, offset + done, size - done);
        if (load->size == 0 && load->room >= ARENA_ALIGNED_FROM)
            load->bytes += extent.offset % CHUNK_PAGE;
        assert(load->bytes + load->size + extent.length <= load->frame + load->room);
        struct read_request request = {extent, load->bytes + load->size, sample};
        if (!buffer_append(&load->requests, &request, sizeof request))
            return FAIL_MEMORY(err);
        load->size += extent.length;
        done += extent.length;
    }
    return CODE_OK;
}

int block_load_finish(struct block_load *load, const struct snapshot *snapshot, struct error *err) {
    const struct read_request *failed = NULL;
    if (load->only_lists)
        return CODE_OK;
    int code = block_reader_run(&load->reader, load->requests.data,
                                BUFFER_COUNT(load->requests, struct read_request),
                                load->room >= ARENA_ALIGNED_FROM ? load->frame : NULL,
                                arena_cost(load->room), &failed, err);
    return failed ? snapshot_blame(snapshot, failed->owner, code, err) : code;
}
