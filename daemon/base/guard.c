#include "daemon/base/guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

struct guard {
    sigjmp_buf start;
    bool any_fault;
};

static _Thread_local struct guard *volatile current;
static struct sigaction earlier[2];

static void on_fault(int number, siginfo_t *info, void *context) {
    (void)context;
    bool was_sent = info->si_code <= 0;
    if (current && !was_sent && (number == SIGBUS || current->any_fault))
        guard_escape();
    /* A fault happens again on return, and so is reported where it is. */
    sigaction(number, &earlier[number == SIGSEGV], NULL);
    if (was_sent)
        raise(number);
}

static void install(void) {
    /* SA_NODEFER leaves the signal mask alone, so sigsetjmp need not make a system call for it. */
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_NODEFER | SA_SIGINFO};
    sigaction(SIGBUS, &action, &earlier[0]);
    sigaction(SIGSEGV, &action, &earlier[1]);
}

static bool completes(guarded *body, void *context, bool any_fault, int *code, struct error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    struct guard here, *outer = current;
    here.any_fault = any_fault;
    if (sigsetjmp(here.start, 0)) {
        current = outer;
        return false;
    }
    current = &here;
    *code = body(context, err);
    current = outer;
    return true;
}

int guard_run(guarded *body, void *context, struct error *err) {
    int code;
    if (completes(body, context, false, &code, err))
        return code;
    return FAIL(err, CODE_DAMAGED, "a segment was truncated or became unreadable while in use");
}

bool guard_survives(guarded *body, void *context, int *result) {
    return completes(body, context, true, result, NULL);
}

void guard_escape(void) {
    if (current)
        siglongjmp(current->start, 1);
}
