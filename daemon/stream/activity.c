#include "daemon/stream/activity.h"

#include "proto/bounds.h"
#include "proto/clock.h"

#define PERIOD (2 * SECOND)

void activity_init(struct activity *activity, uint64_t now) {
    *activity = (struct activity){.published_at = now};
    activity->total.time = activity->older.time = activity->newer.time = now;
}

void activity_note(struct activity *activity, const struct ring_header *header,
                   enum bottleneck doing, uint64_t now) {
    struct activity_totals *total = &activity->total;
    if (activity->doing == BOTTLENECK_DISK)
        total->disk_ns += now - total->time;
    if (activity->doing == BOTTLENECK_THREADS)
        total->threads_ns += now - total->time;
    if (activity->doing == BOTTLENECK_PRODUCER)
        total->producer_ns += now - total->time;
    activity->doing = doing;
    total->time = now;
    total->batches = max_u64(total->batches, header->batches);
    total->waited_ns = max_u64(total->waited_ns, header->waited_ns);
    if (now - activity->newer.time >= PERIOD) {
        activity->older = activity->newer;
        activity->newer = *total;
    }
}

double activity_batches_per_second(const struct activity *activity) {
    return (double)(activity->total.batches - activity->older.batches) * (double)SECOND /
           (double)max_u64(activity->total.time - activity->older.time, 1);
}

enum bottleneck activity_bottleneck(const struct activity *activity, bool client_sleeps,
                                    bool short_of_memory) {
    const struct activity_totals *total = &activity->total, *since = &activity->older;
    /* A client counts a wait only when it is over. */
    uint64_t waiting = client_sleeps ? total->time - activity->published_at : 0;
    uint64_t waited = max_u64(total->waited_ns - since->waited_ns, waiting);
    if (waited <= (total->time - since->time) / 10)
        return BOTTLENECK_TRAINER;
    if (total->producer_ns - since->producer_ns > total->threads_ns - since->threads_ns)
        return BOTTLENECK_PRODUCER;
    if (total->disk_ns - since->disk_ns <= total->threads_ns - since->threads_ns)
        return BOTTLENECK_THREADS;
    return short_of_memory ? BOTTLENECK_MEMORY : BOTTLENECK_DISK;
}
