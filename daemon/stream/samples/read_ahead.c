/* Holds the cached blocks of the coming batches of samples or packs. A cached block is one field of
 * a block of small samples, or of a read of remote ones (plan/reads.h), or one stored piece of a
 * larger sample's field. */
#include "daemon/dataset/versions.h"
#include "daemon/stream/samples/samples.h"
#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

#define WHOLE_BLOCK UINT32_MAX
#define LARGEST_IN_BLOCK (256 * KIB)
#define MOST_BYTES_AHEAD (128 * MIB)        /* For each rank, where samples share no blocks. */
#define MOST_REMOTE_BYTES_AHEAD (512 * MIB) /* Enough for dozens of requests at once. */
#define MOST_STEPS_AHEAD 4096
/* Each fill books this much more at most, so that the first batch does not wait for the rest. */
#define STEPS_AT_ONCE 2
#define ENTRIES_AT_ONCE 1024
#define ENTRY_BYTES (sizeof(struct cached_block *) + sizeof(uint32_t))

/* One batch. It has an entry for each field of each member, which may take several cached blocks.
 */
struct held_batch {
    struct held_batch *next;
    uint64_t epoch, step;
    struct members members;
    uint64_t entries, held;
    _Atomic bool ready;
    struct buffer blocks;
    uint32_t starts[];
};

static uint64_t size_in_block(const struct samples *samples, size_t field, uint64_t sample) {
    uint64_t size = samples_stored_size(samples, field, sample);
    return size <= samples->ahead.largest_in_block ? size : 0;
}

/* The eligible samples [first, end) that one cached block has. Together they are its number. */
struct neighbours {
    uint32_t first, end;
};

static uint64_t number_of(struct neighbours neighbours) {
    return (uint64_t)neighbours.end << 32 | neighbours.first;
}

/* A cached block ends in a table of where each of its samples starts. */
static uint64_t block_room(uint64_t bytes, uint64_t count) {
    return block_load_room(bytes + count * sizeof(uint64_t), BLOCK_LOAD_ANY_SKEW);
}

static uint8_t *start_entry(const struct cached_block *block, uint8_t *frame, uint64_t eligible) {
    return frame + block->room - (eligible - (uint32_t)block->number + 1) * sizeof(uint64_t);
}

static int load(const void *context, size_t index, const struct cached_block *block,
                struct block_load *load, struct error *err) {
    const struct samples *samples = context;
    size_t field = samples->fields[index].collation.field;
    const struct column *column = &samples->snapshot->columns[field];
    if (block->piece != WHOLE_BLOCK) {
        uint64_t sample = samples->fields[index].collation.is_drawn
                              ? block->number
                              : samples_id(samples, (uint32_t)block->number);
        const struct piece *piece;
        column_pieces(column, sample, &piece);
        piece += block->piece;
        TRY(block_load_add(load, column, sample, piece->start, piece->extent.length, err));
        return block_load_finish(load, samples->snapshot, err);
    }
    uint32_t first = (uint32_t)block->number, end = (uint32_t)(block->number >> 32);
    for (uint32_t i = first; i < end; i++) {
        uint64_t sample = samples_id(samples, i);
        TRY(block_load_add(load, column, sample, 0, size_in_block(samples, field, sample), err));
    }
    return block_load_finish(load, samples->snapshot, err);
}

static void list_starts(const void *context, size_t index, const struct cached_block *block) {
    const struct samples *samples = context;
    uint32_t first = (uint32_t)block->number, end = (uint32_t)(block->number >> 32);
    uint64_t start = 0;
    for (uint32_t i = first; block->piece == WHOLE_BLOCK && i < end; i++) {
        memcpy(start_entry(block, block->frame, i), &start, sizeof start);
        start +=
            size_in_block(samples, samples->fields[index].collation.field, samples_id(samples, i));
    }
}

void held_batch_point(const struct held_batch *batch, const struct samples *samples,
                      uint32_t member, size_t index, struct field_reader *reader) {
    const uint32_t *start = &batch->starts[member * samples->picks.count + index];
    struct cached_block *const *blocks = (struct cached_block *const *)batch->blocks.data + *start;
    if (start[0] == start[1] || blocks[0]->piece != WHOLE_BLOCK) {
        reader->pieces = blocks;
        return;
    }
    uint64_t offset;
    memcpy(&offset, start_entry(*blocks, blocks[0]->frame, member_number(&batch->members, member)),
           sizeof offset);
    reader->whole = blocks[0]->bytes + offset;
}

/* Blocks are shared by a window's batches, so the whole next window is read while they are served.
 * Other samples are read just some way ahead. */
static uint64_t steps_ahead(const struct samples *samples, uint64_t window_bytes) {
    const struct sequence *sequence = cached_plan_sequence(samples->cached_plan);
    uint64_t steps = samples->source.steps, batch = divide_up(samples->count, steps);
    uint64_t window = max_u64(window_bytes / samples->widest_bytes, 1);
    const struct reading *reading = &samples->fetching.reading;
    /* A batch's blocks are let go once the newest batch is one short of this far. */
    if (reading->blocks && sequence->shuffle)
        return (reading->reach + 1) * samples->per_rank + 1;
    if (sequence->shuffle && sequence->block > 1)
        return min_u64(divide_up(window, max_u64(samples->count / steps, 1)), steps) + 1;
    uint64_t most =
        samples->snapshot->origin.blocks->read_bytes ? MOST_REMOTE_BYTES_AHEAD : MOST_BYTES_AHEAD;
    most = most / samples->widest_bytes * samples->data_size;
    return min_u64(max_u64(min_u64(window, most) / batch, 1), min_u64(steps, MOST_STEPS_AHEAD)) + 1;
}

/* From the reads of the first epoch. A smaller window needs less in proportion, and gets a margin
 * because its reads are not known. */
static struct window_need remote_need_of(const void *context, size_t index, uint64_t window_bytes) {
    const struct samples *samples = context;
    const struct served *served = &samples->fields[index];
    const struct window_spec *spec = &samples->source.spec;
    uint64_t steps = samples->ahead.steps;
    uint64_t entries = divide_up(steps * samples->count, spec->steps * samples->data_size);
    double bytes = (double)served->cache_cost / samples->count * (double)samples->ahead.most_held +
                   (double)(entries * ENTRY_BYTES + steps * sizeof(struct held_batch));
    double shuffled =
        (double)min_u64(samples->ahead.window_bytes, samples->widest_bytes * samples->count);
    double share =
        window_bytes < samples->ahead.window_bytes ? 1.5 * (double)window_bytes / shuffled : 1;
    uint64_t lane_bytes = (uint64_t)(share < 1 ? bytes * share : bytes);
    return (struct window_need){
        .field = served->collation.field,
        .lane_bytes = lane_bytes,
        .most_bytes = lane_bytes * spec->all_lanes,
        .all_bytes = served->cache_cost,
        .stored_bytes = served->stored_bytes,
    };
}

static struct window_need need_of(const void *context, size_t index, uint64_t window_bytes) {
    const struct samples *samples = context;
    const struct served *served = &samples->fields[index];
    uint64_t block = samples->ahead.block, blocks = divide_up(samples->count, block);
    uint64_t cost = served->cache_cost / blocks + 1;
    /* A rank's samples within reach. In a shuffle, each may lie in a block of its own. */
    uint64_t steps = steps_ahead(samples, window_bytes), ranks = samples->data_size;
    uint64_t reached = divide_up(steps * samples->count, samples->source.steps * ranks);
    uint64_t pins = reached * ENTRY_BYTES + steps * sizeof(struct held_batch);
    uint64_t all_ranks = (divide_up(reached * ranks, block) + 1) * cost;
    bool shared = block > 1, spread = shared && cached_plan_sequence(samples->cached_plan)->shuffle;
    return (struct window_need){
        .field = served->collation.field,
        .lane_bytes =
            (shared ? min_u64(reached * cost, all_ranks) : reached * cost) * (1 + spread) + pins,
        .most_bytes = all_ranks * (1 + spread) + pins * ranks,
        .all_bytes = served->cache_cost,
        .stored_bytes = served->stored_bytes,
    };
}

static void drop_oldest(struct samples *samples) {
    struct lookahead *ahead = &samples->ahead;
    struct held_batch *batch = ahead->oldest;
    cache_client_release(samples->source.cache_client, batch->blocks.data,
                         BUFFER_COUNT(batch->blocks, struct cached_block *));
    ahead->oldest = batch->next;
    ahead->current = ahead->current == batch ? batch->next : ahead->current;
    buffer_free(&batch->blocks);
    free(batch);
}

static void forget(void *context) {
    struct samples *samples = context;
    while (samples->ahead.oldest)
        drop_oldest(samples);
}

/* From the version's totals, as if all samples had the average size. */
static uint64_t estimate_blocks(const struct samples *samples, uint64_t stored_bytes) {
    uint64_t size = divide_up(stored_bytes, samples->snapshot->samples),
             block = samples->ahead.block;
    uint64_t count = samples->count, pieces = divide_up(size, CHUNK_BYTES) + (size > CHUNK_PAGE);
    if (samples->fetching.blocks.count)
        block = divide_up(count, samples->fetching.blocks.count);
    if (block == 1)
        return count * (size + pieces * (cached_block_cost(1) + CHUNK_PAGE) + cached_block_cost(1));
    return count / block * cached_block_cost(block_room(size * block, block)) +
           cached_block_cost(block_room(size * (count % block), count % block));
}

static int plan_first_reads(struct samples *samples, struct error *err) {
    struct lookahead *ahead = &samples->ahead;
    struct reading *reading = &samples->fetching.reading;
    uint64_t lead = divide_up(ahead->steps, samples->per_rank);
    reading->reach = min_u64(reading->reach, lead);
    ahead->largest_in_block = UINT64_MAX;
    TRY(samples_plan_reads(samples, 0, err));
    ahead->most_held = reads_most_held(&samples->fetching.epochs[0].reads, reading->steps, lead);
    return CODE_OK;
}

int samples_set_window_spec(struct samples *samples, uint64_t window_bytes, struct error *err) {
    const Record__Version *version = samples->snapshot->version;
    struct lookahead *ahead = &samples->ahead;
    struct reading *reading = &samples->fetching.reading;
    if (samples->fetching.blocks.count)
        *reading = samples_reading(samples);
    ahead->block = cached_plan_sequence(samples->cached_plan)->block;
    ahead->largest_in_block = LARGEST_IN_BLOCK;
    ahead->window_bytes = window_bytes;
    ahead->steps = steps_ahead(samples, window_bytes);
    if (reading->blocks)
        TRY(plan_first_reads(samples, err));
    /* Ranks that share a lane share its memory. */
    uint64_t shares = min_u64(samples->data_size, reading->blocks ? reading->lanes : UINT64_MAX);
    for (size_t i = 0; i < samples->picks.count; i++) {
        struct served *served = &samples->fields[i];
        served->stored_bytes = version_field_bytes(version, served->collation.field);
        served->cache_cost = estimate_blocks(samples, served->stored_bytes);
    }
    struct {
        struct hash ids;
        uint64_t block, largest, drawn;
    } cut = {samples->ids_hash, ahead->block, ahead->largest_in_block, 0};
    /* A field that follows the draw only as a member of a combination has other numbers. */
    for (size_t i = 0; i < samples->picks.count; i++) {
        const struct collation *collation = &samples->fields[i].collation;
        if (collation->is_drawn != samples->snapshot->columns[collation->field].is_drawn)
            cut.drawn += hash_checksum(&collation->field, sizeof collation->field, 0);
    }
    struct {
        struct hash cached_plan;
        uint64_t ranks, steps;
    } order = {cached_plan_recipe(samples->cached_plan), samples->data_size, samples->source.steps};
    samples->source.spec = (struct window_spec){
        .blocks = samples->snapshot->origin.blocks,
        .segments = version->next_segment,
        .partition = snapshot_recipe(samples->snapshot, "pieces", &cut, sizeof cut),
        .order = hash_bytes(&order, sizeof order),
        .lanes = (uint64_t)1 << (samples->data_rank * shares / samples->data_size) % 64,
        .all_lanes = (unsigned)min_u64(shares, 64),
        .steps = samples->source.steps,
        .reach = ahead->steps,
        .window_bytes = window_bytes,
        .data_size = samples->data_size,
        .field_count = samples->picks.count,
        .context = samples,
        .demand = reading->blocks ? remote_need_of : need_of,
        .load = load,
        .finish_load = list_starts,
        .forget = forget,
    };
    return CODE_OK;
}

void samples_look_from(struct samples *samples, uint64_t epoch, uint64_t step) {
    struct lookahead *ahead = &samples->ahead;
    ahead->epoch = epoch;
    for (unsigned i = 0; i < samples->source.parts; i++)
        ahead->part_steps[i] = step;
}

static bool hold(struct samples *samples, struct held_batch *batch, struct block_request request,
                 enum need need) {
    struct cached_block *block;
    return buffer_reserve(&batch->blocks, sizeof(struct cached_block *)) &&
           cache_client_hold(samples->source.cache_client, &request, 1, need, &block) &&
           buffer_append(&batch->blocks, &block, sizeof(struct cached_block *));
}

/* False if the sample is read alone. */
static bool find_neighbours(const struct samples *samples, const struct held_batch *batch,
                            uint32_t eligible, struct neighbours *out) {
    const struct fetching *fetching = &samples->fetching;
    uint32_t block = samples->ahead.block;
    if (block > 1) {
        out->first = eligible - eligible % block;
        out->end = (uint32_t)min_u64((uint64_t)out->first + block, samples->count);
        return true;
    }
    const struct read *read =
        reads_find(&fetching->epochs[batch->epoch % 2].reads, &fetching->blocks, eligible,
                   batch->step / samples->per_rank);
    if (read)
        *out = (struct neighbours){read->first, read->end};
    return read != NULL;
}

static bool hold_block(struct samples *samples, struct held_batch *batch,
                       struct neighbours neighbours, size_t index, enum need need) {
    uint32_t first = neighbours.first, end = neighbours.end;
    struct block_request request = {(uint32_t)index, WHOLE_BLOCK, number_of(neighbours), 0};
    if (hold(samples, batch, request, need == NEED_LATER ? need : NEED_AT_ANY_COST))
        return true;
    uint64_t bytes = 0;
    for (uint32_t i = first; i < end; i++)
        bytes +=
            size_in_block(samples, samples->fields[index].collation.field, samples_id(samples, i));
    request.room = block_room(bytes, end - first);
    return hold(samples, batch, request, need);
}

/* A small sample whose block finds no room in time is read alone, like a large one. So is a
 * field that is drawn, whose cached blocks have the variant as their number. */
static bool hold_entry(struct samples *samples, struct held_batch *batch, enum need need) {
    size_t index = batch->held % samples->picks.count,
           field = samples->fields[index].collation.field;
    uint32_t eligible =
        member_number(&batch->members, (uint32_t)(batch->held / samples->picks.count));
    const struct collation *collation = &samples->fields[index].collation;
    const struct piece *pieces;
    uint64_t sample = drawn_id(samples, &batch->members, collation, eligible);
    uint64_t count = column_pieces(&samples->snapshot->columns[field], sample, &pieces);
    uint64_t done = BUFFER_COUNT(batch->blocks, struct cached_block *) - batch->starts[batch->held];
    struct neighbours neighbours;
    if (!done && !collation->is_drawn && find_neighbours(samples, batch, eligible, &neighbours) &&
        size_in_block(samples, field, sample)) {
        bool held = hold_block(samples, batch, neighbours, index, need);
        if (held || need == NEED_LATER)
            return held;
    }
    for (; done < count; done++) {
        const struct extent *extent = &pieces[done].extent;
        struct block_request request = {
            (uint32_t)index, (uint32_t)done, collation->is_drawn ? sample : eligible,
            block_load_room(extent->length, extent->offset % CHUNK_PAGE)};
        if (!hold(samples, batch, request, need) &&
            (need == NEED_LATER || !hold(samples, batch, request, NEED_AT_ANY_COST)))
            return false;
    }
    return true;
}

static bool complete(struct samples *samples, struct held_batch *batch, enum need need) {
    while (batch->held < batch->entries && hold_entry(samples, batch, need))
        batch->starts[++batch->held] = (uint32_t)BUFFER_COUNT(batch->blocks, struct cached_block *);
    return batch->held == batch->entries;
}

/* Counted from the start of the epoch that is being filled, and so negative before it. */
static int64_t step_of(const struct samples *samples, const struct held_batch *batch) {
    return (int64_t)((batch->epoch - samples->ahead.epoch) * samples->source.steps + batch->step);
}

static uint64_t slowest_step(const struct samples *samples) {
    uint64_t step = UINT64_MAX;
    for (unsigned i = 0; i < samples->source.parts; i++)
        step = min_u64(step, samples->ahead.part_steps[i]);
    return step;
}

/* The first step that has no held batch. */
static uint64_t frontier(const struct samples *samples) {
    const struct lookahead *ahead = &samples->ahead;
    return ahead->current ? (uint64_t)step_of(samples, ahead->newest) + 1 : slowest_step(samples);
}

static uint64_t horizon(const struct samples *samples) {
    return min_u64(slowest_step(samples) + samples->ahead.steps,
                   samples->source.steps * (samples->next_schedule ? 2 : 1));
}

static bool add_held_batch(struct samples *samples) {
    struct lookahead *ahead = &samples->ahead;
    uint64_t step = frontier(samples), later = step >= samples->source.steps;
    step %= samples->source.steps;
    struct members members =
        samples_members(samples, later ? samples->next_schedule : samples->schedule, step);
    uint64_t entries = (uint64_t)members.count * samples->picks.count;
    struct held_batch *batch = malloc(sizeof *batch + (entries + 1) * sizeof(uint32_t));
    if (!batch)
        return false;
    *batch = (struct held_batch){
        .epoch = ahead->epoch + later, .step = step, .members = members, .entries = entries};
    batch->starts[0] = 0;
    *(ahead->oldest ? &ahead->newest->next : &ahead->oldest) = batch;
    ahead->current = ahead->current ? ahead->current : batch;
    ahead->newest = batch;
    return true;
}

static void hold_ahead(struct samples *samples) {
    struct lookahead *ahead = &samples->ahead;
    uint64_t end = horizon(samples), entries = 0;
    for (unsigned steps = 0; complete(samples, ahead->newest, NEED_LATER); steps++) {
        entries += ahead->newest->entries;
        if (frontier(samples) >= end || (steps >= STEPS_AT_ONCE && entries >= ENTRIES_AT_ONCE) ||
            !add_held_batch(samples))
            return;
    }
}

static struct held_batch *hold_step(struct samples *samples, uint64_t step) {
    struct lookahead *ahead = &samples->ahead;
    while (frontier(samples) <= step)
        if ((ahead->current && !complete(samples, ahead->newest, NEED_NOW)) ||
            !add_held_batch(samples))
            return NULL;
    struct held_batch *batch = ahead->current;
    while (batch && step_of(samples, batch) < (int64_t)step)
        batch = batch->next;
    if (!batch || !complete(samples, batch, NEED_NOW))
        return NULL;
    hold_ahead(samples);
    return batch;
}

int samples_hold(struct samples *samples, unsigned part, uint64_t step,
                 const struct held_batch **out, struct error *err) {
    pthread_mutex_lock(&samples->ahead.lock);
    struct held_batch *batch = hold_step(samples, step);
    pthread_mutex_unlock(&samples->ahead.lock);
    if (!batch)
        return FAIL_MEMORY(err);
    if (!batch->ready)
        TRY(cache_client_await(samples->source.cache_client, part, batch->blocks.data,
                               BUFFER_COUNT(batch->blocks, struct cached_block *), err));
    batch->ready = true;
    *out = batch;
    return CODE_OK;
}

void samples_pass(struct samples *samples, unsigned part, uint64_t step) {
    struct lookahead *ahead = &samples->ahead;
    pthread_mutex_lock(&ahead->lock);
    ahead->part_steps[part] = step + 1;
    while (ahead->current && step_of(samples, ahead->current) < (int64_t)slowest_step(samples))
        ahead->current = ahead->current->next;
    if (ahead->oldest && (!ahead->current || ahead->newest->held < ahead->newest->entries ||
                          frontier(samples) + 1 >= horizon(samples)))
        while (ahead->oldest != ahead->current)
            drop_oldest(samples);
    pthread_mutex_unlock(&ahead->lock);
}
