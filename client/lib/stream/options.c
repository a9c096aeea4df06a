/* Turns each kind of stream's options into its request. */
#include "client/lib/dataset/dataset.h"
#include "client/lib/dataset/request_builder.h"
#include "client/lib/stream/stream.h"
#include "proto/bounds.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_WINDOW (4 * GIB)
#define DEFAULT_BLOCK (128 * KIB)
#define DEFAULT_EXPIRY_MS 600000

/* As torchrun tells it, or 0. */
static uint32_t node_ranks(void) {
    const char *text = getenv("LOCAL_WORLD_SIZE");
    return text ? (uint32_t)min_u64(strtoull(text, NULL, 10), UINT32_MAX) : 0;
}

/* The three structs of options give these members the same names. */
#define TAKE_COMMON(builder, options)                                                         \
    do {                                                                                      \
        Wire__OpenStream *common = &(builder).request;                                        \
        wire__open_stream__init(common);                                                      \
        common->n_fields = (options).field_count;                                             \
        common->fields = builder_names(&(builder), (options).fields, (options).field_count);  \
        common->dtype = (options).dtype;                                                      \
        common->seed = (options).seed;                                                        \
        common->shuffle = !(options).in_order;                                                \
        common->drop_last = !(options).keep_last;                                             \
        common->data_rank = (options).data_rank;                                              \
        common->data_size = (options).data_size ? (options).data_size : 1;                    \
        common->keep_narrow = (options).keep_narrow;                                          \
        common->replica_role = (options).replica_role;                                        \
        common->max_steps = (options).max_steps;                                              \
        builder_take_combinations(&(builder), (options).combine, (options).combine_count);    \
        builder_take_field_options(&(builder), (options).by_field, (options).by_field_count); \
        common->block = (options).block == DEFAULT_BLOCK ? 0 : (options).block;               \
        common->cpu = (uint32_t)(sched_getcpu() + 1);                                         \
        common->node_ranks = node_ranks();                                                    \
    } while (0)

static uint64_t window_bytes(uint64_t window) {
    return window ? min_u64(window, INT64_MAX) : DEFAULT_WINDOW;
}

static int take_batch_size(struct request_builder *builder, uint64_t per_rank, uint64_t global,
                           uint64_t *out, struct error *err) {
    if (!per_rank == !global)
        return FAIL(err, CODE_INVALID, "give exactly one of batch_size and global_batch_size");
    builder->sized_per_rank = per_rank != 0;
    if (__builtin_mul_overflow(per_rank, builder->request.data_size, out))
        *out = UINT64_MAX;
    *out += global;
    return CODE_OK;
}

static int take_sizer(struct request_builder *builder, const latentd_samples_options *options,
                      struct error *err) {
    if (options->batch_size || options->global_batch_size ||
        (options->batch_size_of && options->global_batch_size_of))
        return FAIL(err, CODE_INVALID, "give exactly one of batch_size and global_batch_size");
    builder->sized_per_rank = options->batch_size_of != NULL;
    builder->size_of_bucket =
        options->batch_size_of ? options->batch_size_of : options->global_batch_size_of;
    builder->size_context = options->context;
    return CODE_OK;
}

static int take_shaping(struct request_builder *builder, const latentd_shaping *given,
                        struct error *err) {
    latentd_shaping shaping = {0};
    if (given)
        TRY(public_copy_struct(&shaping, sizeof shaping, given, err));
    Wire__OpenStream__Shaping *message = builder->request.shaping = &builder->shaping;
    wire__open_stream__shaping__init(message);
    for (size_t i = 0; i < COUNT_OF(builder->patch); i++)
        if ((builder->patch[i] = shaping.patch[i]))
            message->n_patch = COUNT_OF(builder->patch);
    message->patch = builder->patch;
    message->context_rank = shaping.context_rank;
    message->context_size = shaping.context_size;
    message->pad_multiple = shaping.pad_multiple;
    size_t count = message->n_pad_values = shaping.pad_value_count;
    Wire__OpenStream__PadValue *values = builder_array(builder, count, sizeof *values);
    message->pad_values = builder_array(builder, count, sizeof(Wire__OpenStream__PadValue *));
    for (size_t i = 0; values && message->pad_values && i < count; i++) {
        wire__open_stream__pad_value__init(message->pad_values[i] = &values[i]);
        values[i].field = wire_text(shaping.pad_values[i].field);
        values[i].value = shaping.pad_values[i].value;
    }
    return CODE_OK;
}

/* No other rank knows a name that is made up, so that cursor has one rank. */
static int take_following(struct request_builder *builder, const latentd_following *given,
                          struct error *err) {
    latentd_following following;
    uint8_t random[8];
    TRY(public_copy_struct(&following, sizeof following, given, err));
    if (!following.cursor && getentropy(random, sizeof random) != 0)
        return FAIL_ERRNO(err, "cannot get random bytes");
    if (!following.cursor)
        snprintf(builder->cursor, sizeof builder->cursor, "pid-%d-%.16s", (int)getpid(),
                 phrase_hex(random, sizeof random).text);
    Wire__OpenStream__Following *message = builder->request.rows->following = &builder->following;
    wire__open_stream__following__init(message);
    message->cursor = wire_text(following.cursor ? following.cursor : builder->cursor);
    message->cursor_rank = following.cursor ? builder->request.data_rank : 0;
    message->cursor_ranks = following.cursor ? builder->request.data_size : 1;
    message->expiry_ms = following.expiry_ms ? following.expiry_ms : DEFAULT_EXPIRY_MS;
    message->keep_steps = following.keep_steps;
    message->start = following.first_sample;
    return CODE_OK;
}

static int start(latentd_stream *stream, struct request_builder *builder, latentd_dataset *dataset,
                 const latentd_keys *keys, struct error *err) {
    Wire__OpenStream *request = &builder->request;
    stream->client = client_retain(dataset->client);
    stream->sized_per_rank = builder->sized_per_rank;
    stream->size_of_bucket = builder->size_of_bucket;
    stream->size_context = builder->size_context;
    stream->adopts_packs =
        request->kind_case == WIRE__OPEN_STREAM__KIND_PACKS && !request->packs->packs_per_step;
    if (keys)
        TRY(public_encode_keys(&builder->keys, keys, err));
    builder->reference = dataset->reference;
    request->dataset = dataset->mixture ? NULL : &builder->reference;
    request->mixture = dataset->mixture;
    memcpy(stream->filled, dataset->filled, sizeof stream->filled);
    stream->owns_cursor = *builder->cursor;
    if (request->kind_case == WIRE__OPEN_STREAM__KIND_ROWS && request->rows->following) {
        if (dataset->info.is_join)
            return FAIL(err, CODE_INVALID, "a join is of fixed versions, so it cannot be followed");
        if (builder->reference.view)
            return FAIL(err, CODE_INVALID,
                        "a view never changes, so it cannot be followed; open the dataset itself");
        builder->reference.version = 0;
    }
    request->key_kind = keys ? public_key_kind(keys) : KEY_NONE;
    request->keys = wire_bytes(builder->keys.data, builder->keys.size);
    if (builder->out_of_memory || !(stream->request = frame_copy_message(&request->base)))
        return FAIL_MEMORY(err);
    return client_retry(stream->client, stream_attach, stream, err);
}

/* `code` is what building the request gave. */
static int finish(struct request_builder *builder, int code, latentd_dataset *dataset,
                  const latentd_keys *keys, latentd_stream **out, struct error *err) {
    latentd_stream *stream = code == CODE_OK ? calloc(1, sizeof *stream) : NULL;
    if (code == CODE_OK)
        code = stream ? start(stream, builder, dataset, keys, err) : FAIL_MEMORY(err);
    builder_destroy(builder);
    if (code == CODE_OK)
        *out = stream;
    else
        latentd_stream_close(stream);
    return code;
}

latentd_status latentd_rows_open(latentd_dataset *dataset, const latentd_rows_options *given,
                                 latentd_stream **out, latentd_error *error) {
    struct error *err = internal(error);
    latentd_rows_options options;
    struct request_builder builder = {0};
    Wire__OpenStream__Rows rows = WIRE__OPEN_STREAM__ROWS__INIT;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    TAKE_COMMON(builder, options);
    builder.request.kind_case = WIRE__OPEN_STREAM__KIND_ROWS;
    builder.request.rows = &rows;
    rows.window_bytes = window_bytes(options.window);
    rows.skip_first = options.skip_first;
    builder_take_ignores(&builder, options.ignore, options.ignore_count);
    int code = take_batch_size(&builder, options.batch_size, options.global_batch_size,
                               &rows.global_batch, err);
    if (code == CODE_OK && options.follow)
        code = take_following(&builder, options.follow, err);
    return finish(&builder, code, dataset, options.keys, out, err);
}

latentd_status latentd_samples_open(latentd_dataset *dataset, const latentd_samples_options *given,
                                    latentd_stream **out, latentd_error *error) {
    struct error *err = internal(error);
    latentd_samples_options options;
    struct request_builder builder = {0};
    Wire__OpenStream__Samples samples = WIRE__OPEN_STREAM__SAMPLES__INIT;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    TAKE_COMMON(builder, options);
    builder.request.kind_case = WIRE__OPEN_STREAM__KIND_SAMPLES;
    builder.request.samples = &samples;
    samples.window_bytes = window_bytes(options.window);
    samples.n_pad = options.pad_count;
    samples.pad = builder_names(&builder, options.pad, options.pad_count);
    int code = options.batch_size_of || options.global_batch_size_of
                   ? take_sizer(&builder, &options, err)
                   : take_batch_size(&builder, options.batch_size, options.global_batch_size,
                                     &samples.global_batch, err);
    if (code == CODE_OK)
        code = take_shaping(&builder, options.shaping, err);
    return finish(&builder, code, dataset, options.keys, out, err);
}

latentd_status latentd_packs_open(latentd_dataset *dataset, const latentd_packs_options *given,
                                  latentd_stream **out, latentd_error *error) {
    struct error *err = internal(error);
    latentd_packs_options options;
    struct request_builder builder = {0};
    Wire__OpenStream__Packs packs = WIRE__OPEN_STREAM__PACKS__INIT;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    TAKE_COMMON(builder, options);
    builder.request.kind_case = WIRE__OPEN_STREAM__KIND_PACKS;
    builder.request.packs = &packs;
    packs.max_tokens = options.max_tokens;
    packs.window_bytes = window_bytes(options.window);
    packs.packs_per_step = options.packs_per_step;
    packs.effective_batch = options.effective_batch_size;
    packs.max_samples = options.max_samples;
    packs.attention_parity = options.attention_parity;
    packs.by = wire_text(options.by);
    packs.mask = wire_text(options.mask);
    packs.n_stack = options.stack_count;
    packs.stack = builder_names(&builder, options.stack, options.stack_count);
    packs.padded = options.padded;
    packs.skip_oversize = options.skip_oversize;
    return finish(&builder, take_shaping(&builder, options.shaping, err), dataset, options.keys,
                  out, err);
}
