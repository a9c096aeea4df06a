/* Versions. Flushed samples enter the index under the number of the draft, which is one above the
 * newest version, and keep the draft's totals current. A commit only files the draft as a version,
 * so it costs the same on a dataset of any size. Free the records with record_free(). */
#pragma once

#include "daemon/dataset/dataset.h"

int versions_get_draft(struct txn *txn, Record__Version **draft, struct error *err);
int versions_put_draft(struct txn *txn, const Record__Version *draft, struct error *err);
/* Publishes the draft, unless it equals the newest version. Gives the newest version's number. */
int versions_commit(struct txn *txn, uint64_t *number, struct error *err);

/* The same, and forgets the version before. */
int versions_commit_alone(struct txn *txn, uint64_t *number, struct error *err);
/* 1 before the first commit. */
int versions_oldest(struct txn *txn, uint64_t *number, struct error *err);

/* The newest version with `digest` if that is not NULL, else version `number`, else the newest. */
int versions_find(struct dataset *dataset, uint64_t number, const struct hash *digest,
                  Record__Version **version, struct error *err);

/* Calls `visit` with the draft, then with each version from the newest back, until it returns
 * anything but CODE_OK. CODE_END stops without an error. */
typedef int version_visitor(const Record__Version *version, void *context, struct error *err);
int versions_each(struct dataset *dataset, version_visitor *visit, void *context,
                  struct error *err);

/* 0 in a version from before the first sample. */
static inline uint64_t version_field_bytes(const Record__Version *version, size_t field) {
    return field < version->n_bytes ? version->bytes[field] : 0;
}

uint64_t version_bytes(const Record__Version *version);

struct widest {
    uint64_t rows;      /* What the dataset calls its number of rows. */
    uint64_t row_bytes; /* At least 1. */
};

/* The field with the most bytes per row on average; the first by name among equals. */
struct widest version_widest(const Record__Version *version);
