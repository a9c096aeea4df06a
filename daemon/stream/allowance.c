#include "daemon/stream/allowance.h"

#include "proto/text.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_RANKS_ON_A_NODE 8

/* One field of one stream. */
struct window {
    const struct terms *terms;
    struct demand demand;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int refuse(const struct budget *budget, const char *purpose, uint64_t bytes,
                  const char *remedy, struct error *err) {
    return FAIL(err, CODE_BUDGET,
                "%s needs %s, but %s of this user's memory quota of %s is free; %s close other "
                "loaders and writers, or have the daemon's user-memory raised",
                purpose, phrase_size(bytes).text,
                phrase_size(budget_own_free(budget, budget->used)).text,
                phrase_size(budget->quota).text, remedy);
}

int allowance_check(const struct budget *budget, uint64_t bytes, const char *purpose,
                    struct error *err) {
    if (budget_most(budget) == budget->limit || bytes <= budget_own_free(budget, budget->used))
        return CODE_OK;
    return refuse(budget, purpose, bytes, "ask for less,", err);
}

static int compare_stocks(const struct window *a, const struct window *b) {
    if (a->terms->dataset != b->terms->dataset)
        return (uintptr_t)a->terms->dataset < (uintptr_t)b->terms->dataset ? -1 : 1;
    if (a->demand.field != b->demand.field)
        return a->demand.field < b->demand.field ? -1 : 1;
    return memcmp(&a->terms->cutting, &b->terms->cutting, sizeof a->terms->cutting);
}

static int compare_orders(const void *first, const void *second) {
    const struct window *a = first, *b = second;
    int stocks = compare_stocks(a, b);
    return stocks ? stocks : memcmp(&a->terms->order, &b->terms->order, sizeof a->terms->order);
}

/* Streams of one order may read ahead by different amounts, and the furthest counts. */
static uint64_t order_need(const struct window *windows, size_t count) {
    uint64_t lanes = 0, need = 0;
    for (size_t i = 0; i < count; i++)
        lanes |= windows[i].terms->lanes;
    for (size_t i = 0; i < count; i++)
        need = max_u64(need, lanes_need(windows[i].terms, &windows[i].demand,
                                        (uint64_t)__builtin_popcountll(lanes)));
    return need;
}

/* As the depot reckons: an order's lanes count once, and a stock at most whole. */
static uint64_t need_of(struct buffer *list) {
    struct window *windows = list->data;
    size_t count = BUFFER_COUNT(*list, struct window);
    uint64_t total = 0, stock = 0;
    if (count)
        qsort(windows, count, sizeof *windows, compare_orders);
    for (size_t first = 0, end = 1; end <= count; end++) {
        if (end < count && compare_orders(&windows[first], &windows[end]) == 0)
            continue;
        stock += order_need(&windows[first], end - first);
        if (end == count || compare_stocks(&windows[first], &windows[end]) != 0) {
            total += min_u64(stock, windows[first].demand.all_bytes);
            stock = 0;
        }
        first = end;
    }
    return total;
}

static void strike(struct buffer *list, const struct terms *terms) {
    struct window *windows = list->data;
    size_t kept = 0;
    for (size_t i = 0; i < BUFFER_COUNT(*list, struct window); i++)
        if (windows[i].terms != terms)
            windows[kept++] = windows[i];
    list->size = kept * sizeof *windows;
    if (kept == 0)
        buffer_free(list);
}

uint64_t terms_need(const struct terms *terms, uint64_t ranks) {
    uint64_t lanes = (uint64_t)__builtin_popcountll(terms->lanes) * ranks, need = 0;
    for (size_t i = 0; i < terms->field_count; i++) {
        struct demand demand = terms->demand(terms->context, i, terms->window_bytes);
        need +=
            min_u64(lanes_need(terms, &demand, min_u64(lanes, terms->all_lanes)), demand.all_bytes);
    }
    return need;
}

/* The user's other ranks will ask for the same window, so it is chosen for a node of them. */
static uint64_t largest_window(const struct terms *terms, uint64_t room) {
    uint64_t lanes = min_u64((uint64_t)__builtin_popcountll(terms->lanes) *
                                 min_u64(terms->data_size, USUAL_RANKS_ON_A_NODE),
                             terms->all_lanes);
    uint64_t low = 0, high = terms->window_bytes - 1;
    while (low < high) {
        uint64_t middle = high - (high - low) / 2, need = 0;
        for (size_t i = 0; i < terms->field_count; i++) {
            struct demand demand = terms->demand(terms->context, i, middle);
            need += min_u64(lanes_need(terms, &demand, lanes), demand.all_bytes);
        }
        if (need <= room)
            low = middle;
        else
            high = middle - 1;
    }
    return low >= 8 * MIB ? low / MIB * MIB : low;
}

/* What would be free if the streams of this order, which are likely the job's other ranks, asked
 * for a smaller window too. */
static uint64_t room_for_order(const struct budget *budget, const struct terms *terms) {
    const struct window *windows = budget->windows.data;
    struct buffer others = {0};
    bool kept = true;
    for (size_t i = 0; kept && i < BUFFER_COUNT(budget->windows, struct window); i++)
        if (windows[i].terms->dataset != terms->dataset ||
            !hash_equal(windows[i].terms->order, terms->order))
            kept = buffer_append(&others, &windows[i], sizeof *windows);
    uint64_t theirs = kept ? min_u64(need_of(&others), budget->window_bytes) : budget->window_bytes;
    buffer_free(&others);
    return budget_own_free(budget, budget->used) + budget->window_bytes - theirs;
}

static int refuse_window(const struct budget *budget, const struct terms *terms, uint64_t bytes,
                         struct error *err) {
    uint64_t room = room_for_order(budget, terms);
    /* The other ranks need rings too. */
    uint64_t window = largest_window(terms, terms->data_size > 1 ? room / 2 : room);
    char purpose[64], remedy[160] = "ask for fewer fields or a smaller batch,";
    snprintf(purpose, sizeof purpose, "a window of %.16s", phrase_size(terms->window_bytes).text);
    if (window)
        snprintf(remedy, sizeof remedy,
                 "window=%" PRIu64 " (%.16s) would fit, though it gives another order; or else",
                 window, phrase_size(window).text);
    return refuse(budget, purpose, bytes, remedy, err);
}

static int join_locked(struct budget *budget, const struct terms *terms, struct error *err) {
    for (size_t i = 0; i < terms->field_count; i++) {
        struct window window = {terms, terms->demand(terms->context, i, terms->window_bytes)};
        if (!buffer_append(&budget->windows, &window, sizeof window))
            return FAIL_MEMORY(err);
    }
    uint64_t more = max_u64(need_of(&budget->windows), budget->window_bytes) - budget->window_bytes;
    if (!budget_take(budget, more))
        return refuse_window(budget, terms, more, err);
    budget->window_bytes += more;
    return CODE_OK;
}

int allowance_join(struct budget *budget, const struct terms *terms, struct error *err) {
    if (!budget->parent)
        return CODE_OK;
    pthread_mutex_lock(&lock);
    int code = join_locked(budget, terms, err);
    if (code != CODE_OK)
        strike(&budget->windows, terms);
    pthread_mutex_unlock(&lock);
    return code;
}

void allowance_leave(struct budget *budget, const struct terms *terms) {
    if (!budget->parent)
        return;
    pthread_mutex_lock(&lock);
    strike(&budget->windows, terms);
    uint64_t left = min_u64(need_of(&budget->windows), budget->window_bytes);
    budget->used -= budget->window_bytes - left;
    budget->window_bytes = left;
    pthread_mutex_unlock(&lock);
}
