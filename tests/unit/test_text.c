#include "proto/bounds.h"
#include "proto/hash.h"
#include "proto/text.h"
#include "tests/support/c/check.h"

#include <string.h>

TEST(sizes_are_read_as_people_write_them) {
    static const struct {
        const char *text;
        uint64_t bytes;
    } good[] = {{"8G", 8 * GIB}, {"8GiB", 8 * GIB}, {"1.5 gb", 1536 * MIB},
                {"4096", 4096},  {" 2k", 2048},     {"7B", 7}};
    static const char *const bad[] = {"",    "G",    "-1G", "8X",    "8GG",
                                      "1e9", "0x10", "nan", "1..5G", "99999999P"};
    uint64_t bytes = 0;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(text_parse_size(good[i].text, &bytes));
        assert_int_equal(bytes, good[i].bytes);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(text_parse_size(bad[i], &bytes));
}

TEST(malformed_utf8_is_refused) {
    static const char *const bad[] = {"\x80",         "\xc0\xaf",         "\xe2\x82",
                                      "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xff"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(text_is_utf8(bad[i], strlen(bad[i])));
    assert_false(text_is_utf8("a\0b", 3));
    assert_true(text_is_utf8("\xc3\xa9\xf0\x9f\x98\x80\n", 7));
}

TEST(quoted_text_is_inert_whatever_the_bytes) {
    assert_string_equal(quote("\xc3\xa9\x1b\xc2\x9b\xff").text, "'\xc3\xa9\\x1b\\xc2\\x9b\\xff'");
    uint64_t seed = 1;
    for (int trial = 0; trial < 5000; trial++) {
        uint8_t bytes[400];
        size_t size = random_below(&seed, sizeof bytes);
        for (size_t i = 0; i < size; i++)
            bytes[i] = (uint8_t)random_below(&seed, 256);
        struct phrase quoted = quote_bytes(bytes, size);
        size_t length = strlen(quoted.text);
        REQUIRE(text_is_utf8(quoted.text, length) && quoted.text[length - 1] == '\'');
        for (size_t i = 0; i < length; i++)
            REQUIRE((uint8_t)quoted.text[i] >= ' ');
    }
}

TEST(digests_carry_and_wrap) {
    struct hash ones, one = {{[HASH_BYTES - 1] = 1}}, zero = {{0}};
    memset(&ones, 0xff, sizeof ones);
    assert_true(hash_equal(hash_add(ones, one), zero));
    assert_true(hash_equal(hash_subtract(zero, one), ones));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read_as_people_write_them),
        cmocka_unit_test(malformed_utf8_is_refused),
        cmocka_unit_test(quoted_text_is_inert_whatever_the_bytes),
        cmocka_unit_test(digests_carry_and_wrap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
