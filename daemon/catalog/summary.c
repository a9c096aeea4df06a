#include "daemon/catalog/summary.h"

#include "daemon/dataset/versions.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

struct brief brief_of(const Record__Version *version) {
    return (struct brief){version->number,
                          version->samples,
                          version_widest(version).rows,
                          version_bytes(version),
                          hash_load(version->digest.data, version->digest.len),
                          version->committed_at};
}

struct filling {
    struct card *card;
    bool past_draft;
};

static int note_version(const Record__Version *version, void *context, struct error *err) {
    (void)err;
    struct filling *filling = context;
    if (filling->past_draft) {
        filling->card->newest = brief_of(version);
        return CODE_END;
    }
    filling->card->uncommitted = version->changes;
    filling->past_draft = true;
    return CODE_OK;
}

int card_make(struct dataset *dataset, struct card *card, struct error *err) {
    *card = (struct card){.owner = dataset->record->creator_uid,
                          .is_mock = dataset->mock != NULL,
                          .writers = dataset->writers,
                          .streams = dataset->streams,
                          .disk_bytes = files_disk_bytes(dataset->folder, "")};
    memcpy(card->name, dataset->name, sizeof card->name);
    policy_rules(dataset, &card->rules);
    return versions_each(dataset, note_version, &(struct filling){card, false}, err);
}

static size_t size_of(const struct card *card) {
    return offsetof(struct card, rules.grants) + card->rules.grant_count * sizeof(struct grant);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

void cards_keep(void **cards, const struct card *card) {
    void *copy = malloc(size_of(card));
    if (copy && !tsearch(memcpy(copy, card, size_of(card)), cards, compare_names))
        free(copy);
}

bool cards_find(void *const *cards, const char *name, struct card *card) {
    struct card **found = tfind(name, cards, compare_names);
    if (found)
        memcpy(card, *found, size_of(*found));
    return found != NULL;
}

void cards_drop(void **cards, const char *name) {
    void **found = tfind(name, cards, compare_names), *card = found ? *found : NULL;
    tdelete(name, cards, compare_names);
    free(card);
}

void cards_free(void **cards) {
    tdestroy(*cards, free);
    *cards = NULL;
}
