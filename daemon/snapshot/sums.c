#include "daemon/snapshot/sums.h"

#include "daemon/base/task.h"
#include "daemon/dataset/reader.h"
#include "daemon/kernels/gather.h"
#include "daemon/snapshot/storage_order.h"
#include "proto/dtype.h"

#include <stdlib.h>

#define STEP 4096

struct build {
    struct table *table;

    const struct snapshot *snapshot;
    size_t field;
    uint64_t done; /* Samples. */
    struct block_reader reader;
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
    const struct field *field = &build->snapshot->schema->fields[build->field];
    struct cast cast = {field->dtype, dtype_is_float(field->dtype) ? DTYPE_F64 : field->dtype};
    uint64_t bytes = 0, size = dtype_size(field->dtype);
    tensor_bytes(field->dtype, snapshot_shape(build->snapshot, build->field, sample), field->rank,
                 &bytes);
    /* The steps do not follow the pieces, so that a sum does not depend on how it was stored. */
    for (uint64_t done = 0; done < bytes;) {
        double values[STEP];
        uint64_t count = 0;
        while (count < STEP && done < bytes) {
            struct extent extent = column_extent(&build->snapshot->columns[build->field], sample,
                                                 done, (STEP - count) * size);
            const uint8_t *in;
            TRY(block_reader_get(&build->reader, &extent, &in, err));
            gather_portable(&(struct gather){cast, (uint8_t *)values + count * dtype_size(cast.to),
                                             &in, 1, extent.length / size, 0});
            done += extent.length;
            count += extent.length / size;
        }
        *sum += sum_of(field->dtype, values, count);
        TRY(task_advance(build->done, build->snapshot->samples, err));
    }
    return CODE_OK;
}

static int build_table(void *context, struct error *err) {
    struct build *build = context;
    const struct snapshot *snapshot = build->snapshot;
    TRY(table_create(build->table, build->snapshot->origin.tables,
                     snapshot->samples * sizeof(double), err));
    uint32_t *order;
    TRY(storage_order_samples(snapshot, &order, err));
    block_reader_open(&build->reader, build->snapshot->origin.blocks, false);
    int code = CODE_OK;
    for (; code == CODE_OK && build->done < snapshot->samples; build->done++) {
        uint64_t sample = order ? order[build->done] : build->done;
        code = add_sample(build, sample, (double *)build->table->data + sample, err);
        snapshot_blame(snapshot, sample, code, err);
    }
    block_reader_close(&build->reader);
    free(order);
    return code;
}

int sums_open(struct table *table, const struct snapshot *snapshot, ProtobufCBinaryData name,
              struct error *err) {
    struct build build = {.table = table, .snapshot = snapshot};
    TRY(schema_find(snapshot->schema, name.data, name.len, &build.field, err));
    if (snapshot->schema->fields[build.field].encoding)
        return FAIL(err, CODE_INVALID,
                    "field %s is encoded, so it is too inexact for a mask; copy the dataset with "
                    "that field decoded",
                    quote_bytes(name.data, name.len).text);
    if (snapshot->columns[build.field].is_drawn)
        return FAIL(err, CODE_INVALID,
                    "field %s is drawn by odds, so it cannot be the mask; use one of the left side",
                    quote_bytes(name.data, name.len).text);
    if (snapshot->uniform)
        return FAIL(err, CODE_INVALID, "no field of a mock is a mask; use its global token count");
    return table_obtain(table, snapshot->origin.tables,
                        snapshot_recipe(snapshot, "sums", name.data, name.len), "adding up a mask",
                        build_table, &build, err);
}
