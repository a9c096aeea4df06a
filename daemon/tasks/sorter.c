#include "daemon/tasks/sorter.h"

#include "daemon/base/files.h"
#include "proto/bounds.h"
#include "proto/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SHORTEST_WRITE (256 * KIB)
#define MOST_LEVELS 64 /* Each at least halves its buckets. */

struct bucket {
    uint64_t count, waiting; /* Records in all, and those not yet written. */
    uint64_t sum;            /* Of their checksums, in any order. */
};

/* The places [first, first + count). Without buckets, its records lie in order in memory. */
struct level {
    uint64_t first, count;
    uint64_t bucket_count, bucket_size, buffer_size; /* In records. */
    uint64_t next_bucket;
    struct bucket *buckets;
    int fd;
};

/* Only the last level uses the memory. */
struct sorter {
    const struct sorting *sorting;
    uint8_t *memory, *incoming;
    size_t depth;
    struct level levels[MOST_LEVELS];
};

static uint64_t incoming_records(const struct sorting *sorting) {
    return divide_up(min_u64(sorting->memory / 2, 4 * MIB), sorting->record_bytes);
}

uint64_t sorter_extra_bytes(const struct sorting *sorting) {
    return incoming_records(sorting) * sorting->record_bytes;
}

static int push_level(struct sorter *sorter, uint64_t first, uint64_t count, struct error *err) {
    const struct sorting *sorting = sorter->sorting;
    uint64_t fit = sorting->memory / sorting->record_bytes / sorting->unit * sorting->unit;
    struct level *level = &sorter->levels[sorter->depth++];
    *level = (struct level){.first = first, .count = count, .fd = -1};
    if (count <= fit)
        return CODE_OK;
    uint64_t most = max_u64(sorting->memory / max_u64(SHORTEST_WRITE, sorting->record_bytes), 2);
    level->bucket_size = round_up(divide_up(count, most), fit);
    level->bucket_count = divide_up(count, level->bucket_size);
    level->buffer_size = sorting->memory / sorting->record_bytes / level->bucket_count;
    if (!(level->buckets = calloc(level->bucket_count, sizeof *level->buckets)))
        return FAIL_MEMORY(err);
    level->fd = files_open_unnamed(sorting->folder);
    return level->fd < 0 ? FAIL_WRITE(err, sorting->folder, errno, "a temporary file") : CODE_OK;
}

static void pop_level(struct sorter *sorter) {
    struct level *level = &sorter->levels[--sorter->depth];
    if (level->fd >= 0)
        close(level->fd);
    free(level->buckets);
}

int sorter_new(const struct sorting *sorting, struct sorter **out, struct error *err) {
    struct sorter *sorter = *out = calloc(1, sizeof *sorter);
    if (!sorter)
        return FAIL_MEMORY(err);
    sorter->sorting = sorting;
    sorter->memory = malloc(sorting->memory);
    sorter->incoming = malloc(sorter_extra_bytes(sorting));
    return sorter->memory && sorter->incoming ? push_level(sorter, 0, sorting->count, err)
                                              : FAIL_MEMORY(err);
}

void sorter_free(struct sorter *sorter) {
    if (!sorter)
        return;
    while (sorter->depth)
        pop_level(sorter);
    free(sorter->memory);
    free(sorter->incoming);
    free(sorter);
}

static int write_waiting(const struct sorter *sorter, const struct level *level, uint64_t index,
                         struct error *err) {
    struct bucket *bucket = &level->buckets[index];
    uint64_t each = sorter->sorting->record_bytes, size = bucket->waiting * each;
    uint64_t offset = (index * level->bucket_size + bucket->count - bucket->waiting) * each;
    const uint8_t *bytes = sorter->memory + index * level->buffer_size * each;
    bucket->waiting = 0;
    return files_write_temporary(sorter->sorting->folder, level->fd, bytes, size, offset, err);
}

int sorter_add(struct sorter *sorter, const uint8_t *record, struct error *err) {
    const struct level *level = &sorter->levels[sorter->depth - 1];
    uint64_t each = sorter->sorting->record_bytes, place;
    memcpy(&place, record, sizeof place);
    if ((place -= level->first) >= level->count)
        return FAIL_TEMPORARY_CHANGED(err);
    if (!level->buckets) {
        memcpy(sorter->memory + place * each, record, each);
        return CODE_OK;
    }
    uint64_t index = place / level->bucket_size;
    struct bucket *bucket = &level->buckets[index];
    memcpy(sorter->memory + (index * level->buffer_size + bucket->waiting) * each, record, each);
    bucket->sum += hash_checksum(record, each, 0);
    bucket->count++;
    return ++bucket->waiting == level->buffer_size ? write_waiting(sorter, level, index, err)
                                                   : CODE_OK;
}

/* Deals a bucket to a new level, and frees its disk on the way. */
static int descend(struct sorter *sorter, const struct level *from, uint64_t index,
                   struct error *err) {
    const struct sorting *sorting = sorter->sorting;
    const struct bucket *bucket = &from->buckets[index];
    uint64_t each = sorting->record_bytes, first = index * from->bucket_size, sum = 0;
    TRY(push_level(sorter, from->first + first, bucket->count, err));
    for (uint64_t done = 0, count; done < bucket->count; done += count) {
        count = min_u64(bucket->count - done, incoming_records(sorting));
        TRY(files_read_temporary(from->fd, sorter->incoming, count * each, (first + done) * each,
                                 err));
        for (uint64_t i = 0; i < count; i++) {
            sum += hash_checksum(sorter->incoming + i * each, each, 0);
            TRY(sorter_add(sorter, sorter->incoming + i * each, err));
        }
        TRY(progress_add(sorting->progress, 0, err));
    }
    fallocate(from->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(first * each),
              (off_t)(bucket->count * each));
    return sum == bucket->sum ? CODE_OK : FAIL_TEMPORARY_CHANGED(err);
}

int sorter_finish(struct sorter *sorter, struct error *err) {
    const struct sorting *sorting = sorter->sorting;
    while (sorter->depth) {
        struct level *level = &sorter->levels[sorter->depth - 1];
        if (!level->buckets) {
            TRY(sorting->take(sorting->context, sorter->memory, level->count, err));
            pop_level(sorter);
            continue;
        }
        for (uint64_t i = 0; level->next_bucket == 0 && i < level->bucket_count; i++)
            TRY(write_waiting(sorter, level, i, err));
        if (level->next_bucket < level->bucket_count)
            TRY(descend(sorter, level, level->next_bucket++, err));
        else
            pop_level(sorter);
    }
    return CODE_OK;
}
