/* Fills a dataset that nobody else can see yet, so it needs none of a writer's checks. */
#pragma once

#include "daemon/dataset/samples.h"
#include "daemon/write/chunker.h"

/* Zero all but `dataset`, which must have its schema. */
struct builder {
    struct dataset *dataset;
    struct chunker *chunker;
    struct buffer entries;
    uint64_t held_bytes; /* By the records that are not yet in the index. */

    /* Payload goes to this field of the first entry that is not yet whole. */
    size_t whole, field;
    uint64_t field_left;
    bool in_field;
};

/* Copies a sample's record but for its extents. Its payload follows that of those before it. */
int builder_add(struct builder *builder, struct key key, uint64_t version,
                const Record__Sample *record, struct error *err);
int builder_feed(struct builder *builder, const uint8_t *bytes, size_t size, struct error *err);
/* Makes the samples durable. Each must have all its payload. */
int builder_flush(struct builder *builder, struct error *err);
void builder_destroy(struct builder *builder);

/* Of the samples since the last flush. */
size_t builder_count(const struct builder *builder);
struct key builder_key(const struct builder *builder, size_t index);
uint64_t builder_version(const struct builder *builder, size_t index);
