/* An input opens a stream and then mixes calls on it with scribbles on its ring, which both the
 * daemon and the client read. Any batch that comes must lie in memory that can be read, and another
 * client's batches must stay right. */
#include "daemon/base/files.h"
#include "proto/bounds.h"
#include "proto/ring.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/c/acts.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_STEPS 24
#define WITNESS_STEPS 8
#define LABEL_WORD(slot, member) (offsetof(struct ring_header, slots[slot].member) / 8)

enum { HEADER, ERROR, SLOTS, NEXT, KEEP, SEEK, STATUS, ACTIONS };

struct __attribute__((packed)) step {
    uint8_t action;
    uint16_t place;
    uint64_t value;
};

static const struct {
    const char *dataset;
    latentd_status (*open)(struct scene *scene);
} kinds[] = {{"small", scene_open_rows},  {"small", scene_open_samples},
             {"small", scene_open_packs}, {"clips", scene_open_patches},
             {"large", scene_open_rows},  {"live", scene_open_follower}};

static struct scene witness;
static uint64_t due[WITNESS_STEPS];
static int witness_ring = -1;

static int note_ring(int folder, const char *name, void *fd) {
    char target[64] = "";
    int number = (int)strtol(name, NULL, 10);
    if (readlinkat(folder, name, target, sizeof target - 1) > 0 && strstr(target, "latentd-ring") &&
        number != witness_ring)
        *(int *)fd = number;
    return CODE_OK;
}

/* The daemon is in this process, and so is its descriptor of the ring. */
static int open_stream(struct scene *scene, size_t kind) {
    int fd = -1, folder = files_open_folder(AT_FDCWD, "/proc/self/fd");
    *scene = (struct scene){.name = kinds[kind].dataset};
    CHECK(stage_connect(&scene->client, NULL) == LATENTD_OK);
    CHECK(kinds[kind].open(scene) == LATENTD_OK);
    CHECK(files_each(folder, note_ring, &fd, NULL) == CODE_OK && fd >= 0 && close(folder) == 0);
    return fd;
}

static uint64_t witness_sum(uint64_t step) {
    latentd_error err;
    latentd_batch *batch;
    MUST(latentd_seek(witness.stream, 0, step, &err));
    MUST(latentd_next(witness.stream, -1, &batch, &err));
    witness.sum = 0;
    scene_add_batch(&witness, batch);
    latentd_batch_release(batch);
    return witness.sum;
}

static void tear_down(void) {
    scene_close(&witness);
    stage_check_idle();
    stage_stop();
}

void fuzz_set_up(void) {
    stage_start(MIB / 2);
    acts_prepare();
    for (size_t i = 0; i < COUNT_OF(act_datasets); i++)
        stage_restore(act_datasets[i]);
    witness_ring = open_stream(&witness, 0);
    for (uint64_t step = 0; step < WITNESS_STEPS; step++)
        due[step] = witness_sum(step);
    atexit(tear_down);
}

void fuzz_seeds(seed_taker *take) {
    const struct step scribbles[] = {
        {HEADER, 0, 1},
        {HEADER, offsetof(struct ring_header, waited_ns) / 8, UINT64_MAX},
        {HEADER, LABEL_WORD(0, ticket), 0},
        {HEADER, LABEL_WORD(1, rows), MAX_BATCH_ROWS},
        {HEADER, LABEL_WORD(1, valid), 1000},
        {ERROR, 1, CODE_END},
        {ERROR, 1, UINT32_MAX},
        {SLOTS, 700, 9},
    };
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        for (size_t i = kind % 2; i < COUNT_OF(scribbles); i += kind < 2 ? 1 : 2) {
            struct __attribute__((packed)) {
                uint8_t kind;
                struct step steps[7];
            } seed = {(uint8_t)kind,
                      {{KEEP, 0, 0},
                       {STATUS, 0, 0},
                       scribbles[i],
                       {NEXT, 0, 0},
                       {SEEK, 1, 2},
                       {NEXT, 0, 0},
                       {STATUS, 0, 0}}};
            take(&seed, sizeof seed);
        }
    }
}

/* Only the first batch is sure to come: a scribble may have lost a later one's ticket. */
static latentd_batch *next(struct scene *scene, bool untouched) {
    latentd_batch *batch = NULL;
    latentd_ready(scene->stream);
    uint64_t epoch = latentd_stream_describe(scene->stream)->epoch;
    latentd_status code = latentd_next(scene->stream, untouched ? -1 : 1, &batch, &scene->err);
    CHECK(code >= LATENTD_OK && code < CODES);
    CHECK((code == LATENTD_END) == (latentd_stream_describe(scene->stream)->epoch != epoch));
    CHECK(*latentd_stream_bottleneck(scene->stream));
    if (code != LATENTD_OK)
        return NULL;
    CHECK(batch->valid <= batch->rows && batch->valid <= batch->global_valid);
    scene_add_batch(scene, batch);
    return batch;
}

void fuzz_one(const uint8_t *bytes, size_t size) {
    if (size == 0)
        return;
    struct scene scene;
    struct stat file;
    int fd = open_stream(&scene, bytes[0] % COUNT_OF(kinds));
    CHECK(fstat(fd, &file) == 0);
    size_t ring_size = (size_t)file.st_size, kept_count = 0;
    uint8_t *ring = mmap(NULL, ring_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(ring != MAP_FAILED);
    struct ring_header *header = (struct ring_header *)ring;
    latentd_batch *kept[MOST_STEPS];
    for (size_t i = 0; i < min_u64((size - 1) / sizeof(struct step), MOST_STEPS); i++) {
        struct step step;
        memcpy(&step, bytes + 1 + i * sizeof step, sizeof step);
        uint64_t value = step.value;
        size_t at = (size_t)step.place * 8;
        char *json;
        switch (step.action % ACTIONS) {
        case HEADER:
            memcpy(ring + at % offsetof(struct ring_header, errors), &value, 8);
            break;
        case ERROR:
            memset(&header->errors[step.place % RING_MAX_SLOTS], step.place >> 8,
                   sizeof(struct error));
            memcpy(&header->errors[step.place % RING_MAX_SLOTS], &value, 8);
            break;
        case SLOTS:
            memcpy(ring + RING_HEADER_BYTES + at % (ring_size - RING_HEADER_BYTES), &value, 8);
            break;
        case NEXT:
            latentd_batch_release(next(&scene, i == 0));
            break;
        case KEEP:
            kept[kept_count++] = next(&scene, i == 0);
            break;
        case SEEK:
            latentd_seek(scene.stream, value, step.place % 16, NULL);
            break;
        default:
            CHECK(latentd_status_json(scene.client, &json, NULL) == LATENTD_OK);
            latentd_free(json);
        }
    }
    CHECK(witness_sum(size % WITNESS_STEPS) == due[size % WITNESS_STEPS]);
    scene_close(&scene);
    while (kept_count)
        latentd_batch_release(kept[--kept_count]);
    munmap(ring, ring_size);
}
