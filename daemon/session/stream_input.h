/* What a stream is asked to serve: one version or view, or a mixture of several. */
#pragma once

#include "daemon/select/mixture.h"
#include "daemon/session/dataset_ref.h"

/* Close it even if opening it fails. */
struct subject {
    struct view view;          /* Of a mixture, its first dataset. */
    struct blend *blend;       /* NULL unless it is a mixture. */
    struct snapshot *snapshot; /* NULL for a follower, which makes one of each window. */
};

int subject_open(struct subject *subject, struct session *session, const Wire__OpenStream *request,
                 struct error *err);
int subject_open_mixture(struct subject *subject, struct session *session,
                         const Wire__Mixture *mixture, struct error *err);
void subject_close(struct subject *subject);

void subject_describe(const struct subject *subject, struct description *description);
