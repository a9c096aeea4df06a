/* Tokens and FLOPs of Wan 2.1. docs/wan.md explains the formula. */
#include "client/lib/dataset/wan.h"

#include "client/lib/core/public.h"
#include "proto/bounds.h"
#include "proto/text.h"

#include <string.h>
#include <strings.h>

#define MOST_SIZE ((uint32_t)1 << 20)
#define MOST_TOKENS ((uint64_t)1 << 32)

__extension__ typedef unsigned __int128 wide;

int wan_tokens(uint64_t latent[3], uint32_t patch[3], uint64_t *tokens, struct error *err) {
    if (!(latent[0] | latent[1] | latent[2]))
        memcpy(latent, (uint64_t[]){24, 104, 60}, 3 * sizeof *latent);
    if (!(patch[0] | patch[1] | patch[2]))
        memcpy(patch, (uint32_t[]){1, 2, 2}, 3 * sizeof *patch);
    *tokens = 1;
    for (size_t axis = 0; axis < 3; axis++) {
        if (!latent[axis] || latent[axis] > MOST_SIZE || !patch[axis] || patch[axis] > MAX_PATCH ||
            latent[axis] % patch[axis])
            return FAIL(err, CODE_INVALID,
                        "a latent of %s does not divide into patches of %s; its frames, height and "
                        "width must be multiples of the patch's, up to %u, and those up to %d",
                        phrase_shape(latent, 3).text,
                        phrase_shape((uint64_t[]){patch[0], patch[1], patch[2]}, 3).text, MOST_SIZE,
                        MAX_PATCH);
        *tokens *= latent[axis] / patch[axis];
    }
    return CODE_OK;
}

int wan_complete(latentd_wan_model *model, struct error *err) {
    static const latentd_wan_model known[] = {
        {.hidden = 1536, .ffn = 8960, .layers = 30, .name = "wan2.1-1.3b"},
        {.hidden = 5120, .ffn = 13824, .layers = 40, .name = "wan2.1-14b"},
    };
    latentd_wan_model base = {0};
    for (size_t i = 0; model->name && i < COUNT_OF(known); i++)
        if (strcasecmp(model->name, known[i].name) == 0)
            base = known[i];
    if (model->name && !base.name)
        return FAIL(err, CODE_INVALID, "there is no model %s; the models are %s and %s",
                    quote(model->name).text, known[0].name, known[1].name);
    uint32_t *sizes[] = {&model->hidden, &model->ffn, &model->layers, &model->token_width,
                         &model->text_width};
    const uint32_t defaults[] = {base.hidden, base.ffn, base.layers, 4 * WAN_CHANNELS,
                                 WAN_TEXT_WIDTH};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        *sizes[i] = *sizes[i] ? *sizes[i] : defaults[i];
        if (*sizes[i] == 0 || *sizes[i] > MOST_SIZE)
            return FAIL(err, CODE_INVALID,
                        "name a model, or give its hidden size, FFN size and layers, "
                        "each from 1 to %u",
                        MOST_SIZE);
    }
    return CODE_OK;
}

latentd_status latentd_wan_flops(const latentd_wan_model *given, size_t count,
                                 const uint64_t *video, uint64_t video_padded, const uint64_t *text,
                                 uint64_t text_padded, uint64_t *flops, latentd_error *error) {
    struct error *err = internal(error);
    latentd_wan_model model;
    TRY(public_copy_struct(&model, sizeof model, given, err));
    TRY(wan_complete(&model, err));
    wide s = 0, k = 0, self = 0, cross = 0;
    for (size_t i = 0; i < count; i++) {
        s += video[i];
        k += text[i];
        self += (wide)video[i] * video[i];
        cross += (wide)video[i] * text[i];
    }
    s = s > video_padded ? s : video_padded;
    k = k > text_padded ? k : text_padded;
    wide d = model.hidden;
    wide layer =
        12 * s * d * d + 4 * self * d + 4 * k * d * d + 4 * cross * d + 4 * s * d * model.ffn;
    wide total = 3 * (model.layers * layer + 4 * s * d * model.token_width +
                      2 * k * d * (model.text_width + d));
    if (s > MOST_TOKENS || k > MOST_TOKENS || total > INT64_MAX)
        return FAIL(err, CODE_INVALID,
                    "that pack takes more than 2^63 FLOPs; count fewer samples at a time");
    *flops = (uint64_t)total;
    return CODE_OK;
}
