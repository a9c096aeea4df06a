/* Streams of rows that follow a commit log. The log's eligible rows are cut into windows of a fixed
 * number of steps, and each window is served as a small dataset would be, once all of it is
 * committed. So a batch depends on the log and the settings, and never on when anything came. */
#pragma once

#include "daemon/stream/batch_source.h"

#define FOLLOW_ORDER_VERSION 1
#define FOLLOW_STEPS ((uint64_t)1 << 62) /* An epoch ends earlier, with CODE_END. */

/* The dataset must outlive the stream. Free it through its source. */
int follow_open(struct dataset *dataset, uint32_t uid, const Wire__OpenStream *request,
                struct budget *budget, unsigned threads, struct batch_source **out,
                struct error *err);
/* Call once its stream is open. Until then, freeing it leaves no new cursor behind. */
void follow_confirm(struct batch_source *source);
/* Lets go of its cursor. */
int follow_release(struct batch_source *source, struct error *err);
