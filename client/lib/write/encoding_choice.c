#include "client/lib/write/encoding_choice.h"

#include "client/lib/dataset/encoded.h"

#include <stdio.h>
#include <stdlib.h>

struct request {
    char field[MAX_FIELD_NAME + 1]; /* Empty for all that can be encoded. */
    uint32_t bits;
};

void encoding_choice_destroy(struct encoding_choice *choice) {
    latentd_encoder_close(choice->encoder);
    buffer_free(&choice->requests);
}

static int check_request(const struct request *request, const char *name,
                         const latentd_encoding *stored, size_t count, struct error *err) {
    const latentd_encoding *found = encoded_find(stored, count, request->field);
    struct phrase listed = {""};
    bool agrees = *request->field ? found && found->bits == request->bits : count > 0;
    for (size_t i = 0; i < count; i++) {
        char item[100];
        snprintf(item, sizeof item, "%.80s as %s", quote(stored[i].field).text,
                 encoding_name(stored[i].bits));
        phrase_list_add(&listed, item);
        agrees &= *request->field || stored[i].bits == request->bits;
    }
    if (agrees)
        return CODE_OK;
    return FAIL(err, CODE_CONFLICT,
                "dataset %s stores %s, so %s cannot be written as %s; leave `encoding` out, or "
                "`copy` the dataset with the one that you want",
                quote(name).text, count ? listed.text : "no field encoded",
                *request->field ? quote(request->field).text : "it", encoding_name(request->bits));
}

int encoding_choice_follow(struct encoding_choice *choice, latentd_client *client, const char *name,
                           struct error *err) {
    latentd_encoding *stored;
    latentd_encoder *encoder = NULL;
    size_t count;
    bool has_fields;
    TRY(encoded_list(client, name, &stored, &count, &has_fields, err));
    int code = CODE_OK;
    for (size_t i = 0;
         has_fields && code == CODE_OK && i < BUFFER_COUNT(choice->requests, struct request); i++)
        code = check_request((struct request *)choice->requests.data + i, name, stored, count, err);
    if (code == CODE_OK && count && !choice->is_final)
        code = latentd_encoder_open(stored, count, &encoder, (latentd_error *)err);
    if (code == CODE_OK && has_fields && !choice->is_final) {
        latentd_encoder_close(choice->encoder);
        choice->encoder = encoder;
        choice->is_final = true;
    }
    free(stored);
    return code;
}

int encoding_choice_request(struct encoding_choice *choice, latentd_client *client,
                            const char *name, const latentd_encoding *list, size_t count,
                            struct error *err) {
    latentd_encoder *encoder;
    TRY(latentd_encoder_open(list, count, &encoder, (latentd_error *)err));
    struct buffer before = choice->requests;
    choice->requests = (struct buffer){0};
    int code = CODE_OK;
    for (size_t i = 0; code == CODE_OK && i < count; i++) {
        struct request request = {.bits = list[i].bits};
        snprintf(request.field, sizeof request.field, "%s", list[i].field ? list[i].field : "");
        code =
            buffer_append(&choice->requests, &request, sizeof request) ? CODE_OK : FAIL_MEMORY(err);
    }
    if (code == CODE_OK)
        code = encoding_choice_follow(choice, client, name, err);
    bool is_used = code == CODE_OK && !choice->is_final;
    latentd_encoder_close(is_used ? choice->encoder : encoder);
    choice->encoder = is_used ? encoder : choice->encoder;
    buffer_free(code == CODE_OK ? &before : &choice->requests);
    choice->requests = code == CODE_OK ? choice->requests : before;
    return code;
}
