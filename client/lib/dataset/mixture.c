/* A mixture is a dataset handle that names several. Its parts are named by digest, which is what a
 * saved state can carry to another node. */
#include "client/lib/dataset/mixture.h"

#include "client/lib/dataset/dataset.h"
#include "proto/bounds.h"
#include "proto/json.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define WHOLE_WEIGHT                                                            \
    1000000000 /* Shares are billionths, so that the order needs only integers. \
                */
#define HEX_BYTES ((size_t)2 * HASH_BYTES)

struct part {
    Wire__Mixture__Part message;
    Wire__DatasetRef dataset;
};

static int describe_parts(struct part *parts, latentd_dataset *const *datasets,
                          const double *weights, size_t count, struct error *err) {
    double largest = 0, sum = 0;
    for (size_t i = 0; i < count; i++) {
        if (!datasets[i] || datasets[i]->mixture)
            return FAIL(err, CODE_INVALID,
                        "part %zu of the mixture is not a dataset; to mix a mixture, list its "
                        "datasets",
                        i);
        if (!isfinite(weights[i]) || weights[i] < 0)
            return FAIL(err, CODE_INVALID, "a weight must be 0 or more, but that of %s is %g",
                        quote(datasets[i]->info.name).text, weights[i]);
        largest = weights[i] > largest ? weights[i] : largest;
    }
    for (size_t i = 0; largest > 0 && i < count; i++)
        sum += weights[i] / largest;
    for (size_t i = 0; i < count; i++) {
        double share = largest > 0 ? weights[i] / largest / sum * WHOLE_WEIGHT : 0;
        if (weights[i] > 0 && share < 0.5)
            return FAIL(err, CODE_INVALID,
                        "the weight of %s is under a billionth of the whole; make it 0 or larger",
                        quote(datasets[i]->info.name).text);
        parts[i] = (struct part){WIRE__MIXTURE__PART__INIT, datasets[i]->reference};
        parts[i].dataset.digest = datasets[i]->reply->dataset->digest;
        parts[i].dataset.view = false;
        parts[i].message.dataset = &parts[i].dataset;
        parts[i].message.weight = (uint32_t)(share + 0.5);
    }
    return CODE_OK;
}

/* `filled` has an entry for each part. */
static int request_mixture(latentd_client *client, const char *name, Wire__Mixture *mixture,
                           const bool *filled, latentd_dataset **out, struct error *err) {
    latentd_dataset *made;
    TRY(dataset_request(client, name, &WIRE_REQUEST(DESCRIBE_MIXTURE, describe_mixture, mixture),
                        &made, err));
    if (!(made->mixture = frame_copy_message(&mixture->base))) {
        latentd_dataset_close(made);
        return FAIL_MEMORY(err);
    }
    memcpy(made->filled, filled, mixture->n_parts * sizeof *filled);
    *out = made;
    return CODE_OK;
}

latentd_status latentd_dataset_repeat(latentd_dataset *dataset, uint32_t times,
                                      latentd_dataset **out, latentd_error *error) {
    struct error *err = internal(error);
    struct part part;
    Wire__Mixture__Part *pointer = &part.message;
    Wire__Mixture mixture = WIRE__MIXTURE__INIT;
    mixture.n_parts = 1;
    mixture.parts = &pointer;
    if (dataset->mixture)
        mixture = *dataset->mixture;
    else
        TRY(describe_parts(&part, &dataset, (const double[]){1}, 1, err));
    if (!times || __builtin_mul_overflow(max_u64(mixture.repeats, 1), times, &mixture.repeats))
        return FAIL(err, CODE_INVALID, "a dataset is repeated 1 to %u times in all", UINT32_MAX);
    return request_mixture(dataset->client, dataset->info.name, &mixture, dataset->filled, out,
                           err);
}

latentd_status latentd_mix(latentd_dataset *const *datasets, const double *weights, size_t count,
                           latentd_dataset **out, latentd_error *error) {
    struct error *err = internal(error);
    struct part parts[MAX_MIXED];
    Wire__Mixture__Part *pointers[MAX_MIXED];
    Wire__Mixture mixture = WIRE__MIXTURE__INIT;
    struct phrase name = {""};
    bool filled[MAX_MIXED];
    if (count == 0 || count > MAX_MIXED)
        return FAIL(err, CODE_INVALID, "a mixture has 1 to %d datasets, not %zu", MAX_MIXED, count);
    TRY(describe_parts(parts, datasets, weights, count, err));
    for (size_t i = 0; i < count; i++) {
        pointers[i] = &parts[i].message;
        filled[i] = datasets[i]->filled[0];
        phrase_list_add(&name, datasets[i]->info.name);
    }
    mixture.n_parts = count;
    mixture.parts = pointers;
    return request_mixture(datasets[0]->client, name.text, &mixture, filled, out, err);
}

/* Lists are strings, because torch.distributed.checkpoint takes a state's lists apart. */
json_t *mixture_weights_json(const Wire__Mixture *mixture) {
    char text[MAX_MIXED * sizeof "0.123456789,"] = "", *end = text;
    for (size_t i = 0; i < mixture->n_parts && i < MAX_MIXED; i++) {
        uint32_t weight = mixture->parts[i]->weight;
        end += snprintf(end, sizeof ",0.123456789" + 1, "%s%u.%09u", i ? "," : "",
                        weight / WHOLE_WEIGHT, weight % WHOLE_WEIGHT);
        while (end[-1] == '0' && end[-2] != '.')
            *--end = '\0';
    }
    return json_string(text);
}

json_t *mixture_digests_json(const Wire__Mixture *mixture) {
    char text[MAX_MIXED * (HEX_BYTES + 1) + 1] = "", *end = text;
    for (size_t i = 0; i < mixture->n_parts && i < MAX_MIXED; i++) {
        ProtobufCBinaryData digest = mixture->parts[i]->dataset->digest;
        end += snprintf(end, HEX_BYTES + 2, "%s%.32s", i ? "," : "",
                        phrase_hex(digest.data, digest.len).text);
    }
    return json_string(text);
}

bool mixture_set_digests(Wire__Mixture *mixture, const char *text) {
    if (!text || strlen(text) + 1 != mixture->n_parts * (HEX_BYTES + 1))
        return false;
    for (size_t i = 0; i < mixture->n_parts; i++) {
        ProtobufCBinaryData digest = mixture->parts[i]->dataset->digest;
        char hex[HEX_BYTES + 1] = "";
        struct hash hash;
        memcpy(hex, text + i * (HEX_BYTES + 1), HEX_BYTES);
        if (!hash_parse(hex, &hash) || digest.len != HASH_BYTES)
            return false;
        memcpy(digest.data, hash.bytes, HASH_BYTES);
    }
    return true;
}

json_t *mixture_plan_json(const Wire__Mixture *mixture, const Wire__Stream *plan,
                          const json_t *served) {
    json_t *parts = json_array();
    for (size_t i = 0; i < mixture->n_parts && 2 * i + 1 < plan->n_portions; i++) {
        const Wire__Mixture__Part *part = mixture->parts[i];
        json_t *entry =
            json_pack("{ss% sf sI sI}", "dataset", (const char *)part->dataset->name.data,
                      part->dataset->name.len, "weight", (double)part->weight / WHOLE_WEIGHT,
                      "eligible", (json_int_t)plan->portions[2 * i], "served",
                      served ? json_integer_value(json_array_get(served, i))
                             : (json_int_t)plan->portions[2 * i + 1]);
        parts = json_appended(parts, entry);
    }
    return parts;
}
