/* Making a join. The daemon takes pairs of samples' numbers, so their keys are looked up here. */
#include "client/lib/dataset/dataset.h"
#include "client/lib/dataset/request_builder.h"
#include "proto/pair.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WHOLE_ODDS 1e9 /* Odds are billionths, so that a draw needs only integers. */

static_assert((int)LATENTD_MISSING_EMPTY == (int)MISSING_EMPTY, "the numbers of `missing` differ");

/* A dataset's keys, in order. */
struct directory {
    uint32_t kind;
    struct buffer list;
    struct key *keys;
    size_t count;
};

static int directory_open(struct directory *directory, latentd_dataset *dataset,
                          const latentd_keys *given, struct error *err) {
    directory->kind = dataset_key_kind(dataset);
    if (given->count && dataset->info.samples && public_key_kind(given) != directory->kind)
        return FAIL(err, CODE_INVALID, "`on` has %s keys for dataset %s, which has %s keys",
                    key_kind_name(public_key_kind(given)), quote(dataset->info.name).text,
                    key_kind_name(directory->kind));
    TRY(dataset_fetch_keys(dataset, &directory->list, err));
    if (!(directory->keys = calloc(dataset->info.samples + 1, sizeof *directory->keys)))
        return FAIL_MEMORY(err);
    struct key rest = {directory->list.data, directory->list.size};
    while (directory->count < min_u64(dataset->info.samples, NO_SAMPLE) &&
           key_list_pop(directory->kind, &rest, &directory->keys[directory->count]))
        directory->count++;
    return CODE_OK;
}

/* Gives NO_SAMPLE if it has no such key. One that it could never have is no error here. */
static int directory_find(const struct directory *directory, const latentd_keys *keys, size_t index,
                          uint32_t *sample, struct error *err) {
    uint8_t integer[INTEGER_KEY_BYTES];
    struct key key = {integer, sizeof integer};
    if (keys->strings ? !keys->strings[index] : !keys->integers)
        return FAIL(err, CODE_INVALID, "key number %zu is NULL", index);
    if (keys->strings)
        key = (struct key){(const uint8_t *)keys->strings[index], strlen(keys->strings[index])};
    else
        key_encode_integer(keys->integers[index], integer);
    const struct key *found =
        bsearch(&key, directory->keys, directory->count, sizeof key, key_order);
    *sample = found ? (uint32_t)(found - directory->keys) : NO_SAMPLE;
    return CODE_OK;
}

struct weighted_pair {
    uint32_t left, right;
    double odds;
};

static int by_samples(const void *first, const void *second) {
    const struct weighted_pair *a = first, *b = second;
    uint64_t x = (uint64_t)a->left << 32 | a->right, y = (uint64_t)b->left << 32 | b->right;
    return x != y ? (x > y) - (x < y) : (a->odds > b->odds) - (a->odds < b->odds);
}

struct pairing {
    struct directory sides[2];
    struct weighted_pair *given;
    struct pair *pairs;
    size_t given_count, count;
    struct phrase lacking; /* The first partner that the right side does not have. */
};

static int look_up(struct pairing *pairing, const latentd_join_options *options,
                   struct error *err) {
    for (size_t i = 0; i < options->left->count; i++) {
        struct weighted_pair pair = {.odds = options->odds ? options->odds[i] : 1};
        TRY(directory_find(&pairing->sides[0], options->left, i, &pair.left, err));
        TRY(directory_find(&pairing->sides[1], options->right, i, &pair.right, err));
        if (pair.left == NO_SAMPLE)
            continue;
        if (!(pair.odds >= 0 && pair.odds <= 1e300))
            return FAIL(err, CODE_INVALID, "odds must be 0 or more, but key %s has some of %g",
                        key_phrase(pairing->sides[0].kind, pairing->sides[0].keys[pair.left]).text,
                        pair.odds);
        if (pair.odds > 0 && pair.right == NO_SAMPLE && !*pairing->lacking.text) {
            if (options->right->strings)
                pairing->lacking = quote(options->right->strings[i]);
            else
                snprintf(pairing->lacking.text, sizeof pairing->lacking.text, "%" PRId64,
                         options->right->integers[i]);
        }
        if (pair.odds > 0)
            pairing->given[pairing->given_count++] = pair;
    }
    return CODE_OK;
}

/* A partner that is listed again gets the sum of its odds. */
static void normalize(struct pairing *pairing) {
    const struct weighted_pair *end = pairing->given + pairing->given_count;
    qsort(pairing->given, pairing->given_count, sizeof *end, by_samples);
    for (const struct weighted_pair *next = pairing->given, *stop = next; next < end;) {
        double sum = 0;
        for (; stop < end && stop->left == next->left; stop++)
            sum += stop->odds;
        while (next < stop) {
            struct pair pair = {next->left, next->right, 0};
            double odds = 0;
            for (; next < stop && next->right == pair.right; next++)
                odds += next->odds;
            pair.odds = (uint32_t)fmax(round(odds / sum * WHOLE_ODDS), 1);
            pairing->pairs[pairing->count++] = pair;
        }
    }
}

static int make_pairs(struct pairing *pairing, latentd_dataset *left, latentd_dataset *right,
                      const latentd_join_options *options, struct error *err) {
    size_t count = options->left->count;
    if (!options->right || options->right->count != count)
        return FAIL(err, CODE_INVALID, "a join needs as many right keys as left keys");
    if (count > MAX_PAIRS)
        return FAIL(err, CODE_INVALID,
                    "`on` gives %zu pairs, and the limit is %d; join views of the dataset and mix "
                    "those, or give both sides the same keys",
                    count, MAX_PAIRS);
    TRY(directory_open(&pairing->sides[0], left, options->left, err));
    TRY(directory_open(&pairing->sides[1], right, options->right, err));
    pairing->given = calloc(count + 1, sizeof *pairing->given);
    pairing->pairs = calloc(count + 1, sizeof *pairing->pairs);
    if (!pairing->given || !pairing->pairs)
        return FAIL_MEMORY(err);
    TRY(look_up(pairing, options, err));
    normalize(pairing);
    return CODE_OK;
}

latentd_status latentd_dataset_join(latentd_dataset *left, latentd_dataset *right,
                                    const latentd_join_options *given, latentd_dataset **out,
                                    latentd_error *error) {
    struct error *err = internal(error);
    latentd_join_options options = {0};
    if (given)
        TRY(public_copy_struct(&options, sizeof options, given, err));
    if (left->mixture || right->mixture)
        return FAIL(err, CODE_INVALID, "a mixture has no keys to join on; mix the joins instead");
    if (options.missing > LATENTD_MISSING_EMPTY || options.field_count > MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "a join takes a latentd_missing, and at most %d fields",
                    MAX_FIELDS);
    struct request_builder builder = {0};
    struct pairing pairing = {0};
    int code = options.left ? make_pairs(&pairing, left, right, &options, err) : CODE_OK;
    Wire__Join request = WIRE__JOIN__INIT;
    request.left = &left->reference;
    request.right = &right->reference;
    request.n_fields = request.n_names = options.field_count;
    request.fields = builder_names(&builder, options.fields, options.field_count);
    request.names = options.names ? builder_names(&builder, options.names, options.field_count)
                                  : request.fields;
    request.missing = options.missing;
    request.has_pairs = options.left != NULL;
    request.pairs = wire_bytes(pairing.pairs, pairing.count * sizeof *pairing.pairs);
    if (code == CODE_OK)
        code = builder.out_of_memory
                   ? FAIL_MEMORY(err)
                   : dataset_request(left->client, left->info.name,
                                     &WIRE_REQUEST(JOIN, join, &request), out, err);
    if (code == CODE_NOT_FOUND && err && *pairing.lacking.text) {
        struct error cause = *err;
        code = FAIL(err, code, "`on` names the key %s, which %s lacks. So %s", pairing.lacking.text,
                    quote(right->info.name).text, cause.message);
    }
    for (size_t i = 0; i < COUNT_OF(pairing.sides); i++) {
        buffer_free(&pairing.sides[i].list);
        free(pairing.sides[i].keys);
    }
    free(pairing.given);
    free(pairing.pairs);
    builder_destroy(&builder);
    return code;
}
