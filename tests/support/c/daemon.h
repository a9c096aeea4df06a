/* A real daemon for each test. It is built with the same sanitizers, and must exit cleanly.
 * $LATENTD_TEST_FLAGS may have up to two more flags for it. */
#pragma once

#include "latentd.h"
#include "tests/support/c/check.h"

#include <sys/types.h>

enum { THREADS = 4 };

extern _Thread_local latentd_error err;
extern char socket_path[4200];
extern pid_t daemon_pid;
extern latentd_client *client;

void start_daemon(void);
/* Gives its wait status. */
int stop_daemon(int signal_number);

int set_up(void **state);
int tear_down(void **state);
#define WITH_DAEMON(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

/* Runs `work` on each of THREADS threads, with a pointer to its uint32_t number. */
void on_threads(void *(*work)(void *));
