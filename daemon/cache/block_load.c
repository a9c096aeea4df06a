#include "daemon/cache/block_load.h"

#include "daemon/cache/arena.h"
#include "daemon/dataset/reader.h"

uint64_t loading_room(uint64_t size, uint64_t skew) {
    return size < ARENA_ALIGNED_FROM ? size : size + skew;
}

void loading_begin(struct loading *loading, uint8_t *frame, uint64_t room) {
    loading->errands.size = 0;
    loading->bytes = loading->frame = frame;
    loading->room = room;
    loading->size = 0;
}

void loading_destroy(struct loading *loading) {
    disk_close(&loading->disk);
    buffer_free(&loading->errands);
}

int loading_add(struct loading *loading, const struct column *column, uint64_t sample,
                uint64_t offset, uint64_t size, struct error *err) {
    for (uint64_t done = 0; done < size;) {
        struct extent extent = column_extent(column, sample, offset + done, size - done);
        if (loading->size == 0 && loading->room >= ARENA_ALIGNED_FROM)
            loading->bytes += extent.offset % CHUNK_PAGE;
        assert(loading->bytes + loading->size + extent.length <= loading->frame + loading->room);
        struct errand errand = {extent, loading->bytes + loading->size, sample};
        if (!buffer_append(&loading->errands, &errand, sizeof errand))
            return FAIL_MEMORY(err);
        loading->size += extent.length;
        done += extent.length;
    }
    return CODE_OK;
}

int loading_finish(struct loading *loading, const struct snapshot *snapshot, struct error *err) {
    const struct errand *failed = NULL;
    int code = disk_run(&loading->disk, loading->errands.data,
                        BUFFER_COUNT(loading->errands, struct errand),
                        loading->room >= ARENA_ALIGNED_FROM ? loading->frame : NULL,
                        arena_cost(loading->room), &failed, err);
    return failed ? snapshot_blame(snapshot, failed->owner, code, err) : code;
}
