#include "daemon/index/totals.h"

#include "proto/frame.h"

void totals_init(struct totals *totals, const struct schema *schema, const Record__Version *from) {
    *totals = (struct totals){.schema = schema, .version = *from};
    totals->digest = hash_load(from->digest.data, from->digest.len);
    for (size_t i = 0; i < schema->field_count && i < from->n_rows && i < from->n_bytes; i++) {
        totals->rows[i] = from->rows[i];
        totals->bytes[i] = from->bytes[i];
    }
    for (size_t i = 0; from->samples && i < schema->loss_count && i < from->n_losses; i++)
        totals->losses[i] = from->losses[i];
    totals->version.n_losses = schema->loss_count;
    totals->version.losses = totals->losses;
    totals->version.digest = wire_bytes(&totals->digest, sizeof totals->digest);
    totals->version.n_rows = totals->version.n_bytes = schema->field_count;
    totals->version.rows = totals->rows;
    totals->version.bytes = totals->bytes;
}

void totals_count(struct totals *totals, const Record__Sample *record, uint64_t times) {
    struct hash hash = hash_load(record->hash.data, record->hash.len);
    totals->digest = (times <= INT64_MAX ? hash_add : hash_subtract)(totals->digest, hash);
    totals->version.samples += times;
    for (size_t i = 0; i < record->n_losses; i++)
        totals->losses[i] += times <= INT64_MAX ? record->losses[i] : -record->losses[i];
    for (size_t i = 0; i < totals->schema->field_count; i++) {
        totals->rows[i] += times * field_rows(&totals->schema->fields[i], record->dims);
        totals->bytes[i] += times * field_bytes(&totals->schema->fields[i], record->dims);
    }
}
