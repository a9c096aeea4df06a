/* Properties of buckets and packs, over seeded random settings. */
#include "daemon/plan/buckets.h"
#include "daemon/plan/packs.h"
#include "daemon/plan/pool.h"
#include "proto/bounds.h"
#include "proto/hash.h"
#include "tests/support/c/check.h"

#include <string.h>

enum { MOST = 6000 };

static uint32_t below(uint64_t *seed, uint64_t limit) {
    return (uint32_t)random_below(seed, limit);
}

static struct sequence random_sequence(uint64_t *seed) {
    uint32_t count = 1 + below(seed, below(seed, 20) ? 150 : MOST);
    return (struct sequence){count, 1 + below(seed, 9), 1 + below(seed, 2 * (uint64_t)count),
                             below(seed, 1000), below(seed, 5) > 0};
}

static void require_distinct(const uint32_t *samples, uint32_t count, uint32_t limit) {
    bool seen[MOST] = {false};
    for (uint32_t i = 0; i < count; i++) {
        REQUIRE(samples[i] < limit && !seen[samples[i]]);
        seen[samples[i]] = true;
    }
}

TEST(a_window_reads_only_its_own_blocks) {
    struct sequence sequence = {MOST, 10, 600, 0, true};
    uint32_t samples[MOST];
    sequence_write(&sequence, 7, samples);
    require_distinct(samples, MOST, MOST);
    for (uint32_t first = 0; first < MOST; first += sequence.window) {
        bool touched[MOST / 10] = {false};
        uint32_t blocks = 0, neighbours = 0;
        for (uint32_t i = first; i < first + sequence.window; i++) {
            blocks += !touched[samples[i] / 10];
            touched[samples[i] / 10] = true;
            neighbours += i > first && samples[i] / 10 == samples[i - 1] / 10;
        }
        assert_int_equal(blocks, 60);
        assert_in_range(neighbours, 0, 30);
    }
}

TEST(batches_hold_one_bucket_and_each_sample_once) {
    uint64_t seed = 1;
    for (int round = 0; round < 1000; round++) {
        uint32_t bucket_of[MOST], sizes[8] = {0}, served = 0;
        struct bucketing bucketing = {
            random_sequence(&seed), bucket_of,      sizes, 1 + below(&seed, 8),
            1 + below(&seed, 12),   below(&seed, 2)};
        for (uint32_t i = 0; i < bucketing.sequence.count; i++)
            sizes[bucket_of[i] = below(&seed, 1 + below(&seed, bucketing.buckets))]++;
        for (uint32_t i = 0; i < bucketing.buckets; i++)
            served += sizes[i] - (bucketing.drop_last ? sizes[i] % bucketing.batch : 0);
        struct schedule schedule;
        uint64_t steps = bucketing_steps(&bucketing);
        REQUIRE(bucketing_schedule(&bucketing, below(&seed, 9), &schedule));
        assert_int_equal(schedule.starts[steps], served);
        require_distinct(schedule.samples, served, bucketing.sequence.count);
        for (uint64_t step = 0; step < steps; step++) {
            const uint32_t *batch = schedule.samples + schedule.starts[step];
            uint32_t size = schedule_group_size(&schedule, step);
            assert_in_range(size, bucketing.drop_last ? bucketing.batch : 1, bucketing.batch);
            for (uint32_t i = 1; i < size; i++)
                REQUIRE(bucket_of[batch[i]] == bucket_of[batch[0]] &&
                        (bucketing.sequence.shuffle || batch[i] > batch[i - 1]));
        }
        schedule_destroy(&schedule);
    }
}

TEST(a_bucket_of_one_batch_falls_anywhere_in_the_epoch) {
    enum { COUNT = 808, EPOCHS = 400 };
    uint32_t bucket_of[COUNT], quarters[4] = {0};
    for (uint32_t i = 0; i < COUNT; i++)
        bucket_of[i] = i < 8;
    struct bucketing bucketing = {
        {COUNT, 1, COUNT, 0, true}, bucket_of, (uint32_t[]){800, 8}, 2, 8, true};
    for (uint64_t epoch = 0; epoch < EPOCHS; epoch++) {
        struct schedule schedule;
        REQUIRE(bucketing_schedule(&bucketing, epoch, &schedule));
        for (uint32_t step = 0; step < 101; step++)
            quarters[step * 4 / 101] += bucket_of[schedule.samples[schedule.starts[step]]];
        schedule_destroy(&schedule);
    }
    for (size_t i = 0; i < 4; i++)
        assert_in_range(quarters[i], 65, 135);
}

TEST(the_pool_finds_what_a_search_of_its_stretch_would) {
    enum { COUNT = 3000, SPAN = 64 };
    uint64_t seed = 2;
    uint32_t sequence[COUNT], lengths[COUNT];
    bool taken[COUNT] = {false};
    for (uint32_t i = 0; i < COUNT; i++) {
        sequence[i] = i;
        lengths[i] = 1 + below(&seed, ((uint64_t)2 << below(&seed, 31)) - 1);
    }
    struct pool *pool = pool_new(SPAN);
    REQUIRE(pool);
    pool_start(pool, sequence, COUNT, lengths);
    for (uint32_t oldest; (oldest = pool_oldest(pool)) != POOL_NONE;) {
        uint32_t limit = 1 + below(&seed, ((uint64_t)2 << below(&seed, 31)) - 1), best = 0,
                 least = UINT32_MAX;
        for (uint32_t i = oldest; i < COUNT && i < oldest + SPAN; i++) {
            best = !taken[i] && lengths[i] <= limit - limit / 1024 && lengths[i] > best ? lengths[i]
                                                                                        : best;
            least = !taken[i] && lengths[i] < least ? lengths[i] : least;
        }
        uint32_t place = pool_longest_within(pool, limit);
        assert_in_range(place == POOL_NONE ? 0 : lengths[place], best - best / 1024, limit);
        assert_in_range(lengths[pool_shortest(pool)], least, least + least / 1024);
        place = place == POOL_NONE || below(&seed, 3) == 0 ? oldest : place;
        REQUIRE(!taken[place] && pool_take(pool, place) == place);
        taken[place] = true;
    }
    REQUIRE(!memchr(taken, false, sizeof taken));
    free(pool);
}

static struct packing random_packing(uint64_t *seed, uint32_t *lengths) {
    struct packing packing = {.sequence = random_sequence(seed), .lengths = lengths};
    uint32_t count = packing.sequence.count;
    uint32_t longest = 1 + below(seed, (uint64_t)2 << below(seed, 30));
    uint32_t shortest = 1 + below(seed, below(seed, 2) ? longest : 1), skew = below(seed, 3);
    for (uint32_t i = 0; i < count; i++)
        lengths[i] = shortest + (below(seed, longest - shortest + 1) >> below(seed, 1 + 3 * skew));
    packing.budget = (uint32_t)min_u64(
        longest + (below(seed, 2) ? 0 : random_below(seed, 20 * (uint64_t)longest)),
        PACK_MAX_TOKENS);
    packing.max_samples = below(seed, 5) ? UINT32_MAX : 1 + below(seed, 6);
    packing.packs_per_step = 1 + below(seed, min_u64(count, below(seed, 8) ? 8 : 70));
    packing.parity = below(seed, 2) ? 0 : 1 + below(seed, longest);
    packing.padded = below(seed, 3) == 0;
    packing.drop_last = below(seed, 2);
    packing.min_steps = below(seed, 5) ? 0 : below(seed, count);
    packing.max_steps = packing.drop_last && below(seed, 4) == 0 ? 1 + below(seed, 12) : 0;
    return packing;
}

static void check_epoch(const struct packing *packing, uint64_t epoch) {
    uint64_t packs = packing->steps * packing->packs_per_step;
    uint32_t most = packing_most_samples(packing);
    struct schedule schedule;
    REQUIRE(packing_schedule(packing, epoch, &schedule));
    assert_int_equal(schedule.starts[packs], packing->served);
    require_distinct(schedule.samples, packing->served, packing->sequence.count);
    for (uint64_t pack = 0; pack < packs; pack++) {
        uint64_t size = schedule_group_size(&schedule, pack), sum = 0, longest = 0;
        for (uint32_t i = schedule.starts[pack]; i < schedule.starts[pack + 1]; i++) {
            sum += packing->lengths[schedule.samples[i]];
            longest = max_u64(longest, packing->lengths[schedule.samples[i]]);
            REQUIRE(packing->sequence.shuffle || schedule.samples[i] == i);
        }
        REQUIRE((packing->padded ? size * longest : sum) <= packing->budget);
        REQUIRE(size <= most && most <= packing->max_samples);
        REQUIRE((size > 0) == (pack < packing->served));
    }
    schedule_destroy(&schedule);
}

TEST(packs_keep_the_budget_and_the_steps_and_serve_each_sample_once) {
    uint64_t seed = 3;
    for (int round = 0; round < 1500; round++) {
        uint32_t lengths[MOST];
        struct packing packing = random_packing(&seed, lengths);
        uint64_t count = packing.sequence.count, per_step = packing.packs_per_step;
        REQUIRE(packing_settle(&packing));
        assert_in_range(packing.steps, 1,
                        packing.max_steps ? packing.max_steps : (count + per_step - 1) / per_step);
        REQUIRE(packing.max_steps || packing.served == count ||
                (packing.drop_last && packing.served == count / per_step * per_step));
        REQUIRE(!packing.drop_last || packing.served >= packing.steps * per_step);
        for (uint64_t epoch = 0; epoch < 3; epoch++)
            check_epoch(&packing, epoch);
    }
}

TEST(a_derived_budget_is_within_the_cap_and_fits_every_sample) {
    uint64_t seed = 4;
    for (int round = 0; round < 500; round++) {
        uint32_t lengths[MOST];
        struct packing packing = random_packing(&seed, lengths);
        uint32_t ranks = packing.packs_per_step, cap = packing.budget,
                 wanted = ranks + below(&seed, 100);
        packing.packs_per_step = 0;
        packing.max_steps = 0;
        struct packing again = packing;
        REQUIRE(packing_derive(&packing, wanted, ranks) && packing_settle(&packing));
        REQUIRE(packing.budget <= cap && packing.packs_per_step % ranks == 0);
        assert_in_range(packing.packs_per_step, ranks, min_u64(wanted, packing.sequence.count));
        REQUIRE(packing.steps >= packing.sequence.count / wanted);
        check_epoch(&packing, 0);
        /* A state gives other ranks only the packs of a step. */
        again.packs_per_step = packing.packs_per_step;
        REQUIRE(packing_derive(&again, wanted, 1));
        assert_int_equal(again.budget, packing.budget);
    }
}

/* Saved states rely on these. */
TEST(the_order_is_that_of_its_version) {
    enum { COUNT = 5000 };
    static const uint64_t expected[] = {0xb884ea65186b020b, 0xfef5bad16df2d185, 0x5295cb568b7e455c,
                                        0x3cdebf2e96d89920};
    uint64_t seed = 5, found[COUNT_OF(expected)];
    uint32_t lengths[COUNT], bucket_of[COUNT], sizes[5] = {0};
    for (uint32_t i = 0; i < COUNT; i++) {
        lengths[i] = 1 + below(&seed, 1 + below(&seed, 5000));
        sizes[bucket_of[i] = lengths[i] / 1000 % 5]++;
    }
    struct sequence sequence = {COUNT, 7, 1000, 11, true};
    struct bucketing bucketing = {sequence, bucket_of, sizes, 5, 16, false};
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        struct packing packing = {sequence,         lengths,         9000, UINT32_MAX, 4,
                                  .parity = i == 1, .padded = i == 2};
        struct schedule schedule;
        REQUIRE(i == 3 ? bucketing_schedule(&bucketing, 2, &schedule)
                       : packing_settle(&packing) && packing_schedule(&packing, 2, &schedule));
        uint64_t groups = i == 3 ? bucketing_steps(&bucketing) : 4 * packing.steps;
        found[i] = hash_checksum(schedule.samples, sizeof lengths,
                                 hash_checksum(schedule.starts, groups * sizeof(uint32_t), 0));
        schedule_destroy(&schedule);
    }
    assert_int_equal(SCHEDULE_VERSION, 1);
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(found[i], expected[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_window_reads_only_its_own_blocks),
        cmocka_unit_test(batches_hold_one_bucket_and_each_sample_once),
        cmocka_unit_test(a_bucket_of_one_batch_falls_anywhere_in_the_epoch),
        cmocka_unit_test(the_pool_finds_what_a_search_of_its_stretch_would),
        cmocka_unit_test(packs_keep_the_budget_and_the_steps_and_serve_each_sample_once),
        cmocka_unit_test(a_derived_budget_is_within_the_cap_and_fits_every_sample),
        cmocka_unit_test(the_order_is_that_of_its_version),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
