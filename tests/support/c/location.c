#include "tests/support/c/location.h"

#include "daemon/remote/object.h"
#include "proto/error.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define SAMPLES 6
#define WIDTH 3000

struct made_part {
    int64_t integers[SAMPLES];
    uint64_t dims[SAMPLES][3];
    uint8_t hashes[SAMPLES][HASH_BYTES], objects[2][HASH_BYTES];
    latentd_keys keys;
    latentd_part part;
};

static latentd_part *make_part(struct made_part *made, uint8_t number, int64_t first_key) {
    static const latentd_tensor fields[] = {{"id", LATENTD_I64, 1, NULL, NULL},
                                            {"x", LATENTD_BF16, 2, NULL, NULL}};
    static const uint64_t block_bytes[] = {2 * sizeof(int64_t), 2 * sizeof(uint16_t) * WIDTH};
    *made = (struct made_part){.objects = {{1, number}, {2, number}},
                               .keys = {.count = SAMPLES, .integers = made->integers},
                               .part = {.struct_size = sizeof(latentd_part),
                                        .extents = 3,
                                        .number = number,
                                        .ends_version = number > 0,
                                        .field_count = COUNT_OF(fields),
                                        .fields = fields,
                                        .objects = (uint8_t *)made->objects,
                                        .block_bytes = block_bytes,
                                        .keys = &made->keys,
                                        .hashes = (uint8_t *)made->hashes,
                                        .dims = (uint64_t *)made->dims}};
    for (uint8_t i = 0; i < SAMPLES; i++) {
        made->integers[i] = first_key + i;
        made->dims[i][0] = made->dims[i][1] = 1 + (number + i) * 5 % 16;
        made->dims[i][2] = WIDTH;
        made->hashes[i][0] = (uint8_t)(number * SAMPLES + i);
    }
    return &made->part;
}

latentd_status location_attach(latentd_client *client, const char *name, latentd_error *err) {
    static const uint8_t identity[16] = {1};
    struct made_part made[3];
    uint64_t known;
    const latentd_part *parts[] = {make_part(&made[0], 0, 0), make_part(&made[1], 1, SAMPLES),
                                   make_part(&made[2], 2, SAMPLES + 3)};
    made[2].part.removed = &(latentd_keys){.count = 1, .integers = (int64_t[]){4}};
    latentd_attach_options options = {sizeof options, "s3://made/up", identity, NULL, MIB / 2};
    TRY(latentd_attach(client, name, &options, &known, err));
    return latentd_add_parts(client, name, parts, COUNT_OF(parts), &known, err);
}

struct request {
    struct hash id;
    uint64_t offset, length;
};

static void answer(int socket, const struct request *request) {
    uint8_t bytes[STORED_PAGE];
    uint64_t seed, page = request->offset / STORED_PAGE;
    memcpy(&seed, request->id.bytes, sizeof seed);
    bool wanted = send(socket, &(uint32_t){LATENTD_OK}, sizeof(uint32_t), MSG_NOSIGNAL) > 0;
    for (uint64_t left = request->length; wanted && left > sizeof seed; page++) {
        size_t size = min_u64(left, STORED_PAGE) - sizeof seed;
        for (size_t i = 0; i < size; i++)
            bytes[i] = (uint8_t)((page + i / 8) % 7 * (i % 8 == 0)); /* Small in every dtype. */
        uint64_t sum = hash_seeded(bytes, size, seed + page);
        memcpy(bytes + size, &sum, sizeof sum);
        wanted = send(socket, bytes, size + sizeof sum, MSG_NOSIGNAL) > 0;
        left -= size + sizeof sum;
    }
}

/* An answer fits its socket's buffer, so one at a time keeps nobody waiting. */
static void *serve(void *context) {
    int requests = (int)(intptr_t)context, socket;
    for (;;) {
        struct request request;
        union {
            struct cmsghdr header;
            char space[CMSG_SPACE(sizeof socket)];
        } control;
        struct msghdr message = {.msg_iov = &(struct iovec){&request, sizeof request},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        if (recvmsg(requests, &message, MSG_CMSG_CLOEXEC) != sizeof request)
            break;
        memcpy(&socket, control.space + CMSG_LEN(0), sizeof socket);
        answer(socket, &request);
        close(socket);
    }
    close(requests);
    return NULL;
}

latentd_status location_serve(int socket, latentd_error *err) {
    pthread_t thread;
    intptr_t copy = fcntl(socket, F_DUPFD_CLOEXEC, 0);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (pthread_create(&thread, NULL, serve, (void *)copy) == 0)
        return pthread_detach(thread);
    close((int)copy);
    snprintf(err->message, sizeof err->message, "cannot start the fetcher's thread");
    return err->status = LATENTD_NO_MEMORY;
}
