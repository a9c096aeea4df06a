/* A made-up location with fields "id" and "x", and a fetcher that makes up its objects. */
#pragma once

#include "latentd.h"

/* Attaches it as `name`, with a local cache. Its second version replaces and removes samples. */
latentd_status location_attach(latentd_client *client, const char *name, latentd_error *err);

/* Answers on a copy of a fetcher's socket, from a thread that ends when the daemon hangs up. */
latentd_status location_serve(int socket, latentd_error *err);
