/* The block sets that streams read, and what they take of --memory and of the page cache. */
#include "daemon/cache/cache_state.h"
#include "daemon/cache/reservation.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_MAPPED_SEGMENTS 4096

static void reserve(struct block_cache *cache) {
    cache->reserved = reservations_total(&cache->reservations);
    for (size_t i = 0; i < BUFFER_COUNT(cache->reservations, struct reservation); i++) {
        const struct reservation *each = (struct reservation *)cache->reservations.data + i;
        struct set_member *member = each->owner;
        member->set->whole = each->whole;
        if (member == member->client->members)
            member->client->node_lanes = each->order_lanes;
    }
}

static int refuse(const struct cache_client *client, uint64_t ring_bytes, struct error *err) {
    struct block_cache *cache = client->cache;
    struct shortfall shortfall =
        reservations_shortfall(&cache->reservations, client->spec,
                               cache->receipt.bytes + budget_free(cache->budget), ring_bytes);
    return FAIL(err, CODE_BUDGET,
                "%s needs %s on this node, but %s of the daemon's %s memory budget is "
                "free; %s, or else close other loaders, or start latentd with a larger --memory",
                shortfall.purpose, phrase_size(shortfall.need).text,
                phrase_size(shortfall.free).text, phrase_size(cache->budget->limit).text,
                shortfall.remedy);
}

static uint64_t cached_bytes(const struct block_set *set) {
    for (const struct set_member *member = set->members; member; member = member->next)
        if (member->client->fits_cache)
            return member->demand.stored_bytes;
    return 0;
}

/* Block sets of one field mostly lie in the same pages, so only the largest counts. */
uint64_t block_sets_in_page_cache(const struct block_cache *cache) {
    uint64_t total = 0;
    for (const struct block_set *set = cache->sets; set; set = set->next) {
        uint64_t bytes = cached_bytes(set), counted = 0;
        for (const struct block_set *other = cache->sets; bytes && other != set;
             other = other->next)
            if (other->blocks == set->blocks && other->field == set->field)
                counted = max_u64(counted, cached_bytes(other));
        total += bytes - min_u64(bytes, counted);
    }
    return total;
}

static struct block_set *obtain_set(struct block_cache *cache, const struct window_spec *spec,
                                    size_t field) {
    struct block_set *set = cache->sets;
    while (set && (set->blocks != spec->blocks || set->field != field ||
                   !hash_equal(set->partition, spec->partition)))
        set = set->next;
    if (!set && (set = malloc(sizeof *set))) {
        *set = (struct block_set){.next = cache->sets,
                                  .partition = spec->partition,
                                  .blocks = spec->blocks,
                                  .field = field};
        cache->sets = set;
    }
    return set;
}

int block_sets_join(struct cache_client *client, uint64_t ring_bytes, struct error *err) {
    struct block_cache *cache = client->cache;
    const struct window_spec *spec = client->spec;
    uint64_t cached = block_sets_in_page_cache(cache);
    for (size_t i = 0; i < spec->field_count; i++) {
        struct window_need demand = spec->demand(spec->context, i, spec->window_bytes);
        struct block_set *set = obtain_set(cache, spec, demand.field);
        if (!set)
            return FAIL_MEMORY(err);
        client->members[i] = (struct set_member){set->members, client, set, demand, false};
        set->members = &client->members[i];
        if (!reservations_add(&cache->reservations, spec, i, &client->members[i]))
            return FAIL_MEMORY(err);
    }
    reserve(cache);
    client->need = window_spec_need(spec, 1);
    block_table_relieve(cache, 0);
    if (!budget_adjust(cache->budget, max_u64(cache->reserved, cache->receipt.bytes),
                       &cache->receipt))
        return refuse(client, ring_bytes, err);
    client->fits_cache = spec->segments <= MOST_MAPPED_SEGMENTS && !spec->blocks->read_bytes;
    if (block_sets_in_page_cache(cache) > max_u64(cache->page_cache, cached))
        client->fits_cache = false;
    return CODE_OK;
}

void block_sets_leave(struct cache_client *client) {
    struct block_cache *cache = client->cache;
    reservations_remove(&cache->reservations, client->spec);
    reserve(cache);
    for (size_t i = 0; i < client->spec->field_count && client->members[i].set; i++) {
        struct block_set *set = client->members[i].set, **set_link = &cache->sets;
        struct set_member **link = &set->members;
        while (*link != &client->members[i])
            link = &(*link)->next;
        *link = (*link)->next;
        if (!(set->members && set->whole) && !(set->members && set->members->next))
            block_table_drop_kept(cache, set);
        if (set->members)
            continue;
        while (*set_link != set)
            set_link = &(*set_link)->next;
        *set_link = set->next;
        free(set);
    }
    block_table_settle(cache);
    arena_purge(&cache->arena);
}
