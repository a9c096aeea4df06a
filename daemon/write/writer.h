/* One client's writes to a dataset. Use each writer from one thread at a time.
 *
 * A put is accepted or refused whole, and a refusal changes nothing. Its payload then follows in
 * any number of pieces. If storing fails, the writer forgets all that is not flushed and answers
 * every call with that error; the client opens another and sends it again. */
#pragma once

#include "daemon/dataset/dataset.h"
#include "proto/wire.pb-c.h"

struct writer;

/* As in wire.proto. */
struct writer_state {
    uint64_t durable_sequence;
    uint64_t version;
    int64_t next_key;
    bool stale_keys;
    bool unchanged;
    bool no_room;
};

/* The dataset must outlive the writer. `id` names it across reconnections. */
int writer_open(struct dataset *dataset, const uint8_t id[WRITER_ID_BYTES], struct writer **out,
                struct writer_state *state, struct error *err);
/* Flushes the samples that are whole, and frees the writer even if that fails. */
int writer_close(struct writer *writer, struct error *err);

/* If it needs the put later, takes it over and sets `*put` to NULL. */
int writer_accept(struct writer *writer, Wire__Put **put, struct writer_state *state,
                  struct error *err);
/* Fails unless writer_feed() may be given this many bytes. */
int writer_expects(const struct writer *writer, uint64_t size, struct error *err);
/* The next call reports a failure. */
void writer_feed(struct writer *writer, const void *bytes, size_t size);

int writer_lease(struct writer *writer, const Wire__Lease *request, struct buffer *states,
                 uint64_t *leases, struct error *err);

int writer_flush(struct writer *writer, const Wire__Flush *request, struct writer_state *state,
                 struct error *err);
