#include "daemon/log/cursors.h"

#include "daemon/log/commit_log.h"
#include "proto/clock.h"

#include <stdlib.h>
#include <string.h>

/* Replicas of a data rank share its hold. */
struct hold {
    uint64_t version, seen_at;
};

struct cursor {
    struct cursor *next;
    char name[MAX_CURSOR_NAME + 1];
    uint32_t uid, ranks, expiry_ms;
    unsigned followers;
    bool stored, was_used;
    struct hold holds[];
};

static struct cursor *add_cursor(struct retention *retention, struct cursor_request request) {
    struct cursor *cursor = calloc(1, sizeof *cursor + request.ranks * sizeof(struct hold));
    if (!cursor)
        return NULL;
    memcpy(cursor->name, request.name.bytes, request.name.size);
    cursor->uid = request.uid;
    cursor->ranks = request.ranks;
    cursor->expiry_ms = request.expiry_ms;
    for (uint32_t rank = 0; rank < request.ranks; rank++)
        cursor->holds[rank].seen_at = clock_now();
    cursor->next = retention->cursors;
    retention->cursors = cursor;
    return cursor;
}

static bool is_possible(const struct cursor_request *request) {
    return request->name.size && request->name.size <= MAX_CURSOR_NAME &&
           text_is_utf8(request->name.bytes, request->name.size) && request->ranks &&
           request->ranks <= MAX_CURSOR_RANKS && request->rank < request->ranks &&
           request->expiry_ms <= MAX_EXPIRY_MS;
}

int cursors_load(struct dataset *dataset, struct txn *txn, struct error *err) {
    struct commit_log_name start = commit_log_name(LOG_CURSOR);
    struct raw_entry entry;
    TRY(txn_seek(txn, TABLE_LOG, commit_log_key(&start), &entry, err));
    while (commit_log_is(entry, LOG_CURSOR)) {
        Record__Cursor *record;
        TRY(entry_decode(entry, &record__cursor__descriptor, &record, err));
        size_t stem = min_u64(entry.key.size, start.size + sizeof(uint64_t));
        struct cursor_request request = {(uint32_t)commit_log_name_number(entry.key),
                                         {entry.key.bytes + stem, entry.key.size - stem},
                                         0,
                                         record->ranks,
                                         record->expiry_ms};
        record_free(record);
        if (!is_possible(&request))
            return FAIL(err, CODE_DAMAGED, "the index has an impossible cursor");
        if (!add_cursor(&dataset->retention, request))
            return FAIL_MEMORY(err);
        dataset->retention.cursors->stored = true;
        dataset->retention.cursors->was_used = true;
        dataset->retention.was_followed = true;
        TRY(txn_next(txn, TABLE_LOG, &entry, err));
    }
    return CODE_OK;
}

void cursors_free(struct dataset *dataset) {
    for (struct cursor *cursor; (cursor = dataset->retention.cursors); free(cursor))
        dataset->retention.cursors = cursor->next;
}

static struct key text_of(const struct cursor *cursor) {
    return (struct key){(const uint8_t *)cursor->name, strlen(cursor->name)};
}

static struct commit_log_name name_of(const struct cursor *cursor) {
    struct commit_log_name name = commit_log_numbered(LOG_CURSOR, cursor->uid);
    commit_log_name_add_key(&name, text_of(cursor));
    return name;
}

static int put_cursor(struct txn *txn, void *context, struct error *err) {
    const struct cursor *cursor = context;
    struct commit_log_name name = name_of(cursor);
    Record__Cursor record = RECORD__CURSOR__INIT;
    record.ranks = cursor->ranks;
    record.expiry_ms = cursor->expiry_ms;
    return txn_put(txn, TABLE_LOG, commit_log_key(&name), &record.base, err);
}

static int delete_cursor(struct txn *txn, void *cursor, struct error *err) {
    struct commit_log_name name = name_of(cursor);
    return txn_delete(txn, TABLE_LOG, commit_log_key(&name), err);
}

static uint64_t expires_at(const struct cursor *cursor, uint64_t seen_at) {
    return seen_at + cursor->expiry_ms * MILLISECOND;
}

/* A rank holds what the last of its followers needs. Without any, it keeps what it had. */
static void review(struct retention *retention, uint64_t now) {
    for (const struct follower *each = retention->followers; each; each = each->next)
        if (each->cursor)
            each->cursor->holds[each->rank].version = NEEDS_NOTHING;
    for (struct follower *each = retention->followers; each; each = each->next) {
        if (!each->cursor)
            continue;
        struct hold *hold = &each->cursor->holds[each->rank];
        struct follower_position position = each->position(each);
        if (position.starved || position.step != each->step)
            each->moved_at = now;
        each->step = position.step;
        hold->seen_at = max_u64(hold->seen_at, each->moved_at);
        if (now < expires_at(each->cursor, each->moved_at))
            hold->version = min_u64(hold->version, position.version);
    }
}

static struct hold oldest_hold(const struct cursor *cursor, uint64_t now) {
    struct hold oldest = {NEEDS_NOTHING, 0};
    for (const struct hold *hold = cursor->holds; hold < cursor->holds + cursor->ranks; hold++)
        if (hold->version < oldest.version && now < expires_at(cursor, hold->seen_at))
            oldest = *hold;
    return oldest;
}

static int remove_cursor(struct dataset *dataset, struct cursor **link, struct error *err) {
    struct cursor *cursor = *link;
    if (cursor->stored)
        TRY(index_write(dataset->index, delete_cursor, cursor, err));
    *link = cursor->next;
    free(cursor);
    return CODE_OK;
}

uint64_t cursors_oldest_needed(struct dataset *dataset) {
    struct retention *retention = &dataset->retention;
    uint64_t now = clock_now(), needed = retention->was_followed ? NEEDS_NOTHING : 0;
    review(retention, now);
    for (struct cursor **link = &retention->cursors; *link;) {
        uint64_t version = oldest_hold(*link, now).version;
        needed = min_u64(needed, version);
        if (version != NEEDS_NOTHING || (*link)->followers ||
            remove_cursor(dataset, link, NULL) != CODE_OK)
            link = &(*link)->next;
    }
    return needed;
}

void cursors_tell_stuck(struct dataset *dataset, uint64_t version) {
    for (struct follower *each = dataset->retention.followers; each; each = each->next) {
        struct follower_position position = each->position(each);
        if (each->cursor && position.starved && position.version <= version) {
            each->stuck = true;
            each->notify(each);
        }
    }
}

/* A job that resumes on another number of ranks starts its cursor afresh. */
static int take_cursor(struct dataset *dataset, const struct cursor_request *request,
                       struct follower *follower, struct error *err) {
    struct retention *retention = &dataset->retention;
    struct cursor **link = &retention->cursors;
    unsigned count = 0;
    cursors_oldest_needed(dataset);
    for (;
         *link && ((*link)->uid != request->uid || key_compare(text_of(*link), request->name) != 0);
         link = &(*link)->next)
        count++;
    if (count >= MAX_CURSORS)
        return FAIL(err, CODE_BUSY, "dataset %s has %d cursors, the limit; let some expire",
                    quote(dataset->name).text, MAX_CURSORS);
    struct cursor *cursor = *link;

    if (cursor && cursor->ranks != request->ranks && cursor->followers)
        return FAIL(err, CODE_CONFLICT,
                    "cursor %s is in use by a job of %u data ranks, and this one has %u; give each "
                    "job a name of its own",
                    quote(cursor->name).text, cursor->ranks, request->ranks);
    if (cursor && cursor->ranks != request->ranks) {
        TRY(remove_cursor(dataset, link, err));
        cursor = NULL;
    }
    if (!cursor && !(cursor = add_cursor(retention, *request)))
        return FAIL_MEMORY(err);
    cursor->stored &= cursor->expiry_ms == request->expiry_ms;
    cursor->expiry_ms = request->expiry_ms;
    cursor->followers++;
    follower->cursor = cursor;
    if (!cursor->stored)
        TRY(index_write(dataset->index, put_cursor, cursor, err));
    cursor->stored = true;
    return CODE_OK;
}

int cursors_attach(struct dataset *dataset, const struct cursor_request *request,
                   struct follower *follower, struct error *err) {
    struct retention *retention = &dataset->retention;
    if (!is_possible(request))
        return FAIL(
            err, CODE_INVALID,
            "a cursor has a name of 1 to %d bytes of UTF-8, at most %d data ranks and an expiry "
            "of at most %d s, not %zu bytes, %u and %u s",
            MAX_CURSOR_NAME, MAX_CURSOR_RANKS, MAX_EXPIRY_MS / 1000, request->name.size,
            request->ranks, request->expiry_ms / 1000);
    pthread_mutex_lock(&dataset->write_lock);
    pthread_mutex_lock(&retention->lock);
    int code = dataset_check_not_frozen(dataset, err);
    if (code == CODE_OK && retention->size_limit)
        code = take_cursor(dataset, request, follower, err);
    follower->rank = request->rank;
    follower->moved_at = clock_now();
    follower->next = retention->followers;
    retention->followers = follower;
    pthread_mutex_unlock(&retention->lock);
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}

/* Needs the lock. Gives the link to the cursor that it had, or NULL. */
static struct cursor **let_go(struct retention *retention, struct follower *follower) {
    struct cursor *cursor = follower->cursor, **link = &retention->cursors;
    if (!cursor)
        return NULL;
    follower->cursor = NULL;
    cursor->followers--;
    while (*link != cursor)
        link = &(*link)->next;
    return link;
}

void cursors_withdraw(struct dataset *dataset, struct follower *follower) {
    struct retention *retention = &dataset->retention;
    pthread_mutex_lock(&retention->lock);
    struct cursor **link = let_go(retention, follower);
    if (link && !(*link)->followers && !(*link)->was_used)
        remove_cursor(dataset, link, NULL);
    pthread_mutex_unlock(&retention->lock);
}

void cursors_confirm(struct dataset *dataset, struct follower *follower) {
    pthread_mutex_lock(&dataset->retention.lock);
    dataset->retention.was_followed = true;
    if (follower->cursor)
        follower->cursor->was_used = true;
    pthread_mutex_unlock(&dataset->retention.lock);
}

void cursors_detach(struct dataset *dataset, struct follower *follower) {
    struct retention *retention = &dataset->retention;
    pthread_mutex_lock(&retention->lock);
    struct follower **link = &retention->followers;
    while (*link && *link != follower)
        link = &(*link)->next;
    if (follower->cursor) {
        review(retention, clock_now());
        follower->cursor->followers--;
    }
    if (*link)
        *link = follower->next;
    pthread_mutex_unlock(&retention->lock);
}

int cursors_release(struct dataset *dataset, struct follower *follower, struct error *err) {
    struct retention *retention = &dataset->retention;
    pthread_mutex_lock(&retention->lock);
    struct cursor **link = let_go(retention, follower);
    if (link)
        (*link)->holds[follower->rank].version = NEEDS_NOTHING;
    bool unused =
        link && !(*link)->followers && oldest_hold(*link, clock_now()).version == NEEDS_NOTHING;
    int code = unused ? remove_cursor(dataset, link, err) : CODE_OK;
    pthread_mutex_unlock(&retention->lock);
    return code;
}

int cursors_delete(struct dataset *dataset, struct key name, const uint32_t *uid,
                   struct error *err) {
    struct retention *retention = &dataset->retention;
    int code =
        FAIL(err, CODE_NOT_FOUND, "dataset %s has no cursor %s%s; `latentctl show` lists them",
             quote(dataset->name).text, quote_bytes(name.bytes, name.size).text,
             uid ? " of this user, and only its owner may release another's" : "");
    pthread_mutex_lock(&retention->lock);
    for (struct cursor **link = &retention->cursors, *cursor; (cursor = *link);) {
        if (key_compare(text_of(cursor), name) != 0 || (uid && cursor->uid != *uid)) {
            link = &cursor->next;
            continue;
        }
        for (struct follower *each = retention->followers; each; each = each->next)
            each->cursor = each->cursor == cursor ? NULL : each->cursor;
        cursor->followers = 0;
        if ((code = remove_cursor(dataset, link, err)) != CODE_OK)
            break;
    }
    pthread_mutex_unlock(&retention->lock);
    return code;
}

void cursors_notify(struct dataset *dataset) {
    pthread_mutex_lock(&dataset->retention.lock);
    for (struct follower *each = dataset->retention.followers; each; each = each->next)
        each->notify(each);
    pthread_mutex_unlock(&dataset->retention.lock);
}

bool cursors_report(struct dataset *dataset, struct buffer *reports) {
    struct retention *retention = &dataset->retention;
    bool kept = true;
    pthread_mutex_lock(&retention->lock);
    uint64_t now = clock_now();
    review(retention, now);
    for (const struct cursor *cursor = retention->cursors; kept && cursor; cursor = cursor->next) {
        struct hold hold = oldest_hold(cursor, now);
        if (hold.version == NEEDS_NOTHING)
            continue;
        struct cursor_report report = {.uid = cursor->uid,
                                       .version = hold.version,
                                       .expires_in_seconds =
                                           (double)(expires_at(cursor, hold.seen_at) - now) /
                                           (double)SECOND};
        memcpy(report.name, cursor->name, sizeof report.name);
        kept = buffer_append(reports, &report, sizeof report);
    }
    pthread_mutex_unlock(&retention->lock);
    return kept;
}
