#include "daemon/store/guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static _Thread_local sigjmp_buf *volatile escape;

static void on_bus_error(int number) {
    if (escape)
        siglongjmp(*escape, 1);
    signal(number, SIG_DFL);
    raise(number);
}

static void install(void) {
    /* SA_NODEFER leaves the signal mask alone, so sigsetjmp need not make a system call for it. */
    struct sigaction action = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER};
    sigaction(SIGBUS, &action, NULL);
}

int guard_run(int (*body)(void *context, struct error *err), void *context, struct error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        return FAIL(err, CODE_DAMAGED, "a segment was truncated or became unreadable while in use");
    }
    escape = &here;
    int code = body(context, err);
    escape = NULL;
    return code;
}
