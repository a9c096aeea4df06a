/* Deciding what a put does. A key that a writer has accepted but not flushed is *pending*, so that
 * conflicts show at once, across writers too. Calls need the dataset's write lock, unless they say
 * not. */
#pragma once

#include "daemon/dataset/dataset.h"
#include "proto/wire.pb-c.h"

struct pending_key;

/* One entry of an accepted put. */
struct change {
    const Wire__Put__Entry *entry;
    Wire__Put__Mode mode;
    bool shared;
    bool needed;                 /* False if the dataset has it already. */
    struct pending_key *pending; /* Set by pending_keys_take(). */
    uint64_t intact_at; /* Set by pending_keys_prepare(): where an equal sample was found intact, or
                           0. */
    size_t first_extent, extent_count;
};

static inline struct key change_key(const struct change *change) {
    return (struct key){change->entry->key.data, change->entry->key.len};
}

/* True if there is a sample, and it has this stamp or the stamp is empty or all zeros. */
bool sample_is_fresh(const Record__Sample *record, ProtobufCBinaryData stamp);

/* Checks all that a put says about itself, without the lock. Gives its schema, which is to be freed
 * even on failure. `known` has the encodings whose calibrations it leaves out. */
int put_check(const Wire__Put *put, const struct schema *known, struct schema **schema,
              struct error *err);

/* Starts one change for each entry, without the lock. It reads what a `replace` may leave alone. */
int pending_keys_prepare(struct dataset *dataset, const Wire__Put *put, struct change *changes,
                         struct error *err);
/* Completes the changes, or refuses the put: also for what a size limit or the log's end forbids.
 * It passes over dropped keys. The dataset stays as it is. */
int pending_keys_decide(struct dataset *dataset, const void *writer, const Wire__Put *put,
                        struct change *changes, struct error *err);
int pending_keys_take(struct dataset *dataset, const void *writer, struct change *change,
                      struct error *err);
void pending_keys_drop(struct dataset *dataset, struct change *change);
bool pending_keys_has(struct dataset *dataset, struct key key);
