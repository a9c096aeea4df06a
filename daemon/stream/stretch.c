#include "daemon/stream/stretch.h"

#include "daemon/stream/shared.h"

#include <fcntl.h>
#include <unistd.h>

#define TABLE_BYTES_PER_SAMPLE 64
#define TABLE_BYTES_PER_FIELD 48

struct span {
    struct dataset *dataset;
    struct ledger_place place;
    uint64_t left;
    sample_visitor *visit;
    void *context;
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

static int scan(void *source, sample_visitor *visit, void *context, struct error *err) {
    struct span span = *(const struct span *)source;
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
    struct span span = {dataset, *first, samples, NULL, NULL};
    *stretch = (struct stretch){0};
    TRY(shared_charge(
        budget, samples * (TABLE_BYTES_PER_SAMPLE + schema->field_count * TABLE_BYTES_PER_FIELD),
        "the list of a window's samples", &stretch->receipt, err));
    TRY(standin_open(
        &(struct standin_recipe){
            dataset->name, schema, {{0}}, -1, dataset->folder, dataset->seed, scan, &span},
        &stretch->standin, err));
    return rows_select(&stretch->standin->dataset, &stretch->standin->totals.version, request,
                       &stretch->rows, err);
}

void stretch_close(struct stretch *stretch) {
    if (stretch->rows)
        source_free(&stretch->rows->source);
    standin_close(stretch->standin);
    budget_refund(&stretch->receipt);
    *stretch = (struct stretch){0};
}

/* Nothing of a new stretch counts as checked, so pages that this brings in still will be. */
void stretch_foresee(const struct stretch *stretch) {
    const struct rows *rows = stretch->rows;
    struct extent chunk = {UINT32_MAX, 0, 0, 0};
    int fd = -1;
    for (size_t i = 0; i < rows->field_count && !rows->source.receives; i++) {
        const struct column *column = &rows->manifest->columns[rows->fields[i].field];
        for (uint64_t piece = 0; piece < column->piece_starts[rows->manifest->samples]; piece++) {
            const struct extent *extent = &column->pieces[piece].extent;
            if (extent->segment != chunk.segment) {
                if (fd >= 0)
                    close(fd);
                segments_open_file(&rows->dataset->segments, extent->segment, &fd, NULL);
            } else if (extent->page == chunk.page) {
                continue;
            }
            chunk = *extent;
            if (fd >= 0)
                posix_fadvise(fd, (off_t)(chunk.page * CHUNK_PAGE), CHUNK_PAGE + CHUNK_BYTES,
                              POSIX_FADV_WILLNEED);
        }
    }
    if (fd >= 0)
        close(fd);
}
