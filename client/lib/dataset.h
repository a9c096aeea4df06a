/* A dataset handle is only a description: the daemon keeps nothing for it, so it survives restarts.
 */
#pragma once

#include "client/lib/client.h"
#include "proto/hash.h"

struct latentd_dataset {
    latentd_client *client;
    Wire__Reply *reply;
    Wire__DatasetRef reference;
    latentd_dataset_info info;
    struct phrase digest;
    size_t dim_count;
    latentd_tensor fields[];
};

/* Checks a field that the daemon described. `tensor->name` is the caller's to free. */
int tensor_from_wire(latentd_tensor *tensor, const Wire__Field *field, struct error *err);
