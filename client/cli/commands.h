/* The commands that do more than ask the daemon for a report. Each gives JSON text to free(). */
#pragma once

#include "client/cli/command_line.h"
#include "client/lib/core/public.h"

#include <jansson.h>

typedef int command_runner(latentd_client *client, struct invocation *call, char **json,
                           struct error *err);

command_runner run_mock, run_flops;                           /* synthetic.c */
command_runner run_remove, run_share, run_quota, run_release; /* manage.c */
command_runner run_metrics;                                   /* metrics.c */
command_runner run_plan;                                      /* preview.c */
command_runner run_bench;                                     /* bench.c */
command_runner run_rewrite;                                   /* rewrite.c */

/* Becomes the Python program that imports and exports. Returns only if that cannot be. */
int exec_transfer(const struct invocation *call, struct error *err);

/* A published way to train Wan 2.1 14B, on one default sample a pack. */
struct preset {
    const char *name;
    uint32_t gpus, tensor_parallel, context_parallel, global_batch;
    double tflops_per_gpu;
};

int preset_find(const char *name, const struct preset **preset, struct error *err);
/* What its published speed comes to. */
double preset_step_seconds(const struct preset *preset);

/* The first data rank's stream of the dataset `call->name`, as the options describe it. */
int open_loader(latentd_client *client, struct invocation *call, latentd_stream **stream,
                struct error *err);

/* Frees `report`, which may be NULL for want of memory. */
int encode_report(json_t *report, char **json, struct error *err);
