#include "proto/bounds.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/c/check.h"

#include <string.h>

#define MOST_FIELDS 256

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2 };

struct span {
    const uint8_t *start, *end;
};

struct item {
    uint64_t tag, number;
    struct span whole, body;
};

static uint64_t take_varint(struct span *span) {
    uint64_t value = 0;
    for (unsigned shift = 0; span->start < span->end && shift < 64; shift += 7) {
        value |= (uint64_t)(*span->start & 127) << shift;
        if (*span->start++ < 128)
            break;
    }
    return value;
}

static void append_varint(struct buffer *out, uint64_t value) {
    do {
        append(out, &(uint8_t){(uint8_t)(value | (value > 127 ? 128 : 0))}, 1);
    } while (value >>= 7);
}

static size_t size_of(struct span span) {
    return (size_t)(span.end - span.start);
}

static struct item take_item(struct span *span) {
    struct item item = {.whole.start = span->start};
    item.tag = take_varint(span);
    item.number = item.tag % 8 == FIXED64 ? 8 : take_varint(span);
    item.body.start = span->start;
    span->start += item.tag % 8 == VARINT ? 0 : min_u64(item.number, size_of(*span));
    item.body.end = item.whole.end = span->start;
    return item;
}

static uint64_t other_number(uint64_t old, uint64_t *seed) {
    uint64_t power = (uint64_t)1 << random_below(seed, 64), small = random_below(seed, 17);
    uint64_t choices[] = {0,     1,         small,     small,      old + 1,   old - 1,   2 * old,
                          power, power - 1, power + 1, UINT32_MAX, INT32_MAX, INT64_MAX, 0 - small};
    return choices[random_below(seed, COUNT_OF(choices))];
}

static void change_numbers(struct span list, uint64_t *seed, struct buffer *out) {
    uint64_t numbers[MOST_FIELDS + 1] = {0};
    size_t count = 0;
    while (list.start < list.end && count < MOST_FIELDS)
        numbers[count++] = take_varint(&list);
    size_t at = random_below(seed, count + 1);
    numbers[at] = other_number(numbers[at], seed);
    count = at == count ? count + 1 : count - (random_below(seed, 8) == 0);
    for (size_t i = 0; i < count; i++)
        append_varint(out, numbers[i]);
}

static void change_bytes(struct span old, uint64_t *seed, struct buffer *out) {
    static const char *const words[] = {"",    "small", "large", "clips", "mock",  "new",  "live",
                                        "job", "id",    "x",     "label", "video", "text", "{}"};
    if (old.start == old.end || random_below(seed, 2)) {
        const char *word = words[random_below(seed, COUNT_OF(words))];
        append(out, word, strlen(word));
        return;
    }
    append(out, old.start, size_of(old));
    CHECK(buffer_reserve(out, 16));
    out->size = LLVMFuzzerMutate(out->data, out->size, out->size + 16);
}

// NOLINTBEGIN(misc-no-recursion): as deep as the message.
static void append_changed(const ProtobufCFieldDescriptor *field, struct item old, uint64_t *seed,
                           struct buffer *out) {
    struct buffer body = {0};
    uint64_t kind = DELIMITED;
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        mutate_message(field->descriptor, old.body.start, size_of(old.body), seed, &body);
    } else if (field->type == PROTOBUF_C_TYPE_BYTES) {
        change_bytes(old.body, seed, &body);
    } else if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        change_numbers(old.body, seed, &body);
    } else if (field->type == PROTOBUF_C_TYPE_DOUBLE) {
        uint64_t bits = other_number(0, seed) << (random_below(seed, 2) * 52);
        append(&body, &bits, sizeof bits);
        kind = FIXED64;
    } else {
        append_varint(&body, other_number(old.number, seed));
        kind = VARINT;
    }
    append_varint(out, (uint64_t)field->id << 3 | kind);
    if (kind == DELIMITED)
        append_varint(out, body.size);
    append(out, body.data, body.size);
    buffer_free(&body);
}

void mutate_message(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size,
                    uint64_t *seed, struct buffer *out) {
    struct item items[MOST_FIELDS];
    size_t count = 0;
    for (struct span rest = {bytes, bytes + size}; rest.start < rest.end && count < MOST_FIELDS;)
        items[count++] = take_item(&rest);
    bool adds = count == 0 || random_below(seed, count == 1 ? 12 : 4) == 0;
    size_t chosen = adds ? count : random_below(seed, count);
    for (size_t i = 0; i < count; i++) {
        const ProtobufCFieldDescriptor *field =
            protobuf_c_message_descriptor_get_field(type, (unsigned)(items[i].tag >> 3));
        uint64_t how = i == chosen ? random_below(seed, 16) : 0;
        if (i != chosen || how == 1)
            append(out, items[i].whole.start, size_of(items[i].whole));
        if (how && field)
            append_changed(field, items[i], seed, out);
    }
    if (adds && type->n_fields)
        append_changed(&type->fields[random_below(seed, type->n_fields)],
                       (struct item){.body = {bytes, bytes}}, seed, out);
}
// NOLINTEND(misc-no-recursion)

size_t mutate_finish(struct buffer *made, uint8_t *bytes, size_t size, size_t room) {
    if (made->size && made->size <= room)
        memcpy(bytes, made->data, size = made->size);
    buffer_free(made);
    return size;
}
