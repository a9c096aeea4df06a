#include "tests/support/c/daemon.h"

#include "tests/support/c/scratch.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

_Thread_local latentd_error err;
static char *folder;
char socket_path[4200];
pid_t daemon_pid;
latentd_client *client;

void start_daemon(void) {
    char *program = getenv("LATENTD_PROGRAM");
    char *arguments[8] = {"latentd", "--store", folder, "--threads", "3"};
    char *flags = getenv("LATENTD_TEST_FLAGS");
    REQUIRE(program && (daemon_pid = fork()) >= 0);
    if (daemon_pid)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* Some tests end their process on purpose. */
    for (size_t i = 5; flags && i < 7; i++)
        arguments[i] = strsep(&flags, " ");
    execv(program, arguments);
    _exit(EXIT_FAILURE);
}

int stop_daemon(int signal_number) {
    int status = -1;
    REQUIRE(kill(daemon_pid, signal_number) == 0 && waitpid(daemon_pid, &status, 0) == daemon_pid);
    return status;
}

int set_up(void **state) {
    (void)state;
    folder = scratch_make();
    snprintf(socket_path, sizeof socket_path, "%s/latentd.sock", folder);
    start_daemon();
    latentd_options options = {.struct_size = sizeof options, .socket = socket_path};
    for (int attempt = 0; latentd_connect(&options, &client, &err) != LATENTD_OK; attempt++)
        REQUIRE(attempt < 2000 && usleep(10000) == 0);
    return 0;
}

int tear_down(void **state) {
    (void)state;
    latentd_disconnect(client);
    assert_int_equal(stop_daemon(SIGTERM), 0);
    scratch_remove(folder);
    return 0;
}

void on_threads(void *(*work)(void *)) {
    pthread_t threads[THREADS];
    uint32_t numbers[THREADS];
    for (uint32_t i = 0; i < THREADS; i++) {
        numbers[i] = i;
        REQUIRE(pthread_create(&threads[i], NULL, work, &numbers[i]) == 0);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}
