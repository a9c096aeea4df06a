/* The rows are cut into stripes, whose number depends only on the data. Each stripe adds up the
 * differences from its first row, which keeps a large mean from swamping the variance, and the
 * stripes are then merged in order. */
#include "daemon/tasks/statistics.h"

#include "daemon/base/task.h"
#include "daemon/base/watchdog.h"
#include "daemon/kernels/decode.h"
#include "proto/dtype.h"

#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#define MOMENTS_LAYOUT 1
#define MOST_STRIPES 64
#define ALL_STRIPES_ELEMENTS ((uint64_t)1 << 22)
#define LEAST_STRIPE_BYTES (8 * MIB)
#define NORM_LANES 8

#define DECODED_VALUES ((uint64_t)1 << 20)

struct stripe {
    uint64_t first, end, count;
    double norms;
    double *origin, *sums, *squares, *row;
    uint64_t filled; /* Of `row`. */
    struct error failure;
};

struct pass {
    const struct rows *rows;
    const struct row_field *field;
    struct table *table;
    struct budget *budget;
    unsigned threads;
    _Atomic uint64_t bytes_read; /* By all threads, in steps of a chunk. */
    uint64_t decoded_bytes;      /* Of each thread's buffer. */
    bool bypass;
    _Atomic bool failed;
    _Atomic unsigned next;
    unsigned count;
    struct stripe stripes[MOST_STRIPES];
};

WIDEST_VECTORS static void widen(uint32_t dtype, double *restrict out, const uint8_t *restrict in,
                                 size_t count) {
    size_t size = dtype_size(dtype);
    if (dtype == DTYPE_BF16) {
        for (size_t i = 0; i < count; i++) {
            union {
                uint32_t bits;
                float value;
            } wide = {(uint32_t)((const uint16_t *)in)[i] << 16};
            out[i] = wide.value;
        }
    } else if (dtype_is_float(dtype)) {
        convert((struct cast){dtype, DTYPE_F64}, out, in, count);
    } else {
        for (size_t i = 0; i < count; i++) {
            int64_t value = dtype_load_integer(dtype, in + i * size, size);
            out[i] = dtype == DTYPE_U64 ? (double)(uint64_t)value : (double)value;
        }
    }
}

/* Gives the row's squared norm. */
WIDEST_VECTORS static double add_row(const double *restrict row, const double *restrict origin,
                                     double *restrict sums, double *restrict squares,
                                     size_t count) {
    double lanes[NORM_LANES] = {0}, norm = 0;
    size_t whole = count - count % NORM_LANES;
    for (size_t i = 0; i < count; i++) {
        double difference = row[i] - origin[i];
        sums[i] += difference;
        squares[i] += difference * difference;
    }
    for (size_t i = 0; i < whole; i += NORM_LANES)
        for (size_t lane = 0; lane < NORM_LANES; lane++)
            lanes[lane] += row[i + lane] * row[i + lane];
    for (size_t i = whole; i < count; i++)
        norm += row[i] * row[i];
    for (size_t lane = 0; lane < NORM_LANES; lane++)
        norm += lanes[lane];
    return norm;
}

static void add_bytes(const struct row_field *field, struct stripe *stripe, const uint8_t *bytes,
                      uint64_t size) {
    size_t element = dtype_size(field->cast.from);
    for (uint64_t left = size / element, count; left; left -= count, bytes += count * element) {
        count = min_u64(left, field->elements - stripe->filled);
        widen(field->cast.from, stripe->row + stripe->filled, bytes, count);
        if ((stripe->filled += count) < field->elements)
            continue;
        stripe->filled = 0;
        for (uint64_t i = 0; stripe->count == 0 && i < field->elements; i++)
            stripe->origin[i] = isfinite(stripe->row[i]) ? stripe->row[i] : 0;
        stripe->norms += sqrt(
            add_row(stripe->row, stripe->origin, stripe->sums, stripe->squares, field->elements));
        stripe->count++;
    }
}

/* One thread's way to a sample's field. */
struct reading {
    const struct column *column;
    uint64_t sample;
    struct block_reader *reader;
    uint8_t *decoded; /* For an encoded field, room for DECODED_VALUES. */
};

static int find_bytes(const void *context, uint64_t offset, uint64_t size, struct key *bytes,
                      struct error *err) {
    const struct reading *reading = context;
    struct extent extent =
        column_extent(reading->column, reading->sample, offset, min_u64(size, CHUNK_BYTES));
    bytes->size = extent.length;
    return block_reader_get(reading->reader, &extent, &bytes->bytes, err);
}

/* Gives the first one or more of `count` values, in the field's own dtype. */
static int read_values(const struct pass *pass, const struct reading *reading, uint64_t first,
                       uint64_t count, struct key *bytes, struct error *err) {
    uint32_t dtype = pass->field->cast.from;
    if (!reading->decoded)
        return find_bytes(reading, first * dtype_size(dtype), count * dtype_size(dtype), bytes,
                          err);
    count = min_u64(count, DECODED_VALUES);
    *bytes = (struct key){reading->decoded, count * dtype_size(dtype)};
    return decode_range(
        &(struct value_range){
            snapshot_encoding(pass->rows->snapshot, pass->field->field, reading->sample), first,
            count, dtype, reading->decoded, false, find_bytes, reading},
        err);
}

static int add_stripe(struct pass *pass, struct stripe *stripe, struct reading *reading,
                      struct error *err) {
    const struct rows *rows = pass->rows;
    const struct eligible *eligible = &rows->eligible;
    const struct row_field *field = pass->field;
    uint64_t uncounted = 0, element = dtype_size(field->cast.from);
    for (uint64_t row = stripe->first, count; row < stripe->end; row += count) {
        struct run run = {0};
        if (eligible->stride) {
            run = (struct run){row - row % eligible->stride, row / eligible->stride, 0, 0};
            count = eligible->stride;
        } else {
            const struct run *found = run_holding(eligible->runs, eligible->run_count, row);
            run = *found;
            count = found[1].start - run.start;
        }
        count = min_u64(run.start + count, stripe->end) - row;
        uint64_t value = (run.row + row - run.start) * field->elements;
        reading->sample = run.sample;
        for (uint64_t end = value + count * field->elements; value < end;) {
            if (pass->failed)
                return FAIL(err, CODE_INTERRUPTED, "it was stopped");
            struct key bytes;
            int code = read_values(pass, reading, value, end - value, &bytes, err);
            if (code != CODE_OK)
                return snapshot_blame(rows->snapshot, run.sample, code, err);
            add_bytes(field, stripe, bytes.bytes, bytes.size);
            value += bytes.size / element;
            if ((uncounted += bytes.size) < CHUNK_BYTES)
                continue;
            uint64_t done = atomic_fetch_add(&pass->bytes_read, uncounted) + uncounted;
            TRY(task_advance(done, eligible->rows * field->elements * element, err));
            uncounted = 0;
        }
    }
    return CODE_OK;
}

static void add_stripes(struct pass *pass) {
    struct block_reader reader = {0};
    block_reader_open(&reader, pass->rows->snapshot->origin.blocks, pass->bypass);
    struct reading reading = {&pass->rows->snapshot->columns[pass->field->field], 0, &reader,
                              pass->decoded_bytes ? malloc(pass->decoded_bytes) : NULL};
    for (unsigned i; (i = pass->next++) < pass->count;) {
        struct stripe *stripe = &pass->stripes[i];
        stripe->failure.code = pass->decoded_bytes && !reading.decoded
                                   ? FAIL_MEMORY(&stripe->failure)
                                   : add_stripe(pass, stripe, &reading, &stripe->failure);
        if (stripe->failure.code != CODE_OK)
            pass->failed = true;
    }
    free(reading.decoded);
    block_reader_close(&reader);
}

static void *help(void *pass) {
    watchdog_begin("gathers statistics");
    add_stripes(pass);
    watchdog_end();
    return NULL;
}

static int run_pass(struct pass *pass, unsigned threads, struct error *err) {
    pthread_t helpers[MOST_STRIPES];
    unsigned started = 0;
    while (started + 1 < min_u64(threads, pass->count) &&
           pthread_create(&helpers[started], NULL, help, pass) == 0)
        started++;
    add_stripes(pass);
    while (started)
        pthread_join(helpers[--started], NULL);
    int code = CODE_OK;
    for (const struct stripe *each = pass->stripes; each < pass->stripes + pass->count; each++)
        if (each->failure.code != CODE_OK && (code == CODE_OK || code == CODE_INTERRUPTED))
            code = (*err = each->failure).code;
    return code;
}

static void merge(const struct pass *pass, struct moments *moments) {
    uint64_t elements = moments->elements = pass->field->elements;
    double *means = moments->values, *spreads = means + elements;
    for (const struct stripe *each = pass->stripes; each < pass->stripes + pass->count; each++) {
        double before = (double)moments->count, own = (double)each->count, all = before + own;
        for (uint64_t i = 0; i < elements; i++) {
            double shift = each->origin[i] + each->sums[i] / own - means[i];
            spreads[i] += each->squares[i] - each->sums[i] * each->sums[i] / own +
                          shift * shift * (before * own / all);
            means[i] += shift * (own / all);
        }
        moments->count += each->count;
        moments->mean_norm += each->norms;
    }
    for (uint64_t i = 0; i < elements; i++)
        spreads[i] = spreads[i] < 0 ? 0 : spreads[i] / (double)moments->count;
    moments->mean_norm /= (double)moments->count;
}

static int measure(void *context, struct error *err) {
    struct pass *pass = context;
    struct table *table = pass->table;
    struct budget *budget = pass->budget;
    unsigned threads = pass->threads;
    uint64_t rows = pass->rows->eligible.rows, elements = pass->field->elements;
    uint64_t least_rows = divide_up(LEAST_STRIPE_BYTES, pass->field->in_bytes);
    pass->count = (unsigned)min_u64(min_u64(MOST_STRIPES, ALL_STRIPES_ELEMENTS / elements),
                                    max_u64(rows / least_rows, 1));
    pass->bypass = rows > budget->limit / pass->field->in_bytes;
    uint64_t doubles = 4 * elements * pass->count;
    struct receipt receipt;
    TRY(budget_charge(budget,
                      doubles * sizeof(double) +
                          min_u64(threads, pass->count) * (CHUNK_BYTES + pass->decoded_bytes),
                      "gathering statistics", &receipt, err));
    double *memory = calloc(doubles + 1, sizeof *memory);
    for (uint64_t i = 0; memory && i < pass->count; i++) {
        double *own = memory + 4 * elements * i;
        pass->stripes[i] = (struct stripe){.first = rows * i / pass->count,
                                           .end = rows * (i + 1) / pass->count,
                                           .origin = own,
                                           .sums = own + elements,
                                           .squares = own + 2 * elements,
                                           .row = own + 3 * elements};
    }
    int code = memory ? run_pass(pass, threads, err) : FAIL_MEMORY(err);
    if (code == CODE_OK)
        code = table_create(table, pass->rows->snapshot->origin.tables,
                            sizeof(struct moments) + 2 * elements * sizeof(double), err);
    if (code == CODE_OK)
        merge(pass, table->data);
    free(memory);
    budget_refund(&receipt);
    return code;
}

int moments_open(struct table *table, const struct rows *rows, unsigned threads,
                 struct budget *budget, struct error *err) {

    const struct row_field *field = rows->fields;
    const char *name = rows->snapshot->schema->fields[field->field].name;
    *table = (struct table){0};
    if (rows->eligible.rows == 0)
        return FAIL(err, CODE_INVALID, "field %s has no eligible rows, and so no statistics",
                    quote(name).text);
    if (field->elements == 0 || field->elements > MOMENTS_MAX_ELEMENTS)
        return FAIL(err, CODE_INVALID,
                    "statistics are for rows of 1 to %" PRIu64 " elements, and those of field %s "
                    "have %" PRIu64,
                    MOMENTS_MAX_ELEMENTS, quote(name).text, field->elements);
    const struct {
        uint64_t layout, field;
        struct hash keys, ignore;
    } details = {MOMENTS_LAYOUT, field->field, rows->keys_hash, rows->ignore_hash};
    struct hash recipe = snapshot_recipe(rows->snapshot, "moments", &details, sizeof details);
    struct pass *pass = calloc(1, sizeof *pass);
    if (!pass)
        return FAIL_MEMORY(err);
    pass->rows = rows;
    pass->field = field;
    if (rows->snapshot->schema->fields[field->field].encoding)
        pass->decoded_bytes = DECODED_VALUES * dtype_size(field->cast.from);
    pass->table = table;
    pass->budget = budget;
    pass->threads = threads;
    int code = table_obtain(table, rows->snapshot->origin.tables, recipe, "gathering statistics",
                            measure, pass, err);
    free(pass);
    return code;
}
