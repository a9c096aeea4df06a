#include "daemon/tasks/spill.h"

#include "daemon/base/files.h"
#include "proto/bounds.h"
#include "proto/buffer.h"
#include "proto/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct page {
    uint64_t offset, sum;
};

struct bucket {
    uint64_t size;
    struct buffer pages;
};

struct spill {
    int folder, fd;
    size_t page_bytes, count;
    uint64_t end;
    uint8_t *memory;
    const struct bucket *open;
    uint64_t taken;
    struct bucket buckets[];
};

int spill_new(int folder, size_t buckets, size_t page_bytes, struct spill **out,
              struct error *err) {
    struct spill *spill = *out = calloc(1, sizeof *spill + buckets * sizeof *spill->buckets);
    if (!spill)
        return FAIL_MEMORY(err);
    spill->folder = folder;
    spill->page_bytes = page_bytes;
    spill->count = buckets;
    if ((spill->fd = files_open_unnamed(folder)) < 0)
        return FAIL_WRITE(err, folder, errno, "a temporary file");
    return (spill->memory = malloc(buckets * page_bytes)) ? CODE_OK : FAIL_MEMORY(err);
}

void spill_free(struct spill *spill) {
    if (!spill)
        return;
    if (spill->fd >= 0)
        close(spill->fd);
    for (size_t i = 0; i < spill->count; i++)
        buffer_free(&spill->buckets[i].pages);
    free(spill->memory);
    free(spill);
}

static int write_page(struct spill *spill, size_t index, size_t size, struct error *err) {
    const uint8_t *bytes = spill->memory + index * spill->page_bytes;
    struct page page = {spill->end, hash_checksum(bytes, size, 0)};
    TRY(files_write_temporary(spill->folder, spill->fd, bytes, size, page.offset, err));
    sync_file_range(spill->fd, (off_t)page.offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    spill->end += spill->page_bytes;
    return buffer_append(&spill->buckets[index].pages, &page, sizeof page) ? CODE_OK
                                                                           : FAIL_MEMORY(err);
}

int spill_write(struct spill *spill, size_t index, const void *bytes, size_t size,
                struct error *err) {
    struct bucket *bucket = &spill->buckets[index];
    for (size_t done = 0, some; done < size; done += some) {
        size_t used = bucket->size % spill->page_bytes;
        some = min_u64(size - done, spill->page_bytes - used);
        memcpy(spill->memory + index * spill->page_bytes + used, (const uint8_t *)bytes + done,
               some);
        bucket->size += some;
        if (used + some == spill->page_bytes)
            TRY(write_page(spill, index, spill->page_bytes, err));
    }
    return CODE_OK;
}

int spill_end_writing(struct spill *spill, struct error *err) {
    for (size_t i = 0; i < spill->count; i++)
        if (spill->buckets[i].size % spill->page_bytes)
            TRY(write_page(spill, i, spill->buckets[i].size % spill->page_bytes, err));
    free(spill->memory);
    return (spill->memory = malloc(spill->page_bytes)) ? CODE_OK : FAIL_MEMORY(err);
}

uint64_t spill_open(struct spill *spill, size_t bucket) {
    spill->open = &spill->buckets[bucket];
    spill->taken = 0;
    return spill->open->size;
}

static int read_page(struct spill *spill, struct error *err) {
    const struct page *page =
        (const struct page *)spill->open->pages.data + spill->taken / spill->page_bytes;
    size_t size = min_u64(spill->open->size - spill->taken, spill->page_bytes);
    if (spill->taken + size < spill->open->size)
        posix_fadvise(spill->fd, (off_t)page[1].offset, (off_t)spill->page_bytes,
                      POSIX_FADV_WILLNEED);
    TRY(files_read_temporary(spill->fd, spill->memory, size, page->offset, err));
    fallocate(spill->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)page->offset,
              (off_t)spill->page_bytes);
    return hash_checksum(spill->memory, size, 0) == page->sum ? CODE_OK
                                                              : FAIL_TEMPORARY_CHANGED(err);
}

int spill_read(struct spill *spill, void *bytes, size_t size, struct error *err) {
    assert(size <= spill->open->size - spill->taken);
    for (size_t done = 0, some; done < size; done += some, spill->taken += some) {
        size_t used = spill->taken % spill->page_bytes;
        if (used == 0)
            TRY(read_page(spill, err));
        some = min_u64(size - done, spill->page_bytes - used);
        memcpy((uint8_t *)bytes + done, spill->memory + used, some);
    }
    return CODE_OK;
}
