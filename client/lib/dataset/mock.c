/* Turns a mock's options into its recipe, and into the fingerprint that shows them. */
#include "client/lib/core/client.h"
#include "client/lib/dataset/wan.h"
#include "proto/dtype.h"
#include "proto/json.h"

#include <stdlib.h>

#define PARTS 2
#define VOCABULARY 50257

struct recipe {
    Wire__Mock mock;
    Wire__Mock__Part parts[PARTS], *pointers[PARTS];
    Wire__Field fields[PARTS];
    uint64_t dims[PARTS][4];
    json_t *fingerprint;
};

static uint64_t or_else(uint64_t given, uint64_t usual) {
    return given ? given : usual;
}

static Wire__Mock__Part *add_part(struct recipe *recipe, const char *name, uint32_t dtype,
                                  uint32_t rank, const uint64_t *dims) {
    size_t index = recipe->mock.n_parts++;
    Wire__Mock__Part *part = recipe->pointers[index] = &recipe->parts[index];
    wire__mock__part__init(part);
    recipe->fields[index] = wire_field(name, dtype, rank);
    part->field = &recipe->fields[index];
    part->n_dims = rank;
    part->dims = memcpy(recipe->dims[index], dims, rank * sizeof *dims);
    return part;
}

static int describe_activations(struct recipe *recipe, const latentd_mock_options *options,
                                struct error *err) {
    const uint64_t dims[] = {or_else(options->tokens, 1024), or_else(options->width, 768)};
    if (options->latent[0] || options->patch[0] || options->packed || options->text_tokens)
        return FAIL(
            err, CODE_INVALID,
            "a latent, patch, packed samples and text are for a mock of Wan, not of activations");
    add_part(recipe, "activations", (uint32_t)or_else(options->dtype, DTYPE_BF16), 2, dims);
    Wire__Mock__Part *tokens = add_part(recipe, "tokens", DTYPE_I64, 1, dims);
    tokens->values = WIRE__MOCK__VALUES__BELOW_LIMIT;
    tokens->limit = VOCABULARY;
    recipe->fingerprint = json_pack("{ss sI sI}", "mock", "activations", "tokens",
                                    (json_int_t)dims[0], "width", (json_int_t)dims[1]);
    return CODE_OK;
}

static int describe_wan(struct recipe *recipe, latentd_mock_options *options, struct error *err) {
    uint64_t tokens, packed = or_else(options->packed, 1), *latent = options->latent;
    uint64_t text = or_else(options->text_tokens, WAN_TEXT_TOKENS);
    uint32_t dtype = (uint32_t)or_else(options->dtype, DTYPE_F32), *patch = options->patch;
    if (options->width || options->tokens)
        return FAIL(err, CODE_INVALID,
                    "width and tokens are for a mock of activations; give Wan a latent of frames, "
                    "height and width");
    TRY(wan_tokens(latent, patch, &tokens, err));
    if (packed > INT32_MAX / tokens)
        return FAIL(err, CODE_INVALID,
                    "a pack of those samples would have more than %d tokens; pack fewer",
                    INT32_MAX);
    add_part(recipe, "context_embeddings", dtype, 2, (uint64_t[]){text, WAN_TEXT_WIDTH});
    add_part(recipe, "video_latents", dtype, 4,
             (uint64_t[]){WAN_CHANNELS, latent[0], latent[1], latent[2]});
    recipe->mock.n_patch = 3;
    recipe->mock.patch = patch;
    recipe->mock.max_tokens = packed * tokens;
    recipe->fingerprint =
        json_pack("{ss s[III] s[iii] sI sI sI}", "mock", "wan", "latent", (json_int_t)latent[0],
                  (json_int_t)latent[1], (json_int_t)latent[2], "patch", (int)patch[0],
                  (int)patch[1], (int)patch[2], "packed", (json_int_t)packed, "seq_len",
                  (json_int_t)recipe->mock.max_tokens, "text_tokens", (json_int_t)text);
    return CODE_OK;
}

latentd_status latentd_mock(latentd_client *client, const char *name,
                            const latentd_mock_options *given, latentd_error *error) {
    struct error *err = internal(error);
    latentd_mock_options options;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    struct recipe recipe = {.mock = WIRE__MOCK__INIT};
    recipe.mock.samples = or_else(options.samples, 1024);
    recipe.mock.seed = options.seed;
    recipe.mock.parts = recipe.pointers;
    TRY(options.wan ? describe_wan(&recipe, &options, err)
                    : describe_activations(&recipe, &options, err));
    int failed = json_object_update_new(
        recipe.fingerprint,
        json_pack("{sI sI ss}", "samples", (json_int_t)recipe.mock.samples, "seed",
                  (json_int_t)options.seed, "dtype", dtype_name(recipe.fields[0].dtype)));
    char *fingerprint = failed ? NULL : json_to_text(recipe.fingerprint, JSON_COMPACT);
    json_decref(recipe.fingerprint);
    if (!fingerprint)
        return FAIL_MEMORY(err);

    Wire__MakeMock request = WIRE__MAKE_MOCK__INIT;
    request.name = wire_text(name);
    request.fingerprint = wire_text(fingerprint);
    request.mock = &recipe.mock;
    int code = client_call(client, &WIRE_REQUEST(MAKE_MOCK, make_mock, &request),
                           WIRE__REPLY__BODY__NOT_SET, NULL, err);
    free(fingerprint);
    return code;
}
