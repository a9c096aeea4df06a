/* Each user's part of the memory budget. Every call needs the service's lock. */
#pragma once

#include "daemon/session/session.h"

struct account {
    struct budget budget; /* First, so that a user's budget is their account. */
    struct account *next;
    uint32_t uid;
    unsigned sessions;
};

/* Sets the session's budget. */
int accounts_enter(struct session *session, struct error *err);
/* Once the session holds no more memory. */
void accounts_leave(struct session *session);
