#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

/* cmocka's own failures do not tell the analyser that they never return. */
#define REQUIRE(condition)              \
    do {                                \
        if (!(condition)) {             \
            fail_msg("%s", #condition); \
            abort();                    \
        }                               \
    } while (0)

/* For calls that fill a variable named `err`. */
#define SUCCEEDS(call)                              \
    do {                                            \
        if ((call) != 0) {                          \
            fail_msg("%s: %s", #call, err.message); \
            abort();                                \
        }                                           \
    } while (0)

#define TEST(name) static void name(void **state __attribute__((unused)))

/* A seeded generator: xorshift64*. */
static inline uint64_t random_below(uint64_t *seed, uint64_t limit) {
    *seed ^= *seed >> 12;
    *seed ^= *seed << 25;
    *seed ^= *seed >> 27;
    return (*seed * 0x2545f4914f6cdd1d >> 11) % limit;
}

/* Skips the test. `./dev` lists these lines at the end of a run. */
#define SKIP(reason)                                           \
    do {                                                       \
        print_message("skipped: %s (%s)\n", reason, __func__); \
        skip();                                                \
    } while (0)
