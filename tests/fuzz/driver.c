/* With libFuzzer, the seeds are written to the folder $LATENTD_FUZZ_SEEDS. Without it, the program
 * replays them. */
#include "proto/hash.h"
#include "tests/fuzz/fuzz.h"

#include <sys/random.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static unsigned seeds;

/* Inputs hold datasets' ids, which must be the same in each run for a finding to be replayed. */
int getentropy(void *out, size_t size) {
    static _Atomic uint64_t count;
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)out)[i] = (uint8_t)hash_checksum(&size, sizeof size, count++);
    return 0;
}

void append(struct buffer *out, const void *bytes, size_t size) {
    CHECK(size == 0 || buffer_append(out, bytes, size));
}

void append_message(struct buffer *out, const ProtobufCMessage *message) {
    CHECK(buffer_reserve(out, protobuf_c_message_get_packed_size(message) + 1));
    out->size += protobuf_c_message_pack(message, (uint8_t *)out->data + out->size);
}

static void write_seed(const void *bytes, size_t size) {
    char path[4200];
    snprintf(path, sizeof path, "%s/seed-%u", getenv("LATENTD_FUZZ_SEEDS"), seeds++);
    FILE *file = fopen(path, "we");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    fuzz_set_up();
    if (getenv("LATENTD_FUZZ_SEEDS"))
        fuzz_seeds(write_seed);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    fuzz_one(bytes, size);
    return 0;
}

#ifndef WITH_LIBFUZZER
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t room) {
    (void)bytes, (void)size, (void)room;
    abort(); /* Only libFuzzer asks for mutations. */
}

static void replay(const void *bytes, size_t size) {
    fuzz_one(bytes, size);
    seeds++;
}

int main(void) {
    fuzz_set_up();
    fuzz_seeds(replay);
    printf("replayed %u seeds\n", seeds);
    return seeds ? EXIT_SUCCESS : EXIT_FAILURE;
}
#endif
