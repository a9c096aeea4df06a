#include "daemon/store/index.h"

#include "daemon/store/files.h"
#include "proto/bounds.h"
#include "proto/hash.h"

#include <lmdb.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define FIRST_MAP_BYTES (16 * MIB)
#define MAX_READERS 512 /* More than the daemon has threads. */

struct index {
    int folder;
    MDB_env *env;
    MDB_dbi tables[TABLE_COUNT];
    /* Growing moves the map, so it excludes every transaction. */
    pthread_rwlock_t map_lock;
    bool map_lost;
};

struct txn {
    struct index *index;
    MDB_txn *mdb;
    MDB_cursor *cursors[TABLE_COUNT];
    bool map_full;
};

static MDB_val as_val(struct key key) {
    return (MDB_val){key.size, (void *)key.bytes};
}

static int read_failed(int cause, struct error *err) {
    int code = cause < 0 ? CODE_DAMAGED : CODE_IO;
    error_set(err, code, "cannot read the index: %s", mdb_strerror(cause));
    return cause < 0 ? CODE_DAMAGED : CODE_IO;
}

static int write_failed(struct txn *txn, int cause, struct error *err) {
    txn->map_full = cause == MDB_MAP_FULL;
    return FAIL_WRITE(err, txn->index->folder, cause, "the index");
}

static int run_locked(struct txn *txn, unsigned flags, txn_body *body, void *context,
                      struct error *err) {
    if (txn->index->map_lost)
        return FAIL(err, CODE_NO_MEMORY, "the index could not be mapped again; restart latentd");
    int cause = mdb_txn_begin(txn->index->env, NULL, flags, &txn->mdb);
    if (cause)
        return read_failed(cause, err);
    int code = body(txn, context, err);
    for (size_t i = 0; i < TABLE_COUNT; i++)
        mdb_cursor_close(txn->cursors[i]);
    if (code != CODE_OK) {
        mdb_txn_abort(txn->mdb);
        return code;
    }
    cause = mdb_txn_commit(txn->mdb);
    return cause ? write_failed(txn, cause, err) : CODE_OK;
}

static int run(struct txn *txn, unsigned flags, txn_body *body, void *context, struct error *err) {
    pthread_rwlock_rdlock(&txn->index->map_lock);
    int code = run_locked(txn, flags, body, context, err);
    pthread_rwlock_unlock(&txn->index->map_lock);
    return code;
}

int index_read(struct index *index, txn_body *body, void *context, struct error *err) {
    struct txn txn = {.index = index};
    return run(&txn, MDB_RDONLY, body, context, err);
}

static void grow(struct index *index) {
    pthread_rwlock_wrlock(&index->map_lock);
    MDB_envinfo info;
    index->map_lost = index->map_lost || mdb_env_info(index->env, &info) ||
                      mdb_env_set_mapsize(index->env, 4 * info.me_mapsize);
    pthread_rwlock_unlock(&index->map_lock);
}

int index_write(struct index *index, txn_body *body, void *context, struct error *err) {
    for (;;) {
        struct txn txn = {.index = index};
        int code = run(&txn, 0, body, context, err);
        if (!txn.map_full)
            return code;
        grow(index);
    }
}

static int open_tables(struct txn *txn, void *context, struct error *err) {
    static const char *const names[TABLE_COUNT] = {"info", "versions", "samples", "writers"};
    const unsigned *flags = context;
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        int cause = mdb_dbi_open(txn->mdb, names[i], *flags, &txn->index->tables[i]);
        if (cause)
            return read_failed(cause, err);
    }
    return CODE_OK;
}

static int open_env(struct index *index, struct error *err) {
    struct stat file;
    bool fresh = fstatat(index->folder, INDEX_FILE, &file, 0) != 0;
    int cause = mdb_env_create(&index->env);
    if (!cause)
        cause = mdb_env_set_maxdbs(index->env, 4 * TABLE_COUNT);
    if (!cause)
        cause = mdb_env_set_maxreaders(index->env, MAX_READERS);
    if (!cause && fresh)
        cause = mdb_env_set_mapsize(index->env, FIRST_MAP_BYTES);
    if (!cause)
        cause = mdb_env_open(index->env, files_path(index->folder, INDEX_FILE).text,
                             MDB_NOSUBDIR | MDB_NOTLS, 0600);
    if (cause)
        return fresh ? FAIL_WRITE(err, index->folder, cause, "the index") : read_failed(cause, err);

    unsigned flags = fresh ? MDB_CREATE : 0;
    if (fresh)
        return index_write(index, open_tables, &flags, err);
    /* LMDB opens a truncated file, then raises SIGBUS when it follows a pointer past the end. */
    MDB_envinfo info;
    MDB_stat stat;
    if (mdb_env_info(index->env, &info) || mdb_env_stat(index->env, &stat) ||
        (uint64_t)file.st_size < (info.me_last_pgno + 1) * stat.ms_psize)
        return FAIL(err, CODE_DAMAGED, "the index file is truncated");
    return index_read(index, open_tables, &flags, err);
}

int index_open(int folder, struct index **out, struct error *err) {
    struct index *index = calloc(1, sizeof *index);
    if (!index)
        return FAIL_MEMORY(err);
    index->folder = folder;
    pthread_rwlock_init(&index->map_lock, NULL);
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
    free(index);
}

/* A value is a checksum of its key and body, then the body. */
static uint64_t record_checksum(struct key key, const uint8_t *body, size_t size) {
    return hash_checksum(body, size, hash_checksum(key.bytes, key.size, size) * 3);
}

int entry_decode(struct raw_entry entry, const ProtobufCMessageDescriptor *type, void *record,
                 struct error *err) {
    uint64_t stored;
    if (entry.value.size < sizeof stored)
        return FAIL(err, CODE_DAMAGED, "a record of the index is cut short");
    memcpy(&stored, entry.value.bytes, sizeof stored);
    const uint8_t *body = entry.value.bytes + sizeof stored;
    size_t size = entry.value.size - sizeof stored;
    if (stored != record_checksum(entry.key, body, size))
        return FAIL(err, CODE_DAMAGED, "a record of the index fails its checksum");
    ProtobufCMessage *message = protobuf_c_message_unpack(type, NULL, size, body);
    if (!message)
        return FAIL_MEMORY(err);
    *(void **)record = message;
    return CODE_OK;
}

void record_free(void *record) {
    protobuf_c_message_free_unpacked(record, NULL);
}

int txn_get(struct txn *txn, enum table_id table, struct key key,
            const ProtobufCMessageDescriptor *type, void *record, struct error *err) {
    MDB_val name = as_val(key), value;
    *(void **)record = NULL;
    int cause = mdb_get(txn->mdb, txn->index->tables[table], &name, &value);
    if (cause)
        return cause == MDB_NOTFOUND ? CODE_OK : read_failed(cause, err);
    return entry_decode((struct raw_entry){key, {value.mv_data, value.mv_size}}, type, record, err);
}

int txn_put(struct txn *txn, enum table_id table, struct key key, const ProtobufCMessage *record,
            struct error *err) {
    size_t size = protobuf_c_message_get_packed_size(record);
    MDB_val name = as_val(key), value = {.mv_size = sizeof(uint64_t) + size};
    int cause = mdb_put(txn->mdb, txn->index->tables[table], &name, &value, MDB_RESERVE);
    if (cause)
        return write_failed(txn, cause, err);
    uint8_t *body = (uint8_t *)value.mv_data + sizeof(uint64_t);
    protobuf_c_message_pack(record, body);
    uint64_t checksum = record_checksum(key, body, size);
    memcpy(value.mv_data, &checksum, sizeof checksum);
    return CODE_OK;
}

int txn_delete(struct txn *txn, enum table_id table, struct key key, struct error *err) {
    MDB_val name = as_val(key);
    int cause = mdb_del(txn->mdb, txn->index->tables[table], &name, NULL);
    return cause && cause != MDB_NOTFOUND ? write_failed(txn, cause, err) : CODE_OK;
}

static int move(struct txn *txn, enum table_id table, MDB_val key, MDB_cursor_op op,
                struct raw_entry *entry, struct error *err) {
    MDB_val value;
    int cause = txn->cursors[table]
                    ? 0
                    : mdb_cursor_open(txn->mdb, txn->index->tables[table], &txn->cursors[table]);
    if (!cause)
        cause = mdb_cursor_get(txn->cursors[table], &key, &value, op);
    *entry = (struct raw_entry){0};
    if (cause)
        return cause == MDB_NOTFOUND ? CODE_OK : read_failed(cause, err);
    *entry = (struct raw_entry){{key.mv_data, key.mv_size}, {value.mv_data, value.mv_size}};
    return CODE_OK;
}

int txn_seek(struct txn *txn, enum table_id table, struct key key, struct raw_entry *entry,
             struct error *err) {
    return move(txn, table, as_val(key), key.size ? MDB_SET_RANGE : MDB_FIRST, entry, err);
}

int txn_next(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err) {
    return move(txn, table, (MDB_val){0}, MDB_NEXT, entry, err);
}

int txn_last(struct txn *txn, enum table_id table, struct raw_entry *entry, struct error *err) {
    return move(txn, table, (MDB_val){0}, MDB_LAST, entry, err);
}
