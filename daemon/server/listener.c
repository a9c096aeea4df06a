#include "daemon/server/listener.h"

#include "proto/address.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int clear_stale(const char *path, struct error *err) {
    struct stat file;
    if (lstat(path, &file) != 0)
        return CODE_OK;
    if (!S_ISSOCK(file.st_mode))
        return FAIL(err, CODE_INVALID, "%s exists and is not a socket; choose another --socket",
                    quote(path).text);
    int probe = new_socket();
    bool stale = probe >= 0 && address_connect(probe, path) != 0 && errno == ECONNREFUSED;
    if (probe >= 0)
        close(probe);
    if (!stale)
        return FAIL(err, CODE_CONFLICT, "another program listens on %s; choose another --socket",
                    quote(path).text);
    unlink(path);
    return CODE_OK;
}

static bool bind_path(int fd, const char *path, mode_t umask_bits) {
    struct address address;
    if (!address_open(&address, path))
        return false;
    mode_t usual = umask(0);
    umask(usual | umask_bits);
    bool bound = bind(fd, (struct sockaddr *)&address.name, sizeof address.name) == 0;
    umask(usual);
    address_close(&address);
    return bound;
}

int listener_open(struct listener *listener, const char *path, mode_t umask_bits,
                  struct error *err) {
    TRY(clear_stale(path, err));
    const char *slash = strrchr(path, '/');
    char *copy = strdup(path), *name = strdup(slash ? slash + 1 : path);
    if (!copy || !name) {
        free(copy);
        free(name);
        return FAIL_MEMORY(err);
    }
    const char *folder = dirname(copy);
    mkdir(folder, 0755);
    *listener =
        (struct listener){name, open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC), new_socket(), 0};
    free(copy);

    struct stat file;
    if (listener->fd < 0 || !bind_path(listener->fd, path, umask_bits) || lstat(path, &file) != 0 ||
        listen(listener->fd, SOMAXCONN) != 0) {
        int code = FAIL_ERRNO(err, "cannot listen on %s", quote(path).text);
        listener_close(listener);
        return code;
    }
    listener->inode = file.st_ino;
    return CODE_OK;
}

int listener_adopt(struct listener *listener, int fd, struct error *err) {
    struct sockaddr_un address = {0};
    socklen_t size = sizeof address;
    if (sd_is_socket_unix(fd, SOCK_STREAM, 1, NULL, 0) <= 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) != 0 || !*address.sun_path)
        return FAIL(err, CODE_INVALID,
                    "what systemd passed is not a listening Unix stream socket with a path; the "
                    "socket unit needs ListenStream=/a/path and Accept=no");
    if (fcntl(fd, F_SETFL, O_NONBLOCK) != 0)
        return FAIL_ERRNO(err, "cannot use the socket that systemd passed");
    *listener = (struct listener){strndup(address.sun_path, sizeof address.sun_path), -1, fd, 0};
    return listener->name ? CODE_OK : FAIL_MEMORY(err);
}

void listener_close(struct listener *listener) {
    if (!listener->name)
        return;
    struct stat file;
    if (listener->folder >= 0 &&
        fstatat(listener->folder, listener->name, &file, AT_SYMLINK_NOFOLLOW) == 0 &&
        file.st_ino == listener->inode)
        unlinkat(listener->folder, listener->name, 0);
    if (listener->folder >= 0)
        close(listener->folder);
    if (listener->fd >= 0)
        close(listener->fd);
    free(listener->name);
    *listener = (struct listener){0};
}
