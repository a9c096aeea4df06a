/* `mock` and `flops`, and the recipes that they share with `bench`. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_mock, run_flops;
report_printer render_flops;

/* A published way to train Wan 2.1 14B, on one default sample a pack. */
struct preset {
    const char *name;
    uint32_t gpus, tensor_parallel, context_parallel, global_batch;
    double tflops_per_gpu;
};

int preset_find(const char *name, const struct preset **preset, struct error *err);
/* What its published speed comes to. */
double preset_step_seconds(const struct preset *preset);
