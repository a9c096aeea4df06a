/* Members are merged as text, since parsing would change the spelling or the value of numbers. */
#include "daemon/select/join_meta.h"

#include "daemon/dataset/reader.h"
#include "daemon/snapshot/metas.h"
#include "proto/frame.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

struct member {
    struct key name; /* First, for key_order(). */
    struct key text;
    size_t side;
};

static size_t skip_spaces(struct key text, size_t at) {
    while (at < text.size && isspace(text.bytes[at]))
        at++;
    return at;
}

/* From its opening quote to its closing one. */
static size_t skip_string(struct key text, size_t at) {
    for (at++; at < text.size && text.bytes[at] != '"'; at++)
        at += text.bytes[at] == '\\';
    return min_u64(at, text.size);
}

/* Gives CODE_INVALID, with no message, if the text is no object. */
static int list_members(struct key text, size_t side, struct buffer *members, struct error *err) {
    size_t at = skip_spaces(text, 0);
    if (at == text.size || text.bytes[at] != '{')
        return CODE_INVALID;
    while ((at = skip_spaces(text, at + 1)) < text.size && text.bytes[at] == '"') {
        size_t start = at, depth = 0;
        struct key name = {text.bytes + start + 1, skip_string(text, start) - start - 1};
        for (; at < text.size && (depth || !strchr(",}", text.bytes[at])); at++) {
            depth += text.bytes[at] == '{' || text.bytes[at] == '[';
            depth -= text.bytes[at] == '}' || text.bytes[at] == ']';
            at = text.bytes[at] == '"' ? skip_string(text, at) : at;
        }
        if (at >= text.size)
            return CODE_INVALID;
        struct member member = {name, {text.bytes + start, at - start}, side};
        if (!buffer_append(members, &member, sizeof member))
            return FAIL_MEMORY(err);
    }
    return CODE_OK;
}

static int by_name_then_side(const void *first, const void *second) {
    const struct member *a = first, *b = second;
    int order = key_order(a, b);
    return order ? order : (a->side > b->side) - (a->side < b->side);
}

static bool append(struct buffer *out, struct key text) {
    return !text.size || buffer_append(out, text.bytes, text.size);
}

static int merge(struct key left, struct key right, struct buffer *out, struct error *err) {
    struct buffer list = {0};
    int code = left.size && right.size ? list_members(left, LEFT, &list, err) : CODE_INVALID;
    if (code == CODE_OK)
        code = list_members(right, RIGHT, &list, err);
    struct member *members = list.data;
    size_t count = code == CODE_OK ? BUFFER_COUNT(list, struct member) : 0;
    bool kept = count || append(out, left.size ? left : right);
    if (count)
        qsort(members, count, sizeof *members, by_name_then_side);
    for (size_t i = 0; kept && i < count; i++)
        if (i == 0 || key_order(&members[i - 1], &members[i]) != 0)
            kept = buffer_append(out, i ? "," : "{", 1) && append(out, members[i].text);
    kept = kept && (!count || buffer_append(out, "}", 1));
    buffer_free(&list);
    return kept && code != CODE_NO_MEMORY ? CODE_OK : FAIL_MEMORY(err);
}

int join_scan_metas(const struct snapshot *snapshot, sample_visitor *visit, void *context,
                    struct error *err) {
    const struct join *join = snapshot->origin.context;
    struct metas metas[2] = {0};
    struct buffer merged = {0};
    int code = CODE_OK;
    for (size_t side = 0; code == CODE_OK && side < join->composite.count; side++)
        code = metas_open(&metas[side], join->parts[side].snapshot, err);
    for (uint64_t i = 0; code == CODE_OK && i < snapshot->samples + snapshot->variant_count; i++) {
        uint64_t right = join_side_sample(join, RIGHT, i);
        Record__Sample record = RECORD__SAMPLE__INIT;
        merged.size = 0;
        code = merge(metas_text(&metas[LEFT], join_side_sample(join, LEFT, i)),
                     right == NO_SAMPLE ? (struct key){0} : metas_text(&metas[RIGHT], right),
                     &merged, err);
        record.meta = wire_bytes(merged.data, merged.size);
        if (code == CODE_OK)
            code = visit((struct key){0}, &record, context, err);
    }
    table_close(&metas[LEFT].table);
    table_close(&metas[RIGHT].table);
    buffer_free(&merged);
    return code;
}

static int find_record(const struct part *part, uint64_t sample, Record__Sample **record,
                       struct error *err) {
    return reader_find(part->dataset, part->snapshot->schema->key_kind,
                       SNAPSHOT_KEY(part->snapshot, sample), part->snapshot->version->number,
                       record, err);
}

/* NOLINTNEXTLINE(misc-no-recursion): MAX_JOIN_DEPTH bounds it. */
int join_read_meta(const struct join *join, uint64_t sample, struct buffer *meta,
                   struct error *err) {
    struct buffer texts[2] = {0};
    int code = CODE_OK;
    for (size_t side = 0; code == CODE_OK && side < join->composite.count; side++) {
        const struct part *part = &join->parts[side];
        uint64_t own = join_side_sample(join, side, sample);
        Record__Sample *record = NULL;
        if (own != NO_SAMPLE)
            code = part->composite
                       ? join_read_meta(join_of(part->composite), own, &texts[side], err)
                       : find_record(part, own, &record, err);
        if (record && !append(&texts[side], (struct key){record->meta.data, record->meta.len}))
            code = FAIL_MEMORY(err);
        record_free(record);
    }
    if (code == CODE_OK)
        code = merge((struct key){texts[LEFT].data, texts[LEFT].size},
                     (struct key){texts[RIGHT].data, texts[RIGHT].size}, meta, err);
    buffer_free(&texts[LEFT]);
    buffer_free(&texts[RIGHT]);
    return code;
}

int join_read_losses(const struct join *join, size_t field, uint64_t sample, double losses[2],
                     struct error *err) {
    const struct part *part;
    losses[0] = losses[1] = 0;
    do {
        part = &join->parts[join->fields[field].side];
        sample = join_side_sample(join, join->fields[field].side, sample);
        field = join->fields[field].field;
        if (sample == NO_SAMPLE)
            return CODE_OK;
    } while ((join = join_of(part->composite)));
    Record__Sample *record;
    TRY(find_record(part, sample, &record, err));
    if (record->n_losses)
        memcpy(losses, record->losses + part->snapshot->schema->fields[field].first_loss,
               2 * sizeof *losses);
    record_free(record);
    return CODE_OK;
}
