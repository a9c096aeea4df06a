#include "daemon/server/jobs.h"

#include "daemon/store/pulse.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#define MAX_THREADS 256
#define STACK_BYTES ((size_t)2 << 20)

struct queue {
    struct job *first, *last;
    unsigned length;
};

struct jobs {
    uv_async_t finished_signal;
    pthread_mutex_t lock;
    pthread_cond_t wanted;
    struct queue waiting, finished;
    bool stopping;
    unsigned idle, thread_count;
    pthread_t threads[MAX_THREADS];
};

static void push(struct queue *queue, struct job *job) {
    job->next = NULL;
    *(queue->length++ ? &queue->last->next : &queue->first) = job;
    queue->last = job;
}

static void *work(void *context) {
    struct jobs *jobs = context;
    pthread_setname_np(pthread_self(), "latentd-job");
    pthread_mutex_lock(&jobs->lock);
    while (!jobs->stopping) {
        struct job *job = jobs->waiting.first;
        if (!job) {
            pthread_cond_wait(&jobs->wanted, &jobs->lock);
            continue;
        }
        jobs->waiting.first = job->next;
        jobs->waiting.length--;
        jobs->idle--;
        pthread_mutex_unlock(&jobs->lock);
        pulse_begin("answers a request");
        job->run(job);
        pulse_end();
        pthread_mutex_lock(&jobs->lock);
        jobs->idle++;
        push(&jobs->finished, job);
        pthread_mutex_unlock(&jobs->lock);
        uv_async_send(&jobs->finished_signal);
        pthread_mutex_lock(&jobs->lock);
    }
    pthread_mutex_unlock(&jobs->lock);
    return NULL;
}

static bool add_thread(struct jobs *jobs) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool added = pthread_create(&jobs->threads[jobs->thread_count], &attributes, work, jobs) == 0;
    pthread_attr_destroy(&attributes);
    jobs->thread_count += added;
    jobs->idle += added;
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
    pthread_cond_init(&jobs->wanted, NULL);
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
    if (jobs->waiting.length > jobs->idle && jobs->thread_count < MAX_THREADS)
        add_thread(jobs);
    pthread_mutex_unlock(&jobs->lock);
    pthread_cond_signal(&jobs->wanted);
}

static void on_closed(uv_handle_t *signal) {
    free(signal->data);
}

void jobs_stop(struct jobs *jobs) {
    if (!jobs)
        return;
    pthread_mutex_lock(&jobs->lock);
    jobs->stopping = true;
    pthread_cond_broadcast(&jobs->wanted);
    pthread_mutex_unlock(&jobs->lock);
    for (unsigned i = 0; i < jobs->thread_count; i++)
        pthread_join(jobs->threads[i], NULL);
    pthread_cond_destroy(&jobs->wanted);
    pthread_mutex_destroy(&jobs->lock);
    uv_close((uv_handle_t *)&jobs->finished_signal, on_closed);
}
