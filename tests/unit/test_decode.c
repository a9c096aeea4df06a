#include "daemon/kernels/decode.h"
#include "proto/convert.h"
#include "proto/dtype.h"
#include "tests/support/c/check.h"

#include <math.h>

enum { ROWS = 3, LINE = 64 };

static const uint32_t dtypes[] = {DTYPE_F16, DTYPE_BF16, DTYPE_F32, DTYPE_F64};

static void *allocate(size_t size) {
    void *memory = aligned_alloc(LINE, round_up(size, LINE));
    REQUIRE(memory);
    return memory;
}

/* Of 8 significant bits, between 2^-12 and 2^4. */
static float random_size(uint64_t *seed) {
    return ldexpf((float)(128 + random_below(seed, 128)), (int)random_below(seed, 16) - 19);
}

struct field {
    struct encoding *encoding;
    uint8_t *bytes; /* No longer than it need be, for the sanitizer's sake. */
    uint8_t *decoded;
    uint64_t piece; /* The bytes lie in pieces of this size. */
};

static struct field random_field(uint64_t *seed, uint64_t width) {
    struct calibration_head head = {4 + 2 * (uint32_t)random_below(seed, 3),
                                    dtypes[random_below(seed, 3)], 1, 0};
    size_t start = sizeof head + sizeof width, size = start + 2 * width * sizeof(float);
    uint8_t *calibration = allocate(size);
    memcpy(calibration, &head, sizeof head);
    memcpy(calibration + sizeof head, &width, sizeof width);
    for (float *mean = (float *)(calibration + start), *end = mean + width; mean < end; mean++) {
        *mean = random_below(seed, 4) ? random_size(seed) / 3 - 1 : 0;
        mean[width] = random_size(seed);
    }
    struct field field = {.piece = 1 + random_below(seed, random_below(seed, 2) ? 90 : 9000)};
    struct error err;
    SUCCEEDS(encoding_new(calibration, size, &field.encoding, &err));
    free(calibration);
    const uint64_t row_bytes = field.encoding->row_bytes,
                   out_bytes = width * dtype_size(head.dtype);
    field.bytes = malloc(ROWS * row_bytes);
    field.decoded = allocate(ROWS * out_bytes);
    REQUIRE(field.bytes);
    for (size_t row = 0; row < ROWS; row++) {
        uint8_t *bytes = field.bytes + row * row_bytes;
        for (size_t i = 0; i < row_bytes; i++)
            bytes[i] = (uint8_t)random_below(seed, 256);
        for (size_t i = 0; i < row_bytes; i += group_bytes(head.bits, GROUP_VALUES)) {
            uint32_t step = float_to_bits(random_size(seed)) >> 16 | (bytes[i] & 1) << 15;
            memcpy(bytes + i, &step, STEP_BYTES);
        }
        encoding_decode(field.encoding, bytes, 0, width, field.decoded + row * out_bytes);
    }
    return field;
}

static void free_field(struct field field) {
    encoding_release(field.encoding);
    free(field.bytes);
    free(field.decoded);
}

static void check_kernel(decode_kernel *kernel) {
    uint64_t seed = 1;
    for (int trial = 0; trial < 300; trial++) {
        size_t groups = 1 + random_below(&seed, 20), first = random_below(&seed, groups);
        struct field field = random_field(&seed, groups * GROUP_VALUES);
        size_t group_size = GROUP_VALUES * dtype_size(field.encoding->head.dtype);
        uint8_t *out = allocate(groups * group_size);
        const uint8_t *in = field.bytes + (ROWS - 1) * field.encoding->row_bytes +
                            first * group_bytes(field.encoding->head.bits, GROUP_VALUES);
        kernel(&(struct group_run){field.encoding, in, in, first * GROUP_VALUES, groups - first,
                                   out, trial % 2});
        assert_memory_equal(out, field.decoded + ((ROWS - 1) * groups + first) * group_size,
                            (groups - first) * group_size);
        free(out);
        free_field(field);
    }
}

TEST(the_processors_kernels_give_the_portable_bits) {
    decode_kernel *kernels[] = {decode_avx2(), decode_avx512(), decode_neon()};
    for (size_t i = 0; i < COUNT_OF(kernels); i++)
        if (kernels[i])
            check_kernel(kernels[i]);
    if (!decode_avx512() && !decode_neon())
        SKIP("this processor has neither AVX-512 nor NEON");
}

static int find_piece(const void *context, uint64_t offset, uint64_t size, struct key *bytes,
                      UNUSED struct error *err) {
    const struct field *field = context;
    assert_true(size && offset + size <= ROWS * field->encoding->row_bytes);
    *bytes =
        (struct key){field->bytes + offset, min_u64(size, field->piece - offset % field->piece)};
    return CODE_OK;
}

TEST(any_range_from_any_pieces_is_the_decoded_field_cast) {
    uint64_t seed = 2;
    for (int trial = 0; trial < 1500; trial++) {
        uint64_t width = 1 + random_below(&seed, trial % 10 ? 100 : 5000);
        struct field field = random_field(&seed, width);
        struct cast cast = {field.encoding->head.dtype, dtypes[random_below(&seed, 4)]};
        bool whole = trial % 3 == 0;
        uint64_t first = whole ? 0 : random_below(&seed, ROWS * width);
        uint64_t count = whole ? ROWS * width : 1 + random_below(&seed, ROWS * width - first);
        size_t size = count * dtype_size(cast.to);
        uint8_t *due = allocate(size), *out = malloc(size);
        REQUIRE(out);
        convert(cast, due, field.decoded + first * dtype_size(cast.from), count);
        const uint8_t *rows[ROWS];
        const struct encoding *encodings[ROWS];
        for (size_t i = 0; i < ROWS; i++) {
            rows[i] = field.bytes + i * field.encoding->row_bytes;
            encodings[i] = field.encoding;
        }
        if (whole)
            decode_rows(&(struct decoding){cast.to, out, rows, encodings, ROWS, 0});
        else
            assert_int_equal(
                decode_range(&(struct value_range){field.encoding, first, count, cast.to, out,
                                                   trial % 2, find_piece, &field},
                             NULL),
                CODE_OK);
        assert_memory_equal(out, due, size);
        free(due);
        free(out);
        free_field(field);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_processors_kernels_give_the_portable_bits),
        cmocka_unit_test(any_range_from_any_pieces_is_the_decoded_field_cast),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
