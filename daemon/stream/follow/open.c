#include "daemon/dataset/versions.h"
#include "daemon/log/retention.h"
#include "daemon/stream/follow/follow_state.h"
#include "daemon/stream/request.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static struct follow *follow_of(struct follower *follower) {
    return (struct follow *)((char *)follower - offsetof(struct follow, follower));
}

/* The oldest commit in the window of a step. False if that is not known, or no longer. */
static bool version_at(struct follow *follow, uint64_t step, uint64_t *version) {
    struct seek_point point;
    bool found;
    if (seek_points_find(follow->dataset, follow->order, step / follow->window_steps, &point,
                         &found, NULL) != CODE_OK)
        return true; /* With no change, so that all is held. */
    if (found)
        *version = commit_log_name_number(commit_log_key(&point.place.entry));
    return found;
}

/* It goes by the batches that were taken: after a restart, those in the ring are made again. */
static struct follower_position position_of(struct follower *follower) {
    struct follow *follow = follow_of(follower);
    const struct ring_header *progress = follow->source.progress;
    struct follower_position position = {.step = progress ? progress->step : 0};
    if (!follow->planned)
        return position;
    uint64_t keep = min_u64(follow->request->rows->following->keep_steps, position.step), unused;
    if (!version_at(follow, position.step - keep, &position.version) &&
        follow->start < follow->dataset->retention.dropped_samples &&
        !version_at(follow, position.step, &unused))
        position.version = NEEDS_NOTHING;
    position.starved =
        position.step >= follow->awaited_step && follow->commits == follow->commits_seen;
    return position;
}

static void notify(struct follower *follower) {
    follow_of(follower)->commits++;
    batch_source_wake(&follow_of(follower)->source);
}

static void follow_free(struct batch_source *source) {
    struct follow *follow = (struct follow *)source;
    if (!follow->confirmed)
        cursors_withdraw(follow->dataset, &follow->follower);
    cursors_detach(follow->dataset, &follow->follower);
    log_slice_close(&follow->window);
    log_slice_close(&follow->model);
    frame_free_message(follow->request);
    free(follow);
}

void follow_confirm(struct batch_source *source) {
    struct follow *follow = (struct follow *)source;
    follow->confirmed = true;
    cursors_confirm(follow->dataset, &follow->follower);
}

int follow_release(struct batch_source *source, struct error *err) {
    struct follow *follow = (struct follow *)source;
    if (source->free != follow_free)
        return FAIL(err, CODE_INVALID, "only a loader with follow=True has a cursor");
    return cursors_release(follow->dataset, &follow->follower, err);
}

/* The first sample that has rows in a field, or in any if that is the count of fields. */
struct search {
    const struct schema *schema;
    size_t field;
    uint64_t row_bytes, all_row_bytes; /* Of its widest field; and of all, for each such row. */
};

static int look_at(struct key key, const Record__Sample *record, void *context, struct error *err) {
    (void)key, (void)err;
    struct search *search = context;
    const struct schema *schema = search->schema;
    uint64_t bytes = 0, widest_rows = 1;
    if (search->field < schema->field_count &&
        !field_rows(&schema->fields[search->field], record->dims))
        return CODE_OK;
    for (const struct field *field = schema->fields; field < schema->fields + schema->field_count;
         field++) {
        uint64_t rows = field_rows(field, record->dims), size = field_bytes(field, record->dims);
        bytes += size;
        if (rows && max_u64(size / rows, 1) > search->row_bytes) {
            search->row_bytes = max_u64(size / rows, 1);
            widest_rows = rows;
        }
    }
    search->all_row_bytes = divide_up(bytes, widest_rows);
    return search->row_bytes ? CODE_END : CODE_OK;
}

static int find_rows(struct dataset *dataset, const struct commit_log_head *head,
                     struct search *search, struct commit_log_place *place, struct error *err) {
    bool ended;
    *place = commit_log_first_place(head);
    TRY(commit_log_walk(dataset, place, look_at, search, &ended, err));
    return search->row_bytes
               ? CODE_OK
               : FAIL(
                     err, CODE_INVALID,
                     "dataset %s has no rows yet, so their shapes are unknown; open it with `wait`",
                     quote(dataset->name).text);
}

static int put_row_bytes(struct txn *txn, void *context, struct error *err) {
    struct follow *follow = context;
    struct commit_log_head head;
    TRY(commit_log_get_head(txn, &head, err));
    follow->row_bytes = head.row_bytes = head.row_bytes ? head.row_bytes : follow->row_bytes;
    return commit_log_put_head(txn, follow->dataset, &head, err);
}

/* An average would change as samples come, so the first follower fixes the width for all. */
static int settle_width(struct follow *follow, const struct commit_log_head *head,
                        struct error *err) {
    const struct schema *schema = dataset_schema(follow->dataset);
    struct search search = {schema, schema->field_count, 0, 0};
    struct commit_log_place place;
    if ((follow->row_bytes = head->row_bytes))
        return CODE_OK;
    TRY(find_rows(follow->dataset, head, &search, &place, err));
    follow->row_bytes = search.row_bytes;
    return index_write(follow->dataset->index, put_row_bytes, follow, err);
}

static int check_limit(const struct follow *follow, uint64_t all_row_bytes, struct error *err) {
    const Wire__OpenStream__Rows *rows = follow->request->rows;
    uint64_t limit = follow->dataset->retention.size_limit, keep = rows->following->keep_steps;
    uint64_t steps_that_fit =
        limit / LIMIT_PER_WINDOW / max_u64(all_row_bytes, 1) / rows->global_batch;
    if (!limit || (keep <= steps_that_fit && follow->window_steps <= steps_that_fit - keep))
        return CODE_OK;
    char way_out[160] = "use a smaller batch or `keep`";
    uint64_t window = (steps_that_fit - keep) * rows->global_batch * follow->row_bytes;
    if (steps_that_fit > keep)
        snprintf(way_out, sizeof way_out, "window=%" PRIu64 " (%.16s) would fit", window,
                 phrase_size(window).text);
    double need = ((double)follow->window_steps + (double)keep) * (double)rows->global_batch *
                  (double)all_row_bytes;
    return FAIL(
        err, CODE_INVALID,
        "a window of %" PRIu64 " steps and %" PRIu64 " kept ones take %s in all fields, and "
        "may take half of the size limit of dataset %s, which is %s; %s, or else raise the "
        "limit",
        follow->window_steps, keep, phrase_size(need < 0x1p63 ? (uint64_t)need : INT64_MAX).text,
        quote(follow->dataset->name).text, phrase_size(limit).text, way_out);
}

static int make_model(struct follow *follow, const struct commit_log_head *head,
                      struct error *err) {
    Wire__OpenStream *request = follow->request;
    struct search search = {.schema = dataset_schema(follow->dataset)};
    struct commit_log_place place;
    struct picks picks;
    int code = picks_init(&picks, request, search.schema, err);
    search.field = code == CODE_OK ? picks.list->field : 0;
    free(picks.list);
    TRY(code);
    TRY(find_rows(follow->dataset, head, &search, &place, err));
    TRY(check_limit(follow, search.all_row_bytes, err));
    TRY(log_slice_open(&follow->model, follow->dataset, &place, 1, request, follow->budget, err));
    struct rows_span span = {.count = request->rows->global_batch, .row_bytes = follow->row_bytes};
    return rows_plan_span(follow->model.rows, request, &span, follow->budget, follow->threads, err);
}

static void describe(struct follow *follow) {
    const struct rows *model = follow->model.rows;
    struct batch_source *source = &follow->source;
    source->slot_bytes = model->source.slot_bytes;
    source->batch_bytes = model->source.batch_bytes;
    source->parts = model->source.parts;
    source->columns = model->source.columns;
    source->plan = model->source.plan;
    source->plan.eligible = 0;
    source->plan.order_version = FOLLOW_ORDER_VERSION;
    source->plan.window_rows = follow->window_rows;
    source->plan.log_identity = wire_bytes(&follow->identity, HASH_BYTES);
    source->plan.log_start = follow->start;
    const struct {
        uint64_t start, window_rows, field;
        struct hash ignore;
    } order = {follow->start, follow->window_rows,
               source->plan.ignore_hash.len && !follow->request->rows->skip_first
                   ? 0
                   : model->fields[0].field,
               model->ignore_hash};
    follow->order = hash_bytes(&order, sizeof order);
}

static struct window_need need_of(const void *context, size_t index, uint64_t window_bytes) {
    const struct follow *follow = context;
    const struct rows *model = follow->model.rows;
    struct order_settings settings = model->order.settings;
    struct order order;
    settings.window_rows = min_u64(window_bytes / follow->row_bytes, follow->most_rows);
    settings.rows = max_u64(settings.window_rows, settings.batch);
    order_init(&order, &settings);
    struct window_need demand = rows_window_need(model, &order, index);
    demand.most_bytes = demand.all_bytes;
    demand.stored_bytes = settings.rows * model->fields[index].in_bytes;
    demand.all_bytes = UINT64_MAX; /* There is always another window. */
    return demand;
}

static int load(const void *context, size_t index, const struct cached_block *block,
                struct block_load *load, struct error *err) {
    const struct window_spec *window = &((const struct follow *)context)->window.rows->source.spec;
    return window->load(window->context, index, block, load, err);
}

static void forget(void *context) {
    struct follow *follow = context;
    struct rows *rows = follow->window.rows;
    for (unsigned i = 0; rows && i < rows->lane_count; i++)
        rows_drop_blocks(rows, &rows->lanes[i]);
}

/* It reserves one window, and reads none ahead: the next is seldom written yet. */
static int set_window_spec(struct follow *follow, struct error *err) {
    struct rows *model = follow->model.rows;
    struct window_spec *spec = &follow->source.spec;
    Record__Version *newest;
    bool finished;
    TRY(commit_log_is_finished(follow->dataset, &finished, err));
    TRY(versions_find(follow->dataset, 0, NULL, &newest, err));
    size_t leader = model->fields[0].field;
    follow->most_rows = finished && leader < newest->n_rows ? newest->rows[leader] : ORDER_MAX_ROWS;
    record_free(newest);
    rows_set_window_spec(model, follow->request->rows->window_bytes, follow->budget);
    model->min_steps_ahead = 0;
    *spec = model->source.spec;
    const struct hash log[] = {follow->identity, follow->order,
                               hash_bytes(&follow->request->block, sizeof(uint64_t))};
    const uint64_t order[] = {follow->request->seed, follow->request->shuffle,
                              follow->request->rows->global_batch};
    spec->blocks = follow->dataset->blocks;
    spec->partition = hash_bytes(log, sizeof log);
    spec->order = hash_bytes(order, sizeof order);
    spec->lanes_ahead = 0;
    spec->steps = FOLLOW_STEPS;
    spec->reach = follow->window_steps;
    spec->context = follow;
    spec->demand = need_of;
    spec->load = load;
    spec->files_change = follow->dataset->retention.size_limit > 0;
    spec->forget = forget;
    return CODE_OK;
}

static int plan(struct follow *follow, uint32_t uid, struct error *err) {
    const Wire__OpenStream__Rows *rows = follow->request->rows;
    const Wire__OpenStream__Following *following = rows->following;
    struct cursor_request cursor = {uid,
                                    {following->cursor.data, following->cursor.len},
                                    following->cursor_rank,
                                    following->cursor_ranks,
                                    following->expiry_ms};
    struct commit_log_head head;
    TRY(cursors_attach(follow->dataset, &cursor, &follow->follower, err));
    TRY(commit_log_start(follow->dataset, err));
    TRY(commit_log_read_head(follow->dataset, &head, err));
    TRY(settle_width(follow, &head, err));
    follow->identity = head.identity;
    follow->start = following->resumes ? following->start : head.dropped_samples;
    follow->window_steps = max_u64(
        min_u64(rows->window_bytes / follow->row_bytes, ORDER_MAX_ROWS) / rows->global_batch, 1);
    follow->window_rows = follow->window_steps * rows->global_batch;

    TRY(make_model(follow, &head, err));
    describe(follow);
    if (!follow->source.receives)
        TRY(set_window_spec(follow, err));
    follow->planned = true;
    return CODE_OK;
}

int follow_open(struct dataset *dataset, uint32_t uid, const Wire__OpenStream *request,
                struct budget *budget, unsigned threads, struct batch_source **out,
                struct error *err) {
    TRY(request_check_settings(request, request->rows->window_bytes, err));
    TRY(request_check_block(request, dataset->blocks, err));
    TRY(request_check_batch(request, "a global batch", request->rows->global_batch, MAX_BATCH_ROWS,
                            err));
    if (dataset->mock || request->key_kind || request->max_steps)
        return FAIL(err, CODE_INVALID,
                    "follow=True serves all that is committed to one dataset, so it takes no mock, "
                    "mixture, `keys` or partitions");
    if (dataset_schema(dataset)->field_count == 0)
        return FAIL(err, CODE_INVALID, "dataset %s has no samples yet; open it with `wait`",
                    quote(dataset->name).text);
    struct follow *follow = calloc(1, sizeof *follow);
    if (!follow)
        return FAIL_MEMORY(err);
    follow->source = (struct batch_source){.steps = FOLLOW_STEPS,
                                           .noun = "rows",
                                           .receives = request->replica_role == REPLICA_RECEIVES,
                                           .enter = follow_enter,
                                           .slice = follow_slice,
                                           .make_batch = follow_make_batch,
                                           .free = follow_free};
    follow->follower = (struct follower){.position = position_of, .notify = notify};
    follow->dataset = dataset;
    follow->budget = budget;
    follow->threads = threads;
    follow->awaited_step = UINT64_MAX;
    follow->request = frame_copy_message(&request->base);
    int code = follow->request ? plan(follow, uid, err) : FAIL_MEMORY(err);
    if (code == CODE_OK)
        *out = &follow->source;
    else
        follow_free(&follow->source);
    return code;
}
