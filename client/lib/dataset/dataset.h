/* A dataset handle is a description. The daemon keeps nothing for it, so it survives restarts. */
#pragma once

#include "client/lib/core/client.h"
#include "proto/bounds.h"
#include "proto/hash.h"

struct latentd_dataset {
    latentd_client *client;
    Wire__Reply *reply;
    Wire__DatasetRef reference;
    Wire__Mixture *mixture; /* If set, it stands in for `reference`. */
    bool filled[MAX_MIXED]; /* For each of its datasets: it is a view that a fill gave. */
    latentd_dataset_info info;
    struct phrase digest;
    latentd_tensor fields[];
};

/* Checks a field that the daemon described. `tensor->name` is the caller's to free. */
int tensor_from_wire(latentd_tensor *tensor, const Wire__Field *field, struct error *err);

/* Makes a dataset of the reply to a request. */
int dataset_request(latentd_client *client, const char *name, const Wire__Request *request,
                    latentd_dataset **out, struct error *err);

/* Fails for a mixture, whose samples are its datasets' to give. */
int dataset_check_single(const latentd_dataset *dataset, struct error *err);
/* For reading what is there now, where a size limit keeps no older version. It borrows. */
Wire__DatasetRef dataset_current(const latentd_dataset *dataset);

uint32_t dataset_key_kind(const latentd_dataset *dataset);
/* Appends all keys, as a key list. */
int dataset_fetch_keys(latentd_dataset *dataset, struct buffer *list, struct error *err);
/* The first `count` of a key list, to free(); or NULL when out of memory. */
latentd_keys *keys_decode(uint32_t kind, size_t count, const struct buffer *list);
