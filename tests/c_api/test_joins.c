/* Joins and combinations, through the C API. */
#include "tests/support/c/daemon.h"

#include <stdatomic.h>

enum { SAMPLES = 40, ROWS = 8, WIDTH = 300, BATCH = 16 };

static latentd_dataset *joined;
static _Atomic unsigned servings[SAMPLES][ROWS];

static float value_at(int layer, int64_t key, int64_t row) {
    return (float)((int64_t)layer * 10000 + key * ROWS + row);
}

static latentd_dataset *write_layer(const char *name, int layer, int64_t samples) {
    static float values[ROWS][WIDTH];
    latentd_writer *writer;
    latentd_dataset *dataset;
    SUCCEEDS(latentd_writer_open(client, name, NULL, &writer, &err));
    for (int64_t key = samples; key-- > 0;) {
        for (int i = 0; i < ROWS * WIDTH; i++)
            values[i / WIDTH][i % WIDTH] = value_at(layer, key, i / WIDTH);
        latentd_tensor field = {name, LATENTD_F32, 2, (uint64_t[]){ROWS, WIDTH}, values};
        SUCCEEDS(latentd_add(writer, &(latentd_key){NULL, key}, &field, 1, NULL, &err));
    }
    SUCCEEDS(latentd_commit(writer, NULL, &err));
    latentd_writer_close(writer);
    SUCCEEDS(latentd_dataset_open(client, name, 0, &dataset, &err));
    return dataset;
}

static void *take_rows(void *rank) {
    latentd_rows_options options = {
        sizeof options,
        .global_batch_size = BATCH,
        .data_rank = *(uint32_t *)rank,
        .data_size = THREADS,
        .combine = &(latentd_combination){"both", (const char *[]){"b", "a"}, 2},
        .combine_count = 1};
    latentd_stream *stream;
    latentd_batch *batch;
    SUCCEEDS(latentd_rows_open(joined, &options, &stream, &err));
    while (latentd_next(stream, -1, &batch, &err) == LATENTD_OK) {
        const float(*rows)[2][WIDTH] = batch->fields[0].data;
        REQUIRE(batch->field_count == 1 && batch->fields[0].shape[1] == 2);
        for (uint64_t i = 0; i < batch->rows; i++) {
            int64_t key = batch->sample_ids[i], row = batch->positions[i];
            REQUIRE(rows[i][0][WIDTH - 1] == value_at(2, key, row));
            REQUIRE(rows[i][1][0] == value_at(1, key, row));
            servings[key][row]++;
        }
        latentd_batch_release(batch);
    }
    latentd_stream_close(stream);
    return NULL;
}

TEST(ranks_get_each_row_of_two_layers_stacked_once) {
    latentd_dataset *a = write_layer("a", 1, SAMPLES + 3), *b = write_layer("b", 2, SAMPLES);
    assert_int_equal(latentd_dataset_join(a, b, NULL, &joined, NULL), LATENTD_NOT_FOUND);
    latentd_join_options options = {sizeof options, .missing = LATENTD_MISSING_DROP};
    SUCCEEDS(latentd_dataset_join(a, b, &options, &joined, &err));
    latentd_dataset_close(a);
    latentd_dataset_close(b);
    on_threads(take_rows);
    for (int i = 0; i < SAMPLES * ROWS; i++)
        assert_int_equal(servings[i / ROWS][i % ROWS], 1);
    latentd_dataset_close(joined);
}

static uint64_t four(void *calls, const latentd_tensor *fields, size_t count) {
    REQUIRE(count == 2 && fields[1].shape[0] == ROWS);
    ++*(int *)calls;
    return 4;
}

TEST(partners_are_drawn_by_their_odds) {
    latentd_dataset *a = write_layer("a", 1, 1), *b = write_layer("b", 2, 3), *repeated;
    latentd_join_options pairs = {sizeof pairs, .left = &(latentd_keys){2, NULL, (int64_t[]){0, 0}},
                                  .right = &(latentd_keys){2, NULL, (int64_t[]){1, 2}},
                                  .odds = (double[]){1, 3}};
    SUCCEEDS(latentd_dataset_join(a, b, &pairs, &joined, &err));
    SUCCEEDS(latentd_dataset_repeat(joined, 400, &repeated, &err));
    int calls = 0, draws[3] = {0};
    latentd_samples_options options = {sizeof options, .batch_size_of = four, .context = &calls};
    latentd_stream *stream;
    latentd_batch *batch;
    SUCCEEDS(latentd_samples_open(repeated, &options, &stream, &err));
    while (latentd_next(stream, -1, &batch, &err) == LATENTD_OK) {
        const float(*samples)[ROWS][WIDTH] = batch->fields[1].data;
        for (uint64_t i = 0; i < batch->rows; i++)
            for (int key = 0; key < 3; key++)
                draws[key] += samples[i][ROWS - 1][0] == value_at(2, key, ROWS - 1);
        latentd_batch_release(batch);
    }
    assert_int_equal(calls, 1);
    assert_int_equal(draws[1] + draws[2], 400);
    assert_in_range(draws[1], 70, 130);
    latentd_stream_close(stream);
    latentd_dataset_close(repeated);
    latentd_dataset_close(joined);
    latentd_dataset_close(a);
    latentd_dataset_close(b);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_DAEMON(ranks_get_each_row_of_two_layers_stacked_once),
        WITH_DAEMON(partners_are_drawn_by_their_odds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
