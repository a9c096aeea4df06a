#include "daemon/plan/portions.h"

#include "daemon/plan/order.h"
#include "proto/bounds.h"

__extension__ typedef unsigned __int128 wide;

uint64_t portions_settle(struct portion *portions, size_t count, uint32_t times) {
    const struct portion *longest = NULL;
    for (const struct portion *each = portions; each < portions + count; each++)
        if (each->weight &&
            (!longest || (wide)each->units * longest->weight > (wide)longest->units * each->weight))
            longest = each;
    wide most_items = 0, repeats = 0, units = 0;
    for (struct portion *each = portions; longest && each < portions + count; each++) {
        if (!each->weight)
            continue;
        wide quota = ((wide)longest->units * each->weight + longest->weight / 2) / longest->weight;
        if (quota > ORDER_MAX_ROWS || (units += quota *= times) > ORDER_MAX_ROWS)
            return 0;
        each->quota = (uint64_t)quota;
        repeats += (wide)each->items * (divide_up(each->quota, each->units) - 1);
        most_items += (wide)each->items * divide_up(each->quota, each->units);
    }
    return repeats <= PORTIONS_MAX_REPEATS ? (uint64_t)most_items : 0;
}

static struct portion *whose_turn(const struct portion_walk *serving) {
    struct portion *next = NULL;
    for (struct portion *each = serving->portions; each < serving->portions + serving->count;
         each++)
        if (each->given < each->quota &&
            (!next || (serving->in_turns &&
                       (wide)each->given * next->quota < (wide)next->given * each->quota)))
            next = each;
    return next;
}

bool portions_next(const struct portion_walk *serving, struct portion_item *item) {
    struct portion *portion = whose_turn(serving);
    if (!portion)
        return false;
    *item = (struct portion_item){.portion = (size_t)(portion - serving->portions)};
    while (item->units == 0) {
        if (portion->item == portion->items) {
            portion->item = 0;
            portion->seen = 0;
            portion->taken = 0;
        }
        item->item = portion->item++;
        uint64_t size =
            serving->units_of ? serving->units_of(serving->context, item->portion, item->item) : 1;
        uint64_t pass = min_u64(portion->units, portion->quota - (portion->given - portion->taken));
        portion->seen += size;
        if ((wide)portion->taken * portion->units < (wide)portion->seen * pass)
            item->units = min_u64(size, pass - portion->taken);
    }
    portion->taken += item->units;
    portion->given += item->units;
    return true;
}
