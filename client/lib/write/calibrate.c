/* A language model's first token can be thousands of times as large as the others, so rows that are
 * far from a typical one are left out. A channel that hardly varies gets a scale near the others',
 * so that it does not set its group's step if it varies later. */
#include "client/lib/write/calibrate.h"

#include "client/lib/write/quantize.h"
#include "proto/convert.h"
#include "proto/dtype.h"

#include <math.h>
#include <stdlib.h>

#define MOST_ROWS 8192
#define MOST_VALUES ((uint64_t)1 << 25)
#define LEAST_ROWS 8      /* Fewer say too little of any channel. */
#define FAR 9.0           /* Times the median squared distance. */
#define PRIOR_ROWS 2.0    /* The weight of the typical variance in each channel's. */
#define LEAST_SHARE 0.015 /* Of the typical variance. */
#define SMALLEST_SCALE 0x1p-40

struct calibration {
    struct calibration_head head;
    const uint64_t *row_dims;
    size_t width;
    const uint8_t **rows;
    size_t count, kept; /* The first `kept` rows are no outliers. */
    float *row, *centre;
    double *numbers, *sorted; /* One for each row or channel. */
    double *means;
    uint8_t *bytes; /* The result. */
    size_t size;
};

static int compare_doubles(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

/* Of those that are positive and finite; or 0. */
static double median(const struct calibration *work, size_t count) {
    size_t some = 0;
    for (size_t i = 0; i < count; i++)
        if (work->numbers[i] > 0 && isfinite(work->numbers[i]))
            work->sorted[some++] = work->numbers[i];
    qsort(work->sorted, some, sizeof(double), compare_doubles);
    return some ? work->sorted[(some - 1) / 2] : 0;
}

static void load_row(const struct calibration *work, size_t index, float *out) {
    memcpy(work->sorted, work->rows[index], work->width * dtype_size(work->head.dtype));
    convert((struct cast){work->head.dtype, DTYPE_F32}, out, work->sorted, work->width);
}

/* A row that cannot be encoded is infinitely far. */
static void measure_distances(struct calibration *work) {
    for (size_t index = 0; index < work->count; index++) {
        double sum = 0;
        bool good = true;
        load_row(work, index, work->row);
        for (size_t i = 0; i < work->width; i++) {
            double difference = (double)work->row[i] - work->centre[i];
            sum += difference * difference;
            good &= fabsf(work->row[i]) <= LARGEST_ENCODED;
        }
        work->numbers[index] = good ? sum : INFINITY;
    }
}

static void set_outliers_aside(struct calibration *work) {
    measure_distances(work);
    double typical_norm = median(work, work->count);
    for (size_t index = 0; index < work->count; index++)
        if (work->numbers[index] == typical_norm)
            load_row(work, index, work->centre);
    measure_distances(work);
    double furthest = FAR * median(work, work->count);
    for (size_t index = 0; index < work->count; index++) {
        const uint8_t *row = work->rows[index];
        if (work->numbers[index] > furthest)
            continue;
        work->rows[index] = work->rows[work->kept];
        work->rows[work->kept++] = row;
    }
}

static void measure_channels(struct calibration *work) {
    memset(work->numbers, 0, work->width * sizeof(double));
    if (work->kept < LEAST_ROWS)
        return;
    for (size_t index = 0; index < work->kept; index++) {
        load_row(work, index, work->row);
        for (size_t i = 0; i < work->width; i++) {
            double difference = (double)work->row[i] - work->centre[i];
            work->means[i] += difference;
            work->numbers[i] += difference * difference;
        }
    }
    for (size_t i = 0; i < work->width; i++) {
        double shift = work->means[i] / (double)work->kept;
        work->numbers[i] = fmax(work->numbers[i] / (double)work->kept - shift * shift, 0);
        work->means[i] = work->centre[i] + shift;
    }
}

static void write_numbers(struct calibration *work) {
    double typical = median(work, work->width), rows = (double)work->kept;
    float *means = (float *)(work->bytes + work->size) - 2 * work->width;
    for (size_t i = 0; i < work->width; i++) {
        double variance = (rows * work->numbers[i] + PRIOR_ROWS * typical) / (rows + PRIOR_ROWS);
        double scale = typical > 0 ? sqrt(fmax(variance, LEAST_SHARE * typical)) : 1;
        means[i] = (float)work->means[i];
        means[work->width + i] =
            float_from_bits(float_to_bits((float)fmax(scale, SMALLEST_SCALE)) & ~0xffffU);
    }
    memcpy(work->bytes, &work->head, sizeof work->head);
    memcpy(work->bytes + sizeof work->head, work->row_dims, work->head.row_rank * sizeof(uint64_t));
}

/* The worse of that with the outliers and that without. */
static int measure_loss(struct calibration *work, struct error *err) {
    struct encoding *encoding;
    struct quantizer quantizer;
    TRY(encoding_new(work->bytes, work->size, &encoding, err));
    int code = quantizer_init(&quantizer, encoding, err);
    for (size_t done = 1; code == CODE_OK && done <= work->count; done++) {
        quantize_row(&quantizer, work->rows[done - 1], (uint8_t *)work->sorted);
        if (done != work->kept && done != work->count)
            continue;
        quantizer_settle(&quantizer);
        double spread = loss_sums_spread(&quantizer.all, work->width);
        if (spread > 0)
            work->head.expected_loss = fmaxf(work->head.expected_loss,
                                             (float)fmin(quantizer.all.squared_error / spread, 1));
    }
    quantizer_destroy(&quantizer);
    memcpy(work->bytes, &work->head, sizeof work->head);
    return code;
}

/* Each pick has a place of its own within its stretch, or all might be first tokens. */
static size_t thin_out(const uint8_t **rows, size_t count, size_t width) {
    size_t most = min_u64(MOST_ROWS, MOST_VALUES / width);
    for (uint64_t i = 0; count > most && i < most; i++) {
        uint64_t first = i * count / most, end = (i + 1) * count / most;
        rows[i] = rows[first + hash_seeded(&i, sizeof i, 0) % (end - first)];
    }
    return min_u64(count, most);
}

int calibrate(struct calibration_head head, const uint64_t *row_dims, const uint8_t **rows,
              size_t count, struct encoding **out, struct error *err) {
    struct calibration work = {.head = head, .row_dims = row_dims, .width = 1, .rows = rows};
    for (size_t axis = 0; axis < head.row_rank; axis++)
        work.width *= row_dims[axis];
    work.count = thin_out(rows, count, work.width);
    size_t longest = max_u64(work.count, work.width);
    work.size = sizeof head + head.row_rank * sizeof(uint64_t) + 2 * work.width * sizeof(float);
    work.bytes = malloc(work.size);
    work.row = calloc(2 * work.width, sizeof(float));
    work.numbers = calloc(3 * longest, sizeof(double));
    int code = work.bytes && work.row && work.numbers ? CODE_OK : FAIL_MEMORY(err);
    if (code == CODE_OK) {
        work.centre = work.row + work.width;
        work.sorted = work.numbers + longest;
        work.means = work.sorted + longest;
        set_outliers_aside(&work);
        measure_channels(&work);
        write_numbers(&work);
        code = measure_loss(&work, err);
    }
    if (code == CODE_OK)
        code = encoding_new(work.bytes, work.size, out, err);
    free(work.bytes);
    free(work.row);
    free(work.numbers);
    return code;
}
