/* Derived tables: flat files that are computed from a dataset, mapped, and kept for the next
 * reader. They are a cache. One that is missing or fails its checksum is built again, only the most
 * recently used are kept, and where the disk has no room those up to 1 GiB live in memory. */
#pragma once

#include "daemon/base/files.h"
#include "proto/hash.h"

struct table_folder {
    int folder; /* -1 keeps them all in memory. */
    uint64_t seed;
    const char *name;             /* Of their dataset. */
    _Atomic uint64_t quota_bytes; /* For all that the folder holds; 0 for none. */
};

bool table_folder_has_room(const struct table_folder *tables, uint64_t bytes);

/* All zeros is a closed table. */
struct table {
    void *data;
    size_t size;
    int fd; /* Only while building. */
    bool building, in_memory;
};

/* Starts a table of zeros, to be filled through `data`. Resizing moves it. */
int table_create(struct table *table, const struct table_folder *tables, size_t size,
                 struct error *err);
int table_resize(struct table *table, size_t size, struct error *err);

typedef int table_builder(void *context, struct error *err);

/* Opens the table, or has `build` create and fill it; it may move afterwards. `recipe` must be a
 * hash of everything that the content depends on, its layout included. Close it even on failure. */
int table_open_or_build(struct table *table, const struct table_folder *tables, struct hash recipe,
                        table_builder *build, void *context, struct error *err);
/* The same as a task, which `what` describes, so that all who ask together get one build. */
int table_obtain(struct table *table, const struct table_folder *tables, struct hash recipe,
                 const char *what, table_builder *build, void *context, struct error *err);

void table_close(struct table *table);
/* Deletes all but the `kept` that were used last. Those that are open stay valid. */
void tables_trim(int folder, unsigned kept);
