/* Unix socket addresses for paths of any length. */
#pragma once

#include <stdbool.h>
#include <sys/un.h>

#define SYSTEM_SOCKET "/run/latentd/latentd.sock"
#define SYSTEM_STORE "/var/lib/latentd"
#define SOCKET_VARIABLE "LATENTD_SOCKET"
/* Every daemon also listens here, inside its store. */
#define STORE_LOCK "latentd.lock"
#define STORE_SOCKET "latentd.sock"
#define STORE_FORMAT_FILE "latentd.format"

struct address {
    struct sockaddr_un name;
    int folder; /* Held open while `name` reaches it through /proc; else -1. */
};

/* False with errno set on failure. */
bool address_open(struct address *address, const char *path);
void address_close(struct address *address);

/* connect() by path. Returns 0, or -1 with errno set. */
int address_connect(int socket, const char *path);
