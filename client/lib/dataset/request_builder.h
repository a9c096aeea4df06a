/* A request for a stream, or for statistics over its rows, while it is being put together. */
#pragma once

#include "client/lib/core/public.h"
#include "proto/frame.h"

/* It borrows from the options, and owns the arrays that were made for it. */
struct request_builder {
    Wire__OpenStream request;
    Wire__OpenStream__Shaping shaping;
    uint32_t patch[3];
    struct buffer keys, arrays;
    bool out_of_memory;
    bool sized_per_rank;
    latentd_bucket_sizer *size_of_bucket;
    void *size_context;
    Wire__DatasetRef reference;
    Wire__OpenStream__Following following;
    char cursor[48]; /* If its name is made up. */
};

/* These set `out_of_memory` if they fail. */
void *builder_array(struct request_builder *builder, size_t count, size_t size);
ProtobufCBinaryData *builder_names(struct request_builder *builder, const char *const *names,
                                   size_t count);
void builder_take_combinations(struct request_builder *builder, const latentd_combination *given,
                               size_t count);
void builder_take_field_options(struct request_builder *builder, const latentd_field_options *given,
                                size_t count);
/* The request must have its `rows`. */
void builder_take_ignores(struct request_builder *builder, const latentd_ignore *given,
                          size_t count);

void builder_destroy(struct request_builder *builder);
