#include "daemon/stream/samples/plan_cache.h"

#include "daemon/base/shared_memory.h"
#include "daemon/base/task.h"

#include <pthread.h>
#include <stdlib.h>

/* At most: a number for each sample, two schedules, and the scratch of making one. */
#define SCHEDULE_BYTES_PER_SAMPLE 8
#define SCHEDULES_PAID_FOR 2
#define BYTES_PER_SAMPLE (4 + SCHEDULES_PAID_FOR * SCHEDULE_BYTES_PER_SAMPLE + 8)

struct epoch_plan {
    struct schedule schedule; /* First, so that a schedule is its plan. */
    struct epoch_plan *next;
    uint64_t epoch;
    unsigned references;
    struct receipt receipt;
};

struct cached_plan {
    struct cached_plan *next; /* The registry's lock guards these three. */
    unsigned references;
    struct hash recipe;

    bool settled; /* The task of settling sets these. */
    struct plan_settings settings;
    uint32_t *numbers, *sizes;

    pthread_mutex_t lock; /* Guards the next two. Never held while planning. */
    struct epoch_plan *epochs;
    unsigned plan_count; /* With those that are being made. */

    struct receipt receipt;
};

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct cached_plan *registry;

int cached_plan_charge(struct budget *budget, uint64_t samples, struct receipt *receipt,
                       struct error *err) {
    return budget_charge(budget, samples * BYTES_PER_SAMPLE, "the plan of an epoch's samples",
                         receipt, err);
}

static bool settle(struct cached_plan *cached_plan) {
    struct plan_settings *settings = &cached_plan->settings;
    struct bucketing *bucketing = &settings->bucketing;
    if (settings->packs) {
        struct packing packing = settings->packing;
        packing.lengths = cached_plan->numbers;
        packing.blocks.starts = cached_plan->numbers + packing.sequence.count;
        if ((settings->samples_per_step &&
             !packing_derive(&packing, settings->samples_per_step, settings->ranks)) ||
            !packing_settle(&packing))
            return false;
        settings->packing = packing;
        return true;
    }
    bucketing->bucket_of = cached_plan->numbers;
    bucketing->batches = settings->batches_at ? cached_plan->numbers + settings->batches_at : NULL;
    bucketing->blocks.starts = cached_plan->numbers + bucketing->sequence.count;
    bucketing->sizes = cached_plan->sizes = calloc(bucketing->buckets, sizeof(uint32_t));
    for (uint32_t i = 0; cached_plan->sizes && i < bucketing->sequence.count; i++)
        cached_plan->sizes[cached_plan->numbers[i]]++;
    return cached_plan->sizes != NULL;
}

int cached_plan_acquire(const struct plan_settings *settings, uint32_t *numbers,
                        struct receipt receipt, struct cached_plan **out, struct error *err) {
    struct hash recipe = hash_bytes(settings, sizeof *settings);
    pthread_mutex_lock(&registry_lock);
    struct cached_plan *cached_plan = registry;
    while (cached_plan && !hash_equal(cached_plan->recipe, recipe))
        cached_plan = cached_plan->next;
    if (!cached_plan && (cached_plan = calloc(1, sizeof *cached_plan))) {
        *cached_plan = (struct cached_plan){.next = registry,
                                            .recipe = recipe,
                                            .lock = PTHREAD_MUTEX_INITIALIZER,
                                            .settings = *settings,
                                            .numbers = numbers,
                                            .receipt = receipt};
        registry = cached_plan;
    } else {
        free(numbers);
        budget_refund(&receipt);
    }
    if (cached_plan)
        cached_plan->references++;
    pthread_mutex_unlock(&registry_lock);
    if (!cached_plan)
        return FAIL_MEMORY(err);

    struct task task = {.owner = cached_plan, .what = "sizing the batches"};
    int code = task_begin(&task, err);
    if (code == CODE_OK) {
        cached_plan->settled = cached_plan->settled || settle(cached_plan);
        code = cached_plan->settled ? CODE_OK : FAIL_MEMORY(err);
        task_end(&task);
    }
    if (code == CODE_OK)
        *out = cached_plan;
    else
        cached_plan_release(cached_plan);
    return code;
}

void cached_plan_release(struct cached_plan *cached_plan) {
    if (!cached_plan)
        return;
    pthread_mutex_lock(&registry_lock);
    struct cached_plan **link = &registry;
    while (*link != cached_plan)
        link = &(*link)->next;
    bool last = --cached_plan->references == 0;
    if (last)
        *link = cached_plan->next;
    pthread_mutex_unlock(&registry_lock);
    if (!last)
        return;
    pthread_mutex_destroy(&cached_plan->lock);
    budget_refund(&cached_plan->receipt);
    free(cached_plan->numbers);
    free(cached_plan->sizes);
    free(cached_plan);
}

struct hash cached_plan_recipe(const struct cached_plan *cached_plan) {
    return cached_plan->recipe;
}

const struct sequence *cached_plan_sequence(const struct cached_plan *cached_plan) {
    const struct plan_settings *settings = &cached_plan->settings;
    return settings->packs ? &settings->packing.sequence : &settings->bucketing.sequence;
}

const struct bucketing *cached_plan_bucketing(const struct cached_plan *cached_plan) {
    return cached_plan->settings.packs ? NULL : &cached_plan->settings.bucketing;
}

const struct packing *cached_plan_packing(const struct cached_plan *cached_plan) {
    return cached_plan->settings.packs ? &cached_plan->settings.packing : NULL;
}

static void free_plan(struct epoch_plan *plan) {
    schedule_destroy(&plan->schedule);
    budget_refund(&plan->receipt);
    free(plan);
}

static const struct schedule *share_plan(struct cached_plan *cached_plan, uint64_t epoch) {
    pthread_mutex_lock(&cached_plan->lock);
    struct epoch_plan *plan = cached_plan->epochs;
    while (plan && plan->epoch != epoch)
        plan = plan->next;
    if (plan)
        plan->references++;
    pthread_mutex_unlock(&cached_plan->lock);
    return plan ? &plan->schedule : NULL;
}

static int make_plan(struct cached_plan *cached_plan, uint64_t epoch,
                     const struct schedule **schedule, struct error *err) {
    const struct plan_settings *settings = &cached_plan->settings;
    struct epoch_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return FAIL_MEMORY(err);
    plan->epoch = epoch;
    plan->references = 1;
    pthread_mutex_lock(&cached_plan->lock);
    unsigned others = cached_plan->plan_count++;
    pthread_mutex_unlock(&cached_plan->lock);
    int code = CODE_OK;
    if (others >= SCHEDULES_PAID_FOR)
        code =
            budget_charge(cached_plan->receipt.budget,
                          cached_plan->receipt.bytes / BYTES_PER_SAMPLE * SCHEDULE_BYTES_PER_SAMPLE,
                          "the plan of another epoch", &plan->receipt, err);
    if (code == CODE_OK &&
        !(settings->packs ? packing_schedule(&settings->packing, epoch, &plan->schedule)
                          : bucketing_schedule(&settings->bucketing, epoch, &plan->schedule)))
        code = FAIL_MEMORY(err);
    pthread_mutex_lock(&cached_plan->lock);
    if (code == CODE_OK) {
        plan->next = cached_plan->epochs;
        cached_plan->epochs = plan;
        *schedule = &plan->schedule;
    } else {
        cached_plan->plan_count--;
    }
    pthread_mutex_unlock(&cached_plan->lock);
    if (code != CODE_OK)
        free_plan(plan);
    return code;
}

int cached_plan_enter(struct cached_plan *cached_plan, uint64_t epoch,
                      const struct schedule **schedule, struct error *err) {
    if (*schedule && ((const struct epoch_plan *)*schedule)->epoch == epoch)
        return CODE_OK;
    cached_plan_leave(cached_plan, schedule);
    if ((*schedule = share_plan(cached_plan, epoch)))
        return CODE_OK;
    struct task task = {.owner = cached_plan,
                        .recipe = hash_bytes(&epoch, sizeof epoch),
                        .what = "planning an epoch"};
    TRY(task_begin(&task, err));
    *schedule = share_plan(cached_plan, epoch);
    int code = *schedule ? CODE_OK : make_plan(cached_plan, epoch, schedule, err);
    task_end(&task);
    return code;
}

void cached_plan_leave(struct cached_plan *cached_plan, const struct schedule **schedule) {
    if (!*schedule)
        return;
    pthread_mutex_lock(&cached_plan->lock);
    struct epoch_plan **link = &cached_plan->epochs, *plan = (struct epoch_plan *)*schedule;
    while (*link != plan)
        link = &(*link)->next;
    bool last = --plan->references == 0;
    if (last) {
        *link = plan->next;
        cached_plan->plan_count--;
    }
    pthread_mutex_unlock(&cached_plan->lock);
    if (last)
        free_plan(plan);
    *schedule = NULL;
}
