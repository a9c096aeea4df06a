/* Which encodings a writer uses. A dataset's first samples fix them, so a writer's own calibration
 * counts only if it is the first to write. Otherwise it takes the dataset's. */
#pragma once

#include "client/lib/core/client.h"

/* All zeros for a writer of plain fields. */
struct encoding_choice {
    latentd_encoder *encoder;
    bool is_final;          /* The dataset is known to have fields. */
    struct buffer requests; /* What the caller asked for. */
};

void encoding_choice_destroy(struct encoding_choice *choice);

/* As latentd_writer_encode(). */
int encoding_choice_request(struct encoding_choice *choice, latentd_client *client,
                            const char *name, const latentd_encoding *list, size_t count,
                            struct error *err);
/* Takes the dataset's encodings if it has fields by now, unless others were asked for. */
int encoding_choice_follow(struct encoding_choice *choice, latentd_client *client, const char *name,
                           struct error *err);
