/* The daemon's reports, for people. */
#pragma once

#include <jansson.h>

void render_status(const json_t *status);
void render_list(const json_t *datasets);
void render_show(const json_t *dataset);
void render_verify(const json_t *report);
void render_policy(const json_t *dataset);
void render_metrics(const json_t *report);
void render_removed(const json_t *report);
void render_released(const json_t *report);
void render_compacted(const json_t *report);

void render_plan(const json_t *plan);
void render_bench(const json_t *report);
void render_flops(const json_t *report);
