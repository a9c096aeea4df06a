/* What a stream is asked to serve: one version, view or join, or a mixture of several. */
#pragma once

#include "daemon/select/mixture.h"
#include "daemon/session/dataset_ref.h"

/* Close it even if opening it fails. */
struct stream_input {
    struct dataset_ref ref;    /* Of a mixture, its first dataset. */
    struct composite *mixture; /* NULL unless it is a mixture. */
    struct snapshot *snapshot; /* NULL for a follower, which makes one of each window. */
};

int stream_input_open(struct stream_input *input, struct session *session,
                      const Wire__OpenStream *request, struct error *err);
int stream_input_open_mixture(struct stream_input *input, struct session *session,
                              const Wire__Mixture *request, struct error *err);
void stream_input_close(struct stream_input *input);

void stream_input_describe(const struct stream_input *input, struct description *description);
