/* How the samples of a batch become one tensor, for each field. */
#pragma once

#include "daemon/stream/picks.h"

#define MAX_TOKEN_BYTES (64 * KIB)
#define MAX_PAD_MULTIPLE ((uint32_t)1 << 20)

enum joining {
    JOIN_STACK,       /* [samples, ...], of equal shapes. */
    JOIN_PAD,         /* [samples, longest, ...] */
    JOIN_CONCATENATE, /* [rows, ...] */
};

/* What holds for all fields. The last two joinings make *sequences*, which it pads and cuts. */
struct shaping {
    const struct snapshot *snapshot;
    uint32_t context_rank, context_size;
    uint32_t patch[3]; /* These two are for the fields that are given none of their own. */
    uint64_t pad_multiple;
    bool has_own_patches; /* Some field is. */
};

struct collation {
    size_t field;
    struct cast cast;
    enum joining joining;
    bool patched, is_drawn;
    uint32_t patch[3];
    uint64_t pad_multiple;          /* As it was asked for. */
    uint64_t multiple;              /* With what the context axis needs. */
    bool any_length;                /* Samples of different lengths may share a batch. */
    _Alignas(8) uint8_t padding[8]; /* One element. */
};

/* A sample's field after any patching. */
struct shape {
    uint32_t rank;
    uint64_t dims[MAX_AXES];
};

/* `mock` gives the patch if the request does not, and may be NULL. */
int shaping_init(struct shaping *shaping, const struct snapshot *snapshot,
                 const Wire__OpenStream__Shaping *request, const Wire__Mock *mock,
                 struct error *err);

/* Fills a collation for each of the schema's fields. */
int collations_init(struct collation *collations, struct shaping *shaping,
                    const struct picks *picks, const Wire__OpenStream *request, struct error *err);

/* Must pass before the calls below are made for a sample. */
int collation_check(const struct collation *collation, const struct shaping *shaping,
                    uint64_t sample, struct error *err);
struct shape collation_shape(const struct collation *collation, const struct shaping *shaping,
                             uint64_t sample);
/* Its rows, or its tokens if it is patched. */
uint64_t collation_length(const struct collation *collation, const struct shaping *shaping,
                          uint64_t sample);
/* The stored dims that must be equal for two samples to share a batch. */
const uint64_t *collation_fixed_dims(const struct collation *collation,
                                     const struct shaping *shaping, uint64_t sample, size_t *count);

/* Of the axes from `first` on. */
uint64_t shape_elements(const struct shape *shape, uint32_t first);
