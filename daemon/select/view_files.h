/* Views that the dataset's index does not keep: those of users who may only read it, and those
 * that its quota has no room for. They are files in the store's views/UID/, and count against no
 * dataset. Each user keeps the VIEW_FILES_BYTES that they used last. */
#pragma once

#include "daemon/dataset/dataset.h"

#define VIEW_FILES_BYTES (256 * MIB)

int view_files_put(struct dataset *dataset, uint32_t uid, const Record__Version *view,
                   struct error *err);
/* Of any user. `*view` is NULL if there is none, or if its version is gone. */
int view_files_get(struct dataset *dataset, struct hash digest, Record__Version **view,
                   struct error *err);
