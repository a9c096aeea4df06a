/* The check of an index's pages must pass whatever LMDB itself writes, and readers must not run
 * out. */
#include "daemon/base/files.h"
#include "daemon/index/index.h"
#include "daemon/index/lmdb_check.h"
#include "proto/frame.h"
#include "tests/support/c/check.h"
#include "tests/support/c/scratch.h"

#include <endian.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#define KEYS 3000
#define READER_SLOTS 512
#define READERS (READER_SLOTS + 8)

static struct error err;
static const char *const names[] = {"info", "versions", "samples", "writers", "ledger", NULL};

/* Runs of keys come and go, so that pages split, merge and empty, some within one commit. */
static int churn(struct txn *txn, void *context, struct error *failure) {
    static const uint8_t filler[20000];
    uint64_t seed = *(uint64_t *)context;
    for (uint64_t runs = random_below(&seed, 4); runs; runs--) {
        enum table_id table = random_below(&seed, 2) ? TABLE_SAMPLES : TABLE_LOG;
        uint64_t first = random_below(&seed, KEYS), removes = random_below(&seed, 2);
        uint64_t count = random_below(&seed, random_below(&seed, 4) ? 20 : KEYS << removes);
        for (uint64_t i = 0; i < count; i++) {
            uint64_t number = (first + i) % KEYS, name[63] = {htobe64(number)};
            struct key key = {(uint8_t *)name, number % 5 ? 8 + number % 9 : sizeof name};
            Record__Sample record = RECORD__SAMPLE__INIT;
            record.meta = wire_bytes(filler, random_below(&seed, i % 16 ? 200 : sizeof filler));
            TRY(removes ? txn_delete(txn, table, key, failure)
                        : txn_put(txn, table, key, &record.base, failure));
            Record__Sample *found;
            TRY(txn_get(txn, table, key, &record__sample__descriptor, &found, failure));
            REQUIRE(removes ? !found : found && found->meta.len == record.meta.len);
            record_free(found);
        }
    }
    return CODE_OK;
}

TEST(every_commit_passes_the_check) {
    const char *wanted = getenv("LATENTD_COMMITS");
    char *path = scratch_make();
    int folder = files_open_folder(AT_FDCWD, path);
    struct index *index;
    SUCCEEDS(index_open(folder, &index, &err));
    int fd = openat(folder, INDEX_FILE, O_RDONLY | O_CLOEXEC);
    for (uint64_t commit = 1; commit <= (wanted ? strtoull(wanted, NULL, 10) : 100); commit++) {
        SUCCEEDS(index_write(index, churn, &(uint64_t){commit * 0x9e3779b97f4a7c15}, &err));
        SUCCEEDS(lmdb_check(fd, names, 0, &err));
        if (commit % 25 == 0) {
            index_close(index);
            SUCCEEDS(index_open(folder, &index, &err));
        }
    }
    index_close(index);
    close(fd);
    close(folder);
    scratch_remove(path);
}

static _Atomic unsigned readers_come, readers_failed;

/* Keeps its slot until the last readers have had time to find none. */
static int linger(struct txn *txn, void *context, struct error *failure) {
    (void)txn, (void)context, (void)failure;
    while (readers_come < READERS)
        usleep(50000);
    usleep(200000);
    return CODE_OK;
}

static void *read_index(void *index) {
    readers_come++;
    readers_failed += index_read(index, linger, NULL, NULL) != CODE_OK;
    return NULL;
}

TEST(readers_beyond_the_slots_wait_for_one) {
    char *path = scratch_make();
    int folder = files_open_folder(AT_FDCWD, path);
    struct index *index;
    pthread_t threads[READERS];
    SUCCEEDS(index_open(folder, &index, &err));
    for (size_t i = 0; i < READERS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, read_index, index) == 0);
    for (size_t i = 0; i < READERS; i++)
        pthread_join(threads[i], NULL);
    REQUIRE(readers_failed == 0);
    index_close(index);
    close(folder);
    scratch_remove(path);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_commit_passes_the_check),
                                       cmocka_unit_test(readers_beyond_the_slots_wait_for_one)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
