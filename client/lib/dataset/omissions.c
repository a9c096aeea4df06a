#include "client/lib/dataset/omissions.h"

#include "proto/hash.h"

#include <stdlib.h>
#include <string.h>

int omissions_visit(latentd_client *client, const char *name, omission_visitor *visit,
                    void *context, struct error *err) {
    struct hash next = {{0}};
    Wire__ListOmissions request = WIRE__LIST_OMISSIONS__INIT;
    request.name = wire_text(name);
    request.first = wire_bytes(&next, sizeof next);
    int code = CODE_OK;
    for (bool more = true; more && code == CODE_OK;) {
        Wire__Reply *reply;
        TRY(client_call(client, &WIRE_REQUEST(LIST_OMISSIONS, list_omissions, &request),
                        WIRE__REPLY__BODY_OMISSIONS, &reply, err));
        const Wire__Omissions *page = reply->omissions;
        for (size_t i = 0; code == CODE_OK && i < page->n_entries; i++) {
            const Wire__Omissions__Entry *entry = page->entries[i];
            code = key_check(entry->key_kind, (struct key){entry->key.data, entry->key.len}, NULL)
                       ? FAIL(err, CODE_PROTOCOL, "the daemon lists a key that cannot be")
                       : visit(entry, context, err);
        }
        more = page->next.len > 0;
        next = hash_load(page->next.data, page->next.len);
        frame_free_message(reply);
    }
    return code;
}

/* Until the end, texts are counted from 1 in place of their addresses. */
struct listing {
    struct buffer entries, texts;
};

struct listed {
    int64_t integer;
    size_t key, message;
};

static bool add_text(struct listing *listing, ProtobufCBinaryData text, size_t *place) {
    *place = listing->texts.size + 1;
    return (!text.len || buffer_append(&listing->texts, text.data, text.len)) &&
           buffer_append(&listing->texts, "", 1);
}

static int add_entry(const Wire__Omissions__Entry *entry, void *context, struct error *err) {
    struct listing *listing = context;
    struct listed listed = {0};
    if (entry->key_kind == KEY_INTEGER)
        listed.integer = key_decode_integer(entry->key.data);
    bool kept = (entry->key_kind == KEY_INTEGER || add_text(listing, entry->key, &listed.key)) &&
                (!entry->message.len || add_text(listing, entry->message, &listed.message)) &&
                buffer_append(&listing->entries, &listed, sizeof listed);
    return kept ? CODE_OK : FAIL_MEMORY(err);
}

latentd_status latentd_list_omissions(latentd_client *client, const char *name,
                                      latentd_omission **out, size_t *count, latentd_error *error) {
    struct listing listing = {0};
    int code = omissions_visit(client, name, add_entry, &listing, internal(error));
    size_t found = BUFFER_COUNT(listing.entries, struct listed);
    latentd_omission *list =
        code == CODE_OK ? malloc((found + 1) * sizeof *list + listing.texts.size) : NULL;
    if (list) {
        char *texts = (char *)(list + found);
        const struct listed *entries = listing.entries.data;
        if (listing.texts.size)
            memcpy(texts + 1, listing.texts.data, listing.texts.size);
        for (size_t i = 0; i < found; i++)
            list[i] = (latentd_omission){
                {entries[i].key ? texts + entries[i].key : NULL, entries[i].integer},
                entries[i].message ? texts + entries[i].message : NULL};
        *out = list;
        *count = found;
    }
    buffer_free(&listing.entries);
    buffer_free(&listing.texts);
    return code == CODE_OK && !list ? FAIL_MEMORY(internal(error)) : code;
}
