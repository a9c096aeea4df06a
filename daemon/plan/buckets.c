/* A bucket's batches take its samples as the sequence brings them. Each batch stands in the epoch
 * where one of its samples does, chosen by the seed: its first would put every small bucket at the
 * start, and its last at the end.
 *
 * With lanes, each lane has its stretch of every bucket. The sequence keeps each bucket near its
 * share throughout, and each bucket's batches are spread evenly over the epoch, so that a lane is
 * in the same few blocks for all buckets. */
#include "daemon/plan/buckets.h"

#include "daemon/plan/permutation.h"
#include "proto/bounds.h"

#include <stdlib.h>

#define FEW_LANES 64

struct cursor {
    uint32_t batch; /* Numbered over all buckets. */
    uint32_t end_batch;
    uint32_t slot, size, anchor, left;
};

uint64_t bucketing_steps(const struct bucketing *bucketing) {
    uint64_t steps = 0;
    for (uint32_t bucket = 0; bucket < bucketing->buckets; bucket++)
        steps += bucket_steps(bucketing, bucket);
    return steps;
}

/* Buckets stay within a block or two of each other, so a lane's window should have as many. */
uint32_t bucketing_lanes(const struct bucketing *bucketing) {
    uint32_t most = bucketing->blocks.window;
    if (bucketing->buckets > 1 && most > FEW_LANES)
        most = (uint32_t)max_u64(most / 2, FEW_LANES);
    return lanes_count(bucketing->batch, most);
}

static void rewind_cursors(const struct bucketing *bucketing, struct cursor *cursors) {
    for (uint32_t bucket = 0, batch = 0; bucket < bucketing->buckets; bucket++) {
        uint32_t end = batch + bucket_steps(bucketing, bucket);
        cursors[bucket] = (struct cursor){batch, end, .left = bucketing->sizes[bucket]};
        batch = end;
    }
}

/* The first pass finds each batch's place, and the second puts the samples there. */
static void deal(const struct bucketing *bucketing, uint64_t key, const uint32_t *sequence,
                 struct cursor *cursors, uint32_t *places, bool placing, struct schedule *out) {
    rewind_cursors(bucketing, cursors);
    uint32_t *start = out->starts;
    for (uint32_t i = 0; i < bucketing->sequence.count; i++) {
        struct cursor *cursor = &cursors[bucketing->bucket_of[sequence[i]]];
        if (cursor->batch == cursor->end_batch)
            continue;
        if (cursor->slot == 0) {
            cursor->size = (uint32_t)min_u64(cursor->left,
                                             bucket_batch(bucketing, (uint32_t)(cursor - cursors)));
            cursor->left -= cursor->size;
            if (bucketing->sequence.shuffle)
                cursor->anchor =
                    (uint32_t)seed_below(seed_derive(key, cursor->batch), cursor->size);
        }
        if (placing) {
            out->samples[places[cursor->batch] + cursor->slot] = sequence[i];
        } else if (cursor->slot == cursor->anchor) {
            places[cursor->batch] = start[0];
            start[1] = start[0] + cursor->size;
            start++;
        }
        if (++cursor->slot == cursor->size) {
            cursor->slot = 0;
            cursor->batch++;
        }
    }
}

/* A bucket's samples, among those of all. */
struct bucket_list {
    uint32_t start, filled;
    uint32_t window;  /* Of the last one. */
    uint32_t batches; /* That have been dealt. */
};

static void list_by_bucket(const struct bucketing *bucketing, const uint32_t *sequence,
                           struct bucket_list *lists, uint32_t *listed) {
    for (uint32_t bucket = 1; bucket < bucketing->buckets; bucket++)
        lists[bucket].start = lists[bucket - 1].start + bucketing->sizes[bucket - 1];
    for (uint32_t i = 0, window = 0; i < bucketing->sequence.count; i++) {
        uint32_t sample = sequence[i] & ~WINDOW_START;
        struct bucket_list *list = &lists[bucketing->bucket_of[sample]];
        window += sample != sequence[i];
        listed[list->start + list->filled++] = sample | (list->window != window ? WINDOW_START : 0);
        list->window = window;
    }
}

/* Where a lane's stretch of a bucket starts. With several buckets, each lane has its part of what
 * the full batches leave over, or the stretches would lie in different blocks. With one, that part
 * stays together at the end, where it is one read. */
static uint64_t stretch_start(const struct bucketing *bucketing, uint32_t bucket, uint32_t lanes,
                              uint64_t lane) {
    uint64_t size = bucketing->sizes[bucket];
    return (bucketing->buckets > 1 ? size : size - size % bucketing->batch) * lane / lanes;
}

static void shuffle_stretches(const struct bucketing *bucketing, uint32_t bucket, uint32_t lanes,
                              uint64_t key, uint32_t *samples) {
    uint64_t size = bucketing->sizes[bucket];
    lanes = size < bucket_batch(bucketing, bucket) ? 1 : lanes;
    for (uint64_t lane = 0, first = 0; first < size; lane++) {
        uint64_t end = lane < lanes ? stretch_start(bucketing, bucket, lanes, lane + 1) : size;
        lanes_shuffle_windows(samples + first, end - first, seed_derive(key, lane));
        first = end;
    }
}

/* Gives the end of what it wrote. */
static uint32_t *write_batch(const struct bucketing *bucketing, uint32_t bucket, uint32_t lanes,
                             uint64_t batch, const uint32_t *samples, uint32_t *out) {
    uint64_t size = bucketing->sizes[bucket], full = bucket_batch(bucketing, bucket);
    uint64_t width = full / lanes;
    lanes = size < full ? 1 : lanes;
    uint64_t first = 0;
    for (uint64_t lane = 0; lane < lanes; lane++) {
        uint64_t end = stretch_start(bucketing, bucket, lanes, lane + 1);
        uint64_t stop = batch < size / full ? (batch + 1) * width : end - first;
        for (uint64_t i = batch * width; i < stop; i++)
            *out++ = samples[lane % 2 ? end - 1 - i : first + i];
        first = end;
    }
    while (batch == size / full && first < size)
        *out++ = samples[first++];
    return out;
}

static int compare_times(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

/* For each step, a fraction of the epoch in the high half and its bucket in the low. */
static void order_batches(const struct bucketing *bucketing, uint64_t key, uint64_t *times) {
    uint64_t count = 0;
    for (uint32_t bucket = 0; bucket < bucketing->buckets; bucket++) {
        uint64_t size = bucketing->sizes[bucket];
        for (uint64_t batch = 0; batch < bucket_steps(bucketing, bucket); batch++, count++) {
            uint64_t first = batch * bucket_batch(bucketing, bucket);
            uint64_t length = min_u64(bucket_batch(bucketing, bucket), size - first);
            uint64_t place = (first << 32) + seed_below(seed_derive(key, count), length << 32);
            times[count] = place / size << 32 | bucket;
        }
    }
    qsort(times, count, sizeof *times, compare_times);
}

static bool schedule_lanes(const struct bucketing *bucketing, uint64_t key, struct schedule *out) {
    uint64_t steps = bucketing_steps(bucketing), count = bucketing->sequence.count;
    uint32_t lanes = bucketing_lanes(bucketing);
    struct kinds kinds = {bucketing->bucket_of, bucketing->sizes, bucketing->buckets};
    uint32_t *listed = calloc(count, sizeof *listed);
    uint64_t *times = calloc(steps + 1, sizeof *times);
    struct bucket_list *lists = calloc(bucketing->buckets, sizeof *lists);
    bool made =
        schedule_init(out, count, steps) && listed && times && lists &&
        lanes_write_sequence(&bucketing->blocks, lanes, &kinds, seed_derive(key, 0), out->samples);
    if (made) {
        list_by_bucket(bucketing, out->samples, lists, listed);
        for (uint32_t bucket = 0; bucket < bucketing->buckets; bucket++)
            shuffle_stretches(bucketing, bucket, lanes, seed_derive(~key, bucket),
                              listed + lists[bucket].start);
        order_batches(bucketing, seed_derive(key, 1), times);
    }
    for (uint64_t step = 0; made && step < steps; step++) {
        uint32_t bucket = (uint32_t)times[step];
        uint32_t *end = write_batch(bucketing, bucket, lanes, lists[bucket].batches++,
                                    listed + lists[bucket].start, out->samples + out->starts[step]);
        out->starts[step + 1] = (uint32_t)(end - out->samples);
    }
    free(listed);
    free(times);
    free(lists);
    return made;
}

bool bucketing_schedule(const struct bucketing *bucketing, uint64_t epoch, struct schedule *out) {
    uint64_t steps = bucketing_steps(bucketing), count = bucketing->sequence.count;
    uint64_t key = seed_derive(bucketing->sequence.seed, epoch);
    if (bucketing->blocks.count)
        return schedule_lanes(bucketing, key, out);
    uint32_t *sequence = malloc(count * sizeof *sequence);
    uint32_t *places = calloc(steps + 1, sizeof *places);
    struct cursor *cursors = calloc((size_t)bucketing->buckets + 1, sizeof *cursors);
    bool made = schedule_init(out, count, steps) && sequence && places && cursors;
    if (made) {
        sequence_write(&bucketing->sequence, seed_derive(key, 0), sequence);
        deal(bucketing, seed_derive(key, 1), sequence, cursors, places, false, out);
        deal(bucketing, seed_derive(key, 1), sequence, cursors, places, true, out);
    }
    free(sequence);
    free(places);
    free(cursors);
    return made;
}
