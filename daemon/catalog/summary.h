/* What a listing says of a dataset. Nothing changes one that is closed, so the store keeps its
 * summary and lists any number of them without opening their indexes again. */
#pragma once

#include "daemon/dataset/policy.h"
#include "daemon/remote/remote.h"

/* All zeros before the first commit. */
struct version_summary {
    uint64_t number, samples, rows, bytes;
    struct hash digest;
    int64_t committed_at;
};

struct summary {
    char name[MAX_DATASET_NAME + 1]; /* First, so that a name finds its summary. */
    uint32_t owner;
    bool is_mock;
    unsigned writers, streams;
    uint64_t disk_bytes, uncommitted;
    struct version_summary newest;
    struct remote_report remote;
    struct rules rules; /* Last, so that a kept summary ends after its grants. */
};

struct version_summary version_summary_of(const Record__Version *version);
int summary_make(struct dataset *dataset, struct summary *summary, struct error *err);

/* A set of summaries, which starts as NULL. The caller does the locking. */

/* The name must have none yet. Does nothing when out of memory. */
void summaries_keep(void **summaries, const struct summary *summary);
bool summaries_find(void *const *summaries, const char *name, struct summary *summary);
void summaries_drop(void **summaries, const char *name);
void summaries_free(void **summaries);
