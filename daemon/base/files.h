/* File helpers. The store reaches everything through folder descriptors, so that it keeps to its
 * own files even if its path is renamed, or deleted and made again. */
#pragma once

#include "proto/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct path {
    char text[300];
};

/* A path to `name` in `folder`, for calls that take no descriptor. */
struct path files_path(int folder, const char *name);
int files_open_folder(int parent, const char *name);
/* Opens a new file on the folder's disk, which ends with its last descriptor or map. Gives -1 and
 * errno on failure. */
int files_open_unnamed(int folder);
/* All of the bytes, or an error, for such a file. */
int files_write_temporary(int folder, int fd, const void *bytes, size_t size, uint64_t offset,
                          struct error *err);
int files_read_temporary(int fd, void *bytes, size_t size, uint64_t offset, struct error *err);
#define FAIL_TEMPORARY_CHANGED(err) \
    FAIL(err, CODE_DAMAGED, "a temporary file came back from the disk changed; try again")

int files_sync(int fd, struct error *err);
int files_random(void *bytes, size_t size, struct error *err);

/* Calls `visit` with each name in a folder, until it returns an error. */
int files_each(int folder, int (*visit)(int folder, const char *name, void *context), void *context,
               struct error *err);
/* Deletes a folder of plain files. */
int files_remove_folder(int parent, const char *name, struct error *err);
struct file_usage {
    uint64_t count, bytes;
    struct path oldest; /* By the time of its last change. */
};

/* Of the files whose names start with `prefix`. */
struct file_usage files_usage(int folder, const char *prefix);
uint64_t files_disk_bytes(int folder, const char *prefix);
/* Fails if the folder's disk lacks room for `what`. */
int files_check_room(int folder, uint64_t bytes, const char *what, struct error *err);

/* Gives a file that will be mapped its blocks, because a store into a hole on a full disk raises
 * SIGBUS. Returns an errno if not even its first page has one. */
int files_reserve(int folder, const char *name, size_t bytes);

/* Reports an errno or LMDB code from writing in `folder`. LMDB calls a full disk EIO, so this
 * looks at the free space itself. */
void files_explain_write(int folder, int cause, const char *what, struct error *err);
#define FAIL_WRITE(err, folder, cause, what) \
    (files_explain_write(folder, cause, what, err), CODE_IO)
