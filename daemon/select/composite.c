#include "daemon/select/composite.h"

#include "daemon/base/task.h"
#include "daemon/catalog/store.h"
#include "proto/clock.h"

#include <stdlib.h>

#define MOST_LINGERING 8

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct composite *registry; /* The newest first. */
static unsigned forbidders;

/* Gives its place in the registry, if one should stop lingering. Needs the lock. */
static struct composite **find_surplus(void) {
    struct composite **oldest = NULL;
    unsigned idle = 0;
    for (struct composite **link = &registry; *link; link = &(*link)->next) {
        if ((*link)->references)
            continue;
        if (!(*link)->released_at || forbidders)
            return link;
        idle++;
        if (!oldest || (*link)->released_at < (*oldest)->released_at)
            oldest = link;
    }
    return idle > MOST_LINGERING ? oldest : NULL;
}

static void let_go(struct composite *composite) {
    bool lingers = composite->kind->lingers;
    for (size_t i = 0; lingers && i < composite->leaf_count; i++)
        lingers = store_lists(composite->leaves[i].dataset);
    pthread_mutex_lock(&registry_lock);
    composite->references--;
    composite->released_at = lingers ? clock_now() : 0;
    pthread_mutex_unlock(&registry_lock);
}

/* Composites among its parts are left for trim(). */
static void destroy(struct composite *composite) {
    snapshot_release(composite->snapshot);
    composite->kind->destroy(composite);
    for (struct part *part = composite->parts; part < composite->parts + composite->count; part++) {
        snapshot_release(part->snapshot);
        if (part->composite)
            let_go(part->composite);
        store_release(part->dataset);
    }
    free(composite->leaves);
    free(composite->owners);
    free(composite);
}

static void trim(void) {
    for (;;) {
        pthread_mutex_lock(&registry_lock);
        struct composite **link = find_surplus(), *surplus = link ? *link : NULL;
        if (link)
            *link = surplus->next;
        pthread_mutex_unlock(&registry_lock);
        if (!surplus)
            return;
        destroy(surplus);
    }
}

void composite_release(struct composite *composite) {
    if (!composite)
        return;
    let_go(composite);
    trim();
}

void part_release(struct part *part) {
    snapshot_release(part->snapshot);
    composite_release(part->composite);
    store_release(part->dataset);
    *part = (struct part){0};
}

static struct composite *find(struct hash hash, bool by_alias) {
    pthread_mutex_lock(&registry_lock);
    struct composite *found = registry;
    while (found && !hash_equal(by_alias ? found->alias : found->recipe, hash))
        found = found->next;
    if (found)
        found->references++;
    pthread_mutex_unlock(&registry_lock);
    return found;
}

struct composite *composite_find(struct hash alias) {
    return find(alias, true);
}

static struct hash recipe_of(const struct composite *composite) {
    struct hash recipe = hash_add(composite->digest, composite->alias);
    for (size_t i = 0; i < composite->count; i++) {
        const struct part *part = &composite->parts[i];
        const uint64_t place[] = {i, (uintptr_t)part->dataset, (uintptr_t)part->composite,
                                  part->snapshot->version->number};
        recipe = hash_add(recipe, hash_bytes(place, sizeof place));
    }
    return recipe;
}

static int make_and_register(struct composite *fresh, struct error *err) {
    TRY(composite_blocks_init(fresh, err));
    TRY(fresh->kind->make(fresh, err));
    pthread_mutex_lock(&registry_lock);
    fresh->references = 1;
    fresh->next = registry;
    registry = fresh;
    pthread_mutex_unlock(&registry_lock);
    return CODE_OK;
}

int composite_acquire(struct composite *fresh, struct composite **out, struct error *err) {
    fresh->recipe = recipe_of(fresh);
    struct task task = {.owner = &registry, .recipe = fresh->recipe, .what = fresh->kind->what};
    struct composite *found = NULL;
    int code = task_begin(&task, err);
    if (code == CODE_OK) {
        found = find(fresh->recipe, false);
        code = found ? CODE_OK : make_and_register(fresh, err);
        task_end(&task);
    }
    if (code == CODE_OK)
        *out = found ? found : fresh;
    if (code != CODE_OK || found) {
        destroy(fresh);
        trim();
    }
    return code;
}

void composite_count_streams(const struct composite *composite, int change) {
    for (size_t i = 1; composite && i < composite->leaf_count; i++)
        if (composite->leaves[i].dataset != composite->leaves[0].dataset)
            composite->leaves[i].dataset->streams += (unsigned)change;
}

void composites_forbid_lingering(void) {
    pthread_mutex_lock(&registry_lock);
    forbidders++;
    pthread_mutex_unlock(&registry_lock);
    trim();
}

void composites_allow_lingering(void) {
    pthread_mutex_lock(&registry_lock);
    forbidders--;
    pthread_mutex_unlock(&registry_lock);
}

void composites_drop_lingering(void) {
    composites_forbid_lingering();
    composites_allow_lingering();
}
