#include "daemon/base/task.h"

#include "proto/bounds.h"
#include "proto/clock.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#define FIRST_TELLING (3 * SECOND)
#define TELLING_PERIOD (5 * SECOND)
#define LOOKING_PERIOD (100 * MILLISECOND) /* Of a waiter, at whether its client has gone. */

/* Lives on the stack of a thread that waits for another's task. */
struct waiter {
    struct task *task; /* NULL once that has ended. */
    pthread_cond_t ended;
    struct waiter *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct task *tasks;
static struct waiter *waiters;

static _Thread_local struct {
    const struct requester *requester;
    struct task *task; /* The innermost. */
    uint64_t tell_at;  /* 0 until it first works or waits. */
} own;

void task_work_for(const struct requester *requester) {
    own.requester = requester;
    own.tell_at = 0;
}

int task_check_wanted(struct error *err) {
    if (!own.requester || !*own.requester->gone)
        return CODE_OK;
    for (const struct task *task = own.task; task; task = task->outer)
        if (task->waiters)
            return CODE_OK;
    return FAIL(err, CODE_INTERRUPTED, "it was stopped");
}

static bool is_time_to_tell(void) {
    if (!own.requester || !own.requester->tell)
        return false;
    struct timespec coarse;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &coarse);
    uint64_t now = (uint64_t)coarse.tv_sec * SECOND + (uint64_t)coarse.tv_nsec;
    if (!own.tell_at)
        own.tell_at = now + FIRST_TELLING;
    if (now < own.tell_at)
        return false;
    own.tell_at = now + TELLING_PERIOD;
    return true;
}

static struct task_report report_of(const struct task *task) {
    const struct requester *requester = task->requester;
    uint64_t done = task->done, total = task->total;
    return (struct task_report){.what = task->what,
                                .dataset = task->dataset ? task->dataset : "",
                                .done = min_u64(done, total),
                                .total = total,
                                .started_at = task->started_at,
                                .uid = requester ? requester->uid : UINT32_MAX,
                                .clients = task->waiters + (!requester || !*requester->gone)};
}

static struct task *find_twin(const struct task *task) {
    struct task *other = tasks;
    while (other && (other->owner != task->owner || !hash_equal(other->recipe, task->recipe)))
        other = other->next;
    return other;
}

/* Called and returns with the lock held. */
static int await_end(struct task *task, struct error *err) {
    struct waiter self = {task, PTHREAD_COND_INITIALIZER, waiters}, **link = &waiters;
    waiters = &self;
    task->waiters++;
    int code = CODE_OK;
    while (self.task && (code = task_check_wanted(err)) == CODE_OK) {
        if (is_time_to_tell()) {
            struct task_report report = report_of(task);
            own.requester->tell(&report, own.requester->context);
        }
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        uint64_t until = (uint64_t)now.tv_nsec + LOOKING_PERIOD;
        pthread_cond_timedwait(
            &self.ended, &lock,
            &(struct timespec){now.tv_sec + (time_t)(until / SECOND), (long)(until % SECOND)});
    }
    if (self.task)
        task->waiters--;
    while (*link != &self)
        link = &(*link)->next;
    *link = self.next;
    pthread_cond_destroy(&self.ended);
    return code;
}

int task_begin(struct task *task, struct error *err) {
    int code = task_check_wanted(err);
    pthread_mutex_lock(&lock);
    for (struct task *twin; code == CODE_OK && (twin = find_twin(task));)
        code = await_end(twin, err);
    if (code == CODE_OK) {
        task->requester = own.requester;
        task->started_at = clock_now();
        task->outer = own.task;
        task->next = tasks;
        tasks = own.task = task;
    }
    pthread_mutex_unlock(&lock);
    return code;
}

void task_end(struct task *task) {
    pthread_mutex_lock(&lock);
    struct task **link = &tasks;
    while (*link != task)
        link = &(*link)->next;
    *link = task->next;
    for (struct waiter *waiter = waiters; waiter; waiter = waiter->next) {
        if (waiter->task != task)
            continue;
        waiter->task = NULL;
        pthread_cond_signal(&waiter->ended);
    }
    pthread_mutex_unlock(&lock);
    own.task = task->outer;
}

int task_advance(uint64_t done, uint64_t total, struct error *err) {
    struct task *task = own.task;
    if (!task)
        return CODE_OK;
    atomic_store_explicit(&task->done, done, memory_order_relaxed);
    atomic_store_explicit(&task->total, total, memory_order_relaxed);
    if (is_time_to_tell()) {
        struct task_report report = report_of(task);
        own.requester->tell(&report, own.requester->context);
    }
    return task_check_wanted(err);
}

void tasks_each(task_visitor *visit, void *context) {
    pthread_mutex_lock(&lock);
    for (const struct task *task = tasks; task; task = task->next) {
        struct task_report report = report_of(task);
        visit(&report, context);
    }
    pthread_mutex_unlock(&lock);
}
