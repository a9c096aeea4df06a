#include "daemon/catalog/store_root.h"

#include "daemon/dataset/dataset.h"
#include "proto/address.h"
#include "proto/file_system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define FORMAT_WORDS "latentd store format "

static int make_folders(const char *path, struct error *err) {
    char *partial = strdup(path);
    if (!partial)
        return FAIL_MEMORY(err);
    size_t size = strlen(partial);
    while (size > 1 && partial[size - 1] == '/')
        partial[--size] = '\0';
    for (size_t i = 1; i < size; i++) {
        if (partial[i] != '/')
            continue;
        partial[i] = '\0';
        mkdir(partial, 0777);
        partial[i] = '/';
    }
    int code = mkdir(partial, 0700) == 0 || errno == EEXIST
                   ? CODE_OK
                   : FAIL_ERRNO(err, "cannot make the store %s", quote(path).text);
    free(partial);
    return code;
}

static int check_file_system(const struct store_root *root, struct error *err) {
    struct statfs disk;
    if (fstatfs(root->folder, &disk) != 0)
        return FAIL_ERRNO(err, "cannot inspect the store %s", quote(root->path).text);
    const char *name = file_system_network_name((unsigned long)disk.f_type);
    if (!name)
        return CODE_OK;
    char advice[ERROR_MESSAGE_BYTES];
    file_system_advise(root->path, advice, sizeof advice);
    return FAIL(err, CODE_INVALID,
                "the store %s is on a network file system (%s), where LMDB's locks and maps are "
                "not safe; %s",
                quote(root->path).text, name, advice);
}

static int write_format(const struct store_root *root, struct error *err) {
    static const char draft[] = STORE_FORMAT_FILE ".new";
    int fd = openat(root->folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    bool done = fd >= 0 && dprintf(fd, FORMAT_WORDS "%d\n", STORE_FORMAT) > 0 && fsync(fd) == 0 &&
                renameat(root->folder, draft, root->folder, STORE_FORMAT_FILE) == 0;
    int code = done ? CODE_OK : FAIL_ERRNO(err, "cannot write in %s", quote(root->path).text);
    if (fd >= 0)
        close(fd);
    return code;
}

static int check_format(const struct store_root *root, struct error *err) {
    int fd = openat(root->folder, STORE_FORMAT_FILE, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT ? write_format(root, err)
                               : FAIL_ERRNO(err, "cannot read %s", quote(root->path).text);
    char text[64] = "";
    bool marked = read(fd, text, sizeof text - 1) > 0 &&
                  strncmp(text, FORMAT_WORDS, strlen(FORMAT_WORDS)) == 0;
    close(fd);
    if (!marked)
        return FAIL(err, CODE_DAMAGED, STORE_FORMAT_FILE " in %s does not name a store format",
                    quote(root->path).text);
    unsigned long format = strtoul(text + strlen(FORMAT_WORDS), NULL, 10);
    if (format != STORE_FORMAT)
        return FAIL(err, CODE_PROTOCOL,
                    "the store %s has format %lu, and this latentd reads %d; upgrade latentd",
                    quote(root->path).text, format, STORE_FORMAT);
    return CODE_OK;
}

static int take_lock(struct store_root *root, struct error *err) {
    root->lock = openat(root->folder, STORE_LOCK, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (root->lock < 0)
        return FAIL_ERRNO(err, "cannot write in the store %s", quote(root->path).text);
    if (flock(root->lock, LOCK_EX | LOCK_NB) == 0)
        return CODE_OK;
    if (errno == EWOULDBLOCK)
        return FAIL(err, CODE_BUSY, "another latentd already serves the store %s",
                    quote(root->path).text);
    return FAIL_ERRNO(err, "cannot lock the store %s", quote(root->path).text);
}

int store_root_open(struct store_root *root, const char *path, struct error *err) {
    *root = (struct store_root){NULL, -1, -1, -1};
    TRY(make_folders(path, err));
    root->path = realpath(path, NULL);
    root->folder = root->path ? files_open_folder(AT_FDCWD, root->path) : -1;
    if (root->folder < 0)
        return FAIL_ERRNO(err, "cannot open the store %s", quote(path).text);
    TRY(check_file_system(root, err));
    TRY(take_lock(root, err));
    TRY(check_format(root, err));
    if (mkdirat(root->folder, "datasets", 0700) == 0 || errno == EEXIST)
        root->datasets = files_open_folder(root->folder, "datasets");
    if (root->datasets < 0)
        return FAIL_ERRNO(err, "cannot open the datasets in %s", quote(root->path).text);
    /* The store's own name must be durable before anything inside it is called so. */
    int parent = files_open_folder(root->folder, "..");
    if (parent >= 0) {
        files_sync(parent, NULL);
        close(parent);
    }
    return files_sync(root->folder, err);
}

void store_root_close(struct store_root *root) {
    const int fds[] = {root->datasets, root->folder, root->lock};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    free(root->path);
}
