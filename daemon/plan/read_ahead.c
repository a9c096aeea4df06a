#include "daemon/plan/read_ahead.h"

#include "proto/bounds.h"

uint64_t ahead_room(const struct order *order, struct ahead ahead) {
    uint64_t count = (uint64_t)__builtin_popcountll(ahead.lanes), length = order->window_steps;
    return count * length + max_u64(min_u64(count, AHEAD_LANES) * length, count * ahead.min_steps);
}

static bool has_lane(struct ahead ahead, unsigned lane) {
    return ahead.lanes >> lane & 1;
}

/* Over all lanes, the steps from the start of the window that has `step` up to `start`. */
static uint64_t held_before(const struct order *order, struct ahead ahead, uint64_t step,
                            uint64_t start) {
    uint64_t held = 0;
    for (unsigned lane = 0; lane < order->lanes; lane++)
        held += has_lane(ahead, lane) ? start - order_window_steps(order, lane, step).first : 0;
    return held;
}

uint64_t ahead_due(const struct order *order, struct ahead ahead, unsigned lane, uint64_t start,
                   uint64_t now) {
    uint64_t room = ahead_room(order, ahead),
             each = room / (uint64_t)__builtin_popcountll(ahead.lanes);
    if (each >= 2 * order->window_steps) {
        /* Each lane has room of its own, once the windows before `from` are over. */
        uint64_t end = order_window_steps(order, lane, start).end, from = end - min_u64(end, each);
        struct steps then = order_window_steps(order, lane, from);
        return max_u64(now, min_u64(then.first == from ? from : then.end, start));
    }
    /* Windows are read in the order of their starts, and of their lanes among equals. */
    uint64_t beyond = 0;
    for (unsigned other = 0; other < order->lanes; other++) {
        struct steps steps = order_window_steps(order, other, start);
        if (has_lane(ahead, other) && (steps.first < start || other <= lane))
            beyond += steps.end - start;
    }
    uint64_t low = now, high = start;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (held_before(order, ahead, middle, start) + beyond <= room)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}
