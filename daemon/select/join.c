#include "daemon/select/join.h"

#include "daemon/dataset/versions.h"
#include "daemon/select/join_checks.h"
#include "daemon/select/join_fields.h"
#include "daemon/select/join_meta.h"
#include "proto/frame.h"

#include <stdlib.h>
#include <string.h>

#define JOIN_LAYOUT 1

/* A map of a side's, and the same from the join's samples on. */
struct map {
    size_t side;
    const uint32_t *theirs;
    uint32_t *ours;
};

/* The table is a struct pairing, each field's rows and bytes, the pairing's arrays, and maps. */
struct build {
    struct join *join;
    struct snapshot *snapshot;
    const struct snapshot *sides[2];
    struct map maps[MAX_FIELDS + 1];
    size_t map_count;
    uint16_t map_of[MAX_FIELDS + 1]; /* For each field, and then for the keys. */
    struct pairing pairing;
    struct pairing_arrays arrays;
    uint64_t *totals;
};

static uint16_t add_map(struct build *build, size_t side, const uint32_t *theirs) {
    size_t index = 0;
    while (index < build->map_count &&
           (build->maps[index].side != side || build->maps[index].theirs != theirs))
        index++;
    build->maps[index] = (struct map){side, theirs, NULL};
    build->map_count = max_u64(build->map_count, index + 1);
    return (uint16_t)index;
}

static void borrow_columns(struct build *build) {
    struct join *join = build->join;
    struct snapshot *snapshot = build->snapshot;
    size_t count = join->schema->field_count;
    for (size_t i = 0; i < count; i++) {
        struct joined_field *field = &join->fields[i];
        const struct part *part = &join->parts[field->side];
        struct column *column = &snapshot->columns[i];
        *column = part->snapshot->columns[field->field];
        column->first_segment += part->first_segment;
        column->is_remote |= !part->composite && part->dataset->remote;
        column->empty_dims = field->side == RIGHT ? field->empty_dims : column->empty_dims;
        build->map_of[i] = add_map(build, field->side, column->map);
    }
    const struct snapshot *left = build->sides[LEFT];
    snapshot->samples = left->samples;
    snapshot->keys = left->keys;
    snapshot->key_starts = left->key_starts;
    snapshot->key_map = left->key_map;
    build->map_of[count] = add_map(build, LEFT, left->key_map);
}

static uint32_t *take(uint8_t *base, size_t *used, uint64_t count) {
    uint32_t *start = base ? (uint32_t *)(base + *used) : NULL;
    *used += count * sizeof *start;
    return start;
}

/* Points the arrays into the table, if there is one yet, and returns its size. */
static size_t lay_out(struct build *build) {
    const struct pairing *pairing = &build->pairing;
    struct pairing_arrays *arrays = &build->arrays;
    uint8_t *base = build->snapshot->table.data;
    uint64_t all = pairing->samples + pairing->variants;
    size_t used = sizeof *pairing;
    build->totals = (uint64_t *)take(base, &used, 4 * build->join->schema->field_count);
    const bool mapped[] = {!pairing->keeps_left, build->sides[RIGHT] != NULL};
    for (size_t side = LEFT; side <= RIGHT; side++)
        arrays->sides[side] = mapped[side] ? take(base, &used, all) : NULL;
    arrays->variant_starts = pairing->variants ? take(base, &used, pairing->samples + 1) : NULL;
    arrays->odds = take(base, &used, pairing->variants);
    for (struct map *map = build->maps; map < build->maps + build->map_count; map++)
        map->ours = !mapped[map->side] ? (uint32_t *)map->theirs
                    : map->theirs      ? take(base, &used, all)
                                       : arrays->sides[map->side];
    return used;
}

static void use_table(struct build *build) {
    struct snapshot *snapshot = build->snapshot;
    size_t count = snapshot->schema->field_count;
    lay_out(build);
    snapshot->samples = build->pairing.samples;
    snapshot->variant_count = build->pairing.variants;
    snapshot->variant_starts = build->arrays.variant_starts;
    snapshot->odds = build->arrays.odds;
    snapshot->key_map = build->maps[build->map_of[count]].ours;
    for (size_t i = 0; i < count; i++) {
        snapshot->columns[i].map = build->maps[build->map_of[i]].ours;
        snapshot->columns[i].is_drawn |=
            build->pairing.draws && build->join->fields[i].side == RIGHT;
    }
    for (size_t side = LEFT; side <= RIGHT; side++)
        build->join->sides[side] = build->arrays.sides[side];
}

static int build_table(void *context, struct error *err) {
    struct build *build = context;
    struct snapshot *snapshot = build->snapshot;
    const Record__Join *record = build->join->record;
    TRY(pairing_walk(record, build->sides, &build->pairing, NULL, err));
    TRY(table_create(&snapshot->table, snapshot->origin.tables, lay_out(build), err));
    memcpy(snapshot->table.data, &build->pairing, sizeof build->pairing);
    use_table(build);
    TRY(pairing_walk(record, build->sides, &build->pairing, &build->arrays, err));
    for (const struct map *map = build->maps; map < build->maps + build->map_count; map++) {
        const uint32_t *side = build->arrays.sides[map->side];
        for (uint64_t i = 0; side && map->theirs && i < snapshot->samples + snapshot->variant_count;
             i++)
            map->ours[i] = side[i] == NO_SAMPLE ? NO_SAMPLE : map->theirs[side[i]];
    }
    for (size_t i = 0, count = snapshot->schema->field_count; i < count; i++)
        snapshot_count_field(snapshot, i, &build->totals[i], &build->totals[count + i]);
    return CODE_OK;
}

static int set_totals(struct snapshot *snapshot, uint64_t *totals, struct error *err) {
    Record__Version version = *snapshot->version;
    version.samples = snapshot->samples;
    version.n_rows = version.n_bytes = snapshot->schema->field_count;
    version.rows = totals;
    version.bytes = totals + version.n_rows;
    Record__Version *counted = frame_copy_message(&version.base);
    if (!counted)
        return FAIL_MEMORY(err);
    frame_free_message(snapshot->version);
    snapshot->version = counted;
    return CODE_OK;
}

static int borrow_totals(const struct build *build, struct error *err) {
    uint64_t totals[2 * MAX_FIELDS];
    for (size_t i = 0, count = build->join->schema->field_count; i < count; i++) {
        const struct joined_field *field = &build->join->fields[i];
        const Record__Version *version = build->sides[field->side]->version;
        totals[i] = field->field < version->n_rows ? version->rows[field->field] : 0;
        totals[count + i] = version_field_bytes(version, field->field);
    }
    return set_totals(build->snapshot, totals, err);
}

static int list_samples(struct join *join, struct error *err) {
    struct snapshot *snapshot = join->composite.snapshot;
    struct build build = {.join = join,
                          .snapshot = snapshot,
                          .sides = {join->parts[LEFT].snapshot, join->parts[RIGHT].snapshot}};
    borrow_columns(&build);
    if (pairing_is_aligned(join->record, build.sides))
        return borrow_totals(&build, err);
    uint64_t layout = hash_checksum(build.map_of, sizeof build.map_of, JOIN_LAYOUT);
    TRY(table_obtain(&snapshot->table, snapshot->origin.tables,
                     snapshot_recipe(snapshot, "pairs", &layout, sizeof layout),
                     "pairing the samples", build_table, &build, err));
    memcpy(&build.pairing, snapshot->table.data, sizeof build.pairing);
    use_table(&build);
    return set_totals(snapshot, build.totals, err);
}

/* Gives the salt of its snapshot. */
static uint64_t describe(struct join *join) {
    uint64_t salt = 0;
    for (size_t side = 0; side < join->composite.count; side++) {
        const struct part *part = &join->parts[side];
        const uint64_t stored[] = {part->snapshot->version->number, part->snapshot->origin.salt};
        salt = hash_checksum(stored, sizeof stored, salt);
        join->depth = (unsigned)max_u64(
            join->depth, 1 + (part->composite ? join_of(part->composite)->depth : 0));
        join->is_scattered |= part->composite && join_of(part->composite)->is_scattered;
        size_t used = strlen(join->name.text);
        snprintf(join->name.text + used, sizeof join->name.text - used, "%s%s", side ? " + " : "",
                 part->snapshot->origin.name);
    }
    for (size_t i = 0; i < join->composite.leaf_count; i++) {
        const struct hash link[] = {
            join->sides_id, hash_load(join->composite.leaves[i].dataset->id, DATASET_ID_BYTES)};
        join->sides_id = hash_bytes(link, sizeof link);
    }
    return salt;
}

static int make(struct composite *composite, struct error *err) {
    struct join *join = (struct join *)composite;
    uint64_t salt = describe(join);
    TRY(join_check_sides(join, err));
    TRY(join_list_fields(join, err));
    Record__Version version = RECORD__VERSION__INIT;
    version.number = join->parts[LEFT].snapshot->version->number;
    version.next_segment = composite->segments;
    version.digest = wire_bytes(&composite->digest, sizeof composite->digest);
    struct snapshot_origin origin = {.name = join->name.text,
                                     .schema = join->schema,
                                     .blocks = &composite->blocks,
                                     .tables = &join->parts[LEFT].dataset->tables,
                                     .scan_records = join_scan_metas,
                                     .context = join,
                                     .salt = salt};
    TRY(snapshot_new(&origin, &version, &composite->snapshot, err));
    TRY(list_samples(join, err));
    TRY(join_note_scattering(join, err));
    join->record = NULL;
    return CODE_OK;
}

static void destroy(struct composite *composite) {
    struct join *join = (struct join *)composite;
    schema_free(join->schema);
    free(join->fields);
}

static struct hash hash_of(ProtobufCBinaryData bytes) {
    return hash_bytes(bytes.len ? bytes.data : (const uint8_t *)"", bytes.len);
}

static void trace_lineage(const Record__Join *record, struct hash lineage[3]) {
    lineage[0] = hash_load(record->left_digest.data, record->left_digest.len);
    lineage[1] = hash_load(record->right_digest.data, record->right_digest.len);
    lineage[2] = hash_of(record->right_name.len ? record->pairs : record->picked);
}

/* Saved states hold it. A remote right side counts with its identity, which is the same on every
 * node, because its layout decides the order. */
struct hash join_digest(const Record__Join *record) {
    struct {
        struct hash lineage[3], fields, location;
        uint32_t missing, has_pairs;
    } inputs = {.missing = record->missing, .has_pairs = record->has_pairs};
    trace_lineage(record, inputs.lineage);
    if (record->right_is_remote)
        inputs.location = hash_of(record->right_id);
    for (size_t i = 0; i < min_u64(record->n_fields, record->n_names); i++) {
        const struct hash names[] = {hash_of(record->fields[i]), hash_of(record->names[i])};
        inputs.fields = hash_add(inputs.fields, hash_bytes(names, sizeof names));
    }
    return hash_bytes(&inputs, sizeof inputs);
}

int join_acquire(struct part parts[2], const Record__Join *record, struct hash alias,
                 struct composite **out, struct error *err) {
    static const struct composite_kind kind = {"joining datasets", make, destroy, true};
    struct join *fresh = calloc(1, sizeof *fresh);
    if (!fresh) {
        part_release(&parts[LEFT]);
        part_release(&parts[RIGHT]);
        return FAIL_MEMORY(err);
    }
    fresh->composite = (struct composite){.kind = &kind,
                                          .parts = memcpy(fresh->parts, parts, sizeof fresh->parts),
                                          .count = parts[RIGHT].snapshot ? 2 : 1,
                                          .digest = join_digest(record),
                                          .alias = alias};
    fresh->record = record;
    trace_lineage(record, fresh->lineage);
    return composite_acquire(&fresh->composite, out, err);
}
