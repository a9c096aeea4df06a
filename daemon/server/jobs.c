#include "daemon/server/jobs.h"

#include "daemon/store/pulse.h"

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
    pthread_mutex_t lock;
    pthread_cond_t all_gone;
    struct queue waiting, finished;
    /* The last to sleep is the first to wake, so threads that a burst left over stay idle, and go.
     */
    struct sleeper *sleepers;
    bool stopping, any_gone;
    unsigned thread_count;
    pthread_t last_gone; /* The next to go joins it. */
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
    for (bool late = false; !self.woken && !(late && jobs->thread_count > 1);)
        late = (late ? pthread_cond_wait(&self.wake, &jobs->lock)
                     : pthread_cond_timedwait(&self.wake, &jobs->lock, &deadline)) != 0;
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
    pthread_mutex_unlock(&jobs->lock);
    pulse_begin("answers a request");
    job->run(job);
    pulse_end();
    pthread_mutex_lock(&jobs->lock);
    push(&jobs->finished, job);
    /* Under the lock, so that this thread sleeps before the loop can submit the next job. */
    uv_async_send(&jobs->finished_signal);
}

static void *work(void *context) {
    struct jobs *jobs = context;
    pthread_setname_np(pthread_self(), "latentd-job");
    pthread_mutex_lock(&jobs->lock);
    while (!jobs->stopping && (jobs->waiting.length || sleep_until_needed(jobs)))
        if (jobs->waiting.length)
            run_first(jobs);
    pthread_t previous = jobs->last_gone;
    bool joins = jobs->any_gone;
    jobs->last_gone = pthread_self();
    jobs->any_gone = true;
    if (--jobs->thread_count == 0)
        pthread_cond_signal(&jobs->all_gone);
    pthread_mutex_unlock(&jobs->lock);
    if (joins)
        pthread_join(previous, NULL);
    return NULL;
}

static bool add_thread(struct jobs *jobs) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool added = pthread_create(&thread, &attributes, work, jobs) == 0;
    pthread_attr_destroy(&attributes);
    jobs->thread_count += added;
    return added;
}

static void on_finished(uv_async_t *signal) {
    struct jobs *jobs = signal->data;
    pthread_mutex_lock(&jobs->lock);
    struct job *job = jobs->finished.first;
    jobs->finished = (struct queue){0};
    pthread_mutex_unlock(&jobs->lock);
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
    pthread_mutex_init(&jobs->lock, NULL);
    pthread_cond_init(&jobs->all_gone, NULL);
    pthread_mutex_lock(&jobs->lock);
    bool started = add_thread(jobs);
    pthread_mutex_unlock(&jobs->lock);
    if (!started) {
        jobs_stop(jobs);
        return FAIL(err, CODE_NO_MEMORY, "cannot start a thread");
    }
    *out = jobs;
    return CODE_OK;
}

void jobs_submit(struct jobs *jobs, struct job *job) {
    pthread_mutex_lock(&jobs->lock);
    push(&jobs->waiting, job);
    /* If no thread can be added, the job waits for one of the others. */
    if (!wake_one(jobs))
        add_thread(jobs);
    pthread_mutex_unlock(&jobs->lock);
}

static void on_closed(uv_handle_t *signal) {
    free(signal->data);
}

void jobs_stop(struct jobs *jobs) {
    if (!jobs)
        return;
    pthread_mutex_lock(&jobs->lock);
    jobs->stopping = true;
    while (wake_one(jobs))
        continue;
    while (jobs->thread_count)
        pthread_cond_wait(&jobs->all_gone, &jobs->lock);
    pthread_mutex_unlock(&jobs->lock);
    if (jobs->any_gone)
        pthread_join(jobs->last_gone, NULL);
    pthread_cond_destroy(&jobs->all_gone);
    pthread_mutex_destroy(&jobs->lock);
    uv_close((uv_handle_t *)&jobs->finished_signal, on_closed);
}
