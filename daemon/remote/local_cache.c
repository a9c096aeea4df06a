#include "daemon/remote/local_cache.h"

#include "daemon/base/files.h"
#include "proto/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define PREFIX "object-"
#define ROUNDING (8 * KIB)    /* What the file system may add to a range. */
#define LEFT_FREE (256 * MIB) /* Of the disk, for the datasets that are stored on it. */

static struct path name_of(const struct object *object) {
    struct path name;
    snprintf(name.text, sizeof name.text, PREFIX "%.32s",
             phrase_hex(object->id.bytes, HASH_BYTES).text);
    return name;
}

static void delete_file(struct local_cache *cache, const char *name) {
    struct stat file;
    if (fstatat(cache->folder, name, &file, 0) != 0 || unlinkat(cache->folder, name, 0) != 0)
        return;
    uint64_t used = cache->used, bytes = (uint64_t)file.st_blocks * 512;
    while (!atomic_compare_exchange_weak(&cache->used, &used, used - min_u64(used, bytes)))
        continue;
}

static int trim(int folder UNUSED, const char *name, void *context) {
    struct local_cache *cache = context;
    if (cache->used > cache->size && strncmp(name, PREFIX, strlen(PREFIX)) == 0)
        delete_file(cache, name);
    return CODE_OK;
}

void local_cache_resize(struct local_cache *cache, uint64_t size) {
    cache->size = size;
    cache->used = files_disk_bytes(cache->folder, PREFIX);
    files_each(cache->folder, trim, cache, NULL);
}

int local_cache_find(const struct local_cache *cache, const struct object *object, uint64_t offset,
                     uint64_t length, struct byte_span *missing) {
    int fd = cache->size ? openat(cache->folder, name_of(object).text, O_RDONLY | O_CLOEXEC) : -1;
    const off_t end = (off_t)(offset + length);
    off_t hole = fd < 0 ? -1 : lseek(fd, (off_t)offset, SEEK_HOLE), data = end;
    *missing = (struct byte_span){hole < 0 ? offset : min_u64((uint64_t)hole, (uint64_t)end), 0};
    while (hole >= 0 && hole < end && (data = lseek(fd, hole, SEEK_DATA)) >= 0 && data < end)
        hole = lseek(fd, data, SEEK_HOLE);
    missing->end = (uint64_t)(hole >= end && data >= 0 && data < end ? data : end);
    return fd;
}

int local_cache_admit(struct local_cache *cache, const struct object *object, uint64_t length) {
    uint64_t used = cache->used, cost = length ? length + ROUNDING : 0;
    if (!cache->size || files_check_room(cache->folder, cost + LEFT_FREE, "", NULL) != CODE_OK)
        return -1;
    do {
        if (!span_fits(used, cost, cache->size))
            return -1;
    } while (!atomic_compare_exchange_weak(&cache->used, &used, used + cost));
    return openat(cache->folder, name_of(object).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
}
