/* A folder of datasets, held by one daemon. Every call may wait for the disk, from any thread. */
#pragma once

#include "daemon/catalog/dataset_open.h"
#include "daemon/catalog/summary.h"

struct store;

/* Makes the store if need be, and locks it. Fails with CODE_BUSY if another daemon has it. Starts
 * no thread, so the process may still fork. */
int store_open(const char *path, struct store **out, struct error *err);
/* Every dataset must have been released. */
void store_close(struct store *store);

const char *store_path(const struct store *store);
int store_folder(const struct store *store);

/* Opens a dataset, or makes it if `spec` is not NULL. */
int store_acquire(struct store *store, const void *name, size_t name_size,
                  const struct dataset_spec *spec, struct dataset **out, struct error *err);
/* The same for a name that is checked. Sets `*made` if this call made it. */
int store_obtain(struct store *store, const char *name, const struct dataset_spec *spec,
                 struct dataset **out, bool *made, struct error *err);
/* For listings: one that is being made or removed is not found, instead of waited for. */
int store_peek(struct store *store, const char *name, struct summary *summary, struct error *err);
void store_release(struct dataset *dataset);
/* False once it has been removed or replaced. */
bool store_lists(const struct dataset *dataset);

/* Fails with CODE_BUSY if the dataset stays in use, unless `force` is set: it then loses its name
 * at once, and its files when it is released. If `id` is not NULL, the dataset must have been
 * opened just now, and must still be that one. */
int store_delete(struct store *store, const char *name, const uint8_t *id, bool force,
                 struct error *err);

/* Fails with CODE_BUSY if the dataset stays in use. `id` is as above, and not NULL. */
int store_rename(struct store *store, const char *name, const uint8_t *id, const char *new_name,
                 struct error *err);

/* A hidden dataset to fill, which a crash leaves nothing of. The next three each close it, even on
 * failure: by deleting it, by giving it a name that is free, or by putting it in the place of
 * another, which stays open and on disk for as long as anything refers to it. */
int store_begin(struct store *store, const struct dataset_spec *spec, struct dataset **out,
                struct error *err);
void store_abandon(struct dataset *hidden);
int store_publish(struct dataset *hidden, const void *name, size_t name_size, struct error *err);
int store_replace(struct dataset *old, struct dataset *hidden, struct error *err);
int store_check_free(struct store *store, const void *name, size_t name_size, struct error *err);

struct dataset_name {
    char text[MAX_DATASET_NAME + 1];
};

int store_take_name(struct dataset_name *name, const void *bytes, size_t size, struct error *err);

/* Fills an empty buffer with sorted `struct dataset_name`s. */
int store_list(struct store *store, struct buffer *names, struct error *err);
