#include "daemon/select/join_fields.h"

#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

static bool has_name(const struct schema *schema, const char *name, size_t *field) {
    return schema_find(schema, name, strlen(name), field, NULL) == CODE_OK;
}

bool join_shares_field(const struct join *join, size_t right, size_t *left) {
    const struct snapshot *ours = join->parts[LEFT].snapshot, *theirs = join->parts[RIGHT].snapshot;
    const struct field *field = &theirs->schema->fields[right];
    return !dtype_is_float(field->dtype) && has_name(ours->schema, field->name, left) &&
           !dtype_is_float(ours->schema->fields[*left].dtype) && !ours->columns[*left].is_drawn &&
           !theirs->columns[right].is_drawn;
}

static int pick_right(const struct join *join, size_t index, struct joined_field *picked,
                      struct error *err) {
    const Record__Join *record = join->record;
    const struct schema *schema = join->parts[RIGHT].snapshot->schema;
    *picked = (struct joined_field){.side = RIGHT, .field = index};
    if (!record->n_fields) {
        memcpy(picked->name, schema->fields[index].name, sizeof picked->name);
        return CODE_OK;
    }
    ProtobufCBinaryData field = record->fields[index], name = record->names[index];
    TRY(schema_find(schema, field.data, field.len, &picked->field, err));
    TRY(text_check_field_name(name.data, name.len, err));
    memcpy(picked->name, name.data, name.len);
    return CODE_OK;
}

/* `picked` are the right side's. */
static int check_names(const struct join *join, const struct joined_field *picked, size_t count,
                       struct error *err) {
    const struct schema *left = join->parts[LEFT].snapshot->schema;
    const struct schema *right = join->parts[RIGHT].snapshot->schema;
    struct phrase clashes = {""}, cure = {""};
    for (const struct joined_field *each = picked; each < picked + count; each++) {
        char name[MAX_FIELD_NAME + 1], item[2 * sizeof(struct phrase) + 2];
        size_t unused;
        memcpy(name, each->name, sizeof name);
        if (has_name(left, name, &unused)) {
            phrase_list_add(&clashes, quote(name).text);
            for (unsigned n = 2; has_name(left, name, &unused) || has_name(right, name, &unused);
                 n++)
                snprintf(name, sizeof name, "%.200s_%u", each->name, n);
        }
        snprintf(item, sizeof item, "%s: %s", quote(right->fields[each->field].name).text,
                 quote(name).text);
        phrase_list_add(&cure, item);
    }
    if (*clashes.text)
        return FAIL(err, CODE_INVALID,
                    "both sides of the join have %s; rename the right side's, as with fields={%s}",
                    clashes.text, cure.text);
    return CODE_OK;
}

/* No rows, in the shape of the first sample's. */
static int shape_empty(const struct join *join, struct joined_field *picked, struct error *err) {
    const struct snapshot *right = join->parts[RIGHT].snapshot;
    const struct field *field = &right->schema->fields[picked->field];
    if (!field->rank && join->record->missing == MISSING_EMPTY)
        return FAIL(err, CODE_INVALID,
                    "field %s is a scalar, which cannot be empty; leave it out with `fields`, or "
                    "pass missing=\"drop\"",
                    quote(field->name).text);
    for (size_t axis = 1; axis < field->rank; axis++)
        picked->empty_dims[axis] = field->encoding  ? field->encoding->row_dims[axis - 1]
                                   : right->samples ? snapshot_shape(right, picked->field, 0)[axis]
                                                    : 0;
    return CODE_OK;
}

static int add_right(struct join *join, size_t offered, size_t *count, struct error *err) {
    const struct schema *right = join->parts[RIGHT].snapshot->schema;
    size_t first = *count, unused;
    for (size_t i = 0; i < offered; i++) {
        struct joined_field *picked = &join->fields[*count];
        TRY(pick_right(join, i, picked, err));
        if (!join->record->has_pairs && join_shares_field(join, picked->field, &unused) &&
            strcmp(picked->name, right->fields[picked->field].name) == 0)
            continue;
        TRY(shape_empty(join, picked, err));
        ++*count;
    }
    if (*count > MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "the join would have %zu fields; the limit is %d", *count,
                    MAX_FIELDS);
    return check_names(join, join->fields + first, *count - first, err);
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const struct joined_field *)a)->name, ((const struct joined_field *)b)->name);
}

int join_list_fields(struct join *join, struct error *err) {
    const struct schema *left = join->parts[LEFT].snapshot->schema;
    const struct snapshot *right = join->parts[RIGHT].snapshot;
    size_t count = 0, offered = join->record->n_fields;
    offered = right && !offered ? right->schema->field_count : offered;
    if (!(join->fields = calloc(left->field_count + offered + 1, sizeof *join->fields)))
        return FAIL_MEMORY(err);
    for (; count < left->field_count; count++) {
        join->fields[count] = (struct joined_field){.side = LEFT, .field = count};
        memcpy(join->fields[count].name, left->fields[count].name, sizeof join->fields->name);
    }
    if (right)
        TRY(add_right(join, offered, &count, err));
    qsort(join->fields, count, sizeof *join->fields, by_name);
    if (!(join->schema = schema_new(left->key_kind, count)))
        return FAIL_MEMORY(err);
    for (const struct joined_field *each = join->fields; each < join->fields + count; each++) {
        const struct field *field = &join->parts[each->side].snapshot->schema->fields[each->field];
        if (each > join->fields && by_name(each - 1, each) == 0)
            return FAIL(err, CODE_INVALID, "`fields` gives the name %s twice",
                        quote(each->name).text);
        TRY(schema_add(join->schema, each->name, strlen(each->name), field->dtype, field->rank,
                       err));
        TRY(schema_share_encoding(join->schema, field->encoding, err));
    }
    return CODE_OK;
}
