/* The fields that a stream serves, after its `fields`, `combine`, `dtype` and options by field. */
#pragma once

#include "daemon/snapshot/snapshot.h"
#include "proto/convert.h"

/* One stored field. The members of a combination follow each other, and make one tensor. */
struct pick {
    size_t field;
    struct cast cast;
    uint32_t place, members;       /* In its combination. Both are 0 if it is served alone. */
    char name[MAX_FIELD_NAME + 1]; /* Of the tensor. */
};

/* All zeros is none. */
struct picks {
    const struct schema *schema;
    struct pick *list;
    size_t count;
};

/* free() the list, even on failure. */
int picks_init(struct picks *picks, const Wire__OpenStream *request, const struct schema *schema,
               struct error *err);

struct field_list {
    size_t count;
    size_t fields[MAX_FIELDS];
};

/* The fields that an option means by a name. That of a combination, or of one of its members, means
 * all of those. */
int picks_find(const struct picks *picks, ProtobufCBinaryData name, struct field_list *found,
               struct error *err);

/* Fails unless a member has the shape of its combination's first, in one sample. */
int pick_check_member(const struct pick *pick, const struct snapshot *snapshot, uint64_t sample,
                      struct error *err);

/* NULL if the request has none of this name. */
const Wire__OpenStream__Combination *request_combination(const Wire__OpenStream *request,
                                                         ProtobufCBinaryData name);

/* How many of its rows stand side by side in a row of its tensor. */
static inline uint64_t pick_width(const struct pick *pick) {
    return pick->members ? pick->members : 1;
}
