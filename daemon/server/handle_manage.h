/* What only a dataset's owner may ask for. */
#pragma once

#include "daemon/server/session.h"

int handle_share(struct session *session, const Wire__Share *request, struct error *err);
int handle_quota(struct session *session, const Wire__Quota *request, struct error *err);
int handle_delete_cursor(struct session *session, const Wire__DeleteCursor *request,
                         struct error *err);
int handle_removal(struct session *session, const Wire__Remove *request, struct error *err);
