/* Refuses a put that the disk or the dataset's quota has no room for, before any of it is stored.
 * What was accepted earlier can then still be flushed and committed. */
#pragma once

#include "daemon/session/session.h"

int admission_check(struct session *session, const Wire__Put *put, struct error *err);
/* Call after each request of a writer. */
void admission_settle(struct session *session, bool flushed);
