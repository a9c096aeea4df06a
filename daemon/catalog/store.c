/* A dataset appears and disappears by renaming its folder, so a crash leaves it whole or absent.
 * Folders on their way in or out have a hidden name, and are swept away at the next start. Where
 * two folders cannot be swapped in one step, the old one first steps aside, under a name from which
 * the next start can put it back.
 *
 * The store's lock is never held while waiting for a write, so a busy disk holds up only those who
 * want the very dataset that is being made or removed. */
#include "daemon/catalog/store.h"

#include "daemon/catalog/store_root.h"
#include "proto/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRANSIT_PREFIX ".transit-"
#define ASIDE_PREFIX ".aside-"
#define IDLE_DATASETS_KEPT 32
#define REMOVE_PATIENCE_SECONDS 2

/* A name whose folder one thread is working on, without the lock. */
struct hold {
    const char *name;
    bool changes; /* It does more than open or close the dataset. */
    struct hold *next;
};

struct store {
    struct store_root root;
    pthread_mutex_t lock;
    pthread_cond_t released;
    struct buffer open; /* LMDB forbids opening a file twice, so each dataset is here once. */
    struct hold *holds;
    void *summaries; /* Of datasets that have been open, and are neither open nor held now. */
};

static void close_dataset(struct dataset *dataset) {
    struct policy *policy = dataset->policy;
    dataset_close(dataset);
    policy_free(policy);
}

static struct dataset **open_datasets(struct store *store, size_t *count) {
    *count = BUFFER_COUNT(store->open, struct dataset *);
    return store->open.data;
}

/* The dataset's name, if this is a folder that has stepped aside. */
static const char *name_aside(const char *name) {
    size_t prefix = strlen(ASIDE_PREFIX);
    return strncmp(name, ASIDE_PREFIX, prefix) == 0 ? name + prefix : NULL;
}

static int sweep(int folder, const char *name, void *err) {
    const char *dataset = name_aside(name);
    if (dataset && renameat(folder, name, folder, dataset) == 0)
        return files_sync(folder, err);
    if (dataset && errno != ENOTEMPTY && errno != EEXIST) /* Those mean that it was replaced. */
        return FAIL_ERRNO(err, "cannot put back dataset %s after an interrupted compaction",
                          quote(dataset).text);
    if (dataset || strncmp(name, TRANSIT_PREFIX, strlen(TRANSIT_PREFIX)) == 0)
        files_remove_folder(folder, name, NULL);
    return CODE_OK;
}

int store_open(const char *path, struct store **out, struct error *err) {
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_MEMORY(err);
    pthread_mutex_init(&store->lock, NULL);
    pthread_cond_init(&store->released, NULL);
    int code = store_root_open(&store->root, path, err);
    if (code == CODE_OK)
        code = files_each(store->root.datasets, sweep, err, err);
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
        close_dataset(datasets[i]);
    buffer_free(&store->open);
    summaries_free(&store->summaries);
    store_root_close(&store->root);
    pthread_cond_destroy(&store->released);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

const char *store_path(const struct store *store) {
    return store->root.path;
}

int store_folder(const struct store *store) {
    return store->root.folder;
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
    const char *aside = name_aside(name);
    name = aside ? aside : name;
    if (text_check_dataset_name(name, strlen(name), NULL) != CODE_OK ||
        (!aside && !exists(folder, name)))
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
    TRY(files_each(store->root.datasets, list_one, &listing, err));
    struct dataset_name *all = names->data;
    size_t count = BUFFER_COUNT(*names, struct dataset_name), kept = 0;
    if (count)
        qsort(all, count, sizeof *all, compare_names);
    for (size_t i = 0; i < count; i++) /* One that is being replaced may have two folders. */
        if (!kept || strcmp(all[kept - 1].text, all[i].text) != 0)
            all[kept++] = all[i];
    names->size = kept * sizeof *all;
    return CODE_OK;
}

static int not_found(const char *name, struct error *err) {
    return FAIL(err, CODE_NOT_FOUND, "there is no dataset %s", quote(name).text);
}

int store_take_name(struct dataset_name *name, const void *bytes, size_t size, struct error *err) {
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
static int create_hidden(int parent, const struct dataset_spec *spec, struct path *transit,
                         int *folder, struct error *err) {
    TRY(transit_name(transit, err));
    if (mkdirat(parent, transit->text, 0700) != 0)
        return FAIL_WRITE(err, parent, errno, "a new dataset");
    *folder = files_open_folder(parent, transit->text);
    int code = *folder < 0 ? FAIL_ERRNO(err, "cannot open a new dataset's folder")
                           : dataset_format(*folder, spec, err);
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

static int create(int parent, const char *name, const struct dataset_spec *spec,
                  struct error *err) {
    struct path transit;
    int folder;
    TRY(create_hidden(parent, spec, &transit, &folder, err));
    close(folder);
    return unhide(parent, transit.text, name, err);
}

static struct dataset *find_open(struct store *store, const char *name) {
    size_t count;
    struct dataset **datasets = open_datasets(store, &count);
    for (size_t i = 0; i < count; i++)
        if (!datasets[i]->is_hidden && strcmp(datasets[i]->name, name) == 0)
            return datasets[i];
    return NULL;
}

static struct dataset *take_open(struct store *store, struct dataset *dataset) {
    size_t count;
    struct dataset **datasets = open_datasets(store, &count), **entry = datasets;
    while (*entry != dataset)
        entry++;
    *entry = datasets[count - 1];
    store->open.size -= sizeof(struct dataset *);
    return dataset;
}

static const struct hold *find_hold(const struct store *store, const char *name) {
    const struct hold *hold = store->holds;
    while (hold && strcmp(hold->name, name) != 0)
        hold = hold->next;
    return hold;
}

/* Gives up the lock for the name, once nobody else holds that. */
static void hold_name(struct store *store, struct hold *hold) {
    while (find_hold(store, hold->name))
        pthread_cond_wait(&store->released, &store->lock);
    summaries_drop(&store->summaries, hold->name);
    hold->next = store->holds;
    store->holds = hold;
    pthread_mutex_unlock(&store->lock);
}

/* Gives up the name for the lock. */
static void let_go(struct store *store, const struct hold *hold) {
    pthread_mutex_lock(&store->lock);
    struct hold **link = &store->holds;
    while (*link != hold)
        link = &(*link)->next;
    *link = hold->next;
    pthread_cond_broadcast(&store->released);
}

static int open_folder(struct store *store, const char *name, struct dataset **out,
                       struct error *err) {
    struct dataset *dataset;
    int folder = files_open_folder(store->root.datasets, name);
    if (folder < 0)
        return FAIL_ERRNO(err, "cannot open the folder of dataset %s", quote(name).text);
    TRY(dataset_open(folder, name, &dataset, err));
    dataset->store = store;
    int code = policy_load(dataset, err);
    if (code == CODE_OK)
        *out = dataset;
    else
        close_dataset(dataset);
    return code;
}

struct opening {
    const char *name;
    const struct dataset_spec *spec;
    struct summary *summary; /* If set, a kept summary will do instead of the dataset. */
    bool made;
    struct dataset *dataset;
};

static int open_locked(struct store *store, struct opening *opening, struct error *err) {
    const char *name = opening->name;
    const struct hold *other;
    while (!(opening->dataset = find_open(store, name)) && (other = find_hold(store, name))) {
        if (opening->summary && other->changes)
            return not_found(name, err);
        pthread_cond_wait(&store->released, &store->lock);
    }
    if (opening->dataset ||
        (opening->summary && summaries_find(&store->summaries, name, opening->summary)))
        return CODE_OK;
    struct hold hold = {name, !exists(store->root.datasets, name), NULL};
    if (hold.changes && !opening->spec)
        return not_found(name, err);
    hold_name(store, &hold);
    int code = hold.changes ? create(store->root.datasets, name, opening->spec, err) : CODE_OK;
    opening->made = hold.changes && code == CODE_OK;
    if (code == CODE_OK)
        code = open_folder(store, name, &opening->dataset, err);
    let_go(store, &hold);
    if (code != CODE_OK || buffer_append(&store->open, &opening->dataset, sizeof(struct dataset *)))
        return code;
    close_dataset(opening->dataset);
    return FAIL_MEMORY(err);
}

static int refer(struct store *store, struct opening *opening, struct dataset **out,
                 struct error *err) {
    pthread_mutex_lock(&store->lock);
    int code = open_locked(store, opening, err);
    if (code == CODE_OK && opening->dataset) {
        opening->dataset->references++;
        *out = opening->dataset;
    }
    pthread_mutex_unlock(&store->lock);
    return code;
}

int store_obtain(struct store *store, const char *name, const struct dataset_spec *spec,
                 struct dataset **out, bool *made, struct error *err) {
    struct opening opening = {.name = name, .spec = spec};
    int code = refer(store, &opening, out, err);
    *made = opening.made;
    return code;
}

int store_acquire(struct store *store, const void *name, size_t name_size,
                  const struct dataset_spec *spec, struct dataset **out, struct error *err) {
    struct dataset_name checked;
    TRY(store_take_name(&checked, name, name_size, err));
    return refer(store, &(struct opening){.name = checked.text, .spec = spec}, out, err);
}

int store_peek(struct store *store, const char *name, struct summary *summary, struct error *err) {
    struct dataset *dataset = NULL;
    TRY(refer(store, &(struct opening){.name = name, .summary = summary}, &dataset, err));
    int code = dataset ? summary_make(dataset, summary, err) : CODE_OK;
    store_release(dataset);
    return code;
}

/* The one that has been idle for longest, if too many are. */
static struct dataset *find_surplus(struct store *store) {
    size_t count, idle = 0;
    struct dataset **datasets = open_datasets(store, &count), *oldest = NULL;
    for (size_t i = 0; i < count; i++) {
        if (datasets[i]->references || find_hold(store, datasets[i]->name))
            continue;
        idle++;
        if (!oldest || datasets[i]->released_at < oldest->released_at)
            oldest = datasets[i];
    }
    return idle > IDLE_DATASETS_KEPT ? oldest : NULL;
}

static void retire_locked(struct store *store, struct dataset *dataset) {
    struct dataset_name name;
    struct summary summary;
    memcpy(name.text, dataset->name, sizeof name.text);
    struct hold hold = {name.text, false, NULL};
    take_open(store, dataset);
    hold_name(store, &hold);
    bool has_summary = summary_make(dataset, &summary, NULL) == CODE_OK;
    close_dataset(dataset);
    let_go(store, &hold);
    if (has_summary)
        summaries_keep(&store->summaries, &summary);
}

void store_release(struct dataset *dataset) {
    if (!dataset)
        return;
    struct store *store = dataset->store;
    pthread_mutex_lock(&store->lock);
    bool is_over = --dataset->references == 0 && dataset->is_hidden;
    if (is_over)
        take_open(store, dataset);
    dataset->released_at = clock_now();
    pthread_cond_broadcast(&store->released);
    struct dataset *surplus = find_surplus(store);
    if (surplus)
        retire_locked(store, surplus);
    pthread_mutex_unlock(&store->lock);
    if (is_over)
        store_abandon(dataset);
}

bool store_lists(const struct dataset *dataset) {
    pthread_mutex_lock(&dataset->store->lock);
    bool listed = !dataset->is_hidden;
    pthread_mutex_unlock(&dataset->store->lock);
    return listed;
}

/* Loaders that still read the files from before a compaction count too. */
static int check_unused(struct store *store, const struct dataset *dataset, const char *name,
                        bool removes, struct error *err) {
    size_t count;
    struct dataset **datasets = open_datasets(store, &count);
    unsigned references = 0, streams = 0, writers = 0;
    for (size_t i = 0; dataset && i < count; i++) {
        if (strcmp(datasets[i]->name, name) != 0 ||
            memcmp(datasets[i]->id, dataset->id, sizeof dataset->id) != 0)
            continue;
        references += datasets[i]->references;
        streams += datasets[i]->streams;
        writers += datasets[i]->writers;
    }
    if (!references)
        return CODE_OK;
    return FAIL(err, CODE_BUSY,
                "dataset %s is in use (loaders: %u, writers: %u); close them first%s whose they "
                "are with `latentctl status`%s",
                quote(name).text, streams, writers, removes ? ", see" : ", and see",
                removes ? ", or force the removal" : "");
}

/* Waits a moment: a client that has just died is still being cleaned up after. */
static int await_unused(struct store *store, const char *name, const char *new_name, bool force,
                        struct error *err) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += REMOVE_PATIENCE_SECONDS;
    for (bool late = false;;) {
        while (find_hold(store, name) || (new_name && find_hold(store, new_name)))
            pthread_cond_wait(&store->released, &store->lock);
        int code =
            force ? CODE_OK : check_unused(store, find_open(store, name), name, !new_name, err);
        if (code == CODE_OK || late)
            return code;
        late = pthread_cond_timedwait(&store->released, &store->lock, &deadline) != 0;
    }
}

/* If the dataset is open, gives a reference to it, and its release deletes the folder. */
static int unlist_locked(struct store *store, const char *name, const uint8_t *id,
                         const struct path *transit, struct dataset **out, struct error *err) {
    int parent = store->root.datasets;
    struct dataset *dataset = find_open(store, name);
    if (!exists(parent, name))
        return not_found(name, err);
    if (id && (!dataset || memcmp(dataset->id, id, sizeof dataset->id) != 0))
        return FAIL(err, CODE_BUSY, "dataset %s has just been replaced; look at it, and try again",
                    quote(name).text);
    if ((*out = dataset)) {
        dataset->references++;
        dataset->is_hidden = true;
        dataset->hidden_name = *transit;
    }
    struct hold hold = {name, true, NULL};
    hold_name(store, &hold);
    bool moved = renameat(parent, name, parent, transit->text) == 0;
    int code = moved ? files_sync(parent, err)
                     : FAIL_ERRNO(err, "cannot remove dataset %s", quote(name).text);
    let_go(store, &hold);
    if (dataset)
        dataset->is_hidden = moved;
    return code;
}

int store_delete(struct store *store, const char *name, const uint8_t *id, bool force,
                 struct error *err) {
    struct path transit;
    struct dataset *dataset = NULL;
    TRY(transit_name(&transit, err));
    pthread_mutex_lock(&store->lock);
    int code = await_unused(store, name, NULL, force, err);
    if (code == CODE_OK)
        code = unlist_locked(store, name, id, &transit, &dataset, err);
    pthread_mutex_unlock(&store->lock);
    if (code == CODE_OK && !dataset)
        return files_remove_folder(store->root.datasets, transit.text, err);
    store_release(dataset);
    return code;
}

/* An open dataset has its name in it, so it is closed first. */
static int rename_locked(struct store *store, const char *name, const uint8_t *id,
                         const char *new_name, struct error *err) {
    int parent = store->root.datasets;
    struct dataset *dataset = find_open(store, name);
    if (!dataset || memcmp(dataset->id, id, sizeof dataset->id) != 0)
        return FAIL(err, CODE_BUSY, "dataset %s has just been replaced; look at it, and try again",
                    quote(name).text);
    TRY(store_check_free(store, new_name, strlen(new_name), err));
    struct hold old = {name, false, NULL}, new = {new_name, true, store->holds};
    take_open(store, dataset);
    store->holds = &new;
    hold_name(store, &old);
    close_dataset(dataset);
    int code = renameat(parent, name, parent, new_name) == 0
                   ? files_sync(parent, err)
                   : FAIL_ERRNO(err, "cannot rename dataset %s", quote(name).text);
    let_go(store, &new);
    pthread_mutex_unlock(&store->lock);
    let_go(store, &old);
    return code;
}

int store_rename(struct store *store, const char *name, const uint8_t *id, const char *new_name,
                 struct error *err) {
    pthread_mutex_lock(&store->lock);
    int code = await_unused(store, name, new_name, false, err);
    if (code == CODE_OK)
        code = rename_locked(store, name, id, new_name, err);
    pthread_mutex_unlock(&store->lock);
    return code;
}

int store_begin(struct store *store, const struct dataset_spec *spec, struct dataset **out,
                struct error *err) {
    struct path transit;
    int folder;
    TRY(create_hidden(store->root.datasets, spec, &transit, &folder, err));
    int code = dataset_open(folder, transit.text, out, err);
    if (code != CODE_OK) {
        files_remove_folder(store->root.datasets, transit.text, NULL);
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
    int parent = hidden->store->root.datasets;
    struct path name = hidden->hidden_name;
    close_dataset(hidden);
    files_remove_folder(parent, name.text, NULL);
}

int store_check_free(struct store *store, const void *name, size_t name_size, struct error *err) {
    struct dataset_name checked;
    TRY(store_take_name(&checked, name, name_size, err));
    if (exists(store->root.datasets, checked.text))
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
    int code = store_take_name(&checked, name, name_size, err);
    if (code == CODE_OK) {
        struct hold hold = {checked.text, true, NULL};
        pthread_mutex_lock(&store->lock);
        hold_name(store, &hold);
        if ((code = store_check_free(store, name, name_size, err)) == CODE_OK)
            code = unhide(store->root.datasets, transit.text, checked.text, err);
        let_go(store, &hold);
        pthread_mutex_unlock(&store->lock);
    }
    if (code != CODE_OK)
        files_remove_folder(store->root.datasets, transit.text, NULL);
    return code;
}

/* Gives the folder `transit` the name, and sets `transit` to where the old folder is then. Leaves
 * errno if it cannot. */
static bool swap_folders(int parent, struct path *transit, const char *name) {
    if (renameat2(parent, transit->text, parent, name, RENAME_EXCHANGE) == 0)
        return true;
    struct path aside;
    snprintf(aside.text, sizeof aside.text, ASIDE_PREFIX "%s", name);
    if (renameat(parent, name, parent, aside.text) != 0)
        return false;
    if (fsync(parent) != 0 || renameat(parent, transit->text, parent, name) != 0) {
        int cause = errno;
        renameat(parent, aside.text, parent, name);
        errno = cause;
        return false;
    }
    /* The old folder may be swept away only once the new one's name is durable. */
    if (fsync(parent) != 0 || renameat(parent, aside.text, parent, transit->text) != 0)
        *transit = aside;
    return true;
}

int store_replace(struct dataset *old, struct dataset *hidden, struct error *err) {
    struct store *store = old->store;
    struct path transit = hidden->hidden_name;
    int parent = store->root.datasets;
    dataset_close(hidden);
    struct hold hold = {old->name, true, NULL};
    pthread_mutex_lock(&store->lock);
    hold_name(store, &hold);
    bool listed = store_lists(old);
    bool swapped = listed && swap_folders(parent, &transit, old->name);
    int code = swapped ? files_sync(parent, err)
               : listed
                   ? FAIL_ERRNO(err, "cannot swap the folders of dataset %s", quote(old->name).text)
                   : not_found(old->name, err);
    let_go(store, &hold);
    if (swapped) {
        old->is_hidden = true;
        old->hidden_name = transit;
    }
    pthread_mutex_unlock(&store->lock);
    if (!swapped)
        files_remove_folder(parent, transit.text, NULL);
    return code;
}
