#include "tests/support/c/scratch.h"

#include "tests/support/c/check.h"

#include <ftw.h>
#include <stdio.h>

char *scratch_make(void) {
    const char *parent = getenv("TMPDIR");
    char *path = NULL;
    REQUIRE(asprintf(&path, "%s/latentd-test-XXXXXX", parent ? parent : "/tmp") > 0 &&
            mkdtemp(path));
    return path;
}

static int remove_one(const char *path, const struct stat *file, int kind, struct FTW *walk) {
    (void)file, (void)kind, (void)walk;
    return remove(path);
}

void scratch_remove(char *path) {
    assert_int_equal(nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS), 0);
    free(path);
}
