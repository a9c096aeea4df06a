/* The keys that fills have left out. */
#pragma once

#include "client/lib/core/client.h"

typedef int omission_visitor(const Wire__Omissions__Entry *entry, void *context, struct error *err);

int omissions_visit(latentd_client *client, const char *name, omission_visitor *visit,
                    void *context, struct error *err);
