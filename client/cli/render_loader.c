/* The reports of `plan`, `bench` and `flops`. */
#include "client/cli/inspect.h"
#include "client/cli/report.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LINES_SHOWN 20
#define WELL_MIXED 0.9

static double real(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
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
    TABLE(shown, {"SAMPLES", "samples", format_plain}, {"STEPS", "steps", format_plain},
          {"LEFT OUT", "dropped", format_plain}, {"FIRST KEY", "first_key", format_plain},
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
    printf("balance   %.2f%% of each step's dearest pack\n", 100 * real(plan, "balance"));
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
    printf("memory    %s for each rank's ring, and %s for its window if it shares none\n",
           format_size(json_object_get(plan, "ring_bytes"), plan).text,
           format_size(json_object_get(plan, "window_bytes"), plan).text);
    if (json_object_get(plan, "mixing"))
        printf("mixing    %.0f documents in a batch, which is %.2f of a uniform shuffle's %.0f%s\n",
               real(plan, "documents"), real(plan, "mixing"), real(plan, "documents_if_uniform"),
               real(plan, "mixing") < WELL_MIXED
                   ? "; a larger --window or `latentctl shuffle` would mix better"
                   : "");
    if (packs)
        render_packs(plan);
    else if (json_object_get(plan, "buckets"))
        render_buckets(plan);
}

void render_bench(const json_t *report) {
    bool rows = json_object_get(report, "rows_per_second");
    printf("%s/s: %.1f batches and %.0f %s a second, over %.1f s\n",
           format_size(json_object_get(report, "bytes_per_second"), report).text,
           real(report, "batches_per_second"),
           real(report, rows ? "rows_per_second" : "samples_per_second"), rows ? "rows" : "samples",
           real(report, "seconds"));
    printf("That feeds %lld GPUs that each take %lld of these batches every %.3g s%s.\n",
           number(report, "gpus"), number(report, "batches_per_step"), real(report, "step_seconds"),
           json_is_true(json_object_get(report, "step_assumed")) ? "; give your own --step-time"
                                                                 : "");
}

void render_flops(const json_t *report) {
    printf("model        %s: width %lld, FFN %lld, %lld layers\n",
           json_is_null(json_object_get(report, "model")) ? "as given"
                                                          : plain(report, "model").text,
           number(report, "hidden"), number(report, "ffn"), number(report, "layers"));
    printf("sequence     %lld tokens, %lld with padding, and %lld of text\n",
           number(report, "seq_len"), number(report, "seq_len_padded"), number(report, "text_len"));
    printf("train FLOPs  %lld for each pack of %lld\n", number(report, "train_flops"),
           number(report, "packed"));
    if (json_object_get(report, "preset"))
        printf("recipe       %s: %lld GPUs, tp %lld, cp %lld, batch %lld; its %.2f TFLOP/s per GPU "
               "is %.2f s a step\n",
               plain(report, "preset").text, number(report, "gpus"),
               number(report, "tensor_parallel"), number(report, "context_parallel"),
               number(report, "global_batch_size"), real(report, "published_tflops_per_gpu"),
               real(report, "step_seconds_at_published_speed"));
    if (json_object_get(report, "tflops_per_gpu"))
        printf("speed        %.2f TFLOP/s per GPU, for %lld packs on %lld GPUs in %g s\n",
               real(report, "tflops_per_gpu"), number(report, "global_batch_size"),
               number(report, "gpus"), real(report, "step_seconds"));
}
