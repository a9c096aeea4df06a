/* A caller's keys, sorted and without repeats, and how they compare with a dataset's. */
#pragma once

#include "client/lib/dataset/dataset.h"

struct keyset_entry {
    struct key key; /* First, for key_order(). A string is followed by its NUL. */
    size_t place;   /* Where the caller first listed it. */
};

/* All zeros is empty. Destroy it even if making it fails. */
struct keyset {
    uint32_t kind;
    size_t count;
    struct keyset_entry *entries;
    struct buffer list;
};

int keyset_init(struct keyset *set, const latentd_keys *keys, struct error *err);
void keyset_destroy(struct keyset *set);

/* Finds `keys[index]`, or fails with CODE_NOT_FOUND and no message. */
int keyset_find(const struct keyset *set, const latentd_keys *keys, size_t index,
                const struct keyset_entry **entry);

/* The view of these keys, which must all be there. */
int keyset_select(const struct keyset *set, latentd_dataset *dataset, latentd_dataset **view,
                  struct error *err);
/* The dataset's other keys, to free(). */
int keyset_others(const struct keyset *set, latentd_dataset *dataset, latentd_keys **others,
                  struct error *err);
