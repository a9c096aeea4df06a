/* A pool of threads that share one lock and run one function. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

struct thread_pool {
    pthread_mutex_t lock; /* Guards the pool, and whatever else its owner says. */
    pthread_cond_t work;  /* For its threads to wait on. */
    pthread_cond_t quiet; /* For waiting until they are through with something. */
    bool stopping;
    unsigned count;

    const char *name;
    size_t stack_bytes;
    void (*run)(void *context); /* Called and returns with the lock held. Its thread then ends. */
    void *context;
    bool any_ended;
    pthread_t last_ended; /* The next to end joins it. */
};

void thread_pool_init(struct thread_pool *pool, const char *name, size_t stack_bytes,
                      void (*run)(void *context), void *context);
/* Needs the lock. False if the system has no thread to give. */
bool thread_pool_add(struct thread_pool *pool);
/* Sets `stopping`, signals `work`, and waits for every thread to end. */
void thread_pool_stop(struct thread_pool *pool);
