/* What a listing says of a dataset. Nothing changes one that is closed, so the store keeps its card
 * and lists any number of them without opening their indexes again. */
#pragma once

#include "daemon/dataset/policy.h"

/* All zeros before the first commit. */
struct brief {
    uint64_t number, samples, rows, bytes;
    struct hash digest;
    int64_t committed_at;
};

struct card {
    char name[MAX_DATASET_NAME + 1]; /* First, so that a name finds its card. */
    uint32_t owner;
    bool is_mock;
    unsigned writers, streams;
    uint64_t disk_bytes, uncommitted;
    struct brief newest;
    struct rules rules; /* Last, so that a kept card ends after its grants. */
};

struct brief brief_of(const Record__Version *version);
int card_make(struct dataset *dataset, struct card *card, struct error *err);

/* A set of cards, which starts as NULL. The caller does the locking. */

/* The name must have none yet. Does nothing when out of memory. */
void cards_keep(void **cards, const struct card *card);
bool cards_find(void *const *cards, const char *name, struct card *card);
void cards_drop(void **cards, const char *name);
void cards_free(void **cards);
