/* Fills, buckets, packs and mocks, through the C API. */
#include "proto/bounds.h"
#include "tests/support/c/daemon.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { CLIPS = 48, CHANNELS = 10, HEIGHT = 36, WIDTH = 46, TOKEN = 4 * CHANNELS };
enum { FRAME_TOKENS = HEIGHT / 2 * (WIDTH / 2) };

static char names[CLIPS][32];
static const char *keys[CLIPS];
static _Atomic unsigned encodings[CLIPS];

static uint64_t frames_of(uint64_t clip) {
    return 1 + clip % 3 * 9;
}

static float value_at(uint64_t clip, uint64_t index) {
    return (float)(clip * 1000 + index);
}

static void encode(latentd_fill *fill, size_t clip) {
    const uint64_t shape[] = {CHANNELS, frames_of(clip), HEIGHT, WIDTH}, words = 1 + clip % 7;
    const size_t count = CHANNELS * shape[1] * HEIGHT * WIDTH;
    float *latent = malloc(count * sizeof *latent);
    int32_t text[7] = {1, 1, 1, 1, 1, 1, 1};
    REQUIRE(latent);
    for (size_t i = 0; i < count; i++)
        latent[i] = value_at(clip, i);
    const latentd_column columns[] = {{"latent", LATENTD_F32, 4, shape, (const void *[]){latent}},
                                      {"text", LATENTD_I32, 1, &words, (const void *[]){text}}};
    latentd_samples sample = {
        sizeof sample,      .count = 1,        .keys = &(latentd_keys){1, &keys[clip], NULL},
        .columns = columns, .column_count = 2, .metas = (const char *[]){clip % 2 ? "[1]" : NULL}};
    SUCCEEDS(latentd_fill_write(fill, &sample, &err));
    free(latent);
    encodings[clip]++;
}

static latentd_dataset *fill_clips(size_t count, bool prune) {
    latentd_writer *writer;
    latentd_fill *fill;
    latentd_dataset *dataset;
    latentd_fill_options options = {sizeof options, .keys = &(latentd_keys){count, keys, NULL},
                                    .stamps = keys};
    SUCCEEDS(latentd_writer_open(client, "clips", NULL, &writer, &err));
    SUCCEEDS(latentd_fill_open(writer, &options, &fill, &err));
    size_t places[3], taken;
    latentd_status status;
    while ((status = latentd_fill_next(fill, 3, -1, places, &taken, &err)) == LATENTD_OK)
        for (size_t i = 0; i < taken; i++)
            encode(fill, places[i]);
    assert_int_equal(status, LATENTD_END);
    assert_int_equal(latentd_fill_describe(fill)->done, count);
    SUCCEEDS(latentd_fill_finish(fill, prune, &dataset, &err));
    latentd_fill_close(fill);
    latentd_writer_close(writer);
    assert_int_equal(latentd_dataset_describe(dataset)->samples, count);
    return dataset;
}

static void *fill_all(void *unused) {
    (void)unused;
    latentd_dataset_close(fill_clips(CLIPS, false));
    return NULL;
}

static void *prune_half(void *unused) {
    (void)unused;
    latentd_dataset_close(fill_clips(CLIPS / 2, true));
    return NULL;
}

TEST(writers_share_a_fill_and_a_prune) {
    for (size_t i = 0; i < CLIPS; i++)
        encodings[i] = 0;
    on_threads(fill_all);
    latentd_dataset *view = fill_clips(CLIPS / 2, false), *pruned;
    on_threads(prune_half);
    for (size_t i = 0; i < CLIPS; i++)
        assert_int_equal(encodings[i], 1);
    SUCCEEDS(latentd_dataset_open(client, "clips", 0, &pruned, &err));
    const latentd_dataset_info *a = latentd_dataset_describe(view),
                               *b = latentd_dataset_describe(pruned);
    REQUIRE(a->is_view && !b->is_view && a->version == 1 && b->version == 2);
    assert_string_equal(a->digest, b->digest);
    latentd_dataset_close(view);
    latentd_dataset_close(pruned);
}

/* Checks each of a context rank's rows against the formula for its place in the clip. */
static uint64_t check_tokens(const latentd_batch *batch, uint32_t context_size) {
    const int32_t *offsets = latentd_batch_layout(batch, 0, LATENTD_CU_SEQLENS_PADDED)->data;
    const int64_t *positions = latentd_batch_layout(batch, 0, LATENTD_POSITION_IDS)->data;
    const bool *mask = latentd_batch_layout(batch, 0, LATENTD_LOSS_MASK)->data;
    const float *tokens = batch->fields[0].data;
    uint64_t real = 0;
    for (uint64_t i = 0; i < batch->rows; i++) {
        uint64_t clip = (uint64_t)batch->sample_ids[i], frames = frames_of(clip);
        assert_string_equal(batch->keys->strings[i], keys[clip]);
        REQUIRE((batch->metas[i] != NULL) == clip % 2);
        for (uint64_t row = (uint32_t)offsets[i] / context_size;
             row < (uint32_t)offsets[i + 1] / context_size; row++) {
            uint64_t token = (uint64_t)positions[row], band = token / (WIDTH / 2);
            REQUIRE(mask[row] == (token < frames * FRAME_TOKENS));
            real += mask[row];
            for (uint64_t at = 0; at < TOKEN; at += 3) {
                uint64_t line = at % CHANNELS * frames * HEIGHT + band * 2 + at / CHANNELS / 2;
                uint64_t index = line * WIDTH + token % (WIDTH / 2) * 2 + at / CHANNELS % 2;
                REQUIRE(tokens[row * TOKEN + at] == (mask[row] ? value_at(clip, index) : -1));
            }
        }
    }
    return real;
}

static _Atomic uint64_t tokens_seen, tokens_announced;

static void *read_packs(void *number) {
    uint32_t rank = *(uint32_t *)number;
    latentd_shaping shaping = {sizeof shaping,
                               {1, 2, 2},
                               rank % 2,
                               2,
                               .pad_values = &(latentd_pad_value){"latent", -1},
                               .pad_value_count = 1};
    latentd_packs_options options = {
        sizeof options, .max_tokens = 20000, .packs_per_step = 4, .data_rank = rank / 2,
        .data_size = 2, .mask = "text",      .shaping = &shaping};
    latentd_dataset *dataset;
    latentd_stream *stream;
    latentd_batch *kept[40];
    size_t count = 0;
    SUCCEEDS(latentd_dataset_open(client, "clips", 0, &dataset, &err));
    SUCCEEDS(latentd_packs_open(dataset, &options, &stream, &err));
    latentd_dataset_close(dataset);
    for (uint64_t epoch = 0; epoch < 3; epoch++) {
        SUCCEEDS(latentd_seek(stream, epoch * epoch, 0, &err));
        while (latentd_next(stream, -1, &kept[count], &err) == LATENTD_OK)
            REQUIRE(++count < COUNT_OF(kept));
        assert_int_equal(err.status, LATENTD_END);
    }
    latentd_stream_close(stream);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(kept[i]->ends_step == i % 2 &&
                kept[i]->global_mask_sum >= (double)kept[i]->global_valid);
        tokens_seen += check_tokens(kept[i], 2);
        tokens_announced += rank == 0 && kept[i]->ends_step ? kept[i]->global_tokens : 0;
        latentd_batch_release(kept[i]);
    }
    return NULL;
}

TEST(a_mesh_of_data_and_context_ranks_gets_every_token_once) {
    fill_all(NULL);
    on_threads(read_packs);
    assert_int_equal(tokens_seen, 3 * CLIPS * 10 * FRAME_TOKENS);
    assert_int_equal(tokens_announced, tokens_seen);
}

TEST(buckets_of_a_view_resume_after_a_restart) {
    latentd_dataset_close(fill_clips(12, false));
    latentd_dataset *dataset = fill_clips(10, false);
    latentd_samples_options options = {
        sizeof options,
        .batch_size = 2,
        .keep_last = true,
        .pad = (const char *[]){"text"},
        .pad_count = 1,
        .shaping = &(latentd_shaping){sizeof(latentd_shaping), .patch = {1, 2, 2}}};
    latentd_stream *stream;
    latentd_batch *batch;
    char *state_text, *plan;
    SUCCEEDS(latentd_samples_open(dataset, &options, &stream, &err));
    SUCCEEDS(latentd_stream_save(stream, 0, &state_text, &err));
    latentd_stream_close(stream);

    latentd_dataset *whole;
    SUCCEEDS(latentd_dataset_open(client, "clips", 0, &whole, &err));
    SUCCEEDS(latentd_samples_open(whole, &options, &stream, &err));
    latentd_dataset_close(whole);
    assert_int_equal(latentd_stream_load(stream, state_text, &err), LATENTD_CONFLICT);
    assert_non_null(strstr(err.message, "another selection"));
    latentd_stream_close(stream);

    SUCCEEDS(latentd_samples_open(dataset, &options, &stream, &err));
    latentd_dataset_close(dataset);
    SUCCEEDS(latentd_stream_load(stream, state_text, &err));
    assert_int_equal(stop_daemon(SIGTERM), 0);
    start_daemon();
    unsigned seen = 0;
    for (int step = 0; step < 8 * 6; step++) {
        if (latentd_next(stream, -1, &batch, &err) == LATENTD_END)
            SUCCEEDS(latentd_next(stream, -1, &batch, &err));
        seen += (unsigned)(check_tokens(batch, 1) / FRAME_TOKENS);
        assert_int_equal(batch->fields[1].shape[1],
                         *(int64_t *)latentd_batch_layout(batch, 1, LATENTD_MAX_SEQLEN)->data);
        assert_null(latentd_batch_layout(batch, 1, LATENTD_GRID_SIZES));
        latentd_batch_release(batch);
    }
    assert_int_equal(seen, 8 * (4 * 1 + 3 * 10 + 3 * 19));
    assert_int_equal(latentd_stream_describe(stream)->reconnections, 1);
    SUCCEEDS(latentd_stream_plan_json(stream, &plan, &err));
    assert_non_null(strstr(plan, "\"bucket_count\":3"));
    latentd_free(plan);
    latentd_free(state_text);
    latentd_stream_close(stream);
}

TEST(a_mock_streams_what_it_reads_as_and_nan_is_refused) {
    latentd_mock_options mock = {sizeof mock, LATENTD_F32, .samples = 9, .width = 70, .tokens = 5};
    latentd_dataset *dataset;
    latentd_stream *stream;
    latentd_batch *batch;
    SUCCEEDS(latentd_mock(client, "m", &mock, &err));
    SUCCEEDS(latentd_dataset_open(client, "m", 0, &dataset, &err));
    SUCCEEDS(latentd_rows_open(
        dataset, &(latentd_rows_options){sizeof(latentd_rows_options), .batch_size = 45}, &stream,
        &err));
    SUCCEEDS(latentd_next(stream, -1, &batch, &err));
    for (size_t row = 0; row < 45; row++) {
        latentd_sample *sample;
        SUCCEEDS(latentd_dataset_read(dataset, &(latentd_key){NULL, batch->sample_ids[row]}, true,
                                      &sample, &err));
        assert_memory_equal((float *)batch->fields[0].data + row * 70,
                            (float *)sample->fields[0].data + batch->positions[row] * 70,
                            70 * sizeof(float));
        latentd_free(sample);
    }
    latentd_batch_release(batch);
    latentd_stream_close(stream);
    latentd_dataset_close(dataset);

    latentd_writer *writer;
    latentd_tensor field = {"x", LATENTD_F32, 1, (uint64_t[]){3}, (float[]){0, 1, NAN}};
    assert_int_equal(latentd_writer_open(client, "m", NULL, &writer, &err), LATENTD_CONFLICT);
    SUCCEEDS(latentd_remove_dataset(client, "m", &err));
    SUCCEEDS(latentd_writer_open(client, "m", NULL, &writer, &err));
    assert_int_equal(latentd_add(writer, NULL, &field, 1, NULL, &err), LATENTD_INVALID);
    latentd_writer_allow_nonfinite(writer, true);
    SUCCEEDS(latentd_add(writer, NULL, &field, 1, NULL, &err));
    latentd_writer_close(writer);
}

int main(void) {
    for (int i = 0; i < CLIPS; i++) {
        snprintf(names[i], sizeof names[i], "clip %02d", i);
        keys[i] = names[i];
    }
    const struct CMUnitTest tests[] = {
        WITH_DAEMON(writers_share_a_fill_and_a_prune),
        WITH_DAEMON(a_mesh_of_data_and_context_ranks_gets_every_token_once),
        WITH_DAEMON(buckets_of_a_view_resume_after_a_restart),
        WITH_DAEMON(a_mock_streams_what_it_reads_as_and_nan_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
