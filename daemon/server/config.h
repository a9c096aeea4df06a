/* The settings that flags and the configuration file share. */
#pragma once

#include "proto/error.h"

#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define CONFIG_MAX_BYTES (1 << 20)

struct config {
    char store[PATH_MAX], socket[PATH_MAX]; /* Empty until set. */
    uint64_t memory, page_cache, threads;
    uint64_t user_memory, user_connections; /* 0 for no quota. */
};

/* `key` is a flag without its dashes. A message begins with the key. */
int config_set(struct config *config, const char *key, const char *value, struct error *err);

/* Sets what the INI text names, and leaves the rest. A message begins with the line at fault. */
int config_parse(struct config *config, const char *text, size_t size, struct error *err);
int config_load(struct config *config, const char *path, struct error *err);

void config_print(const struct config *config, FILE *out);
