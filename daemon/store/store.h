/* A folder of datasets, held by one daemon. Every call may wait for the disk, from any thread. */
#pragma once

#include "daemon/store/dataset.h"

struct store;

/* Makes the store if need be, and locks it. Fails with CODE_BUSY if another daemon has it. Starts
 * no thread, so the process may still fork. */
int store_open(const char *path, struct store **out, struct error *err);
/* Every dataset must have been released. */
void store_close(struct store *store);

const char *store_path(const struct store *store);
int store_folder(const struct store *store);

/* Opens a dataset, or makes it if `birth` is not NULL. */
int store_acquire(struct store *store, const void *name, size_t name_size,
                  const struct birth *birth, struct dataset **out, struct error *err);
void store_release(struct dataset *dataset);

/* Fails with CODE_BUSY if the dataset stays in use. */
int store_remove(struct store *store, const void *name, size_t name_size, struct error *err);

/* A hidden dataset to fill, which a crash leaves nothing of. The next three each close it, even on
 * failure: by deleting it, by giving it a name that is free, or by putting it in the place of
 * another, which stays open and on disk for as long as anything refers to it. */
int store_begin(struct store *store, const struct birth *birth, struct dataset **out,
                struct error *err);
void store_abandon(struct dataset *hidden);
int store_publish(struct dataset *hidden, const void *name, size_t name_size, struct error *err);
int store_replace(struct dataset *old, struct dataset *hidden, struct error *err);
int store_check_free(struct store *store, const void *name, size_t name_size, struct error *err);

struct dataset_name {
    char text[MAX_DATASET_NAME + 1];
};

/* Fills an empty buffer with sorted `struct dataset_name`s. */
int store_list(struct store *store, struct buffer *names, struct error *err);
