#include "daemon/cache/reservation.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_RANKS_ON_A_NODE 8

static pthread_mutex_t quota_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t count_lanes(uint64_t lanes) {
    return (uint64_t)__builtin_popcountll(lanes);
}

static uint64_t lanes_need(const struct window_spec *spec, const struct window_need *demand,
                           uint64_t lanes) {
    uint64_t ahead = max_u64(min_u64(lanes, spec->lanes_ahead) * demand->lane_bytes,
                             lanes * demand->floor_bytes);
    return min_u64(lanes * demand->lane_bytes + ahead, demand->most_bytes);
}

static int compare_sets(const struct reservation *a, const struct reservation *b) {
    if (a->spec->blocks != b->spec->blocks)
        return (uintptr_t)a->spec->blocks < (uintptr_t)b->spec->blocks ? -1 : 1;
    if (a->demand.field != b->demand.field)
        return a->demand.field < b->demand.field ? -1 : 1;
    return memcmp(&a->spec->partition, &b->spec->partition, sizeof a->spec->partition);
}

static int compare_orders(const void *first, const void *second) {
    const struct reservation *a = first, *b = second;
    int sets = compare_sets(a, b);
    return sets ? sets : memcmp(&a->spec->order, &b->spec->order, sizeof a->spec->order);
}

/* Streams of one order may read ahead by different amounts, and the furthest counts. */
static uint64_t order_need(struct reservation *first, const struct reservation *end) {
    uint64_t lanes = 0, need = 0;
    for (const struct reservation *each = first; each < end; each++)
        lanes |= each->spec->lanes;
    for (struct reservation *each = first; each < end; each++) {
        each->order_lanes = lanes;
        need = max_u64(need, lanes_need(each->spec, &each->demand, count_lanes(lanes)));
    }
    return need;
}

uint64_t reservations_total(struct buffer *list) {
    struct reservation *all = list->data;
    size_t count = BUFFER_COUNT(*list, struct reservation);
    uint64_t total = 0, need = 0;
    if (count)
        qsort(all, count, sizeof *all, compare_orders);
    for (size_t set = 0, order = 0, end = 1; end <= count; end++) {
        if (end < count && compare_orders(&all[order], &all[end]) == 0)
            continue;
        need += order_need(&all[order], &all[end]);
        order = end;
        if (end < count && compare_sets(&all[set], &all[end]) == 0)
            continue;
        total += min_u64(need, all[set].demand.all_bytes);
        for (; set < end; set++)
            all[set].whole = need >= all[set].demand.all_bytes;
        need = 0;
    }
    return total;
}

bool reservations_add(struct buffer *list, const struct window_spec *spec, size_t index,
                      void *owner) {
    struct reservation one = {spec, spec->demand(spec->context, index, spec->window_bytes), owner,
                              0, false};
    return buffer_append(list, &one, sizeof one);
}

void reservations_remove(struct buffer *list, const struct window_spec *spec) {
    struct reservation *all = list->data;
    size_t kept = 0;
    for (size_t i = 0; i < BUFFER_COUNT(*list, struct reservation); i++)
        if (all[i].spec != spec)
            all[kept++] = all[i];
    list->size = kept * sizeof *all;
    if (kept == 0)
        buffer_free(list);
}

uint64_t window_spec_need(const struct window_spec *spec, uint64_t ranks) {
    uint64_t lanes = min_u64(count_lanes(spec->lanes) * ranks, spec->all_lanes), need = 0;
    for (size_t i = 0; i < spec->field_count; i++) {
        struct window_need demand = spec->demand(spec->context, i, spec->window_bytes);
        need += min_u64(lanes_need(spec, &demand, lanes), demand.all_bytes);
    }
    return need;
}

/* The largest for which `others` and this many lanes of the stream fit; or 0. */
static uint64_t largest_window(struct buffer *others, const struct window_spec *spec,
                               uint64_t lanes, uint64_t room) {
    struct window_spec trial = *spec;
    uint64_t low = 0, high = spec->window_bytes - 1;
    trial.lanes = UINT64_MAX >> (64 - max_u64(lanes, 1));
    while (low < high) {
        bool added = true;
        trial.window_bytes = high - (high - low) / 2;
        for (size_t i = 0; added && i < spec->field_count; i++)
            added = reservations_add(others, &trial, i, NULL);
        if (added && reservations_total(others) <= room)
            low = trial.window_bytes;
        else
            high = trial.window_bytes - 1;
        reservations_remove(others, &trial);
    }
    return low >= 8 * MIB ? low / MIB * MIB : low;
}

/* The job's other ranks will ask for the same window, and for rings. So it is chosen for a node of
 * them if it can be. */
struct shortfall reservations_shortfall(struct buffer *list, const struct window_spec *spec,
                                        uint64_t room, uint64_t ring_bytes) {
    struct shortfall shortfall = {.remedy = "ask for fewer fields or a smaller batch"};
    struct buffer others = {0};
    uint64_t lanes = 0, ranks = min_u64(spec->data_size, USUAL_RANKS_ON_A_NODE);
    bool listed = true;
    for (size_t i = 0; i < BUFFER_COUNT(*list, struct reservation); i++) {
        const struct reservation *each = (const struct reservation *)list->data + i;
        if (each->spec->blocks == spec->blocks && hash_equal(each->spec->order, spec->order))
            lanes |= each->spec->lanes;
        else
            listed &= buffer_append(&others, each, sizeof *each);
    }
    uint64_t taken = reservations_total(&others), here = count_lanes(lanes), window = 0;
    uint64_t node = max_u64(here, min_u64(ranks * count_lanes(spec->lanes), spec->all_lanes));
    shortfall.need = reservations_total(list) - taken;
    shortfall.free = room - min_u64(room, taken);
    if (listed)
        window =
            largest_window(&others, spec, node, room - min_u64(room, (ranks - 1) * ring_bytes));
    if (listed && !window)
        window = largest_window(&others, spec, here, room);
    buffer_free(&others);
    snprintf(shortfall.purpose, sizeof shortfall.purpose, "a window of %.16s",
             phrase_size(spec->window_bytes).text);
    if (window)
        snprintf(shortfall.remedy, sizeof shortfall.remedy,
                 "window=%" PRIu64 " (%.16s) would fit, though it gives another order", window,
                 phrase_size(window).text);
    return shortfall;
}

static int join_locked(struct budget *budget, const struct window_spec *spec, uint64_t ring_bytes,
                       struct error *err) {
    for (size_t i = 0; i < spec->field_count; i++)
        if (!reservations_add(&budget->windows, spec, i, NULL))
            return FAIL_MEMORY(err);
    uint64_t total = max_u64(reservations_total(&budget->windows), budget->window_bytes);
    if (budget_take(budget, total - budget->window_bytes)) {
        budget->window_bytes = total;
        return CODE_OK;
    }
    struct shortfall shortfall = reservations_shortfall(
        &budget->windows, spec, budget->window_bytes + budget_own_free(budget, budget->used),
        ring_bytes);
    return budget_refuse_quota(budget, shortfall.purpose, shortfall.need, shortfall.free,
                               shortfall.remedy, err);
}

int user_quota_join(struct budget *budget, const struct window_spec *spec, uint64_t ring_bytes,
                    struct error *err) {
    if (!budget->parent)
        return CODE_OK;
    pthread_mutex_lock(&quota_lock);
    int code = join_locked(budget, spec, ring_bytes, err);
    if (code != CODE_OK)
        reservations_remove(&budget->windows, spec);
    pthread_mutex_unlock(&quota_lock);
    return code;
}

void user_quota_leave(struct budget *budget, const struct window_spec *spec) {
    if (!budget->parent)
        return;
    pthread_mutex_lock(&quota_lock);
    reservations_remove(&budget->windows, spec);
    uint64_t left = min_u64(reservations_total(&budget->windows), budget->window_bytes);
    budget->used -= budget->window_bytes - left;
    budget->window_bytes = left;
    pthread_mutex_unlock(&quota_lock);
}
