/* Finds each window in the log, as its samples are committed, and serves it. */
#include "daemon/stream/follow/follow_state.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

/* With a filter, fewer at a time would mostly be overhead. */
#define FEWEST_FILTERED 64
/* A seek point costs a sync, so small windows share one. A seek goes on from the last before it. */
#define BYTES_PER_SEEK_POINT (64 * MIB)
#define LIMIT_PER_SEEK_POINT 64

struct gathering {
    const struct field *field;
    uint64_t rows, wanted_rows;
    uint64_t samples, fewest;
};

static int gather(struct key key, const Record__Sample *record, void *context, struct error *err) {
    (void)key, (void)err;
    struct gathering *gathering = context;
    if (gathering->rows >= gathering->wanted_rows && gathering->samples >= gathering->fewest)
        return CODE_END;
    gathering->rows += field_rows(gathering->field, record->dims);
    gathering->samples++;
    return CODE_OK;
}

/* Sets `*counted` to the samples that it found. */
static int count_more(struct follow *follow, uint64_t wanted, uint64_t *counted,
                      struct error *err) {
    struct tally *tally = &follow->tally;
    bool filters = follow->source.plan.ignore_hash.len, ended;
    struct gathering gathering = {
        .field = &dataset_schema(follow->dataset)->fields[follow->model.rows->fields[0].field],
        .wanted_rows = wanted,
        .fewest = filters ? FEWEST_FILTERED : 0};
    struct commit_log_place end = tally->end;
    TRY(commit_log_walk(follow->dataset, &end, gather, &gathering, &ended, err));
    if (filters && gathering.samples) {
        struct log_slice slice;
        int code = log_slice_open(&slice, follow->dataset, &tally->end, gathering.samples,
                                  follow->request, follow->budget, err);
        gathering.rows = code == CODE_OK ? slice.rows->eligible.rows : 0;
        log_slice_close(&slice);
        TRY(code);
    }
    tally->end = end;
    tally->eligible += gathering.rows;
    tally->ended = ended;
    *counted = gathering.samples;
    return CODE_OK;
}

/* Goes on with the tally that there is, unless a seek point is nearer to the window. */
static int begin_tally(struct follow *follow, uint64_t window, struct error *err) {
    struct tally *tally = &follow->tally;
    struct seek_point point;
    bool found;
    TRY(seek_points_find(follow->dataset, follow->order, window, &point, &found, err));
    if (tally->begun && tally->point.window <= window &&
        (!found || point.window <= tally->point.window))
        return CODE_OK;
    if (!found) {
        struct commit_log_head head;
        TRY(commit_log_read_head(follow->dataset, &head, err));
        if (head.dropped_samples != follow->start && !follow->dataset->remote)
            return commit_log_fail_dropped(follow->dataset, err);
        point = (struct seek_point){.place = commit_log_first_place(&head)};
        /* A location's log lists the samples that its size limit has dropped, too. */
        TRY(log_slice_skip(follow->dataset, &point.place, follow->start - head.dropped_samples,
                           err));
    }
    *tally = (struct tally){.begun = true, .point = point, .end = point.place};
    return CODE_OK;
}

static int fail_stuck(const struct follow *follow, struct error *err) {
    return FAIL(err, CODE_INVALID,
                "dataset %s is at its size limit of %s, and has only %" PRIu64 " of the %" PRIu64
                " eligible rows of this loader's next window; use a smaller `window` or `keep`, "
                "write more rows between flushes, or raise the limit",
                quote(follow->dataset->name).text,
                phrase_size(follow->dataset->retention.size_limit).text,
                follow->tally.eligible - min_u64(follow->tally.eligible, follow->tally.point.skip),
                follow->window_rows);
}

/* Gives CODE_UNCOMMITTED until the window is whole, or is the last. */
static int complete_tally(struct follow *follow, struct error *err) {
    struct tally *tally = &follow->tally;
    uint64_t needed = tally->point.skip + follow->window_rows, counted = 1;
    bool stuck = atomic_exchange(&follow->follower.stuck, false);
    while (tally->eligible < needed && !tally->ended && counted) {
        TRY(count_more(follow, needed - tally->eligible, &counted, err));
        stuck &= !counted;
    }
    if (tally->eligible >= needed || tally->ended)
        return CODE_OK;
    return stuck ? fail_stuck(follow, err) : CODE_UNCOMMITTED;
}

/* The next window starts in this one's last sample, which is sure to be committed. */
static int note_next_window(struct follow *follow, struct error *err) {
    const struct eligible *eligible = &follow->window.rows->eligible;
    struct seek_point point = follow->tally.point;
    uint64_t end = point.skip + follow->window_rows;
    if (eligible->rows < end)
        return FAIL(err, CODE_DAMAGED, "the commit log has lost rows");
    const struct run *run = run_holding(eligible->runs, eligible->run_count, end - 1);
    while (run > eligible->runs && run[-1].sample == run->sample)
        run--;
    point.window++;
    point.skip = end - run->start;
    TRY(log_slice_skip(follow->dataset, &point.place, run->sample, err));
    /* Without a size limit, a seek point only saves time. */
    uint64_t limit = follow->dataset->retention.size_limit;
    uint64_t apart =
        limit ? min_u64(limit / LIMIT_PER_SEEK_POINT, BYTES_PER_SEEK_POINT) : BYTES_PER_SEEK_POINT;
    uint64_t window_bytes = max_u64(follow->row_bytes * follow->window_rows, 1);
    bool due = point.window % max_u64(apart / window_bytes, 1) == 0;
    int code = due ? seek_points_keep(follow->dataset, follow->order, &point, err) : CODE_OK;
    if (code != CODE_OK && limit)
        return code;
    follow->tally = (struct tally){.begun = true, .point = point, .end = point.place};
    return CODE_OK;
}

static int check_shapes(const struct follow *follow, struct error *err) {
    const struct rows *model = follow->model.rows, *rows = follow->window.rows;
    for (size_t i = 0; i < rows->field_count; i++) {
        const struct field *field = &rows->snapshot->schema->fields[rows->fields[i].field];
        const uint64_t *ours = model->fields[i].row_dims, *theirs = rows->fields[i].row_dims;
        if (field->rank > 1 && memcmp(ours, theirs, (field->rank - 1) * sizeof *ours) != 0)
            return FAIL(err, CODE_INVALID,
                        "the rows of field %s differ in width: they were %s when the loader was "
                        "made, and are %s from about sample %s on",
                        quote(field->name).text, phrase_shape(ours, field->rank - 1).text,
                        phrase_shape(theirs, field->rank - 1).text,
                        snapshot_phrase(rows->snapshot, 0).text);
    }
    return CODE_OK;
}

static int plan_window(struct follow *follow, const struct seek_point *point, uint64_t rows,
                       struct error *err) {
    struct rows_span span = {.first = point->skip,
                             .count = rows,
                             .row_bytes = follow->row_bytes,
                             .first_id = point->place.sample,
                             .first_block = point->window * follow->window_rows,
                             .seed = seed_derive(follow->request->seed, point->window)};
    TRY(check_shapes(follow, err));
    if (rows_go_as_stored(follow->window.rows, follow->request)) {
        TRY(rows_sort_as_stored(follow->window.rows, span.first, rows, span.row_bytes, err));
        span.first = 0;
    }
    TRY(rows_plan_span(follow->window.rows, follow->request, &span, follow->budget, follow->threads,
                       err));
    follow->window.rows->source.parts = follow->source.parts;
    follow->first_step = point->window * follow->window_steps;
    follow->first_sample = point->place.sample;
    follow->source.entered_until = follow->first_step + follow->window.rows->source.steps;
    rows_set_window_spec(follow->window.rows, 1, follow->budget);
    follow->window.rows->source.cache_client = follow->source.cache_client;
    if (cache_client_fits_cache(follow->source.cache_client))
        log_slice_prefetch(&follow->window);
    return CODE_OK;
}

static int enter_window(struct follow *follow, uint64_t step, struct error *err) {
    uint64_t wanted = step / follow->window_steps, batch = follow->request->rows->global_batch;
    TRY(begin_tally(follow, wanted, err));
    TRY(complete_tally(follow, err));
    struct tally tally = follow->tally;
    uint64_t rows =
        min_u64(tally.eligible - min_u64(tally.eligible, tally.point.skip), follow->window_rows);
    uint64_t tail = rows % batch, steps = rows / batch + (tail && !follow->request->drop_last);
    if (rows < follow->window_rows && step - tally.point.window * follow->window_steps >= steps) {
        follow->source.dropped_at_end = follow->request->drop_last ? tail : 0;
        return FAIL(err, CODE_END, "the dataset is finished");
    }
    TRY(log_slice_open(&follow->window, follow->dataset, &tally.point.place,
                       tally.end.sample - tally.point.place.sample, follow->request, follow->budget,
                       err));
    if (rows == follow->window_rows)
        TRY(note_next_window(follow, err));
    if (tally.point.window == wanted)
        return plan_window(follow, &tally.point, rows, err);
    /* A long seek takes one window at a time, so that the stream can be closed meanwhile. */
    follow->commits++;
    batch_source_wake(&follow->source);
    return CODE_UNCOMMITTED;
}

/* Bytes that were dropped under a reader look like damage. */
static int explain(const struct follow *follow, uint64_t first_sample, int code,
                   struct error *err) {
    return code == CODE_DAMAGED && first_sample < follow->dataset->retention.dropped_samples
               ? commit_log_fail_dropped(follow->dataset, err)
               : code;
}

int follow_enter(struct batch_source *source, uint64_t epoch, uint64_t step, struct error *err) {
    (void)epoch;
    struct follow *follow = (struct follow *)source;
    uint64_t commits = follow->commits;
    if (source->cache_client)
        cache_client_restart(source->cache_client);
    log_slice_close(&follow->window);
    int code = enter_window(follow, step, err);
    follow->awaited_step = code == CODE_UNCOMMITTED ? step : UINT64_MAX;
    follow->commits_seen = commits;
    if (code != CODE_OK)
        log_slice_close(&follow->window);
    return explain(follow, follow->tally.point.place.sample, code, err);
}

int follow_make_batch(struct batch_source *source, const struct assignment *assignment,
                      struct error *err) {
    const struct follow *follow = (const struct follow *)source;

    struct assignment job = *assignment;
    job.step -= follow->first_step;

    return explain(follow, follow->first_sample,
                   rows_make_batch(&follow->window.rows->source, &job, err), err);
}

struct slice follow_slice(const struct batch_source *source, uint64_t step) {
    const struct follow *follow = (const struct follow *)source;
    const struct batch_source *rows =
        &(follow->window.rows ? follow->window : follow->model).rows->source;
    return rows->slice(rows, follow->window.rows ? step - follow->first_step : 0);
}
