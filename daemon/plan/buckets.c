/* A bucket's batches take its samples as the sequence brings them. Each batch stands in the epoch
 * where one of its samples does, chosen by the seed: its first would put every small bucket at the
 * start, and its last at the end. */
#include "daemon/plan/buckets.h"

#include "daemon/plan/permutation.h"

#include <stdlib.h>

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
            cursor->size = cursor->left < bucketing->batch ? cursor->left : bucketing->batch;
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

bool bucketing_schedule(const struct bucketing *bucketing, uint64_t epoch, struct schedule *out) {
    uint64_t steps = bucketing_steps(bucketing), count = bucketing->sequence.count;
    uint64_t key = seed_derive(bucketing->sequence.seed, epoch);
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
