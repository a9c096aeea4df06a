/* Streams of whole samples, in buckets or in packs. open.c checks a request, and has it planned by
 * buckets.c or packs.c; slot.c lays out a slot; batch.c copies the fields into it, and labels.c
 * writes all that describes them. read_ahead.c reads ahead, remote.c adds what remote data needs,
 * and draws.c what joins and mixtures do. */
#pragma once

#include "daemon/plan/reads.h"
#include "daemon/snapshot/metas.h"
#include "daemon/snapshot/subset.h"
#include "daemon/stream/batch_source.h"
#include "daemon/stream/field_reader.h"
#include "daemon/stream/samples/collate.h"
#include "daemon/stream/samples/plan_cache.h"

#define LAYOUTS (WIRE__STREAM__ROLE__GRID_SIZES - WIRE__STREAM__ROLE__LENGTHS + 1)
#define LAYOUT(name) (WIRE__STREAM__ROLE__##name - WIRE__STREAM__ROLE__LENGTHS)
#define SKIPPED_LISTED 1000

/* Where a tensor and its shape lie in a slot, and the elements that it has room for. */
struct spot {
    uint64_t offset, shape_offset, room;
};

struct served {
    const struct pick *pick;
    struct collation collation;
    struct spot spot;
    /* Sequences that always have equal lengths share the first one's layouts. */
    bool writes_layouts;
    struct spot layouts[LAYOUTS];
    uint64_t stored_bytes, cache_cost;
};

struct step_totals {
    uint64_t step; /* Plus 1; 0 for none. */
    int64_t tokens;
    double mask_sum;
};

struct held_batch;

struct lookahead {
    pthread_mutex_t lock; /* Between the parts. */
    uint64_t window_bytes;
    uint64_t steps;            /* How far it looks. */
    uint32_t block;            /* Samples in a block of local data; 1 if they have none. */
    uint64_t largest_in_block; /* In bytes of a field. Larger samples are read alone. */
    uint64_t most_held;        /* Samples in the reads of remote data. */
    uint64_t epoch;
    uint64_t part_steps[SOURCE_MAX_PARTS]; /* The next that each part fills. */
    /* In step order. Those before `current` are filled, and kept until the others reach far enough
     * to hold every cached block that is needed again. */
    struct held_batch *oldest, *current, *newest;
};

struct epoch_reads {
    bool planned;
    uint64_t epoch;
    struct reads reads;
};

/* All zeros for local data, and for remote samples that are each worth a request. */
struct fetching {
    uint32_t *starts;
    struct blocks blocks;
    struct reading reading;       /* All zeros if the stream reads no fields. */
    struct epoch_reads epochs[2]; /* The even one and the odd one of two that are in use. */
    struct receipt receipt;
};

/* Arrays with an entry for each eligible sample, or NULL where there is no need. */
struct draws {
    uint32_t *servings;    /* How often this epoch has served its sample before. */
    uint32_t *variants[2]; /* In the even one and the odd one of two epochs that are in use. */
    uint32_t *seen;        /* Scratch, for each sample of the snapshot. */
    uint64_t seed;
    struct receipt receipt;
};

struct samples {
    struct batch_source source;

    struct snapshot *snapshot;
    struct metas metas;
    struct shaping shaping;
    uint32_t data_rank, data_size;
    struct picks picks;
    struct served *fields; /* One for each pick. */

    /* The plan numbers the eligible samples from 0. `ids` is NULL if they are all samples, in key
     * order. */
    uint32_t *ids, count;
    struct receipt ids_receipt;
    struct hash keys_hash, shapes_hash, ids_hash;
    struct cached_plan *cached_plan;
    const struct schedule *schedule;      /* Of the epoch that was entered last. */
    const struct schedule *next_schedule; /* NULL unless it reads ahead into that epoch. */
    uint64_t widest_bytes;                /* In an average sample. */
    struct lookahead ahead;
    struct fetching fetching;
    uint32_t most;     /* Samples in a batch. */
    uint32_t per_rank; /* Packs in a step; 1 for buckets. */
    struct spot sample_ids, keys, metas_spot, global_tokens, global_mask_sum, servings_spot;
    struct draws draws;

    uint32_t *examples; /* For buckets: each one's first sample. */
    uint64_t *batches;  /* Each one's global batch, if they differ. */

    struct collation by;   /* For packs, to the end. */
    struct buffer skipped; /* The first few, as uint64_t. */
    struct table mask_sums;
    struct step_totals totals; /* Only part 0 uses it. */
};

/* It takes a reference to the snapshot. Free it through its source. */
int samples_open(struct snapshot *snapshot, const Wire__OpenStream *request, struct budget *budget,
                 unsigned threads, struct samples **out, struct error *err);

/* Sorts the samples into buckets, and stops there. */
int samples_open_buckets(struct snapshot *snapshot, const Wire__OpenStream *request,
                         struct budget *budget, struct samples **out, uint32_t *count,
                         struct error *err);

/* A bucket's shape of the `index`-th served field, with FREE_AXIS where its samples may differ. */
#define FREE_AXIS UINT64_MAX
struct shape samples_bucket_shape(const struct samples *samples, uint32_t bucket, size_t index);

static inline uint64_t samples_id(const struct samples *samples, uint32_t eligible) {
    return samples->ids ? samples->ids[eligible] : eligible;
}

/* ---- For this module's own files ------------------------------------------------------------- */

static inline uint64_t samples_stored_size(const struct samples *samples, size_t field,
                                           uint64_t sample) {
    const struct piece *pieces;
    uint64_t count = column_pieces(&samples->snapshot->columns[field], sample, &pieces);
    return count ? pieces[count - 1].start + pieces[count - 1].extent.length : 0;
}

/* Each fills a number for each eligible sample and the settings but for the sequence. The second
 * may leave samples out. */
int samples_bucket(struct samples *samples, const Wire__OpenStream *request, uint32_t *numbers,
                   struct plan_settings *settings, struct error *err);
int samples_measure(struct samples *samples, const Wire__OpenStream *request,
                    const struct collation *collations, uint32_t *numbers,
                    struct plan_settings *settings, struct error *err);
/* Sets the batch of the buckets that the first of those has found. */
int samples_size_batches(struct samples *samples, const Wire__OpenStream *request,
                         struct plan_settings *settings, struct error *err);
/* Each completes `source` from the cached plan. */
int samples_count_batches(struct samples *samples, uint64_t max_steps, struct error *err);
void samples_count_packs(struct samples *samples);

int samples_lay_out(struct samples *samples, struct error *err);

/* This rank's samples at one step: `count` of `group`, from `first` on and round again. */
struct members {
    const uint32_t *group;
    uint32_t size, first, count;
    uint32_t valid, global_valid;
    const uint32_t *variants; /* As in struct draws. */
};

struct members samples_members(const struct samples *samples, const struct schedule *schedule,
                               uint64_t step);

/* Among the eligible samples. */
static inline uint32_t member_number(const struct members *members, uint32_t index) {
    uint64_t place = (uint64_t)members->first + index;
    return members->group[place < members->size ? place : place % members->size];
}

static inline uint64_t member_id(const struct samples *samples, const struct members *members,
                                 uint32_t index) {
    return samples_id(samples, member_number(members, index));
}

/* The sample, or the variant of it, that has a field of an eligible sample at this step. */
static inline uint64_t drawn_id(const struct samples *samples, const struct members *members,
                                const struct collation *collation, uint32_t eligible) {
    return collation->is_drawn ? members->variants[eligible] : samples_id(samples, eligible);
}

static inline uint64_t member_field_id(const struct samples *samples, const struct members *members,
                                       const struct collation *collation, uint32_t index) {
    return drawn_id(samples, members, collation, member_number(members, index));
}

int samples_prepare_draws(struct samples *samples, uint64_t seed, struct budget *budget,
                          struct error *err);
/* For `schedule`, which is that of `epoch`, and for `next_schedule`. */
void samples_draw(struct samples *samples, uint64_t epoch);
void draws_destroy(struct draws *draws);
/* Fails unless every variant of a sample could share its batch. */
int samples_check_drawn(const struct samples *samples, const struct collation *collation,
                        struct error *err);

/* A sequence field of a batch. */
struct sequences {
    uint64_t common; /* The length that all are padded to, if they are not concatenated. */
    uint64_t rows;   /* That this rank gets of them all. */
};

static inline uint64_t sequences_padded(const struct collation *collation,
                                        const struct sequences *sequences, uint64_t length) {
    return collation->joining == JOIN_PAD ? sequences->common
                                          : round_up(length, collation->multiple);
}

struct sequences samples_sequences(const struct samples *samples, const struct collation *collation,
                                   const struct members *members);
void samples_write_labels(struct samples *samples, const struct members *members, uint64_t step,
                          uint8_t *slot);
int samples_make_batch(struct batch_source *source, const struct assignment *assignment,
                       struct error *err);

/* These are for remote data. The first puts `ids` in storage order. */
int samples_sort_as_stored(struct samples *samples, const struct subset *subset, struct error *err);
int samples_cut_blocks(struct samples *samples, uint64_t window_bytes, struct budget *budget,
                       struct error *err);
struct reading samples_reading(const struct samples *samples);
/* For `schedule`, which is that of `epoch`, and for `next_schedule`. */
int samples_plan_reads(struct samples *samples, uint64_t epoch, struct error *err);
void fetching_destroy(struct fetching *fetching);

/* Call with the schedule of epoch 0. */
int samples_set_window_spec(struct samples *samples, uint64_t window_bytes, struct error *err);
/* Call while no part runs, with the step that they will start at. */
void samples_look_from(struct samples *samples, uint64_t epoch, uint64_t step);

/* Gives the step's cached blocks once they are ready, as cache_client_await() does. */
int samples_hold(struct samples *samples, unsigned part, uint64_t step,
                 const struct held_batch **out, struct error *err);
/* The part has filled its step, from cached blocks or not. */
void samples_pass(struct samples *samples, unsigned part, uint64_t step);

/* Points a reader at the cached blocks of the `index`-th served field of a batch's `member`. */
void held_batch_point(const struct held_batch *batch, const struct samples *samples,
                      uint32_t member, size_t index, struct field_reader *reader);
