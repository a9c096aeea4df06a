/* Plays each act with one call failing, in the daemon or in the client. The act must give the right
 * data or an error that blames neither the data nor the caller; then the right data when it is
 * played again; and it must leave no budget, descriptor, mapping or memory behind.
 *
 *   test_faults            fails each place in the code once
 *   test_faults all [ACT]  fails the first call, then the second, and so on to the last */
#include "daemon/base/files.h"
#include "proto/bounds.h"
#include "tests/faults/faults.h"
#include "tests/support/c/acts.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define HANG_SECONDS 120

static int count_one(int folder, const char *name, void *count) {
    (void)folder, (void)name;
    ++*(unsigned *)count;
    return CODE_OK;
}

/* Descriptors, and mappings of rings and of the store's files. */
static unsigned count_held(void) {
    unsigned count = 0;
    char line[4400];
    int folder = files_open_folder(AT_FDCWD, "/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps && files_each(folder, count_one, &count, NULL) == CODE_OK);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "/datasets/") || strstr(line, "memfd:");
    fclose(maps);
    close(folder);
    return count;
}

/* The socket of a session that has ended closes a moment later. */
static void check_all_is_back(unsigned held) {
    stage_check_idle();
    stage_clear();
    for (unsigned tries = 0; count_held() > held; tries++)
        CHECK(tries < 30000 && usleep(1000) == 0);
}

static void expect(bool good, const struct act *act, uint64_t nth, const char *call,
                   const char *what, const struct scene *scene) {
    if (good)
        return;
    fprintf(stderr, "'%s' with %s failing in trial %" PRIu64 ": %s (%s)\n", act->title,
            call ? call : "nothing", nth, what, scene->err.message);
    abort();
}

static bool blames_the_machine(latentd_status code) {
    return code == LATENTD_NO_MEMORY || code == LATENTD_IO || code == LATENTD_UNAVAILABLE;
}

static uint64_t sweep(const struct act *act, bool all, uint64_t *errors) {
    struct scene scene;
    unsigned held = count_held();
    stage_restore(act->dataset);
    expect(act_play(act, &scene) == LATENTD_OK, act, 0, NULL, "it failed", &scene);
    uint64_t due = scene.sum;
    check_all_is_back(held);
    for (uint64_t nth = 1;; nth++) {
        alarm(HANG_SECONDS);
        stage_restore(act->dataset);
        if (all)
            faults_arm(nth);
        else
            faults_arm_new_place();
        latentd_status code = act_play(act, &scene);
        const char *call = faults_disarm();
        if (code == LATENTD_OK) {
            expect(scene.sum == due, act, nth, call, "wrong data", &scene);
        } else {
            expect(call && blames_the_machine(code) && code == scene.err.status &&
                       *scene.err.message,
                   act, nth, call, "the wrong error", &scene);
            stage_check_idle();
            expect(act_play(act, &scene) == LATENTD_OK && scene.sum == due, act, nth, call,
                   "it did not recover", &scene);
            ++*errors;
        }
        check_all_is_back(held);
        if (!call)
            return nth - 1;
    }
}

int main(int argc, char **argv) {
    uint64_t faults = 0, errors = 0;
    for (int from_disk = 0; from_disk < 2; from_disk++) {
        stage_start(from_disk ? 0 : GIB);
        acts_prepare();
        for (const struct act *act = acts; act < acts + act_count; act++) {
            if ((from_disk && !act->streams) || (argc > 2 && strcmp(argv[2], act->title) != 0))
                continue;
            uint64_t count = sweep(act, argc > 1, &errors);
            printf("%s%s: %" PRIu64 " faults\n", act->title, from_disk ? ", from disk" : "", count);
            fflush(stdout);
            faults += count;
        }
        stage_stop();
    }
    printf("%" PRIu64 " faults, of which %" PRIu64 " reached the caller\n", faults, errors);
    return errors ? EXIT_SUCCESS : EXIT_FAILURE;
}
