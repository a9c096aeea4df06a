#include "daemon/base/files.h"

#include "proto/bounds.h"
#include "proto/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <lmdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

struct path files_path(int folder, const char *name) {
    struct path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d%s%s", folder, *name ? "/" : "", name);
    return path;
}

int files_open_folder(int parent, const char *name) {
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

int files_open_unnamed(int folder) {
    int fd = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    uint8_t random[8];
    if (fd >= 0 || getentropy(random, sizeof random) != 0)
        return fd;
    /* Many containers' file systems lack O_TMPFILE. A crash here leaves at most an empty file. */
    struct path name;
    snprintf(name.text, sizeof name.text, ".unnamed-%.16s", phrase_hex(random, sizeof random).text);
    fd = openat(folder, name.text, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0)
        unlinkat(folder, name.text, 0);
    return fd;
}

int files_write_temporary(int folder, int fd, const void *bytes, size_t size, uint64_t offset,
                          struct error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t put =
            pwrite(fd, (const uint8_t *)bytes + done, size - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR)
            return FAIL_WRITE(err, folder, errno, "a temporary file");
        done += put < 0 ? 0 : (size_t)put;
    }
    return CODE_OK;
}

int files_read_temporary(int fd, void *bytes, size_t size, uint64_t offset, struct error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (uint8_t *)bytes + done, size - done, (off_t)(offset + done));
        if (got <= 0)
            return got ? FAIL_ERRNO(err, "cannot read a temporary file")
                       : FAIL_TEMPORARY_CHANGED(err);
        done += (size_t)got;
    }
    return CODE_OK;
}

int files_sync(int fd, struct error *err) {
    return fsync(fd) ? FAIL_ERRNO(err, "cannot sync the store to disk") : CODE_OK;
}

int files_random(void *bytes, size_t size, struct error *err) {
    return getentropy(bytes, size) ? FAIL_ERRNO(err, "cannot get random bytes") : CODE_OK;
}

int files_each(int folder, int (*visit)(int folder, const char *name, void *context), void *context,
               struct error *err) {
    DIR *listing = opendir(files_path(folder, "").text);
    if (!listing)
        return FAIL_ERRNO(err, "cannot list a folder of the store");
    int code = CODE_OK;
    for (struct dirent *entry; code == CODE_OK && (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            code = visit(folder, entry->d_name, context);
    closedir(listing);
    return code;
}

static int remove_file(int folder, const char *name, void *err) {
    return unlinkat(folder, name, 0) ? FAIL_ERRNO(err, "cannot delete %s", quote(name).text)
                                     : CODE_OK;
}

int files_remove_folder(int parent, const char *name, struct error *err) {
    int folder = files_open_folder(parent, name);
    if (folder < 0)
        return FAIL_ERRNO(err, "cannot open %s", quote(name).text);
    int code = files_each(folder, remove_file, err, err);
    close(folder);
    if (code == CODE_OK && unlinkat(parent, name, AT_REMOVEDIR))
        return FAIL_ERRNO(err, "cannot delete %s", quote(name).text);
    return code;
}

struct survey {
    const char *prefix;
    uint64_t oldest_time;
    struct file_usage usage;
};

static int add_file(int folder, const char *name, void *context) {
    struct survey *survey = context;
    struct stat file;
    if (strncmp(name, survey->prefix, strlen(survey->prefix)) != 0 ||
        fstatat(folder, name, &file, 0) != 0)
        return CODE_OK;
    uint64_t time = (uint64_t)file.st_mtim.tv_sec * 1000000000 + (uint64_t)file.st_mtim.tv_nsec;
    survey->usage.bytes += (uint64_t)file.st_blocks * 512;
    if (survey->usage.count++ == 0 || time < survey->oldest_time) {
        survey->oldest_time = time;
        snprintf(survey->usage.oldest.text, sizeof survey->usage.oldest.text, "%s", name);
    }
    return CODE_OK;
}

struct file_usage files_usage(int folder, const char *prefix) {
    struct survey survey = {.prefix = prefix};
    files_each(folder, add_file, &survey, NULL);
    return survey.usage;
}

uint64_t files_disk_bytes(int folder, const char *prefix) {
    return files_usage(folder, prefix).bytes;
}

int files_check_room(int folder, uint64_t bytes, const char *what, struct error *err) {
    struct statvfs disk;
    if (fstatvfs(folder, &disk) != 0 || disk.f_blocks == 0 ||
        disk.f_bavail * disk.f_frsize >= bytes)
        return CODE_OK;
    return FAIL(err, CODE_IO, "%s needs %s, and the store's disk has %s free; free some space",
                what, phrase_size(bytes).text, phrase_size(disk.f_bavail * disk.f_frsize).text);
}

int files_reserve(int folder, const char *name, size_t bytes) {
    int fd = openat(folder, name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return errno;
    struct stat file;
    bool known = fstat(fd, &file) == 0;
    int cause =
        known && (size_t)file.st_blocks * 512 >= bytes ? 0 : posix_fallocate(fd, 0, (off_t)bytes);
    close(fd);
    return known && file.st_blocks ? 0 : cause;
}

void files_explain_write(int folder, int cause, const char *what, struct error *err) {
    struct statvfs disk;
    if ((cause == EIO || cause == ENOSPC) && fstatvfs(folder, &disk) == 0 &&
        disk.f_bavail * disk.f_frsize < 8 * MIB)
        error_set(err, CODE_IO, "cannot write %s: the store's disk is full; free some space", what);
    else
        error_set(err, CODE_IO, "cannot write %s: %s", what, mdb_strerror(cause));
}
