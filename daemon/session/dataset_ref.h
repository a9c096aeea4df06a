/* The version or view of a dataset that a request refers to, and its description on the wire. */
#pragma once

#include "daemon/session/access.h"

/* All zeros is none. Close a view even if opening it fails. */
struct view {
    struct dataset *dataset;
    Record__Version *version;
};

/* Fails unless the client may read the dataset. While it is open, a size limit drops nothing. */
int view_open(struct view *view, struct session *session, const Wire__DatasetRef *reference,
              struct error *err);
/* The dataset is then the caller's to release. */
struct dataset *view_hand_over(struct view *view);
void view_close(struct view *view);

/* Fails if `id` is set and is that of an earlier dataset with this name. */
int view_check_id(const struct dataset *dataset, ProtobufCBinaryData id, struct error *err);

/* It borrows from the view. */
struct description {
    Wire__Dataset message;
    struct hash digest;
    Wire__Field fields[MAX_FIELDS], *pointers[MAX_FIELDS];
};

void describe_samples(const struct schema *schema, const Record__Version *version,
                      struct description *description);
void view_describe(const struct view *view, struct description *description);
