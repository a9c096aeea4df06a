/* What a target gives driver.c, which links it to libFuzzer or replays its seeds. */
#pragma once

#include "proto/buffer.h"
#include "tests/support/c/stage.h"

#include <protobuf-c/protobuf-c.h>

void fuzz_set_up(void);
/* Makes the seeds, among them an input for each fault that the target has found. */
typedef void seed_taker(const void *bytes, size_t size);
void fuzz_seeds(seed_taker *take);
void fuzz_one(const uint8_t *bytes, size_t size);

/* libFuzzer's. */
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t room, unsigned seed);

/* Appends the message to `out` with one field changed, added or dropped, at any depth. Changed
 * bytes alone would seldom leave a message that parses. */
void mutate_message(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size,
                    uint64_t *seed, struct buffer *out);
/* Ends a mutation: frees `made`, and gives it in place of `bytes` if there is room. */
size_t mutate_finish(struct buffer *made, uint8_t *bytes, size_t size, size_t room);

void append(struct buffer *out, const void *bytes, size_t size);
void append_message(struct buffer *out, const ProtobufCMessage *message);
