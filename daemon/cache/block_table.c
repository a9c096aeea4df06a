#include "daemon/cache/cache_state.h"
#include "daemon/plan/permutation.h"

#include <stdlib.h>

#define FIRST_TABLE_SIZE 1024
#define LEFT_TO_CLIENTS 16 /* Beyond their reservations, windows leave this part of the budget. */
#define RECORD_BYTES 160   /* The crate, and what points to it. */

static_assert(sizeof(struct crate) <= RECORD_BYTES, "the cost of a crate covers its record");

uint64_t crate_cost(uint64_t room) {
    return room ? arena_cost(room) + RECORD_BYTES : 0;
}

static struct crate **chain_of(const struct depot *depot, const struct stock *stock,
                               uint64_t number, uint32_t piece) {
    return &depot->table[seed_derive((uintptr_t)stock + piece, number) & (depot->table_size - 1)];
}

struct crate *crate_find(const struct depot *depot, const struct stock *stock,
                         const struct wish *wish) {
    struct crate *crate = depot->table ? *chain_of(depot, stock, wish->number, wish->piece) : NULL;
    while (crate &&
           (crate->stock != stock || crate->number != wish->number || crate->piece != wish->piece))
        crate = crate->chain;
    return crate;
}

static void enlist(struct depot *depot, struct crate *crate) {
    struct crate **chain = chain_of(depot, crate->stock, crate->number, crate->piece);
    crate->chain = *chain;
    *chain = crate;
}

/* Without the memory for a larger table, chains just get longer. */
static void grow_table(struct depot *depot) {
    size_t old_size = depot->table_size, size = max_u64(2 * old_size, FIRST_TABLE_SIZE);
    struct crate **old = depot->table, **table = calloc(size, sizeof(struct crate *));
    if (!table)
        return;
    depot->table = table;
    depot->table_size = size;
    for (size_t i = 0; i < old_size; i++) {
        for (struct crate *crate = old[i], *next; crate; crate = next) {
            next = crate->chain;
            enlist(depot, crate);
        }
    }
    free(old);
}

struct crate *crate_new(struct depot *depot, struct stock *stock, const struct wish *wish) {
    if (depot->crate_count >= depot->table_size)
        grow_table(depot);
    struct crate *crate = depot->table ? malloc(sizeof *crate) : NULL;
    if (!crate)
        return NULL;
    *crate = (struct crate){.piece = wish->piece,
                            .number = wish->number,
                            .stock = stock,
                            .room = wish->room,
                            .listed = true};
    enlist(depot, crate);
    depot->crate_count++;
    return crate;
}

void crate_unlist(struct depot *depot, struct crate *crate) {
    if (!crate->listed)
        return;
    struct crate **link = chain_of(depot, crate->stock, crate->number, crate->piece);
    while (*link != crate)
        link = &(*link)->chain;
    *link = crate->chain;
    crate->listed = false;
    depot->crate_count--;
}

/* A queue may still point to its record, but only a reader needs its frame. */
static void free_if_unused(struct depot *depot, struct crate *crate) {
    if (crate->listed || crate->holds || crate->state == CRATE_LOADING)
        return;
    arena_give(&depot->arena, crate->frame, crate->room);
    crate->frame = NULL;
    if (crate->entries)
        return;
    free(crate->failure);
    free(crate);
}

void crate_end_entry(struct depot *depot, struct crate *crate) {
    crate->entries--;
    free_if_unused(depot, crate);
}

static void unkeep(struct depot *depot, struct crate *crate) {
    *(crate->older ? &crate->older->newer : &depot->oldest) = crate->newer;
    *(crate->newer ? &crate->newer->older : &depot->newest) = crate->older;
    depot->kept -= crate_cost(crate->room);
}

static void drop(struct depot *depot, struct crate *crate) {
    crate_unlist(depot, crate);
    free_if_unused(depot, crate);
}

static void drop_kept(struct depot *depot, struct crate *crate) {
    unkeep(depot, crate);
    drop(depot, crate);
}

void crate_hold(struct depot *depot, struct crate *crate) {
    if (crate->holds++)
        return;
    if (crate->state == CRATE_READY)
        unkeep(depot, crate);
    depot->held += crate_cost(crate->room);
}

void crate_release(struct depot *depot, struct crate *crate, bool keep) {
    if (--crate->holds)
        return;
    depot->held -= crate_cost(crate->room);
    if (!keep || crate->state != CRATE_READY) {
        drop(depot, crate);
        return;
    }
    crate->older = depot->newest;
    crate->newer = NULL;
    *(crate->older ? &crate->older->newer : &depot->oldest) = crate;
    depot->newest = crate;
    depot->kept += crate_cost(crate->room);
}

void crates_drop_kept(struct depot *depot, const struct stock *stock) {
    for (struct crate *crate = depot->oldest, *next; crate; crate = next) {
        next = crate->newer;
        if (crate->stock == stock)
            drop_kept(depot, crate);
    }
}

bool crates_settle(struct depot *depot) {
    bool paid = budget_adjust(depot->budget, max_u64(depot->reserved, depot->held + depot->kept),
                              &depot->receipt);
    /* Frames do not fill their regions exactly. */
    uint64_t used = max_u64(depot->receipt.bytes, depot->held + depot->kept);
    arena_trim(&depot->arena, used + used / 16);
    return paid;
}

static uint64_t capacity(const struct depot *depot) {
    uint64_t all = depot->receipt.bytes + budget_free(depot->budget);
    return max_u64(depot->reserved, all - min_u64(all, depot->budget->limit / LEFT_TO_CLIENTS));
}

uint64_t crates_room(const struct depot *depot) {
    uint64_t most = capacity(depot);
    return most - min_u64(most, depot->held);
}

bool crates_make_room(struct depot *depot, uint64_t bytes) {
    uint64_t most = capacity(depot);
    while (depot->oldest && depot->held + depot->kept + bytes > most)
        drop_kept(depot, depot->oldest);
    uint64_t total = depot->held + depot->kept + bytes;
    return total <= depot->receipt.bytes ||
           (total <= most && budget_adjust(depot->budget, total, &depot->receipt));
}

void crates_relieve(struct depot *depot, uint64_t free_bytes) {
    uint64_t all = depot->receipt.bytes + budget_free(depot->budget);
    uint64_t most = max_u64(depot->reserved, all - min_u64(all, free_bytes));
    while (depot->oldest && depot->held + depot->kept > most)
        drop_kept(depot, depot->oldest);
    crates_settle(depot);
}
