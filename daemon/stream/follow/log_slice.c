#include "daemon/stream/follow/log_slice.h"

#include "daemon/base/shared_memory.h"

#include <stdlib.h>

#define TABLE_BYTES_PER_SAMPLE 64
#define TABLE_BYTES_PER_FIELD 48

struct span {
    struct dataset *dataset;
    struct commit_log_place place;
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
    TRY(commit_log_walk(span->dataset, &span->place, visit_counted, span, &ended, err));
    return span->left ? FAIL(err, CODE_DAMAGED, "the commit log has lost samples") : CODE_OK;
}

static int scan(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                struct error *err) {
    struct span span = ((const struct log_range *)snapshot->origin.context)->span;
    span.visit = visit;
    span.context = context;
    return walk(&span, err);
}

int log_slice_skip(struct dataset *dataset, struct commit_log_place *place, uint64_t samples,
                   struct error *err) {
    struct span span = {dataset, *place, samples, NULL, NULL};
    TRY(walk(&span, err));
    *place = span.place;
    return CODE_OK;
}

int log_slice_open(struct log_slice *slice, struct dataset *dataset,
                   const struct commit_log_place *first, uint64_t samples,
                   Wire__OpenStream *request, struct budget *budget, struct error *err) {
    struct schema *schema = dataset->schema;

    *slice = (struct log_slice){0};
    TRY(budget_charge(
        budget, samples * (TABLE_BYTES_PER_SAMPLE + schema->field_count * TABLE_BYTES_PER_FIELD),
        "the list of a window's samples", &slice->receipt, err));
    struct log_range *range = slice->range = calloc(1, sizeof *range);
    if (!range)
        return FAIL_MEMORY(err);
    range->span = (struct span){dataset, *first, samples, NULL, NULL};
    range->tables = (struct table_folder){.folder = -1, .name = dataset->name};
    segments_init(&range->files, dataset->folder, dataset->seed);
    struct snapshot_origin origin = {.name = dataset->name,
                                     .schema = schema,
                                     .blocks =
                                         dataset->remote ? dataset->blocks : &range->files.source,
                                     .tables = &range->tables,
                                     .context = range};
    struct snapshot *snapshot;
    int code = snapshot_new(&origin, &(Record__Version)RECORD__VERSION__INIT, &snapshot, err);
    if (code == CODE_OK)
        code = snapshot_list(snapshot, scan, err);
    if (code == CODE_OK)
        code = rows_select(snapshot, request, &slice->rows, err);
    snapshot_release(snapshot);
    return code;
}

void log_slice_close(struct log_slice *slice) {
    if (slice->rows)
        batch_source_free(&slice->rows->source);
    if (slice->range)
        segments_destroy(&slice->range->files);
    free(slice->range);
    budget_refund(&slice->receipt);
    *slice = (struct log_slice){0};
}

/* Nothing of a new slice counts as checked, so pages that this brings in still will be. */
void log_slice_prefetch(const struct log_slice *slice) {
    const struct rows *rows = slice->rows;
    struct extent chunk = {UINT32_MAX, 0, 0, 0};
    struct block_source *blocks = rows->snapshot->origin.blocks;
    struct block_reader reader = {0};
    for (size_t i = 0; i < rows->field_count && !rows->source.receives; i++) {
        const struct column *column = &rows->snapshot->columns[rows->fields[i].field];
        for (uint64_t piece = 0; piece < column->piece_starts[rows->snapshot->samples]; piece++) {
            const struct extent *extent = &column->pieces[piece].extent;
            if (extent->segment == chunk.segment && extent->page == chunk.page)
                continue;
            chunk = (struct extent){extent->segment, extent->page, 0, 0};
            chunk.length = (uint32_t)min_u64(
                CHUNK_BYTES, SEGMENT_BYTES - min_u64(extent_file_offset(&chunk), SEGMENT_BYTES));
            blocks->ops->prefetch(blocks, &reader, &chunk);
        }
    }
    block_reader_close(&reader);
}
