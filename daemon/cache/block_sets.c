/* The stocks that streams read, and what they take of --memory and of the page cache. */
#include "daemon/cache/cache_state.h"
#include "daemon/cache/reservation.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_MAPPED_SEGMENTS 4096

static void reserve(struct depot *depot) {
    depot->reserved = reservations_total(&depot->reservations);
    for (size_t i = 0; i < BUFFER_COUNT(depot->reservations, struct reservation); i++) {
        const struct reservation *each = (struct reservation *)depot->reservations.data + i;
        struct share *share = each->owner;
        share->stock->whole = each->whole;
        if (share == share->supply->shares)
            share->supply->node_lanes = each->order_lanes;
    }
}

static int refuse(const struct supply *supply, uint64_t ring_bytes, struct error *err) {
    struct depot *depot = supply->depot;
    struct shortfall shortfall =
        reservations_shortfall(&depot->reservations, supply->terms,
                               depot->receipt.bytes + budget_free(depot->budget), ring_bytes);
    return FAIL(err, CODE_BUDGET,
                "%s needs %s on this node, but %s of the daemon's %s memory budget is "
                "free; %s, or else close other loaders, or start latentd with a larger --memory",
                shortfall.purpose, phrase_size(shortfall.need).text,
                phrase_size(shortfall.free).text, phrase_size(depot->budget->limit).text,
                shortfall.remedy);
}

static uint64_t cached_bytes(const struct stock *stock) {
    for (const struct share *share = stock->shares; share; share = share->next)
        if (share->supply->fits_cache)
            return share->demand.stored_bytes;
    return 0;
}

/* Stocks of one field mostly lie in the same pages, so only the largest counts. */
uint64_t stocks_in_page_cache(const struct depot *depot) {
    uint64_t total = 0;
    for (const struct stock *stock = depot->stocks; stock; stock = stock->next) {
        uint64_t bytes = cached_bytes(stock), counted = 0;
        for (const struct stock *other = depot->stocks; bytes && other != stock;
             other = other->next)
            if (other->blocks == stock->blocks && other->field == stock->field)
                counted = max_u64(counted, cached_bytes(other));
        total += bytes - min_u64(bytes, counted);
    }
    return total;
}

static struct stock *obtain_stock(struct depot *depot, const struct terms *terms, size_t field) {
    struct stock *stock = depot->stocks;
    while (stock && (stock->blocks != terms->blocks || stock->field != field ||
                     !hash_equal(stock->cutting, terms->cutting)))
        stock = stock->next;
    if (!stock && (stock = malloc(sizeof *stock))) {
        *stock = (struct stock){.next = depot->stocks,
                                .cutting = terms->cutting,
                                .blocks = terms->blocks,
                                .field = field};
        depot->stocks = stock;
    }
    return stock;
}

int stocks_join(struct supply *supply, uint64_t ring_bytes, struct error *err) {
    struct depot *depot = supply->depot;
    const struct terms *terms = supply->terms;
    uint64_t cached = stocks_in_page_cache(depot);
    for (size_t i = 0; i < terms->field_count; i++) {
        struct demand demand = terms->demand(terms->context, i, terms->window_bytes);
        struct stock *stock = obtain_stock(depot, terms, demand.field);
        if (!stock)
            return FAIL_MEMORY(err);
        supply->shares[i] = (struct share){stock->shares, supply, stock, demand, false};
        stock->shares = &supply->shares[i];
        if (!reservations_add(&depot->reservations, terms, i, &supply->shares[i]))
            return FAIL_MEMORY(err);
    }
    reserve(depot);
    supply->need = terms_need(terms, 1);
    crates_relieve(depot, 0);
    if (!budget_adjust(depot->budget, max_u64(depot->reserved, depot->receipt.bytes),
                       &depot->receipt))
        return refuse(supply, ring_bytes, err);
    supply->fits_cache = terms->segments <= MOST_MAPPED_SEGMENTS;
    if (stocks_in_page_cache(depot) > max_u64(depot->page_cache, cached))
        supply->fits_cache = false;
    return CODE_OK;
}

void stocks_leave(struct supply *supply) {
    struct depot *depot = supply->depot;
    reservations_remove(&depot->reservations, supply->terms);
    reserve(depot);
    for (size_t i = 0; i < supply->terms->field_count && supply->shares[i].stock; i++) {
        struct stock *stock = supply->shares[i].stock, **stock_link = &depot->stocks;
        struct share **link = &stock->shares;
        while (*link != &supply->shares[i])
            link = &(*link)->next;
        *link = (*link)->next;
        if (!(stock->shares && stock->whole) && !(stock->shares && stock->shares->next))
            crates_drop_kept(depot, stock);
        if (stock->shares)
            continue;
        while (*stock_link != stock)
            stock_link = &(*stock_link)->next;
        *stock_link = stock->next;
        free(stock);
    }
    crates_settle(depot);
    arena_purge(&depot->arena);
}
