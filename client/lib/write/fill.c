/* A fill goes round its list of open keys, asking the daemon about a page at a time. A key leaves
 * the list only when the daemon says that it is stored or left out, whoever was given it. So
 * whatever becomes of another process, or of the daemon, the next round finds what is still
 * missing. */
#include "client/lib/dataset/keyset.h"
#include "client/lib/dataset/omissions.h"
#include "client/lib/write/writer.h"
#include "proto/bounds.h"
#include "proto/clock.h"

#include <stdlib.h>
#include <string.h>

#define DEFAULT_PATIENCE_MS 600000
#define FIRST_PAGE 16
#define REMOVALS_PER_PUT 8192
#define NOTES_AT_ONCE 256

struct latentd_fill {
    latentd_writer *writer;
    struct keyset set;
    struct hash *stamps; /* For each entry of the set; all zeros for none. */
    uint64_t patience_ms;
    bool skips_unwanted, skips_failed;
    uint8_t *missing, *omitted; /* By place, like the next. */
    size_t *entry_at, places;   /* Counted from 1, and 0 where a key is listed again. */
    latentd_fill_info info;

    /* Entries of the set. The round has kept the first `kept`, and goes on from `cursor`. */
    size_t *open, kept, cursor, end;
    uint64_t rounds, leases;
    uint64_t last_change; /* When a key was last stored or given to us. */
    bool unflushed;

    /* The last grant, of which the caller has had the first `given`. */
    struct buffer granted;
    size_t given;
    size_t next_size; /* Of the grant that the next write asks for; 0 for none. */
    struct buffer page_keys, page_stamps;
};

/* Asks about `count` entries from the cursor on. The reply may cover fewer. */
static int ask(latentd_fill *fill, Wire__Lease *request, size_t count, Wire__Reply **reply,
               struct error *err) {
    fill->page_keys.size = fill->page_stamps.size = 0;
    count = min_u64(min_u64(count, MAX_KEYS_PER_LEASE), fill->end - fill->cursor);
    for (size_t i = 0; i < count; i++) {
        size_t entry = fill->open[fill->cursor + i];
        struct key key = fill->set.entries[entry].key;
        if (!buffer_append(&fill->page_keys, key.bytes,
                           key.size + (fill->set.kind == KEY_STRING)) ||
            !buffer_append(&fill->page_stamps, &fill->stamps[entry], HASH_BYTES))
            return FAIL_MEMORY(err);
    }
    request->skips_unwanted = fill->skips_unwanted;
    request->skips_failed = fill->skips_failed;
    request->key_kind = fill->set.kind;
    request->keys = wire_bytes(fill->page_keys.data, fill->page_keys.size);
    request->stamps = wire_bytes(fill->page_stamps.data, fill->page_stamps.size);
    TRY(writer_lease(fill->writer, request, reply, err));
    if ((*reply)->leased->states.len > 0 && (*reply)->leased->states.len <= count)
        return CODE_OK;
    frame_free_message(*reply);
    return FAIL(err, CODE_PROTOCOL, "the daemon's answer does not fit the keys");
}

static size_t granted_count(const latentd_fill *fill) {
    return BUFFER_COUNT(fill->granted, size_t);
}

/* Moves on through the round until it ends or has granted `most` keys. With 0, it only looks. */
static int advance(latentd_fill *fill, Wire__Lease request, size_t most, struct error *err) {
    const uint32_t kept_before = request.keep;
    fill->granted.size = fill->given = 0;
    if (!buffer_reserve(&fill->granted, most * sizeof(size_t)))
        return FAIL_MEMORY(err);
    for (size_t page = most ? FIRST_PAGE + 2 * most : MAX_KEYS_PER_LEASE;
         fill->cursor < fill->end && (!most || granted_count(fill) < most);
         page = min_u64(2 * page, MAX_KEYS_PER_LEASE)) {
        Wire__Reply *reply;
        request.wanted = (uint32_t)(most - granted_count(fill));
        request.keep = kept_before + (uint32_t)granted_count(fill);
        TRY(ask(fill, &request, page, &reply, err));
        for (size_t i = 0; i < reply->leased->states.len; i++) {
            uint8_t state = reply->leased->states.data[i];
            size_t entry = fill->open[fill->cursor++];
            uint8_t *omitted = &fill->omitted[fill->set.entries[entry].place];
            fill->info.omitted_count -= *omitted;
            fill->info.omitted_count += *omitted = state == WIRE__LEASED__STATE__OMITTED;
            if (state != WIRE__LEASED__STATE__STORED && !*omitted)
                fill->open[fill->kept++] = entry;
            if (state == WIRE__LEASED__STATE__GRANTED && granted_count(fill) < most)
                buffer_append(&fill->granted, &fill->set.entries[entry].place, sizeof(size_t));
            if (state != WIRE__LEASED__STATE__TAKEN)
                fill->last_change = clock_now();
        }
        fill->leases = reply->leased->leases - min_u64(reply->leased->leases, kept_before);
        frame_free_message(reply);
    }
    return CODE_OK;
}

static void begin_round(latentd_fill *fill) {
    fill->end = fill->kept;
    fill->kept = fill->cursor = 0;
}

/* Leaves open the entries that a version lacks. */
static int find_missing(latentd_fill *fill, uint64_t version, struct error *err) {
    Wire__Lease request = WIRE__LEASE__INIT;
    request.version = version;
    for (fill->kept = 0; fill->kept < fill->set.count; fill->kept++)
        fill->open[fill->kept] = fill->kept;
    begin_round(fill);
    TRY(advance(fill, request, 0, err));
    begin_round(fill);
    return CODE_OK;
}

static int take_stamps(latentd_fill *fill, const latentd_fill_options *options, struct error *err) {
    for (size_t place = 0; options->stamps && place < options->keys->count; place++) {
        const struct keyset_entry *entry = NULL;
        const char *text = options->stamps[place];
        struct hash stamp = text ? hash_bytes(text, strlen(text)) : (struct hash){0};
        TRY(keyset_find(&fill->set, options->keys, place, &entry));
        struct hash *kept = &fill->stamps[entry - fill->set.entries];
        if (entry->place != place && !hash_equal(*kept, stamp))
            return FAIL(err, CODE_INVALID, "key %s is listed twice, with different stamps",
                        key_phrase(fill->set.kind, entry->key).text);
        *kept = stamp;
    }
    return CODE_OK;
}

static int by_place(const void *a, const void *b, void *set) {
    const struct keyset_entry *entries = ((const struct keyset *)set)->entries;
    size_t x = entries[*(const size_t *)a].place, y = entries[*(const size_t *)b].place;
    return (x > y) - (x < y);
}

static int set_up(latentd_fill *fill, const latentd_fill_options *options, struct error *err) {
    TRY(keyset_init(&fill->set, options->keys, err));
    fill->stamps = calloc(fill->set.count + 1, sizeof *fill->stamps);
    fill->open = calloc(fill->set.count + 1, sizeof *fill->open);
    fill->missing = calloc(options->keys->count + 1, 1);
    fill->omitted = calloc(options->keys->count + 1, 1);
    fill->entry_at = calloc(options->keys->count + 1, sizeof *fill->entry_at);
    if (!fill->stamps || !fill->open || !fill->missing || !fill->omitted || !fill->entry_at)
        return FAIL_MEMORY(err);
    fill->places = options->keys->count;
    for (size_t i = 0; i < fill->set.count; i++)
        fill->entry_at[fill->set.entries[i].place] = i + 1;
    TRY(take_stamps(fill, options, err));
    TRY(find_missing(fill, 0, err));
    /* Keys go out in the caller's order, which may keep alike or costly ones together. */
    qsort_r(fill->open, fill->end, sizeof *fill->open, by_place, &fill->set);
    for (size_t i = 0; i < fill->end; i++)
        fill->missing[fill->set.entries[fill->open[i]].place] = 1;
    fill->info = (latentd_fill_info){fill->set.count, fill->set.count - fill->end, fill->missing,
                                     fill->info.omitted_count, fill->omitted};
    return CODE_OK;
}

latentd_status latentd_fill_open(latentd_writer *writer, const latentd_fill_options *given,
                                 latentd_fill **out, latentd_error *error) {
    struct error *err = internal(error);
    latentd_fill_options options;
    TRY(public_copy_struct(&options, sizeof options, given, err));
    latentd_fill *fill = calloc(1, sizeof *fill);
    if (!fill)
        return FAIL_MEMORY(err);
    fill->writer = writer;
    fill->skips_unwanted = options.skip_unwanted;
    fill->skips_failed = options.skip_failed;
    fill->patience_ms = options.patience_ms ? options.patience_ms : DEFAULT_PATIENCE_MS;
    int code = set_up(fill, &options, err);
    if (code == CODE_OK)
        *out = fill;
    else
        latentd_fill_close(fill);
    return code;
}

const latentd_fill_info *latentd_fill_describe(const latentd_fill *fill) {
    return &fill->info;
}

/* In the first round, all that is behind the cursor is done unless it is leased. */
static void count_done(latentd_fill *fill) {
    uint64_t ahead = fill->end - fill->cursor, open = fill->kept + ahead;
    uint64_t left = min_u64(fill->leases + (fill->rounds ? 0 : ahead), open);
    fill->info.done = max_u64(fill->info.done, fill->info.keys - left);
}

static int hand_out(latentd_fill *fill, Wire__Lease request, size_t most, size_t *places,
                    size_t *count, struct error *err) {
    if (most == 0 || most > MAX_SAMPLES_PER_PUT)
        return FAIL(err, CODE_INVALID, "a fill hands out 1 to %d keys at a time, not %zu",
                    MAX_SAMPLES_PER_PUT, most);
    fill->next_size = 0;
    if (fill->given == granted_count(fill))
        TRY(advance(fill, request, most, err));
    count_done(fill);
    for (*count = 0; *count < most && fill->given < granted_count(fill); ++*count)
        places[*count] = ((size_t *)fill->granted.data)[fill->given++];
    return CODE_OK;
}

latentd_status latentd_fill_more(latentd_fill *fill, size_t most, size_t *places, size_t *count,
                                 latentd_error *error) {
    Wire__Lease request = WIRE__LEASE__INIT;
    request.keep = (uint32_t)granted_count(fill);
    return hand_out(fill, request, most, places, count, internal(error));
}

latentd_status latentd_fill_next(latentd_fill *fill, size_t most, int timeout_ms, size_t *places,
                                 size_t *count, latentd_error *error) {
    struct error *err = internal(error);
    uint64_t deadline =
        timeout_ms < 0 ? NO_DEADLINE : clock_now() + (uint64_t)timeout_ms * MILLISECOND;
    for (;;) {
        Wire__Lease request = WIRE__LEASE__INIT;
        if (fill->rounds && (clock_now() - fill->last_change) / MILLISECOND >= fill->patience_ms)
            request.patience_ms = fill->patience_ms;
        TRY(hand_out(fill, request, most, places, count, err));
        fill->next_size = *count && fill->given == granted_count(fill) ? most : 0;
        if (*count)
            return CODE_OK;
        begin_round(fill);
        fill->rounds++;
        if (fill->unflushed) {
            TRY(latentd_flush(fill->writer, error));
            fill->unflushed = false;
            continue;
        }
        if (fill->end == 0)
            return FAIL(err, CODE_END, "every key is stored");
        uint64_t now = clock_now();
        if (now >= deadline)
            return CODE_OK;
        uint64_t pause =
            min_u64(max_u64((now - fill->last_change) / 16, MILLISECOND), 50 * MILLISECOND);
        int code = wait_for(-1, 0, min_u64(now + pause, deadline),
                            &writer_client(fill->writer)->interrupt, err);
        TRY(code == CODE_TIMEOUT ? CODE_OK : code);
    }
}

/* A request that follows a put waits until the daemon has stored it. Asking for the next keys first
 * lets the caller's encoder work meanwhile. */
static int ask_ahead(latentd_fill *fill, struct error *err) {
    Wire__Lease request = WIRE__LEASE__INIT;
    size_t most = fill->next_size;
    request.keep = (uint32_t)granted_count(fill);
    fill->next_size = 0;
    return most ? advance(fill, request, most, err) : CODE_OK;
}

latentd_status latentd_fill_write(latentd_fill *fill, const latentd_samples *given,
                                  latentd_error *error) {
    struct error *err = internal(error);
    latentd_samples samples;
    TRY(public_copy_struct(&samples, sizeof samples, given, err));
    if (!samples.keys || samples.keys->count != samples.count)
        return FAIL(err, CODE_INVALID, "each sample of a fill needs its key");
    struct hash *stamps = calloc(samples.count + 1, sizeof *stamps);
    int code = stamps ? CODE_OK : FAIL_MEMORY(err);
    for (size_t i = 0; code == CODE_OK && i < samples.count; i++) {
        const struct keyset_entry *entry = NULL;
        if (keyset_find(&fill->set, samples.keys, i, &entry) == CODE_OK)
            stamps[i] = fill->stamps[entry - fill->set.entries];
        else
            code = FAIL(err, CODE_INVALID,
                        "key number %zu of these samples is not one of the fill's", i);
    }
    samples.replace = true;
    fill->unflushed = true;
    if (code == CODE_OK)
        code = ask_ahead(fill, err);
    if (code == CODE_OK)
        code = writer_put(fill->writer, &samples, stamps, err);
    free(stamps);
    return code;
}

/* Omissions on their way to the daemon, whose keys and messages they borrow. */
struct notes {
    latentd_fill *fill;
    size_t count;
    Wire__Omissions__Entry entries[NOTES_AT_ONCE], *pointers[NOTES_AT_ONCE];
};

static int send_notes(struct notes *notes, struct error *err) {
    Wire__Omissions request = WIRE__OMISSIONS__INIT;
    request.n_entries = notes->count;
    request.entries = notes->pointers;
    notes->count = 0;
    return request.n_entries ? writer_note_omissions(notes->fill->writer, &request, err) : CODE_OK;
}

static int add_note(struct notes *notes, Wire__Omissions__Entry entry, struct error *err) {
    notes->pointers[notes->count] = &notes->entries[notes->count];
    notes->entries[notes->count++] = entry;
    return notes->count == NOTES_AT_ONCE ? send_notes(notes, err) : CODE_OK;
}

/* It is cut between two characters. An empty one would mean that nothing failed. */
static ProtobufCBinaryData message_of(const char *text) {
    size_t size = text ? strnlen(text, MAX_OMISSION_MESSAGE) : 0;
    while (size && (text[size] & 0xc0) == 0x80)
        size--;
    return text && !size ? wire_text("failed") : wire_bytes(text, size);
}

static int note(latentd_fill *fill, const size_t *places, const char *const *messages, bool forget,
                size_t count, struct error *err) {
    struct notes notes = {.fill = fill};
    for (size_t i = 0; i < count; i++) {
        size_t entry = places[i] < fill->places ? fill->entry_at[places[i]] : 0;
        if (entry-- == 0)
            return FAIL(err, CODE_INVALID, "%zu is not the first place of one of the fill's keys",
                        places[i]);
        Wire__Omissions__Entry each = WIRE__OMISSIONS__ENTRY__INIT;
        each.key_kind = fill->set.kind;
        each.key =
            wire_bytes(fill->set.entries[entry].key.bytes, fill->set.entries[entry].key.size);
        each.stamp = wire_bytes(&fill->stamps[entry], HASH_BYTES);
        each.message = message_of(messages ? messages[i] : NULL);
        each.forget = forget;
        TRY(add_note(&notes, each, err));
    }
    return send_notes(&notes, err);
}

latentd_status latentd_fill_omit(latentd_fill *fill, const size_t *places,
                                 const char *const *messages, size_t count, latentd_error *error) {
    return note(fill, places, messages, false, count, internal(error));
}

latentd_status latentd_fill_forget(latentd_fill *fill, const size_t *places, size_t count,
                                   latentd_error *error) {
    return note(fill, places, NULL, true, count, internal(error));
}

struct outdated {
    const latentd_fill *fill;
    bool prunes;
    struct buffer entries; /* Of Wire__Omissions__Entry *. */
};

static int note_if_outdated(const Wire__Omissions__Entry *entry, void *context, struct error *err) {
    struct outdated *outdated = context;
    const struct keyset *set = &outdated->fill->set;
    struct key key = {entry->key.data, entry->key.len};
    const struct keyset_entry *listed =
        entry->key_kind == set->kind
            ? bsearch(&key, set->entries, set->count, sizeof *listed, key_order)
            : NULL;
    if (listed ? outdated->fill->omitted[listed->place] : !outdated->prunes)
        return CODE_OK;
    Wire__Omissions__Entry *copy = frame_copy_message(&entry->base);
    if (copy && buffer_append(&outdated->entries, &copy, sizeof(void *))) {
        copy->forget = true;
        return CODE_OK;
    }
    frame_free_message(copy);
    return FAIL_MEMORY(err);
}

/* Of the keys that are stored by now, and of those that are pruned. A daemon that does not know the
 * request has none. */
static int forget_outdated(latentd_fill *fill, bool prune, struct error *err) {
    struct outdated outdated = {fill, prune, {0}};
    struct notes notes = {.fill = fill};
    int code = omissions_visit(writer_client(fill->writer), writer_name(fill->writer),
                               note_if_outdated, &outdated, err);
    Wire__Omissions__Entry **entries = outdated.entries.data;
    size_t count = BUFFER_COUNT(outdated.entries, void *);
    for (size_t i = 0; code == CODE_OK && i < count; i++)
        code = add_note(&notes, *entries[i], err);
    if (code == CODE_OK)
        code = send_notes(&notes, err);
    for (size_t i = 0; i < count; i++)
        frame_free_message(entries[i]);
    buffer_free(&outdated.entries);
    return code == CODE_PROTOCOL ? CODE_OK : code;
}

/* It borrows the fill's keys. free() its entries. */
static int list_stored(const latentd_fill *fill, struct keyset *stored, struct error *err) {
    *stored = (struct keyset){.kind = fill->set.kind,
                              .entries = calloc(fill->set.count + 1, sizeof *stored->entries)};
    for (size_t i = 0; stored->entries && i < fill->set.count; i++)
        if (!fill->omitted[fill->set.entries[i].place])
            stored->entries[stored->count++] = fill->set.entries[i];
    return stored->entries ? CODE_OK : FAIL_MEMORY(err);
}

/* `*dataset` is closed and replaced. */
static int commit(latentd_fill *fill, latentd_dataset **dataset, struct error *err) {
    uint64_t version;
    latentd_dataset_close(*dataset);
    *dataset = NULL;
    TRY(latentd_commit(fill->writer, &version, (latentd_error *)err));
    TRY(find_missing(fill, version, err));
    if (fill->end)
        return FAIL(
            err, CODE_CONFLICT,
            "%zu keys, such as %s, are missing or have another stamp after the fill; another "
            "writer changed them, so run it again",
            fill->end, key_phrase(fill->set.kind, fill->set.entries[fill->open[0]].key).text);
    latentd_client *client = writer_client(fill->writer);
    const char *name = writer_name(fill->writer);
    TRY(latentd_dataset_open(client, name, 0, dataset, (latentd_error *)err));
    if ((*dataset)->info.version == version || (*dataset)->info.size_limit)
        return CODE_OK;
    latentd_dataset_close(*dataset);
    *dataset = NULL;
    return latentd_dataset_open(client, name, version, dataset, (latentd_error *)err);
}

static int remove_others(latentd_fill *fill, const struct keyset *stored, latentd_dataset *dataset,
                         struct error *err) {
    latentd_keys *others = NULL;
    int code = keyset_others(stored, dataset, &others, err);
    for (size_t first = 0; code == CODE_OK && first < others->count; first += REMOVALS_PER_PUT) {
        latentd_keys some = {min_u64(others->count - first, REMOVALS_PER_PUT),
                             others->strings ? others->strings + first : NULL,
                             others->integers ? others->integers + first : NULL};
        code = writer_remove(fill->writer, &some, true, err);
    }
    free(others);
    return code;
}

latentd_status latentd_fill_finish(latentd_fill *fill, bool prune, latentd_dataset **out,
                                   latentd_error *error) {
    struct error *err = internal(error);
    latentd_dataset *dataset = NULL;
    int code = commit(fill, &dataset, err);
    struct keyset stored = {0};
    if (code == CODE_OK)
        code = forget_outdated(fill, prune, err);
    if (code == CODE_OK)
        code = list_stored(fill, &stored, err);
    if (code == CODE_OK && prune && dataset->info.samples > stored.count) {
        code = remove_others(fill, &stored, dataset, err);
        if (code == CODE_OK)
            code = commit(fill, &dataset, err);
    }
    if (code == CODE_OK && (dataset->info.samples == stored.count || dataset->info.size_limit)) {
        *out = dataset;
        dataset = NULL;
    } else if (code == CODE_OK && (code = keyset_select(&stored, dataset, out, err)) == CODE_OK) {
        (*out)->filled[0] = true;
    }
    free(stored.entries);
    latentd_dataset_close(dataset);
    return code;
}

void latentd_fill_close(latentd_fill *fill) {
    if (!fill)
        return;
    keyset_destroy(&fill->set);
    buffer_free(&fill->granted);
    buffer_free(&fill->page_keys);
    buffer_free(&fill->page_stamps);
    free(fill->stamps);
    free(fill->open);
    free(fill->missing);
    free(fill->omitted);
    free(fill->entry_at);
    free(fill);
}
