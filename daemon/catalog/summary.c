#include "daemon/catalog/summary.h"

#include "daemon/dataset/versions.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

struct version_summary version_summary_of(const Record__Version *version) {
    return (struct version_summary){version->number,
                                    version->samples,
                                    version_widest(version).rows,
                                    version_bytes(version),
                                    hash_load(version->digest.data, version->digest.len),
                                    version->committed_at};
}

struct filling {
    struct summary *summary;
    bool past_draft;
};

static int note_version(const Record__Version *version, void *context, struct error *err) {
    (void)err;
    struct filling *filling = context;
    if (filling->past_draft) {
        filling->summary->newest = version_summary_of(version);
        return CODE_END;
    }
    filling->summary->uncommitted = version->changes;
    filling->past_draft = true;
    return CODE_OK;
}

int summary_make(struct dataset *dataset, struct summary *summary, struct error *err) {
    *summary = (struct summary){.owner = dataset->record->creator_uid,
                                .is_mock = dataset->mock != NULL,
                                .writers = dataset->writers,
                                .streams = dataset->streams,
                                .disk_bytes = files_disk_bytes(dataset->folder, "")};
    memcpy(summary->name, dataset->name, sizeof summary->name);
    if (dataset->remote)
        remote_report(dataset->remote, &summary->remote);
    policy_rules(dataset, &summary->rules);
    return versions_each(dataset, note_version, &(struct filling){summary, false}, err);
}

static size_t size_of(const struct summary *summary) {
    return offsetof(struct summary, rules.grants) +
           summary->rules.grant_count * sizeof(struct grant);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

void summaries_keep(void **summaries, const struct summary *summary) {
    void *copy = malloc(size_of(summary));
    if (copy && !tsearch(memcpy(copy, summary, size_of(summary)), summaries, compare_names))
        free(copy);
}

bool summaries_find(void *const *summaries, const char *name, struct summary *summary) {
    struct summary **found = tfind(name, summaries, compare_names);
    if (found)
        memcpy(summary, *found, size_of(*found));
    return found != NULL;
}

void summaries_drop(void **summaries, const char *name) {
    void **found = tfind(name, summaries, compare_names), *summary = found ? *found : NULL;
    tdelete(name, summaries, compare_names);
    free(summary);
}

void summaries_free(void **summaries) {
    tdestroy(*summaries, free);
    *summaries = NULL;
}
