/* Views that the dataset's index does not keep: those of users who may only read it, and those
 * that its quota has no room for. They are files in the store's views/UID/, and count against no
 * dataset. So are all joins. Each user keeps the VIEW_FILES_BYTES that they used last. */
#pragma once

#include "daemon/dataset/dataset.h"

#define VIEW_FILES_BYTES (256 * MIB)

int view_files_put(struct dataset *dataset, uint32_t uid, const Record__Version *view,
                   struct error *err);
/* A join is filed under its left side's dataset. It names other datasets, so only its own user's
 * is ever read. `*join` is NULL if there is none. */
int view_files_put_join(struct dataset *dataset, uint32_t uid, struct hash digest,
                        const Record__Join *join, struct error *err);
int view_files_get_join(struct dataset *dataset, uint32_t uid, struct hash digest,
                        Record__Join **join, struct error *err);

/* Of any user. `*view` is NULL if there is none, or if its version is gone. */
int view_files_get(struct dataset *dataset, struct hash digest, Record__Version **view,
                   struct error *err);
