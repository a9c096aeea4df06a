/* Streams of shuffled rows. open.c checks a request and plans it; batch.c serves it, from the maps
 * or from the cached blocks that read_ahead.c holds. */
#pragma once

#include "daemon/base/budget.h"
#include "daemon/plan/read_ahead.h"
#include "daemon/snapshot/eligible.h"
#include "daemon/stream/batch_source.h"
#include "daemon/stream/picks.h"

struct row_field {
    size_t field;
    struct cast cast;
    const uint64_t *row_dims;               /* The field's rank less one. */
    uint64_t elements, in_bytes, out_bytes; /* Of a row. */
    uint64_t offset, stride;                /* Of its first row in a slot, and on to the next. */
    uint64_t combined_dims[MAX_AXES];       /* In place of `row_dims`, for a combination. */
    uint64_t stored_bytes;
};

/* A block of a lane's window. `runs` is 0 until its bytes have been admitted. */
struct block {
    uint64_t row;
    uint64_t run : 44;
    uint64_t runs : 20;
};

/* A cached block's number is its first eligible row. Its piece is its number of rows, unless it is
 * whole. */
enum { WHOLE_BLOCK, ONE_ROW };

/* A window's cached blocks: one for each of its blocks and fields. */
struct held_window {
    struct held_window *next;
    struct epoch epoch;
    struct window window;
    uint64_t count, held, ready; /* The first `held` are set, and the first `ready` are loaded. */
    struct cached_block *blocks[];
};

struct lane {
    unsigned number;
    uint64_t first_slot, slots; /* Those that are this rank's. */
    struct epoch epoch;
    struct window window; /* No steps at first. */
    struct block *blocks;
    uint64_t block_count;
    bool from_cache;
    bool unverified; /* Its window has wide rows that are verified as they are copied. */

    struct held_window *held, *last;
    uint64_t lead, lead_lanes; /* Steps by which the next window is read ahead, with these lanes. */
    struct cached_block **loose; /* For each slot and field, where the held window has none. */
    uint64_t loose_count, loose_epoch, loose_step;
};

struct rows {
    struct batch_source source;

    struct snapshot *snapshot;
    struct eligible eligible;
    struct order order;
    uint64_t first_row, first_id, first_block; /* As in its span. */
    bool clips; /* Of a block that two windows share, each reads its own rows: they are costly. */
    uint64_t layout_hash; /* If its rows are sorted as they are stored. */
    bool one_window;      /* It is a span, so it reads nothing ahead. */
    uint64_t widest_bytes, block_bytes, min_steps_ahead;
    uint32_t data_rank, data_size;
    struct hash keys_hash, ignore_hash;

    struct picks picks;
    struct row_field *fields; /* One for each pick. */
    size_t field_count;
    uint64_t ids_offset, positions_offset;

    /* The lanes that this rank's slots touch. */
    struct lane *lanes;
    unsigned lane_count;
    struct receipt receipt;
};

#define MOST_BLOCK_ROWS (((uint64_t)1 << 20) - 1) /* What a struct block can count. */

static inline uint64_t rows_in_block(uint64_t block_bytes, uint64_t row_bytes) {
    return min_u64(max_u64(block_bytes / row_bytes, 1), MOST_BLOCK_ROWS);
}

/* It takes a reference to the snapshot. Free it through its source. */
int rows_open(struct snapshot *snapshot, Wire__OpenStream *request, struct budget *budget,
              unsigned threads, struct rows **out, struct error *err);

/* The first half of that: it finds the fields and the eligible rows. */
int rows_select(struct snapshot *snapshot, Wire__OpenStream *request, struct rows **out,
                struct error *err);

/* Some consecutive eligible rows, to be shuffled as one window. */
struct rows_span {
    uint64_t first, count;
    uint64_t row_bytes;   /* In place of the version's widest. */
    uint64_t first_id;    /* What the first sample is called in batches. */
    uint64_t first_block; /* Its cached blocks are numbered from here. */
    uint64_t seed;
};

/* The second half, for a span. It is served in slots for a full batch. */
int rows_plan_span(struct rows *rows, const Wire__OpenStream *request, const struct rows_span *span,
                   struct budget *budget, unsigned threads, struct error *err);

/* Replaces a remote snapshot's eligible rows by `count` from `first` on, as they are stored. */
int rows_sort_as_stored(struct rows *rows, uint64_t first, uint64_t count, uint64_t widest_bytes,
                        struct error *err);

/* True if a request's rows are served in that order. */
static inline bool rows_go_as_stored(const struct rows *rows, const Wire__OpenStream *request) {
    return request->shuffle && rows->snapshot->origin.blocks->read_bytes;
}

/* Reads the eligible rows [first, end) of the `index`-th served field. */
int rows_load(const struct rows *rows, size_t index, uint64_t first, uint64_t end,
              struct block_load *load, struct error *err);

/* What a window of `order` needs of the `index`-th served field. */
struct window_need rows_window_need(const struct rows *rows, const struct order *order,
                                    size_t index);

/* ---- For this module's own files ------------------------------------------------------------- */

int rows_make_batch(struct batch_source *source, const struct assignment *assignment,
                    struct error *err);

void rows_set_window_spec(struct rows *rows, uint64_t window_bytes, const struct budget *budget);
/* Moves the lane's held windows on to this step. */
int rows_hold(struct rows *rows, struct lane *lane, uint64_t epoch, uint64_t step,
              struct error *err);
/* As cache_client_await(), for the rows of the slots from `slot` on. */
int rows_await(struct rows *rows, struct lane *lane, unsigned part, uint64_t slot,
               const struct place *places, size_t count, struct error *err);
void rows_drop_blocks(struct rows *rows, struct lane *lane);

/* Of a row that has been awaited. */
static inline const uint8_t *rows_cached_bytes(const struct rows *rows, const struct lane *lane,
                                               size_t index, uint64_t slot, struct place place) {
    uint64_t at = place.block * rows->field_count + index;
    const struct cached_block *block =
        at < lane->held->held ? lane->held->blocks[at]
                              : lane->loose[(slot - lane->first_slot) * rows->field_count + index];
    uint64_t skipped = block->piece == ONE_ROW            ? place.offset
                       : block->piece && place.block == 0 ? lane->held->window.skip
                                                          : 0;
    return block->bytes + (place.offset - skipped) * rows->fields[index].in_bytes;
}
