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

struct lineup {
    struct lineup *next; /* The registry's lock guards these three. */
    unsigned references;
    struct hash recipe;

    bool settled; /* The task of settling sets these. */
    struct lineup_settings settings;
    uint32_t *numbers, *sizes;

    pthread_mutex_t lock; /* Guards the next two. Never held while planning. */
    struct epoch_plan *epochs;
    unsigned plan_count; /* With those that are being made. */

    struct receipt receipt;
};

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct lineup *registry;

int lineup_charge(struct budget *budget, uint64_t samples, struct receipt *receipt,
                  struct error *err) {
    return budget_charge(budget, samples * BYTES_PER_SAMPLE, "the plan of an epoch's samples",
                         receipt, err);
}

static bool settle(struct lineup *lineup) {
    struct lineup_settings *settings = &lineup->settings;
    struct bucketing *bucketing = &settings->bucketing;
    if (settings->packs) {
        struct packing packing = settings->packing;
        packing.lengths = lineup->numbers;
        if ((settings->samples_per_step &&
             !packing_derive(&packing, settings->samples_per_step, settings->ranks)) ||
            !packing_settle(&packing))
            return false;
        settings->packing = packing;
        return true;
    }
    bucketing->bucket_of = lineup->numbers;
    bucketing->sizes = lineup->sizes = calloc(bucketing->buckets, sizeof(uint32_t));
    for (uint32_t i = 0; lineup->sizes && i < bucketing->sequence.count; i++)
        lineup->sizes[lineup->numbers[i]]++;
    return lineup->sizes != NULL;
}

int lineup_acquire(const struct lineup_settings *settings, uint32_t *numbers,
                   struct receipt receipt, struct lineup **out, struct error *err) {
    struct hash recipe = hash_bytes(settings, sizeof *settings);
    pthread_mutex_lock(&registry_lock);
    struct lineup *lineup = registry;
    while (lineup && !hash_equal(lineup->recipe, recipe))
        lineup = lineup->next;
    if (!lineup && (lineup = calloc(1, sizeof *lineup))) {
        *lineup = (struct lineup){.next = registry,
                                  .recipe = recipe,
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .settings = *settings,
                                  .numbers = numbers,
                                  .receipt = receipt};
        registry = lineup;
    } else {
        free(numbers);
        budget_refund(&receipt);
    }
    if (lineup)
        lineup->references++;
    pthread_mutex_unlock(&registry_lock);
    if (!lineup)
        return FAIL_MEMORY(err);

    struct task task = {.owner = lineup, .what = "sizing the batches"};
    int code = task_begin(&task, err);
    if (code == CODE_OK) {
        lineup->settled = lineup->settled || settle(lineup);
        code = lineup->settled ? CODE_OK : FAIL_MEMORY(err);
        task_end(&task);
    }
    if (code == CODE_OK)
        *out = lineup;
    else
        lineup_release(lineup);
    return code;
}

void lineup_release(struct lineup *lineup) {
    if (!lineup)
        return;
    pthread_mutex_lock(&registry_lock);
    struct lineup **link = &registry;
    while (*link != lineup)
        link = &(*link)->next;
    bool last = --lineup->references == 0;
    if (last)
        *link = lineup->next;
    pthread_mutex_unlock(&registry_lock);
    if (!last)
        return;
    pthread_mutex_destroy(&lineup->lock);
    budget_refund(&lineup->receipt);
    free(lineup->numbers);
    free(lineup->sizes);
    free(lineup);
}

struct hash lineup_recipe(const struct lineup *lineup) {
    return lineup->recipe;
}

const struct sequence *lineup_sequence(const struct lineup *lineup) {
    const struct lineup_settings *settings = &lineup->settings;
    return settings->packs ? &settings->packing.sequence : &settings->bucketing.sequence;
}

const struct bucketing *lineup_bucketing(const struct lineup *lineup) {
    return lineup->settings.packs ? NULL : &lineup->settings.bucketing;
}

const struct packing *lineup_packing(const struct lineup *lineup) {
    return lineup->settings.packs ? &lineup->settings.packing : NULL;
}

static void free_plan(struct epoch_plan *plan) {
    schedule_destroy(&plan->schedule);
    budget_refund(&plan->receipt);
    free(plan);
}

static const struct schedule *share_plan(struct lineup *lineup, uint64_t epoch) {
    pthread_mutex_lock(&lineup->lock);
    struct epoch_plan *plan = lineup->epochs;
    while (plan && plan->epoch != epoch)
        plan = plan->next;
    if (plan)
        plan->references++;
    pthread_mutex_unlock(&lineup->lock);
    return plan ? &plan->schedule : NULL;
}

static int make_plan(struct lineup *lineup, uint64_t epoch, const struct schedule **schedule,
                     struct error *err) {
    const struct lineup_settings *settings = &lineup->settings;
    struct epoch_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return FAIL_MEMORY(err);
    plan->epoch = epoch;
    plan->references = 1;
    pthread_mutex_lock(&lineup->lock);
    unsigned others = lineup->plan_count++;
    pthread_mutex_unlock(&lineup->lock);
    int code = CODE_OK;
    if (others >= SCHEDULES_PAID_FOR)
        code = budget_charge(lineup->receipt.budget,
                             lineup->receipt.bytes / BYTES_PER_SAMPLE * SCHEDULE_BYTES_PER_SAMPLE,
                             "the plan of another epoch", &plan->receipt, err);
    if (code == CODE_OK &&
        !(settings->packs ? packing_schedule(&settings->packing, epoch, &plan->schedule)
                          : bucketing_schedule(&settings->bucketing, epoch, &plan->schedule)))
        code = FAIL_MEMORY(err);
    pthread_mutex_lock(&lineup->lock);
    if (code == CODE_OK) {
        plan->next = lineup->epochs;
        lineup->epochs = plan;
        *schedule = &plan->schedule;
    } else {
        lineup->plan_count--;
    }
    pthread_mutex_unlock(&lineup->lock);
    if (code != CODE_OK)
        free_plan(plan);
    return code;
}

int lineup_enter(struct lineup *lineup, uint64_t epoch, const struct schedule **schedule,
                 struct error *err) {
    if (*schedule && ((const struct epoch_plan *)*schedule)->epoch == epoch)
        return CODE_OK;
    lineup_leave(lineup, schedule);
    if ((*schedule = share_plan(lineup, epoch)))
        return CODE_OK;
    struct task task = {
        .owner = lineup, .recipe = hash_bytes(&epoch, sizeof epoch), .what = "planning an epoch"};
    TRY(task_begin(&task, err));
    *schedule = share_plan(lineup, epoch);
    int code = *schedule ? CODE_OK : make_plan(lineup, epoch, schedule, err);
    task_end(&task);
    return code;
}

void lineup_leave(struct lineup *lineup, const struct schedule **schedule) {
    if (!*schedule)
        return;
    pthread_mutex_lock(&lineup->lock);
    struct epoch_plan **link = &lineup->epochs, *plan = (struct epoch_plan *)*schedule;
    while (*link != plan)
        link = &(*link)->next;
    bool last = --plan->references == 0;
    if (last) {
        *link = plan->next;
        lineup->plan_count--;
    }
    pthread_mutex_unlock(&lineup->lock);
    if (last)
        free_plan(plan);
    *schedule = NULL;
}
