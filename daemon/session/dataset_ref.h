/* The version, view or join of a dataset that a request refers to, and its description on the wire.
 */
#pragma once

#include "daemon/select/composite.h"
#include "daemon/session/access.h"

/* All zeros is none. Close it even if opening it fails. */
struct dataset_ref {
    struct dataset *dataset;
    Record__Version *version;
    struct composite *join; /* If it is one, whose left side `dataset` is. */
};

/* Fails unless the client may read the dataset. While it is open, a size limit drops nothing. */
int dataset_ref_open(struct dataset_ref *ref, struct session *session,
                     const Wire__DatasetRef *reference, struct error *err);
/* The same, by name and digest. `id` may be empty. */
int dataset_ref_find(struct dataset_ref *ref, struct session *session, ProtobufCBinaryData name,
                     ProtobufCBinaryData id, ProtobufCBinaryData digest, struct error *err);
const struct schema *dataset_ref_schema(const struct dataset_ref *ref);
/* Release it before the reference is closed. */
int dataset_ref_snapshot(const struct dataset_ref *ref, struct snapshot **out, struct error *err);
/* Hands over all but the version. */
int dataset_ref_take_part(struct dataset_ref *ref, struct part *part, struct error *err);
/* The dataset is then the caller's to release. */
struct dataset *dataset_ref_hand_over(struct dataset_ref *ref);
void dataset_ref_close(struct dataset_ref *ref);

/* What one client's join is known by in memory. */
struct hash dataset_ref_join_alias(const struct session *session, const struct dataset *left,
                                   struct hash digest);
/* May take over what the references hold. */
int dataset_ref_acquire_join(struct session *session, struct dataset_ref refs[2],
                             const Record__Join *record, struct composite **out, struct error *err);

/* Fails if `id` is set and is that of an earlier dataset with this name. */
int dataset_ref_check_id(const struct dataset *dataset, ProtobufCBinaryData id, struct error *err);

/* It borrows from the view. */
struct description {
    Wire__Dataset message;
    struct hash digest;
    Wire__Field fields[MAX_FIELDS], *pointers[MAX_FIELDS];
};

void describe_samples(const struct schema *schema, const Record__Version *version,
                      struct description *description);
void dataset_ref_describe(const struct dataset_ref *ref, struct description *description);
