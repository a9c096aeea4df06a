/* What a stream is asked to serve: one version or view, or a mixture of several. */
#pragma once

#include "daemon/server/view.h"
#include "daemon/store/blend.h"

/* Close it even if opening it fails. */
struct subject {
    struct view view;    /* Of a mixture, its first dataset. */
    struct blend *blend; /* NULL unless it is a mixture. */
};

int subject_open(struct subject *subject, struct session *session, const Wire__OpenStream *request,
                 struct error *err);
int subject_open_mixture(struct subject *subject, struct session *session,
                         const Wire__Mixture *mixture, bool in_turns, struct error *err);
void subject_close(struct subject *subject);

/* What to read. It is borrowed, so do not close it. */
struct view subject_view(const struct subject *subject);
