/* Framing: each message is its length as 4 little-endian bytes, then its protobuf encoding.
 * Descriptors ride on the first byte of the frame that they belong to. */
#pragma once

#include "proto/buffer.h"
#include "proto/error.h"
#include "proto/wire.pb-c.h"

#include <sys/types.h>

#define PROTOCOL_VERSION 1
/* Revision 1 knows `combine`, `by_field`, `skip_first`, `bucket_batches`, `repeats`, `block`,
 * and the `fields` of a sample. */
#define PROTOCOL_REVISION 1
#define FRAME_HEADER_BYTES sizeof(uint32_t)
#define FRAME_MAX_FDS 2

/* Appends the framed message to `out`. */
int frame_pack(const ProtobufCMessage *message, struct buffer *out, struct error *err);

/* Parses a frame's body, refusing one that would take far more memory than any honest message.
 * Free the result with frame_free_message(). After NULL, errno is ENOMEM if memory ran out. */
void *frame_unpack(const ProtobufCMessageDescriptor *type, const void *body, size_t size);
/* A copy that owns all its parts, to free likewise; or NULL when out of memory. */
void *frame_copy_message(const ProtobufCMessage *message);
void frame_free_message(void *message);

/* One sendmsg() that neither blocks nor raises SIGPIPE. */
ssize_t frame_send(int socket, const void *bytes, size_t size, const int *fds, size_t fd_count);

/* A request or a reply with this body, such as WIRE_REQUEST(SEEK, seek, &seek). */
#define WIRE_REQUEST(NAME, member, value)                                         \
    ((Wire__Request){.base = PROTOBUF_C_MESSAGE_INIT(&wire__request__descriptor), \
                     .body_case = WIRE__REQUEST__BODY_##NAME,                     \
                     .member = (value)})
#define WIRE_REPLY(NAME, member, value)                                       \
    ((Wire__Reply){.base = PROTOBUF_C_MESSAGE_INIT(&wire__reply__descriptor), \
                   .body_case = WIRE__REPLY__BODY_##NAME,                     \
                   .member = (value)})

static inline ProtobufCBinaryData wire_bytes(const void *bytes, size_t size) {
    return (ProtobufCBinaryData){size, (uint8_t *)bytes};
}

/* NULL gives no bytes. */
ProtobufCBinaryData wire_text(const char *text);
/* A NUL-terminated copy to free(), or NULL when out of memory. */
char *wire_copy_text(ProtobufCBinaryData bytes);

/* It borrows `name`. */
Wire__Field wire_field(const char *name, uint32_t dtype, uint32_t rank);
