#include "daemon/base/thread_pool.h"

void thread_pool_init(struct thread_pool *pool, const char *name, size_t stack_bytes,
                      void (*run)(void *context), void *context) {
    *pool = (struct thread_pool){.lock = PTHREAD_MUTEX_INITIALIZER,
                                 .work = PTHREAD_COND_INITIALIZER,
                                 .quiet = PTHREAD_COND_INITIALIZER,
                                 .name = name,
                                 .stack_bytes = stack_bytes,
                                 .run = run,
                                 .context = context};
}

static void *run_thread(void *context) {
    struct thread_pool *pool = context;
    pthread_setname_np(pthread_self(), pool->name);
    pthread_mutex_lock(&pool->lock);
    pool->run(pool->context);
    pthread_t previous = pool->last_ended;
    bool joins = pool->any_ended;
    pool->last_ended = pthread_self();
    pool->any_ended = true;
    if (--pool->count == 0)
        pthread_cond_broadcast(&pool->quiet);
    pthread_mutex_unlock(&pool->lock);
    if (joins)
        pthread_join(previous, NULL);
    return NULL;
}

bool thread_pool_add(struct thread_pool *pool) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, pool->stack_bytes);
    bool added = pthread_create(&thread, &attributes, run_thread, pool) == 0;
    pthread_attr_destroy(&attributes);
    pool->count += added;
    return added;
}

void thread_pool_stop(struct thread_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->work);
    while (pool->count)
        pthread_cond_wait(&pool->quiet, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    if (pool->any_ended)
        pthread_join(pool->last_ended, NULL);
}
