#include "client/lib/core/process.h"

#include "proto/ring.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct owned_fd *owned_fds;
static unsigned generation;

static void before_fork(void) {
    pthread_mutex_lock(&lock);
}

static void in_parent(void) {
    pthread_mutex_unlock(&lock);
}

static void in_child(void) {
    for (; owned_fds; owned_fds = owned_fds->next) {
        close(owned_fds->fd);
        owned_fds->open = false;
    }
    generation++;
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}

unsigned process_generation(void) {
    return generation;
}

void owned_fd_adopt(struct owned_fd *owned, int fd) {
    pthread_mutex_lock(&lock);
    *owned = (struct owned_fd){true, fd, owned_fds, &owned_fds};
    if (owned->next)
        owned->next->previous = &owned->next;
    owned_fds = owned;
    pthread_mutex_unlock(&lock);
}

void owned_fd_close(struct owned_fd *owned) {
    if (!owned->open)
        return;
    pthread_mutex_lock(&lock);
    *owned->previous = owned->next;
    if (owned->next)
        owned->next->previous = owned->previous;
    close(owned->fd);
    owned->open = false;
    pthread_mutex_unlock(&lock);
}

int mapping_open(struct mapping *mapping, int fd, struct error *err) {
    if (fd < 0)
        return FAIL(err, CODE_PROTOCOL, "the daemon sent no shared memory");
    struct stat file;
    void *base = fstat(fd, &file) ? MAP_FAILED : ring_map(fd, (size_t)file.st_size);
    int code =
        base == MAP_FAILED ? FAIL_ERRNO(err, "cannot map the daemon's shared memory") : CODE_OK;
    close(fd);
    TRY(code);
    madvise(base, (size_t)file.st_size, MADV_DONTFORK);
    madvise(base, (size_t)file.st_size, MADV_DONTDUMP);
    *mapping = (struct mapping){base, (size_t)file.st_size, generation};
    return CODE_OK;
}

bool mapping_is_live(const struct mapping *mapping) {
    return mapping->base && mapping->generation == generation;
}

void mapping_close(struct mapping *mapping) {
    if (mapping_is_live(mapping))
        munmap(mapping->base, mapping->size);
    *mapping = (struct mapping){0};
}
