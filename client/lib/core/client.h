/* A client is where the daemon is and how to reach it again. Its settings never change, and each
 * object made from it holds a reference. */
#pragma once

#include "client/lib/core/connection.h"
#include "client/lib/core/public.h"

#include <sys/stat.h>

/* A connection for requests that need no writer or stream. */
struct channel {
    struct connection conn;
    struct mapping ring; /* For reading samples, once the daemon has sent it. */
};

struct latentd_client {
    _Atomic unsigned references;
    char *socket, *store, *daemon;
    struct stat store_lock; /* As first found, or all zeros. It tells one store from another. */
    bool shows_progress;
    uint64_t timeout, memory;
    struct interrupt interrupt;
    /* A call takes this one, or opens its own while another thread has it: so nothing is locked.
     * It also keeps an embedded daemon alive. */
    struct channel *_Atomic idle;
    _Atomic bool disconnected;
};

latentd_client *client_retain(latentd_client *client);
void client_release(latentd_client *client);

/* One attempt, which starts an embedded daemon if there is none. */
int client_dial(latentd_client *client, struct connection *conn, struct error *err);

/* The time since the daemon was found missing. All zeros while it is there. */
struct outage {
    uint64_t since;
};

/* Call after CODE_UNAVAILABLE. Pauses and returns CODE_OK if another attempt is due. */
int client_back_off(latentd_client *client, struct outage *outage, struct error *err);

/* Repeats `attempt` for as long as it gives CODE_UNAVAILABLE and the client's timeout allows. */
int client_retry(latentd_client *client, int (*attempt)(void *context, struct error *err),
                 void *context, struct error *err);
/* The same, on an open channel. */
int client_use_channel(latentd_client *client,
                       int (*attempt)(struct channel *channel, void *context, struct error *err),
                       void *context, struct error *err);
/* The same, for one request. */
int client_call(latentd_client *client, const Wire__Request *request,
                Wire__Reply__BodyCase expected, Wire__Reply **reply, struct error *err);
/* The same, for one that is answered with JSON. Gives text to free(). */
int client_report(latentd_client *client, const Wire__Request *request, char **json,
                  struct error *err);
