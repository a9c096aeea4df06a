#include "daemon/tasks/fragmentation.h"

#include "daemon/dataset/samples.h"
#include "daemon/dataset/versions.h"

#define PROBES 64
#define PROBE_RECORDS 64
#define WORTH_TELLING (16 * MIB)
#define SHORTEST_GOOD_RUN (32 * KIB)

struct survey {
    uint64_t bytes; /* The larger of the draft's and the newest version's. */
    size_t largest_field;
    unsigned versions_seen;
    uint64_t probed_bytes, jumps;
};

static int note_version(const Record__Version *version, void *context, struct error *err) {
    (void)err;
    struct survey *survey = context;
    survey->bytes = max_u64(survey->bytes, version_bytes(version));
    for (size_t i = 0; survey->versions_seen == 0 && i < version->n_bytes; i++)
        if (version->bytes[i] > version->bytes[survey->largest_field])
            survey->largest_field = i;
    return survey->versions_seen++ ? CODE_END : CODE_OK;
}

static void follow(struct survey *survey, const struct schema *schema, const Record__Sample *record,
                   struct extent *last) {
    const struct extent *extent = sample_extents(record);
    for (size_t i = 0; i <= survey->largest_field && i < schema->field_count; i++) {
        for (uint64_t left = field_bytes(&schema->fields[i], record->dims); left;
             left -= extent++->length) {
            if (i < survey->largest_field)
                continue;
            survey->jumps +=
                last->length && (extent->segment != last->segment || extent->page != last->page ||
                                 extent->offset != last->offset + last->length);
            survey->probed_bytes += extent->length;
            *last = *extent;
        }
    }
}

/* Damage is left for `verify` to report. */
static void probe(struct dataset *dataset, struct survey *survey, struct bookmark bookmark) {
    struct bookmark before = {0};
    struct extent last = {0};
    Record__Sample *record;
    for (int i = 0; i < PROBE_RECORDS && samples_next(dataset, &bookmark, &record, NULL) == CODE_OK;
         i++) {
        if (!record->removed && !bookmark_same_key(&bookmark, &before))
            follow(survey, dataset_schema(dataset), record, &last);
        before = bookmark;
        record_free(record);
    }
}

int fragmentation_estimate(struct dataset *dataset, struct fragmentation *layout,
                           struct error *err) {
    struct survey survey = {0};
    *layout = (struct fragmentation){0};
    if (dataset->mock || dataset->remote)
        return CODE_OK;
    TRY(versions_each(dataset, note_version, &survey, err));
    uint64_t stored = files_disk_bytes(dataset->folder, SEGMENT_PREFIX);
    /* A chunk's checksums take a page in 256, and the ends of its pages are empty. */
    layout->unused_bytes = stored - min_u64(stored, survey.bytes + survey.bytes / 128);
    layout->wasteful = layout->unused_bytes >= max_u64(WORTH_TELLING, stored / 10);
    for (unsigned i = 0; survey.bytes >= WORTH_TELLING && i < PROBES; i++) {
        struct bookmark bookmark;
        TRY(samples_estimate_place(dataset, i, PROBES, &bookmark, err));
        probe(dataset, &survey, bookmark);
    }
    layout->scattered =
        survey.jumps * SHORTEST_GOOD_RUN > survey.probed_bytes && survey.jumps >= PROBES;
    return CODE_OK;
}
