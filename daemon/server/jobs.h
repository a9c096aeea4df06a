/* Runs work that may wait for the disk, away from the loop. Threads are added as they are needed,
 * so a long job delays no other, and end when they are not. A connection has one job at a time,
 * which bounds them. */
#pragma once

#include "proto/error.h"

#include <uv.h>

struct job {
    void (*run)(struct job *job);  /* On a job thread. */
    void (*done)(struct job *job); /* Afterwards, on the loop. */
    struct job *next;
};

struct jobs;

int jobs_start(uv_loop_t *loop, struct jobs **out, struct error *err);
void jobs_submit(struct jobs *jobs, struct job *job);
/* No job may be pending. The loop must run once more to free `jobs`. */
void jobs_stop(struct jobs *jobs);
