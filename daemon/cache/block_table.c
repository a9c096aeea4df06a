#include "daemon/cache/cache_state.h"
#include "daemon/plan/permutation.h"
#include "daemon/segment/block_reader.h"

#include <stdlib.h>

#define FIRST_TABLE_SIZE 1024
#define LEFT_TO_CLIENTS 16 /* Beyond their reservations, windows leave this part of the budget. */
#define RECORD_BYTES 160   /* The cached block, and what points to it. */

static_assert(sizeof(struct cached_block) <= RECORD_BYTES, "the cost of a block covers its record");

uint64_t cached_block_cost(uint64_t room) {
    return room ? arena_cost(room) + RECORD_BYTES : 0;
}

static struct cached_block **chain_of(const struct block_cache *cache, const struct block_set *set,
                                      uint64_t number, uint32_t piece) {
    return &cache->table[seed_derive((uintptr_t)set + piece, number) & (cache->table_size - 1)];
}

struct cached_block *cached_block_find(const struct block_cache *cache, const struct block_set *set,
                                       const struct block_request *request) {
    struct cached_block *block =
        cache->table ? *chain_of(cache, set, request->number, request->piece) : NULL;
    while (block && (block->set != set || block->number != request->number ||
                     block->piece != request->piece))
        block = block->chain;
    return block;
}

static void enlist(struct block_cache *cache, struct cached_block *block) {
    struct cached_block **chain = chain_of(cache, block->set, block->number, block->piece);
    block->chain = *chain;
    *chain = block;
}

/* Without the memory for a larger table, chains just get longer. */
static void grow_table(struct block_cache *cache) {
    size_t old_size = cache->table_size, size = max_u64(2 * old_size, FIRST_TABLE_SIZE);
    struct cached_block **old = cache->table, **table = calloc(size, sizeof(struct cached_block *));
    if (!table)
        return;
    cache->table = table;
    cache->table_size = size;
    for (size_t i = 0; i < old_size; i++) {
        for (struct cached_block *block = old[i], *next; block; block = next) {
            next = block->chain;
            enlist(cache, block);
        }
    }
    free(old);
}

struct cached_block *cached_block_new(struct block_cache *cache, struct block_set *set,
                                      const struct block_request *request) {
    if (cache->cached_block_count >= cache->table_size)
        grow_table(cache);
    struct cached_block *block = cache->table ? malloc(sizeof *block) : NULL;
    if (!block)
        return NULL;
    *block = (struct cached_block){.piece = request->piece,
                                   .number = request->number,
                                   .set = set,
                                   .room = request->room,
                                   .listed = true,
                                   .needs_thread = request->room < SHORTEST_DIRECT_READ};
    enlist(cache, block);
    cache->cached_block_count++;
    return block;
}

void cached_block_unlist(struct block_cache *cache, struct cached_block *block) {
    if (!block->listed)
        return;
    struct cached_block **link = chain_of(cache, block->set, block->number, block->piece);
    while (*link != block)
        link = &(*link)->chain;
    *link = block->chain;
    block->listed = false;
    cache->cached_block_count--;
}

/* A queue may still point to its record, but only a reader needs its frame. */
static void free_if_unused(struct block_cache *cache, struct cached_block *block) {
    if (block->listed || block->holds || block->state == BLOCK_LOADING)
        return;
    arena_give(&cache->arena, block->frame, block->room);
    block->frame = NULL;
    if (block->entries)
        return;
    free(block->failure);
    free(block);
}

void cached_block_end_entry(struct block_cache *cache, struct cached_block *block) {
    block->entries--;
    free_if_unused(cache, block);
}

static void unkeep(struct block_cache *cache, struct cached_block *block) {
    *(block->older ? &block->older->newer : &cache->oldest) = block->newer;
    *(block->newer ? &block->newer->older : &cache->newest) = block->older;
    cache->kept -= cached_block_cost(block->room);
}

static void drop(struct block_cache *cache, struct cached_block *block) {
    cached_block_unlist(cache, block);
    free_if_unused(cache, block);
}

static void drop_kept(struct block_cache *cache, struct cached_block *block) {
    unkeep(cache, block);
    drop(cache, block);
}

void cached_block_hold(struct block_cache *cache, struct cached_block *block) {
    if (block->holds++)
        return;
    if (block->state == BLOCK_READY)
        unkeep(cache, block);
    cache->held += cached_block_cost(block->room);
}

void cached_block_release(struct block_cache *cache, struct cached_block *block, bool keep) {
    if (--block->holds)
        return;
    cache->held -= cached_block_cost(block->room);
    if (!keep || block->state != BLOCK_READY) {
        drop(cache, block);
        return;
    }
    block->older = cache->newest;
    block->newer = NULL;
    *(block->older ? &block->older->newer : &cache->oldest) = block;
    cache->newest = block;
    cache->kept += cached_block_cost(block->room);
}

void block_table_drop_kept(struct block_cache *cache, const struct block_set *set) {
    for (struct cached_block *block = cache->oldest, *next; block; block = next) {
        next = block->newer;
        if (block->set == set)
            drop_kept(cache, block);
    }
}

bool block_table_settle(struct block_cache *cache) {
    bool paid = budget_adjust(cache->budget, max_u64(cache->reserved, cache->held + cache->kept),
                              &cache->receipt);
    /* Frames do not fill their regions exactly. */
    uint64_t used = max_u64(cache->receipt.bytes, cache->held + cache->kept);
    uint64_t serial = cache->arena.last_serial;
    arena_trim(&cache->arena, used + used / 16);
    if (cache->arena.last_serial != serial) /* Registered memory is not free until they know. */
        pthread_cond_broadcast(&cache->uring_work);
    return paid;
}

static uint64_t capacity(const struct block_cache *cache) {
    uint64_t all = cache->receipt.bytes + budget_free(cache->budget);
    return max_u64(cache->reserved, all - min_u64(all, cache->budget->limit / LEFT_TO_CLIENTS));
}

uint64_t block_table_room(const struct block_cache *cache) {
    uint64_t most = capacity(cache);
    return most - min_u64(most, cache->held);
}

bool block_table_make_room(struct block_cache *cache, uint64_t bytes) {
    uint64_t most = capacity(cache);
    while (cache->oldest && cache->held + cache->kept + bytes > most)
        drop_kept(cache, cache->oldest);
    uint64_t total = cache->held + cache->kept + bytes;
    return total <= cache->receipt.bytes ||
           (total <= most && budget_adjust(cache->budget, total, &cache->receipt));
}

void block_table_relieve(struct block_cache *cache, uint64_t free_bytes) {
    uint64_t all = cache->receipt.bytes + budget_free(cache->budget);
    uint64_t most = max_u64(cache->reserved, all - min_u64(all, free_bytes));
    while (cache->oldest && cache->held + cache->kept > most)
        drop_kept(cache, cache->oldest);
    block_table_settle(cache);
}
