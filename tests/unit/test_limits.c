/* The memory and CPUs that a cgroup or a Slurm job allows. */
#include "proto/cgroup.h"
#include "proto/slurm.h"
#include "tests/support/c/check.h"
#include "tests/support/c/scratch.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *put_file(const char *root, const char *name, const char *text) {
    static char path[4400];
    snprintf(path, sizeof path, "%s/%s", root, name);
    FILE *file = text ? fopen(path, "w") : NULL;
    REQUIRE(text ? file && fputs(text, file) >= 0 && fclose(file) == 0 : mkdir(path, 0700) == 0);
    return path;
}

TEST(the_lowest_cgroup_limit_counts) {
    char *root = scratch_make();
    put_file(root, "a", NULL);
    put_file(root, "a/b", NULL);
    put_file(root, "a/b/memory.max", "max\n");
    put_file(root, "a/memory.max", "3000\n");
    put_file(root, "memory", NULL);
    put_file(root, "memory/memory.limit_in_bytes", "5000\n");
    assert_int_equal(cgroup_memory_limit(put_file(root, "self", "0::/a/b\n"), root), 3000);
    put_file(root, "a/b/memory.high", "2000\n");
    assert_int_equal(cgroup_memory_limit(put_file(root, "self", "0::/a/b\n"), root), 2000);
    assert_int_equal(
        cgroup_memory_limit(put_file(root, "self", "2:cpu:/a\n4:memory:/not/here\n0::/\n"), root),
        5000);
    assert_int_equal(cgroup_memory_limit(put_file(root, "self", "nonsense\n"), root),
                     sysconf(_SC_PHYS_PAGES) * getpagesize());
    scratch_remove(root);
}

static cpu_set_t bound_with(const char *type, const char *list) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(9, &cpus);
    setenv("SLURM_CPU_BIND_TYPE", type, 1);
    setenv("SLURM_CPU_BIND_LIST", list, 1);
    slurm_add_bound_cpus(&cpus, sizeof cpus);
    return cpus;
}

TEST(the_masks_of_all_tasks_are_added) {
    static const size_t expected[] = {0, 1, 6, 7, 9, 68};
    cpu_set_t cpus = bound_with("mask_cpu:", "0x03,0xC0,0x100000000000000000");
    assert_int_equal(CPU_COUNT(&cpus), 6);
    for (size_t i = 0; i < 6; i++)
        assert_true(CPU_ISSET(expected[i], &cpus));
    cpus = bound_with("mask_ldom:", "0x03");
    assert_int_equal(CPU_COUNT(&cpus), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_lowest_cgroup_limit_counts),
        cmocka_unit_test(the_masks_of_all_tasks_are_added),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
