/* Streams to a CUDA device, through the C API. It runs on whichever libcuda.so.1 is found: the real
 * one, or the double, which can also be told to stall and to fail. Without either it is skipped. */
#include "client/lib/gpu/driver.h"
#include "proto/bounds.h"
#include "tests/gpu/double/double.h"
#include "tests/support/c/daemon.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SAMPLES = 40, WIDTH = 4096, BATCH = 8, SKIPPED = 77 };

static struct double_controls *controls; /* NULL on a real GPU. */
static CUstream consumer;
static latentd_dataset *dataset;

static int set_up_data(void **state) {
    set_up(state);
    latentd_writer *writer;
    static float x[9][WIDTH];
    SUCCEEDS(latentd_writer_open(client, "d", NULL, &writer, &err));
    for (int key = 0; key < SAMPLES; key++) {
        for (int i = 0; i < 9 * WIDTH; i++)
            x[i / WIDTH][i % WIDTH] =
                (float)(key * 100 + i / WIDTH); /* NOLINT(bugprone-integer-division) */
        latentd_tensor field = {"x", LATENTD_F32, 2, (uint64_t[]){1 + (uint64_t)key % 9, WIDTH}, x};
        SUCCEEDS(latentd_add(writer, NULL, &field, 1, NULL, &err));
    }
    SUCCEEDS(latentd_commit(writer, NULL, &err));
    latentd_writer_close(writer);
    SUCCEEDS(latentd_dataset_open(client, "d", 0, &dataset, &err));
    if (controls)
        *controls = (struct double_controls){.copy_delay_ms = 2};
    return 0;
}

static int tear_down_data(void **state) {
    latentd_dataset_close(dataset);
    return tear_down(state);
}

static latentd_stream *open_on_gpu(latentd_replica_role role, latentd_cuda_options cuda) {
    latentd_stream *stream;
    latentd_rows_options options = {sizeof options, .batch_size = BATCH, .replica_role = role};
    cuda.struct_size = sizeof cuda;
    SUCCEEDS(latentd_rows_open(dataset, &options, &stream, &err));
    SUCCEEDS(latentd_stream_use_cuda(stream, &cuda, &err));
    return stream;
}

static latentd_batch *next_batch(latentd_stream *stream, CUstream on) {
    latentd_batch *batch = NULL;
    latentd_status status = latentd_next_on(stream, on, 10000, &batch, &err);
    SUCCEEDS(status == LATENTD_END ? latentd_next_on(stream, on, 10000, &batch, &err) : status);
    return batch;
}

/* The consumer's step: it copies a batch back, which is compared once the stream has got there. */
struct step {
    float *seen, expected[BATCH];
};

static struct step begin_step(const latentd_batch *batch, CUstream on) {
    struct step step;
    REQUIRE(cu.MemHostAlloc((void **)&step.seen, sizeof(float[BATCH][WIDTH]), 0) == CUDA_SUCCESS);
    REQUIRE(cu.MemcpyDtoHAsync(step.seen, (CUdeviceptr)batch->fields[0].data,
                               sizeof(float[BATCH][WIDTH]), on) == CUDA_SUCCESS);
    for (size_t row = 0; row < BATCH; row++)
        step.expected[row] = (float)(batch->sample_ids[row] * 100 + batch->positions[row]);
    return step;
}

static void end_step(struct step step, CUstream on) {
    REQUIRE(cu.StreamSynchronize(on) == CUDA_SUCCESS);
    for (size_t i = 0; i < (size_t)BATCH * WIDTH; i++) {
        if (step.seen[i] != step.expected[i / WIDTH]) {
            fputs("the consumer saw other bytes than its batch's\n", stderr);
            REQUIRE(false);
        }
    }
    cu.MemFreeHost(step.seen);
}

/* Releases each batch at once, and looks at none before the last has been taken. */
static void run_ahead(latentd_stream *stream, size_t count, unsigned pause_us) {
    struct step steps[100];
    for (size_t i = 0; i < count; i++) {
        latentd_batch *batch = next_batch(stream, consumer);
        steps[i] = begin_step(batch, consumer);
        latentd_batch_release(batch);
        usleep(pause_us);
    }
    for (size_t i = 0; i < count; i++)
        end_step(steps[i], consumer);
}

TEST(batches_arrive_before_their_steps_from_a_ring_that_is_locked_once) {
    latentd_stream *stream = open_on_gpu(LATENTD_REPLICA_READS, (latentd_cuda_options){0});
    char *status;
    if (controls)
        controls->copy_delay_ms = 30;
    run_ahead(stream, 1, 0);
    run_ahead(stream, 99, 500);
    assert_int_equal(latentd_stream_describe(stream)->path, LATENTD_PATH_PINNED);
    SUCCEEDS(latentd_status_json(client, &status, &err));
    assert_non_null(strstr(status, "\"path\":\"pinned\""));
    latentd_free(status);
    /* The position counts what was taken, and the two after it are on their way. */
    assert_int_equal(latentd_stream_describe(stream)->step, 100 % (190 / BATCH));
    usleep(100000);
    run_ahead(stream, 1, 100000);
    run_ahead(stream, 1, 0);
    REQUIRE(!controls || (controls->pinned_copies == 104 && controls->pageable_copies == 0 &&
                          controls->registrations == 1 && controls->allocations <= 8));
    latentd_stream_close(stream);
}

TEST(seeks_restarts_and_closing_leave_kept_batches_alone) {
    latentd_stream *stream = open_on_gpu(LATENTD_REPLICA_READS, (latentd_cuda_options){.ahead = 4});
    latentd_batch *kept[40];
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        uint64_t step = random_below(&seed, 23);
        if (i % 3 == 0)
            SUCCEEDS(latentd_seek(stream, i, step, &err));
        if (i % 16 == 14) {
            assert_int_equal(stop_daemon(SIGTERM), 0);
            start_daemon();
        }
        kept[i] = next_batch(stream, consumer);
        REQUIRE(i % 3 || (kept[i]->epoch == i && kept[i]->step == step));
        usleep(1000);
    }
    assert_int_equal(latentd_stream_describe(stream)->reconnections, 2);
    latentd_stream_close(stream);
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        end_step(begin_step(kept[i], consumer), consumer);
        latentd_batch_release(kept[i]);
    }
}

TEST(the_callers_buffers_are_reused_only_after_their_steps) {
    CUdeviceptr memory;
    const size_t size = sizeof(float[BATCH][WIDTH]) + 1024;
    REQUIRE(cu.MemAlloc(&memory, 2 * size) == CUDA_SUCCESS);
    void *buffers[] = {device_pointer(memory), device_pointer(memory + size)};
    latentd_stream *stream = open_on_gpu(
        LATENTD_REPLICA_READS,
        (latentd_cuda_options){.buffers = buffers, .buffer_count = 2, .buffer_bytes = size});
    REQUIRE(latentd_stream_describe(stream)->batch_bytes <= size);
    run_ahead(stream, 50, 100);
    latentd_batch *both[] = {next_batch(stream, consumer), next_batch(stream, consumer)}, *third;
    REQUIRE(both[0]->fields[0].data == buffers[0] || both[1]->fields[0].data == buffers[0]);
    assert_int_equal(latentd_next_on(stream, consumer, -1, &third, &err), LATENTD_BUSY);
    latentd_batch_release(both[0]);
    latentd_batch_release(both[1]);
    run_ahead(stream, 3, 0);
    assert_int_equal(latentd_stream_describe(stream)->batches, 55);
    latentd_stream_close(stream);
    REQUIRE(!controls || controls->allocations == 1);
    cu.MemFree(memory);
}

TEST(packs_bring_their_offsets_to_the_device_and_their_keys_stay_here) {
    latentd_packs_options options = {sizeof options, .max_tokens = 30};
    latentd_stream *stream;
    SUCCEEDS(latentd_packs_open(dataset, &options, &stream, &err));
    SUCCEEDS(latentd_stream_use_cuda(stream, NULL, &err));
    for (int i = 0; i < 20; i++) {
        latentd_batch *batch = next_batch(stream, NULL);
        int32_t offsets[32];
        float first;
        const latentd_tensor *layout = latentd_batch_layout(batch, 0, LATENTD_CU_SEQLENS);
        cu.MemcpyDtoHAsync(offsets, (CUdeviceptr)layout->data, layout->shape[0] * sizeof *offsets,
                           NULL);
        cu.MemcpyDtoHAsync(&first, (CUdeviceptr)batch->fields[0].data, sizeof first, NULL);
        REQUIRE(cu.StreamSynchronize(NULL) == CUDA_SUCCESS &&
                first == (float)(batch->keys->integers[0] * 100));
        for (uint64_t j = 0; j < batch->rows; j++)
            assert_int_equal(offsets[j + 1] - offsets[j], 1 + batch->keys->integers[j] % 9);
        assert_in_range(*(int64_t *)latentd_batch_layout(batch, 0, LATENTD_MAX_SEQLEN)->data, 1, 9);
        latentd_batch_release(batch);
    }
    latentd_stream_close(stream);
}

TEST(a_wrong_device_and_a_forked_child_are_refused) {
    latentd_stream *stream = open_on_gpu(LATENTD_REPLICA_READS, (latentd_cuda_options){0}), *other;
    latentd_batch *batch = next_batch(stream, consumer);
    int status = -1;
    pid_t child = fork();
    if (child == 0) {
        latentd_batch_release(batch);
        bool refused = latentd_next(stream, -1, &batch, &err) == LATENTD_FORKED;
        latentd_stream_close(stream);
        _exit(!refused);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    latentd_batch_release(batch);
    run_ahead(stream, 5, 0);
    latentd_stream_close(stream);
    SUCCEEDS(latentd_rows_open(
        dataset, &(latentd_rows_options){sizeof(latentd_rows_options), .batch_size = 1}, &other,
        &err));
    assert_int_equal(
        latentd_stream_use_cuda(
            other, &(latentd_cuda_options){sizeof(latentd_cuda_options), .device = 99}, &err),
        LATENTD_INVALID);
    assert_non_null(strstr(err.message, "no CUDA device 99"));
    latentd_stream_close(other);
}

static void need_double(void) {
    if (!controls)
        SKIP("only the double can be told to stall or fail");
}

TEST(the_host_does_not_wait_for_a_busy_consumer) {
    need_double();
    latentd_stream *stream = open_on_gpu(LATENTD_REPLICA_READS, (latentd_cuda_options){0});
    struct step steps[30];
    controls->held = consumer;
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        latentd_batch *batch = next_batch(stream, consumer);
        steps[i] = begin_step(batch, consumer);
        latentd_batch_release(batch);
    }
    controls->held = NULL;
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        end_step(steps[i], consumer);
    latentd_stream_close(stream);
}

TEST(batches_arrive_from_a_ring_that_cannot_be_locked) {
    need_double();
    controls->refuses_to_pin = true;
    latentd_stream *stream = open_on_gpu(LATENTD_REPLICA_READS, (latentd_cuda_options){0});
    run_ahead(stream, 50, 0);
    assert_int_equal(latentd_stream_describe(stream)->path, LATENTD_PATH_PAGEABLE);
    assert_non_null(
        strstr(latentd_stream_describe(stream)->path_reason, "cuMemHostRegister failed"));
    latentd_stream_close(stream);
}

struct straying {
    struct context other;
    float memory[4][BATCH][WIDTH];
    size_t count;
};

static void *allocate_and_stray(void *context, const latentd_batch *batch,
                                const latentd_tensor *tensor) {
    struct straying *straying = context;
    (void)batch, (void)tensor;
    cu.CtxSetCurrent(straying->other.handle);
    return straying->memory[straying->count++];
}

TEST(the_default_stream_waits_although_the_allocator_selects_another_device) {
    static struct straying straying;
    need_double();
    controls->copy_delay_ms = 60000;
    REQUIRE(context_retain(&straying.other, 1, NULL) == CODE_OK);
    latentd_stream *stream =
        open_on_gpu(LATENTD_REPLICA_READS,
                    (latentd_cuda_options){.allocate = allocate_and_stray, .context = &straying});
    latentd_batch *batch = next_batch(stream, NULL);
    end_step(begin_step(batch, NULL), NULL);
    latentd_batch_release(batch);
    latentd_stream_close(stream);
    context_release(&straying.other);
}

/* One GPU can hold only one rank of a communicator. */
struct replicas {
    int count;
    ncclComm_t communicators[2];
    latentd_stream *streams[2];
    CUstream consumers[2];
    __typeof__(&ncclCommAbort) abort;
};

static struct replicas open_replicas(void) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    if (!library)
        SKIP("NCCL is not installed");
    struct replicas replicas = {.count = controls ? 2 : 1,
                                .abort = dlsym(library, "ncclCommAbort")};
    __typeof__(&ncclCommInitAll) init = dlsym(library, "ncclCommInitAll");
    REQUIRE(init && replicas.abort &&
            init(replicas.communicators, replicas.count, NULL) == ncclSuccess);
    for (int i = 0; i < replicas.count; i++) {
        latentd_cuda_options options = {.communicator = replicas.communicators[i],
                                        .peer_timeout_ms = controls ? 1000 : 0};
        replicas.streams[i] =
            open_on_gpu(i ? LATENTD_REPLICA_RECEIVES : LATENTD_REPLICA_SENDS, options);
        REQUIRE(cu.StreamCreate(&replicas.consumers[i], CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS);
    }
    return replicas;
}

static void close_replicas(const struct replicas *replicas) {
    for (int i = 0; i < replicas->count; i++)
        replicas->abort(replicas->communicators[i]);
    for (int i = 0; i < replicas->count; i++) {
        latentd_stream_close(replicas->streams[i]);
        cu.StreamDestroy(replicas->consumers[i]);
    }
}

static void step_together(const struct replicas *replicas) {
    for (int i = 0; i < replicas->count; i++) {
        latentd_batch *batch = next_batch(replicas->streams[i], replicas->consumers[i]);
        end_step(begin_step(batch, replicas->consumers[i]), replicas->consumers[i]);
        latentd_batch_release(batch);
    }
}

TEST(replicas_receive_what_the_root_reads) {
    struct replicas replicas = open_replicas();
    for (int step = 0; step < 70; step++)
        step_together(&replicas);
    for (int i = 0; i < replicas.count; i++)
        SUCCEEDS(latentd_stream_synchronize(replicas.streams[i], &err));
    REQUIRE(!controls || controls->pinned_copies <= 2 * 70 + 2); /* The root's batches and tags. */
    close_replicas(&replicas);
}

TEST(a_dead_lost_or_misplaced_peer_is_an_error) {
    static const latentd_status expected[] = {LATENTD_TIMEOUT, LATENTD_CONFLICT, LATENTD_IO};
    need_double();
    for (size_t fault = 0; fault < COUNT_OF(expected); fault++) {
        struct replicas replicas = open_replicas();
        latentd_batch *batch;
        step_together(&replicas);
        latentd_batch_release(next_batch(replicas.streams[1], replicas.consumers[1]));
        if (expected[fault] == LATENTD_CONFLICT) {
            SUCCEEDS(latentd_seek(replicas.streams[0], 0, 5, &err));
            latentd_batch_release(next_batch(replicas.streams[0], replicas.consumers[0]));
            SUCCEEDS(latentd_stream_synchronize(replicas.streams[0], &err));
        }
        controls->loses_peer = expected[fault] == LATENTD_IO;
        assert_int_equal(latentd_stream_synchronize(replicas.streams[1], &err), expected[fault]);
        assert_int_equal(
            latentd_next_on(replicas.streams[1], replicas.consumers[1], 60000, &batch, &err),
            expected[fault]);
        close_replicas(&replicas);
    }
}

#define ON_GPU(test) cmocka_unit_test_setup_teardown(test, set_up_data, tear_down_data)

int main(int argc, char **argv) {
    struct context context = {0};
    struct error problem;
    if (context_retain(&context, 0, &problem) != CODE_OK) {
        printf("skipped: %s (all tests on a GPU)\n", problem.message);
        return SKIPPED;
    }
    controls = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "double_controls");
    if (context_enter(&context, NULL) != CODE_OK ||
        cu.StreamCreate(&consumer, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS)
        return EXIT_FAILURE;
    const struct CMUnitTest tests[] = {
        ON_GPU(batches_arrive_before_their_steps_from_a_ring_that_is_locked_once),
        ON_GPU(seeks_restarts_and_closing_leave_kept_batches_alone),
        ON_GPU(the_callers_buffers_are_reused_only_after_their_steps),
        ON_GPU(packs_bring_their_offsets_to_the_device_and_their_keys_stay_here),
        ON_GPU(a_wrong_device_and_a_forked_child_are_refused),
        ON_GPU(the_host_does_not_wait_for_a_busy_consumer),
        ON_GPU(batches_arrive_from_a_ring_that_cannot_be_locked),
        ON_GPU(the_default_stream_waits_although_the_allocator_selects_another_device),
        ON_GPU(replicas_receive_what_the_root_reads),
        ON_GPU(a_dead_lost_or_misplaced_peer_is_an_error),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    cu.StreamDestroy(consumer);
    context_leave();
    context_release(&context);
    return failures;
}
