#include "client/cli/synthetic.h"

#include "client/lib/dataset/wan.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PRESET_MODEL "wan2.1-14b"
#define MOST_PACKED ((uint64_t)1 << 20)

/* From the performance summary of NVIDIA's NeMo DFM. */
static const struct preset presets[] = {
    {"h100", 128, 2, 4, 128, 325.77},
    {"b200", 32, 1, 2, 64, 804.02},
    {"gb200", 32, 1, 2, 64, 899.62},
    {"gb300", 32, 1, 2, 64, 1030.67},
};

int preset_find(const char *name, const struct preset **preset, struct error *err) {
    struct phrase names = {""};
    for (size_t i = 0; i < COUNT_OF(presets); i++) {
        if (strcasecmp(name, presets[i].name) == 0) {
            *preset = &presets[i];
            return CODE_OK;
        }
        phrase_list_add(&names, presets[i].name);
    }
    return FAIL(err, CODE_INVALID, "there is no preset %s; the presets are %s", quote(name).text,
                names.text);
}

double preset_step_seconds(const struct preset *preset) {
    uint64_t tokens = 0, flops = 0;
    wan_tokens((uint64_t[3]){0}, (uint32_t[3]){0}, &tokens, NULL);
    latentd_wan_flops(&(latentd_wan_model){sizeof(latentd_wan_model), .name = PRESET_MODEL}, 1,
                      &tokens, 0, &(uint64_t){WAN_TEXT_TOKENS}, 0, &flops, NULL);
    return (double)flops * preset->global_batch / (preset->tflops_per_gpu * 1e12 * preset->gpus);
}

int run_mock(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    const struct value *values = call->values;
    const struct preset *preset = NULL;
    const char *model = values[OPT_MODEL].text;
    if (values[OPT_PRESET].given)
        TRY(preset_find(values[OPT_PRESET].text, &preset, err));
    if (model && strncasecmp(model, "wan", 3) != 0)
        return FAIL(err, CODE_INVALID, "%s is no Wan model; for activations, give their --width",
                    quote(model).text);
    latentd_mock_options options = {
        .struct_size = sizeof options,
        .dtype = (latentd_dtype)values[OPT_DTYPE].number,
        .samples = values[OPT_SAMPLES].number,
        .seed = values[OPT_SEED].number,
        .width = values[OPT_WIDTH].number,
        .tokens = values[OPT_TOKENS].number,
        .wan = preset || model || values[OPT_LATENT].given || values[OPT_PATCH].given ||
               values[OPT_PACKED].given || values[OPT_TEXT_TOKENS].given,
        .packed = values[OPT_PACKED].number,
        .text_tokens = values[OPT_TEXT_TOKENS].number,
    };
    memcpy(options.latent, values[OPT_LATENT].triple, sizeof options.latent);
    invocation_patch(call, options.patch);
    TRY(latentd_mock(client, call->name, &options, (latentd_error *)err));
    return latentd_show_json(client, call->name, json, (latentd_error *)err);
}

struct pack {
    uint64_t count, tokens, text, multiple, flops;
};

static int count_flops(const latentd_wan_model *model, struct pack *pack, struct error *err) {
    if (pack->count > MOST_PACKED)
        return FAIL(err, CODE_INVALID, "--packed is at most %llu", (unsigned long long)MOST_PACKED);
    uint64_t *lengths = calloc(2 * pack->count + 1, sizeof *lengths);
    if (!lengths)
        return FAIL_MEMORY(err);
    for (uint64_t i = 0; i < 2 * pack->count; i++)
        lengths[i] = i < pack->count ? pack->tokens : pack->text;
    int code = latentd_wan_flops(
        model, pack->count, lengths, pack->count * round_up(pack->tokens, pack->multiple),
        lengths + pack->count, pack->count * round_up(pack->text, pack->multiple), &pack->flops,
        (latentd_error *)err);
    free(lengths);
    return code;
}

static int add_speed(json_t *report, const struct invocation *call, const struct preset *preset,
                     uint64_t flops) {
    const struct value *values = call->values;
    uint64_t gpus = values[OPT_GPUS].number, packs = values[OPT_GLOBAL_BATCH_SIZE].number;
    double each_gpu = (double)flops * (double)packs / (double)gpus / 1e12;
    int failed = json_object_update_new(report, json_pack("{sI sI}", "gpus", (json_int_t)gpus,
                                                          "global_batch_size", (json_int_t)packs));
    if (preset)
        failed |= json_object_update_new(
            report, json_pack("{ss si sf sf}", "preset", preset->name, "tensor_parallel",
                              (int)preset->tensor_parallel, "published_tflops_per_gpu",
                              preset->tflops_per_gpu, "step_seconds_at_published_speed",
                              each_gpu / preset->tflops_per_gpu));
    if (values[OPT_STEP_TIME].given)
        failed |= json_object_update_new(
            report, json_pack("{sf sf}", "step_seconds", values[OPT_STEP_TIME].real,
                              "tflops_per_gpu", each_gpu / values[OPT_STEP_TIME].real));
    return failed;
}

int run_flops(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    (void)client;
    struct value *values = call->values;
    const struct preset *preset = NULL;
    if (values[OPT_PRESET].given)
        TRY(preset_find(values[OPT_PRESET].text, &preset, err));
    invocation_default(call, OPT_GPUS, preset ? preset->gpus : 1);
    invocation_default(call, OPT_GLOBAL_BATCH_SIZE, preset ? preset->global_batch : 1);
    invocation_default(call, OPT_CONTEXT_PARALLEL, preset ? preset->context_parallel : 1);
    invocation_default(call, OPT_PACKED, 1);
    invocation_default(call, OPT_TEXT_TOKENS, WAN_TEXT_TOKENS);

    uint64_t *latent = values[OPT_LATENT].triple, ranks = values[OPT_CONTEXT_PARALLEL].number;
    uint32_t patch[3];
    struct pack pack = {.count = values[OPT_PACKED].number,
                        .text = values[OPT_TEXT_TOKENS].number,
                        .multiple = ranks > 1 ? 2 * ranks : 1};
    invocation_patch(call, patch);
    TRY(wan_tokens(latent, patch, &pack.tokens, err));
    bool sized = values[OPT_HIDDEN].given || values[OPT_FFN].given || values[OPT_LAYERS].given;
    latentd_wan_model model = {.struct_size = sizeof model,
                               .hidden = (uint32_t)values[OPT_HIDDEN].number,
                               .ffn = (uint32_t)values[OPT_FFN].number,
                               .layers = (uint32_t)values[OPT_LAYERS].number,
                               .token_width = WAN_CHANNELS * patch[0] * patch[1] * patch[2],
                               .name = values[OPT_MODEL].given || sized ? values[OPT_MODEL].text
                                                                        : PRESET_MODEL};
    TRY(count_flops(&model, &pack, err));
    TRY(wan_complete(&model, err));
    json_t *report = json_pack(
        "{ss? si si si s[III] s[iii] sI sI sI sI sI sI}", "model", sized ? NULL : model.name,
        "hidden", (int)model.hidden, "ffn", (int)model.ffn, "layers", (int)model.layers, "latent",
        (json_int_t)latent[0], (json_int_t)latent[1], (json_int_t)latent[2], "patch", (int)patch[0],
        (int)patch[1], (int)patch[2], "packed", (json_int_t)pack.count, "context_parallel",
        (json_int_t)ranks, "seq_len", (json_int_t)pack.count * (json_int_t)pack.tokens,
        "seq_len_padded", (json_int_t)pack.count * (json_int_t)round_up(pack.tokens, pack.multiple),
        "text_len", (json_int_t)pack.count * (json_int_t)pack.text, "train_flops",
        (json_int_t)pack.flops);
    if (add_speed(report, call, preset, pack.flops) == 0)
        return public_give_json(report, json, err);
    json_decref(report);
    return FAIL_MEMORY(err);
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
