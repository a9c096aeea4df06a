#include "daemon/kernels/gather.h"
#include "daemon/kernels/transpose.h"
#include "proto/bounds.h"
#include "proto/dtype.h"
#include "tests/support/c/check.h"

#include <string.h>

#define MARGIN ((size_t)128)

/* Random bits, with many of the low halves that decide a rounding. */
static void *random_row(uint64_t *seed, size_t bytes) {
    static const uint16_t ties[] = {0x8000, 0x7fff, 0x8001, 0x1000, 0x3000,
                                    0x0fff, 0,      0x7c00, 0x7f80};
    uint8_t *row = malloc(bytes);
    REQUIRE(row);
    for (size_t at = 0; at < bytes; at += 2) {
        uint16_t half = random_below(seed, 4) ? (uint16_t)random_below(seed, 65536)
                                              : ties[random_below(seed, COUNT_OF(ties))];
        memcpy(row + at, &half, min_u64(2, bytes - at));
    }
    return row;
}

static void check_kernel(gather_kernel *kernel, uint64_t *seed, struct cast cast) {
    const uint8_t *rows[19];
    size_t out_size = dtype_size(cast.to);
    struct gather gather = {cast, NULL, rows, random_below(seed, COUNT_OF(rows)) + 1, 0, 0};
    gather.elements = 256 / out_size + random_below(seed, random_below(seed, 2) ? 70 : 4000);
    bool aligned = random_below(seed, 2), is_long = random_below(seed, 40) == 0;
    gather.elements += is_long ? 65536 : 0;
    gather.count = is_long ? gather.count % 2 + 1 : gather.count;
    for (size_t i = 0; i < gather.count; i++)
        rows[i] = random_row(seed, gather.elements * dtype_size(cast.from));
    gather.gap = random_below(seed, 2) * random_below(seed, 300) * out_size;
    gather.gap += aligned ? -(gather.elements * out_size + gather.gap) % 64 : 0;
    size_t bytes = gather.count * (gather.elements * out_size + gather.gap) + 2 * MARGIN;
    size_t offset = MARGIN - random_below(seed, 64 / out_size) * out_size;
    uint8_t *fast = calloc(1, bytes), *plain = calloc(1, bytes);
    REQUIRE(fast && plain);

    gather.out = fast + offset;
    REQUIRE(kernel(&gather));
    bool overflowed = convert_take_overflow();
    gather_finish();
    gather.out = plain + offset;
    gather_portable(&gather);
    REQUIRE(memcmp(fast, plain, bytes) == 0);
    REQUIRE(overflowed == convert_take_overflow());
    for (size_t i = 0; i < gather.count; i++)
        free((void *)rows[i]);
    free(fast);
    free(plain);
}

TEST(the_fast_kernels_give_the_portable_bits_at_any_size_and_alignment) {
    static const uint32_t floats[] = {DTYPE_F16, DTYPE_BF16, DTYPE_F32};
    uint64_t seed = 1;
    gather_kernel *kernels[] = {gather_avx2(), gather_avx512(), gather_neon()};
    for (size_t i = 0; i < COUNT_OF(kernels); i++) {
        for (size_t trial = 0; kernels[i] && trial < 540; trial++) {
            check_kernel(kernels[i], &seed,
                         (struct cast){floats[trial % 3], floats[trial / 3 % 3]});
            if (trial % 9 == 0)
                check_kernel(kernels[i], &seed, (struct cast){DTYPE_U8, DTYPE_U8});
        }
    }
    if (!gather_avx512() && !gather_neon())
        SKIP("this processor has neither AVX-512 nor NEON");
}

TEST(a_transposition_puts_every_element_in_its_place) {
    uint64_t seed = 2;
    for (size_t trial = 0; trial < 400; trial++) {
        const uint8_t *lines[20];
        uint32_t places[100];
        size_t size = (size_t)1 << trial % 4, count = random_below(&seed, COUNT_OF(lines)) + 1;
        size_t columns = random_below(&seed, COUNT_OF(places)) + 1, stride = (count + 1) * size;
        for (size_t i = 0; i < count; i++)
            lines[i] = random_row(&seed, columns * size);
        for (size_t x = 0; x < columns; x++)
            places[x] = (uint32_t)((columns - 1 - x) * stride);
        uint8_t *out = calloc(columns, stride), *expected = calloc(columns, stride);
        REQUIRE(out && expected);
        transpose(lines, count, columns, size, places, out, 0);
        for (size_t i = 0; i < count; i++) {
            for (size_t x = 0; x < columns; x++)
                memcpy(expected + places[x] + i * size, lines[i] + x * size, size);
            free((void *)lines[i]);
        }
        REQUIRE(memcmp(out, expected, columns * stride) == 0);
        free(out);
        free(expected);
    }
}

TEST(casts_round_to_nearest_even) {
    static const struct {
        double value;
        uint16_t f16, bf16;
    } cases[] = {
        {1 + 0x1p-11, 0x3c00, 0x3f80},
        {1 + 0x3p-11, 0x3c02, 0x3f80},
        {1 + 0x1p-11 + 0x1p-40, 0x3c01, 0x3f80},
        {1 + 0x1p-8, 0x3c04, 0x3f80},
        {1 + 0x1p-8 + 0x1p-40, 0x3c04, 0x3f81},
        {65519.99, 0x7bff, 0x4780},
        {65520, 0x7c00, 0x4780},
        {-0x1p-25, 0x8000, 0xb300},
        {0x1.8p-25, 0x0001, 0x3340},
        {1e300, 0x7c00, 0x7f80},
        {1e-300, 0, 0},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint16_t half;
        convert((struct cast){DTYPE_F64, DTYPE_F16}, &half, &cases[i].value, 1);
        assert_int_equal(half, cases[i].f16);
        convert((struct cast){DTYPE_F64, DTYPE_BF16}, &half, &cases[i].value, 1);
        assert_int_equal(half, cases[i].bf16);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fast_kernels_give_the_portable_bits_at_any_size_and_alignment),
        cmocka_unit_test(a_transposition_puts_every_element_in_its_place),
        cmocka_unit_test(casts_round_to_nearest_even),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
