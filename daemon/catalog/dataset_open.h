/* Making a dataset's index, and opening and closing it. Only the store does that. */
#pragma once

#include "daemon/dataset/dataset.h"

/* What a dataset is made with. */
struct dataset_spec {
    const char *fingerprint;
    uint32_t creator_uid;
    const struct mock *mock;        /* NULL for an empty dataset. */
    const Record__Dataset *copy_of; /* If set, it takes this one's identity instead. */
    ProtobufCBinaryData location;   /* If set, it is attached to that, with this id. */
    const uint8_t *id;
};

/* The folder must be empty. */
int dataset_format(int folder, const struct dataset_spec *spec, struct error *err);
/* Takes over `folder`, even on failure. */
int dataset_open(int folder, const char *name, struct dataset **out, struct error *err);
void dataset_close(struct dataset *dataset);
