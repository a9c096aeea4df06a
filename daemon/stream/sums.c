#include "daemon/stream/sums.h"

#include "daemon/store/reader.h"
#include "daemon/store/task.h"
#include "daemon/stream/gather.h"
#include "proto/dtype.h"

#define STEP 4096

struct build {
    struct table *table;
    struct dataset *dataset;
    const struct manifest *manifest;
    size_t field;
    struct disk disk;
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

static int add_sample(struct build *build, uint64_t sample, double *sum, struct error *err) {
    const struct field *field = &build->manifest->schema->fields[build->field];
    struct cast cast = {field->dtype, dtype_is_float(field->dtype) ? DTYPE_F64 : field->dtype};
    uint64_t bytes = 0, size = dtype_size(field->dtype);
    tensor_bytes(field->dtype, manifest_shape(build->manifest, build->field, sample), field->rank,
                 &bytes);
    /* The steps do not follow the pieces, so that a sum does not depend on how it was stored. */
    for (uint64_t done = 0; done < bytes;) {
        double values[STEP];
        uint64_t count = 0;
        while (count < STEP && done < bytes) {
            struct extent extent = column_extent(&build->manifest->columns[build->field], sample,
                                                 done, (STEP - count) * size);
            const uint8_t *in;
            TRY(disk_view(&build->disk, &extent, &in, err));
            gather_portable(&(struct gather){cast, (uint8_t *)values + count * dtype_size(cast.to),
                                             &in, 1, extent.length / size});
            done += extent.length;
            count += extent.length / size;
        }
        *sum += sum_of(field->dtype, values, count);
        TRY(task_advance(sample, build->manifest->samples, err));
    }
    return CODE_OK;
}

static int build_table(void *context, struct error *err) {
    struct build *build = context;
    const struct manifest *manifest = build->manifest;
    TRY(table_create(build->table, build->dataset, manifest->samples * sizeof(double), err));
    disk_open(&build->disk, &build->dataset->segments, false);
    int code = CODE_OK;
    for (uint64_t sample = 0; code == CODE_OK && sample < manifest->samples; sample++) {
        code = add_sample(build, sample, (double *)build->table->data + sample, err);
        reader_blame(build->dataset, MANIFEST_KEY(manifest, sample), code, err);
    }
    disk_close(&build->disk);
    return code;
}

int sums_open(struct table *table, struct dataset *dataset, const struct manifest *manifest,
              ProtobufCBinaryData name, struct error *err) {
    struct build build = {.table = table, .dataset = dataset, .manifest = manifest};
    TRY(schema_find(manifest->schema, name.data, name.len, &build.field, err));
    if (manifest->uniform)
        return FAIL(err, CODE_INVALID, "no field of a mock is a mask; use its global token count");
    return table_obtain(table, dataset, manifest_recipe(manifest, "sums", name.data, name.len),
                        "adding up a mask", build_table, &build, err);
}
