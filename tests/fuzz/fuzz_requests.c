/* An input is what clients send: frames, whole or not. Between them, two lengths that no frame has
 * switch to another connection or close one. The seeds are recorded from the acts.
 *
 * Each whole frame must be answered, streams must give batches, and at the end the daemon must have
 * its whole budget back. */
#include "daemon/index/schema.h"
#include "proto/address.h"
#include "proto/clock.h"
#include "proto/frame.h"
#include "proto/ring.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/weight.h"
#include "tests/support/c/acts.h"
#include "tests/support/c/check.h"
#include "tests/support/c/location.h"

#include <dlfcn.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define LINES 16
#define SWITCH_TO 0xffffff00u
#define CLOSE 0xfffffe00u
#define MOST_FRAMES 128
#define BATCHES_TAKEN 3

static struct line {
    int socket, fds[FRAME_MAX_FDS]; /* 0 for none. */
    bool may_be_ended;              /* A dataset was removed by force. */
    bool follows;                   /* So it may rightly wait for a commit. */
} lines[LINES];

static _Thread_local struct buffer *recording;

static void append_word(struct buffer *out, uint32_t word) {
    append(out, &word, sizeof word);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    static __typeof__(sendmsg) *_Atomic real;
    if (!real)
        real = (__typeof__(sendmsg) *)dlsym(RTLD_NEXT, "sendmsg");
    static _Thread_local int last;
    if (recording && message->msg_iov->iov_len > FRAME_HEADER_BYTES) { /* Not a bell. */
        if (fd != last || recording->size == 0)
            append_word(recording, SWITCH_TO + (uint32_t)(last = fd) % LINES);
        append(recording, message->msg_iov->iov_base, message->msg_iov->iov_len);
    }
    return real(fd, message, flags);
}

int shutdown(int fd, int how) {
    if (recording && how == SHUT_RDWR)
        append_word(recording, CLOSE + (uint32_t)fd % LINES);
    return ((__typeof__(shutdown) *)dlsym(RTLD_NEXT, "shutdown"))(fd, how);
}

static void restore_all(void) {
    for (size_t i = 0; i < COUNT_OF(act_datasets); i++)
        stage_restore(act_datasets[i]);
}

void fuzz_set_up(void) {
    stage_start(MIB / 2);
    atexit(stage_stop);
    acts_prepare();
    restore_all();
}

/* What no act sends: Follow, since their rewrites end at once, and frames that are not whole. */
static void take_oddities(seed_taker *take) {
    Wire__Hello hello = WIRE__HELLO__INIT;
    Wire__Rewrite rewrite = WIRE__REWRITE__INIT;
    struct buffer seed = {0};
    hello.oldest = hello.newest = PROTOCOL_VERSION;
    rewrite.name = wire_text("large");
    rewrite.kind_case = WIRE__REWRITE__KIND_COMPACT;
    rewrite.compact = &(Wire__Rewrite__Compact)WIRE__REWRITE__COMPACT__INIT;
    const Wire__Request requests[] = {
        WIRE_REQUEST(HELLO, hello, &hello), WIRE_REQUEST(REWRITE, rewrite, &rewrite),
        WIRE_REQUEST(FOLLOW, follow, &(Wire__Follow)WIRE__FOLLOW__INIT)};
    for (size_t i = 0; i < COUNT_OF(requests); i++)
        CHECK(frame_pack(&requests[i].base, &seed, NULL) == CODE_OK);
    take(seed.data, seed.size - 1);
    append_word(&seed, MAX_FRAME_BYTES + 1);
    take(seed.data, seed.size);
    buffer_free(&seed);
}

void fuzz_seeds(seed_taker *take) {
    take_oddities(take);
    for (const struct act *act = acts; act < acts + act_count; act++) {
        struct buffer seed = {0};
        struct scene scene;
        recording = &seed;
        CHECK(act_play(act, &scene) == LATENTD_OK);
        recording = NULL;
        stage_check_idle();
        stage_clear();
        restore_all();
        take(seed.data, seed.size);
        buffer_free(&seed);
    }
}

/* The length of the next mark or whole frame, or else of all that is left. */
static size_t next_size(const uint8_t *bytes, size_t size, uint32_t *word) {
    *word = MAX_FRAME_BYTES;
    if (size >= sizeof *word)
        memcpy(word, bytes, sizeof *word);
    bool is_mark = *word - SWITCH_TO < LINES || *word - CLOSE < LINES;
    return min_u64(sizeof *word + (is_mark ? 0 : *word), size);
}

/* Gives the put the hashes that fit a payload of zeros, which is what its ring holds. */
static void fit_hashes(Wire__Put *put) {
    static const uint8_t zeros[3 * MIB];
    struct schema *schema = schema_new(put->key_kind, put->n_fields);
    struct hasher *hasher = hasher_new();
    uint64_t total = 0, bytes;
    CHECK(schema && hasher);
    for (size_t i = 0; i < put->n_fields; i++)
        schema_add(schema, put->fields[i]->name.data, put->fields[i]->name.len,
                   put->fields[i]->dtype, put->fields[i]->rank, NULL);
    for (size_t i = 0; i < put->n_entries; i++) {
        Wire__Put__Entry *entry = put->entries[i];
        if (entry->hash.len != HASH_BYTES ||
            schema_sample_bytes(schema, entry->dims, entry->n_dims, &bytes, NULL) != CODE_OK ||
            bytes > sizeof zeros)
            continue;
        hasher_begin_sample(hasher, put->key_kind, (struct key){entry->key.data, entry->key.len},
                            entry->meta.data, entry->meta.len);
        for (size_t field = 0; field < schema->field_count; field++) {
            field_begin_hash(&schema->fields[field], entry->dims, hasher);
            hasher_update(hasher, zeros, field_bytes(&schema->fields[field], entry->dims));
        }
        memcpy(entry->hash.data, hasher_finish(hasher).bytes, HASH_BYTES);
        total += bytes;
    }
    if (put->payload)
        put->payload->length = min_u64(total, 2 * MIB);
    hasher_free(hasher);
    schema_free(schema);
}

static void append_mutated(const uint8_t *body, size_t size, uint64_t *seed, struct buffer *out) {
    struct buffer made = {0};
    mutate_message(&wire__request__descriptor, body, size, seed, &made);
    Wire__Request *request = frame_unpack(&wire__request__descriptor, made.data, made.size);
    if (request && request->body_case == WIRE__REQUEST__BODY_PUT && random_below(seed, 4))
        fit_hashes(request->put);
    CHECK(!request || frame_pack(&request->base, out, NULL) == CODE_OK);
    frame_free_message(request);
    buffer_free(&made);
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned number) {
    uint64_t seed = number + ((uint64_t)1 << 32), how = random_below(&seed, 16);
    size_t starts[MOST_FRAMES + 1] = {0}, count = 0;
    uint32_t word;
    for (; count < MOST_FRAMES && starts[count] < size; count++)
        starts[count + 1] =
            starts[count] + next_size(bytes + starts[count], size - starts[count], &word);
    if (how == 0 || count == 0)
        return LLVMFuzzerMutate(bytes, size, room);
    /* The longer frames are those with more to change. */
    size_t at = 0, other = random_below(&seed, count), place = random_below(&seed, starts[count]);
    while (starts[at + 1] <= place)
        at++;
    size_t length = starts[at + 1] - starts[at];
    struct buffer made = {0};
    append(&made, bytes, starts[at]);
    if (how == 1 || how == 2)
        append(&made, bytes + starts[other], starts[other + 1] - starts[other]);
    if (how == 2)
        append(&made, bytes + starts[at], length);
    if (how > 3 && length >= sizeof word)
        append_mutated(bytes + starts[at] + sizeof word, length - sizeof word, &seed, &made);
    append(&made, bytes + starts[at + 1], size - starts[at + 1]);
    return mutate_finish(&made, bytes, size, room);
}

/* The daemon closes its end once the session has let go of everything. */
static void close_line(struct line *line) {
    char rest[4096];
    if (line->socket && shutdown(line->socket, SHUT_WR) == 0)
        while (read(line->socket, rest, sizeof rest) > 0)
            continue;
    const int fds[] = {line->socket, line->fds[0], line->fds[1]};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        CHECK(!fds[i] || close(fds[i]) == 0);
    *line = (struct line){0};
}

static Wire__Reply *receive(struct line *line) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof line->fds)];
    } control;
    uint32_t size;
    struct msghdr message = {.msg_iov = &(struct iovec){&size, sizeof size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t got = recvmsg(line->socket, &message, MSG_WAITALL);
    if (got <= 0 && line->may_be_ended)
        return NULL;
    CHECK(got == sizeof size && size <= MAX_FRAME_BYTES);
    if (message.msg_controllen) {
        CHECK(!line->fds[0]);
        memcpy(line->fds, control.space + CMSG_LEN(0), control.header.cmsg_len - CMSG_LEN(0));
    }
    uint8_t *body = malloc(size + 1);
    CHECK(body && (size == 0 || recv(line->socket, body, size, MSG_WAITALL) == size));
    Wire__Reply *reply = frame_unpack(&wire__reply__descriptor, body, size);
    CHECK(reply && (reply->code == CODE_OK || reply->message.len));
    CHECK(text_is_utf8(reply->message.data, reply->message.len));
    free(body);
    return reply;
}

static void take_batches(const struct line *line, uint64_t first) {
    struct ring_header *header =
        mmap(NULL, RING_HEADER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, line->fds[0], 0);
    CHECK(header != MAP_FAILED);
    uint64_t deadline =
        line->follows || line->may_be_ended ? clock_now() + 5 * MILLISECOND : UINT64_MAX;
    for (uint64_t ticket = first; ticket < first + BATCHES_TAKEN && clock_now() < deadline;) {
        uint64_t awaited = ticket;
        for (size_t i = 0; i < RING_MAX_SLOTS; i++) {
            uint64_t found = header->slots[i].ticket;
            if (found && found <= ticket) {
                header->slots[i].ticket = 0;
                ticket += found == ticket;
                frame_send(line->fds[1], "", 1, NULL, 0);
            }
        }
        if (ticket == awaited)
            usleep(100);
    }
    munmap(header, RING_HEADER_BYTES);
}

/* Removing a dataset that is in use is refused only after seconds. */
static bool is_slow(const Wire__Request *request) {
    bool in_use = false;
    for (size_t i = 0; i < LINES; i++)
        in_use |= lines[i].fds[0] != 0;
    if (request->body_case == WIRE__REQUEST__BODY_MAKE_MOCK)
        return mock_is_heavy(request->make_mock->mock);
    return request->body_case == WIRE__REQUEST__BODY_REMOVE && in_use && !request->remove->force;
}

static bool only_reads(const Wire__Request *request) {
    switch (request->body_case) {
    case WIRE__REQUEST__BODY_HELLO:
    case WIRE__REQUEST__BODY_DESCRIBE:
    case WIRE__REQUEST__BODY_LIST_KEYS:
    case WIRE__REQUEST__BODY_READ_SAMPLE:
    case WIRE__REQUEST__BODY_SEEK:
    case WIRE__REQUEST__BODY_PREVIEW:
        return true;
    case WIRE__REQUEST__BODY_OPEN_STREAM:
        return request->open_stream->kind_case != WIRE__OPEN_STREAM__KIND_ROWS ||
               !request->open_stream->rows->following;
    default:
        return false;
    }
}

/* Returns true if the store may have changed. */
static bool send_frame(struct line *line, const uint8_t *bytes, size_t size, bool whole) {
    Wire__Request *request =
        whole ? frame_unpack(&wire__request__descriptor, bytes + FRAME_HEADER_BYTES,
                             size - FRAME_HEADER_BYTES)
              : NULL;
    bool slow = request && is_slow(request), changes = request && !only_reads(request);
    bool fetches = request && request->body_case == WIRE__REQUEST__BODY_OPEN_FETCHER;
    for (size_t i = 0; request && i < LINES; i++)
        lines[i].may_be_ended |= lines[i].socket &&
                                 request->body_case == WIRE__REQUEST__BODY_REMOVE &&
                                 request->remove->force;
    frame_free_message(request);
    if (slow)
        return false;
    if (!line->socket) {
        line->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        CHECK(line->socket > 0 && address_connect(line->socket, stage_socket) == 0);
    }
    CHECK(send(line->socket, bytes, size, MSG_NOSIGNAL) == (ssize_t)size || !whole ||
          line->may_be_ended);
    Wire__Reply *reply = whole ? receive(line) : NULL;
    if (reply && fetches && reply->code == CODE_OK)
        CHECK(location_serve(line->fds[0], &(latentd_error){0}) == LATENTD_OK);
    if (reply && reply->body_case == WIRE__REPLY__BODY_STREAM)
        line->follows = reply->stream->log_identity.len > 0;
    if (reply && reply->body_case == WIRE__REPLY__BODY_FIRST_TICKET)
        take_batches(line, reply->first_ticket);
    frame_free_message(reply);
    return changes;
}

void fuzz_one(const uint8_t *bytes, size_t size) {
    struct line *line = lines;
    bool changed = false;
    /* libFuzzer's timer must interrupt no wait. */
    struct sigaction timer;
    CHECK(sigaction(SIGALRM, NULL, &timer) == 0);
    timer.sa_flags |= SA_RESTART;
    CHECK(sigaction(SIGALRM, &timer, NULL) == 0);
    for (size_t count = 0; size && count < MOST_FRAMES; count++) {
        uint32_t word;
        size_t length = next_size(bytes, size, &word);
        if (word - SWITCH_TO < LINES)
            line = &lines[word - SWITCH_TO];
        else if (word - CLOSE < LINES)
            close_line(&lines[word - CLOSE]);
        else
            changed |= send_frame(line, bytes, length, length == sizeof word + word);
        bytes += length;
        size -= length;
    }
    for (size_t i = 0; i < LINES; i++)
        close_line(&lines[i]);
    stage_check_idle();
    if (changed) {
        stage_clear();
        restore_all();
    }
}
