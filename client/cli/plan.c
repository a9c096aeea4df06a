#include "client/cli/plan.h"

#include <string.h>

#define LINES_SHOWN 20
#define WELL_MIXED 0.9

enum loader { ROWS, SAMPLES, PACKS, LOADERS };

static const char *const loader_names[LOADERS] = {"rows", "samples", "packs"};

/* The options that not every loader has, with a bit for each that does. */
static const unsigned takers[OPTIONS] = {
    [OPT_BATCH_SIZE] = 1 << ROWS | 1 << SAMPLES,
    [OPT_GLOBAL_BATCH_SIZE] = 1 << ROWS | 1 << SAMPLES,
    [OPT_SKIP_FIRST] = 1 << ROWS,
    [OPT_PAD] = 1 << SAMPLES,
    [OPT_PATCH] = 1 << SAMPLES | 1 << PACKS,
    [OPT_PAD_MULTIPLE] = 1 << SAMPLES | 1 << PACKS,
    [OPT_CONTEXT_PARALLEL] = 1 << SAMPLES | 1 << PACKS,
    [OPT_MAX_TOKENS] = 1 << PACKS,
    [OPT_BY] = 1 << PACKS,
    [OPT_PACKS_PER_STEP] = 1 << PACKS,
    [OPT_EFFECTIVE_BATCH_SIZE] = 1 << PACKS,
    [OPT_MAX_SAMPLES] = 1 << PACKS,
    [OPT_PADDED] = 1 << PACKS,
    [OPT_SKIP_OVERSIZE] = 1 << PACKS,
    [OPT_BALANCE] = 1 << PACKS,
    [OPT_STACK] = 1 << PACKS,
};

/* Packs for a mock of Wan, samples for latents, and rows for all else. */
static enum loader suggested_by(const latentd_dataset_info *info) {
    json_t *fingerprint = info->fingerprint ? json_loads(info->fingerprint, 0, NULL) : NULL;
    const char *mock = json_string_value(json_object_get(fingerprint, "mock"));
    enum loader loader = mock && strcmp(mock, "wan") == 0 ? PACKS : ROWS;
    json_decref(fingerprint);
    for (size_t i = 0; loader == ROWS && i < info->field_count; i++)
        loader = info->fields[i].rank > 2 ? SAMPLES : ROWS;
    return loader;
}

static int choose_loader(const struct invocation *call, const latentd_dataset_info *info,
                         enum loader *loader, struct error *err) {
    const char *asked = call->values[OPT_LOADER].text;
    unsigned possible = 0;
    for (unsigned i = 0; i < LOADERS; i++)
        possible |= (unsigned)(!asked || strcmp(asked, loader_names[i]) == 0) << i;
    if (!possible)
        return FAIL(err, CODE_INVALID, "--loader takes rows, samples or packs, not %s",
                    quote(asked).text);
    for (unsigned i = 0; i < OPTIONS; i++) {
        if (!call->values[i].given || !takers[i])
            continue;
        if (!(possible & takers[i]))
            return FAIL(err, CODE_INVALID,
                        "--%s is not for a loader of %s, which the other options ask for",
                        option_name(i), loader_names[__builtin_ctz(possible)]);
        possible &= takers[i];
    }
    *loader = suggested_by(info);
    if (!(possible >> *loader & 1))
        *loader = possible >> SAMPLES & 1 ? SAMPLES : (enum loader)__builtin_ctz(possible);
    return CODE_OK;
}

#define COMMON_OPTIONS(type)                                                                       \
    .struct_size = sizeof(type), .dtype = (latentd_dtype)values[OPT_DTYPE].number,                 \
    .data_size = (uint32_t)values[OPT_RANKS].number, .seed = values[OPT_SEED].number,              \
    .block = values[OPT_BLOCK].number, .window = values[OPT_WINDOW].number,                        \
    .fields = fields.items, .field_count = fields.count, .in_order = values[OPT_NO_SHUFFLE].given, \
    .keep_last = values[OPT_KEEP_LAST].given

static int open_kind(latentd_dataset *dataset, struct invocation *call, enum loader loader,
                     latentd_stream **stream, latentd_error *error) {
    const struct value *values = call->values;
    struct names fields, exceptions;
    split_names(values[OPT_FIELDS].text, &fields);
    split_names(values[loader == PACKS ? OPT_STACK : OPT_PAD].text, &exceptions);
    if (!values[OPT_GLOBAL_BATCH_SIZE].given)
        invocation_default(call, OPT_BATCH_SIZE, loader == ROWS ? 4096 : 1);
    uint64_t each = values[OPT_BATCH_SIZE].number, all = values[OPT_GLOBAL_BATCH_SIZE].number;
    latentd_shaping shaping = {.struct_size = sizeof shaping,
                               .context_size = (uint32_t)values[OPT_CONTEXT_PARALLEL].number,
                               .pad_multiple = (uint32_t)values[OPT_PAD_MULTIPLE].number};
    invocation_patch(call, shaping.patch);
    if (loader == ROWS) {
        latentd_rows_options options = {COMMON_OPTIONS(options), .batch_size = each,
                                        .global_batch_size = all,
                                        .skip_first = values[OPT_SKIP_FIRST].number};
        return latentd_rows_open(dataset, &options, stream, error);
    }
    if (loader == SAMPLES) {
        latentd_samples_options options = {COMMON_OPTIONS(options),       .batch_size = each,
                                           .global_batch_size = all,      .pad = exceptions.items,
                                           .pad_count = exceptions.count, .shaping = &shaping};
        return latentd_samples_open(dataset, &options, stream, error);
    }
    latentd_packs_options options = {COMMON_OPTIONS(options),
                                     .max_tokens = values[OPT_MAX_TOKENS].number,
                                     .packs_per_step = values[OPT_PACKS_PER_STEP].number,
                                     .padded = values[OPT_PADDED].given,
                                     .skip_oversize = values[OPT_SKIP_OVERSIZE].given,
                                     .by = values[OPT_BY].text,
                                     .effective_batch_size =
                                         values[OPT_EFFECTIVE_BATCH_SIZE].number,
                                     .max_samples = values[OPT_MAX_SAMPLES].number,
                                     .attention_parity = values[OPT_BALANCE].number,
                                     .stack = exceptions.items,
                                     .stack_count = exceptions.count,
                                     .shaping = &shaping};
    return latentd_packs_open(dataset, &options, stream, error);
}

int open_loader(latentd_client *client, struct invocation *call, latentd_stream **stream,
                struct error *err) {
    latentd_dataset *dataset;
    enum loader loader = ROWS;
    TRY(latentd_dataset_open(client, call->name, 0, &dataset, (latentd_error *)err));
    int code = choose_loader(call, latentd_dataset_describe(dataset), &loader, err);
    if (code == CODE_OK)
        code = open_kind(dataset, call, loader, stream, (latentd_error *)err);
    latentd_dataset_close(dataset);
    return code;
}

int run_plan(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    latentd_stream *stream = NULL;
    TRY(open_loader(client, call, &stream, err));
    int code = latentd_stream_plan_json(stream, json, (latentd_error *)err);
    latentd_stream_close(stream);
    return code;
}

static struct phrase format_shapes(const json_t *value, const json_t *row) {
    (void)row;
    struct phrase out = {""};
    const char *name;
    json_t *shape;
    json_object_foreach((json_t *)value, name, shape) {
        char text[300];
        size_t used = (size_t)snprintf(text, 100, "%.96s [", format_text(name).text);
        for (size_t i = 0; i < json_array_size(shape) && used < sizeof text - 32; i++)
            used += (size_t)snprintf(text + used, 32, "%s%.20s", i ? ", " : "",
                                     json_is_null(json_array_get(shape, i))
                                         ? "any"
                                         : format_plain(json_array_get(shape, i), NULL).text);
        snprintf(text + used, sizeof text - used, "]");
        phrase_list_add(&out, text);
    }
    return out;
}

static void render_buckets(const json_t *plan) {
    json_t *shown = json_array();
    const json_t *buckets = json_object_get(plan, "buckets");
    for (size_t i = 0; i < json_array_size(buckets) && i < LINES_SHOWN; i++)
        json_array_append(shown, json_array_get(buckets, i));
    printf("buckets   %lld", number(plan, "bucket_count"));
    if (number(plan, "unserved_buckets"))
        printf(", of which %lld are smaller than a batch and never served; --keep-last serves "
               "their %lld samples",
               number(plan, "unserved_buckets"), number(plan, "unserved_samples"));
    puts("\n");
    TABLE(shown, 1, {"FIRST KEY", "first_key", format_plain}, {"SAMPLES", "samples", format_plain},
          {"STEPS", "steps", format_plain}, {"LEFT OUT", "dropped", format_plain},
          {"SHAPES", "shapes", format_shapes});
    print_unlisted(number(plan, "bucket_count"), shown);
    json_decref(shown);
}

static void render_packs(const json_t *plan) {
    const json_t *keys = json_object_get(plan, "skipped_keys");
    struct phrase skipped = {""};
    for (size_t i = 0; i < json_array_size(keys); i++)
        phrase_list_add(&skipped, format_plain(json_array_get(keys, i), NULL).text);
    printf("budget    %lld tokens of %s\n", number(plan, "max_tokens"), plain(plan, "by").text);
    printf("fill      %.2f%%, with %lld tokens\n", 100 * real(plan, "fill"),
           number(plan, "tokens"));
    printf("balance   %.2f%% of each step's costliest pack\n", 100 * real(plan, "balance"));
    if (number(plan, "skipped"))
        printf("skipped   %lld beyond the budget: %s\n", number(plan, "skipped"), skipped.text);
}

void render_plan(const json_t *plan) {
    struct phrase kind = plain(plan, "kind");
    bool packs = strcmp(kind.text, "packs") == 0;
    long long size = number(plan, packs ? "packs_per_step" : "global_batch_size"),
              ranks = number(plan, "data_size");
    printf("steps     %lld in each epoch\n", number(plan, "steps"));
    printf("batch     %lld %s, or %lld for each of %lld data ranks\n", size, kind.text,
           ranks ? size / ranks : 0, ranks);
    printf("eligible  %lld %s\n", number(plan, "eligible"), packs ? "samples" : kind.text);
    printf("left out  %lld in each epoch\n", number(plan, "dropped"));
    printf("memory    %s for each rank's batches, and %s for its window, unless shared\n",
           sized(plan, "ring_bytes").text, sized(plan, "window_bytes").text);
    if (json_object_get(plan, "block_bytes"))
        printf("reads     %s of the widest field at a time\n", sized(plan, "block_bytes").text);
    if (json_object_get(plan, "mixing"))
        printf(
            "mixing    %.0f documents in a batch, which is %.2f of a uniform shuffle's %.0f%s\n",
            real(plan, "documents"), real(plan, "mixing"), real(plan, "documents_if_uniform"),
            real(plan, "mixing") < WELL_MIXED
                ? "; a larger --window, a smaller --block or `latentctl shuffle` would mix better"
                : "");
    if (packs)
        render_packs(plan);
    else if (json_object_get(plan, "buckets"))
        render_buckets(plan);
}
