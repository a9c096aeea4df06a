#include "tests/support/c/acts.h"

#include "proto/bounds.h"
#include "proto/error.h"
#include "proto/hash.h"
#include "tests/support/c/location.h"

#include <string.h>

#define SIZED(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})
#define NAMES(...) ((const char *const[]){__VA_ARGS__})
#define INTEGERS(...)                                               \
    (&(latentd_keys){.count = COUNT_OF(((int64_t[]){__VA_ARGS__})), \
                     .integers = (int64_t[]){__VA_ARGS__}})
#define FINGERPRINT "{\"layer\": 6}"
#define SAMPLES 12
#define LARGE_WIDTH 6000
#define MOST_BATCHES 12

/* Writes that are recorded as seeds hold zeros, as the ring that they are replayed on does. */
static uint8_t noise[MIB], zeros[3 * MIB];

static void add(struct scene *scene, const void *bytes, size_t size) {
    scene->sum = hash_checksum(bytes, size, scene->sum);
}

static void add_text(struct scene *scene, const char *text) {
    add(scene, text ? text : "", text ? strlen(text) : 0);
}

static void add_tensor(struct scene *scene, const latentd_tensor *tensor) {
    uint64_t size = latentd_dtype_size(tensor->dtype);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        size *= tensor->shape[axis];
    add(scene, tensor->shape, tensor->rank * sizeof(uint64_t));
    add(scene, tensor->data, size);
}

/* Where the next result goes. */
static void *result(struct scene *scene) {
    latentd_free(scene->result);
    scene->result = NULL;
    return &scene->result;
}

struct row_sample {
    uint64_t shape[2];
    int64_t ids[32];
    latentd_column columns[3];
    const void *data[3];
    const char *meta;
    const uint8_t *mask;
    latentd_samples samples;
};

static latentd_samples *row_sample(struct row_sample *s, const latentd_keys *keys, uint64_t number,
                                   uint64_t width, const uint8_t *bytes) {
    static const uint8_t mask[32] = {1, 0, 1, 1, 0, 0, 1};
    *s = (struct row_sample){
        .shape = {1 + number * 5 % 16, width},
        .columns = {{"id", LATENTD_I64, 1, s->shape, &s->data[0]},
                    {"label", LATENTD_I32, 0, NULL, &s->data[1]},
                    {"x", LATENTD_BF16, 2, s->shape, &s->data[2]}},
        .data = {s->ids, bytes + 4 * number, bytes + 64 * number},
        .meta = number % 3 ? "{\"from\": [\"a page\", 1]}" : NULL,
        .mask = mask,
        .samples = {.struct_size = sizeof(latentd_samples),
                    .replace = number != (uint64_t)keys->integers[0] && keys->integers[0] < SAMPLES,
                    .count = 1,
                    .keys = keys,
                    .columns = s->columns,
                    .column_count = 3,
                    .metas = &s->meta,
                    .masks = number % 4 == 1 ? &s->mask : NULL,
                    .mask_lengths = s->shape},
    };
    for (size_t i = 0; bytes != zeros && i < COUNT_OF(s->ids); i++)
        s->ids[i] = (int64_t)(number + i) % 7;
    return &s->samples;
}

static int open_writer(struct scene *scene, const char *name) {
    return latentd_writer_open(scene->client, name, FINGERPRINT, &scene->writer, &scene->err);
}

static int put(struct scene *scene, int64_t key, uint64_t number, uint64_t width,
               const uint8_t *bytes) {
    struct row_sample sample;
    return latentd_write(scene->writer, row_sample(&sample, INTEGERS(key), number, width, bytes),
                         &scene->err);
}

static int open_dataset(struct scene *scene) {
    return latentd_dataset_open(scene->client, scene->name, 0, &scene->dataset, &scene->err);
}

static int read_from(struct scene *scene, latentd_dataset *dataset) {
    TRY(latentd_dataset_keys(dataset, result(scene), &scene->err));
    const latentd_keys *keys = scene->result;
    int code = LATENTD_OK;
    for (size_t i = 0; code == LATENTD_OK && i < keys->count && i < 2 * (size_t)SAMPLES; i++) {
        latentd_key key = {keys->strings ? keys->strings[i] : NULL,
                           keys->strings ? 0 : keys->integers[i]};
        latentd_sample *sample = NULL;
        code = latentd_dataset_read(dataset, &key, true, &sample, &scene->err);
        add(scene, &key.integer, sizeof key.integer);
        add_text(scene, key.string);
        add_text(scene, sample ? sample->meta : NULL);
        for (size_t field = 0; sample && field < sample->field_count; field++)
            add_tensor(scene, &sample->fields[field]);
        latentd_free(sample);
    }
    return code;
}

static int read_all(struct scene *scene) {
    TRY(open_dataset(scene));
    add_text(scene, latentd_dataset_describe(scene->dataset)->digest);
    return read_from(scene, scene->dataset);
}

static int read_view(struct scene *scene) {
    TRY(open_dataset(scene));
    TRY(latentd_dataset_select(scene->dataset, INTEGERS(1, 2, 9), &scene->view, &scene->err));
    return read_from(scene, scene->view);
}

/* The second sample is larger than half the ring. */
static int create(struct scene *scene) {
    TRY(open_writer(scene, scene->name = "new"));
    TRY(put(scene, 0, 1, 8, zeros));
    TRY(latentd_flush(scene->writer, &scene->err));
    TRY(put(scene, 1, 3, 70000, zeros));
    TRY(latentd_commit(scene->writer, NULL, &scene->err));
    return read_all(scene);
}

static int encode_x(struct scene *scene) {
    return latentd_writer_encode(scene->writer, &(latentd_encoding){"x", 6, NULL, 0}, 1,
                                 &scene->err);
}

static int create_encoded(struct scene *scene) {
    TRY(open_writer(scene, scene->name = "new"));
    TRY(encode_x(scene));
    TRY(put(scene, 0, 3, 40, noise));
    TRY(latentd_commit(scene->writer, NULL, &scene->err));
    TRY(read_all(scene));
    TRY(latentd_dataset_read_encoded(scene->dataset, &(latentd_key){0}, true, result(scene),
                                     &scene->err));
    add_tensor(scene, &((latentd_sample *)scene->result)->fields[2]);
    return LATENTD_OK;
}

static int amend(struct scene *scene) {
    TRY(open_writer(scene, scene->name));
    TRY(put(scene, 2, 5, 8, zeros));
    TRY(put(scene, 50, 2, 8, zeros));
    int code = latentd_remove(scene->writer, INTEGERS(3), &scene->err);
    TRY(code == LATENTD_NOT_FOUND ? LATENTD_OK : code);
    TRY(latentd_commit(scene->writer, NULL, &scene->err));
    return read_all(scene);
}

static int fill(struct scene *scene) {
    const latentd_keys *keys = INTEGERS(1, 20, 21);
    size_t place, count;
    int code;
    TRY(open_writer(scene, scene->name));
    TRY(latentd_fill_open(
        scene->writer, SIZED(latentd_fill_options, .keys = keys, .stamps = NAMES(NULL, "a", "b")),
        &scene->fill, &scene->err));
    for (int turn = 0; !(code = latentd_fill_next(scene->fill, 1, -1, &place, &count, &scene->err));
         turn++) {
        struct row_sample sample;
        CHECK(turn < 100);
        TRY(latentd_fill_write(
            scene->fill, row_sample(&sample, INTEGERS(keys->integers[place]), place, 8, zeros),
            &scene->err));
    }
    TRY(code == LATENTD_END ? LATENTD_OK : code);
    TRY(latentd_fill_finish(scene->fill, false, &scene->view, &scene->err));
    return read_from(scene, scene->view);
}

static int fill_with_omissions(struct scene *scene) {
    latentd_omission *omissions;
    size_t count;
    TRY(open_writer(scene, scene->name));
    TRY(latentd_fill_open(scene->writer,
                          SIZED(latentd_fill_options, .keys = INTEGERS(1, 20, 21),
                                .skip_unwanted = true, .skip_failed = true),
                          &scene->fill, &scene->err));
    TRY(latentd_fill_omit(scene->fill, (size_t[]){0, 1, 2}, NAMES("old", "corrupt", NULL), 3,
                          &scene->err));
    TRY(latentd_fill_finish(scene->fill, false, &scene->view, &scene->err));
    TRY(latentd_fill_forget(scene->fill, (size_t[]){2}, 1, &scene->err));
    TRY(latentd_list_omissions(scene->client, scene->name, result(scene), &count, &scene->err));
    omissions = scene->result;
    for (size_t i = 0; i < count; i++)
        add_text(scene, omissions[i].message);
    TRY(latentd_show_json(scene->client, scene->name, result(scene), &scene->err));
    return read_from(scene, scene->view);
}

void scene_add_batch(struct scene *scene, const latentd_batch *batch) {
    add(scene, batch->sample_ids, batch->rows * sizeof(int64_t));
    add(scene, batch->positions, batch->positions ? batch->rows * sizeof(int64_t) : 0);
    add(scene, &batch->global_mask_sum, sizeof batch->global_mask_sum);
    for (size_t field = 0; field < batch->field_count; field++) {
        add_tensor(scene, &batch->fields[field]);
        for (latentd_layout layout = 0; layout <= LATENTD_GRID_SIZES; layout++)
            if (latentd_batch_layout(batch, field, layout))
                add_tensor(scene, latentd_batch_layout(batch, field, layout));
    }
    for (size_t i = 0; batch->keys && i < batch->rows; i++) {
        add_text(scene, batch->keys->strings ? batch->keys->strings[i] : NULL);
        add_text(scene, batch->metas ? batch->metas[i] : NULL);
    }
}

/* Runs into the next epoch, and goes through a saved state on the way. */
static int stream(struct scene *scene, latentd_status (*open)(struct scene *scene)) {
    TRY(open(scene));
    for (int turn = 0; turn < MOST_BATCHES; turn++) {
        latentd_batch *batch = NULL;
        int code = latentd_next(scene->stream, -1, &batch, &scene->err);
        TRY(code == LATENTD_END ? LATENTD_OK : code);
        if (batch)
            scene_add_batch(scene, batch);
        latentd_batch_release(batch);
        if (turn != 1)
            continue;
        TRY(latentd_stream_save(scene->stream, LATENTD_CURRENT_STEP, result(scene), &scene->err));
        TRY(latentd_stream_load(scene->stream, scene->result, &scene->err));
    }
    return latentd_stream_plan_json(scene->stream, result(scene), &scene->err);
}

latentd_status scene_open_rows(struct scene *scene) {
    TRY(open_dataset(scene));
    return latentd_rows_open(scene->dataset,
                             SIZED(latentd_rows_options, .batch_size = 8, .window = 128 * KIB,
                                   .fields = NAMES("id", "x"), .field_count = 2),
                             &scene->stream, &scene->err);
}

static int open_filtered(struct scene *scene) {
    TRY(open_dataset(scene));
    return latentd_rows_open(scene->dataset,
                             SIZED(latentd_rows_options, .global_batch_size = 6, .data_rank = 1,
                                   .data_size = 2, .dtype = LATENTD_F32, .keep_last = true,
                                   .fields = NAMES("x"), .field_count = 1,
                                   .keys = INTEGERS(1, 2, 3, 5, 9), .ignore_count = 1,
                                   .ignore = &(latentd_ignore){"id", (int64_t[]){3, 5}, 2}),
                             &scene->stream, &scene->err);
}

latentd_status scene_open_samples(struct scene *scene) {
    TRY(open_dataset(scene));
    return latentd_samples_open(scene->dataset,
                                SIZED(latentd_samples_options, .batch_size = 2, .keep_last = true,
                                      .pad = NAMES("id", "x"), .pad_count = 2),
                                &scene->stream, &scene->err);
}

latentd_status scene_open_packs(struct scene *scene) {
    TRY(open_dataset(scene));
    return latentd_packs_open(scene->dataset,
                              SIZED(latentd_packs_options, .max_tokens = 24, .packs_per_step = 2,
                                    .by = "id", .mask = "id", .attention_parity = 10),
                              &scene->stream, &scene->err);
}

latentd_status scene_open_patches(struct scene *scene) {
    TRY(open_dataset(scene));
    return latentd_packs_open(
        scene->dataset,
        SIZED(latentd_packs_options, .max_tokens = 64, .effective_batch_size = 3, .by = "video",
              .shaping =
                  SIZED(latentd_shaping, .patch = {1, 2, 2}, .context_size = 2, .pad_multiple = 4,
                        .pad_value_count = 1, .pad_values = &(latentd_pad_value){"text", 1})),
        &scene->stream, &scene->err);
}

static int rows(struct scene *scene) {
    return stream(scene, scene_open_rows);
}

static int filtered(struct scene *scene) {
    return stream(scene, open_filtered);
}

static int samples(struct scene *scene) {
    return stream(scene, scene_open_samples);
}

static int packs(struct scene *scene) {
    return stream(scene, scene_open_packs);
}

static int patches(struct scene *scene) {
    return stream(scene, scene_open_patches);
}

static int mix(struct scene *scene) {
    TRY(open_dataset(scene));
    TRY(latentd_dataset_open(scene->client, scene->name, 1, &scene->view, &scene->err));
    return latentd_mix((latentd_dataset *[]){scene->dataset, scene->view}, (double[]){3, 1}, 2,
                       &scene->mixture, &scene->err);
}

static int open_mixed_rows(struct scene *scene) {
    TRY(mix(scene));
    return latentd_rows_open(scene->mixture,
                             SIZED(latentd_rows_options, .batch_size = 32, .fields = NAMES("x"),
                                   .field_count = 1, .ignore_count = 1,
                                   .ignore = &(latentd_ignore){"id", (int64_t[]){3}, 1}),
                             &scene->stream, &scene->err);
}

static int open_mixed_packs(struct scene *scene) {
    TRY(mix(scene));
    return latentd_packs_open(
        scene->mixture, SIZED(latentd_packs_options, .max_tokens = 48, .by = "id", .mask = "id"),
        &scene->stream, &scene->err);
}

static int mixed_rows(struct scene *scene) {
    return stream(scene, open_mixed_rows);
}

static int mixed_packs(struct scene *scene) {
    return stream(scene, open_mixed_packs);
}

/* Of the dataset and a view of it, whose field is renamed to "y". */
static int join(struct scene *scene, latentd_join_options *options) {
    TRY(open_dataset(scene));
    TRY(latentd_dataset_select(scene->dataset, INTEGERS(1, 2, 3, 5, 9), &scene->view, &scene->err));
    static const char *const fields[] = {"x"}, *const names[] = {"y"};
    options->fields = fields;
    options->names = names;
    options->field_count = 1;
    return latentd_dataset_join(scene->dataset, scene->view, options, &scene->join, &scene->err);
}

static int open_joined_rows(struct scene *scene) {
    TRY(join(scene, SIZED(latentd_join_options, .missing = LATENTD_MISSING_DROP)));
    TRY(latentd_dataset_repeat(scene->join, 2, &scene->mixture, &scene->err));
    return latentd_rows_open(
        scene->mixture,
        SIZED(latentd_rows_options, .batch_size = 8, .fields = NAMES("id"), .field_count = 1,
              .skip_first = 1, .combine = &(latentd_combination){"both", NAMES("x", "y"), 2},
              .combine_count = 1, .by_field_count = 1,
              .by_field = &(latentd_field_options){.field = "both", .dtype = LATENTD_F32}),
        &scene->stream, &scene->err);
}

static uint64_t size_of_bucket(UNUSED void *context, const latentd_tensor *fields, size_t count) {
    return count && fields[0].shape[0] > 8 ? 1 : 2;
}

static int open_drawn_samples(struct scene *scene) {
    TRY(join(scene, SIZED(latentd_join_options, .missing = LATENTD_MISSING_EMPTY,
                          .left = INTEGERS(0, 0, 4, 7), .right = INTEGERS(1, 2, 9, 8),
                          .odds = (double[]){1, 3, 1, 1})));
    return latentd_samples_open(scene->join,
                                SIZED(latentd_samples_options, .batch_size_of = size_of_bucket,
                                      .keep_last = true, .pad = NAMES("y"), .pad_count = 1),
                                &scene->stream, &scene->err);
}

static int joined_rows(struct scene *scene) {
    return stream(scene, open_joined_rows);
}

static int drawn_samples(struct scene *scene) {
    return stream(scene, open_drawn_samples);
}

static int read_join(struct scene *scene) {
    TRY(join(scene, SIZED(latentd_join_options, .missing = LATENTD_MISSING_EMPTY)));
    TRY(latentd_dataset_select(scene->join, INTEGERS(0, 2, 9), &scene->mixture, &scene->err));
    TRY(latentd_dataset_metas(scene->mixture, result(scene), &scene->err));
    add_text(scene, ((const char **)scene->result)[1]);
    TRY(latentd_dataset_read_with(
        scene->join, &(latentd_key){NULL, 2},
        SIZED(latentd_read_options, .fields = NAMES("y"), .field_count = 1), result(scene),
        &scene->err));
    add_tensor(scene, ((latentd_sample *)scene->result)->fields);
    return read_from(scene, scene->mixture);
}

/* Played again, it may have been renamed already. */
static int rename_dataset(struct scene *scene) {
    int code = latentd_rename_dataset(scene->client, scene->name, "new", &scene->err);
    TRY(code == LATENTD_NOT_FOUND ? LATENTD_OK : code);
    scene->name = "new";
    return read_all(scene);
}

static int statistics(struct scene *scene) {
    TRY(mix(scene));
    for (int mixed = 0; mixed < 2; mixed++) {
        TRY(latentd_dataset_stats(mixed ? scene->mixture : scene->dataset,
                                  SIZED(latentd_stats_options, .field = "x", .ignore_count = 1,
                                        .ignore = &(latentd_ignore){"id", (int64_t[]){3}, 1}),
                                  result(scene), &scene->err));
        add_tensor(scene, &((latentd_stats *)scene->result)->mean);
        add_tensor(scene, &((latentd_stats *)scene->result)->variance);
    }
    return LATENTD_OK;
}

latentd_status scene_open_follower(struct scene *scene) {
    TRY(open_dataset(scene));
    return latentd_rows_open(
        scene->dataset,
        SIZED(latentd_rows_options, .batch_size = 8, .window = 256, .fields = NAMES("id", "x"),
              .field_count = 2,
              .follow = SIZED(latentd_following, .cursor = "job", .keep_steps = 4)),
        &scene->stream, &scene->err);
}

static int finish(struct scene *scene) {
    TRY(open_writer(scene, scene->name));
    TRY(put(scene, 50, 2, 8, zeros));
    return latentd_finish(scene->writer, NULL, &scene->err);
}

/* Without a size limit, the log is made by the first follower. */
static int follow(struct scene *scene) {
    TRY(finish(scene));
    TRY(stream(scene, scene_open_follower));
    return latentd_stream_release_cursor(scene->stream, &scene->err);
}

static int make_mock(struct scene *scene, const char *name) {
    return latentd_mock(scene->client, name,
                        SIZED(latentd_mock_options, .samples = 4, .width = 8, .tokens = 4),
                        &scene->err);
}

static int open_mock(struct scene *scene) {
    TRY(open_dataset(scene));
    return latentd_rows_open(scene->dataset, SIZED(latentd_rows_options, .batch_size = 4),
                             &scene->stream, &scene->err);
}

static int mock(struct scene *scene) {
    TRY(make_mock(scene, "new"));
    return stream(scene, open_mock);
}

static int compact(struct scene *scene) {
    TRY(latentd_compact(scene->client, scene->name, NULL, result(scene), &scene->err));
    return read_all(scene);
}

static int shuffle(struct scene *scene) {
    int code = latentd_remove_dataset(scene->client, "new", &scene->err);
    TRY(code == LATENTD_NOT_FOUND ? LATENTD_OK : code);
    TRY(latentd_shuffle(
        scene->client, scene->name, "new",
        SIZED(latentd_rewrite_options, .fields = NAMES("id", "x"), .field_count = 2), result(scene),
        &scene->err));
    scene->name = "new";
    return read_all(scene);
}

static int report(struct scene *scene) {
    TRY(latentd_status_json(scene->client, result(scene), &scene->err));
    TRY(latentd_list_json(scene->client, result(scene), &scene->err));
    TRY(latentd_show_json(scene->client, scene->name, result(scene), &scene->err));
    TRY(latentd_verify_json(scene->client, scene->name, result(scene), &scene->err));
    add_text(scene, scene->result);
    return LATENTD_OK;
}

static int administer(struct scene *scene) {
    const latentd_grant grants[] = {{"1234", LATENTD_RIGHT_WRITE},
                                    {"everyone", LATENTD_RIGHT_READ}};
    TRY(latentd_share(scene->client, scene->name, grants, 2, result(scene), &scene->err));
    TRY(latentd_set_quota(scene->client, scene->name, 16 * MIB, result(scene), &scene->err));
    TRY(latentd_repair(scene->client, scene->name, result(scene), &scene->err));
    TRY(latentd_force_repair(scene->client, scene->name, result(scene), &scene->err));
    return amend(scene);
}

static int remove_by_force(struct scene *scene) {
    TRY(make_mock(scene, scene->name = "new"));
    TRY(open_mock(scene));
    /* A request whose reply is lost is sent again, and then finds the dataset gone. */
    int code = latentd_force_remove_dataset(scene->client, scene->name, &scene->err);
    return code == LATENTD_NOT_FOUND ? LATENTD_OK : code;
}

static int attach(struct scene *scene) {
    TRY(location_attach(scene->client, scene->name = "new", &scene->err));
    TRY(latentd_fetcher_open(scene->client, scene->name, &scene->fetcher, &scene->err));
    return location_serve(latentd_fetcher_socket(scene->fetcher), &scene->err);
}

static int remote_read(struct scene *scene) {
    TRY(attach(scene));
    TRY(latentd_status_json(scene->client, result(scene), &scene->err));
    TRY(latentd_show_json(scene->client, scene->name, result(scene), &scene->err));
    return read_all(scene);
}

static int remote_rows(struct scene *scene) {
    TRY(attach(scene));
    return rows(scene);
}

static int remote_packs(struct scene *scene) {
    TRY(attach(scene));
    return packs(scene);
}

static int remote_statistics(struct scene *scene) {
    TRY(attach(scene));
    return statistics(scene);
}

const struct act acts[] = {
    {"create", "small", create, false},
    {"amend", "small", amend, false},
    {"fill", "small", fill, false},
    {"read", "clips", read_all, false},
    {"view", "small", read_view, false},
    {"rows", "small", rows, true},
    {"filtered", "small", filtered, true},
    {"samples", "small", samples, true},
    {"packs", "small", packs, true},
    {"patches", "clips", patches, true},
    {"large rows", "large", rows, true},
    {"large packs", "large", packs, true},
    {"mock", "mock", mock, false},
    {"read a mock", "mock", read_all, false},
    {"compact", "small", compact, false},
    {"compact clips", "clips", compact, false},
    {"shuffle", "small", shuffle, false},
    {"report", "small", report, false},
    {"administer", "small", administer, false},
    {"mixed rows", "small", mixed_rows, true},
    {"mixed packs", "small", mixed_packs, true},
    {"statistics", "small", statistics, false},
    {"follow", "small", follow, false},
    {"follow under a limit", "live", follow, false},
    {"force", "small", remove_by_force, false},
    {"remote read", "small", remote_read, false},
    {"remote rows", "small", remote_rows, false},
    {"remote packs", "small", remote_packs, false},
    {"remote statistics", "small", remote_statistics, false},
    {"create encoded", "encoded", create_encoded, false},
    {"amend encoded", "encoded", amend, false},
    {"mixed encoded rows", "encoded", mixed_rows, true},
    {"encoded packs", "encoded", packs, true},
    {"encoded statistics", "encoded", statistics, false},
    {"shuffle encoded", "encoded", shuffle, false},
    {"report encoded", "encoded", report, false},
    {"joined rows", "small", joined_rows, true},
    {"drawn samples", "encoded", drawn_samples, true},
    {"read a join", "small", read_join, false},
    {"omit", "small", fill_with_omissions, false},
    {"rename", "small", rename_dataset, false},
};
const size_t act_count = COUNT_OF(acts);
const char *const act_datasets[6] = {"small", "large", "clips", "mock", "live", "encoded"};

void scene_close(struct scene *scene) {
    result(scene);
    latentd_stream_close(scene->stream);
    latentd_fetcher_close(scene->fetcher);
    latentd_fill_close(scene->fill);
    latentd_writer_close(scene->writer);
    latentd_dataset_close(scene->mixture);
    latentd_dataset_close(scene->join);
    latentd_dataset_close(scene->view);
    latentd_dataset_close(scene->dataset);
    latentd_disconnect(scene->client);
    *scene = (struct scene){.sum = scene->sum, .err = scene->err};
}

latentd_status act_play(const struct act *act, struct scene *scene) {
    *scene = (struct scene){.name = act->dataset};
    int code = stage_connect(&scene->client, &scene->err);
    if (code == LATENTD_OK)
        code = act->play(scene);
    scene_close(scene);
    return code;
}

/* Two versions, and a view. */
static int write_rows(struct scene *scene) {
    uint64_t width = strcmp(scene->name, "large") == 0 ? LARGE_WIDTH : 8;
    TRY(open_writer(scene, scene->name));
    TRY(strcmp(scene->name, "encoded") == 0 ? encode_x(scene) : LATENTD_OK);
    for (int64_t key = 0; key < SAMPLES; key++)
        TRY(put(scene, key, (uint64_t)key, width, noise));
    TRY(latentd_commit(scene->writer, NULL, &scene->err));
    TRY(put(scene, 4, 13, width, noise));
    TRY(latentd_commit(scene->writer, NULL, &scene->err));
    return read_view(scene);
}

/* Half of the keys are too long for LMDB. */
static int write_clips(struct scene *scene) {
    TRY(open_writer(scene, scene->name));
    for (uint64_t i = 0; i < 6; i++) {
        char key[600];
        snprintf(key, sizeof key, "%0*u", i % 2 ? 500 : 3, (unsigned)i);
        latentd_tensor fields[] = {
            {"text", LATENTD_BF16, 2, (uint64_t[]){i + 1, 4}, noise + 2 * i},
            {"video", LATENTD_F16, 4, (uint64_t[]){2, 1 + i % 3, 4, 4}, noise + 64 * i}};
        TRY(latentd_add(scene->writer, &(latentd_key){key, 0}, fields, 2, "1", &scene->err));
    }
    return latentd_commit(scene->writer, NULL, &scene->err);
}

/* It has a log and a cursor, and is not finished. */
static int write_live(struct scene *scene) {
    TRY(latentd_writer_open_with(
        scene->client, scene->name,
        SIZED(latentd_writer_options, .fingerprint = FINGERPRINT, .size_limit = 32 * MIB),
        &scene->writer, &scene->err));
    for (int64_t key = 0; key < 6; key++) {
        TRY(put(scene, key, (uint64_t)key, 8, noise));
        TRY(key % 2 ? latentd_flush(scene->writer, &scene->err) : LATENTD_OK);
    }
    TRY(scene_open_follower(scene));
    latentd_batch *batch = NULL;
    int code = latentd_next(scene->stream, -1, &batch, &scene->err);
    latentd_batch_release(batch);
    return code;
}

static int write_mock(struct scene *scene) {
    return make_mock(scene, scene->name);
}

void acts_prepare(void) {
    latentd_status (*const writes[])(struct scene *) = {write_rows, write_rows, write_clips,
                                                        write_mock, write_live, write_rows};
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (uint8_t)(i * i / 7 % 61); /* Finite in every dtype. */
    for (size_t i = 0; i < COUNT_OF(act_datasets); i++) {
        struct scene scene;
        latentd_status code =
            act_play(&(struct act){"", act_datasets[i], writes[i], false}, &scene);
        latentd_error err = scene.err;
        MUST(code);
        stage_save(act_datasets[i]);
    }
    stage_clear();
}
