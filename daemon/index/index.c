/* LMDB trusts its pages, so they are checked before it reads them: most tables when the index is
 * opened, and the samples when they are first used, which holds up no listing and no other dataset.
 * They are checked again after another program has changed the file, and for damage that gives no
 * such sign, each call is guarded. */
#include "daemon/index/index.h"

#include "daemon/base/files.h"
#include "daemon/base/guard.h"
#include "daemon/base/task.h"
#include "daemon/index/lmdb_check.h"
#include "proto/bounds.h"
#include "proto/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <lmdb.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FIRST_MAP_BYTES (16 * MIB)
#define MAX_READERS 512 /* Further ones wait. */
#define LOCK_FILE_BYTES \
    (4 * KIB + (uint64_t)64 * MAX_READERS) /* A header, and a cache line for each. */
#define FAULTED (MDB_KEYEXIST - 1)         /* Beside LMDB's own causes. */

static const char *const table_names[TABLE_COUNT + 1] = {"info", "versions", "samples", "writers",
                                                         "ledger" /* The commit log. */};

struct index {
    int folder;
    MDB_env *env; /* NULL while it could not be mapped again. */
    MDB_dbi tables[TABLE_COUNT];
    /* Growing moves the map, so it excludes every transaction. */
    pthread_rwlock_t map_lock;
    uint64_t map_bytes;
    _Atomic uint64_t outgrown_bytes; /* The last size of map that was grown ahead of need. */
    _Atomic bool lacks_log; /* It is from before there was one, and gets one at its first write. */

    pthread_mutex_t
        write_lock; /* Held by a write or a check, inside `map_lock`. Guards the rest. */
    _Atomic bool checked, damaged;
    struct stat left_as; /* The file after the last write or check. */
    struct error damage; /* Once found, it stands until the index is opened again. */
};

struct txn {
    struct index *index;
    MDB_txn *mdb;
    /* For reading, and for changing. mdb_put() and mdb_del() would list a cursor on the stack in
     * the transaction, for the abort after a fault to free. */
    MDB_cursor *cursors[TABLE_COUNT][2];
    uint64_t map_bytes; /* As it found them. */
    bool writes, opens_tables, map_full, map_half_full;
};

/* One call that reads LMDB's pages. */
struct call {
    enum { PEEK, OPEN_TABLE, GET, PUT, DELETE, MOVE, COMMIT } kind;
    struct txn *txn;
    enum table_id table;
    unsigned how; /* Its flags, or where the cursor goes. */
    MDB_val key, value;
};

static MDB_val as_val(struct key key) {
    return (MDB_val){key.size, (void *)key.bytes};
}

static struct key as_key(MDB_val value) {
    return (struct key){value.mv_data, value.mv_size};
}

static void touch(MDB_val value) {
    const volatile uint8_t *bytes = value.mv_data;
    for (size_t at = 0; at < value.mv_size; at += 4096)
        (void)bytes[at];
    if (value.mv_size)
        (void)bytes[value.mv_size - 1];
}

static int make_call(void *context, struct error *err) {
    (void)err;
    struct call *call = context;
    struct txn *txn = call->txn;
    MDB_dbi *table = &txn->index->tables[call->table];
    MDB_cursor **cursor = &txn->cursors[call->table][call->kind != MOVE];
    MDB_envinfo info;
    int cause = 0;
    if (call->table == TABLE_LOG && call->kind != OPEN_TABLE && txn->index->lacks_log)
        return MDB_NOTFOUND;
    if ((call->kind == PUT || call->kind == DELETE || call->kind == MOVE) && !*cursor &&
        (cause = mdb_cursor_open(txn->mdb, *table, cursor)))
        return cause;
    switch (call->kind) {
    case PEEK: /* At the pages that beginning a transaction reads with LMDB's lock held. */
        return mdb_env_info(txn->index->env, &info);
    case OPEN_TABLE:
        return mdb_dbi_open(txn->mdb, table_names[call->table], call->how, table);
    case PUT:
        return mdb_cursor_put(*cursor, &call->key, &call->value, MDB_RESERVE);
    case DELETE:
        cause = mdb_cursor_get(*cursor, &call->key, NULL, MDB_SET);
        return cause ? cause : mdb_cursor_del(*cursor, 0);
    case COMMIT:
        return mdb_txn_commit(txn->mdb);
    case GET:
        cause = mdb_get(txn->mdb, *table, &call->key, &call->value);
        break;
    case MOVE:
        cause = mdb_cursor_get(*cursor, &call->key, &call->value, call->how);
    }
    if (!cause) { /* The caller reads them unguarded. */
        touch(call->key);
        touch(call->value);
    }
    return cause;
}

static int guarded_call(struct call *call) {
    int cause;
    if (guard_survives(make_call, call, &cause))
        return cause;
    call->txn->index->checked = false;
    return FAULTED;
}

static void on_assertion(MDB_env *env, const char *message) {
    (void)env, (void)message;
    guard_escape();
}

static int read_failed(int cause, struct error *err) {
    if (cause == FAULTED)
        return FAIL(err, CODE_DAMAGED, "the index file was truncated or damaged while in use");
    if (cause == ENOMEM)
        return FAIL(err, CODE_NO_MEMORY, "out of memory for the index");
    int code = cause < 0 ? CODE_DAMAGED : CODE_IO;
    error_set(err, code, "cannot read the index: %s", mdb_strerror(cause));
    return cause < 0 ? CODE_DAMAGED : CODE_IO;
}

static int write_failed(struct txn *txn, int cause, struct error *err) {
    txn->map_full = cause == MDB_MAP_FULL;
    if (cause == FAULTED || cause == MDB_CORRUPTED || cause == MDB_PAGE_NOTFOUND)
        return read_failed(cause, err);
    return FAIL_WRITE(err, txn->index->folder, cause, "the index");
}

static int check_file(const struct index *index, unsigned spared, struct error *err) {
    int fd = openat(index->folder, INDEX_FILE, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return FAIL_ERRNO(err, "cannot open the index");
    int code = lmdb_check(fd, table_names, spared, err);
    close(fd);
    return code;
}

static struct stat look_at_file(const struct index *index) {
    struct stat file = {0};
    fstatat(index->folder, INDEX_FILE, &file, 0);
    return file;
}

/* Checks again if another program has written to the file: a guard sees only faults. */
static int check_locked(struct index *index, struct error *err) {
    struct stat file = look_at_file(index), *left = &index->left_as;
    if (index->checked && file.st_size == left->st_size &&
        memcmp(&file.st_mtim, &left->st_mtim, sizeof file.st_mtim) == 0)
        return CODE_OK;
    int code = index->damaged ? CODE_DAMAGED : check_file(index, 0, &index->damage);
    index->checked = code == CODE_OK;
    index->damaged = code == CODE_DAMAGED;
    *left = file;
    if (code != CODE_OK && err)
        *err = index->damage;
    return code;
}

static int admit(struct txn *txn, enum table_id table, struct error *err) {
    if (table != TABLE_SAMPLES || txn->writes || txn->index->checked)
        return CODE_OK;
    struct task task = {.owner = txn->index, .what = "checking the index"};
    TRY(task_begin(&task, err));
    pthread_mutex_lock(&txn->index->write_lock);
    int code = check_locked(txn->index, err);
    pthread_mutex_unlock(&txn->index->write_lock);
    task_end(&task);
    return code;
}

/* There may be a thread for each connection, which is more than there are slots for readers. */
static int begin(struct txn *txn) {
    unsigned flags = txn->writes ? 0 : MDB_RDONLY;
    int cause;
    while ((cause = mdb_txn_begin(txn->index->env, NULL, flags, &txn->mdb)) == MDB_READERS_FULL)
        usleep(1000);
    return cause;
}

static int transact(struct txn *txn, txn_body *body, void *context, struct error *err) {
    int cause = guarded_call(&(struct call){.kind = PEEK, .txn = txn});
    if (!cause)
        cause = begin(txn);
    if (cause)
        return read_failed(cause, err);
    int code = body(txn, context, err);
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        mdb_cursor_close(txn->cursors[i][0]);
        mdb_cursor_close(txn->cursors[i][1]);
    }
    /* A read that has given its caller something to free must not fail afterwards. */
    bool commits = code == CODE_OK && (txn->writes || txn->opens_tables);
    if (commits && (cause = guarded_call(&(struct call){.kind = COMMIT, .txn = txn})))
        code = write_failed(txn, cause, err);
    if (!commits || cause == FAULTED)
        mdb_txn_abort(txn->mdb);
    return code;
}

/* A read does not wait behind a write, which has looked at the file itself. */
static bool locks_to_check(const struct txn *txn) {
    struct index *index = txn->index;
    if (txn->writes || index->damaged)
        return pthread_mutex_lock(&index->write_lock) == 0;
    return index->checked && pthread_mutex_trylock(&index->write_lock) == 0;
}

static int open_tables(struct txn *txn, void *context, struct error *err) {
    (void)context;
    txn->opens_tables = true;
    for (enum table_id table = 0; table < TABLE_COUNT; table++) {
        int cause = guarded_call(&(struct call){
            .kind = OPEN_TABLE, .txn = txn, .table = table, .how = txn->writes ? MDB_CREATE : 0});
        if (cause == MDB_NOTFOUND && table == TABLE_LOG)
            txn->index->lacks_log = true;
        else if (cause)
            return txn->writes ? write_failed(txn, cause, err) : read_failed(cause, err);
    }
    return CODE_OK;
}

static int map_file(struct index *index, uint64_t bytes) {
    int cause = mdb_env_create(&index->env);
    if (!cause)
        cause = mdb_env_set_assert(index->env, on_assertion);
    if (!cause)
        cause = mdb_env_set_maxdbs(index->env, 4 * TABLE_COUNT);
    if (!cause)
        cause = mdb_env_set_maxreaders(index->env, MAX_READERS);
    if (!cause) /* The size that the file remembers has no check. */
        cause = mdb_env_set_mapsize(index->env, bytes);
    if (!cause)
        cause = mdb_env_open(index->env, files_path(index->folder, INDEX_FILE).text,
                             MDB_NOSUBDIR | MDB_NOTLS, 0600);
    if (!cause)
        index->map_bytes = bytes;
    return cause;
}

static void unmap_file(struct index *index) {
    mdb_env_close(index->env);
    index->env = NULL;
}

/* Needs `map_lock` alone. LMDB drops the old map before it makes the new one, and after a failure
 * only opening the file again gives it another. */
static int remap(struct index *index, uint64_t bytes, struct error *err) {
    if (index->env && mdb_env_set_mapsize(index->env, bytes) == 0) {
        index->map_bytes = bytes;
        return CODE_OK;
    }
    unmap_file(index);
    if (faccessat(index->folder, INDEX_FILE, F_OK, 0) != 0) /* LMDB would make an empty one. */
        return FAIL_ERRNO(err, "cannot open the index");
    int cause = map_file(index, bytes), code;
    if (cause == ENOMEM)
        code = FAIL(err, CODE_NO_MEMORY,
                    "cannot map %s for the dataset's index; raise the daemon's limit of address "
                    "space (`ulimit -v`), or close other datasets, and try again",
                    phrase_size(bytes).text);
    else
        code = cause ? read_failed(cause, err)
                     : transact(&(struct txn){.index = index}, open_tables, NULL, err);
    if (code != CODE_OK)
        unmap_file(index);
    return code;
}

static int mend_map(struct index *index, struct error *err) {
    return index->env ? CODE_OK : remap(index, index->map_bytes, err);
}

/* Needs `map_lock` alone. Of all the writes that met the same map, only the first grows it. */
static int grow(struct index *index, uint64_t from, struct error *err) {
    if (index->map_bytes != from || remap(index, 4 * from, NULL) == CODE_OK)
        return CODE_OK;
    return remap(index, round_up(from + from / 4, FIRST_MAP_BYTES), err);
}

/* Takes `map_lock` for a transaction, unless it fails. */
static int share_map(struct index *index, struct error *err) {
    for (;;) {
        pthread_rwlock_rdlock(&index->map_lock);
        if (index->env)
            return CODE_OK;
        pthread_rwlock_unlock(&index->map_lock);
        pthread_rwlock_wrlock(&index->map_lock);
        int code = mend_map(index, err);
        pthread_rwlock_unlock(&index->map_lock);
        TRY(code);
    }
}

static int run(struct txn *txn, txn_body *body, void *context, struct error *err) {
    struct index *index = txn->index;
    TRY(share_map(index, err));
    txn->map_bytes = index->map_bytes;
    bool locked = locks_to_check(txn);
    int code = locked ? check_locked(index, err) : CODE_OK;
    if (locked && !txn->writes)
        pthread_mutex_unlock(&index->write_lock);
    if (code == CODE_OK)
        code = transact(txn, body, context, err);
    if (txn->writes) {
        index->left_as = look_at_file(index);
        txn->map_half_full = (uint64_t)index->left_as.st_size > index->map_bytes / 2;
        pthread_mutex_unlock(&index->write_lock);
    }
    pthread_rwlock_unlock(&index->map_lock);
    return code;
}

int index_read(struct index *index, txn_body *body, void *context, struct error *err) {
    struct txn txn = {.index = index};
    return run(&txn, body, context, err);
}

/* LMDB shows a new table only to later transactions, so this too excludes all others. */
static int add_log(struct index *index, struct error *err) {
    pthread_rwlock_wrlock(&index->map_lock);
    int code = mend_map(index, err);
    if (code == CODE_OK)
        code = check_locked(index, err);
    if (code == CODE_OK && index->lacks_log) {
        code = transact(&(struct txn){.index = index, .writes = true}, open_tables, NULL, err);
        index->left_as = look_at_file(index);
        index->lacks_log = code != CODE_OK;
    }
    pthread_rwlock_unlock(&index->map_lock);
    return code;
}

/* While nobody reads, so that a later write need not wait for the end of a long scan. */
static void grow_ahead(struct index *index, uint64_t from) {
    if (index->outgrown_bytes == from || pthread_rwlock_trywrlock(&index->map_lock) != 0)
        return;
    index->outgrown_bytes = from;
    grow(index, from, NULL);
    pthread_rwlock_unlock(&index->map_lock);
}

int index_write(struct index *index, txn_body *body, void *context, struct error *err) {
    if (index->lacks_log)
        TRY(add_log(index, err));
    for (;;) {
        struct txn txn = {.index = index, .writes = true};
        int code = run(&txn, body, context, err);
        if (code == CODE_OK && txn.map_half_full)
            grow_ahead(index, txn.map_bytes);
        if (!txn.map_full)
            return code;
        pthread_rwlock_wrlock(&index->map_lock);
        code = grow(index, txn.map_bytes, err);
        pthread_rwlock_unlock(&index->map_lock);
        TRY(code);
    }
}

static int open_env(struct index *index, struct error *err) {
    struct stat file = {0};
    bool fresh = fstatat(index->folder, INDEX_FILE, &file, 0) != 0;
    if (!fresh)
        TRY(check_file(index, 1 << TABLE_SAMPLES, err));
    int cause = files_reserve(index->folder, INDEX_FILE "-lock", LOCK_FILE_BYTES);
    if (cause)
        return FAIL_WRITE(err, index->folder, cause, "the index's lock file");
    cause = map_file(index, round_up(2 * (uint64_t)file.st_size + 1, FIRST_MAP_BYTES));
    if (cause)
        return fresh ? FAIL_WRITE(err, index->folder, cause, "the index") : read_failed(cause, err);
    index->checked = fresh;
    index->left_as = look_at_file(index);
    return (fresh ? index_write : index_read)(index, open_tables, NULL, err);
}

int index_open(int folder, struct index **out, struct error *err) {
    struct index *index = calloc(1, sizeof *index);
    if (!index)
        return FAIL_MEMORY(err);
    index->folder = folder;
    pthread_rwlock_init(&index->map_lock, NULL);
    pthread_mutex_init(&index->write_lock, NULL);
    int code = open_env(index, err);
    if (code != CODE_OK) {
        index_close(index);
        return code;
    }
    *out = index;
    return CODE_OK;
}

void index_close(struct index *index) {
    if (!index)
        return;
    mdb_env_close(index->env);
    pthread_rwlock_destroy(&index->map_lock);
    pthread_mutex_destroy(&index->write_lock);
    free(index);
}

/* A value is a checksum of its key and body, then the body. */
static uint64_t record_checksum(struct key key, const uint8_t *body, size_t size) {
    return hash_checksum(body, size, hash_checksum(key.bytes, key.size, size) * 3);
}

bool entry_is_intact(struct raw_entry entry) {
    uint64_t stored;
    if (entry.value.size < sizeof stored)
        return false;
    memcpy(&stored, entry.value.bytes, sizeof stored);
    return stored == record_checksum(entry.key, entry.value.bytes + sizeof stored,
                                     entry.value.size - sizeof stored);
}

static void *noting_alloc(void *ran_out, size_t size) {
    void *memory = malloc(size);
    *(bool *)ran_out |= !memory;
    return memory;
}

static void noting_free(void *ran_out, void *memory) {
    (void)ran_out;
    free(memory);
}

int entry_decode(struct raw_entry entry, const ProtobufCMessageDescriptor *type, void *record,
                 struct error *err) {
    if (!entry_is_intact(entry))
        return FAIL(err, CODE_DAMAGED, "a record of the index fails its checksum");
    bool ran_out = false;
    ProtobufCMessage *message = protobuf_c_message_unpack(
        type, &(ProtobufCAllocator){noting_alloc, noting_free, &ran_out},
        entry.value.size - sizeof(uint64_t), entry.value.bytes + sizeof(uint64_t));
    if (!message)
        return ran_out ? FAIL_MEMORY(err)
                       : FAIL(err, CODE_DAMAGED, "a record of the index is not a valid message");
    *(void **)record = message;
    return CODE_OK;
}

void record_free(void *record) {
    protobuf_c_message_free_unpacked(record, NULL);
}

int txn_get(struct txn *txn, enum table_id table, struct key key,
            const ProtobufCMessageDescriptor *type, void *record, struct error *err) {
    struct call call = {.kind = GET, .txn = txn, .table = table, .key = as_val(key)};
    *(void **)record = NULL;
    TRY(admit(txn, table, err));
    int cause = guarded_call(&call);
    if (cause)
        return cause == MDB_NOTFOUND ? CODE_OK : read_failed(cause, err);
    return entry_decode((struct raw_entry){key, as_key(call.value)}, type, record, err);
}

int txn_put(struct txn *txn, enum table_id table, struct key key, const ProtobufCMessage *record,
            struct error *err) {
    size_t size = protobuf_c_message_get_packed_size(record);
    struct call call = {PUT, txn, table, 0, as_val(key), {.mv_size = sizeof(uint64_t) + size}};
    int cause = guarded_call(&call);
    if (cause)
        return write_failed(txn, cause, err);
    uint8_t *body = (uint8_t *)call.value.mv_data + sizeof(uint64_t);
    protobuf_c_message_pack(record, body);
    uint64_t checksum = record_checksum(key, body, size);
    memcpy(call.value.mv_data, &checksum, sizeof checksum);
    return CODE_OK;
}

int txn_delete(struct txn *txn, enum table_id table, struct key key, struct error *err) {
    int cause = guarded_call(&(struct call){DELETE, txn, table, 0, as_val(key), {0}});
    return cause && cause != MDB_NOTFOUND ? write_failed(txn, cause, err) : CODE_OK;
}

static int move(struct txn *txn, enum table_id table, MDB_val key, MDB_cursor_op op,
                struct raw_entry *entry, struct error *err) {
    struct call call = {MOVE, txn, table, op, key, {0}};
    *entry = (struct raw_entry){0};
    TRY(admit(txn, table, err));
    int cause = guarded_call(&call);
    if (cause)
        return cause == MDB_NOTFOUND ? CODE_OK : read_failed(cause, err);
    *entry = (struct raw_entry){as_key(call.key), as_key(call.value)};
    return CODE_OK;
}

int txn_seek(struct txn *txn, enum table_id table, struct key key, struct raw_entry *entry,
             struct error *err) {
    return move(txn, table, as_val(key), key.size ? MDB_SET_RANGE : MDB_FIRST, entry, err);
}

int txn_next(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err) {
    return move(txn, table, (MDB_val){0}, MDB_NEXT, entry, err);
}

int txn_previous(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err) {
    return move(txn, table, (MDB_val){0}, MDB_PREV, entry, err);
}

int txn_last(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err) {
    return move(txn, table, (MDB_val){0}, MDB_LAST, entry, err);
}
