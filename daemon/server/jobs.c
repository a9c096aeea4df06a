#include "daemon/server/jobs.h"

#include "daemon/base/thread_pool.h"
#include "daemon/base/watchdog.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#define IDLE_SECONDS 5
#define STACK_BYTES ((size_t)2 << 20)

struct queue {
    struct job *first, *last;
    unsigned length;
};

/* Lives on the stack of a thread that waits for a job. */
struct sleeper {
    pthread_cond_t wake;
    struct sleeper *next;
    bool woken;
};

struct jobs {
    uv_async_t finished_signal;
    struct thread_pool pool;
    struct queue waiting, finished;
    /* The last to sleep is the first to wake, so threads that a burst left over stay idle, and go.
     */
    struct sleeper *sleepers;
};

static void push(struct queue *queue, struct job *job) {
    job->next = NULL;
    *(queue->length++ ? &queue->last->next : &queue->first) = job;
    queue->last = job;
}

static bool wake_one(struct jobs *jobs) {
    struct sleeper *sleeper = jobs->sleepers;
    if (!sleeper)
        return false;
    jobs->sleepers = sleeper->next;
    sleeper->woken = true;
    pthread_cond_signal(&sleeper->wake);
    return true;
}

/* Returns false if nobody has needed this thread for a while, and another remains. */
static bool sleep_until_needed(struct jobs *jobs) {
    struct sleeper self = {PTHREAD_COND_INITIALIZER, jobs->sleepers, false};
    jobs->sleepers = &self;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += IDLE_SECONDS;
    for (bool late = false; !self.woken && !(late && jobs->pool.count > 1);)
        late = (late ? pthread_cond_wait(&self.wake, &jobs->pool.lock)
                     : pthread_cond_timedwait(&self.wake, &jobs->pool.lock, &deadline)) != 0;
    struct sleeper **link = &jobs->sleepers;
    while (!self.woken && *link != &self)
        link = &(*link)->next;
    if (!self.woken)
        *link = self.next;
    pthread_cond_destroy(&self.wake);
    return self.woken;
}

/* Called and returns with the lock held. */
static void run_first(struct jobs *jobs) {
    struct job *job = jobs->waiting.first;
    jobs->waiting.first = job->next;
    jobs->waiting.length--;
    pthread_mutex_unlock(&jobs->pool.lock);
    watchdog_begin("answers a request");
    job->run(job);
    watchdog_end();
    pthread_mutex_lock(&jobs->pool.lock);
    push(&jobs->finished, job);
    /* Under the lock, so that this thread sleeps before the loop can submit the next job. */
    uv_async_send(&jobs->finished_signal);
}

static void work(void *context) {
    struct jobs *jobs = context;
    while (!jobs->pool.stopping && (jobs->waiting.length || sleep_until_needed(jobs)))
        if (jobs->waiting.length)
            run_first(jobs);
}

static void on_finished(uv_async_t *signal) {
    struct jobs *jobs = signal->data;
    pthread_mutex_lock(&jobs->pool.lock);
    struct job *job = jobs->finished.first;
    jobs->finished = (struct queue){0};
    pthread_mutex_unlock(&jobs->pool.lock);
    while (job) {
        struct job *next = job->next;
        job->done(job);
        job = next;
    }
}

int jobs_start(uv_loop_t *loop, struct jobs **out, struct error *err) {
    struct jobs *jobs = calloc(1, sizeof *jobs);
    if (!jobs || uv_async_init(loop, &jobs->finished_signal, on_finished) != 0) {
        free(jobs);
        return FAIL_MEMORY(err);
    }
    jobs->finished_signal.data = jobs;
    thread_pool_init(&jobs->pool, "latentd-job", STACK_BYTES, work, jobs);
    pthread_mutex_lock(&jobs->pool.lock);
    bool started = thread_pool_add(&jobs->pool);
    pthread_mutex_unlock(&jobs->pool.lock);
    if (!started) {
        jobs_stop(jobs);
        return FAIL(err, CODE_NO_MEMORY, "cannot start a thread");
    }
    *out = jobs;
    return CODE_OK;
}

void jobs_submit(struct jobs *jobs, struct job *job) {
    pthread_mutex_lock(&jobs->pool.lock);
    push(&jobs->waiting, job);
    /* If no thread can be added, the job waits for one of the others. */
    if (!wake_one(jobs))
        thread_pool_add(&jobs->pool);
    pthread_mutex_unlock(&jobs->pool.lock);
}

static void on_closed(uv_handle_t *signal) {
    free(signal->data);
}

void jobs_stop(struct jobs *jobs) {
    if (!jobs)
        return;
    pthread_mutex_lock(&jobs->pool.lock);
    jobs->pool.stopping = true;
    while (wake_one(jobs))
        continue;
    pthread_mutex_unlock(&jobs->pool.lock);
    thread_pool_stop(&jobs->pool);
    uv_close((uv_handle_t *)&jobs->finished_signal, on_closed);
}
