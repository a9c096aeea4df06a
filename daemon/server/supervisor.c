#include "daemon/server/supervisor.h"

#include "daemon/base/watchdog.h"
#include "daemon/session/log.h"
#include "proto/bounds.h"

#include <stdlib.h>
#include <systemd/sd-daemon.h>

/* A thread is stuck after one period of the watchdog, which then waits for another. */
#define CHECKS_IN_PERIOD 4

static void on_check(uv_timer_t *timer) {
    struct supervisor *supervisor = (struct supervisor *)timer;
    const char *stuck = watchdog_find_stuck(CHECKS_IN_PERIOD);
    if (stuck && stuck != supervisor->stuck) {
        log_error("a thread that %s has stood still for %.1f s; unless it moves, the watchdog "
                  "will restart latentd. Check the store's disk",
                  stuck, (double)uv_timer_get_repeat(timer) * CHECKS_IN_PERIOD / 1000);
        sd_notifyf(0, "STATUS=A thread that %s is stuck", stuck);
    } else if (!stuck && supervisor->stuck) {
        log_line("no thread is stuck any more");
        sd_notify(0, "STATUS=Serving");
    }
    supervisor->stuck = stuck;
    if (!stuck)
        sd_notify(0, "WATCHDOG=1");
}

void supervisor_ready(struct supervisor *supervisor, uv_loop_t *loop) {
    uint64_t period_us;
    if (sd_watchdog_enabled(0, &period_us) > 0) {
        uint64_t pace_ms = max_u64(period_us / 1000 / CHECKS_IN_PERIOD, 1);
        uv_timer_init(loop, &supervisor->timer);
        uv_timer_start(&supervisor->timer, on_check, pace_ms, pace_ms);
    }
    sd_notify(0, "READY=1\nSTATUS=Serving");
}

void supervisor_stopping(void) {
    sd_notify(0, "STOPPING=1\nSTATUS=Flushing writers");
}

void supervisor_disown(void) {
    static const char *const variables[] = {"NOTIFY_SOCKET", "WATCHDOG_USEC", "LISTEN_FDS",
                                            "JOURNAL_STREAM"};
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        unsetenv(variables[i]);
}
