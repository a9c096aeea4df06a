/* Properties of buckets and packs, over seeded random settings. */
#include "daemon/plan/buckets.h"
#include "daemon/plan/packs.h"
#include "daemon/plan/pool.h"
#include "daemon/plan/reads.h"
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

/* Half of the shuffles get lanes. The blocks are valid until the next call. */
static struct blocks random_blocks(uint64_t *seed, const struct sequence *sequence) {
    static uint32_t starts[MOST + 1];
    if (!sequence->shuffle || below(seed, 2))
        return (struct blocks){0};
    struct blocks blocks = {starts, 0, 1 + below(seed, 40)};
    for (uint32_t most = 1 + below(seed, 60); starts[blocks.count] < sequence->count;
         blocks.count++)
        starts[blocks.count + 1] =
            (uint32_t)min_u64(starts[blocks.count] + 1 + below(seed, most), sequence->count);
    return blocks;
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
    for (int round = 0; round < 2000; round++) {
        uint32_t bucket_of[MOST], sizes[8] = {0}, served = 0;
        struct bucketing bucketing = {random_sequence(&seed),
                                      bucket_of,
                                      sizes,
                                      1 + below(&seed, 8),
                                      1 + below(&seed, 12),
                                      .drop_last = below(&seed, 2)};
        bucketing.blocks = random_blocks(&seed, &bucketing.sequence);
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
    uint32_t bucket_of[COUNT], quarters[2][4] = {{0}};
    for (uint32_t i = 0; i < COUNT; i++)
        bucket_of[i] = i < 8;
    struct bucketing bucketing = {{COUNT, 1, COUNT, 0, true}, bucket_of, (uint32_t[]){800, 8}, 2, 8,
                                  .drop_last = true};
    struct blocks blocks = {(uint32_t[]){0, 200, 400, 600, COUNT}, 4, 2};
    for (uint64_t epoch = 0; epoch < 2 * (uint64_t)EPOCHS; epoch++) {
        bucketing.blocks = epoch < EPOCHS ? bucketing.blocks : blocks;
        struct schedule schedule;
        REQUIRE(bucketing_schedule(&bucketing, epoch, &schedule));
        for (uint32_t step = 0; step < 101; step++)
            quarters[epoch / EPOCHS][step * 4 / 101] +=
                bucket_of[schedule.samples[schedule.starts[step]]];
        schedule_destroy(&schedule);
    }
    for (size_t i = 0; i < 8; i++)
        assert_in_range(quarters[i / 4][i % 4], 65, 135);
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
    packing.blocks = random_blocks(seed, &packing.sequence);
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
    for (int round = 0; round < 2500; round++) {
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
                                        0x3cdebf2e96d89920, 0x6b123d409a6d00f4, 0xac9bb1ff4b109c4c,
                                        0xfaed851dd2a0d56d, 0x1cccc9d283c427ae};
    uint64_t seed = 5, found[COUNT_OF(expected)];
    uint32_t lengths[COUNT], bucket_of[COUNT], sizes[5] = {0}, starts[101];
    for (uint32_t i = 0; i < COUNT_OF(starts); i++)
        starts[i] = 50 * i;
    for (uint32_t i = 0; i < COUNT; i++) {
        lengths[i] = 1 + below(&seed, 1 + below(&seed, 5000));
        sizes[bucket_of[i] = lengths[i] / 1000 % 5]++;
    }
    struct sequence sequence = {COUNT, 7, 1000, 11, true};
    struct bucketing bucketing = {sequence, bucket_of, sizes, 5, 16, .drop_last = false};
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        struct packing packing = {
            sequence, lengths, 9000, UINT32_MAX, 4, .parity = i % 4 == 1, .padded = i % 4 == 2};
        if (i >= 4)
            bucketing.blocks = packing.blocks = (struct blocks){starts, 100, 20};
        struct schedule schedule;
        REQUIRE(i % 4 == 3 ? bucketing_schedule(&bucketing, 2, &schedule)
                           : packing_settle(&packing) && packing_schedule(&packing, 2, &schedule));
        uint64_t groups = i % 4 == 3 ? bucketing_steps(&bucketing) : 4 * packing.steps;
        found[i] = hash_checksum(schedule.samples, sizeof lengths,
                                 hash_checksum(schedule.starts, groups * sizeof(uint32_t), 0));
        schedule_destroy(&schedule);
    }
    assert_int_equal(SCHEDULE_VERSION, 1);
    assert_int_equal(LANES_VERSION, 2);
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(found[i], expected[i]);
}

/* A remote dataset of 32 GiB in samples of 256 KiB, read with a window of 4 GiB. */
enum { BLOCKS = 4096, IN_BLOCK = 32, WINDOW = 512, SAMPLES = BLOCKS * IN_BLOCK };

static uint32_t block_starts[BLOCKS + 1], numbers[SAMPLES];

static struct blocks even_blocks(uint32_t count, uint32_t window) {
    for (uint32_t i = 0; i <= count; i++)
        block_starts[i] = i * IN_BLOCK;
    return (struct blocks){block_starts, count, window};
}

/* Of all nodes together, in samples. */
struct traffic {
    uint64_t fetched, requests, held;
};

static void add_node(struct traffic *traffic, const struct reading *reading,
                     const struct schedule *schedule) {
    struct reads reads = {0};
    REQUIRE(reads_plan(&reads, reading, schedule));
    for (size_t i = 0; i < reads.count; i++)
        traffic->fetched += reads.list[i].end - reads.list[i].first;
    traffic->requests += reads.count;
    traffic->held += reads_most_held(&reads, reading->steps, reading->reach);
    uint64_t share = reading->slots / reading->ranks;
    for (uint64_t step = 0; step < reading->steps; step++) {
        uint64_t slot = step * reading->slots + reading->rank * share;
        uint64_t end = reading->packs ? schedule->starts[slot + share] : slot + share;
        for (uint64_t i = reading->packs ? schedule->starts[slot] : slot; i < end; i++) {
            bool alone = !reads_find(&reads, reading->blocks, schedule->samples[i], step);
            traffic->fetched += alone;
            traffic->requests += alone;
        }
    }
    reads_destroy(&reads);
}

static void check_traffic(const char *what, struct reading reading,
                          const struct schedule *schedule) {
    static const uint32_t nodes[] = {1, 2, 8, 128};
    reading.reach = lanes_window_steps(reading.blocks, reading.lanes, reading.steps);
    for (size_t i = 0; i < COUNT_OF(nodes); i++) {
        struct traffic traffic = {0};
        reading.ranks = nodes[i];
        for (reading.rank = 0; reading.rank < reading.ranks; reading.rank++)
            add_node(&traffic, &reading, schedule);
        double share = (double)traffic.fetched / SAMPLES;
        double per_gb = (double)traffic.requests / (BLOCKS * 8.0 * MIB / 1e9);
        double windows = (double)traffic.held / (WINDOW * IN_BLOCK);
        print_message("%s on %u nodes: %.3f of the bytes, %.0f requests a GB, %.1f windows held\n",
                      what, nodes[i], share, per_gb, windows);
        REQUIRE(share > 0.98 && share <= 1.05 && per_gb <= 150 && windows < 4);
    }
}

/* The distinct blocks in a step, over those of as many samples drawn uniformly. */
static double mixing(const struct schedule *schedule, uint64_t steps, uint64_t groups_in_step) {
    static uint64_t seen_at[BLOCKS], now;
    double distinct = 0, uniform = 0;
    for (const uint32_t *start = schedule->starts; steps--; start += groups_in_step) {
        double missed = 1;
        now++;
        for (uint32_t i = start[0]; i < start[groups_in_step]; i++) {
            distinct += seen_at[schedule->samples[i] / IN_BLOCK] != now;
            seen_at[schedule->samples[i] / IN_BLOCK] = now;
            missed *= 1 - 1.0 / BLOCKS;
        }
        uniform += BLOCKS * (1 - missed);
    }
    return distinct / uniform;
}

TEST(nodes_fetch_each_bucket_about_once_in_long_requests) {
    static const char *const names[] = {"one bucket", "five buckets", "five sorted buckets"};
    uint64_t seed = 6;
    for (size_t kind = 0; kind < COUNT_OF(names); kind++) {
        uint32_t sizes[5] = {0};
        for (uint32_t i = 0; i < SAMPLES; i++)
            sizes[numbers[i] = kind == 2 ? i * 5 / SAMPLES : below(&seed, kind ? 5 : 1)]++;
        struct bucketing bucketing = {
            {SAMPLES, 1, 1, kind, true}, numbers, sizes, kind ? 5 : 1, 128, true,
            even_blocks(BLOCKS, WINDOW), NULL};
        struct reading reading = {&bucketing.blocks, bucketing_steps(&bucketing), bucketing.batch,
                                  .lanes = bucketing_lanes(&bucketing)};
        struct schedule schedule;
        REQUIRE(bucketing_schedule(&bucketing, 1, &schedule));
        check_traffic(names[kind], reading, &schedule);
        double mixed = mixing(&schedule, reading.steps, 1);
        print_message("%s: mixing %.2f\n", names[kind], mixed);
        REQUIRE(mixed > 0.9);
        schedule_destroy(&schedule);
    }
}

TEST(nodes_fetch_packs_about_once_and_the_packs_are_as_full) {
    uint64_t seed = 7;
    for (uint32_t i = 0; i < SAMPLES; i++)
        numbers[i] = 1 + below(&seed, 1 + below(&seed, 2000));
    struct packing local = {
        {SAMPLES, 1, SAMPLES, 0, true}, numbers, 2048, UINT32_MAX, 128, .drop_last = true};
    struct packing packing = local;
    packing.blocks = even_blocks(BLOCKS, WINDOW);
    struct schedule schedule;
    REQUIRE(packing_settle(&local) && packing_settle(&packing) &&
            packing_schedule(&packing, 1, &schedule));
    check_traffic("packs",
                  (struct reading){&packing.blocks, packing.steps, packing.packs_per_step, true,
                                   .lanes = packing_lanes(&packing)},
                  &schedule);
    double mixed = mixing(&schedule, packing.steps, packing.packs_per_step);
    double even = packing_evenness(&packing, &schedule);
    print_message("packs: mixing %.2f, balance %.3f, %.3f of the steps without lanes\n", mixed,
                  even, (double)packing.steps / (double)local.steps);
    REQUIRE(mixed > 0.6 && even > 0.98 && packing.steps * 100 <= local.steps * 101);
    schedule_destroy(&schedule);
}

TEST(ranks_within_one_lane_make_the_same_reads) {
    enum { COUNT = 64 * IN_BLOCK };
    memset(numbers, 0, sizeof numbers);
    struct bucketing bucketing = {{COUNT, 1, 1, 0, true}, numbers, (uint32_t[]){COUNT}, 1, 32, true,
                                  even_blocks(64, 8),     NULL};
    struct reading reading = {&bucketing.blocks,           COUNT / 32,  32,        false,
                              bucketing_lanes(&bucketing), .ranks = 16, .reach = 8};
    struct schedule schedule;
    struct reads reads[3] = {{0}};
    REQUIRE(reading.lanes == 8 && bucketing_schedule(&bucketing, 0, &schedule));
    for (; reading.rank < COUNT_OF(reads); reading.rank++)
        REQUIRE(reads_plan(&reads[reading.rank], &reading, &schedule));
    assert_in_range(reads[0].count, 8, 9);
    assert_int_equal(reads[0].count, reads[1].count);
    assert_memory_equal(reads[0].list, reads[1].list, reads[0].count * sizeof(struct read));
    assert_memory_not_equal(reads[0].list, reads[2].list, 8 * sizeof(struct read));
    for (size_t i = 0; i < COUNT_OF(reads); i++)
        reads_destroy(&reads[i]);
    schedule_destroy(&schedule);
}

TEST(a_dataset_of_one_block_drops_and_deals_other_samples_each_epoch) {
    enum { EPOCHS = 400, BATCH = 12 };
    uint32_t served[IN_BLOCK] = {0}, first[IN_BLOCK] = {0};
    memset(numbers, 0, sizeof numbers);
    struct bucketing bucketing = {
        {IN_BLOCK, 1, 1, 0, true}, numbers, (uint32_t[]){IN_BLOCK}, 1, BATCH, true,
        even_blocks(1, WINDOW),    NULL};
    for (uint64_t epoch = 0; epoch < EPOCHS; epoch++) {
        struct schedule schedule;
        REQUIRE(bucketing_schedule(&bucketing, epoch, &schedule));
        for (uint32_t i = 0; i < 2 * BATCH; i++) {
            served[schedule.samples[i]]++;
            first[schedule.samples[i]] += i % BATCH < BATCH / 2;
        }
        schedule_destroy(&schedule);
    }
    for (uint32_t i = 0; i < IN_BLOCK; i++) {
        assert_in_range(served[i], 265, 335);
        assert_in_range(first[i], 115, 185);
    }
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
        cmocka_unit_test(nodes_fetch_each_bucket_about_once_in_long_requests),
        cmocka_unit_test(nodes_fetch_packs_about_once_and_the_packs_are_as_full),
        cmocka_unit_test(ranks_within_one_lane_make_the_same_reads),
        cmocka_unit_test(a_dataset_of_one_block_drops_and_deals_other_samples_each_epoch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
