/* The snapshots of a dataset's versions and views. A dataset keeps the one that was used last. */
#pragma once

#include "daemon/snapshot/snapshot.h"

/* The dataset must outlive it. */
int stored_snapshot(struct dataset *dataset, const Record__Version *version, struct snapshot **out,
                    struct error *err);
