/* The parts that windows are made of, and streams that compete for too little memory. */
#include "daemon/cache/arena.h"
#include "daemon/plan/read_ahead.h"
#include "proto/bounds.h"
#include "tests/support/c/daemon.h"
#include "tests/support/c/scratch.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Each lane's steps from the start of its window to the end of the last one that is due. */
static uint64_t held_at(const struct order *order, struct ahead ahead, uint64_t step,
                        uint64_t *least_ahead) {
    uint64_t held = 0;
    for (unsigned lane = 0; lane < order->lanes; lane++) {
        struct steps steps = order_window_steps(order, lane, step);
        while (ahead.lanes >> lane & 1 && ahead_due(order, ahead, lane, steps.end, step) == step)
            steps.end = order_window_steps(order, lane, steps.end).end;
        held += ahead.lanes >> lane & 1 ? steps.end - steps.first : 0;
        *least_ahead =
            ahead.lanes >> lane & 1 ? min_u64(*least_ahead, steps.end - step) : *least_ahead;
    }
    return held;
}

TEST(lanes_read_ahead_in_good_time_and_within_their_room) {
    uint64_t seed = 1;
    for (int trial = 0; trial < 40; trial++) {
        struct order order;
        uint64_t window = trial % 2 ? 64 + random_below(&seed, 100) : 1 + random_below(&seed, 9);
        order_init(&order, &(struct order_settings){.rows = 64 + random_below(&seed, 32000),
                                                    .batch = 64,
                                                    .block_rows = 1,
                                                    .window_rows = 64 * window,
                                                    .shuffle = true,
                                                    .drop_last = trial % 3 > 0});
        uint64_t count = (uint64_t)1 << random_below(&seed, 7);
        struct ahead ahead = {UINT64_MAX >> (64 - count) << random_below(&seed, 65 - count),
                              random_below(&seed, 2) * 20};
        uint64_t least_ahead = UINT64_MAX;
        for (int probe = 0; probe < 25; probe++)
            REQUIRE(held_at(&order, ahead,
                            probe ? random_below(&seed, order.steps) : order.steps - 1,
                            &least_ahead) <= ahead_room(&order, ahead));
        /* Some but not all of the lanes may lack the room for two epochs' windows at once. */
        if (count <= AHEAD_LANES || (count == 64 && order.steps > 2 * window))
            REQUIRE(least_ahead > order.window_steps / 16);
    }
}

TEST(frames_never_overlap_and_their_room_is_used_again) {
    static struct {
        uint8_t *bytes;
        uint64_t size;
    } frames[200];
    struct arena arena = {0};
    uint64_t seed = 2;
    for (int round = 0; round < 4000 + 200; round++) {
        size_t i = round < 4000 ? random_below(&seed, 200) : (size_t)round - 4000;
        for (uint64_t at = 0; at < frames[i].size; at += 4096)
            REQUIRE(frames[i].bytes[at] == i);
        arena_give(&arena, frames[i].bytes, frames[i].size);
        if (round >= 4000)
            continue;
        frames[i].size = 1 + random_below(&seed, round % 500 ? 300 * KIB : 6 * MIB);
        REQUIRE(frames[i].bytes = arena_take(&arena, frames[i].size));
        REQUIRE(frames[i].size < ARENA_ALIGNED_FROM || (uintptr_t)frames[i].bytes % 4096 == 0);
        for (uint64_t at = 0; at < frames[i].size; at += 4096)
            frames[i].bytes[at] = (uint8_t)i;
        if (round % 1000 == 0) {
            arena_trim(&arena, 0);
            arena_purge(&arena);
        }
    }
    assert_in_range(BUFFER_COUNT(arena.regions, void *), 2, 4);
    arena_destroy(&arena);
}

enum { SAMPLES = 6000, ROWS = 2, WIDTH = 1024, BATCH = 64 };

static void write_rows(void) {
    static int32_t x[ROWS * WIDTH];
    latentd_writer *writer;
    SUCCEEDS(latentd_writer_open(client, "d", NULL, &writer, &err));
    for (int32_t i = 0; i < SAMPLES; i++) {
        int32_t key = (int32_t)(i * 7 % SAMPLES);
        for (int at = 0; at < ROWS * WIDTH; at += WIDTH / 2)
            x[at] = key * ROWS + at / WIDTH;
        latentd_tensor field = {"x", LATENTD_I32, 2, (uint64_t[]){ROWS, WIDTH}, x};
        SUCCEEDS(latentd_add(writer, &(latentd_key){.integer = key}, &field, 1, NULL, &err));
    }
    SUCCEEDS(latentd_commit(writer, NULL, &err));
    latentd_writer_close(writer);
}

static bool as_samples;

/* Each job runs at its own pace, rests, and jumps about. */
static void *drift(void *number) {
    uint64_t seed = 1 + *(uint32_t *)number;
    latentd_dataset *dataset;
    latentd_stream *stream;
    latentd_rows_options rows = {
        .struct_size = sizeof rows, .batch_size = BATCH, .window = 8 * MIB};
    latentd_samples_options samples = {
        .struct_size = sizeof samples, .batch_size = BATCH / ROWS, .window = 8 * MIB};
    SUCCEEDS(latentd_dataset_open(client, "d", 0, &dataset, &err));
    SUCCEEDS(as_samples ? latentd_samples_open(dataset, &samples, &stream, &err)
                        : latentd_rows_open(dataset, &rows, &stream, &err));
    latentd_dataset_close(dataset);
    for (int step = 0; step < 250; step++) {
        latentd_batch *batch;
        if (random_below(&seed, 100) == 0)
            SUCCEEDS(latentd_seek(stream, random_below(&seed, 2), random_below(&seed, 180), &err));
        if (step == 50 * (int)*(uint32_t *)number + 10)
            usleep(300000);
        latentd_status status = latentd_next(stream, 60000, &batch, &err);
        if (status == LATENTD_END)
            continue;
        SUCCEEDS(status);
        const int32_t *x = batch->fields[0].data;
        for (int64_t i = 0; i < BATCH; i++)
            REQUIRE(x[i * WIDTH + WIDTH / 2] ==
                    (as_samples ? batch->sample_ids[i / ROWS] * ROWS + i % ROWS
                                : batch->sample_ids[i] * ROWS + batch->positions[i]));
        latentd_batch_release(batch);
    }
    latentd_stream_close(stream);
    return NULL;
}

static void count_calls(void *calls, uint64_t done, uint64_t total) {
    REQUIRE(done <= total);
    ++*(int *)calls;
}

TEST(jobs_that_drift_apart_in_a_tight_budget_get_their_own_rows) {
    char *report;
    int calls = 0;
    latentd_rewrite_options options = {.struct_size = sizeof options,
                                       .memory = 8 * MIB,
                                       .on_progress = count_calls,
                                       .context = &calls};
    write_rows();
    on_threads(drift);
    SUCCEEDS(latentd_compact(client, "d", &options, &report, &err));
    latentd_free(report);
    as_samples = true;
    on_threads(drift);
    SUCCEEDS(latentd_shuffle(client, "d", "new", &options, &report, &err));
    assert_non_null(strstr(report, "\"rows\":12000"));
    latentd_free(report);
    assert_true(calls >= 2);
}

int main(void) {
    setenv("LATENTD_TEST_FLAGS", "--page-cache=0 --memory=44M", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lanes_read_ahead_in_good_time_and_within_their_room),
        cmocka_unit_test(frames_never_overlap_and_their_room_is_used_again),
        WITH_DAEMON(jobs_that_drift_apart_in_a_tight_budget_get_their_own_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
