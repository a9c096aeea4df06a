/* What the daemon tells systemd: that it is ready, healthy or stopping. Without systemd, nothing.
 */
#pragma once

#include <uv.h>

struct supervisor {
    uv_timer_t timer;  /* First, so that it is its supervisor. The owner closes it. */
    const char *stuck; /* As last reported. */
};

/* Reports readiness, and feeds the watchdog from the loop while no thread is stuck. */
void supervisor_ready(struct supervisor *supervisor, uv_loop_t *loop);
void supervisor_stopping(void);
/* For a daemon whose environment is that of a client, which may be a service itself. */
void supervisor_disown(void);
