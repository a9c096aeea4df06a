/* A dataset appears and disappears by renaming its folder, so a crash leaves it whole or absent.
 * Folders on their way in or out have a hidden name, and are swept away at the next start. */
#include "daemon/store/store.h"

#include "daemon/store/home.h"
#include "proto/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRANSIT_PREFIX ".transit-"
#define IDLE_DATASETS_KEPT 32
#define REMOVE_PATIENCE_SECONDS 2

struct store {
    struct home home;
    pthread_mutex_t lock;
    pthread_cond_t released;
    struct buffer open; /* LMDB forbids opening a file twice, so each dataset is here once. */
};

static struct dataset **open_datasets(struct store *store, size_t *count) {
    *count = BUFFER_COUNT(store->open, struct dataset *);
    return store->open.data;
}

static int sweep(int folder, const char *name, void *context) {
    (void)context;
    if (strncmp(name, TRANSIT_PREFIX, strlen(TRANSIT_PREFIX)) == 0)
        files_remove_folder(folder, name, NULL);
    return CODE_OK;
}

int store_open(const char *path, struct store **out, struct error *err) {
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_MEMORY(err);
    pthread_mutex_init(&store->lock, NULL);
    pthread_cond_init(&store->released, NULL);
    int code = home_open(&store->home, path, err);
    if (code == CODE_OK)
        code = files_each(store->home.datasets, sweep, NULL, err);
    if (code != CODE_OK) {
        store_close(store);
        return code;
    }
    *out = store;
    return CODE_OK;
}

void store_close(struct store *store) {
    if (!store)
        return;
    size_t count;
    struct dataset **datasets = open_datasets(store, &count);
    for (size_t i = 0; i < count; i++)
        dataset_close(datasets[i]);
    buffer_free(&store->open);
    home_close(&store->home);
    pthread_cond_destroy(&store->released);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

const char *store_path(const struct store *store) {
    return store->home.path;
}

int store_folder(const struct store *store) {
    return store->home.folder;
}

static bool exists(int folder, const char *name) {
    struct path index;
    snprintf(index.text, sizeof index.text, "%s/" INDEX_FILE, name);
    return faccessat(folder, index.text, F_OK, 0) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

struct listing {
    struct buffer *names;
    struct error *err;
};

static int list_one(int folder, const char *name, void *context) {
    const struct listing *listing = context;
    if (text_check_dataset_name(name, strlen(name), NULL) != CODE_OK || !exists(folder, name))
        return CODE_OK;
    struct dataset_name entry = {""};
    snprintf(entry.text, sizeof entry.text, "%s", name);
    return buffer_append(listing->names, &entry, sizeof entry) ? CODE_OK
                                                               : FAIL_MEMORY(listing->err);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

int store_list(struct store *store, struct buffer *names, struct error *err) {
    struct listing listing = {names, err};
    TRY(files_each(store->home.datasets, list_one, &listing, err));
    if (names->size)
        qsort(names->data, BUFFER_COUNT(*names, struct dataset_name), sizeof(struct dataset_name),
              compare_names);
    return CODE_OK;
}

static int not_found(struct store *store, const char *name, struct error *err) {
    struct buffer names = {0};
    struct phrase others = {""};
    store_list(store, &names, NULL);
    for (size_t i = 0; i < BUFFER_COUNT(names, struct dataset_name); i++)
        phrase_list_add(&others, quote(((struct dataset_name *)names.data)[i].text).text);
    buffer_free(&names);
    return FAIL(err, CODE_NOT_FOUND, "there is no dataset %s; the store has %s", quote(name).text,
                *others.text ? others.text : "none");
}

static int take_name(struct dataset_name *name, const void *bytes, size_t size, struct error *err) {
    TRY(text_check_dataset_name(bytes, size, err));
    memcpy(name->text, bytes, size);
    name->text[size] = '\0';
    return CODE_OK;
}

static int transit_name(struct path *name, struct error *err) {
    uint8_t random[8];
    TRY(files_random(random, sizeof random, err));
    snprintf(name->text, sizeof name->text, TRANSIT_PREFIX "%.16s",
             phrase_hex(random, sizeof random).text);
    return CODE_OK;
}

/* Gives the folder's descriptor. */
static int create_hidden(int parent, const struct birth *birth, struct path *transit, int *folder,
                         struct error *err) {
    TRY(transit_name(transit, err));
    if (mkdirat(parent, transit->text, 0700) != 0)
        return FAIL_WRITE(err, parent, errno, "a new dataset");
    *folder = files_open_folder(parent, transit->text);
    int code = *folder < 0 ? FAIL_ERRNO(err, "cannot open a new dataset's folder")
                           : dataset_format(*folder, birth, err);
    if (code != CODE_OK && *folder >= 0)
        close(*folder);
    if (code != CODE_OK)
        files_remove_folder(parent, transit->text, NULL);
    return code;
}

static int unhide(int parent, const char *transit, const char *name, struct error *err) {
    if (renameat(parent, transit, parent, name) == 0)
        return files_sync(parent, err);
    int code = FAIL_ERRNO(err, "cannot make the folder of dataset %s", quote(name).text);
    files_remove_folder(parent, transit, NULL);
    return code;
}

static int create(int parent, const char *name, const struct birth *birth, struct error *err) {
    struct path transit;
    int folder;
    TRY(create_hidden(parent, birth, &transit, &folder, err));
    close(folder);
    return unhide(parent, transit.text, name, err);
}

static struct dataset **find_open(struct store *store, const char *name) {
    size_t count;
    struct dataset **datasets = open_datasets(store, &count);
    for (size_t i = 0; i < count; i++)
        if (strcmp(datasets[i]->name, name) == 0)
            return &datasets[i];
    return NULL;
}

static struct dataset *take_open(struct store *store, struct dataset **entry) {
    size_t count;
    struct dataset **datasets = open_datasets(store, &count), *taken = *entry;
    *entry = datasets[count - 1];
    store->open.size -= sizeof(struct dataset *);
    return taken;
}

static int acquire_locked(struct store *store, const char *name, const struct birth *birth,
                          struct dataset **out, struct error *err) {
    struct dataset **entry = find_open(store, name);
    if (entry) {
        *out = *entry;
        return CODE_OK;
    }
    if (!exists(store->home.datasets, name)) {
        if (!birth)
            return not_found(store, name, err);
        TRY(create(store->home.datasets, name, birth, err));
    }
    if (!buffer_reserve(&store->open, sizeof(struct dataset *)))
        return FAIL_MEMORY(err);
    int folder = files_open_folder(store->home.datasets, name);
    if (folder < 0)
        return FAIL_ERRNO(err, "cannot open the folder of dataset %s", quote(name).text);
    TRY(dataset_open(folder, name, out, err));
    (*out)->store = store;
    buffer_append(&store->open, out, sizeof(struct dataset *));
    return CODE_OK;
}

int store_acquire(struct store *store, const void *name, size_t name_size,
                  const struct birth *birth, struct dataset **out, struct error *err) {
    struct dataset_name checked;
    struct dataset *dataset = NULL;
    TRY(take_name(&checked, name, name_size, err));
    pthread_mutex_lock(&store->lock);
    int code = acquire_locked(store, checked.text, birth, &dataset, err);
    if (dataset) {
        dataset->references++;
        *out = dataset;
    }
    pthread_mutex_unlock(&store->lock);
    return code;
}

void store_release(struct dataset *dataset) {
    if (!dataset)
        return;
    struct store *store = dataset->store;
    pthread_mutex_lock(&store->lock);
    bool is_over = --dataset->references == 0 && dataset->is_hidden;
    dataset->released_at = clock_now();
    size_t count, idle = 0;
    struct dataset **datasets = open_datasets(store, &count), **oldest = NULL;
    for (size_t i = 0; i < count; i++) {
        if (datasets[i]->references)
            continue;
        idle++;
        if (!oldest || datasets[i]->released_at < (*oldest)->released_at)
            oldest = &datasets[i];
    }
    if (idle > IDLE_DATASETS_KEPT)
        dataset_close(take_open(store, oldest));
    pthread_cond_broadcast(&store->released);
    pthread_mutex_unlock(&store->lock);
    if (is_over)
        store_abandon(dataset);
}

/* Waits a moment first: a client that has just died is still being cleaned up after. */
static int unlist_locked(struct store *store, const char *name, const char *transit,
                         struct error *err) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += REMOVE_PATIENCE_SECONDS;
    struct dataset **entry;
    for (bool late = false; (entry = find_open(store, name)) && (*entry)->references;) {
        if (late)
            return FAIL(err, CODE_BUSY,
                        "dataset %s is in use (loaders: %u, writers: %u); close them first, or see "
                        "whose they are with `latentctl status`",
                        quote(name).text, (*entry)->streams, (*entry)->writers);
        late = pthread_cond_timedwait(&store->released, &store->lock, &deadline) != 0;
    }
    if (entry)
        dataset_close(take_open(store, entry));
    if (!exists(store->home.datasets, name))
        return not_found(store, name, err);
    if (renameat(store->home.datasets, name, store->home.datasets, transit) != 0)
        return FAIL_ERRNO(err, "cannot remove dataset %s", quote(name).text);
    return files_sync(store->home.datasets, err);
}

int store_remove(struct store *store, const void *name, size_t name_size, struct error *err) {
    struct dataset_name checked;
    struct path transit;
    TRY(take_name(&checked, name, name_size, err));
    TRY(transit_name(&transit, err));
    pthread_mutex_lock(&store->lock);
    int code = unlist_locked(store, checked.text, transit.text, err);
    pthread_mutex_unlock(&store->lock);
    return code == CODE_OK ? files_remove_folder(store->home.datasets, transit.text, err) : code;
}

int store_begin(struct store *store, const struct birth *birth, struct dataset **out,
                struct error *err) {
    struct path transit;
    int folder;
    TRY(create_hidden(store->home.datasets, birth, &transit, &folder, err));
    int code = dataset_open(folder, transit.text, out, err);
    if (code != CODE_OK) {
        files_remove_folder(store->home.datasets, transit.text, NULL);
        return code;
    }
    (*out)->store = store;
    (*out)->is_hidden = true;
    (*out)->hidden_name = transit;
    return CODE_OK;
}

void store_abandon(struct dataset *hidden) {
    if (!hidden)
        return;
    int parent = hidden->store->home.datasets;
    struct path name = hidden->hidden_name;
    dataset_close(hidden);
    files_remove_folder(parent, name.text, NULL);
}

int store_check_free(struct store *store, const void *name, size_t name_size, struct error *err) {
    struct dataset_name checked;
    TRY(take_name(&checked, name, name_size, err));
    if (exists(store->home.datasets, checked.text))
        return FAIL(err, CODE_CONFLICT,
                    "there is a dataset %s already; remove it, or choose another name",
                    quote(checked.text).text);
    return CODE_OK;
}

int store_publish(struct dataset *hidden, const void *name, size_t name_size, struct error *err) {
    struct store *store = hidden->store;
    struct path transit = hidden->hidden_name;
    struct dataset_name checked;
    dataset_close(hidden);
    pthread_mutex_lock(&store->lock);
    int code = take_name(&checked, name, name_size, err);
    if (code == CODE_OK && (code = store_check_free(store, name, name_size, err)) == CODE_OK)
        code = unhide(store->home.datasets, transit.text, checked.text, err);
    pthread_mutex_unlock(&store->lock);
    if (code != CODE_OK)
        files_remove_folder(store->home.datasets, transit.text, NULL);
    return code;
}

int store_replace(struct dataset *old, struct dataset *hidden, struct error *err) {
    struct store *store = old->store;
    struct path transit = hidden->hidden_name;
    int parent = store->home.datasets;
    dataset_close(hidden);
    pthread_mutex_lock(&store->lock);
    bool swapped = renameat2(parent, transit.text, parent, old->name, RENAME_EXCHANGE) == 0;
    int code =
        swapped ? files_sync(parent, err)
                : FAIL_ERRNO(err, "cannot swap the folders of dataset %s", quote(old->name).text);
    if (swapped) {
        take_open(store, find_open(store, old->name));
        old->is_hidden = true;
        old->hidden_name = transit;
    }
    pthread_mutex_unlock(&store->lock);
    if (!swapped)
        files_remove_folder(parent, transit.text, NULL);
    return code;
}
