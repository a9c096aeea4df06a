/* Views: some of a version's samples, with the totals and digest of a dataset that has no others.
 * Each is kept under its digest, so saved states find them again. Free the records with
 * record_free(). */
#pragma once

#include "daemon/dataset/policy.h"

/* Picks from a version or a view, by a bit for each of its samples. Gives the view's digest. */
int views_make(struct dataset *dataset, const Record__Version *from, ProtobufCBinaryData picked,
               const struct identity *maker, struct hash *digest, struct error *err);
/* `*view` is NULL if there is none. */
int views_find(struct dataset *dataset, struct hash digest, Record__Version **view,
               struct error *err);
