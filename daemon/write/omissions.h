/* The keys that fills have left out, because they failed or on purpose, each with the stamp that it
 * had then. They belong to no version. */
#pragma once

#include "daemon/dataset/dataset.h"
#include "proto/wire.pb-c.h"

int omissions_note(struct dataset *dataset, const Wire__Omissions *request, struct error *err);

/* `*record` is NULL if there is none. */
int omissions_get(struct txn *txn, uint32_t key_kind, struct key key, Record__Omission **record,
                  struct error *err);

/* Visits them in the order of their places, from `first` on. CODE_END stops without an error. */
typedef int omission_visitor(struct hash place, const Record__Omission *record, void *context,
                             struct error *err);
int omissions_each(struct dataset *dataset, struct hash first, omission_visitor *visit,
                   void *context, struct error *err);

/* Whether an entry of TABLE_INFO is one. */
bool omissions_own(struct key name);
