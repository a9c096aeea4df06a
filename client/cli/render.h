/* The daemon's reports, for people. */
#pragma once

#include <jansson.h>

void render_status(const json_t *status);
void render_list(const json_t *datasets);
void render_show(const json_t *dataset);
void render_verify(const json_t *report);
void render_removed(const json_t *report);
