/* What a client cannot easily make the store do: tiny segments, payload in odd pieces, and lies. */
#include "daemon/catalog/store.h"
#include "daemon/dataset/reader.h"
#include "daemon/dataset/versions.h"
#include "daemon/write/writer.h"
#include "proto/dtype.h"
#include "proto/frame.h"
#include "tests/support/c/check.h"
#include "tests/support/c/scratch.h"

#include <string.h>

#define LARGEST (3 * MIB)

static struct error err;
static char *folder;
static struct store *store;
static struct dataset *dataset;
static struct writer *writer;
static uint8_t payload[LARGEST + 256];

static void open_all(void) {
    struct writer_state state;
    SUCCEEDS(store_open(folder, &store, &err));
    SUCCEEDS(
        store_acquire(store, "d", 1, &(struct dataset_spec){.fingerprint = ""}, &dataset, &err));
    dataset->segment_bytes = 4 * MIB;
    SUCCEEDS(writer_open(dataset, (uint8_t[WRITER_ID_BYTES]){0}, &writer, &state, &err));
}

static void close_all(void) {
    SUCCEEDS(writer_close(writer, &err));
    store_release(dataset);
    store_close(store);
}

static int set_up(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof payload; i++)
        payload[i] = (uint8_t)random_below(&seed, 256);
    folder = scratch_make();
    open_all();
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    close_all();
    scratch_remove(folder);
    return 0;
}

/* Sample k is `rows` x `width` bytes of the payload, from offset k. */
static void announce(int64_t number, uint64_t rows, uint64_t width) {
    uint8_t key[INTEGER_KEY_BYTES];
    uint64_t dims[] = {rows, width};
    key_encode_integer(number, key);
    struct hasher *hasher = hasher_new();
    hasher_begin_sample(hasher, KEY_INTEGER, (struct key){key, sizeof key}, NULL, 0);
    hasher_begin_field(hasher, "x", DTYPE_U8, dims, 2);
    hasher_update(hasher, payload + number, rows * width);
    struct hash hash = hasher_finish(hasher);
    hasher_free(hasher);

    Wire__Field field = wire_field("x", DTYPE_U8, 2);
    Wire__Put__Entry entry = WIRE__PUT__ENTRY__INIT;
    entry.key = wire_bytes(key, sizeof key);
    entry.hash = wire_bytes(&hash, sizeof hash);
    entry.n_dims = 2;
    entry.dims = dims;
    Wire__Put put = WIRE__PUT__INIT;
    put.key_kind = KEY_INTEGER;
    put.n_fields = put.n_entries = 1;
    put.fields = (Wire__Field *[]){&field};
    put.entries = (Wire__Put__Entry *[]){&entry};
    uint8_t packed[256];
    Wire__Put *owned = wire__put__unpack(NULL, wire__put__pack(&put, packed), packed);
    struct writer_state state;
    SUCCEEDS(writer_accept(writer, &owned, &state, &err));
    REQUIRE(!owned);
}

static int flush(bool commit, bool background) {
    Wire__Flush request = WIRE__FLUSH__INIT;
    struct writer_state state;
    request.commit = commit;
    request.background = background;
    return writer_flush(writer, &request, &state, &err);
}

static int read_back(int64_t number, uint64_t size) {
    static uint8_t copy[LARGEST];
    uint8_t key[INTEGER_KEY_BYTES];
    uint64_t got = sizeof copy;
    Record__Sample *record;
    key_encode_integer(number, key);
    TRY(reader_find(dataset, KEY_INTEGER, (struct key){key, sizeof key}, VERSION_DRAFT, &record,
                    &err));
    SUCCEEDS(reader_verify(dataset, NULL, (struct key){key, sizeof key}, record, &err));
    SUCCEEDS(reader_copy(&(struct payload){dataset->blocks, dataset_schema(dataset), record}, 0,
                         copy, &got, &err));
    record_free(record);
    REQUIRE(got == size && memcmp(copy, payload + number, size) == 0);
    return CODE_OK;
}

TEST(samples_survive_any_pieces_segments_and_reopening) {
    static const uint64_t widths[] = {0, 1, 1536, 4096, 600000, MIB, MIB + 1, LARGEST};
    uint64_t seed = 2, sizes[64];
    for (size_t key = 0; key < COUNT_OF(sizes); key++) {
        uint64_t width = widths[random_below(&seed, COUNT_OF(widths))];
        uint64_t rows = random_below(&seed, LARGEST / max_u64(width, 1) / (key % 3 ? 1 : 50) + 2) %
                        (LARGEST / max_u64(width, 1) + 1);
        announce((int64_t)key, rows, width);
        sizes[key] = rows * width;
        for (uint64_t done = 0, piece; done < sizes[key]; done += piece) {
            piece = random_below(&seed, sizes[key] - done) + 1;
            SUCCEEDS(writer_expects(writer, piece, &err));
            writer_feed(writer, payload + key + done, piece);
        }
        if (key % 3 == 0)
            SUCCEEDS(flush(key % 4 == 0, key % 2));
        if (key % 20 == 19) {
            close_all();
            open_all();
        }
    }
    SUCCEEDS(flush(true, false));
    assert_true(dataset->next_segment > 10);
    for (size_t key = 0; key < COUNT_OF(sizes); key++)
        SUCCEEDS(read_back((int64_t)key, sizes[key]));
}

TEST(a_writer_that_leaves_halfway_keeps_only_whole_samples) {
    announce(0, 10, 100);
    writer_feed(writer, payload, 1000);
    announce(1, 2, MIB);
    writer_feed(writer, payload + 1, MIB + 5);
    assert_int_equal(writer_expects(writer, MIB, &err), CODE_PROTOCOL);
    close_all();
    open_all();
    SUCCEEDS(read_back(0, 1000));
    assert_int_equal(read_back(1, 0), CODE_NOT_FOUND);
}

TEST(bytes_that_do_not_match_their_hash_are_never_stored) {
    announce(0, 10, 100);
    writer_feed(writer, payload + 1, 1000);
    assert_int_equal(flush(true, false), CODE_DAMAGED);
    close_all();
    open_all();
    assert_int_equal(read_back(0, 0), CODE_NOT_FOUND);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(samples_survive_any_pieces_segments_and_reopening, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_writer_that_leaves_halfway_keeps_only_whole_samples,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(bytes_that_do_not_match_their_hash_are_never_stored, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
