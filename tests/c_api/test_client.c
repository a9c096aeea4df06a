/* Writers and streams of rows, through the C API. */
#include "proto/bounds.h"
#include "tests/support/c/daemon.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SAMPLES = 64, ROWS = 30, WIDTH = 2048, TOTAL = SAMPLES * ROWS };

/* Row r of sample k has the id k * ROWS + r in "id" and in every column of "x". */
static void add_numbered(latentd_writer *writer, int64_t key) {
    int32_t ids[ROWS];
    float *x = malloc(sizeof(float) * ROWS * WIDTH);
    REQUIRE(x);
    for (int row = 0; row < ROWS; row++) {
        ids[row] = (int32_t)key * ROWS + row;
        for (int column = 0; column < WIDTH; column++)
            x[row * WIDTH + column] = (float)ids[row];
    }
    const uint64_t shape[] = {ROWS, WIDTH};
    latentd_tensor fields[] = {{"x", LATENTD_F32, 2, shape, x}, {"id", LATENTD_I32, 1, shape, ids}};
    SUCCEEDS(latentd_add(writer, &(latentd_key){.integer = key}, fields, 2, "{\"a\":1}", &err));
    free(x);
}

static void *write_share(void *first) {
    latentd_writer *writer;
    SUCCEEDS(latentd_writer_open(client, "d", "{\"layer\":1}", &writer, &err));
    for (int64_t key = *(uint32_t *)first; key < SAMPLES; key += THREADS)
        add_numbered(writer, key);
    SUCCEEDS(latentd_commit(writer, NULL, &err));
    latentd_writer_close(writer);
    return NULL;
}

static latentd_stream *open_rows(latentd_rows_options options) {
    latentd_dataset *dataset;
    latentd_stream *stream;
    options.struct_size = sizeof options;
    SUCCEEDS(latentd_dataset_open(client, "d", 0, &dataset, &err));
    SUCCEEDS(latentd_rows_open(dataset, &options, &stream, &err));
    latentd_dataset_close(dataset);
    return stream;
}

static const int32_t *checked_ids(const latentd_batch *batch) {
    const int32_t *ids = batch->fields[0].data;
    const float *x = batch->fields[1].data;
    for (uint64_t i = 0; i < batch->rows; i++) {
        REQUIRE(ids[i] == batch->sample_ids[i] * ROWS + batch->positions[i]);
        REQUIRE(x[i * WIDTH] == (float)ids[i] && x[(i + 1) * WIDTH - 1] == (float)ids[i]);
    }
    return ids;
}

static _Atomic int times_served[TOTAL];

static void *read_share(void *rank) {
    latentd_stream *stream =
        open_rows((latentd_rows_options){.batch_size = 110,
                                         .data_rank = *(uint32_t *)rank,
                                         .data_size = THREADS,
                                         .keep_last = true,
                                         .window = 8 * MIB,
                                         .ignore = &(latentd_ignore){"id", (int64_t[]){5, 77}, 2},
                                         .ignore_count = 1});
    latentd_batch *kept[16];
    size_t count = 0;
    for (int epoch = 0; epoch < 3; epoch++) {
        char *status;
        while (latentd_next(stream, -1, &kept[count], &err) == LATENTD_OK)
            count++;
        REQUIRE(err.status == LATENTD_END);
        SUCCEEDS(latentd_status_json(client, &status, &err));
        latentd_free(status);
    }
    latentd_stream_close(stream);
    for (size_t i = 0; i < count; i++) {
        const int32_t *ids = checked_ids(kept[i]);
        for (uint64_t row = 0; row < kept[i]->valid; row++)
            times_served[ids[row]]++;
        latentd_batch_release(kept[i]);
    }
    return NULL;
}

TEST(writers_and_ranks_work_side_by_side) {
    on_threads(write_share);
    on_threads(read_share);
    for (int id = 0; id < TOTAL; id++)
        assert_int_equal(times_served[id], id == 5 || id == 77 ? 0 : 3);
}

static void *release(void *batch) {
    checked_ids(batch);
    latentd_batch_release(batch);
    return NULL;
}

TEST(seeks_and_releases_from_other_threads_keep_the_order) {
    on_threads(write_share);
    latentd_stream *stream = open_rows((latentd_rows_options){.batch_size = 192, .in_order = true});
    const latentd_stream_info *info = latentd_stream_describe(stream);
    uint64_t seed = 1;
    pthread_t releasers[100];
    for (size_t i = 0; i < COUNT_OF(releasers); i++) {
        if (info->step == info->steps || random_below(&seed, 3) == 0)
            SUCCEEDS(latentd_seek(stream, i, random_below(&seed, info->steps), &err));
        uint64_t step = info->step;
        latentd_batch *batch;
        SUCCEEDS(latentd_next(stream, 20000, &batch, &err));
        assert_int_equal(batch->sample_ids[0] * ROWS + batch->positions[0], step * 192);
        REQUIRE(pthread_create(&releasers[i], NULL, release, batch) == 0);
    }
    latentd_stream_close(stream);
    for (size_t i = 0; i < COUNT_OF(releasers); i++)
        pthread_join(releasers[i], NULL);
}

TEST(a_state_resumes_on_other_ranks_after_a_restart_and_a_commit) {
    on_threads(write_share);
    latentd_stream *whole = open_rows((latentd_rows_options){.global_batch_size = 96, .seed = 9});
    latentd_writer *writer;
    latentd_batch *all, *half;
    char *saved;
    SUCCEEDS(latentd_seek(whole, 2, 7, &err));
    SUCCEEDS(latentd_stream_save(whole, LATENTD_CURRENT_STEP, &saved, &err));
    SUCCEEDS(latentd_writer_open(client, "d", NULL, &writer, &err));
    add_numbered(writer, SAMPLES);
    stop_daemon(SIGKILL);
    start_daemon();
    SUCCEEDS(latentd_commit(writer, NULL, &err));
    latentd_writer_close(writer);

    latentd_stream *second = open_rows(
        (latentd_rows_options){.batch_size = 48, .seed = 9, .data_rank = 1, .data_size = 2});
    assert_int_equal(latentd_stream_describe(second)->eligible, TOTAL + ROWS);
    assert_int_equal(latentd_stream_load(second, "{", &err), LATENTD_INVALID);
    SUCCEEDS(latentd_stream_load(second, saved, &err));
    for (int step = 7; step < TOTAL / 96; step++) {
        SUCCEEDS(latentd_next(whole, -1, &all, &err));
        SUCCEEDS(latentd_next(second, -1, &half, &err));
        assert_memory_equal(checked_ids(all) + 48, checked_ids(half), 48 * sizeof(int32_t));
        latentd_batch_release(all);
        latentd_batch_release(half);
    }
    assert_int_equal(latentd_next(second, -1, &half, &err), LATENTD_END);
    latentd_free(saved);
    latentd_stream_close(whole);
    latentd_stream_close(second);
}

TEST(next_gives_up_at_its_timeout_and_can_be_called_again) {
    on_threads(write_share);
    latentd_stream *stream = open_rows((latentd_rows_options){.batch_size = 10});
    latentd_batch *batch;
    assert_false(latentd_ready(stream));
    assert_int_equal(stop_daemon(SIGTERM), 0);
    assert_int_equal(latentd_next(stream, 50, &batch, &err), LATENTD_TIMEOUT);
    start_daemon();
    SUCCEEDS(latentd_next(stream, -1, &batch, &err));
    assert_int_equal(batch->step, 0);
    for (int attempt = 0; !latentd_ready(stream); attempt++)
        REQUIRE(attempt < 2000 && usleep(10000) == 0);
    latentd_batch_release(batch);
    latentd_stream_close(stream);
}

TEST(samples_keys_and_reports_can_be_read) {
    latentd_writer *writer;
    latentd_dataset *dataset;
    latentd_keys *keys;
    latentd_sample *sample;
    char long_key[600] = "", *report;
    memset(long_key, 'k', sizeof long_key - 1);
    const char *names[] = {long_key, "", "gone"};
    const int16_t values[] = {1, 2, 3};
    latentd_column column = {"v", LATENTD_I16, 1, (uint64_t[]){3, 3, 0},
                             (const void *[]){values, values, NULL}};
    latentd_samples samples = {.struct_size = sizeof samples,
                               .count = 3,
                               .keys = &(latentd_keys){3, names, NULL},
                               .columns = &column,
                               .column_count = 1,
                               .masks = (const uint8_t *[]){(uint8_t[]){1, 0, 1}, NULL, NULL},
                               .mask_lengths = (uint64_t[]){3, 0, 0}};
    SUCCEEDS(latentd_writer_open(client, "s", NULL, &writer, &err));
    SUCCEEDS(latentd_write(writer, &samples, &err));
    samples.masks = NULL;
    assert_int_equal(latentd_write(writer, &samples, &err), LATENTD_CONFLICT);
    samples.struct_size = 0;
    assert_int_equal(latentd_write(writer, &samples, &err), LATENTD_INVALID);
    SUCCEEDS(latentd_remove(writer, &(latentd_keys){1, names + 2, NULL}, &err));
    SUCCEEDS(latentd_commit(writer, NULL, &err));
    latentd_writer_close(writer);

    SUCCEEDS(latentd_dataset_open(client, "s", 1, &dataset, &err));
    SUCCEEDS(latentd_dataset_keys(dataset, &keys, &err));
    SUCCEEDS(
        latentd_dataset_read(dataset, &(latentd_key){.string = long_key}, true, &sample, &err));
    latentd_dataset_close(dataset);
    assert_int_equal(keys->count, 2);
    assert_string_equal(keys->strings[1], long_key);
    assert_int_equal(sample->fields[0].shape[0], 2);
    assert_memory_equal(sample->fields[0].data, ((int16_t[]){1, 3}), 4);
    latentd_free(keys);
    latentd_free(sample);

    SUCCEEDS(latentd_verify_json(client, "s", &report, &err));
    assert_non_null(strstr(report, "\"ok\":true"));
    latentd_free(report);
    SUCCEEDS(latentd_show_json(client, "s", &report, &err));
    assert_non_null(strstr(report, "\"rows\":5"));
    latentd_free(report);
    SUCCEEDS(latentd_remove_dataset(client, "s", &err));
    assert_int_equal(latentd_dataset_open(client, "s", 0, &dataset, NULL), LATENTD_NOT_FOUND);
}

TEST(a_writer_encodes_and_readers_get_the_fields_own_dtype) {
    latentd_writer *writer, *late;
    SUCCEEDS(latentd_writer_open(client, "d", NULL, &writer, &err));
    SUCCEEDS(latentd_writer_open(client, "d", NULL, &late, &err));
    SUCCEEDS(latentd_writer_encode(writer, &(latentd_encoding){.bits = 8}, 1, &err));
    add_numbered(writer, 0);
    assert_non_null(strstr(latentd_writer_take_warning(writer), "only 30 rows"));
    assert_null(latentd_writer_take_warning(writer));
    add_numbered(late, 1);
    assert_int_equal(latentd_writer_encode(late, &(latentd_encoding){"x", 4, NULL, 0}, 1, NULL),
                     LATENTD_CONFLICT);
    SUCCEEDS(latentd_flush(late, &err));
    SUCCEEDS(latentd_commit(writer, NULL, &err));
    latentd_writer_close(writer);
    latentd_writer_close(late);

    latentd_dataset *dataset;
    latentd_sample *plain, *encoded;
    latentd_encoding *encodings;
    size_t count;
    const latentd_key key = {.integer = 1};
    SUCCEEDS(latentd_dataset_open(client, "d", 0, &dataset, &err));
    SUCCEEDS(latentd_list_encodings(client, "d", &encodings, &count, &err));
    SUCCEEDS(latentd_dataset_read(dataset, &key, true, &plain, &err));
    SUCCEEDS(latentd_dataset_read_encoded(dataset, &key, true, &encoded, &err));
    assert_int_equal(count, 1);
    assert_int_equal(encoded->fields[1].shape[1], WIDTH / 32 * 34);
    float *rows = malloc(sizeof(float) * ROWS * WIDTH);
    REQUIRE(rows);
    SUCCEEDS(latentd_decode(encodings, encoded->fields[1].data, ROWS, rows, &err));
    assert_memory_equal(rows, plain->fields[1].data, sizeof(float) * ROWS * WIDTH);
    for (int i = 0; i < ROWS * WIDTH; i++)
        assert_int_equal(lroundf(rows[i]), ROWS + i / WIDTH);
    free(rows);
    latentd_free(plain);
    latentd_free(encoded);
    latentd_free(encodings);
    latentd_dataset_close(dataset);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_DAEMON(writers_and_ranks_work_side_by_side),
        WITH_DAEMON(seeks_and_releases_from_other_threads_keep_the_order),
        WITH_DAEMON(a_state_resumes_on_other_ranks_after_a_restart_and_a_commit),
        WITH_DAEMON(next_gives_up_at_its_timeout_and_can_be_called_again),
        WITH_DAEMON(samples_keys_and_reports_can_be_read),
        WITH_DAEMON(a_writer_encodes_and_readers_get_the_fields_own_dtype),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
