/* The JSON that `latentctl --json` prints. docs/reference.md lists its keys; only add to them. */
#pragma once

#include "daemon/session/session.h"

#include <jansson.h>

/* Each may set `*out` to a new value, which is the caller's to free even on failure. */
int report_status(const struct session *asker, json_t **out, struct error *err);
/* This and the status leave out the datasets that the asker may not read. */
int report_list(const struct session *asker, json_t **out, struct error *err);
int report_show(struct dataset *dataset, json_t **out, struct error *err);
int report_verify(struct dataset *dataset, bool repairs, bool drops_unreadable,
                  const _Atomic bool *cancelled, json_t **out, struct error *err);

/* NULL when out of memory. */
json_t *report_policy(const struct summary *summary);
const char *report_right_name(enum right right);

/* Frees `report`, which may be NULL for want of memory. */
int report_reply(struct session *session, json_t *report, struct error *err);

struct rows;
/* Of each dataset of a mixture, in the first epoch. NULL for one dataset, or when out of memory. */
json_t *report_served_rows(const struct rows *rows);

struct samples;
/* Text to free(), or NULL when out of memory. */
char *report_plan(const struct samples *samples);

/* Bytes that are not UTF-8 are escaped. */
json_t *report_text(const void *bytes, size_t size);
json_t *report_key(uint32_t kind, struct key key);

static inline json_int_t report_count(uint64_t count) {
    return (json_int_t)min_u64(count, INT64_MAX);
}
