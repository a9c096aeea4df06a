#include "daemon/stream/picks.h"

#include "daemon/stream/request.h"
#include "proto/dtype.h"
#include "proto/frame.h"

#include <stdlib.h>
#include <string.h>

#define ALONE UINT16_MAX

struct picking {
    struct picks *picks;
    const Wire__OpenStream *request;
    uint16_t combination_of[MAX_FIELDS];
    bool named[MAX_FIELDS], added[MAX_FIELDS]; /* By field, and by combination. */
};

static bool is_named(const char *name, ProtobufCBinaryData wanted) {
    return strlen(name) == wanted.len && (!wanted.len || !memcmp(name, wanted.data, wanted.len));
}

static size_t find_combination(const Wire__OpenStream *request, ProtobufCBinaryData name) {
    for (size_t i = 0; i < min_u64(request->n_combine, MAX_FIELDS); i++)
        if (key_compare((struct key){request->combine[i]->name.data, request->combine[i]->name.len},
                        (struct key){name.data, name.len}) == 0)
            return i;
    return ALONE;
}

const Wire__OpenStream__Combination *request_combination(const Wire__OpenStream *request,
                                                         ProtobufCBinaryData name) {
    size_t index = find_combination(request, name);
    return index == ALONE ? NULL : request->combine[index];
}

static int check_combination(struct picking *picking, size_t index, struct error *err) {
    const Wire__OpenStream__Combination *given = picking->request->combine[index];
    const struct schema *schema = picking->picks->schema;
    const struct field *first = NULL;
    struct phrase name = quote_bytes(given->name.data, given->name.len);
    size_t number;
    TRY(text_check_field_name(given->name.data, given->name.len, err));
    if (given->n_fields == 0 || find_combination(picking->request, given->name) != index)
        return FAIL(err, CODE_INVALID, "`combine` needs one list of fields for %s", name.text);
    for (size_t i = 0; i < given->n_fields; i++) {
        TRY(schema_find(schema, given->fields[i].data, given->fields[i].len, &number, err));
        const struct field *field = &schema->fields[number];
        first = first ? first : field;
        if (picking->combination_of[number] != ALONE)
            return FAIL(err, CODE_INVALID,
                        "`combine` names field %s twice; combine it once, and slice the tensor",
                        quote(field->name).text);
        if (field->dtype != first->dtype || field->rank != first->rank || field->rank == MAX_AXES)
            return FAIL(
                err, CODE_INVALID,
                "the fields of %s need one dtype and one shape, of under %d axes, but %s is "
                "%s with %u axes and %s is %s with %u",
                name.text, MAX_AXES, quote(first->name).text, dtype_name(first->dtype), first->rank,
                quote(field->name).text, dtype_name(field->dtype), field->rank);
        picking->combination_of[number] = (uint16_t)index;
    }
    if (schema_find(schema, given->name.data, given->name.len, &number, NULL) == CODE_OK &&
        picking->combination_of[number] != index)
        return FAIL(err, CODE_INVALID, "%s is a field already; give its combination another name",
                    name.text);
    return CODE_OK;
}

static struct pick *add_pick(struct picking *picking, size_t field, ProtobufCBinaryData name) {
    struct pick *pick = &picking->picks->list[picking->picks->count++];
    const Wire__OpenStream *request = picking->request;
    *pick = (struct pick){
        .field = field,
        .cast = request_cast(request, &picking->picks->schema->fields[field], request->dtype)};
    memcpy(pick->name, name.data, name.len);
    return pick;
}

static int add_combination(struct picking *picking, size_t index, struct error *err) {
    const Wire__OpenStream__Combination *given = picking->request->combine[index];
    for (size_t i = 0, field; !picking->added[index] && i < given->n_fields; i++) {
        TRY(schema_find(picking->picks->schema, given->fields[i].data, given->fields[i].len, &field,
                        err));
        struct pick *pick = add_pick(picking, field, given->name);
        pick->place = (uint32_t)i;
        pick->members = (uint32_t)given->n_fields;
    }
    picking->added[index] = true;
    return CODE_OK;
}

static int add_named(struct picking *picking, ProtobufCBinaryData name, struct error *err) {
    size_t combination = find_combination(picking->request, name), field;
    if (combination != ALONE)
        return add_combination(picking, combination, err);
    TRY(schema_find(picking->picks->schema, name.data, name.len, &field, err));
    if (picking->named[field])
        return FAIL(err, CODE_INVALID, "`fields` names %s twice",
                    quote_bytes(name.data, name.len).text);
    picking->named[field] = true;
    if (picking->combination_of[field] != ALONE)
        return add_combination(picking, picking->combination_of[field], err);
    add_pick(picking, field, name);
    return CODE_OK;
}

static int take_dtype(struct picks *picks, const Wire__OpenStream *request,
                      const Wire__OpenStream__FieldOptions *given, struct error *err) {
    struct field_list found;
    TRY(picks_find(picks, given->field, &found, err));
    if (!given->dtype)
        return CODE_OK;
    const struct field *field = &picks->schema->fields[found.fields[0]];
    TRY(request_check_dtype(given->dtype, err));
    if (!dtype_is_float(field->dtype))
        return FAIL(err, CODE_INVALID, "only floating-point fields are cast, and %s is %s",
                    quote(field->name).text, dtype_name(field->dtype));
    for (struct pick *pick = picks->list; pick < picks->list + picks->count; pick++)
        for (size_t i = 0; pick->field == found.fields[0] && i < found.count; i++)
            pick[i].cast = request_cast(request, field, given->dtype);
    return CODE_OK;
}

int picks_init(struct picks *picks, const Wire__OpenStream *request, const struct schema *schema,
               struct error *err) {
    *picks = (struct picks){schema, calloc(schema->field_count + 1, sizeof(struct pick)), 0};
    if (!picks->list)
        return FAIL_MEMORY(err);
    if (max_u64(request->n_combine, request->n_by_field) > MAX_FIELDS ||
        request->n_fields > (size_t)2 * MAX_FIELDS)
        return FAIL(err, CODE_INVALID, "an option names more than %d fields", MAX_FIELDS);
    struct picking picking = {.picks = picks, .request = request};
    memset(picking.combination_of, 0xff, sizeof picking.combination_of);
    for (size_t i = 0; i < request->n_combine; i++)
        TRY(check_combination(&picking, i, err));
    for (size_t i = 0; i < (request->n_fields ? request->n_fields : schema->field_count); i++)
        TRY(add_named(&picking,
                      request->n_fields ? request->fields[i] : wire_text(schema->fields[i].name),
                      err));
    for (size_t i = 0; i < request->n_combine; i++)
        TRY(add_combination(&picking, i, err));
    for (size_t i = 0; i < request->n_by_field; i++)
        TRY(take_dtype(picks, request, request->by_field[i], err));
    return CODE_OK;
}

int picks_find(const struct picks *picks, ProtobufCBinaryData name, struct field_list *found,
               struct error *err) {
    for (const struct pick *pick = picks->list; pick < picks->list + picks->count; pick++) {
        if (!pick->members || (!is_named(pick->name, name) &&
                               !is_named(picks->schema->fields[pick->field].name, name)))
            continue;
        for (found->count = 0; found->count < pick->members; found->count++)
            found->fields[found->count] = (pick - pick->place)[found->count].field;
        return CODE_OK;
    }
    found->count = 1;
    return schema_find(picks->schema, name.data, name.len, found->fields, err);
}

int pick_check_member(const struct pick *pick, const struct snapshot *snapshot, uint64_t sample,
                      struct error *err) {
    const struct field *fields = snapshot->schema->fields;
    size_t first = (pick - pick->place)->field;
    uint32_t rank = fields[first].rank;
    const uint64_t *ours = snapshot_shape(snapshot, pick->field, sample),
                   *theirs = snapshot_shape(snapshot, first, sample);
    if (!rank || memcmp(ours, theirs, rank * sizeof *ours) == 0)
        return CODE_OK;
    return FAIL(
        err, CODE_INVALID,
        "in sample %s, field %s is %s but field %s is %s, so they cannot be combined as %s; "
        "serve them apart",
        snapshot_phrase(snapshot, sample).text, quote(fields[first].name).text,
        phrase_shape(theirs, rank).text, quote(fields[pick->field].name).text,
        phrase_shape(ours, rank).text, quote(pick->name).text);
}
