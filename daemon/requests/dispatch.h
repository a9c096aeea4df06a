/* Hands each request of a session to its handler. */
#pragma once

#include "daemon/session/session.h"

/* Answers one request. May wait for the disk. */
void session_handle(struct session *session, const void *frame, size_t size);
/* Lets go of all but the descriptors. May wait for the disk. */
void session_end(struct session *session);
