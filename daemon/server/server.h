/* The loop: accepts clients until a signal, or idleness, stops it. */
#pragma once

#include "daemon/catalog/store.h"
#include "daemon/server/config.h"
#include "daemon/server/listener.h"

#define SERVER_LISTENERS 8

struct server_options {
    const struct config *config;
    uint64_t idle_exit_ms; /* 0 never exits. */
    const char *socket_path;
};

/* Returns once every client's work has been flushed. It closes the listeners when it stops. */
int server_run(struct store *store, struct listener listeners[SERVER_LISTENERS],
               const struct server_options *options, struct error *err);
