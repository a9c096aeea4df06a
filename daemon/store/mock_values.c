/* A mock's values come from integer arithmetic, so that they are the same on every machine. */
#include "daemon/store/mock.h"
#include "proto/convert.h"
#include "proto/dtype.h"

#include <string.h>

#define STEP 512 /* Elements, of which a page holds a whole number. */

static uint64_t random_bits(uint64_t *state) {
    uint64_t x = *state += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
    return x ^ (x >> 32);
}

/* The sum of eight 16-bit numbers, brought to a mean of 0 and a variance of 1. */
static float nearly_normal(uint64_t *state) {
    const uint64_t even = 0x0000ffff0000ffff, a = random_bits(state), b = random_bits(state);
    uint64_t sums = (a & even) + (a >> 16 & even) + (b & even) + (b >> 16 & even);
    return (float)((int32_t)(sums + (sums >> 32)) - 4 * 65535) * (1 / 53509.92F);
}

static void make_field(const Wire__Mock__Part *part, uint64_t state, uint8_t *out, uint64_t size) {
    uint32_t dtype = part->field->dtype;
    for (const uint8_t *end = out + size; out < end; out += STEP * dtype_size(dtype)) {
        if (part->values == WIRE__MOCK__VALUES__NORMAL) {
            float values[STEP];
            for (size_t i = 0; i < STEP; i++)
                values[i] = nearly_normal(&state);
            convert((struct cast){DTYPE_F32, dtype}, out, values, STEP);
        } else {
            uint64_t values[STEP];
            for (size_t i = 0; i < STEP; i++)
                values[i] = (random_bits(&state) >> 32) * part->limit >> 32;
            memcpy(out, values, sizeof values);
        }
    }
}

int mock_make_values(struct dataset *dataset, struct error *err) {
    struct mock *mock = dataset->mock;
    if (mock->values.data)
        return CODE_OK;
    /* It is never kept, so its file has no name and ends when the dataset is closed. */
    TRY(table_create(&mock->values, dataset, mock->size, err));
    for (size_t i = 0; i < mock->schema->field_count; i++) {
        const char *name = mock->schema->fields[i].name;
        struct extent start = cycle_extent(mock->cycles[i], 0, 0, 0);
        make_field(mock->message->parts[i], hash_checksum(name, strlen(name), mock->message->seed),
                   (uint8_t *)mock->values.data + extent_file_offset(&start), mock->sizes[i]);
    }
    int code = segments_borrow(&dataset->segments, mock->values.data, err);
    if (code != CODE_OK)
        table_close(&mock->values);
    return code;
}
