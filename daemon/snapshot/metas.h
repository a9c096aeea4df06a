/* A derived table of each sample's meta, for the streams whose batches carry it. */
#pragma once

#include "daemon/snapshot/snapshot.h"

/* All zeros gives no sample any meta. Close it with table_close(). */
struct metas {
    struct table table; /* Where each sample's text starts, and the last one ends; then the text. */
};

int metas_open(struct metas *metas, const struct snapshot *snapshot, struct error *err);

static inline struct key metas_text(const struct metas *metas, uint64_t sample) {
    const uint64_t *starts = metas->table.data;
    if (!starts)
        return (struct key){(const uint8_t *)"", 0};
    return (struct key){(const uint8_t *)starts + starts[sample],
                        starts[sample + 1] - starts[sample]};
}
