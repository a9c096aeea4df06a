#include "daemon/base/watchdog.h"

#include "proto/clock.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct pulse {
    const char *_Atomic what; /* NULL at rest. */
    _Atomic uint64_t pieces;
    bool listed;

    /* Under the lock. */
    struct pulse *next;
    clockid_t cpu_clock;
    uint64_t seen_pieces, seen_cpu;
    unsigned still_checks;
};

static _Thread_local struct pulse own;
static struct pulse *pulses;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t on_thread_exit;
static bool has_key;

static void unlist(void *context) {
    struct pulse *pulse = context, **link = &pulses;
    pthread_mutex_lock(&lock);
    while (*link != pulse)
        link = &(*link)->next;
    *link = pulse->next;
    pthread_mutex_unlock(&lock);
}

static void list_own(void) {
    pthread_mutex_lock(&lock);
    has_key = has_key || pthread_key_create(&on_thread_exit, unlist) == 0;
    own.listed = has_key && pthread_getcpuclockid(pthread_self(), &own.cpu_clock) == 0 &&
                 pthread_setspecific(on_thread_exit, &own) == 0;
    if (own.listed) {
        own.next = pulses;
        pulses = &own;
    }
    pthread_mutex_unlock(&lock);
}

void pulse_begin(const char *what) {
    if (!own.listed)
        list_own();
    atomic_store_explicit(&own.pieces, own.pieces + 1, memory_order_relaxed);
    atomic_store_explicit(&own.what, what, memory_order_release);
}

void pulse_end(void) {
    atomic_store_explicit(&own.what, NULL, memory_order_release);
}

static uint64_t cpu_time(const struct pulse *pulse) {
    struct timespec used = {0};
    clock_gettime(pulse->cpu_clock, &used);
    return (uint64_t)used.tv_sec * SECOND + (uint64_t)used.tv_nsec;
}

const char *pulse_find_stuck(unsigned checks) {
    const char *stuck = NULL;
    bool long_work_goes_on = false;
    pthread_mutex_lock(&lock);
    for (struct pulse *pulse = pulses; pulse; pulse = pulse->next) {
        const char *what = pulse->what;
        uint64_t pieces = pulse->pieces, cpu = what ? cpu_time(pulse) : 0;
        bool same_piece = what && pieces == pulse->seen_pieces;
        long_work_goes_on |= same_piece && cpu != pulse->seen_cpu;
        pulse->still_checks = same_piece && cpu == pulse->seen_cpu ? pulse->still_checks + 1 : 0;
        if (pulse->still_checks >= checks)
            stuck = what;
        pulse->seen_pieces = pieces;
        pulse->seen_cpu = cpu;
    }
    for (struct pulse *pulse = pulses; pulse && long_work_goes_on; pulse = pulse->next)
        pulse->still_checks = 0;
    pthread_mutex_unlock(&lock);
    return long_work_goes_on ? NULL : stuck;
}
