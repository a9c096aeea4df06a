#include "proto/frame.h"

#include "proto/bounds.h"
#include "proto/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

int frame_pack(const ProtobufCMessage *message, struct buffer *out, struct error *err) {
    size_t size = protobuf_c_message_get_packed_size(message);
    if (size > MAX_FRAME_BYTES)
        return FAIL(err, CODE_INVALID,
                    "keys, meta and shapes take %s in one call, and the limit is %s; pass fewer "
                    "at a time",
                    phrase_size(size).text, phrase_size(MAX_FRAME_BYTES).text);
    uint32_t header = (uint32_t)size;
    if (!buffer_reserve(out, sizeof header + size) || !buffer_append(out, &header, sizeof header))
        return FAIL_MEMORY(err);
    out->size += protobuf_c_message_pack(message, (uint8_t *)out->data + out->size);
    return CODE_OK;
}

static void *bounded_alloc(void *context, size_t size) {
    size_t *left = context, cost = size + 32;
    if (cost > *left)
        return NULL;
    *left -= cost;
    return malloc(size);
}

static void bounded_free(void *context, void *pointer) {
    (void)context;
    free(pointer);
}

void *frame_unpack(const ProtobufCMessageDescriptor *type, const void *body, size_t size) {
    size_t left = min_u64(64 * KIB + 64 * size, 512 * MIB);
    ProtobufCAllocator allocator = {bounded_alloc, bounded_free, &left};
    errno = 0;
    return protobuf_c_message_unpack(type, &allocator, size, body);
}

void *frame_copy_message(const ProtobufCMessage *message) {
    uint8_t *packed = malloc(protobuf_c_message_get_packed_size(message) + 1);
    void *copy = packed
                     ? protobuf_c_message_unpack(message->descriptor, NULL,
                                                 protobuf_c_message_pack(message, packed), packed)
                     : NULL;
    free(packed);
    return copy;
}

void frame_free_message(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}

ssize_t frame_send(int socket, const void *bytes, size_t size, const int *fds, size_t fd_count) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(FRAME_MAX_FDS * sizeof(int))];
    } control;
    struct iovec part = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (fd_count) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(control.space + CMSG_LEN(0), fds, fd_count * sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

ProtobufCBinaryData wire_text(const char *text) {
    return wire_bytes(text, text ? strlen(text) : 0);
}

char *wire_copy_text(ProtobufCBinaryData bytes) {
    return strndup(bytes.len ? (const char *)bytes.data : "", bytes.len);
}

Wire__Field wire_field(const char *name, uint32_t dtype, uint32_t rank) {
    Wire__Field field = WIRE__FIELD__INIT;
    field.name = wire_text(name);
    field.dtype = dtype;
    field.rank = rank;
    return field;
}
