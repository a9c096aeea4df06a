/* A file is a checksum and then a Record__Version or a Record__Join. */
#include "daemon/select/view_files.h"

#include "daemon/base/files.h"
#include "daemon/catalog/store.h"
#include "daemon/dataset/versions.h"
#include "proto/frame.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FOLDER "views"
#define MOST_FILES 4096

static struct path name_of(const struct dataset *dataset, const char *prefix, struct hash digest) {
    struct path name;
    snprintf(name.text, sizeof name.text, "%.5s%u-%.32s-%.32s", prefix,
             dataset->record->creator_uid, phrase_hex(dataset->id, sizeof dataset->id).text,
             phrase_hex(digest.bytes, HASH_BYTES).text);
    return name;
}

static void make_room(int folder, uint64_t bytes) {
    struct file_usage usage;
    do
        usage = files_usage(folder, "");
    while ((usage.count >= MOST_FILES || usage.bytes + bytes > VIEW_FILES_BYTES) &&
           unlinkat(folder, usage.oldest.text, 0) == 0);
}

static int write_file(int folder, const char *name, const uint8_t *bytes, size_t size,
                      struct error *err) {
    char draft[32];
    snprintf(draft, sizeof draft, "draft-%ld", syscall(SYS_gettid));
    make_room(folder, size);
    int fd = openat(folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    errno = fd < 0 ? errno : ENOSPC;
    bool written = fd >= 0 && write(fd, bytes, size) == (ssize_t)size && fdatasync(fd) == 0 &&
                   renameat(folder, draft, folder, name) == 0;
    int code = written ? files_sync(folder, err) : FAIL_WRITE(err, folder, errno, "a view");
    unlinkat(folder, draft, 0);
    if (fd >= 0)
        close(fd);
    return code;
}

static int put(struct dataset *dataset, uint32_t uid, struct path name,
               const ProtobufCMessage *record, struct error *err) {
    int store = store_folder(dataset->store);
    char path[32];
    snprintf(path, sizeof path, FOLDER "/%u", uid);
    mkdirat(store, FOLDER, 0700);
    mkdirat(store, path, 0700);
    int folder = files_open_folder(store, path);
    if (folder < 0)
        return FAIL_WRITE(err, store, errno, "a view");
    size_t size = protobuf_c_message_get_packed_size(record);
    uint64_t *file = malloc(sizeof *file + size);
    int code = file ? CODE_OK : FAIL_MEMORY(err);
    if (file) {
        protobuf_c_message_pack(record, (uint8_t *)(file + 1));
        *file = hash_checksum(file + 1, size, dataset->seed);
        code = write_file(folder, name.text, (uint8_t *)file, sizeof *file + size, err);
    }
    free(file);
    close(folder);
    return code;
}

int view_files_put(struct dataset *dataset, uint32_t uid, const Record__Version *view,
                   struct error *err) {
    return put(dataset, uid, name_of(dataset, "", hash_load(view->digest.data, HASH_BYTES)),
               &view->base, err);
}

int view_files_put_join(struct dataset *dataset, uint32_t uid, struct hash digest,
                        const Record__Join *join, struct error *err) {
    return put(dataset, uid, name_of(dataset, "join-", digest), &join->base, err);
}

/* A damaged file counts as none: making its view again replaces it. */
static int read_file(int fd, uint64_t seed, const ProtobufCMessageDescriptor *type,
                     ProtobufCMessage **record, struct error *err) {
    struct stat status;
    if (fstat(fd, &status) != 0 || status.st_size < 8 || (uint64_t)status.st_size > GIB)
        return CODE_OK;
    size_t size = (size_t)status.st_size - sizeof(uint64_t);
    uint64_t *file = malloc(sizeof *file + size);
    if (!file)
        return FAIL_MEMORY(err);
    bool intact = read(fd, file, sizeof *file + size) == status.st_size &&
                  *file == hash_checksum(file + 1, size, seed);
    *record = intact ? protobuf_c_message_unpack(type, NULL, size, (uint8_t *)(file + 1)) : NULL;
    free(file);
    futimens(fd, NULL);
    return intact && !*record ? FAIL_MEMORY(err) : CODE_OK;
}

static int get(const struct dataset *dataset, const char *user, struct path name,
               const ProtobufCMessageDescriptor *type, ProtobufCMessage **record,
               struct error *err) {
    struct path path;
    snprintf(path.text, sizeof path.text, FOLDER "/%.20s/%.90s", user, name.text);
    *record = NULL;
    int fd = openat(store_folder(dataset->store), path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return CODE_OK;
    int code = read_file(fd, dataset->seed, type, record, err);
    close(fd);
    return code;
}

int view_files_get_join(struct dataset *dataset, uint32_t uid, struct hash digest,
                        Record__Join **join, struct error *err) {
    char user[16];
    ProtobufCMessage *record;
    snprintf(user, sizeof user, "%u", uid);
    int code = get(dataset, user, name_of(dataset, "join-", digest), &record__join__descriptor,
                   &record, err);
    *join = (Record__Join *)record;
    return code;
}

struct search {
    struct dataset *dataset;
    struct path name;
    Record__Version *view;
    struct error *err;
};

static int search_user(UNUSED int folder, const char *user, void *context) {
    struct search *search = context;
    ProtobufCMessage *record;
    TRY(get(search->dataset, user, search->name, &record__version__descriptor, &record,
            search->err));
    Record__Version *view = (Record__Version *)record;
    bool newer = view && (!search->view || view->number > search->view->number);
    record_free(newer ? search->view : view);
    search->view = newer ? view : search->view;
    return CODE_OK;
}

int view_files_get(struct dataset *dataset, struct hash digest, Record__Version **view,
                   struct error *err) {
    struct search search = {dataset, name_of(dataset, "", digest), NULL, err};
    Record__Version *version = NULL;
    int folder = files_open_folder(store_folder(dataset->store), FOLDER), code = CODE_OK;
    if (folder >= 0) {
        code = files_each(folder, search_user, &search, err);
        close(folder);
    }
    if (code == CODE_OK && search.view)
        code = versions_find(dataset, search.view->number, NULL, &version, err);
    /* Compacting keeps a version's samples, and numbers its segments afresh. */
    if (version)
        search.view->next_segment = version->next_segment;
    else
        record_free(search.view);
    *view = version ? search.view : NULL;
    record_free(version);
    return code == CODE_NOT_FOUND ? CODE_OK : code;
}
