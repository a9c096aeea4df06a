/* Each chunk is its own unsynced LMDB commit, and the kernel is told to start writing as chunks
 * arrive. So little memory is dirty, the disk works while the next chunks are hashed, and a sync
 * waits only for the last few. A crash may spoil the tree of a segment that was open; that loses
 * nothing, because readers use pages named by the index and LMDB never opens a segment twice. */
#include "daemon/segment/appender.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRITEBACK_BYTES (4 * MIB)
#define TREE_ALLOWANCE (512 * KIB)

struct appender {
    int folder;
    uint32_t segment;
    uint64_t dataset_seed;
    uint64_t capacity;
    MDB_env *env;
    int fd; /* LMDB's. */
    size_t lmdb_page;
    uint64_t chunks;
    uint64_t end;      /* Of the last chunk. */
    uint64_t written;  /* Writeback has been started up to here. */
    uint64_t prepared; /* Huge pages wait in the page cache up to here. */
};

static int open_env(struct appender *appender) {
    struct path name = segment_name(appender->segment);
    int fd = openat(appender->folder, name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return errno;
    close(fd);
    MDB_stat stat = {0};
    int cause = mdb_env_create(&appender->env);
    if (!cause)
        cause = mdb_env_set_mapsize(appender->env, appender->capacity);
    if (!cause)
        cause = mdb_env_open(appender->env, files_path(appender->folder, name.text).text,
                             MDB_NOSUBDIR | MDB_NOLOCK | MDB_NOSYNC | MDB_NORDAHEAD, 0600);
    if (!cause)
        cause = mdb_env_get_fd(appender->env, &appender->fd);
    if (!cause)
        cause = mdb_env_stat(appender->env, &stat);
    if (!cause && fsync(appender->folder) != 0)
        cause = errno;
    appender->lmdb_page = stat.ms_psize;
    return cause;
}

int appender_create(int folder, uint32_t segment, uint64_t dataset_seed, uint64_t capacity,
                    struct appender **out, struct error *err) {
    struct appender *appender = malloc(sizeof *appender);
    if (!appender)
        return FAIL_MEMORY(err);
    *appender = (struct appender){
        .folder = folder, .segment = segment, .dataset_seed = dataset_seed, .capacity = capacity};
    int cause = open_env(appender);
    if (cause) {
        appender_close(appender);
        return FAIL_WRITE(err, folder, cause, "a new segment");
    }
    *out = appender;
    return CODE_OK;
}

void appender_close(struct appender *appender) {
    if (!appender)
        return;
    mdb_env_close(appender->env);
    free(appender);
}

uint32_t appender_segment(const struct appender *appender) {
    return appender->segment;
}

uint64_t appender_size(const struct appender *appender) {
    return appender->end;
}

bool appender_has_room(const struct appender *appender) {
    return appender->end + CHUNK_BYTES + TREE_ALLOWANCE <= appender->capacity;
}

static void format_chunk(const struct appender *appender, MDB_val value, const uint8_t *bytes,
                         size_t size) {
    const size_t sums_size = CHUNK_PAGE - CHUNK_SUMS_OFFSET;
    uint8_t *sums = value.mv_data, *payload = sums + sums_size;
    memset(sums, 0, sums_size);
    memcpy(payload, bytes, size);
    memset(payload + size, 0, value.mv_size - sums_size - size);
    for (size_t page = 0; page * CHUNK_PAGE < size; page++) {
        uint64_t sum = chunk_page_sum(payload + page * CHUNK_PAGE, appender->dataset_seed,
                                      appender->segment, page);
        memcpy(sums + page * sizeof sum, &sum, sizeof sum);
    }
}

/* LMDB has no call for a value's place in the file, but its page header starts with the page
 * number. Reading the sums back from there proves the guess before the index relies on it. */
static int put_chunk(struct appender *appender, const void *bytes, size_t size, uint64_t *start) {
    uint64_t name = htobe64(appender->chunks), sum = 0, found;
    size_t span = round_up(CHUNK_PAGE + size, appender->lmdb_page), page = 0;
    MDB_val key = {sizeof name, &name}, value = {.mv_size = span - CHUNK_SUMS_OFFSET};
    MDB_txn *txn;
    MDB_dbi table;
    int cause = mdb_txn_begin(appender->env, NULL, 0, &txn);
    if (cause)
        return cause;
    cause = mdb_dbi_open(txn, NULL, 0, &table);
    if (!cause)
        cause = mdb_put(txn, table, &key, &value, MDB_RESERVE | MDB_APPEND);
    if (cause) {
        mdb_txn_abort(txn);
        return cause;
    }
    format_chunk(appender, value, bytes, size);
    memcpy(&page, (uint8_t *)value.mv_data - CHUNK_SUMS_OFFSET, sizeof page);
    memcpy(&sum, value.mv_data, sizeof sum);
    cause = mdb_txn_commit(txn);
    if (cause)
        return cause;
    *start = page * appender->lmdb_page;
    if (pread(appender->fd, &found, sizeof found, (off_t)(*start + CHUNK_SUMS_OFFSET)) !=
            sizeof found ||
        found != sum)
        return MDB_VERSION_MISMATCH;
    appender->chunks++;
    appender->end = max_u64(appender->end, *start + span);
    return 0;
}

/* The kernel sizes cached pages by the write that first touches them, and LMDB's are small and
 * unaligned. Faulting the file's next hole in as a huge page gives them one to land in, and random
 * rows are then gathered a third faster. It is only a hint, and small segments do without. */
static void prepare_huge_pages(struct appender *appender) {
    uint64_t start = max_u64(appender->prepared, round_up(appender->end, HUGE_PAGE));
    uint64_t end = round_up(appender->end + CHUNK_BYTES + TREE_ALLOWANCE, HUGE_PAGE);
    if (start == 0 || start >= end || ftruncate(appender->fd, (off_t)end) != 0)
        return;
    appender->prepared = end;
    void *hole = mmap(NULL, end - start, PROT_READ, MAP_SHARED, appender->fd, (off_t)start);
    if (hole == MAP_FAILED)
        return;
    if (madvise(hole, end - start, MADV_HUGEPAGE) == 0 &&
        madvise(hole, end - start, MADV_RANDOM) == 0)
        madvise(hole, end - start, MADV_POPULATE_READ);
    munmap(hole, end - start);
}

int appender_append(struct appender *appender, const void *bytes, size_t size, struct extent *where,
                    struct error *err) {
    uint64_t start = 0;

    prepare_huge_pages(appender);
    int cause = put_chunk(appender, bytes, size, &start);
    if (cause)
        return FAIL_WRITE(err, appender->folder, cause, "a segment");
    where->segment = appender->segment;
    where->page = (uint32_t)(start / CHUNK_PAGE);

    uint64_t whole = appender->end / WRITEBACK_BYTES * WRITEBACK_BYTES;
    if (whole > appender->written) {
        sync_file_range(appender->fd, (off_t)appender->written, (off_t)(whole - appender->written),
                        SYNC_FILE_RANGE_WRITE);
        appender->written = whole;
    }
    return CODE_OK;
}

int appender_sync(struct appender *appender, struct error *err) {
    int cause = mdb_env_sync(appender->env, 1);
    return cause ? FAIL_WRITE(err, appender->folder, cause, "a segment") : CODE_OK;
}

bool appender_is_in_place(const struct appender *appender) {
    struct stat ours, named;
    return fstat(appender->fd, &ours) == 0 &&
           fstatat(appender->folder, segment_name(appender->segment).text, &named, 0) == 0 &&
           ours.st_ino == named.st_ino && (uint64_t)named.st_size >= appender->end;
}

int appender_reopen(const struct appender *appender) {
    return openat(appender->folder, segment_name(appender->segment).text, O_WRONLY | O_CLOEXEC);
}
