#include "daemon/dataset/table.h"

#include "daemon/base/task.h"
#include "proto/bounds.h"
#include "proto/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEADER_BYTES 64 /* A checksum, padded so that the data starts on a cache line. */
#define TABLES_KEPT 16
#define PREFIX "table-"
#define LARGEST_IN_MEMORY \
    GIB /* No budget counts it, and the kernel would rather kill than refuse. */

static struct path table_name(struct hash recipe) {
    struct path name;
    snprintf(name.text, sizeof name.text, PREFIX "%.32s",
             phrase_hex(recipe.bytes, HASH_BYTES).text);
    return name;
}

static uint64_t *header(const struct table *table) {
    return (uint64_t *)table->data - HEADER_BYTES / sizeof(uint64_t);
}

static uint64_t checksum(const struct table *table, const struct table_folder *tables,
                         struct hash recipe) {
    return hash_checksum(table->data, table->size,
                         hash_checksum(&recipe, sizeof recipe, tables->seed));
}

static bool map(struct table *table, int fd, size_t size, int protection) {
    uint8_t *base = mmap(NULL, HEADER_BYTES + size, protection, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return false;
    if (table->data)
        munmap(header(table), HEADER_BYTES + table->size);
    table->data = base + HEADER_BYTES;
    table->size = size;
    return true;
}

static bool table_open(struct table *table, const struct table_folder *tables, struct hash recipe) {
    *table = (struct table){0};
    int fd = openat(tables->folder, table_name(recipe).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    struct stat file;
    bool good = fstat(fd, &file) == 0 && file.st_size >= HEADER_BYTES &&
                map(table, fd, (size_t)file.st_size - HEADER_BYTES, PROT_READ) &&
                *header(table) == checksum(table, tables, recipe);
    if (good)
        futimens(fd, NULL);
    else
        table_close(table);
    close(fd);
    return good;
}

/* Space is reserved first: a store into a hole on a full disk would raise SIGBUS. */
static bool reserve_and_map(struct table *table, int fd, size_t size) {
    off_t total = (off_t)(HEADER_BYTES + size);
    return fd >= 0 && posix_fallocate(fd, 0, total) == 0 && ftruncate(fd, total) == 0 &&
           map(table, fd, size, PROT_READ | PROT_WRITE);
}

int table_resize(struct table *table, size_t size, struct error *err) {
    /* Asking for more than there is would fill the disk for a moment, and fail others' writes. */
    if (table->building && !table->in_memory &&
        files_check_room(table->fd, size - min_u64(size, table->size), "a table", NULL) ==
            CODE_OK &&
        reserve_and_map(table, table->fd, size))
        return CODE_OK;
    if (size > LARGEST_IN_MEMORY)
        return FAIL(err, CODE_IO,
                    "the store's disk has no room for a table of %s, and memory holds those up to "
                    "%s; free some space",
                    phrase_size(size).text, phrase_size(LARGEST_IN_MEMORY).text);
    struct table moved = {.fd = memfd_create("latentd-table", MFD_CLOEXEC), .in_memory = true};
    moved.building = moved.fd >= 0;
    if (!reserve_and_map(&moved, moved.fd, size)) {
        table_close(&moved);
        return FAIL(err, CODE_NO_MEMORY, "neither disk nor memory has room for a table of %s",
                    phrase_size(size).text);
    }
    if (table->data)
        memcpy(moved.data, table->data, min_u64(size, table->size));
    table_close(table);
    *table = moved;
    return CODE_OK;
}

int table_create(struct table *table, const struct table_folder *tables, size_t size,
                 struct error *err) {
    int fd = files_open_unnamed(tables->folder);
    *table = (struct table){.fd = fd, .building = fd >= 0};
    return table_resize(table, size, err);
}

/* For a file system that cannot name an unnamed file. The table moves into the copy, and one that a
 * crash has cut short fails its checksum. */
static bool keep_copy(struct table *table, int folder, const char *name) {
    if (table->in_memory || files_check_room(folder, table->size, "a table", NULL) != CODE_OK)
        return false;
    int fd = openat(folder, name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd < 0)
        return false;
    size_t done = 0, size = HEADER_BYTES + table->size;
    for (ssize_t wrote;
         done < size && (wrote = write(fd, (uint8_t *)header(table) + done, size - done)) > 0;)
        done += (size_t)wrote;
    if (done == size)
        map(table, fd, table->size, PROT_READ);
    else
        unlinkat(folder, name, 0);
    close(fd);
    return done == size;
}

bool table_folder_has_room(const struct table_folder *tables, uint64_t bytes) {
    uint64_t quota = tables->quota_bytes;
    return !quota || span_fits(files_disk_bytes(tables->folder, ""), bytes, quota);
}

void tables_trim(int folder, unsigned kept) {
    struct file_usage usage;
    do
        usage = files_usage(folder, PREFIX);
    while (usage.count > kept && unlinkat(folder, usage.oldest.text, 0) == 0);
}

/* Ends the building, and keeps the file for later if it can. */
static void table_keep(struct table *table, const struct table_folder *tables, struct hash recipe) {
    *header(table) = checksum(table, tables, recipe);
    struct path name = table_name(recipe);
    unlinkat(tables->folder, name.text, 0);
    futimens(table->fd, NULL); /* However long it took, it is the one used last. */
    if (table_folder_has_room(tables, round_up(HEADER_BYTES + table->size, 64 * KIB)) &&
        (linkat(AT_FDCWD, files_path(table->fd, "").text, tables->folder, name.text,
                AT_SYMLINK_FOLLOW) == 0 ||
         keep_copy(table, tables->folder, name.text)))
        tables_trim(tables->folder, TABLES_KEPT);
    close(table->fd);
    table->building = false;
}

int table_open_or_build(struct table *table, const struct table_folder *tables, struct hash recipe,
                        table_builder *build, void *context, struct error *err) {
    if (table_open(table, tables, recipe))
        return CODE_OK;
    TRY(build(context, err));
    table_keep(table, tables, recipe);
    return CODE_OK;
}

int table_obtain(struct table *table, const struct table_folder *tables, struct hash recipe,
                 const char *what, table_builder *build, void *context, struct error *err) {
    if (table_open(table, tables, recipe))
        return CODE_OK;
    struct task task = {.owner = tables, .recipe = recipe, .what = what, .dataset = tables->name};
    TRY(task_begin(&task, err));
    int code = table_open_or_build(table, tables, recipe, build, context, err);
    task_end(&task);
    return code;
}

void table_close(struct table *table) {
    if (table->data)
        munmap(header(table), HEADER_BYTES + table->size);
    if (table->building)
        close(table->fd);
    *table = (struct table){0};
}
