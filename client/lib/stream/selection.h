/* Tells a saved state of older data from one of another selection, such as the training split's in
 * the validation loader. A state has only digests, so the keys come from the daemon. */
#pragma once

#include "client/lib/stream/stream.h"

/* From the state's data to the stream's own, over all its datasets. */
struct key_changes {
    uint64_t added, removed;
};

/* `saved` was opened on the state's data. Another selection is CODE_CONFLICT. */
int selection_check(const latentd_stream *stream, const struct session *saved,
                    struct key_changes *changes, struct error *err);
