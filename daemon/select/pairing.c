#include "daemon/select/pairing.h"

#include "daemon/base/task.h"

#include <inttypes.h>
#include <string.h>

#define KEYS_NAMED 3
#define ODDS_BITS 31

struct walk {
    const Record__Join *join;
    const struct snapshot *const *sides;
    const struct pairing_arrays *arrays;
    uint64_t first_variant;
    struct pairing found;
    uint64_t next_right, next_pair;
    uint64_t unpaired;
    struct phrase examples;
};

bool pairing_is_aligned(const Record__Join *join, const struct snapshot *const sides[2]) {
    const struct snapshot *left = sides[LEFT], *right = sides[RIGHT];
    if (!right || join->has_pairs || left->samples != right->samples || left->variant_count ||
        right->variant_count)
        return false;
    if (!left->key_map && !right->key_map) {
        uint64_t size = left->key_starts[left->samples];
        return size == right->key_starts[right->samples] &&
               memcmp(left->keys, right->keys, size) == 0;
    }
    for (uint64_t i = 0; i < left->samples; i++)
        if (key_compare(SNAPSHOT_KEY(left, i), SNAPSHOT_KEY(right, i)) != 0)
            return false;
    return true;
}

static uint32_t equal_key(struct walk *walk, uint64_t sample) {
    const struct snapshot *right = walk->sides[RIGHT];
    struct key key = SNAPSHOT_KEY(walk->sides[LEFT], sample);
    for (; walk->next_right < right->samples; walk->next_right++) {
        int order = key_compare(SNAPSHOT_KEY(right, walk->next_right), key);
        if (order >= 0)
            return order == 0 ? (uint32_t)walk->next_right++ : NO_SAMPLE;
    }
    return NO_SAMPLE;
}

/* At least one, which is in `alone` unless the record lists it. */
static int find_partners(struct walk *walk, uint64_t sample, struct pair *alone,
                         const struct pair **partners, size_t *count, struct error *err) {
    const Record__Join *join = walk->join;
    const struct pair *pairs = (const struct pair *)join->pairs.data;
    uint64_t first = walk->next_pair, end = join->pairs.len / sizeof *pairs;
    for (; walk->next_pair < end && pairs[walk->next_pair].left == sample; walk->next_pair++) {
        struct pair pair = pairs[walk->next_pair];
        if (!pair.odds || !walk->sides[RIGHT] ||
            (pair.right != NO_SAMPLE && pair.right >= walk->sides[RIGHT]->samples))
            return FAIL(err, CODE_PROTOCOL, "a pair does not fit the samples of the join");
    }
    bool by_key = walk->sides[RIGHT] && !join->has_pairs;
    *alone = (struct pair){(uint32_t)sample, by_key ? equal_key(walk, sample) : NO_SAMPLE, 1};
    *partners = first < walk->next_pair ? pairs + first : alone;
    *count = max_u64(walk->next_pair - first, 1);
    return CODE_OK;
}

static struct variants variants_of(const struct walk *walk, struct pair partner) {
    static const uint32_t certain = 1;
    if (partner.right != NO_SAMPLE)
        return snapshot_variants(walk->sides[RIGHT], partner.right);
    bool stays = !walk->sides[RIGHT] || walk->join->missing == MISSING_EMPTY;
    return (struct variants){NO_SAMPLE, stays, &certain};
}

static uint64_t share_of(uint64_t whole, uint64_t odds, uint64_t sum) {
    return whole * odds / max_u64(sum, 1);
}

static void put(const struct walk *walk, uint64_t place, uint64_t left, uint64_t right) {
    if (walk->arrays->sides[LEFT])
        walk->arrays->sides[LEFT][place] = (uint32_t)left;
    if (walk->arrays->sides[RIGHT])
        walk->arrays->sides[RIGHT][place] = (uint32_t)right;
}

/* Every variant of the left sample with every variant of each partner, or just the sample if that
 * makes only one. */
static void write_sample(const struct walk *walk, struct variants ours, const struct pair *partners,
                         size_t count, uint64_t sum, bool has_variants) {
    uint64_t next = walk->found.variants, best = 0, our_sum = variants_sum(ours);
    for (size_t i = 0; i < count; i++) {
        struct variants theirs = variants_of(walk, partners[i]);
        uint64_t their_sum = variants_sum(theirs);
        uint64_t share = share_of((uint64_t)1 << ODDS_BITS, partners[i].odds, sum);
        for (uint64_t both = 0; both < ours.count * theirs.count; both++, next++) {
            uint64_t a = both / theirs.count, b = both % theirs.count;
            uint64_t odds = max_u64(
                share_of(share_of(share, ours.odds[a], our_sum), theirs.odds[b], their_sum), 1);
            if (odds > best)
                put(walk, walk->found.samples, ours.first + a, theirs.first + b);
            best = max_u64(best, odds);
            if (has_variants) {
                put(walk, walk->first_variant + next, ours.first + a, theirs.first + b);
                walk->arrays->odds[next] = (uint32_t)odds;
            }
        }
    }
}

static int add_sample(struct walk *walk, uint64_t sample, const struct pair *partners, size_t count,
                      struct error *err) {
    const struct snapshot *left = walk->sides[LEFT];
    struct variants ours = snapshot_variants(left, sample);
    uint64_t sum = 0, variants = 0, live = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t theirs = variants_of(walk, partners[i]).count;
        sum += theirs ? partners[i].odds : 0;
        variants += ours.count * theirs;
        live += theirs > 0;
    }
    if (live < count && walk->join->missing == MISSING_ERROR && walk->unpaired++ < KEYS_NAMED)
        phrase_list_add(&walk->examples, snapshot_phrase(left, sample).text);
    if (variants > MAX_VARIANTS)
        return FAIL(err, CODE_INVALID,
                    "sample %s has %" PRIu64
                    " ways to be paired, over all its joins; the limit is %d",
                    snapshot_phrase(left, sample).text, variants, MAX_VARIANTS);
    if (variants == 0)
        return CODE_OK;
    if (walk->arrays && count == 1 && variants == 1)
        put(walk, walk->found.samples, sample, partners->right);
    else if (walk->arrays)
        write_sample(walk, ours, partners, count, sum, variants > 1);
    walk->found.draws |= live > 1;
    walk->found.variants += variants > 1 ? variants : 0;
    walk->found.samples++;
    if (walk->arrays && walk->arrays->variant_starts)
        walk->arrays->variant_starts[walk->found.samples] = (uint32_t)walk->found.variants;
    return CODE_OK;
}

int pairing_walk(const Record__Join *join, const struct snapshot *const sides[2],
                 struct pairing *pairing, const struct pairing_arrays *arrays, struct error *err) {
    const struct snapshot *left = sides[LEFT];
    struct walk walk = {join, sides, arrays, arrays ? pairing->samples : 0, .examples = {""}};
    for (uint64_t sample = 0; sample < left->samples; sample++) {
        struct pair alone;
        const struct pair *partners;
        size_t count;
        if (!sides[RIGHT] && !picked_has(join->picked, sample))
            continue;
        TRY(find_partners(&walk, sample, &alone, &partners, &count, err));
        TRY(add_sample(&walk, sample, partners, count, err));
        TRY(task_advance(sample + (arrays ? left->samples : 0), 2 * left->samples, err));
    }
    if (walk.next_pair * sizeof(struct pair) != join->pairs.len)
        return FAIL(err, CODE_PROTOCOL, "the pairs of the join are not in order");
    if (walk.unpaired)
        return FAIL(err, CODE_NOT_FOUND,
                    "%" PRIu64 " of the %" PRIu64
                    " samples of %s have no partner in %s, such as %s; "
                    "pass missing=\"drop\" to leave them out, or missing=\"empty\" to serve them "
                    "with no rows of the right side",
                    walk.unpaired, left->samples, quote(left->origin.name).text,
                    quote(sides[RIGHT]->origin.name).text, walk.examples.text);
    if (walk.found.samples + walk.found.variants >= NO_SAMPLE)
        return FAIL(err, CODE_INVALID, "a join has fewer than 2^32 samples and drawn partners");
    walk.found.keeps_left = walk.found.samples == left->samples && !walk.found.variants;
    *pairing = walk.found;
    return CODE_OK;
}
