#include "proto/bounds.h"
#include "proto/hash.h"
#include "tests/support/c/check.h"
#include "tests/support/c/order_rows.h"

#include <math.h>
#include <string.h>

static void *zeros(size_t count, size_t size) {
    void *memory = calloc(count, size);
    REQUIRE(memory);
    return memory;
}

TEST(permutations_are_bijections_by_either_route) {
    static const uint64_t sizes[] = {1, 2, 3, 255, 256, 257, 289, 290, 1000, 16383, 16384, 70001};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct permutation permutation;
        uint64_t *images = zeros(sizes[i], sizeof *images);
        bool *seen = zeros(sizes[i], sizeof *seen);
        permutation_init(&permutation, sizes[i], i);
        permutation_range(&permutation, 0, sizes[i], images);
        for (uint64_t index = 0; index < sizes[i]; index++) {
            REQUIRE(images[index] == permutation_at(&permutation, index));
            REQUIRE(images[index] < sizes[i] && !seen[images[index]]);
            seen[images[index]] = true;
        }
        free(images);
        free(seen);
    }
}

/* Chi-squared must lie within five of its standard deviations, on either side. Frees `counts`. */
static void assert_uniform(uint32_t *counts, size_t cells) {
    double total = 0, chi = 0, freedom = (double)cells - 1;
    for (size_t i = 0; i < cells; i++)
        total += counts[i];
    for (size_t i = 0; i < cells; i++)
        chi += pow(counts[i] - total / (double)cells, 2) / (total / (double)cells);
    free(counts);
    if (fabs(chi - freedom) > 5 * sqrt(2 * freedom))
        fail_msg("chi-squared is %.1f for %zu cells", chi, cells);
}

TEST(every_arrangement_of_a_few_items_is_as_likely) {
    for (uint64_t size = 2, arrangements = 2; size <= 6; arrangements *= ++size) {
        uint32_t *counts = zeros(arrangements, sizeof *counts);
        for (uint64_t key = 0; key < 40000; key++) {
            struct permutation permutation;
            uint64_t number = 0;
            permutation_init(&permutation, size, key);
            for (uint64_t i = 0; i < size; i++) {
                number *= size - i;
                for (uint64_t j = i + 1; j < size; j++)
                    number += permutation_at(&permutation, j) < permutation_at(&permutation, i);
            }
            counts[number]++;
        }
        assert_uniform(counts, arrangements);
    }
}

/* A weak Feistel network shows in the distance between the images of cells that share a line. */
TEST(places_and_distances_are_unbiased) {
    static const uint64_t sizes[] = {17, 257, 300, 1025, 16384, 20011};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint64_t size = sizes[i];
        uint32_t *places = zeros(size, sizeof *places), *across = zeros(size - 1, sizeof *across);
        uint32_t *down = zeros(size - 1, sizeof *down);
        for (uint64_t key = 0; key < 200000; key++) {
            struct permutation permutation;
            permutation_init(&permutation, size, key);
            uint64_t first = permutation_at(&permutation, 0), below = max_u64(permutation.width, 2);
            places[first]++;
            across[(permutation_at(&permutation, 1) + size - first) % size - 1]++;
            down[(permutation_at(&permutation, below) + size - first) % size - 1]++;
        }
        assert_uniform(places, size);
        assert_uniform(across, size - 1);
        assert_uniform(down, size - 1);
    }
}

static void check_epoch(const struct order *order, uint64_t number, uint32_t ranks) {
    const struct order_settings *settings = &order->settings;
    uint64_t *whole = zeros(settings->batch, sizeof *whole),
             *part = zeros(settings->batch, sizeof *part);
    bool *seen = zeros(settings->rows, sizeof *seen);
    uint64_t served = 0;
    struct epoch epoch;
    epoch_init(&epoch, order, number);
    for (uint64_t step = 0; step < order->steps; step++) {
        struct slice all = order_slice(order, step, 0, 1);
        REQUIRE(order_rows(&epoch, step, all, whole));
        for (uint64_t i = 0; i < all.valid; i++, served++) {
            REQUIRE(whole[i] < settings->rows && !seen[whole[i]]);
            REQUIRE(settings->shuffle || whole[i] == served);
            seen[whole[i]] = true;
        }
        uint64_t valid = 0;
        for (uint32_t rank = 0; rank < ranks; rank++) {
            struct slice slice = order_slice(order, step, rank, ranks);
            REQUIRE(order_rows(&epoch, step, slice, part));
            REQUIRE(memcmp(part, whole + valid, slice.valid * sizeof *part) == 0);
            valid += slice.valid;
        }
        REQUIRE(valid == all.valid);
    }
    assert_int_equal(served, settings->rows - (settings->drop_last ? order->tail : 0));
    free(whole);
    free(part);
    free(seen);
}

TEST(each_row_comes_once_on_any_number_of_ranks) {
    uint64_t seed = 1;
    for (int trial = 0; trial < 600; trial++) {
        uint32_t ranks = (uint32_t)random_below(&seed, 7) + 1;
        struct order_settings settings = {.seed = seed};
        settings.rows = random_below(&seed, trial % 3 ? 300 : 9000) + 1;
        settings.batch = ranks * (random_below(&seed, trial % 2 ? 8 : 300) + 1);
        settings.block_rows = random_below(&seed, trial % 5 ? 20 : 2000) + 1;
        settings.window_rows = random_below(&seed, 2 * settings.rows);
        settings.shuffle = trial % 7 != 0;
        settings.drop_last = random_below(&seed, 2);
        settings.max_steps = settings.drop_last && trial % 4 == 0 ? random_below(&seed, 9) : 0;
        settings.lanes = trial % 6 == 1 ? 128U << random_below(&seed, 4) : 0;
        struct order order;
        order_init(&order, &settings);
        check_epoch(&order, random_below(&seed, 100), ranks);
    }
}

TEST(every_row_is_as_likely_in_every_slot_and_in_the_tail) {
    enum { ROWS = 23, BATCH = 5 };
    struct order order;
    order_init(&order, &(struct order_settings){ROWS, BATCH, 4, 10, 7, 0, true, false, 0});
    for (uint64_t place = 0; place < ROWS; place++) {
        uint32_t *counts = zeros(ROWS, sizeof *counts);
        for (uint64_t number = 0; number < 5000; number++) {
            struct epoch epoch;
            uint64_t row = 0;
            epoch_init(&epoch, &order, number);
            REQUIRE(
                order_rows(&epoch, place / BATCH, (struct slice){place % BATCH, 1, 1, 1}, &row));
            counts[row]++;
        }
        assert_uniform(counts, ROWS);
    }
}

TEST(lanes_turn_over_one_by_one) {
    struct order order;
    struct epoch epoch;
    order_init(&order, &(struct order_settings){1 << 24, 4096, 16, 1 << 19, 0, 0, true, true, 0});
    epoch_init(&epoch, &order, 0);
    for (uint64_t step = 1; step < 400; step++) {
        unsigned turning = 0;
        for (unsigned lane = 0; lane < order.lanes; lane++) {
            struct window window;
            epoch_window(&epoch, lane, step, &window);
            turning += window.first_step == step;
            REQUIRE(window.rows <= (1 << 19) / ORDER_MAX_LANES);
        }
        assert_int_equal(turning, step % 2 == 0);
    }
}

/* If these change, so must ORDER_VERSION, and saved states of the old order must still be served.
 */
TEST(the_order_is_pinned) {
    static const struct {
        struct order_settings settings;
        uint64_t step, checksum;
    } pins[] = {
        {{100, 8, 3, 32, 0, 0, true, true, 0}, 5, 0xe374c70ff1a96303},
        {{1003, 100, 16, 1 << 20, 42, 0, true, false, 0}, 10, 0x58a12d5e552ec90c},
        {{10000000, 4096, 85, 2796202, 1, 0, true, true, 0}, 1234, 0xa9ddd323dd9229f3},
        {{1000000000000, 4096, 16, 524288, UINT64_MAX, 0, true, true, 0},
         200000000,
         0x9999225379e82fd},
    };
    for (size_t i = 0; i < COUNT_OF(pins); i++) {
        uint64_t rows[4096] = {0};
        struct order order;
        struct epoch epoch;
        order_init(&order, &pins[i].settings);
        epoch_init(&epoch, &order, 3);
        REQUIRE(
            order_rows(&epoch, pins[i].step, (struct slice){0, order.settings.batch, 0, 0}, rows));
        assert_int_equal(hash_checksum(rows, sizeof rows, 0), pins[i].checksum);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(permutations_are_bijections_by_either_route),
        cmocka_unit_test(every_arrangement_of_a_few_items_is_as_likely),
        cmocka_unit_test(places_and_distances_are_unbiased),
        cmocka_unit_test(each_row_comes_once_on_any_number_of_ranks),
        cmocka_unit_test(every_row_is_as_likely_in_every_slot_and_in_the_tail),
        cmocka_unit_test(lanes_turn_over_one_by_one),
        cmocka_unit_test(the_order_is_pinned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
