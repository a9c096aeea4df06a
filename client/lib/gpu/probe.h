/* Whether this process could use a GPU. */
#pragma once

#include "proto/error.h"

/* Starts the driver, and counts its devices. It makes no context. */
int gpu_probe(int *count, struct error *err);
