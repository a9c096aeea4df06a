#include "daemon/stream/sums.h"

#include "daemon/store/guard.h"
#include "daemon/store/reader.h"
#include "daemon/stream/reading.h"
#include "proto/dtype.h"

#define STEP 4096

struct build {
    struct table *table;
    struct reading reading;
};

static double sum_of(uint32_t dtype, const double *values, size_t count) {
    size_t size = dtype_size(dtype);
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        if (dtype_is_float(dtype)) {
            sum += values[i];
            continue;
        }
        int64_t value = dtype_load_integer(dtype, (const uint8_t *)values + i * size, size);
        sum += dtype == DTYPE_U64 ? (double)(uint64_t)value : (double)value;
    }
    return sum;
}

static int add_samples(void *context, struct error *err) {
    struct build *build = context;
    struct reading *reading = &build->reading;
    const struct field *field = &reading->manifest->schema->fields[reading->field];
    struct cast cast = {field->dtype, dtype_is_float(field->dtype) ? DTYPE_F64 : field->dtype};
    double *sums = build->table->data, values[STEP];
    for (; reading->sample < reading->manifest->samples; reading->sample++) {
        uint64_t bytes = 0;
        tensor_bytes(field->dtype,
                     manifest_shape(reading->manifest, reading->field, reading->sample),
                     field->rank, &bytes);
        for (uint64_t done = 0, all = bytes / dtype_size(field->dtype); done < all; done += STEP) {
            size_t count = min_u64(all - done, STEP);
            TRY(reading_copy(reading, cast, done, count, (uint8_t *)values, err));
            sums[reading->sample] += sum_of(field->dtype, values, count);
        }
    }
    return CODE_OK;
}

static int build_table(void *context, struct error *err) {
    struct build *build = context;
    const struct reading *reading = &build->reading;
    TRY(table_create(build->table, reading->dataset, reading->manifest->samples * sizeof(double),
                     err));
    int code = guard_run(add_samples, build, err);
    if (code != CODE_OK)
        reader_blame(reading->dataset, MANIFEST_KEY(reading->manifest, reading->sample), code, err);
    return code;
}

int sums_open(struct table *table, struct dataset *dataset, const struct manifest *manifest,
              ProtobufCBinaryData name, struct error *err) {
    struct build build = {table, {dataset, manifest, 0, 0}};
    TRY(schema_find(manifest->schema, name.data, name.len, &build.reading.field, err));
    if (manifest->uniform)
        return FAIL(err, CODE_INVALID, "no field of a mock is a mask; use its global token count");
    return table_obtain(table, dataset, manifest_recipe(manifest, "sums", name.data, name.len),
                        build_table, &build, err);
}
