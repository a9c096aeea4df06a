#include "daemon/stream/follow/log_slice.h"

#include "daemon/base/shared_memory.h"

#include <stdlib.h>

#define TABLE_BYTES_PER_SAMPLE 64
#define TABLE_BYTES_PER_FIELD 48

struct span {
    struct dataset *dataset;
    struct ledger_place place;
    uint64_t left;
    sample_visitor *visit;
    void *context;
};

struct log_range {
    struct span span;
    struct segments files;
    struct table_folder tables;
};

static int visit_counted(struct key key, const Record__Sample *record, void *context,
                         struct error *err) {
    struct span *span = context;
    if (span->left == 0)
        return CODE_END;
    span->left--;
    return span->visit ? span->visit(key, record, span->context, err) : CODE_OK;
}

static int walk(struct span *span, struct error *err) {
    bool ended;
    TRY(ledger_walk(span->dataset, &span->place, visit_counted, span, &ended, err));
    return span->left ? FAIL(err, CODE_DAMAGED, "the commit log has lost samples") : CODE_OK;
}

static int scan(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                struct error *err) {
    struct span span = ((const struct log_range *)snapshot->origin.context)->span;
    span.visit = visit;
    span.context = context;
    return walk(&span, err);
}

int stretch_skip(struct dataset *dataset, struct ledger_place *place, uint64_t samples,
                 struct error *err) {
    struct span span = {dataset, *place, samples, NULL, NULL};
    TRY(walk(&span, err));
    *place = span.place;
    return CODE_OK;
}

int stretch_open(struct stretch *stretch, struct dataset *dataset, const struct ledger_place *first,
                 uint64_t samples, Wire__OpenStream *request, struct budget *budget,
                 struct error *err) {
    struct schema *schema = dataset->schema;

    *stretch = (struct stretch){0};
    TRY(budget_charge(
        budget, samples * (TABLE_BYTES_PER_SAMPLE + schema->field_count * TABLE_BYTES_PER_FIELD),
        "the list of a window's samples", &stretch->receipt, err));
    struct log_range *range = stretch->range = calloc(1, sizeof *range);
    if (!range)
        return FAIL_MEMORY(err);
    range->span = (struct span){dataset, *first, samples, NULL, NULL};
    range->tables = (struct table_folder){.folder = -1, .name = dataset->name};
    segments_init(&range->files, dataset->folder, dataset->seed);
    struct snapshot_origin origin = {.name = dataset->name,
                                     .schema = schema,
                                     .blocks = &range->files.source,
                                     .tables = &range->tables,
                                     .context = range};
    struct snapshot *snapshot;
    int code = snapshot_new(&origin, &(Record__Version)RECORD__VERSION__INIT, &snapshot, err);
    if (code == CODE_OK)
        code = snapshot_list(snapshot, scan, err);
    if (code == CODE_OK)
        code = rows_select(snapshot, request, &stretch->rows, err);
    snapshot_release(snapshot);
    return code;
}

void stretch_close(struct stretch *stretch) {
    if (stretch->rows)
        source_free(&stretch->rows->source);
    if (stretch->range)
        segments_destroy(&stretch->range->files);
    free(stretch->range);
    budget_refund(&stretch->receipt);
    *stretch = (struct stretch){0};
}

/* Nothing of a new stretch counts as checked, so pages that this brings in still will be. */
void stretch_foresee(const struct stretch *stretch) {
    const struct rows *rows = stretch->rows;
    struct extent chunk = {UINT32_MAX, 0, 0, 0};
    struct block_source *blocks = rows->snapshot->origin.blocks;
    struct disk disk = {0};
    for (size_t i = 0; i < rows->field_count && !rows->source.receives; i++) {
        const struct column *column = &rows->snapshot->columns[rows->fields[i].field];
        for (uint64_t piece = 0; piece < column->piece_starts[rows->snapshot->samples]; piece++) {
            const struct extent *extent = &column->pieces[piece].extent;
            if (extent->segment == chunk.segment && extent->page == chunk.page)
                continue;
            chunk = (struct extent){extent->segment, extent->page, 0, 0};
            chunk.length = (uint32_t)min_u64(
                CHUNK_BYTES, SEGMENT_BYTES - min_u64(extent_file_offset(&chunk), SEGMENT_BYTES));
            blocks->ops->prefetch(blocks, &disk, &chunk);
        }
    }
    disk_close(&disk);
}
