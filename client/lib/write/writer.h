/* What a fill needs of its writer. */
#pragma once

#include "client/lib/core/client.h"
#include "proto/hash.h"

latentd_client *writer_client(const latentd_writer *writer);
const char *writer_name(const latentd_writer *writer);

/* With `stamps`, one for each sample, the put is shared: see wire.proto. `samples` is our copy. */
int writer_put(latentd_writer *writer, const latentd_samples *samples, const struct hash *stamps,
               struct error *err);
int writer_remove(latentd_writer *writer, const latentd_keys *keys, bool shared, struct error *err);
int writer_note_omissions(latentd_writer *writer, Wire__Omissions *request, struct error *err);
int writer_lease(latentd_writer *writer, Wire__Lease *request, Wire__Reply **reply,
                 struct error *err);
