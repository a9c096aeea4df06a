/* Who a client is, and the one way in which a request gets at a dataset. */
#pragma once

#include "daemon/session/session.h"

/* From the socket, as they were when the client connected. */
int access_identify(struct session *session, struct error *err);

/* Opens a dataset if the client has this right to it, or makes it if `spec` is not NULL. Release
 * it with store_release(). */
int access_open(struct session *session, ProtobufCBinaryData name, enum right right,
                const struct dataset_spec *spec, struct dataset **out, struct error *err);

/* A session counts as using all that it has asked to open, until this forgets those after the first
 * `kept` bytes of `uses`. */
void access_forget(struct session *session, size_t kept);
/* The last of them, or NULL. */
const char *access_last_name(const struct session *session);

/* Ends the other connections that use a dataset of this name: those that lack the right to `now`,
 * or all if that is NULL. Their clients connect again, and are then told why. Gives their number.
 */
unsigned access_evict(struct session *session, const char *name, const struct dataset *now);
