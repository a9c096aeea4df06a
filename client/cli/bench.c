#include "client/cli/bench.h"

#include "client/cli/plan.h"
#include "client/cli/synthetic.h"
#include "proto/clock.h"
#include "proto/ring.h"

#include <unistd.h>

/* Each user has their own, because a dataset is its creator's. */
static const char *preset_dataset(void) {
    static char name[32];
    snprintf(name, sizeof name, "latentctl-bench-%u", geteuid());
    return name;
}

static double seconds_since(uint64_t start) {
    return (double)(clock_now() - start) / (double)SECOND;
}

struct tally {
    double seconds, batches, bytes, entries;
    bool rows;
};

/* Takes at least one batch, and at most `most`. */
static int take(latentd_stream *stream, double seconds, double most, struct tally *tally,
                struct error *err) {
    const latentd_stream_info *info = latentd_stream_describe(stream);
    uint64_t start = clock_now(), bytes = info->bytes;
    for (*tally = (struct tally){0};
         tally->batches == 0 || (tally->seconds < seconds && tally->batches < most);) {
        latentd_batch *batch;
        int code = latentd_next(stream, -1, &batch, (latentd_error *)err);
        if (code == CODE_END)
            continue;
        TRY(code);
        tally->batches++;
        tally->entries += (double)batch->rows;
        tally->rows = batch->positions != NULL;
        latentd_batch_release(batch);
        tally->seconds = seconds_since(start);
    }
    tally->bytes = (double)(info->bytes - bytes);
    return CODE_OK;
}

static int measure(latentd_stream *stream, const struct invocation *call,
                   const struct preset *preset, char **json, struct error *err) {
    const struct value *values = call->values;
    double seconds = values[OPT_SECONDS].given ? values[OPT_SECONDS].real : 3;
    struct tally tally;
    /* The first round of the ring also allocates it. */
    TRY(take(stream, seconds, RING_MAX_SLOTS, &tally, err));
    TRY(take(stream, seconds, 1e18, &tally, err));
    double step = values[OPT_STEP_TIME].given ? values[OPT_STEP_TIME].real
                  : preset                    ? preset_step_seconds(preset)
                  : tally.rows                ? 0.01
                                              : 1;
    double rate = tally.batches / tally.seconds;
    uint64_t per_step = latentd_stream_describe(stream)->batches_per_step;
    double gpus = rate * step / (double)per_step;
    return public_give_json(
        json_pack("{ss? ss? sf sI sf sf sf sI sf sb sI}", "name",
                  call->location ? call->location
                  : preset       ? NULL
                                 : call->name,
                  "preset", preset ? preset->name : NULL, "seconds", tally.seconds, "batches",
                  (json_int_t)tally.batches, "batches_per_second", rate,
                  tally.rows ? "rows_per_second" : "samples_per_second",
                  tally.entries / tally.seconds, "bytes_per_second", tally.bytes / tally.seconds,
                  "batches_per_step", (json_int_t)per_step, "step_seconds", step, "step_assumed",
                  !preset && !values[OPT_STEP_TIME].given, "gpus", (json_int_t)gpus),
        json, err);
}

static int open_preset(latentd_client *client, struct invocation *call, const struct preset *preset,
                       latentd_stream **stream, struct error *err) {
    latentd_mock_options options = {.struct_size = sizeof options, .samples = 1 << 16, .wan = true};
    invocation_default(call, OPT_RANKS,
                       preset->gpus / preset->tensor_parallel / preset->context_parallel);
    invocation_default(call, OPT_PACKS_PER_STEP, preset->global_batch);
    invocation_default(call, OPT_CONTEXT_PARALLEL, preset->context_parallel);
    TRY(latentd_mock(client, preset_dataset(), &options, (latentd_error *)err));
    call->name = preset_dataset();
    return open_loader(client, call, stream, err);
}

int run_bench(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    const struct preset *preset = NULL;
    latentd_stream *stream = NULL;
    int code = call->name ? open_loader(client, call, &stream, err)
                          : preset_find(call->values[OPT_PRESET].text, &preset, err);
    if (code == CODE_NOT_FOUND && call->name)
        preset_find(call->name, &preset, NULL);
    call->name = preset ? NULL : call->name;
    if (preset)
        code = open_preset(client, call, preset, &stream, err);
    if (code == CODE_OK)
        code = measure(stream, call, preset, json, err);
    latentd_stream_close(stream);
    /* The name is set only once the mock is ours. */
    if (preset && call->name)
        latentd_remove_dataset(client, preset_dataset(), NULL);
    return code;
}

void render_bench(const json_t *report) {
    bool rows = json_object_get(report, "rows_per_second");
    printf("%s/s: %.1f batches and %.0f %s a second, over %.1f s\n",
           sized(report, "bytes_per_second").text, real(report, "batches_per_second"),
           real(report, rows ? "rows_per_second" : "samples_per_second"), rows ? "rows" : "samples",
           real(report, "seconds"));
    printf("That feeds %lld GPUs that each take %lld of these batches every %.3g s%s.\n",
           number(report, "gpus"), number(report, "batches_per_step"), real(report, "step_seconds"),
           json_is_true(json_object_get(report, "step_assumed")) ? "; give your own --step-time"
                                                                 : "");
}
