#undef _FILE_OFFSET_BITS /* It would rename mmap(). */
#include "tests/faults/faults.h"

#include <dlfcn.h>
#include <errno.h>
#include <jansson.h>
#include <lmdb.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PLACES 8192
#define NEW_PLACE (-1)
/* The sanitizer allocates before it is ready to check anything. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))
#define FAILS(number) fails(__func__, __builtin_return_address(0), number)

static _Atomic int64_t countdown;
static const char *_Atomic failed;
static _Atomic uintptr_t places[PLACES];
static _Thread_local bool spared;

void faults_arm(uint64_t nth) {
    countdown = (int64_t)nth;
}

void faults_arm_new_place(void) {
    countdown = NEW_PLACE;
}

const char *faults_disarm(void) {
    countdown = 0;
    return atomic_exchange(&failed, NULL);
}

EARLY static bool fails(const char *name, const void *caller, int number) {
    int64_t left = spared ? 0 : countdown;
    if (left == NEW_PLACE) {
        size_t at = (uintptr_t)caller % PLACES;
        while (places[at] && places[at] != (uintptr_t)caller)
            at = (at + 1) % PLACES;
        if (places[at] || !atomic_compare_exchange_strong(&countdown, &left, 0))
            return false;
        places[at] = (uintptr_t)caller;
    } else {
        while (left > 0 && !atomic_compare_exchange_weak(&countdown, &left, left - 1))
            continue;
        if (left != 1)
            return false;
    }
    failed = name;
    errno = number;
    return true;
}

/* The sanitizer's function if there is one, else the library's. */
#define REAL(name)                         \
    static __typeof__(name) *_Atomic real; \
    if (!real)                             \
    real = (__typeof__(name) *)dlsym(RTLD_NEXT, #name)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
EARLY void *malloc(size_t size) {
    REAL(malloc);
    return FAILS(ENOMEM) ? NULL : real(size);
}

EARLY void *calloc(size_t count, size_t size) {
    REAL(calloc);
    return FAILS(ENOMEM) ? NULL : real(count, size);
}

EARLY void *realloc(void *old, size_t size) {
    REAL(realloc);
    return FAILS(ENOMEM) ? NULL : real(old, size);
}

void *aligned_alloc(size_t alignment, size_t size) {
    REAL(aligned_alloc);
    return FAILS(ENOMEM) ? NULL : real(alignment, size);
}

int posix_memalign(void **out, size_t alignment, size_t size) {
    REAL(posix_memalign);
    return FAILS(ENOMEM) ? ENOMEM : real(out, alignment, size);
}

char *strdup(const char *text) {
    REAL(strdup);
    return FAILS(ENOMEM) ? NULL : real(text);
}

char *strndup(const char *text, size_t size) {
    REAL(strndup);
    return FAILS(ENOMEM) ? NULL : real(text, size);
}

void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    REAL(mmap);
    return FAILS(ENOMEM) ? MAP_FAILED : real(address, size, protection, flags, fd, offset);
}

void *mmap64(void *address, size_t size, int protection, int flags, int fd, off64_t offset) {
    REAL(mmap64);
    return FAILS(ENOMEM) ? MAP_FAILED : real(address, size, protection, flags, fd, offset);
}

int memfd_create(const char *name, unsigned flags) {
    REAL(memfd_create);
    return FAILS(EMFILE) ? -1 : real(name, flags);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*work)(void *),
                   void *context) {
    REAL(pthread_create);
    return FAILS(EAGAIN) ? EAGAIN : real(thread, attributes, work, context);
}

/* The sanitizer calls this in each new thread, and gives up if it cannot allocate. */
EARLY int pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes) {
    spared = true;
    REAL(pthread_getattr_np);
    int code = real(thread, attributes);
    spared = false;
    return code;
}

/* Jansson 2.14 overruns a buffer if it cannot grow it while parsing, so a parse fails as a whole.
 */
json_t *json_loadb(const char *text, size_t size, size_t flags, json_error_t *problem) {
    REAL(json_loadb);
    if (problem)
        *problem = (json_error_t){0};
    if (FAILS(ENOMEM))
        return NULL;
    spared = true;
    json_t *value = real(text, size, flags, problem);
    spared = false;
    return value;
}

json_t *json_loads(const char *text, size_t flags, json_error_t *problem) {
    return json_loadb(text, strlen(text), flags, problem);
}

/* Nothing here outlives a power cut, so the syncs that succeed need not wait for the disk. */
int fsync(int fd) {
    (void)fd;
    return FAILS(EIO) ? -1 : 0;
}

int fdatasync(int fd) {
    (void)fd;
    return FAILS(EIO) ? -1 : 0;
}

int mdb_txn_commit(MDB_txn *txn) {
    REAL(mdb_txn_commit);
    if (!FAILS(EIO))
        return real(txn);
    mdb_txn_abort(txn);
    return EIO;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
