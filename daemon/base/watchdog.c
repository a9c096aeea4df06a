#include "daemon/base/watchdog.h"

#include "proto/clock.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct watched_thread {
    const char *_Atomic what; /* NULL at rest. */
    _Atomic uint64_t began;   /* Its latest piece of work. */
    bool listed;

    /* Under the lock. */
    struct watched_thread *next;
    clockid_t cpu_clock;
    uint64_t seen_began, seen_cpu;
    unsigned still_checks;
};

static _Thread_local struct watched_thread own;
static struct watched_thread *all_watched;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t on_thread_exit;
static bool has_key;

static void unlist(void *context) {
    struct watched_thread *watched = context, **link = &all_watched;
    pthread_mutex_lock(&lock);
    while (*link != watched)
        link = &(*link)->next;
    *link = watched->next;
    pthread_mutex_unlock(&lock);
}

static void list_own(void) {
    pthread_mutex_lock(&lock);
    has_key = has_key || pthread_key_create(&on_thread_exit, unlist) == 0;
    own.listed = has_key && pthread_getcpuclockid(pthread_self(), &own.cpu_clock) == 0 &&
                 pthread_setspecific(on_thread_exit, &own) == 0;
    if (own.listed) {
        own.next = all_watched;
        all_watched = &own;
    }
    pthread_mutex_unlock(&lock);
}

void watchdog_begin(const char *what) {
    if (!own.listed)
        list_own();
    atomic_store_explicit(&own.began, clock_now(), memory_order_relaxed);
    atomic_store_explicit(&own.what, what, memory_order_release);
}

void watchdog_end(void) {
    atomic_store_explicit(&own.what, NULL, memory_order_release);
}

static uint64_t cpu_time(const struct watched_thread *watched) {
    struct timespec used = {0};
    clock_gettime(watched->cpu_clock, &used);
    return (uint64_t)used.tv_sec * SECOND + (uint64_t)used.tv_nsec;
}

const char *watchdog_find_stuck(unsigned checks) {
    const char *stuck = NULL;
    uint64_t earliest = UINT64_MAX;
    bool long_work_goes_on = false;
    pthread_mutex_lock(&lock);
    for (struct watched_thread *watched = all_watched; watched; watched = watched->next) {
        const char *what = watched->what;
        uint64_t began = watched->began, cpu = what ? cpu_time(watched) : 0;
        bool same_piece = what && began == watched->seen_began;
        long_work_goes_on |= same_piece && cpu != watched->seen_cpu;
        watched->still_checks =
            same_piece && cpu == watched->seen_cpu ? watched->still_checks + 1 : 0;
        /* Those that began later may only be waiting for it. */
        if (watched->still_checks >= checks && began < earliest) {
            stuck = what;
            earliest = began;
        }
        watched->seen_began = began;
        watched->seen_cpu = cpu;
    }
    for (struct watched_thread *watched = all_watched; watched && long_work_goes_on;
         watched = watched->next)
        watched->still_checks = 0;
    pthread_mutex_unlock(&lock);
    return long_work_goes_on ? NULL : stuck;
}
