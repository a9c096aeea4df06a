#include "tests/support/c/order_rows.h"

#include "proto/bounds.h"

bool order_rows(const struct epoch *epoch, uint64_t step, struct slice slice, uint64_t *rows) {
    const struct order *order = epoch->order;
    for (uint64_t slot = slice.first_slot, end = slot + slice.slots; slot < end;) {
        unsigned lane = order_lane_of(order, slot);
        size_t count =
            min_u64(min_u64(end, order_lane_start(order, lane + 1)) - slot, WINDOW_MAX_PLACES);
        struct window window;
        struct place places[WINDOW_MAX_PLACES];
        epoch_window(epoch, lane, step, &window);
        window_places(epoch, &window, step, slot, count, places);
        for (size_t i = 0; i < count; i++) {
            struct block_span span = window_block(epoch, &window, places[i].block);
            if (places[i].block >= order_window_blocks(order, lane) ||
                places[i].offset < span.begin || places[i].offset >= span.end ||
                span.row + span.end > order->settings.rows)
                return false;
            *rows++ = span.row + places[i].offset;
        }
        slot += count;
    }
    return true;
}
