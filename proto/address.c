#include "proto/address.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

bool address_open(struct address *address, const char *path) {
    *address = (struct address){.name.sun_family = AF_UNIX, .folder = -1};
    char *out = address->name.sun_path;
    const int room = sizeof address->name.sun_path;
    if (snprintf(out, room, "%s", path) < room)
        return true;

    const char *slash = strrchr(path, '/');
    if (slash) {
        char *folder = strndup(path, (size_t)(slash - path) + 1);
        address->folder = folder ? open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
        free(folder);
        if (address->folder < 0)
            return false;
        if (snprintf(out, room, "/proc/self/fd/%d%s", address->folder, slash) < room)
            return true;
        address_close(address);
    }
    errno = ENAMETOOLONG;
    return false;
}

void address_close(struct address *address) {
    int saved = errno;
    if (address->folder >= 0)
        close(address->folder);
    address->folder = -1;
    errno = saved;
}

int address_connect(int socket, const char *path) {
    struct address address;
    if (!address_open(&address, path))
        return -1;
    int result = connect(socket, (struct sockaddr *)&address.name, sizeof address.name);
    address_close(&address);
    return result;
}
