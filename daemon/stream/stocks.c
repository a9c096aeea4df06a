/* Streams of one order reserve the lanes that they read between them, once. Orders of one stock
 * together reserve no more than all of it. */
#include "daemon/stream/allowance.h"
#include "daemon/stream/depot_state.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_MAPPED_SEGMENTS 4096
#define USUAL_RANKS_ON_A_NODE 8

static uint64_t count_lanes(uint64_t lanes) {
    return (uint64_t)__builtin_popcountll(lanes);
}

/* The lanes of the streams that have this one's order. Sets `*first` if it is the first of them. */
static uint64_t lanes_with(const struct share *share, bool *first) {
    uint64_t lanes = 0;
    for (const struct share *other = share->stock->shares; other; other = other->next) {
        if (other == share)
            *first = lanes == 0;
        if (hash_equal(other->supply->terms->order, share->supply->terms->order))
            lanes |= other->supply->terms->lanes;
    }
    return lanes;
}

/* Of all orders but that of `except`, which may be NULL. */
static uint64_t orders_need(const struct stock *stock, const struct terms *except) {
    uint64_t need = 0;
    for (struct share *share = stock->shares; share; share = share->next) {
        const struct terms *terms = share->supply->terms;
        bool first = false;
        uint64_t lanes = lanes_with(share, &first);
        if (share == share->supply->shares)
            share->supply->node_lanes = lanes;
        if (first && !(except && hash_equal(terms->order, except->order)))
            need += lanes_need(terms, &share->demand, count_lanes(lanes));
    }
    return need;
}

static void reserve(struct depot *depot, struct stock *stock) {
    uint64_t all = stock->shares ? stock->shares->demand.all_bytes : 0;
    depot->reserved -= stock->reserved;
    stock->reserved = min_u64(orders_need(stock, NULL), all);
    stock->whole = stock->shares && stock->reserved == all;
    depot->reserved += stock->reserved;
}

uint64_t supply_need(const struct supply *supply) {
    if (!supply)
        return 0;
    const struct terms *terms = supply->terms;
    uint64_t need = 0;
    for (size_t i = 0; i < terms->field_count; i++)
        need += min_u64(lanes_need(terms, &supply->shares[i].demand, count_lanes(terms->lanes)),
                        supply->shares[i].demand.all_bytes);
    return need;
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
            if (other->dataset == stock->dataset && other->field == stock->field)
                counted = max_u64(counted, cached_bytes(other));
        total += bytes - min_u64(bytes, counted);
    }
    return total;
}

/* What the supply's stocks would reserve if its order had another window and this many lanes. */
static uint64_t need_with(const struct supply *supply, uint64_t window_bytes, uint64_t lanes) {
    const struct terms *terms = supply->terms;
    uint64_t need = 0;
    for (size_t i = 0; i < terms->field_count; i++) {
        struct demand demand = terms->demand(terms->context, i, window_bytes);
        need +=
            min_u64(orders_need(supply->shares[i].stock, terms) + lanes_need(terms, &demand, lanes),
                    demand.all_bytes);
    }
    return need;
}

/* 0 if there is none. */
static uint64_t largest_window(const struct supply *supply, uint64_t lanes, uint64_t room) {
    uint64_t low = 0, high = supply->terms->window_bytes - 1;
    while (low < high) {
        uint64_t middle = high - (high - low) / 2;
        if (need_with(supply, middle, lanes) <= room)
            low = middle;
        else
            high = middle - 1;
    }
    return low >= 8 * MIB ? low / MIB * MIB : low;
}

/* The other ranks will ask for the same window, so it is chosen for a node of them if it can be. */
static int refuse(const struct supply *supply, uint64_t ring_bytes, struct error *err) {
    const struct depot *depot = supply->depot;
    const struct terms *terms = supply->terms;
    uint64_t room = depot->receipt.bytes + budget_free(depot->budget), others = depot->reserved;
    for (size_t i = 0; i < terms->field_count; i++)
        others -= supply->shares[i].stock->reserved;
    room -= min_u64(room, others);
    uint64_t own = count_lanes(terms->lanes), lanes = count_lanes(supply->node_lanes);
    uint64_t ranks = min_u64(terms->data_size, USUAL_RANKS_ON_A_NODE);
    uint64_t window = largest_window(supply, max_u64(lanes, min_u64(ranks * own, terms->all_lanes)),
                                     room - min_u64(room, (ranks - 1) * ring_bytes));
    window = window ? window : largest_window(supply, lanes, room);
    char smaller[160] = "ask for fewer fields or a smaller batch";
    if (window)
        snprintf(smaller, sizeof smaller,
                 "window=%" PRIu64 " (%.16s) would fit, though it gives another order", window,
                 phrase_size(window).text);
    uint64_t taken = need_with(supply, 1, 0);
    return FAIL(err, CODE_BUDGET,
                "a window of %s needs %s on this node, but %s of the daemon's %s memory budget is "
                "free; %s, or else close other loaders, or start latentd with a larger --memory",
                phrase_size(terms->window_bytes).text,
                phrase_size(depot->reserved - others - taken).text,
                phrase_size(room - min_u64(room, taken)).text,
                phrase_size(depot->budget->limit).text, smaller);
}

static struct stock *obtain_stock(struct depot *depot, const struct terms *terms, size_t field) {
    struct stock *stock = depot->stocks;
    while (stock && (stock->dataset != terms->dataset || stock->field != field ||
                     !hash_equal(stock->cutting, terms->cutting)))
        stock = stock->next;
    if (!stock && (stock = malloc(sizeof *stock))) {
        *stock = (struct stock){.next = depot->stocks,
                                .cutting = terms->cutting,
                                .dataset = terms->dataset,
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
        reserve(depot, stock);
    }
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
    for (size_t i = 0; i < supply->terms->field_count && supply->shares[i].stock; i++) {
        struct stock *stock = supply->shares[i].stock, **stock_link = &depot->stocks;
        struct share **link = &stock->shares;
        while (*link != &supply->shares[i])
            link = &(*link)->next;
        *link = (*link)->next;
        reserve(depot, stock);
        if (!stock->whole && !(stock->shares && stock->shares->next))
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
