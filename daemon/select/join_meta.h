/* What a joined sample has from its sides' records. Its meta has the members of both sides'
 * objects, and the left's where they clash or where one is no object. */
#pragma once

#include "daemon/select/join_state.h"

sample_scan join_scan_metas;

/* Appends one sample's meta. */
int join_read_meta(const struct join *join, uint64_t sample, struct buffer *meta,
                   struct error *err);
/* Of an encoded field. They are zeros if they are not known. */
int join_read_losses(const struct join *join, size_t field, uint64_t sample, double losses[2],
                     struct error *err);
