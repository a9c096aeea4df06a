/* Joins, as clients make them. A join is a small record of its sides, filed under
 * its digest as a view is, so that saved states find it again. Each use checks the client's right
 * to every side. */
#pragma once

#include "daemon/session/dataset_ref.h"

/* These may take over what the references hold. */
int joins_make(struct session *session, struct dataset_ref refs[2], const Wire__Join *request,
               struct hash *digest, struct error *err);
int joins_select(struct session *session, struct dataset_ref *ref, ProtobufCBinaryData picked,
                 struct hash *digest, struct error *err);
